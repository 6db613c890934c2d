use slotmap::{DefaultKey, Key, KeyData, SlotMap};

use crate::connection::ConnectionId;

/// Something for each connection. An id holds its slot's generation, so a stale one finds nothing.
#[derive(Debug)]
pub struct Connections<T>(SlotMap<DefaultKey, T>);

#[inline]
fn slot(id: ConnectionId) -> DefaultKey {
    KeyData::from_ffi(id.raw()).into()
}

fn id_of(slot: DefaultKey) -> ConnectionId {
    ConnectionId::from_raw(slot.data().as_ffi())
}

impl<T> Default for Connections<T> {
    fn default() -> Self {
        Self(SlotMap::new())
    }
}

impl<T> Connections<T> {
    /// How many there are.
    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// Adds what `make` makes for a new id, and returns that id.
    pub fn insert(&mut self, make: impl FnOnce(ConnectionId) -> T) -> ConnectionId {
        id_of(self.0.insert_with_key(|slot| make(id_of(slot))))
    }

    /// That of `id`.
    #[inline]
    pub fn get(&self, id: ConnectionId) -> Option<&T> {
        self.0.get(slot(id))
    }

    /// That of `id`, to change.
    #[inline]
    pub fn get_mut(&mut self, id: ConnectionId) -> Option<&mut T> {
        self.0.get_mut(slot(id))
    }

    /// Takes that of `id` out, which makes `id` stale.
    pub fn remove(&mut self, id: ConnectionId) -> Option<T> {
        self.0.remove(slot(id))
    }

    /// Each, with its id.
    pub fn iter(&self) -> impl Iterator<Item = (ConnectionId, &T)> {
        self.0.iter().map(|(slot, value)| (id_of(slot), value))
    }

    /// The ids as they are now, for a loop that may remove some.
    pub fn ids(&self) -> Vec<ConnectionId> {
        self.0.keys().map(id_of).collect()
    }

    /// Each, to change.
    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.0.values_mut()
    }
}
