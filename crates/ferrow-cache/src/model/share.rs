//! What ties the caches on a pool's members together.

/// Makes one server's cache a part of a pool's. The order of the fields is the format.
#[derive(Clone, Debug, PartialEq, Eq, bincode::Encode, bincode::Decode)]
pub(crate) struct Share {
    /// The same on every member, which also has a generation of its own.
    pub(crate) generation: u64,
    /// The identities that its rows are spread over. There are none if rows are put by id and can be
    /// recomputed, or the cache is from a release that fixed no owners for such rows.
    pub(crate) owners: Vec<u64>,
    /// How many rows its load had in all, once it has finished.
    pub(crate) rows: u64,
}
