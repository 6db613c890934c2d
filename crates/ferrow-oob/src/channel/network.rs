//! Relayed streams as a [`Network`], which is all that it takes to be a transport.

use std::io::{self, IoSlice};
use std::os::fd::OwnedFd;
use std::time::Instant;

use ferrow_core::{Address, Error, Wait};
use ferrow_runtime::driver::EventLoop;
use ferrow_wire::{Network, ReadBuffers, StreamEvent, StreamId};

use super::Channel;
use crate::protocol::Control;
use crate::protocol::Error::LifelineLost;

/// The most of one stream that goes before other streams and control messages get their turn.
const CHUNK_BYTES: usize = 64 << 10;

pub(super) struct RelayNetwork {
    channel: Channel,
    event_loop: EventLoop,
}

impl RelayNetwork {
    pub(super) fn new(channel: Channel) -> Result<Self, Error> {
        Ok(Self { channel, event_loop: EventLoop::new()? })
    }

    fn rank_at(&self, address: &Address) -> Result<u32, Error> {
        self.channel.job().rank_at(address).ok_or_else(|| Error::UnsupportedScheme {
            address: address.clone(),
            served: format!("oob://{}:RANK", self.channel.job()),
        })
    }
}

impl Network for RelayNetwork {
    fn now(&self) -> Instant {
        Instant::now()
    }

    fn listen(&mut self, address: &Address) -> Result<Address, Error> {
        let rank = self.rank_at(address)?;
        let problem = match self.channel.request(&Control::Claim { rank }, self.channel.0.timeout) {
            Ok((Control::Done, _)) => {
                _ = self.channel.0.rank.set(rank);
                return Ok(address.clone());
            }
            Ok((Control::Refused { reason }, _)) => io::Error::other(reason),
            Ok(_) => return Err(Error::AddressInUse(address.clone())),
            Err(error) => io::Error::other(error),
        };
        Err(Error::io(format!("listen on {address}"), problem))
    }

    fn dial(&mut self, address: &Address) -> Result<StreamId, Error> {
        let to = self.rank_at(address)?;
        let client = &mut *self.channel.lock()?;
        let number = client.next_number();
        client.streams.dial(number);
        match client.check() {
            Ok(()) => client.send(Control::Open { to, from: None, probe: false }.message(number)),
            Err(error) => client.streams.handle_close(number, error.to_string()),
        }
        Ok(StreamId(number))
    }

    fn read(
        &mut self,
        stream: StreamId,
        buffers: ReadBuffers<'_>,
        _: &mut Vec<OwnedFd>,
    ) -> io::Result<usize> {
        self.channel.lock().map_err(io::Error::other)?.streams.read(stream.0, buffers)
    }

    fn write(
        &mut self,
        stream: StreamId,
        parts: &[IoSlice<'_>],
        _: &[OwnedFd],
    ) -> io::Result<usize> {
        let client = &mut *self.channel.lock().map_err(io::Error::other)?;
        if !client.streams.is_live(stream.0) {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        if !client.has_room() {
            client.streams.mark_blocked(stream.0);
            return Err(io::ErrorKind::WouldBlock.into());
        }
        let count = parts.iter().map(|part| part.len()).sum::<usize>().min(CHUNK_BYTES);
        let mut chunk = Vec::with_capacity(count);
        for part in parts {
            chunk.extend_from_slice(&part[..part.len().min(count - chunk.len())]);
        }
        client.send(Control::Data.with_payload(stream.0, chunk));
        Ok(count)
    }

    fn close(&mut self, stream: StreamId) {
        if let Ok(mut client) = self.channel.lock()
            && client.streams.remove(stream.0)
        {
            client.close_stream(stream.0, "");
        }
    }

    fn poll(&mut self, _: Instant, events: &mut Vec<StreamEvent>) -> io::Result<()> {
        let mut client = self.channel.lock().map_err(io::Error::other)?;
        self.event_loop.poll(&mut client);
        client.streams.report(events);
        match client.check() {
            // What arrived before the loss is delivered first.
            Err(lost @ LifelineLost(_)) if events.is_empty() => Err(io::Error::other(lost)),
            _ => Ok(()),
        }
    }

    fn prepare_wait(&mut self) -> Wait {
        let Ok(mut client) = self.channel.lock() else { return Wait::PollAgain };
        if client.streams.has_events() || matches!(client.check(), Err(LifelineLost(_))) {
            return Wait::PollAgain;
        }
        self.event_loop.prepare_wait(&mut client)
    }
}

impl Drop for RelayNetwork {
    fn drop(&mut self) {
        if let Ok(mut client) = self.channel.lock() {
            client.streams.abandon().into_iter().for_each(|it| client.close_stream(it, ""));
        }
    }
}
