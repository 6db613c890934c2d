//! libfabric's C interface, loaded at run time.
//!
//! Building needs no headers, and a program runs without the library until it asks for it:
//!
//! ```
//! let library = ferrow_libfabric_sys::Library::load()?;
//! assert!(library.version() >= (1, 11));
//! # Ok::<(), ferrow_libfabric_sys::LoadError>(())
//! ```
//!
//! The few real symbols are in [`Library`]. The rest of the C interface is inline functions that
//! call through an object's tables, which is what `call!` does. That macro, the symbols and the
//! generated types cover only what `ferrow-fabric` needs.

#[rustfmt::skip]
#[allow(missing_docs, non_camel_case_types, non_upper_case_globals, clippy::missing_safety_doc, clippy::undocumented_unsafe_blocks)]
mod bindings;
mod extensions;
mod library;

pub use bindings::*;
pub use extensions::*;
pub use library::{Library, LoadError};

/// The version of the interface that callers ask for: `FI_VERSION(1, 11)`.
pub const API_VERSION: u32 = 1 << 16 | 11;
/// Any peer, or the only one of a connected endpoint.
pub const FI_ADDR_UNSPEC: fi_addr_t = u64::MAX;

/// Calls `function` from the `table` of `object`, with `object` as its first argument. So
/// `fi_cq_read(cq, entries, 64)` is `call!(cq, ops.read(entries, 64))`.
///
/// It must stand in an `unsafe` block: `object` must be open, and the arguments as the function's
/// man page says. A function that the provider leaves out gives `-FI_ENOSYS`.
#[macro_export]
macro_rules! call {
    ($object:expr, $table:ident.$function:ident($($argument:expr),* $(,)?)) => {{
        let object = $object;
        match (*(*object).$table).$function {
            Some(function) => function(object.cast(), $($argument),*) as isize,
            None => -($crate::FI_ENOSYS as isize),
        }
    }};
}
