//! A rank's connection to its launcher.

use std::ffi::{CStr, CString, c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use nix::libc;

use crate::Error;
use crate::library::{
    Data, Info, Library, OPERATION_SUCCEEDED, Proc, RANK_WILDCARD, SCOPE_GLOBAL, STRING, SUCCESS,
    UINT32, Value,
};

/// Has a fence bring every rank's values along.
static COLLECT_DATA: Info = Info::flag("pmix.collect");

/// One use of the library. If the process ends without [`finalize`](Self::finalize), the launcher
/// ends the job.
#[derive(Debug)]
pub struct Client {
    library: &'static Library,
    own: Proc,
}

impl Client {
    /// Connects to the launcher that started this process.
    pub fn connect() -> Result<Self, Error> {
        let (library, mut own) = (Library::load()?, Proc { namespace: [0; 256], rank: 0 });
        // SAFETY: it fills in `own`, and is given no attributes.
        library.check("PMIx_Init", unsafe { (library.init)(&mut own, null_mut(), 0) })?;
        Ok(Self { library, own })
    }

    /// This process's rank.
    pub fn rank(&self) -> u32 {
        self.own.rank
    }

    /// How many ranks the job has.
    pub fn size(&self) -> Result<u32, Error> {
        // SAFETY: the value is of that kind.
        self.read(RANK_WILDCARD, "pmix.job.size", UINT32, |data| unsafe { data.uint32 })
    }

    /// Publishes `value`, for after the next fence.
    pub fn put(&self, key: &str, value: &str) -> Result<(), Error> {
        let (key, text) = (c_string(key)?, c_string(value)?);
        let mut value = Value { kind: STRING, data: Data { string: text.as_ptr().cast_mut() } };
        // SAFETY: the library copies both strings before it returns.
        let status = unsafe { (self.library.put)(SCOPE_GLOBAL, key.as_ptr(), &mut value) };
        self.library.check("PMIx_Put", status)
    }

    /// What `rank` put under `key`.
    pub fn get(&self, rank: u32, key: &str) -> Result<String, Error> {
        // SAFETY: the value is null or a C string, which is the caller's to free.
        self.read(rank, key, STRING, |data| unsafe {
            let text = data.string.as_ref().map(|it| CStr::from_ptr(it).to_string_lossy().into());
            libc::free(data.string.cast());
            text.unwrap_or_default()
        })
    }

    /// Enters a barrier of all ranks, and returns at once.
    pub fn fence(&self) -> Result<Fence, Error> {
        unsafe extern "C" fn report(status: c_int, context: *mut c_void) {
            // SAFETY: this is the box that was made below, and it comes here only once.
            _ = unsafe { Box::from_raw(context.cast::<Sender<c_int>>()) }.send(status);
        }
        let (library, (sender, outcome)) = (self.library, mpsc::channel::<c_int>());
        // SAFETY: it takes nothing.
        library.check("PMIx_Commit", unsafe { (library.commit)() })?;
        let context = Box::into_raw(Box::new(sender)).cast();
        // SAFETY: the attribute is static. The library calls back only if it returns success.
        unsafe {
            match (library.fence_nb)(null(), 0, &COLLECT_DATA, 1, report, context) {
                SUCCESS => {}
                OPERATION_SUCCEEDED => report(SUCCESS, context),
                failure => report(failure, context),
            }
        }
        Ok(Fence { library, outcome })
    }

    /// Has the launcher end the whole job.
    pub fn abort(&self) -> Result<(), Error> {
        // SAFETY: the message is a C string, and no list of processes stands for all.
        let status = unsafe { (self.library.abort)(1, c"a rank is lost".as_ptr(), null_mut(), 0) };
        self.library.check("PMIx_Abort", status)
    }

    /// Tells the launcher that this rank ends in good order, once the library's other users have.
    pub fn finalize(self) -> Result<(), Error> {
        // SAFETY: it is given no attributes, and pairs with the call in `connect`.
        self.library.check("PMIx_Finalize", unsafe { (self.library.finalize)(null(), 0) })
    }

    fn read<T>(&self, rank: u32, key: &str, kind: u16, take: fn(&Data) -> T) -> Result<T, Error> {
        let (owner, name, mut value) = (Proc { rank, ..self.own }, c_string(key)?, null_mut());
        // SAFETY: all pointers are valid for the call.
        let status = unsafe { (self.library.get)(&owner, name.as_ptr(), null(), 0, &mut value) };
        self.library.check(&format!("PMIx_Get of {key}"), status)?;
        // SAFETY: on success the value is from `malloc`, and is the caller's.
        unsafe {
            let taken = value.as_ref().filter(|it| it.kind == kind).map(|it| take(&it.data));
            libc::free(value.cast());
            taken.ok_or_else(|| Error(format!("PMIx has a value of another type for {key}")))
        }
    }
}

/// A barrier that this rank has entered.
#[derive(Debug)]
pub struct Fence {
    library: &'static Library,
    outcome: Receiver<c_int>,
}

impl Fence {
    /// Says whether all ranks came within `timeout`.
    pub fn wait(&self, timeout: Duration) -> Result<bool, Error> {
        let Ok(status) = self.outcome.recv_timeout(timeout) else { return Ok(false) };
        self.library.check("PMIx_Fence", status).map(|()| true)
    }
}

fn c_string(text: &str) -> Result<CString, Error> {
    CString::new(text).map_err(|_| Error(format!("{text:?} holds a null byte")))
}
