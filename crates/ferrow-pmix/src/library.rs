//! The C interface. These structures have been the same since PMIx 2.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::OnceLock;

use ferrow_os::SharedLibrary;

use crate::Error;

const PATH_VARIABLE: &str = "FERROW_PMIX";

pub(crate) const SUCCESS: c_int = 0;
/// What a call says that is done at once, and will not call back.
pub(crate) const OPERATION_SUCCEEDED: c_int = -157;
pub(crate) const RANK_WILDCARD: u32 = u32::MAX - 1;
pub(crate) const SCOPE_GLOBAL: u8 = 3;
pub(crate) const BOOL: u16 = 1;
pub(crate) const STRING: u16 = 3;
pub(crate) const UINT32: u16 = 14;

/// `pmix_proc_t`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Proc {
    pub(crate) namespace: [u8; 256],
    pub(crate) rank: u32,
}

/// `pmix_value_t`.
#[repr(C)]
pub(crate) struct Value {
    pub(crate) kind: u16,
    pub(crate) data: Data,
}

#[repr(C)]
pub(crate) union Data {
    pub(crate) flag: bool,
    pub(crate) uint32: u32,
    pub(crate) string: *mut c_char,
    _largest: [usize; 3],
}

/// `pmix_info_t`.
#[repr(C)]
pub(crate) struct Info {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

// SAFETY: it is only made with a truth value, and so points nowhere.
unsafe impl Sync for Info {}

impl Info {
    /// Switches the attribute `name` on.
    pub(crate) const fn flag(name: &str) -> Self {
        let mut key = [0; 512];
        key.split_at_mut(name.len()).0.copy_from_slice(name.as_bytes());
        Self { key, flags: 0, value: Value { kind: BOOL, data: Data { flag: true } } }
    }
}

type Callback = unsafe extern "C" fn(status: c_int, context: *mut c_void);
type Text = *const c_char;

#[derive(Debug)]
pub(crate) struct Library {
    pub(crate) init: unsafe extern "C" fn(*mut Proc, *mut Info, usize) -> c_int,
    pub(crate) finalize: unsafe extern "C" fn(*const Info, usize) -> c_int,
    pub(crate) abort: unsafe extern "C" fn(c_int, Text, *mut Proc, usize) -> c_int,
    pub(crate) put: unsafe extern "C" fn(u8, Text, *mut Value) -> c_int,
    pub(crate) commit: unsafe extern "C" fn() -> c_int,
    pub(crate) get:
        unsafe extern "C" fn(*const Proc, Text, *const Info, usize, *mut *mut Value) -> c_int,
    pub(crate) fence_nb: unsafe extern "C" fn(
        *const Proc,
        usize,
        *const Info,
        usize,
        Callback,
        *mut c_void,
    ) -> c_int,
    error_string: extern "C" fn(c_int) -> Text,
}

impl Library {
    pub(crate) fn load() -> Result<&'static Self, Error> {
        static LOADED: OnceLock<Result<Library, String>> = OnceLock::new();
        LOADED.get_or_init(Self::open).as_ref().map_err(|cause| {
            Error(format!(
                "PMIx cannot be loaded ({cause}); install it (libpmix2 on Debian and Ubuntu, pmix \
                 on Fedora), or set {PATH_VARIABLE} to the path of the launcher's libpmix.so.2"
            ))
        })
    }

    fn open() -> Result<Self, String> {
        let library = SharedLibrary::open(PATH_VARIABLE, "libpmix.so.2")?;
        // SAFETY: each field has the type that pmix.h gives its function.
        unsafe {
            Ok(Self {
                init: library.function(c"PMIx_Init", None)?,
                finalize: library.function(c"PMIx_Finalize", None)?,
                abort: library.function(c"PMIx_Abort", None)?,
                put: library.function(c"PMIx_Put", None)?,
                commit: library.function(c"PMIx_Commit", None)?,
                get: library.function(c"PMIx_Get", None)?,
                fence_nb: library.function(c"PMIx_Fence_nb", None)?,
                error_string: library.function(c"PMIx_Error_string", None)?,
            })
        }
    }

    /// Fails unless `status`, which `call` gave, is success.
    pub(crate) fn check(&self, call: &str, status: c_int) -> Result<(), Error> {
        if status == SUCCESS {
            return Ok(());
        }
        // SAFETY: it gives a constant C string for every number.
        let name = unsafe { CStr::from_ptr((self.error_string)(status)) };
        Err(Error(format!("{call} failed with {}", name.to_string_lossy())))
    }
}
