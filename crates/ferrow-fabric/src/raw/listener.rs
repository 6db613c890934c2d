//! Passive endpoints, which take the requests of connected ones.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::{io, ptr};

use libfabric_sys::{call, fid_pep};

use super::events::{Event, EventQueue};
use super::object::{Fabric, Object, check};
use super::{ConnectionRequest, Info, MAX_NAME_BYTES, Name};

pub(crate) struct PassiveEndpoint {
    object: Object<fid_pep>,
    events: EventQueue,
    /// The sockets provider goes on using it.
    _info: Info,
}

impl PassiveEndpoint {
    pub(super) fn listen(fabric: Arc<Fabric>, info: Info) -> io::Result<Self> {
        let events = EventQueue::open(fabric)?;
        let fabric = events.fabric.0.get();
        // SAFETY: `info` describes this fabric, which `events` keeps open and outlives the object.
        let object = unsafe {
            Object::<fid_pep>::open("fi_passive_ep", |passive| {
                call!(fabric, ops.passive_ep(info.as_ptr(), passive, ptr::null_mut()))
            })
        }?;
        object.bind(&events.object, 0)?;
        // SAFETY: it is open, and bound to an event queue.
        check("fi_listen", unsafe { call!(object.get(), cm.listen()) })?;
        Ok(Self { object, events, _info: info })
    }

    pub(crate) fn name(&self) -> io::Result<Name> {
        let (mut name, mut length) = ([0u8; MAX_NAME_BYTES], MAX_NAME_BYTES);
        let place = name.as_mut_ptr().cast();
        // SAFETY: the endpoint is open, and `length` is the room at `place`.
        check("fi_getname", unsafe { call!(self.object.get(), cm.getname(place, &mut length)) })?;
        Ok(name)
    }

    pub(crate) fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.events.object.descriptor()
    }

    /// After `None`, the descriptor signals that it is time to ask again.
    pub(crate) fn next_request(&mut self) -> io::Result<Option<ConnectionRequest>> {
        Ok(match self.events.next()? {
            Some(Event::Requested(request)) => Some(request),
            _ => None,
        })
    }

    pub(crate) fn reject(&mut self, request: ConnectionRequest) {
        let handle = request.info.get().handle;
        // SAFETY: an endpoint would have kept `request`, so its handle is still unused.
        _ = unsafe { call!(self.object.get(), cm.reject(handle, ptr::null(), 0)) };
    }
}
