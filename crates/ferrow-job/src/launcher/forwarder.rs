//! From the ranks' pipes to standard output or standard error. Each has a thread of its own, so a
//! slow reader holds up only the ranks that write to it, and never the daemon.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;

use ferrow_os::Notifier;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::signal::{SigSet, Signal};

use super::line_merger::LineMerger;

const READ_BYTES: usize = 64 << 10;
/// Enough to empty the largest pipe or terminal. Only a process outside the job can keep writing.
const LAST_ROUNDS: usize = 256;
/// A whole machine has only 4,096 by default.
const MAX_TERMINALS: usize = 256;
const FINISH: u64 = u64::MAX;

pub(super) struct Forwarder {
    pub(super) name: &'static str,
    to: File,
    /// By rank.
    pipes: Vec<Option<File>>,
}

impl Forwarder {
    /// One for each of the two, or a single one if they are the same file, as a terminal is. A
    /// rank's output and errors then stay in the order in which it wrote them.
    pub(super) fn standard() -> io::Result<Vec<Self>> {
        let to = |name, descriptor: BorrowedFd<'_>| -> io::Result<_> {
            let to = File::from(descriptor.try_clone_to_owned()?);
            let identity = to.metadata().map(|it| (it.dev(), it.ino()))?;
            Ok((Self { name, to, pipes: Vec::new() }, identity))
        };
        let (output, first) = to("standard output", io::stdout().as_fd())?;
        let (errors, second) = to("standard error", io::stderr().as_fd())?;
        Ok(if first == second { vec![output] } else { vec![output, errors] })
    }

    /// A pipe for the next rank. On the way to a terminal it is a terminal too, if there is one to be
    /// had, so that the rank writes each line as it would on its own.
    pub(super) fn pipe(&mut self) -> io::Result<OwnedFd> {
        let wants_terminal = self.pipes.len() < MAX_TERMINALS && self.to.is_terminal();
        let (reader, writer) =
            match wants_terminal.then(|| ferrow_os::raw_terminal(self.to.as_fd())) {
                Some(Ok(terminal)) => terminal,
                _ => io::pipe().map(|(reader, writer)| (reader.into(), writer.into()))?,
            };
        self.pipes.push(Some(reader.into()));
        Ok(writer)
    }

    /// Forwards until `finish` is notified and the pipes are empty. After an
    /// error the pipes close, so a rank that writes again gets SIGPIPE, as it would on its own.
    pub(super) fn run(mut self, tagged: bool, finish: &Notifier) -> io::Result<()> {
        // The daemon is not in the terminal's foreground, and `stty tostop` would stop it.
        SigSet::from(Signal::SIGTTOU).thread_block()?;
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        epoll.add(finish, EpollEvent::new(EpollFlags::EPOLLIN, FINISH))?;
        for (rank, pipe) in (0..).zip(self.pipes.iter().flatten()) {
            epoll.add(pipe, EpollEvent::new(EpollFlags::EPOLLIN, rank))?;
        }
        let ranks = self.pipes.len();
        let (mut lines, mut buffer) = (LineMerger::new(ranks, tagged), vec![0; READ_BYTES]);
        let mut events = vec![EpollEvent::empty(); ranks + 1];
        let mut rounds_left = LAST_ROUNDS;
        while rounds_left > 0 {
            let count = match epoll.wait(&mut events, PollTimeout::NONE) {
                Err(Errno::EINTR) => continue,
                count => count?,
            };
            for event in &events[..count] {
                let rank = event.data() as usize;
                let Some(Some(pipe)) = self.pipes.get_mut(rank) else {
                    rounds_left -= 1;
                    continue;
                };
                let read = match pipe.read(&mut buffer) {
                    Err(end) if end.raw_os_error() == Some(Errno::EIO as i32) => 0,
                    read => read?,
                };
                match read {
                    0 => {
                        self.pipes[rank] = None;
                        lines.end(rank);
                    }
                    bytes => lines.push(rank, &buffer[..bytes]),
                }
                self.write(&mut lines.merged)?;
            }
        }
        (0..ranks).for_each(|rank| lines.end(rank));
        self.write(&mut lines.merged)
    }

    fn write(&mut self, bytes: &mut Vec<u8>) -> io::Result<()> {
        let mut left = &bytes[..];
        while !left.is_empty() {
            match self.to.write(left) {
                Ok(written) => left = &left[written..],
                // Another program that shares the file has made it non-blocking.
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    let mut room = [PollFd::new(self.to.as_fd(), PollFlags::POLLOUT)];
                    _ = poll(&mut room, PollTimeout::NONE);
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        bytes.clear();
        Ok(())
    }
}
