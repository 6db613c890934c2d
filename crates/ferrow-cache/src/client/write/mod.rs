//! Storing rows: loads, puts by id, and the claims by which each row is computed once.

mod claims;
mod loader;
mod put;
mod upload;

pub use self::claims::Claim;
pub use self::loader::Loader;
pub(super) use self::loader::only_one_loader;
