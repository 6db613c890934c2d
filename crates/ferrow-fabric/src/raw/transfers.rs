//! RMA: lending memory to the peer, and reading and writing the peer's.

use std::ops::Range;
use std::{io, ptr};

use bytes::{Bytes, BytesMut};
use ferrow_core::{Direction, Region, RmaError};
use ferrow_wire::RemoteKey;
use libfabric_sys::*;

use super::Endpoint;
use super::domain::Registration;
use super::object::taken;

slotmap::new_key_type! {
    /// Names memory that the peer can reach.
    pub(crate) struct Exposure;
}

/// Memory that stays where it is when this value moves.
pub(crate) enum Memory {
    None,
    /// To be read.
    Source(Bytes),
    /// An empty buffer from a channel's pool of zeroed memory, to be filled to its capacity.
    Sink(BytesMut),
    /// To be used as its access allows.
    Region(Region),
    /// To be filled or read by a transfer of this side.
    Part(RegionPart),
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
            Self::Sink(buffer) => {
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
    pub(super) registration: Option<Registration>,
    pub(super) memory: Memory,
    pub(super) tag: T,
}

impl<T> Loan<T> {
    /// Only for a loan whose operation has completed without an error.
    pub(super) fn end(mut self) -> (T, Option<BytesMut>) {
        self.registration = None;
        let Memory::Sink(mut buffer) = self.memory else { return (self.tag, None) };
        // SAFETY: a sink's capacity was initialized before it was lent, whatever the read brought.
        unsafe { buffer.set_len(buffer.capacity()) };
        (self.tag, Some(buffer))
    }
}

impl<T> Endpoint<T> {
    /// Lets the peer reach a source or a region, until it is [withdrawn](Self::withdraw).
    pub(crate) fn expose(
        &mut self,
        mut memory: Memory,
        tag: T,
    ) -> io::Result<(Exposure, RemoteKey)> {
        let flag = |allowed, flag| if allowed { flag } else { 0 };
        let access = match &memory {
            Memory::Source(_) => FI_REMOTE_READ,
            Memory::Region(region) => {
                flag(region.access().reads(), FI_REMOTE_READ)
                    | flag(region.access().writes(), FI_REMOTE_WRITE)
            }
            Memory::None | Memory::Sink(_) | Memory::Part(_) => {
                return Err(io::ErrorKind::InvalidInput.into());
            }
        };
        // SAFETY: a source is only read, a region whose access allows writes may be written at any
        // time, and the loan keeps either until `withdraw` or `drop` has made sure that nothing
        // touches it.
        let registration = unsafe { self.domain.register(&self.object, memory.span(), access) }?;
        let window = registration.window;
        Ok((self.exposed.insert(Loan { registration: Some(registration), memory, tag }), window))
    }

    /// Keeps new transfers out, and a network card's in progress too. Returns whether it has.
    pub(crate) fn revoke(&mut self, exposure: Exposure) -> bool {
        let Some(loan) = self.exposed.get_mut(exposure) else { return false };
        // SAFETY: a registration that has closed is dropped at once.
        loan.registration.take_if(|open| unsafe { open.object.close() });
        loan.registration.is_none()
    }

    /// Ends an exposure. Memory that the peer may write must have been [revoked](Self::revoke)
    /// first, and every write that began before that must be over.
    ///
    /// The tag comes back once a later send has completed: a software provider works in order, so
    /// by then it has finished its answers to the peer's reads.
    pub(crate) fn withdraw(&mut self, exposure: Exposure) {
        if self.revoke(exposure) {
            self.retiring.extend(self.exposed.remove(exposure));
        }
    }

    /// Undoes an exposure whose window was never sent. Its tag does not come back.
    pub(crate) fn retract(&mut self, exposure: Exposure) {
        self.exposed.remove(exposure);
    }

    /// Fills a sink from the peer's memory at `place`, or writes a source there; a write finishes
    /// once it is in that memory. `memory` is taken, unless this has to be tried again later.
    pub(crate) fn transfer(
        &mut self,
        memory: &mut Memory,
        place: RemoteKey,
        tag: T,
    ) -> io::Result<bool> {
        let Some(&operation) = self.free_transfers.last() else { return Ok(false) };
        let span = memory.span();
        let reads =
            matches!(memory, Memory::Sink(_) | Memory::Part(RegionPart { is_sink: true, .. }));
        let _span = tracing::trace_span!("transfer", reads, length = span.iov_len).entered();
        let access = if reads { FI_READ } else { FI_WRITE };
        // SAFETY: the loan keeps the memory until the completion, or until the endpoint closes.
        let register = || unsafe { self.domain.register(&self.object, span, access) };
        let registration = self.domain.registers_local_memory().then(register).transpose()?;
        let mut descriptor = registration.as_ref().map_or(ptr::null_mut(), |it| it.descriptor());
        let remote = fi_rma_iov { addr: place.address, len: span.iov_len, key: place.key };
        let request = fi_msg_rma {
            msg_iov: &span,
            desc: &raw mut descriptor,
            iov_count: 1,
            addr: self.peer,
            rma_iov: &remote,
            rma_iov_count: 1,
            context: self.slab.context(operation),
            data: 0,
        };
        let (endpoint, delivered) = (self.object.get(), FI_COMPLETION | FI_DELIVERY_COMPLETE);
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
            let memory = std::mem::replace(memory, Memory::None);
            self.under_way[operation] = Some(vec![Loan { registration, memory, tag }]);
            self.free_transfers.pop();
        }
        Ok(is_taken)
    }
}
