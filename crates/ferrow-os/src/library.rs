//! Shared libraries that are opened at run time.

use std::ffi::{CStr, CString, c_void};
use std::os::unix::ffi::OsStringExt;
use std::ptr::NonNull;

use nix::libc;

/// A library that stays open for the life of the process. Errors are the dynamic linker's words.
#[derive(Debug)]
pub struct SharedLibrary(NonNull<c_void>);

impl SharedLibrary {
    /// Opens the file that the environment's `variable` names, or else the one called `name`.
    pub fn open(variable: &str, name: &str) -> Result<Self, String> {
        let path = std::env::var_os(variable).filter(|it| !it.is_empty()).unwrap_or(name.into());
        let path = CString::new(path.into_vec()).map_err(|error| error.to_string())?;
        // libinfinipath, which Debian's libfabric links, takes over SIGINT, SIGTERM and four more.
        let handle = crate::signals::keeping_signal_handlers(|| {
            // SAFETY: `path` is a C string. What the library's initializers do is its own affair.
            unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL) }
        });
        NonNull::new(handle).map(Self).ok_or_else(last_failure)
    }

    /// The function `name`, in that `version` of the library's interface or else in the latest.
    ///
    /// # Safety
    /// `F` must be a pointer to a function of the symbol's type.
    pub unsafe fn function<F>(&self, name: &CStr, version: Option<&CStr>) -> Result<F, String> {
        // SAFETY: the handle is open for good, and the caller vouches for the type.
        unsafe {
            let address = match version {
                Some(version) => libc::dlvsym(self.0.as_ptr(), name.as_ptr(), version.as_ptr()),
                None => libc::dlsym(self.0.as_ptr(), name.as_ptr()),
            };
            NonNull::new(address).map(|it| std::mem::transmute_copy(&it)).ok_or_else(last_failure)
        }
    }
}

fn last_failure() -> String {
    // SAFETY: the text is null or a C string, which lasts until this thread's next such call.
    unsafe { libc::dlerror().as_ref().map(|text| CStr::from_ptr(text).to_string_lossy().into()) }
        .unwrap_or_default()
}
