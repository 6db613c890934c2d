//! The threads that block on standard input and output. Neither stream is buffered.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::sync::mpsc::{self, Receiver, Sender};
use std::task::Waker;
use std::thread;

use ferrow::Bytes;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::CHUNK_BYTES;

/// How many chunks may wait for room in the transport.
const READ_AHEAD: usize = 4;

/// Passes on each read of standard input, and calls `waker`. The last is empty, or an error.
pub(super) fn read_input(waker: Waker) -> io::Result<Receiver<io::Result<Bytes>>> {
    let input = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let (sender, chunks) = mpsc::sync_channel(READ_AHEAD);
    let mut buffer = vec![0; CHUNK_BYTES];
    thread::Builder::new().name("input".into()).spawn(move || {
        let mut goes_on = true;
        while goes_on {
            let count = when_ready(&input, PollFlags::POLLIN, |mut file| file.read(&mut buffer));
            goes_on = matches!(count, Ok(1..));
            goes_on &= sender.send(count.map(|it| Bytes::copy_from_slice(&buffer[..it]))).is_ok();
            waker.wake_by_ref();
        }
    })?;
    Ok(chunks)
}

/// Writes each chunk to standard output. It passes on what every write returned, up to the first
/// error, and calls `waker`.
pub(super) fn write_output(
    waker: Waker,
) -> io::Result<(Sender<Bytes>, Receiver<io::Result<usize>>)> {
    let output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let (sender, chunks) = mpsc::channel::<Bytes>();
    let (report, writes) = mpsc::channel();
    thread::Builder::new().name("output".into()).spawn(move || {
        for mut chunk in chunks {
            while !chunk.is_empty() {
                let result = when_ready(&output, PollFlags::POLLOUT, |mut file| {
                    match file.write(&chunk)? {
                        0 => Err(ErrorKind::WriteZero.into()),
                        count => Ok(count),
                    }
                });
                let count = result.as_ref().ok().copied();
                _ = report.send(result);
                waker.wake_by_ref();
                let Some(count) = count else { return };
                chunk = chunk.split_off(count);
            }
        }
    })?;
    Ok((sender, writes))
}

/// Another program that shares the stream may have made it non-blocking.
fn when_ready(
    file: &File,
    ready: PollFlags,
    mut call: impl FnMut(&File) -> io::Result<usize>,
) -> io::Result<usize> {
    loop {
        match call(file) {
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
            {
                _ = poll(&mut [PollFd::new(file.as_fd(), ready)], PollTimeout::NONE);
            }
            result => return result,
        }
    }
}
