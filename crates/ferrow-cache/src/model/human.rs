//! To be deleted with its last user.

pub(crate) use ferrow_core::text::printable;
