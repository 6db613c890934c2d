//! The socket from the launcher to the daemon. It carries the launcher's standard input, and then a
//! byte for each signal. When it closes, the launcher has died.

use std::io::{self, IoSlice, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use nix::sys::signal::Signal::{self, *};
use procfs::process::Process;

use super::error::{LaunchError, Result};

/// The signals that ask a job to end.
pub(super) const STOP_SIGNALS: [Signal; 4] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM];
const OTHER_SIGNALS: [Signal; 4] = [SIGUSR1, SIGUSR2, SIGTSTP, SIGCONT];
const FROM_TERMINAL: u8 = 0x80;

#[derive(Clone, Copy, Debug)]
pub(super) struct Forwarded {
    pub(super) signal: Signal,
    /// Whether a key on the terminal sent it, so that the ranks have it already.
    pub(super) from_terminal: bool,
}

/// The signals to pass on. One that is ignored, as under `nohup`, stays so for the whole job.
pub(super) fn forwarded_signals() -> Vec<Signal> {
    let ignored = Process::myself().and_then(|it| it.stat()).map_or(0, |stat| stat.sigignore);
    STOP_SIGNALS
        .into_iter()
        .chain(OTHER_SIGNALS)
        .filter(|it| ignored >> (*it as u32 - 1) & 1 == 0)
        .collect()
}

pub(super) struct SignalSocket(pub(super) UnixStream);

impl SignalSocket {
    /// The launcher's end, and what to give the daemon as its standard input.
    pub(super) fn pair() -> io::Result<(Self, OwnedFd)> {
        let (own, daemons) = UnixStream::pair()?;
        let input = io::stdin().as_fd().try_clone_to_owned()?;
        ferrow_os::send(own.as_fd(), &[IoSlice::new(&[0])], &[input])?;
        Ok((Self(own), daemons.into()))
    }

    /// The daemon's end, and the launcher's standard input.
    pub(super) fn inherit() -> Result<(Self, OwnedFd)> {
        let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        let (mut byte, mut descriptors) = (bytes::BytesMut::with_capacity(1), Vec::new());
        let buffers = [(&mut byte, 1), (&mut Default::default(), 0)];
        let received = ferrow_os::receive(socket.as_fd(), buffers, Some(&mut descriptors));
        let input = received.ok().and(descriptors.pop());
        let by_hand = || LaunchError::new("only `ferrow run` itself can start a job's daemon");
        Ok((Self(socket), input.ok_or_else(by_hand)?))
    }

    pub(super) fn send(&mut self, forwarded: Forwarded) {
        let flag = if forwarded.from_terminal { FROM_TERMINAL } else { 0 };
        // If the daemon has gone, the launcher is about to see that.
        _ = self.0.write_all(&[forwarded.signal as u8 | flag]);
    }
}

impl Iterator for SignalSocket {
    type Item = Forwarded;

    fn next(&mut self) -> Option<Forwarded> {
        let mut byte = [0];
        self.0.read_exact(&mut byte).ok()?;
        let signal = Signal::try_from(i32::from(byte[0] & !FROM_TERMINAL)).ok()?;
        Some(Forwarded { signal, from_terminal: byte[0] & FROM_TERMINAL != 0 })
    }
}
