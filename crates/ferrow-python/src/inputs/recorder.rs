//! Collects what is read while rows are computed.
//!
//! A thread counts while it computes rows, and so does every thread that it starts meanwhile.
//! Others, such as a logger's or the one that sends a worker's batches, do not.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::ffi::{OsStr, OsString, c_int};
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, TryLockError};
use std::thread;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::libc;
use nix::sys::stat::{FileStat, fstat, major};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use super::hooks;
use super::input::{Input, Kind, hash};
use super::log::ENCODING;
use super::role::Role;

/// The major number of `/dev/null`, `/dev/zero` and `/dev/urandom`.
const MEMORY_DEVICES: u64 = 1;
const PTHREAD_CANCEL_DISABLE: c_int = 1;
/// For how long a hook waits for another thread's fork, which may in turn be waiting for it.
const FORK_TIMEOUT: Duration = Duration::from_secs(2);

unsafe extern "C" {
    safe fn pthread_setcancelstate(state: c_int, former: &mut c_int) -> c_int;
}

pub(super) enum Event {
    Read(Kind, PathBuf),
    ReadDescriptor(c_int),
    Uncheckable(&'static str),
    /// What a row has made is no input when it reads it back.
    MadeFile(Option<PathBuf>, c_int),
    MadeFolder(PathBuf),
    SetVariable(OsString),
}

type Shared = Arc<Mutex<Inputs>>;

/// The recorders that are running. What they share is locked under this lock, or under the GIL.
static RUNNING: Mutex<Vec<Shared>> = Mutex::new(Vec::new());
static IS_ANY_RUNNING: AtomicBool = AtomicBool::new(false);
/// Whether any recorder has come to use threads. Until then an unrelated thread takes no lock.
static OBSERVES_ALL_THREADS: AtomicBool = AtomicBool::new(false);
static IS_FORKING: AtomicBool = AtomicBool::new(false);
/// Whether a hook has given up waiting for a fork, so that the running recorders lack an event.
static HAS_MISSED: AtomicBool = AtomicBool::new(false);

type Running = MutexGuard<'static, Vec<Shared>>;

thread_local! {
    static OUTER_ROLES: RefCell<Vec<Role>> = const { RefCell::new(Vec::new()) };
    static HELD_FOR_FORK: Cell<Option<(Role, Running)>> = const { Cell::new(None) };
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Tells the running recorders of an event. Without one it costs a load.
#[inline]
pub(super) fn note(event: impl FnOnce() -> Option<Event>) {
    if !IS_ANY_RUNNING.load(Ordering::Relaxed) {
        return;
    }
    let role = Role::current();
    if role == Role::Paused
        || role == Role::Unrelated && !OBSERVES_ALL_THREADS.load(Ordering::Relaxed)
    {
        return;
    }
    let errno = Errno::last_raw();
    if let Some(event) = event()
        && (role != Role::Unrelated || matches!(event, Event::Read(Kind::File, _)))
    {
        record(&event);
    }
    Errno::set_raw(errno);
}

fn record(event: &Event) {
    let (role, mut cancel_state) = (Role::Paused.enter(), 0);
    // Rust's calls into libc must not unwind, as they would if the thread were cancelled in one.
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut cancel_state);
    match running_unless_stuck() {
        Some(running) => running.iter().for_each(|inputs| lock(inputs).add(event, role)),
        None => HAS_MISSED.store(true, Ordering::Relaxed),
    }
    pthread_setcancelstate(cancel_state, &mut 0);
    role.enter();
}

/// A fork holds the lock while other libraries prepare for it, and some wait for their threads.
fn running_unless_stuck() -> Option<Running> {
    let mut since = None;
    loop {
        match RUNNING.try_lock() {
            Ok(running) => return Some(running),
            Err(TryLockError::Poisoned(error)) => return Some(error.into_inner()),
            Err(TryLockError::WouldBlock) => thread::sleep(Duration::from_micros(20)),
        }
        since = IS_FORKING.load(Ordering::Relaxed).then(|| since.unwrap_or_else(Instant::now));
        if since.is_some_and(|it| HAS_MISSED.load(Ordering::Relaxed) || it.elapsed() > FORK_TIMEOUT)
        {
            return None;
        }
    }
}

/// Installs the hooks once, and says what is in the way if that fails.
fn install_error() -> Option<&'static str> {
    // Other libraries' handlers run between these on the same thread, and may call hooks.
    extern "C" fn before_fork() {
        _ = HELD_FOR_FORK.try_with(|held| {
            held.set(Some((Role::Paused.enter(), lock(&RUNNING))));
            IS_FORKING.store(true, Ordering::Relaxed);
        });
    }
    fn after_fork() -> Option<Running> {
        let (role, running) = HELD_FOR_FORK.try_with(Cell::take).ok()??;
        IS_FORKING.store(false, Ordering::Relaxed);
        role.enter();
        Some(running)
    }
    extern "C" fn in_parent() {
        drop(after_fork());
    }
    extern "C" fn in_child() {
        IS_ANY_RUNNING.store(false, Ordering::Relaxed);
        HAS_MISSED.store(false, Ordering::Relaxed);
        if let Some(mut running) = after_fork() {
            running.clear();
        }
    }

    static ERROR: OnceLock<Option<String>> = OnceLock::new();
    let install = || {
        // SAFETY: the handlers are functions of a module that is never unloaded.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
        let error = Role::prepare().and_then(|()| hooks::install()).err()?;
        Some(format!("a process whose reads cannot be observed ({error})"))
    };
    ERROR.get_or_init(install).as_deref()
}

#[derive(Default)]
struct Inputs {
    /// Those that no log has yet.
    pending: Vec<Input>,
    /// Hashes of the kinds and names that need not be recorded again.
    known: HashSet<(Kind, u64)>,
    /// The same for files, by device and inode.
    known_files: HashSet<(u64, u64)>,
    scratch_folders: HashSet<PathBuf>,
    uncheckable: Option<String>,
    /// Whether rows open files on other threads. One of those may be older than any recorder.
    uses_threads: bool,
}

impl Inputs {
    fn add(&mut self, event: &Event, role: Role) {
        match event {
            _ if role == Role::Unrelated && !self.uses_threads => {}
            Event::Read(kind, name) => {
                let is_new = self.read(*kind, name);
                if is_new && role == Role::Helper && *kind == Kind::File {
                    self.use_threads();
                }
            }
            Event::ReadDescriptor(fd) => self.read_descriptor(*fd),
            Event::Uncheckable(cause) => self.mark_uncheckable(cause),
            Event::MadeFile(path, fd) => {
                path.iter().for_each(|path| _ = self.is_new(Kind::File, path.as_os_str()));
                self.known_files.extend(stat_fd(*fd).map(|file| (file.st_dev, file.st_ino)));
            }
            Event::MadeFolder(path) => _ = self.scratch_folders.insert(path.clone()),
            Event::SetVariable(name) => _ = self.is_new(Kind::Variable, name),
        }
    }

    fn use_threads(&mut self) {
        self.uses_threads = true;
        OBSERVES_ALL_THREADS.store(true, Ordering::Relaxed);
    }

    fn is_new(&mut self, kind: Kind, name: &OsStr) -> bool {
        self.known.insert((kind, hash(name.as_bytes())))
    }

    fn read(&mut self, kind: Kind, name: &Path) -> bool {
        let is_path = !kind.is_per_process();
        let is_scratch = || name.ancestors().any(|it| self.scratch_folders.contains(it));
        if is_path && (is_ignored(name) || !self.scratch_folders.is_empty() && is_scratch())
            || !self.is_new(kind, name.as_os_str())
        {
            return false;
        }
        if is_path && name.is_relative() {
            self.read(Kind::WorkingDirectory, Path::new(""));
        }
        let (input, file) = match kind {
            Kind::File => Input::settled_file(name),
            _ => (Input::new(kind, name.as_os_str()), None),
        };
        self.known_files.extend(file.filter(|it| it.is_file()).map(|it| (it.dev(), it.ino())));
        self.pending.push(input);
        true
    }

    /// The descriptor may have been open since before any row was computed.
    fn read_descriptor(&mut self, fd: c_int) {
        let Some(file) = stat_fd(fd) else { return };
        match file.st_mode & libc::S_IFMT {
            libc::S_IFREG if !self.known_files.insert((file.st_dev, file.st_ino)) => {}
            libc::S_IFREG => match hooks::path_of(fd).filter(|_| file.st_nlink > 0) {
                Some(path) => _ = self.read(Kind::File, &path),
                None => self.mark_uncheckable("a file that has no name"),
            },
            libc::S_IFSOCK => self.mark_uncheckable("a socket"),
            libc::S_IFIFO => self.mark_uncheckable("a pipe"),
            libc::S_IFCHR if major(file.st_rdev) == MEMORY_DEVICES => {}
            libc::S_IFCHR | libc::S_IFBLK => self.mark_uncheckable("a device"),
            _ => {}
        }
    }

    fn mark_uncheckable(&mut self, cause: &str) {
        if self.uncheckable.is_none() {
            self.uncheckable = Some(cause.into());
            self.pending.push(Input::new(Kind::Run, cause.as_ref()));
        }
    }
}

fn stat_fd(fd: c_int) -> Option<FileStat> {
    // SAFETY: the caller of the hook is using the descriptor, and a closed one gives an error.
    (fd >= 0).then(|| fstat(unsafe { BorrowedFd::borrow_raw(fd) }).ok())?
}

/// Libraries ask the kernel about the machine, and Python keeps compiled copies of modules.
fn is_ignored(path: &Path) -> bool {
    let is_kernels = ["/proc", "/sys", "/dev"].iter().any(|folder| path.starts_with(folder));
    is_kernels && !path.starts_with("/dev/shm") || path.extension().is_some_and(|it| it == "pyc")
}

/// Records what is read inside its `with` blocks, each thing once.
#[pyclass(frozen, module = "ferrow._native")]
pub(crate) struct Recorder(Shared);

#[pymethods]
impl Recorder {
    #[new]
    fn new() -> Self {
        let mut inputs = Inputs::default();
        install_error().into_iter().for_each(|cause| inputs.mark_uncheckable(cause));
        Self(Arc::new(Mutex::new(inputs)))
    }

    fn __enter__(&self) {
        let mut running = lock(&RUNNING);
        running.push(self.0.clone());
        IS_ANY_RUNNING.store(true, Ordering::Relaxed);
        OUTER_ROLES.with_borrow_mut(|roles| roles.push(Role::Computing.enter()));
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyAny>) {
        OUTER_ROLES.with_borrow_mut(Vec::pop).unwrap_or(Role::Unrelated).enter();
        let mut running = lock(&RUNNING);
        if HAS_MISSED.swap(false, Ordering::Relaxed) {
            running.iter().for_each(|inputs| {
                lock(inputs).mark_uncheckable("a thread that read during a fork")
            });
        }
        if let Some(position) = running.iter().position(|it| Arc::ptr_eq(it, &self.0)) {
            running.swap_remove(position);
        }
        IS_ANY_RUNNING.store(!running.is_empty(), Ordering::Relaxed);
    }

    /// The first thing that was read and that no later run can check.
    #[getter]
    fn uncheckable(&self) -> Option<String> {
        lock(&self.0).uncheckable.clone()
    }

    fn __getstate__(&self) -> PyResult<Vec<u8>> {
        let inputs = lock(&self.0);
        let state = (&inputs.pending, &inputs.uncheckable, inputs.uses_threads);
        bincode::encode_to_vec(state, ENCODING).map_err(|it| PyValueError::new_err(it.to_string()))
    }

    /// Adds what another recorder has, which `pickle` does to a new one.
    fn __setstate__(&self, state: &[u8]) -> PyResult<()> {
        let ((pending, uncheckable, uses_threads), _): ((Vec<Input>, Option<String>, bool), _) =
            bincode::decode_from_slice(state, ENCODING)
                .map_err(|error| PyValueError::new_err(error.to_string()))?;
        let mut inputs = lock(&self.0);
        for input in pending {
            if input.kind != Kind::Run && inputs.is_new(input.kind, OsStr::from_bytes(&input.name))
            {
                inputs.pending.push(input);
            }
        }
        uncheckable.iter().for_each(|cause| inputs.mark_uncheckable(cause));
        if uses_threads {
            inputs.use_threads();
        }
        Ok(())
    }
}

impl Recorder {
    /// They stay until they are [forgotten](Self::forget), so no thread's rows get ahead of them.
    pub(super) fn pending(&self) -> Vec<Input> {
        lock(&self.0).pending.clone()
    }

    pub(super) fn forget(&self, logged: &[Input]) {
        let pending = &mut lock(&self.0).pending;
        if pending.starts_with(logged) {
            pending.drain(..logged.len());
        }
    }
}

/// Counts a file as read, if this thread is observed.
#[pyfunction]
pub(crate) fn note_file(path: PathBuf) {
    note(|| Some(Event::Read(Kind::File, path)));
}

/// Counts an environment variable as read, if this thread is observed.
#[pyfunction]
pub(crate) fn note_variable(name: PathBuf) {
    note(|| Some(Event::Read(Kind::Variable, name)));
}

/// Counts something that no later run can check as read, if this thread is observed.
#[pyfunction]
pub(crate) fn note_uncheckable(cause: &str) {
    if is_observed() {
        lock(&RUNNING).iter().for_each(|inputs| lock(inputs).mark_uncheckable(cause));
    }
}

/// Whether this thread works for rows that are being recorded.
#[pyfunction]
pub(crate) fn is_observed() -> bool {
    IS_ANY_RUNNING.load(Ordering::Relaxed)
        && matches!(Role::current(), Role::Computing | Role::Helper)
}

/// Calls `function`, and records nothing of what this thread reads meanwhile.
#[pyfunction]
pub(crate) fn unobserved<'py>(function: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let role = Role::Paused.enter();
    let outcome = function.call0();
    role.enter();
    outcome
}
