//! What the shm provider leaves to its user: its files, and the locks of a peer that has died.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{io, thread};

use ferrow_os::{CloseOnFork, Process};
use memmap2::{MmapOptions, MmapRaw};
use nix::libc;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use socket2::Socket;

/// Some versions guard each endpoint's memory with a spin lock, at this offset of its file.
const LOCK_OFFSET: usize = 24;
const UNLOCK_EVERY: Duration = Duration::from_millis(5);

/// The files of an endpoint and its peer.
pub(crate) struct SharedMemory {
    own_file: Option<PathBuf>,
    unlocker: Option<(mpsc::Sender<()>, thread::JoinHandle<()>)>,
    process: Process,
}

impl SharedMemory {
    /// Checks that the endpoint named `peer` can be reached. `control` must get no more data, and
    /// reach its end only once the peer has stopped using its endpoint for good. A lock is
    /// touched only in files that start with the `locked_layout`.
    pub(crate) fn watch(
        own: &[u8],
        peer: &[u8],
        control: Arc<CloseOnFork<Socket>>,
        locked_layout: Option<u8>,
    ) -> io::Result<Self> {
        let own_file = file_of(own)?;
        let headers = [map_header(&own_file)?, map_header(&file_of(peer)?)?];
        let mut unlocker = None;
        // SAFETY: the mapping has that byte, which is written before an endpoint has a name.
        let layout_of = |header: &MmapRaw| unsafe { header.as_ptr().read_volatile() };
        if headers.iter().all(|header| Some(layout_of(header)) == locked_layout) {
            let (stop, stopped) = mpsc::channel();
            let work = move || unlock_after_peer(&**control, &headers, &stopped);
            unlocker = Some((stop, thread::Builder::new().name("ferrow-shm".into()).spawn(work)?));
        }
        Ok(Self { own_file: Some(own_file), unlocker, process: Process::current() })
    }

    /// Removes this side's file, which the peer has mapped by now. A kill then leaves nothing.
    pub(crate) fn unlink(&mut self) {
        _ = self.own_file.take().map(fs::remove_file);
    }
}

impl Drop for SharedMemory {
    /// The control socket must have reached its end.
    fn drop(&mut self) {
        match self.unlocker.take() {
            Some((stop, thread)) if self.process.is_current() => {
                drop(stop);
                _ = thread.join();
            }
            inherited => std::mem::forget(inherited),
        }
    }
}

fn file_of(name: &[u8]) -> io::Result<PathBuf> {
    let name = name.split(|byte| *byte == 0).next().and_then(|name| str::from_utf8(name).ok());
    name.and_then(|name| name.strip_prefix("fi_shm://"))
        .filter(|file| file.bytes().all(|byte| byte.is_ascii_digit() || byte == b':'))
        .map(|file| PathBuf::from("/dev/shm").join(file))
        .ok_or_else(|| io::Error::new(io::ErrorKind::InvalidData, "that is no shm endpoint's name"))
}

fn map_header(path: &Path) -> io::Result<MmapRaw> {
    let file = File::options().read(true).write(true).open(path).map_err(|cause| {
        let why = "shm reaches only this user's processes, with the same /dev/shm";
        io::Error::new(cause.kind(), format!("{why} ({}: {cause})", path.display()))
    })?;
    let length = LOCK_OFFSET + size_of::<libc::pthread_spinlock_t>();
    let found = file.metadata()?;
    if found.len() < length as u64 || found.uid() != nix::unistd::geteuid().as_raw() {
        let problem = "the peer's endpoint is empty, or another user's";
        return Err(io::Error::new(io::ErrorKind::PermissionDenied, problem));
    }
    MmapOptions::new().len(length).map_raw(&file)
}

/// A peer that is killed inside the provider keeps a lock for ever, and this side's next call
/// would spin on it. So once the peer is gone, this opens both locks until it is `stopped`.
fn unlock_after_peer(control: &impl AsFd, headers: &[MmapRaw; 2], stopped: &mpsc::Receiver<()>) {
    let mut watched = [PollFd::new(control.as_fd(), PollFlags::POLLIN)];
    while poll(&mut watched, PollTimeout::NONE).is_err() {}
    while stopped.recv_timeout(UNLOCK_EVERY) == Err(mpsc::RecvTimeoutError::Timeout) {
        for header in headers {
            // SAFETY: the mapping covers the lock. Only the two endpoints ever take it, and one
            // is gone, so the lock has nobody left to keep out. Unlocking is one atomic store.
            unsafe { libc::pthread_spin_unlock(header.as_mut_ptr().add(LOCK_OFFSET).cast()) };
        }
    }
}
