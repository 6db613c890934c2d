use std::collections::{BTreeMap, BTreeSet};

use ferrow_core::{ConnectionId, Event, Region, RegionHandle, RmaError};

use crate::network::DirectRequestId;

const MAX_REGIONS: usize = 1 << 16;

/// The regions that are registered with one transport.
#[derive(Debug, Default)]
pub(crate) struct Regions {
    entries: BTreeMap<RegionHandle, Entry>,
    /// The region of each window that the network has yet to let go of.
    windows: BTreeMap<DirectRequestId, RegionHandle>,
    tickets: u64,
    /// The regions that are gone, and whose event the owner has yet to get.
    unreported: BTreeSet<RegionHandle>,
}

#[derive(Debug)]
struct Entry {
    /// `None` from the moment of deregistering.
    region: Option<Region>,
    /// The connection to which each window was granted.
    windows: BTreeMap<DirectRequestId, ConnectionId>,
}

impl Regions {
    pub(crate) fn register(&mut self, region: &Region) -> Result<(), RmaError> {
        match self.entries.get(&region.handle()) {
            Some(Entry { region: None, .. }) => return Err(RmaError::Deregistering),
            Some(_) => return Ok(()),
            None if self.unreported.contains(&region.handle()) => {
                return Err(RmaError::Deregistering);
            }
            None if self.entries.len() < MAX_REGIONS => {}
            None => {
                let problem = format!("the limit of {MAX_REGIONS} registered regions is reached");
                return Err(RmaError::Limit(problem));
            }
        }
        let entry = Entry { region: Some(region.clone()), windows: BTreeMap::new() };
        self.entries.insert(region.handle(), entry);
        Ok(())
    }

    /// Refuses requests for the region from now on. Returns the connections that have a window.
    pub(crate) fn deregister(
        &mut self,
        handle: RegionHandle,
        events: &mut Vec<Event>,
    ) -> Result<Vec<ConnectionId>, RmaError> {
        let entry = self.entries.get_mut(&handle).ok_or(RmaError::UnknownRegion)?;
        entry.region.take().ok_or(RmaError::Deregistering)?;
        let holders = entry.windows.values().copied().collect();
        self.finish_if_done(handle, events);
        Ok(holders)
    }

    pub(super) fn get(&self, handle: RegionHandle) -> Option<&Region> {
        self.entries.get(&handle)?.region.as_ref()
    }

    /// Has `expose` make a window on the region, and keeps track of it if there is one.
    pub(super) fn open_window<T>(
        &mut self,
        handle: RegionHandle,
        connection: ConnectionId,
        expose: impl FnOnce(&Region, DirectRequestId) -> Option<T>,
    ) -> Option<T> {
        let entry = self.entries.get_mut(&handle)?;
        self.tickets += 1;
        let ticket = DirectRequestId(self.tickets);
        let window = expose(entry.region.as_ref()?, ticket)?;
        entry.windows.insert(ticket, connection);
        self.windows.insert(ticket, handle);
        Some(window)
    }

    /// The network has let go of a window.
    pub(crate) fn handle_withdrawn(&mut self, ticket: DirectRequestId, events: &mut Vec<Event>) {
        let Some(handle) = self.windows.remove(&ticket) else { return };
        if let Some(entry) = self.entries.get_mut(&handle) {
            entry.windows.remove(&ticket);
        }
        self.finish_if_done(handle, events);
    }

    /// The owner has had every event so far.
    #[inline]
    pub(crate) fn forget_reported(&mut self) {
        if !self.unreported.is_empty() {
            self.unreported.clear();
        }
    }

    fn finish_if_done(&mut self, region: RegionHandle, events: &mut Vec<Event>) {
        let is_gone = |entry: &Entry| entry.region.is_none() && entry.windows.is_empty();
        if self.entries.get(&region).is_some_and(is_gone) {
            self.entries.remove(&region);
            self.unreported.insert(region);
            events.push(Event::Deregistered { region });
        }
    }
}
