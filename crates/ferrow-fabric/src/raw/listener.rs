//! Passive endpoints, which take the requests of connected ones.

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::{io, ptr};

use libfabric_sys::{call, fid_pep};

use super::events::EventQueue;
use super::object::{Object, check};
use super::{ConnectionEvent, Fabric, Info, MAX_NAME_BYTES, socket_address};

pub(crate) struct PassiveEndpoint {
    object: Object<fid_pep>,
    events: EventQueue,
    /// The sockets provider goes on using it.
    _info: Info,
}

impl PassiveEndpoint {
    pub(crate) fn listen(info: Info) -> io::Result<Self> {
        let events = EventQueue::open(Fabric::open(&info)?)?;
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

    pub(crate) fn address(&self) -> io::Result<SocketAddr> {
        let (mut name, mut length) = ([0u8; MAX_NAME_BYTES], MAX_NAME_BYTES);
        let place = name.as_mut_ptr().cast();
        // SAFETY: the endpoint is open, and `length` is the room at `place`.
        check("fi_getname", unsafe { call!(self.object.get(), cm.getname(place, &mut length)) })?;
        socket_address(&name).ok_or_else(|| io::Error::other("the provider uses no IP addresses"))
    }

    pub(crate) fn fabric(&self) -> Arc<Fabric> {
        self.events.fabric.clone()
    }

    pub(crate) fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.events.object.descriptor()
    }

    /// The next request, which must be given to an endpoint or be [rejected](Self::reject).
    pub(crate) fn next_request(&mut self) -> io::Result<Option<Info>> {
        Ok(match self.events.next()? {
            Some(ConnectionEvent::Requested(request)) => Some(request),
            _ => None,
        })
    }

    pub(crate) fn reject(&mut self, request: Info) {
        let handle = request.get().handle;
        // SAFETY: an endpoint would have kept `request`, so its handle is still unused.
        _ = unsafe { call!(self.object.get(), cm.reject(handle, ptr::null(), 0)) };
    }
}
