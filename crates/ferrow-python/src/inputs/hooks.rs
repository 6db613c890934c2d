//! The functions of libc through which a row can read something, and what each of them reads.
//!
//! They all take at most six integers or pointers, which both supported processors pass in
//! registers whether or not the function is variadic. So one signature forwards any of them.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{fs, io, mem, slice};

use nix::libc::{self, AT_FDCWD};

use super::input::Kind;
use super::interpose::{self, Hook, Replacement};
use super::recorder::{self, Event};
use super::role::Role;

type Original = unsafe extern "C-unwind" fn(usize, ...) -> usize;
type Start = unsafe extern "C-unwind" fn(*mut c_void) -> *mut c_void;

/// The folder that stands for the working directory.
const CWD: usize = AT_FDCWD as usize;
/// The mode with which `mkdtemp` and Python's `tempfile` make a folder.
const PRIVATE_FOLDER: u32 = 0o700;

/// Each entry has the functions that are alike, their arguments, and what a call means. That is
/// noted before the call, so a file which changes while it is read counts as changed. What follows
/// `then` is noted after it.
macro_rules! hooks {
    ($($($name:literal)+ |$arguments:pat_param| $before:expr $(, then |$result:ident| $after:expr)?;)*) => {
        [$(hooks!(@alike [$($name)+] |$arguments| $before, {$(|$result| $after)?})),*]
    };
    (@alike [$($name:literal)+] |$arguments:pat_param| $before:expr, $then:tt) => {
        vec![$(hooks!(@one $name |$arguments| $before, $then)),+]
    };
    (@one $name:literal |$arguments:pat_param| $before:expr, {$(|$result:ident| $after:expr)?}) => {{
        static ORIGINALS: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];
        #[allow(unused_unsafe, unused_variables)]
        unsafe extern "C-unwind" fn hook<const VERSION: usize>(a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> usize {
            let $arguments = [a, b, c, d, e, f];
            // SAFETY: the entry takes for strings and streams only what the function's manual does.
            recorder::note(|| unsafe { $before });
            let original = ORIGINALS[VERSION].load(Ordering::Acquire);
            // SAFETY: it was stored before the hook was installed, and gets its caller's arguments.
            let result = unsafe { mem::transmute::<usize, Original>(original)(a, b, c, d, e, f) };
            $(
                let $result = result;
                // SAFETY: as above.
                recorder::note(|| unsafe { $after });
            )?
            result
        }
        hook_of($name, &[hook::<0> as *const (), hook::<1> as *const ()], &ORIGINALS)
    }};
}

fn hook_of(
    name: &'static CStr,
    functions: &[*const ()],
    originals: &'static [AtomicUsize],
) -> Hook {
    let replacement = |(&function, original)| Replacement { function: function as usize, original };
    Hook { name, replacements: functions.iter().zip(originals).map(replacement).collect() }
}

pub(super) fn install() -> io::Result<()> {
    let hooks = hooks! {
        c"open" c"open64" c"__open_2" c"__open64_2" |[name, flags, ..]| on_open(CWD, name, flags),
            then |fd| after_open(CWD, name, flags, fd);
        c"openat" c"openat64" c"__openat_2" c"__openat64_2"
            |[folder, name, flags, ..]| on_open(folder, name, flags),
            then |fd| after_open(folder, name, flags, fd);
        c"fopen" c"fopen64" c"freopen" c"freopen64"
            |[name, mode, ..]| on_open(CWD, name, stream_flags(text(mode)?)),
            then |stream| {
                let fd = (stream != 0).then(|| libc::fileno(stream as *mut _))?;
                after_open(CWD, name, stream_flags(text(mode)?), fd as usize)
            };
        c"stat" c"stat64" c"lstat" c"lstat64" c"access" c"eaccess" c"euidaccess"
            |[name, ..]| on_lookup(Kind::File, CWD, name);
        c"__xstat" c"__xstat64" c"__lxstat" c"__lxstat64"
            |[_, name, ..]| on_lookup(Kind::File, CWD, name);
        c"fstatat" c"fstatat64" c"statx" c"faccessat"
            |[folder, name, ..]| on_lookup(Kind::File, folder, name);
        c"__fxstatat" c"__fxstatat64" |[_, folder, name, ..]| on_lookup(Kind::File, folder, name);
        c"opendir" c"scandir" c"scandir64" |[name, ..]| on_lookup(Kind::Listing, CWD, name);
        c"fdopendir" |[fd, ..]| Some(Event::Read(Kind::Listing, path_of(fd as c_int)?));
        c"scandirat" c"scandirat64" |[folder, name, ..]| on_lookup(Kind::Listing, folder, name);
        c"readlink" c"__readlink_chk" c"realpath" c"__realpath_chk" c"canonicalize_file_name"
            |[name, ..]| on_lookup(Kind::Link, CWD, name);
        c"getxattr" c"lgetxattr" c"listxattr" c"llistxattr"
            |[name, ..]| on_lookup(Kind::File, CWD, name);
        c"readlinkat" c"__readlinkat_chk" |[folder, name, ..]| on_lookup(Kind::Link, folder, name);
        c"mkdir" |[name, mode, ..]| None, then |status| {
            let is_scratch = status as c_int == 0 && mode as u32 == PRIVATE_FOLDER;
            path(CWD, name).filter(|_| is_scratch).map(Event::MadeFolder)
        };
        c"getcwd" c"__getcwd_chk" c"get_current_dir_name"
            |_| Some(Event::Read(Kind::WorkingDirectory, PathBuf::new()));
        c"getenv" c"secure_getenv" |[name, ..]| Some(Event::Read(Kind::Variable, text(name)?.into()));
        c"tzset" c"localtime" c"localtime_r" c"mktime"
            |_| Some(Event::Read(Kind::Variable, "TZ".into()));
        c"setenv" |[name, _, overwrites, ..]| Some(match overwrites as c_int {
            0 => Event::Read(Kind::Variable, text(name)?.into()),
            _ => Event::SetVariable(text(name)?.into()),
        });
        c"unsetenv" |[name, ..]| Some(Event::SetVariable(text(name)?.into()));
        c"read" c"readv" c"pread" c"pread64" c"preadv" c"preadv64" c"preadv2" c"preadv64v2"
        c"__read_chk" c"__pread_chk" c"__pread64_chk" c"copy_file_range" c"splice"
            |[fd, ..]| Some(Event::ReadDescriptor(fd as c_int));
        c"sendfile" c"sendfile64" |[_, fd, ..]| Some(Event::ReadDescriptor(fd as c_int));
        // `getc` is too hot to hook, and `fscanf` has too many arguments. A seek comes before them.
        c"fseek" c"fseeko" c"fseeko64" c"fsetpos" c"fsetpos64" c"rewind"
            |[stream, ..]| on_stream(stream);
        c"fgets" c"fgets_unlocked" c"getline" |[_, _, stream, ..]| on_stream(stream);
        c"fread" c"fread_unlocked" c"__fgets_chk" c"__fgets_unlocked_chk" c"getdelim" c"__getdelim"
            |[_, _, _, stream, ..]| on_stream(stream);
        c"__fread_chk" c"__fread_unlocked_chk" |[_, _, _, _, stream, _]| on_stream(stream);
        c"mmap" c"mmap64" |[_, _, _, flags, fd, _]| {
            (flags as c_int & libc::MAP_ANONYMOUS == 0).then_some(Event::ReadDescriptor(fd as c_int))
        };
        c"connect" c"recv" c"recvfrom" c"recvmsg" c"recvmmsg" c"__recv_chk" c"__recvfrom_chk"
        c"getaddrinfo" c"gethostbyname" c"gethostbyname_r"
            |_| Some(Event::Uncheckable("a socket"));
        c"fork" c"execv" c"execve" c"execvp" c"posix_spawn" c"posix_spawnp" c"popen" c"system"
        c"forkpty" c"execvpe" c"execveat" c"fexecve" c"pidfd_spawn" c"pidfd_spawnp" c"wordexp"
            |_| Some(Event::Uncheckable("a child process"));
        c"shm_open" |[_, flags, ..]| None, then |fd| {
            let is_others = fd as c_int >= 0 && !creates(flags as c_int);
            Some(if is_others { Event::Uncheckable("shared memory") } else { made(None, fd)? })
        };
        c"shmat" |_| Some(Event::Uncheckable("shared memory"));
        c"glob" c"glob64" c"ftw" c"ftw64" c"nftw" c"nftw64" c"fts_open" c"fts64_open"
            |_| Some(Event::Uncheckable("a search of folders in C"));
    };
    let mut hooks: Vec<_> = hooks.into_iter().flatten().collect();
    let create_thread = [create_thread as *const ()];
    hooks.push(hook_of(c"pthread_create", &create_thread, slice::from_ref(&PTHREAD_CREATE)));
    // SAFETY: each replacement calls its original with the same arguments, and gives its result.
    unsafe { interpose::install(&hooks) }
}

static PTHREAD_CREATE: AtomicUsize = AtomicUsize::new(0);

/// A thread that is started for a row works for rows from then on, as those of a pool do.
unsafe extern "C-unwind" fn create_thread(
    thread: usize,
    attributes: usize,
    start: Start,
    argument: *mut c_void,
) -> c_int {
    unsafe extern "C-unwind" fn start_observed(boxed: *mut c_void) -> *mut c_void {
        // SAFETY: it is the box made below, which only this thread has.
        let (start, argument) = *unsafe { Box::from_raw(boxed.cast::<(Start, *mut c_void)>()) };
        Role::Helper.enter();
        // SAFETY: the thread was asked to make this call.
        unsafe { start(argument) }
    }

    // SAFETY: it was stored before the hook was installed.
    let original =
        unsafe { mem::transmute::<usize, Original>(PTHREAD_CREATE.load(Ordering::Acquire)) };
    if !recorder::is_observed() {
        // SAFETY: these are the caller's arguments.
        return unsafe { original(thread, attributes, start, argument) } as c_int;
    }
    let boxed = Box::into_raw(Box::new((start, argument)));
    // SAFETY: `start_observed` takes such a box.
    let status = unsafe { original(thread, attributes, start_observed as Start, boxed) } as c_int;
    if status != 0 {
        // SAFETY: no thread has taken it.
        drop(unsafe { Box::from_raw(boxed) });
    }
    status
}

/// # Safety
/// Here and below, `pointer` and `name` are null or point to a string that ends in a nul.
unsafe fn text<'a>(pointer: usize) -> Option<&'a OsStr> {
    // SAFETY: the caller says so.
    (pointer != 0).then(|| OsStr::from_bytes(unsafe { CStr::from_ptr(pointer as _) }.to_bytes()))
}

unsafe fn path(folder: usize, name: usize) -> Option<PathBuf> {
    // SAFETY: the caller says so.
    let name = Path::new(unsafe { text(name) }.filter(|name| !name.is_empty())?);
    let needs_no_folder = folder as c_int == AT_FDCWD || name.is_absolute();
    Some(if needs_no_folder { name.into() } else { path_of(folder as c_int)?.join(name) })
}

pub(super) fn path_of(fd: c_int) -> Option<PathBuf> {
    fs::read_link(format!("/proc/self/fd/{fd}")).ok()
}

unsafe fn on_lookup(kind: Kind, folder: usize, name: usize) -> Option<Event> {
    // SAFETY: the caller says so.
    Some(Event::Read(kind, unsafe { path(folder, name) }?))
}

unsafe fn on_open(folder: usize, name: usize, flags: usize) -> Option<Event> {
    let reads = flags as c_int & libc::O_ACCMODE != libc::O_WRONLY && !creates(flags as c_int);
    // SAFETY: the caller says so.
    reads.then(|| unsafe { on_lookup(Kind::File, folder, name) })?
}

unsafe fn after_open(folder: usize, name: usize, flags: usize, fd: usize) -> Option<Event> {
    // SAFETY: the caller says so.
    creates(flags as c_int).then(|| made(unsafe { path(folder, name) }, fd))?
}

/// # Safety
/// `stream` is an open `FILE`.
unsafe fn on_stream(stream: usize) -> Option<Event> {
    // SAFETY: the caller says so.
    Some(Event::ReadDescriptor(unsafe { libc::fileno(stream as *mut _) }))
}

fn made(path: Option<PathBuf>, fd: usize) -> Option<Event> {
    (fd as c_int >= 0).then_some(Event::MadeFile(path, fd as c_int))
}

/// Whether a file that is opened with `flags` starts out empty.
fn creates(flags: c_int) -> bool {
    let has = |wanted| flags & wanted == wanted;
    has(libc::O_TRUNC) || has(libc::O_CREAT | libc::O_EXCL) || has(libc::O_TMPFILE)
}

fn stream_flags(mode: &OsStr) -> usize {
    let flags = match mode.as_bytes() {
        [b'w', ..] => libc::O_TRUNC,
        [b'a', rest @ ..] if !rest.contains(&b'+') => libc::O_WRONLY,
        _ => libc::O_RDONLY,
    };
    flags as usize
}
