//! The TCP connection by which a channel opens.
//!
//! Each side sends a preamble, then whatever a transport needs to prove its secret, and then a
//! hello. Until that, nothing of the provider's is opened or named. A connectionless endpoint
//! hears nothing of a peer's death, so beside one the socket stays: its end means that the peer has
//! stopped using its endpoint for good.

use std::io::{self, IoSlice, Read};
use std::net::{Shutdown, SocketAddr};
use std::os::fd::AsFd;
use std::sync::Arc;

use ferrow_os::CloseOnFork;
use nix::libc;
use socket2::Socket;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::header::VERSION;
use crate::providers::Provider;
use crate::raw::{Kind, MAX_NAME_BYTES, Name, Watch};
use crate::watch::{EntryId, Signal, Watcher};

const MAGIC: [u8; 6] = *b"FRWOFI";

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Preamble {
    version: U16,
    magic: [u8; 6],
    is_connectionless: u8,
    /// Whether a transport's handshake comes before the hello.
    is_gated: u8,
    provider: [u8; 22],
}

impl Preamble {
    fn new(provider: &Provider, is_gated: bool) -> Self {
        Self {
            version: U16::new(VERSION.into()),
            magic: MAGIC,
            is_connectionless: (provider.kind == Kind::Connectionless).into(),
            is_gated: is_gated.into(),
            provider: std::array::from_fn(|at| *provider.name().get(at).unwrap_or(&0)),
        }
    }
}

/// The last that one side says.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Hello {
    /// What packets to this side must carry, since others can send to its queue too.
    pub(super) token: U64,
    /// The size of its buffers. Zero says that it refuses, and has the reason for a name.
    pub(super) packet_bytes: U32,
    /// One if it can offer and pull.
    pub(super) lends: U32,
    pub(super) name: Name,
}

/// The fields are in the order in which they must be dropped.
pub(crate) struct ControlSocket {
    _watch: Watch,
    pub(super) socket: Arc<CloseOnFork<Socket>>,
    received: Vec<u8>,
    unsent: Vec<u8>,
    has_ended: bool,
}

/// An error for a listener that is of another kind.
fn mismatch(what: &str) -> io::Error {
    let problem =
        format!("the other side {what}; do both use the same provider and type of endpoint?");
    io::Error::new(io::ErrorKind::ConnectionAborted, problem)
}

fn would_block<T>(result: &io::Result<T>) -> bool {
    result.as_ref().is_err_and(|cause| cause.kind() == io::ErrorKind::WouldBlock)
}

fn text(padded: &[u8]) -> String {
    let bytes = padded.split(|byte| *byte == 0).next().unwrap_or_default();
    String::from_utf8_lossy(bytes).replace(char::is_control, " ")
}

impl ControlSocket {
    /// Its preamble goes with the first [`flush`](Self::flush) that finds it connected.
    pub(crate) fn new(
        socket: CloseOnFork<Socket>,
        (watcher, id): (&Watcher, EntryId),
        provider: &Provider,
        is_gated: bool,
    ) -> io::Result<Self> {
        Ok(Self {
            _watch: watcher.watch(socket.as_fd(), Signal::Socket(id))?,
            socket: socket.into(),
            received: Vec::new(),
            unsent: Preamble::new(provider, is_gated).as_bytes().into(),
            has_ended: false,
        })
    }

    /// This side's address and the peer's, once they are connected.
    pub(crate) fn ends(&self) -> io::Result<Option<[SocketAddr; 2]>> {
        self.socket.take_error()?.map_or(Ok(()), Err)?;
        let ends = [self.socket.local_addr(), self.socket.peer_addr()].map(|end| {
            let mut end = end.ok()?.as_socket()?;
            end.set_ip(end.ip().to_canonical());
            Some(end)
        });
        Ok(ends[0].zip(ends[1]).map(Into::into))
    }

    /// Sends what it can. A socket that has failed shows that when it is read.
    pub(crate) fn flush(&mut self) {
        while !self.unsent.is_empty()
            && let Ok(sent) = self.socket.send_with_flags(&self.unsent, libc::MSG_NOSIGNAL)
        {
            self.unsent.drain(..sent);
        }
    }

    /// Takes all of `parts`, since a handshake has a limit of its own.
    pub(crate) fn write(&mut self, parts: &[IoSlice<'_>]) -> usize {
        parts.iter().for_each(|part| self.unsent.extend_from_slice(part));
        self.flush();
        parts.iter().map(|part| part.len()).sum()
    }

    pub(crate) fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        (&**self.socket).read(into)
    }

    /// Reads until `received` has `bytes`. Returns whether the rest may still come.
    fn fill(&mut self, bytes: usize) -> bool {
        let missing = bytes.saturating_sub(self.received.len()) as u64;
        would_block(&(&**self.socket).take(missing).read_to_end(&mut self.received))
    }

    /// Whether the peer's preamble has come, and is like this side's.
    pub(crate) fn receive_preamble(
        &mut self,
        provider: &Provider,
        is_gated: bool,
    ) -> io::Result<bool> {
        let (waits, own) = (self.fill(size_of::<Preamble>()), Preamble::new(provider, is_gated));
        let mut peers = Preamble::new_zeroed();
        peers.as_mut_bytes()[..self.received.len()].copy_from_slice(&self.received);
        if peers.magic == MAGIC && peers.version != own.version {
            let problem = format!(
                "the other side has version {} of the packets, and not {VERSION}",
                peers.version
            );
            return Err(io::Error::new(io::ErrorKind::InvalidData, problem));
        }
        if self.received.iter().skip(2).zip(MAGIC).any(|(got, due)| *got != due) {
            return Err(mismatch("uses no fabric"));
        }
        if self.received.len() < size_of::<Preamble>() {
            return if waits { Ok(false) } else { Err(mismatch("hung up")) };
        }
        if peers.as_bytes() != own.as_bytes() {
            let kind = if peers.is_connectionless == 0 { "msg" } else { "rdm" };
            let layer = if peers.is_gated == 0 { "a bare reactor" } else { "a transport" };
            return Err(mismatch(&format!("is {layer} on {}+{kind}", text(&peers.provider))));
        }
        self.received.clear();
        Ok(true)
    }

    pub(super) fn send_hello(&mut self, hello: &Hello) {
        self.write(&[IoSlice::new(hello.as_bytes())]);
    }

    /// Tells the peer why there will be no channel.
    pub(crate) fn refuse(&mut self, cause: &io::Error) {
        let (mut hello, reason) = (Hello::new_zeroed(), cause.to_string());
        let length = reason.len().min(MAX_NAME_BYTES);
        hello.name[..length].copy_from_slice(&reason.as_bytes()[..length]);
        self.send_hello(&hello);
    }

    /// The peer's hello, once it is whole.
    pub(super) fn receive_hello(&mut self) -> io::Result<Option<Hello>> {
        let waits = self.fill(size_of::<Hello>());
        match Hello::read_from_bytes(&self.received) {
            Ok(hello) if hello.packet_bytes == 0 => {
                let problem =
                    format!("the other side has no endpoint for it: {}", text(&hello.name));
                Err(io::Error::new(io::ErrorKind::ConnectionRefused, problem))
            }
            Ok(hello) => Ok(Some(hello)),
            Err(_) if waits => Ok(None),
            Err(_) => Err(super::lost()),
        }
    }

    /// Whether the peer has stopped using its endpoint.
    pub(super) fn has_ended(&mut self) -> bool {
        // Up to one hello may be unread. Anything after it counts as the end.
        self.has_ended = self.has_ended || !self.fill(size_of::<Hello>() + 1);
        self.has_ended
    }

    /// Tells the peer that this side has stopped using its endpoint.
    pub(super) fn hang_up(&self) {
        // It fails only if the connection has ended already.
        _ = self.socket.shutdown(Shutdown::Write);
    }
}
