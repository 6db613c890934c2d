//! A network's own RMA, as a fabric has it: transfers overtake each other and the stream's bytes.

use std::collections::BTreeMap;
use std::time::Instant;

use ferrow_core::{Bytes, Direction, Region};
use ferrow_wire::{DirectRequestId, RemoteKey, StreamEvent, StreamId};

use super::world::HostId;

#[derive(Default)]
pub(super) struct Windows {
    /// A window's key is its ticket, and its address is its host.
    exposed: BTreeMap<(HostId, u64), Region>,
    withdrawn: Vec<(HostId, DirectRequestId)>,
    in_flight: Vec<InFlight>,
}

pub(super) struct InFlight {
    pub(super) host: HostId,
    pub(super) lands_at: Instant,
    pub(super) stream: StreamId,
    pub(super) ticket: DirectRequestId,
    pub(super) window: RemoteKey,
    pub(super) offset: u64,
    pub(super) direction: Direction,
}

impl Windows {
    pub(super) fn expose(
        &mut self,
        host: HostId,
        region: &Region,
        ticket: DirectRequestId,
    ) -> RemoteKey {
        self.exposed.insert((host, ticket.0), region.clone());
        RemoteKey { key: ticket.0, address: host }
    }

    pub(super) fn withdraw(&mut self, host: HostId, ticket: DirectRequestId) {
        self.exposed.remove(&(host, ticket.0));
        self.withdrawn.push((host, ticket));
    }

    pub(super) fn launch(&mut self, transfer: InFlight) {
        self.in_flight.push(transfer);
    }

    pub(super) fn remove_host(&mut self, host: HostId) {
        self.exposed.retain(|(owner, _), _| *owner != host);
        self.in_flight.retain(|transfer| transfer.host != host);
    }

    /// Lands the host's transfers that are due. Those whose stream is not `intact` vanish.
    pub(super) fn poll(
        &mut self,
        host: HostId,
        now: Instant,
        intact: impl Fn(StreamId) -> bool,
        events: &mut Vec<StreamEvent>,
    ) {
        let withdrawn = self.withdrawn.extract_if(.., |(owner, _)| *owner == host);
        events.extend(withdrawn.map(|(_, ticket)| StreamEvent::Withdrawn(ticket)));
        let due = self
            .in_flight
            .extract_if(.., |transfer| transfer.host == host && transfer.lands_at <= now);
        for InFlight { stream, ticket, window, offset, direction, .. } in due {
            if intact(stream) {
                let region = self.exposed.get(&(window.address, window.key));
                let region = region.expect("no transfer uses a window that was withdrawn");
                let result = Ok(land(region, offset as usize, direction));
                events.push(StreamEvent::Transferred { stream, ticket, result });
            }
        }
    }

    pub(super) fn next_event_at(&self, host: HostId, now: Instant) -> Option<Instant> {
        let in_flight = self.in_flight.iter().filter(|transfer| transfer.host == host);
        let withdrawn = self.withdrawn.iter().filter(|(owner, _)| *owner == host);
        in_flight.map(|transfer| transfer.lands_at).chain(withdrawn.map(|_| now)).min()
    }
}

fn land(region: &Region, offset: usize, direction: Direction) -> Bytes {
    let (mut read, access) = (Vec::new(), region.access());
    let allowed = match direction {
        Direction::Read(bytes) => {
            read.resize(bytes, 0);
            access.reads() && region.read(offset, &mut read).is_ok()
        }
        Direction::Write(parts) => access.writes() && region.write(offset, &parts.concat()).is_ok(),
        Direction::ReadInto(local, range) => {
            access.reads() && copy(region, offset, &local, range.start, range.len())
        }
        Direction::WriteFrom(local, range) => {
            access.writes() && copy(&local, range.start, region, offset, range.len())
        }
    };
    assert!(allowed, "a transfer that its window does not allow reached the network");
    read.into()
}

fn copy(from: &Region, from_offset: usize, to: &Region, to_offset: usize, bytes: usize) -> bool {
    let mut data = vec![0; bytes];
    from.read(from_offset, &mut data).and_then(|()| to.write(to_offset, &data)).is_ok()
}
