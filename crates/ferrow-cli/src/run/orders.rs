//! What the launcher tells the daemon: first its standard input, and then a byte for each signal.
//! The end of the socket is the launcher's death.

use std::fs;
use std::io::{self, IoSlice, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result};
use nix::sys::signal::Signal::{self, *};

/// The signals that ask a job to end.
pub(super) const ENDING: [Signal; 4] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM];
const OTHERS: [Signal; 4] = [SIGUSR1, SIGUSR2, SIGTSTP, SIGCONT];
const FROM_TERMINAL: u8 = 0x80;

#[derive(Clone, Copy, Debug)]
pub(super) struct Order {
    pub(super) signal: Signal,
    /// Whether a key on the terminal sent it, so that the ranks have it already.
    pub(super) from_terminal: bool,
}

/// The signals to pass on. One that is ignored, as under `nohup`, stays so for the whole job.
pub(super) fn passed_signals() -> Vec<Signal> {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let ignored = mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok()).unwrap_or(0);
    ENDING.into_iter().chain(OTHERS).filter(|it| ignored >> (*it as u32 - 1) & 1 == 0).collect()
}

pub(super) struct Orders(pub(super) UnixStream);

impl Orders {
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
        Ok((Self(socket), input.context("only `ferrow run` itself can start a job's daemon")?))
    }

    pub(super) fn give(&mut self, order: Order) {
        let flag = if order.from_terminal { FROM_TERMINAL } else { 0 };
        // If the daemon has gone, the launcher is about to see that.
        _ = self.0.write_all(&[order.signal as u8 | flag]);
    }
}

impl Iterator for Orders {
    type Item = Order;

    fn next(&mut self) -> Option<Order> {
        let mut byte = [0];
        self.0.read_exact(&mut byte).ok()?;
        let signal = Signal::try_from(i32::from(byte[0] & !FROM_TERMINAL)).ok()?;
        Some(Order { signal, from_terminal: byte[0] & FROM_TERMINAL != 0 })
    }
}
