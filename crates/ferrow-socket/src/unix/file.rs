//! Unix socket files: paths of any length, and replacing those of servers that have died.

use std::fs::{self, File, OpenOptions, Permissions, TryLockError};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{io, thread};

use ferrow_os::Process;
use nix::sys::stat::{Mode, fchmod};
use socket2::{Domain, SockAddr, Socket, Type};

/// A listener's entry in the file system, which is removed with it.
#[derive(Debug)]
pub(crate) struct SocketFile {
    path: PathBuf,
    identity: (u64, u64),
    owner: Process,
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if self.owner.is_current() && identity(&self.path).is_ok_and(|found| found == self.identity)
        {
            _ = fs::remove_file(&self.path);
        }
    }
}

fn identity(path: &Path) -> io::Result<(u64, u64)> {
    fs::symlink_metadata(path).map(|metadata| (metadata.dev(), metadata.ino()))
}

/// A short path to whatever `file` has open. A socket address holds only 107 bytes.
fn short_path(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

fn new_socket() -> io::Result<Socket> {
    Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)
}

/// Connects at once, or fails. A full backlog is `WouldBlock`.
pub(crate) fn connect(path: &Path) -> io::Result<Socket> {
    let socket = new_socket()?;
    if let Ok(address) = SockAddr::unix(path) {
        socket.connect(&address)?;
    } else {
        let file = OpenOptions::new().read(true).custom_flags(nix::libc::O_PATH).open(path)?;
        socket.connect(&SockAddr::unix(short_path(&file))?)?;
    }
    Ok(socket)
}

/// Listens at `path`. A socket there that nobody listens on is replaced; nothing else is.
pub(crate) fn listen(path: &Path, group: Option<u32>) -> io::Result<(Socket, SocketFile)> {
    let parent = path.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new("."));
    let directory = File::open(parent)?;
    lock(&directory)?;
    let listening = remove_dead(path).and_then(|()| bind(&directory, path, group));
    // Closing would not unlock it if another thread had forked meanwhile.
    _ = directory.unlock();
    listening
}

/// Keeps two starting servers from each taking the other's socket for dead.
fn lock(directory: &File) -> io::Result<()> {
    for _ in 0..2000 {
        match directory.try_lock() {
            Err(TryLockError::WouldBlock) => thread::sleep(Duration::from_millis(1)),
            // Some network file systems cannot lock a directory. Only that race is left open.
            Ok(()) | Err(TryLockError::Error(_)) => return Ok(()),
        }
    }
    Err(io::Error::new(io::ErrorKind::TimedOut, "another program holds a lock on its directory"))
}

fn remove_dead(path: &Path) -> io::Result<()> {
    match fs::symlink_metadata(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        Ok(found) if !found.file_type().is_socket() => {
            let problem = "a file that is not a socket is in the way";
            return Err(io::Error::new(io::ErrorKind::AlreadyExists, problem));
        }
        found => found?,
    };
    match connect(path).map_err(|error| (error.kind(), error)) {
        Err((io::ErrorKind::ConnectionRefused, _)) => fs::remove_file(path),
        Err((io::ErrorKind::NotFound, _)) => Ok(()),
        Ok(_) | Err((io::ErrorKind::WouldBlock, _)) => Err(io::ErrorKind::AddrInUse.into()),
        Err((_, error)) => Err(error),
    }
}

fn bind(directory: &File, path: &Path, group: Option<u32>) -> io::Result<(Socket, SocketFile)> {
    let socket = new_socket()?;
    // Linux gives the file the socket's mode, so it is never open to others.
    fchmod(&socket, Mode::S_IRUSR | Mode::S_IWUSR)?;
    if let Ok(address) = SockAddr::unix(path) {
        socket.bind(&address)?;
    } else {
        let temporary = short_path(directory).join(format!(".ferrow-{:x}", getrandom::u64()?));
        socket.bind(&SockAddr::unix(&temporary)?)?;
        let linked = fs::hard_link(&temporary, path);
        fs::remove_file(&temporary).and(linked)?;
    }
    let file =
        SocketFile { path: path.into(), identity: identity(path)?, owner: Process::current() };
    share(path, group, 0o660)?;
    socket.listen(ferrow_os::LISTEN_BACKLOG)?;
    Ok((socket, file))
}

/// Whether nothing is at `path`, after making its directory again if that is gone too.
pub(crate) fn needs_restoring(path: &Path, group: Option<u32>) -> bool {
    let is_missing =
        |path: &Path| identity(path).is_err_and(|error| error.kind() == io::ErrorKind::NotFound);
    let Some(directory) = path.parent().filter(|directory| is_missing(directory)) else {
        return is_missing(path);
    };
    ferrow_os::ensure_private_directory(directory)
        .and_then(|()| share(directory, group, 0o750))
        .is_ok()
}

fn share(path: &Path, group: Option<u32>, mode: u32) -> io::Result<()> {
    let Some(group) = group else { return Ok(()) };
    chown(path, None, Some(group))
        .and_then(|()| fs::set_permissions(path, Permissions::from_mode(mode)))
        .map_err(|cause| {
            io::Error::new(cause.kind(), format!("cannot share it with group {group}: {cause}"))
        })
}
