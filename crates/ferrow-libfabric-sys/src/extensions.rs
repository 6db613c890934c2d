//! What bindgen does not make: a macro with a cast, and what only later libraries or single providers
//! declare. Each is named with the header that it comes from.

#![allow(non_camel_case_types)]

use std::ffi::{c_int, c_void};

use crate::fid;

/// As a count of receive contexts: the endpoint is bound to a shared one. From `fabric.h`.
pub const FI_SHARED_CONTEXT: usize = usize::MAX;

/// The level of an endpoint's own options. From `fi_endpoint.h`.
pub const FI_OPT_ENDPOINT: c_int = 0;
/// Takes a `bool`. From `fi_endpoint.h` of 1.21.
pub const FI_OPT_SHARED_MEMORY_PERMITTED: c_int = 11;

/// A control of a domain, which takes a `bool`. From `fi_cxi_ext.h`.
pub const FI_OPT_CXI_SET_MR_MATCH_EVENTS: c_int = -(0xccc << 16) + 3;
/// A control of a domain, which takes a `bool`. From `fi_cxi_ext.h`.
pub const FI_OPT_CXI_SET_OPTIMIZED_MRS: c_int = -(0xccc << 16) + 5;

/// The class of a [`fid_mem_monitor`]. From `fabric.h` of 1.13.
pub const FI_CLASS_MEM_MONITOR: usize = 23;

/// An application's watch on its memory, for the caches of registrations. From `fi_ext.h`.
#[derive(Default)]
#[repr(C)]
pub struct fid_mem_monitor {
    /// The application sets the class, and the library the rest.
    pub fid: fid,
    /// The application's table: its size in bytes, and five functions.
    pub export_ops: *const [usize; 6],
    /// The library's table.
    pub import_ops: *const c_void,
}
