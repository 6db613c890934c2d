//! RMA: lending memory to the peer, and reading and writing the peer's.

use std::ops::Range;
use std::sync::Arc;
use std::{io, mem, ptr};

use bytes::{Bytes, BytesMut};
use ferrow_core::{Direction, Region, RmaError};
use ferrow_wire::RemoteKey;
use libfabric_sys::*;

use super::domain::Registration;
use super::object::taken;
use super::operations::{Operation, Outgoing};
use super::queue::MAX_TRANSFERS;
use super::{Completion, Queue, Seat};

slotmap::new_key_type! {
    /// Names memory that the peer can reach.
    pub(crate) struct Exposure;
}

/// Memory that stays where it is when this value moves.
pub(crate) enum Memory {
    None,
    /// To be read.
    Source(Bytes),
    /// An empty buffer from [`Queue::sink`], to be filled to its capacity.
    Sink(BytesMut),
    /// To be used as its access allows.
    Region(Region),
    /// To be filled or read by a transfer of this side.
    Part(RegionPart),
    /// A sink that is copied to the part once it is full.
    SinkFor(BytesMut, RegionPart),
}

/// A range that lies within its region. It is a sink only if that region may be written.
pub(crate) struct RegionPart {
    region: Region,
    range: Range<usize>,
    is_sink: bool,
}

impl RegionPart {
    pub(crate) fn sink(region: &Region, range: Range<usize>) -> Result<Self, RmaError> {
        Direction::ReadInto(region.clone(), range.clone()).check()?;
        Ok(Self { region: region.clone(), range, is_sink: true })
    }

    pub(crate) fn source(region: &Region, range: Range<usize>) -> Result<Self, RmaError> {
        Direction::WriteFrom(region.clone(), range.clone()).check()?;
        Ok(Self { region: region.clone(), range, is_sink: false })
    }
}

impl Memory {
    fn span(&mut self) -> iovec {
        let (start, iov_len) = match self {
            Self::None => (ptr::null_mut(), 0),
            Self::Source(bytes) => (bytes.as_ptr().cast_mut(), bytes.len()),
            Self::Sink(buffer) | Self::SinkFor(buffer, _) => {
                buffer.clear();
                (buffer.spare_capacity_mut().as_mut_ptr().cast(), buffer.capacity())
            }
            Self::Region(region) => (region.as_ptr(), region.size()),
            Self::Part(RegionPart { region, range, .. }) => {
                (region.as_ptr().wrapping_add(range.start), range.len())
            }
        };
        iovec { iov_base: start.cast(), iov_len }
    }
}

/// Memory that the provider may touch. Its registration closes first.
pub(super) struct Loan<T> {
    pub(super) registration: Option<Arc<Registration>>,
    pub(super) memory: Memory,
    pub(super) tag: T,
}

pub(super) struct Exposed<T> {
    pub(super) seat: Seat,
    pub(super) loan: Loan<T>,
}

impl<T> Loan<T> {
    /// Gives up its registration, which closes unless it has other users. Returns whether it has.
    pub(super) fn revoke(&mut self) -> bool {
        if let Some(Ok(mut last)) = self.registration.take().map(Arc::try_unwrap) {
            // SAFETY: a registration that has closed is dropped at once.
            self.registration = (!unsafe { last.object.close() }).then(|| last.into());
        }
        self.registration.is_none()
    }

    /// Only for a loan whose operation has completed without an error.
    pub(super) fn end(mut self) -> (T, Option<BytesMut>) {
        self.registration = None;
        let (mut buffer, part) = match self.memory {
            Memory::Sink(buffer) => (buffer, None),
            Memory::SinkFor(buffer, part) => (buffer, Some(part)),
            _ => return (self.tag, None),
        };
        // SAFETY: a sink's capacity was initialized before it was lent, whatever the read brought.
        unsafe { buffer.set_len(buffer.capacity()) };
        let Some(RegionPart { region, range, .. }) = part else { return (self.tag, Some(buffer)) };
        region.write(range.start, &buffer).expect("a part is checked when it is made");
        (self.tag, None)
    }
}

impl<T: Copy> Queue<T> {
    /// Lets the peer at `seat` read `range` of `bytes`, until that is [withdrawn](Self::withdraw).
    /// If it `may_linger`, the registration may hold the bytes for a little longer.
    pub(crate) fn expose_bytes(
        &mut self,
        seat: Seat,
        bytes: &Bytes,
        range: Range<usize>,
        may_linger: bool,
        tag: T,
    ) -> io::Result<(Exposure, RemoteKey)> {
        let start = bytes[range.clone()].as_ptr();
        // On a card, all the pieces of a payload share one registration.
        let source = if self.quirks.close_ends_access { bytes.clone() } else { bytes.slice(range) };
        let keeper = may_linger.then_some(bytes);
        self.expose(seat, Memory::Source(source), start, FI_REMOTE_READ, keeper, tag)
    }

    /// Lets the peer at `seat` use `region` as its access allows, until that is withdrawn.
    pub(crate) fn expose_region(
        &mut self,
        seat: Seat,
        region: &Region,
        tag: T,
    ) -> io::Result<(Exposure, RemoteKey)> {
        let flag = |allowed, flag| if allowed { flag } else { 0 };
        let access = flag(region.access().reads(), FI_REMOTE_READ)
            | flag(region.access().writes(), FI_REMOTE_WRITE);
        self.expose(seat, Memory::Region(region.clone()), region.as_ptr(), access, None, tag)
    }

    fn expose(
        &mut self,
        seat: Seat,
        mut memory: Memory,
        start: *const u8,
        access: u32,
        keeper: Option<&Bytes>,
        tag: T,
    ) -> io::Result<(Exposure, RemoteKey)> {
        if let Some(refusal) = self.lending_refusal() {
            return Err(io::Error::new(io::ErrorKind::Unsupported, refusal));
        }
        // SAFETY: a source is only read, a region whose access allows writes may be written at any
        // time, and the loan keeps either until `withdraw` or `leave` has made sure that nothing
        // touches it.
        let registration = unsafe { self.register(seat, memory.span(), access, keeper) }?;
        let window = registration.window(start);
        let loan = Loan { registration: Some(registration), memory, tag };
        Ok((self.lent.exposed.insert(Exposed { seat, loan }), window))
    }

    /// Whether a peer may be using memory, which no completion shows.
    pub(crate) fn has_exposures(&self) -> bool {
        !self.lent.exposed.is_empty()
    }

    /// Keeps new transfers out, once every use of the registration is revoked. Returns whether it has.
    pub(crate) fn revoke(&mut self, exposure: Exposure) -> bool {
        self.lent.exposed.get_mut(exposure).is_some_and(|exposed| exposed.loan.revoke())
    }

    /// Ends an exposure. Unless a card does the RMA, memory that the peer may write must have been
    /// [revoked](Self::revoke) first, and every write that began before that must be over.
    ///
    /// In software, the tag comes back once a later send has completed: the provider works in
    /// order, so by then it has finished its answers to the peer's reads.
    pub(crate) fn withdraw(&mut self, exposure: Exposure) {
        if self.revoke(exposure)
            && let Some(Exposed { seat, loan }) = self.lent.exposed.remove(exposure)
        {
            match self.quirks.close_ends_access {
                true => self.completed.push_back(Completion::Finished(seat, loan.tag, None)),
                false => self.peer(seat).retiring.push(loan),
            }
        }
    }

    /// Undoes an exposure whose window was never sent. Its tag does not come back.
    pub(crate) fn retract(&mut self, exposure: Exposure) {
        self.lent.exposed.remove(exposure);
    }

    /// Puts a buffer of the queue's in the place of a part of a region. That is for a transfer
    /// that may go on after its peer has left, when the region is its owner's again.
    fn stand_in(&mut self, seat: Seat, memory: Memory) -> io::Result<Memory> {
        let Memory::Part(part) = memory else { return Ok(memory) };
        let mut buffer = self.sink(seat, part.range.len())?;
        if part.is_sink {
            return Ok(Memory::SinkFor(buffer, part));
        }
        buffer.resize(part.range.len(), 0);
        part.region.read(part.range.start, &mut buffer).map_err(io::Error::other)?;
        Ok(Memory::Source(buffer.freeze()))
    }

    /// Fills a sink from the peer's memory at `place`, or writes a source there; a write finishes
    /// once it is in that memory. `memory` is taken, unless this has to be tried again later.
    pub(crate) fn transfer(
        &mut self,
        seat: Seat,
        memory: &mut Memory,
        place: RemoteKey,
        tag: T,
    ) -> io::Result<bool> {
        let has_room = self.peer(seat).transfers < MAX_TRANSFERS;
        let Some(context) = self.lent.operations.next_context().filter(|_| has_room) else {
            return Ok(false);
        };
        if !self.has_endpoint_each() {
            *memory = self.stand_in(seat, mem::replace(memory, Memory::None))?;
        }
        let (span, (endpoint, address)) = (memory.span(), self.route(seat)?);
        let reads = matches!(
            memory,
            Memory::Sink(_) | Memory::SinkFor(..) | Memory::Part(RegionPart { is_sink: true, .. })
        );
        let _span = tracing::trace_span!("transfer", reads, length = span.iov_len).entered();
        let access = if reads { FI_READ } else { FI_WRITE };
        let keeper = if let Memory::Source(bytes) = &*memory { Some(bytes) } else { None };
        let registration = match self.domain.registers_local_memory() {
            // SAFETY: the loan keeps the memory until the completion, or until the endpoint closes.
            true => Some(unsafe { self.register(seat, span, access, keeper) }?),
            false => None,
        };
        let mut descriptor = registration.as_ref().map_or(ptr::null_mut(), |it| it.descriptor());
        let remote = fi_rma_iov { addr: place.address, len: span.iov_len, key: place.key };
        let request = fi_msg_rma {
            msg_iov: &span,
            desc: &raw mut descriptor,
            iov_count: 1,
            addr: address,
            rma_iov: &remote,
            rma_iov_count: 1,
            context,
            data: 0,
        };
        let delivered = FI_COMPLETION | FI_DELIVERY_COMPLETE;
        // SAFETY: only a sink is written to, and the loan keeps it as above. Without
        // `FI_ASYNC_IOV` the provider is done with the request itself when the call returns.
        let code = unsafe {
            match reads {
                true => call!(endpoint, rma.readmsg(&request, FI_COMPLETION.into())),
                false => call!(endpoint, rma.writemsg(&request, delivered.into())),
            }
        };
        let is_taken = taken(if reads { "fi_read" } else { "fi_write" }, code)?;
        if is_taken {
            let loans =
                vec![Loan { registration, memory: mem::replace(memory, Memory::None), tag }];
            let outgoing = Outgoing { seat: Some(seat), buffer: None, loans, has_failed: false };
            self.lent.operations.start(Operation::Outgoing(outgoing));
            self.peer(seat).transfers += 1;
        }
        Ok(is_taken)
    }
}
