//! Rows as they lie in shared memory and on disk, and how the server and local clients read them.

pub(crate) mod checksum;
pub(crate) mod disk_index;
pub(crate) mod index;
pub(crate) mod lookahead;
pub(crate) mod sequence;
pub(crate) mod spilled;
pub(crate) mod view;
