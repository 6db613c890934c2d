//! Relayed streams as a [`Network`], which is all that it takes to be a transport.

use std::io::{self, IoSlice};
use std::os::fd::OwnedFd;
use std::time::Instant;

use ferrow_core::{Address, Error, Wait};
use ferrow_wire::{Network, ReadBuffers, StreamEvent, StreamId};
use parking_lot::MutexGuard;

use super::Channel;
use super::shared::Guarded;
use crate::protocol::Note;

/// The most of one stream that goes before other streams and control messages get their turn.
const CHUNK_BYTES: usize = 64 << 10;

pub(super) struct Relayed(Channel);

impl Relayed {
    pub(super) fn new(channel: Channel) -> Self {
        Self(channel)
    }

    fn lock(&self) -> io::Result<MutexGuard<'_, Guarded>> {
        self.0.shared().lock().map_err(io::Error::other)
    }

    fn rank_at(&self, address: &Address) -> Result<u32, Error> {
        self.0.job().rank_at(address).ok_or_else(|| Error::UnsupportedScheme {
            address: address.clone(),
            served: format!("oob://{}:RANK", self.0.job()),
        })
    }
}

impl Network for Relayed {
    fn now(&self) -> Instant {
        Instant::now()
    }

    fn listen(&mut self, address: &Address) -> Result<Address, Error> {
        let rank = self.rank_at(address)?;
        let problem = match self.0.ask(&Note::Claim { rank }, self.0.0.timeout) {
            Ok((Note::Done, _)) => {
                _ = self.0.0.rank.set(rank);
                return Ok(address.clone());
            }
            Ok((Note::Refused { reason }, _)) => io::Error::other(reason),
            Ok(_) => return Err(Error::AddressInUse(address.clone())),
            Err(error) => io::Error::other(error),
        };
        Err(Error::io(format!("listen on {address}"), problem))
    }

    fn dial(&mut self, address: &Address) -> Result<StreamId, Error> {
        let to = self.rank_at(address)?;
        let lifeline = &mut self.0.shared().lock()?.lifeline;
        let number = lifeline.next_number();
        lifeline.streams.dial(number);
        match lifeline.check() {
            Ok(()) => lifeline.send(Note::Open { to, from: None, probe: false }.message(number)),
            Err(error) => lifeline.streams.handle_close(number, error.to_string()),
        }
        Ok(StreamId(number))
    }

    fn read(
        &mut self,
        stream: StreamId,
        buffers: ReadBuffers<'_>,
        _: &mut Vec<OwnedFd>,
    ) -> io::Result<usize> {
        self.lock()?.lifeline.streams.read(stream.0, buffers)
    }

    fn write(
        &mut self,
        stream: StreamId,
        parts: &[IoSlice<'_>],
        _: &[OwnedFd],
    ) -> io::Result<usize> {
        let lifeline = &mut self.lock()?.lifeline;
        if !lifeline.streams.is_live(stream.0) {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        if !lifeline.has_room() {
            lifeline.streams.await_room(stream.0);
            return Err(io::ErrorKind::WouldBlock.into());
        }
        let count = parts.iter().map(|part| part.len()).sum::<usize>().min(CHUNK_BYTES);
        let mut chunk = Vec::with_capacity(count);
        for part in parts {
            chunk.extend_from_slice(&part[..part.len().min(count - chunk.len())]);
        }
        lifeline.send(Note::Data.carrying(stream.0, chunk));
        Ok(count)
    }

    fn close(&mut self, stream: StreamId) {
        if let Ok(mut guarded) = self.lock()
            && guarded.lifeline.streams.remove(stream.0)
        {
            guarded.lifeline.hang_up(stream.0, "");
        }
    }

    fn poll(&mut self, _: Instant, events: &mut Vec<StreamEvent>) -> io::Result<()> {
        let mut guarded = self.lock()?;
        self.0.shared().owner_turn(&mut guarded);
        guarded.lifeline.streams.report(events);
        match guarded.lifeline.check() {
            // What arrived before the loss is delivered first.
            Err(lost @ crate::Error::LifelineLost(_)) if events.is_empty() => {
                Err(io::Error::other(lost))
            }
            _ => Ok(()),
        }
    }

    fn prepare_wait(&mut self) -> Wait {
        let Ok(mut guarded) = self.lock() else { return Wait::PollAgain };
        match guarded.lifeline.check() {
            Err(crate::Error::LifelineLost(_)) => Wait::PollAgain,
            _ => self.0.shared().owner_wait(&mut guarded),
        }
    }
}

impl Drop for Relayed {
    fn drop(&mut self) {
        if let Ok(mut guarded) = self.lock() {
            for stream in guarded.lifeline.streams.abandon() {
                guarded.lifeline.hang_up(stream, "");
            }
        }
    }
}
