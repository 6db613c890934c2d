//! Opening the library, and its exported functions.

use std::ffi::{c_char, c_int, c_void};
use std::sync::OnceLock;

use ferrow_os::SharedLibrary;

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
        LOADED.get_or_init(|| Self::open().map_err(LoadError)).as_ref().map_err(LoadError::clone)
    }

    fn open() -> Result<Self, String> {
        let file = SharedLibrary::open(PATH_VARIABLE, "libfabric.so.1")?;
        // SAFETY: each field has the type that its symbol has in that version of the library's ABI.
        let library = unsafe {
            Self {
                fi_getinfo: file.function(c"fi_getinfo", Some(c"FABRIC_1.3"))?,
                fi_freeinfo: file.function(c"fi_freeinfo", Some(c"FABRIC_1.3"))?,
                fi_fabric: file.function(c"fi_fabric", Some(c"FABRIC_1.1"))?,
                fi_strerror: file.function(c"fi_strerror", Some(c"FABRIC_1.0"))?,
                fi_open: file.function(c"fi_open", Some(c"FABRIC_1.5")).ok(),
                fi_version: file.function(c"fi_version", Some(c"FABRIC_1.0"))?,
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
