//! Opening the library, and its exported functions.

use std::ffi::{CStr, CString, OsString, c_char, c_int, c_void};
use std::os::unix::ffi::OsStringExt;
use std::sync::OnceLock;

use nix::libc;

use crate::{API_VERSION, fi_fabric_attr, fi_info, fid, fid_fabric};

/// Names the file to load in place of the system's.
const PATH_VARIABLE: &str = "FERROW_LIBFABRIC";

/// Why libfabric cannot be used.
#[derive(Clone, Debug, thiserror::Error)]
#[error(
    "libfabric 1.11 or later cannot be loaded ({0}); install it (libfabric1 on Debian and Ubuntu, \
     libfabric on Fedora and conda-forge), or set {PATH_VARIABLE} to the path of libfabric.so.1"
)]
pub struct LoadError(String);

/// The functions that libfabric exports. Each is bound to the version of its symbol whose
/// structures are those of this crate, which later libraries still serve.
#[derive(Debug)]
#[non_exhaustive]
pub struct Library {
    /// See fi_getinfo(3).
    pub fi_getinfo: unsafe extern "C" fn(
        version: u32,
        node: *const c_char,
        service: *const c_char,
        flags: u64,
        hints: *const fi_info,
        info: *mut *mut fi_info,
    ) -> c_int,
    /// See fi_getinfo(3).
    pub fi_freeinfo: unsafe extern "C" fn(info: *mut fi_info),
    /// See fi_fabric(3).
    pub fi_fabric: unsafe extern "C" fn(
        attr: *mut fi_fabric_attr,
        fabric: *mut *mut fid_fabric,
        context: *mut c_void,
    ) -> c_int,
    /// See fi_errno(3).
    pub fi_strerror: unsafe extern "C" fn(error: c_int) -> *const c_char,
    /// See fi_provider(3). It came with 1.13.
    pub fi_open: Option<OpenFunction>,
    fi_version: extern "C" fn() -> u32,
}

type OpenFunction = unsafe extern "C" fn(
    version: u32,
    name: *const c_char,
    attr: *mut c_void,
    attr_len: usize,
    flags: u64,
    fid: *mut *mut fid,
    context: *mut c_void,
) -> c_int;

impl Library {
    /// Opens the file that `FERROW_LIBFABRIC` names, or else `libfabric.so.1`, once in the life of
    /// the process. It is never closed.
    ///
    /// # Errors
    /// When the library is missing or too old. The message says what to install.
    pub fn load() -> Result<&'static Self, LoadError> {
        static LOADED: OnceLock<Result<Library, LoadError>> = OnceLock::new();
        let chosen = || std::env::var_os(PATH_VARIABLE).filter(|path| !path.is_empty());
        let open = || Self::open(chosen().unwrap_or("libfabric.so.1".into())).map_err(LoadError);
        LOADED.get_or_init(open).as_ref().map_err(LoadError::clone)
    }

    fn open(path: OsString) -> Result<Self, String> {
        let path = CString::new(path.into_vec()).map_err(|error| error.to_string())?;
        // libinfinipath, which Debian's build links, takes over SIGINT, SIGTERM and four more.
        let handle = ferrow_os::keeping_signal_handlers(|| {
            // SAFETY: `path` is a C string. What the library's initializers do is its own affair.
            unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL) }
        });
        if handle.is_null() {
            return Err(last_failure());
        }
        // SAFETY: `handle` is open for good, and each field has the type that its symbol has in
        // that version of the library's ABI.
        let library = unsafe {
            Self {
                fi_getinfo: bind(handle, c"fi_getinfo", c"FABRIC_1.3")?,
                fi_freeinfo: bind(handle, c"fi_freeinfo", c"FABRIC_1.3")?,
                fi_fabric: bind(handle, c"fi_fabric", c"FABRIC_1.1")?,
                fi_strerror: bind(handle, c"fi_strerror", c"FABRIC_1.0")?,
                fi_open: bind(handle, c"fi_open", c"FABRIC_1.5").ok(),
                fi_version: bind(handle, c"fi_version", c"FABRIC_1.0")?,
            }
        };
        if (library.fi_version)() < API_VERSION {
            let (major, minor) = library.version();
            return Err(format!("the one found is {major}.{minor}"));
        }
        Ok(library)
    }

    /// The major and the minor version.
    pub fn version(&self) -> (u16, u16) {
        let version = (self.fi_version)();
        ((version >> 16) as u16, version as u16)
    }
}

/// # Safety
/// `handle` must stay open, and `F` must be a pointer to a function of the symbol's type.
unsafe fn bind<F>(handle: *mut c_void, name: &CStr, version: &CStr) -> Result<F, String> {
    // SAFETY: as the caller says.
    unsafe {
        let address = libc::dlvsym(handle, name.as_ptr(), version.as_ptr());
        if address.is_null() { Err(last_failure()) } else { Ok(std::mem::transmute_copy(&address)) }
    }
}

fn last_failure() -> String {
    // SAFETY: the text is null or a C string, which lasts until this thread's next such call.
    unsafe { libc::dlerror().as_ref().map(|text| CStr::from_ptr(text).to_string_lossy().into()) }
        .unwrap_or_default()
}
