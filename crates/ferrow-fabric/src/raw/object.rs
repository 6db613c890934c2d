//! Owning libfabric's objects, and reading its return codes.
//!
//! The calls that find, open and close objects take locks of the whole process, so each of them
//! runs under a [`ForkDelay`].

use std::ffi::{CStr, c_char, c_int, c_void};
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::{Arc, OnceLock};
use std::{io, ptr};

use ferrow_os::{ForkDelay, Process};
use libfabric_sys::{FI_EAGAIN, FI_GETWAIT, Library, call, fid, fid_fabric};

use super::Info;

pub(super) const TRY_AGAIN: isize = -(FI_EAGAIN as isize);

/// The longest name of an endpoint, which is shm's.
pub(crate) const MAX_NAME_BYTES: usize = 256;
/// An endpoint's name, padded with zeroes.
pub(crate) type Name = [u8; MAX_NAME_BYTES];

static LOADER: OnceLock<Process> = OnceLock::new();

pub(crate) fn library() -> io::Result<&'static Library> {
    let _delay = ForkDelay::begin();
    LOADER.get_or_init(Process::current);
    Library::load().map_err(|missing| io::Error::new(io::ErrorKind::Unsupported, missing))
}

/// Whether this process was forked from one that had loaded the library.
pub(crate) fn library_is_inherited() -> bool {
    LOADER.get().is_some_and(|loader| !loader.is_current())
}

/// The count that `function` returned, or its error.
#[inline]
pub(super) fn check(function: &str, code: isize) -> io::Result<usize> {
    usize::try_from(code).map_err(|_| explain(function, code.unsigned_abs() as c_int, ""))
}

/// Whether the provider took an operation. If not, it may after some progress.
#[inline]
pub(super) fn taken(function: &str, code: isize) -> io::Result<bool> {
    if code == TRY_AGAIN { Ok(false) } else { check(function, code).map(|_| true) }
}

/// The error numbered `errno`, with the provider's own `detail` if that says more.
#[cold]
pub(super) fn explain(subject: &str, errno: c_int, detail: &str) -> io::Error {
    // SAFETY: fi_strerror takes any number, and returns a constant C string.
    let said = library().map(|library| unsafe { text((library.fi_strerror)(errno)) });
    let said = said.unwrap_or_default();
    let message = match detail {
        detail if detail.is_empty() || detail == said => format!("{subject}: {said}"),
        detail => format!("{subject}: {said} (the provider says: {detail})"),
    };
    io::Error::new(io::Error::from_raw_os_error(errno).kind(), message)
}

/// # Safety
/// `string` must be null or a C string.
pub(super) unsafe fn text(string: *const c_char) -> String {
    // SAFETY: as the caller says.
    let string = (!string.is_null()).then(|| unsafe { CStr::from_ptr(string) });
    string.unwrap_or_default().to_string_lossy().into()
}

/// An object that starts with a `struct fid`. It is closed when dropped, but never by a forked
/// child, which would close the parent's connections.
pub(super) struct Object<T> {
    pointer: *mut T,
    process: Process,
    /// What a queue signals on. The queue owns it.
    descriptor: Option<RawFd>,
}

// SAFETY: no object is tied to a thread. Each domain and all that is opened on it have one owner,
// as `FI_THREAD_DOMAIN` asks.
unsafe impl<T> Send for Object<T> {}

impl<T> Object<T> {
    /// Owns the object that `open`, a call of `function`, stores.
    ///
    /// # Safety
    /// Unless it fails, `open` must store an open object that starts with a `struct fid`. What that
    /// is opened on must outlive it.
    pub(super) unsafe fn open(
        function: &str,
        open: impl FnOnce(*mut *mut T) -> isize,
    ) -> io::Result<Self> {
        let _delay = ForkDelay::begin();
        let mut pointer = ptr::null_mut();
        check(function, open(&raw mut pointer))?;
        Ok(Self { pointer, process: Process::current(), descriptor: None })
    }

    /// Valid until [`close`](Self::close) succeeds.
    #[inline]
    pub(super) fn get(&self) -> *mut T {
        self.pointer
    }

    /// Whether it belongs to the process from which this one was forked.
    pub(super) fn is_inherited(&self) -> bool {
        !self.process.is_current()
    }

    pub(super) fn fid(&self) -> *mut fid {
        self.pointer.cast()
    }

    pub(super) fn bind<U>(&self, other: &Object<U>, flags: u32) -> io::Result<()> {
        // SAFETY: both are open. A provider refuses to close an object that another is bound to.
        check("fi_bind", unsafe { call!(self.fid(), ops.bind(other.fid(), flags.into())) })
            .map(drop)
    }

    pub(super) fn enable(&self) -> io::Result<()> {
        let _delay = ForkDelay::begin();
        let command = libfabric_sys::FI_ENABLE as c_int;
        // SAFETY: the object is open, and the command takes no argument.
        check("fi_enable", unsafe { call!(self.fid(), ops.control(command, ptr::null_mut())) })
            .map(drop)
    }

    /// # Safety
    /// The object must be a queue that was opened with `FI_WAIT_FD`.
    pub(super) unsafe fn with_descriptor(mut self) -> io::Result<Self> {
        let mut descriptor: RawFd = -1;
        let place = (&raw mut descriptor).cast::<c_void>();
        // SAFETY: for such a queue, `FI_GETWAIT` stores an int.
        check("fi_control", unsafe { call!(self.fid(), ops.control(FI_GETWAIT as c_int, place)) })?;
        self.descriptor = (descriptor >= 0).then_some(descriptor);
        Ok(self)
    }

    /// That of a queue, after [`with_descriptor`](Self::with_descriptor).
    pub(super) fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: a queue keeps its descriptor open until it is closed itself.
        self.descriptor.map(|descriptor| unsafe { BorrowedFd::borrow_raw(descriptor) })
    }

    /// Returns whether the object is now closed.
    ///
    /// # Safety
    /// Once it is, only `close` and `drop` may be called.
    pub(super) unsafe fn close(&mut self) -> bool {
        let _delay = ForkDelay::begin();
        // SAFETY: a pointer that is not null is open, in the process that opened it.
        let close = || unsafe { call!(self.fid(), ops.close()) };
        if !self.pointer.is_null() && !self.is_inherited() && close() == 0 {
            self.pointer = ptr::null_mut();
        }
        self.pointer.is_null()
    }
}

impl<T> Drop for Object<T> {
    fn drop(&mut self) {
        // SAFETY: nothing follows.
        unsafe { self.close() };
    }
}

/// One provider's view of a network.
pub(super) struct Fabric(pub(super) Object<fid_fabric>);

// SAFETY: fi_domain(3): calls on a fabric are thread safe whatever the threading model.
unsafe impl Sync for Fabric {}

impl Fabric {
    pub(super) fn open(info: &Info) -> io::Result<Arc<Self>> {
        let (open, attributes) = (library()?.fi_fabric, info.get().fabric_attr);
        // SAFETY: the attributes are as fi_getinfo returned them.
        let fabric = unsafe {
            Object::open("fi_fabric", |fabric| open(attributes, fabric, ptr::null_mut()) as isize)
        }?;
        Ok(Arc::new(Self(fabric)))
    }

    /// Whether the descriptor of `queue` will signal whatever comes next.
    ///
    /// # Safety
    /// `queue` must be a queue of this fabric that was opened with `FI_WAIT_FD`.
    pub(super) unsafe fn may_wait<T>(&self, queue: &Object<T>) -> io::Result<bool> {
        // SAFETY: as the caller says.
        taken("fi_trywait", unsafe { call!(self.0.get(), ops.trywait(&mut queue.fid(), 1)) })
    }
}
