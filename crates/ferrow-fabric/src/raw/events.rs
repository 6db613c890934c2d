//! Event queues, which report on connections.

use std::sync::Arc;
use std::{io, ptr};

use libfabric_sys::*;

use super::Info;
use super::object::{Fabric, Object, TRY_AGAIN, check, explain, text};

/// What has become of a connected endpoint.
pub(crate) enum Change {
    Connected,
    ShutDown,
    Failed(io::Error),
}

/// It must be accepted or rejected.
pub(crate) struct ConnectionRequest {
    pub(super) info: Info,
    /// What the caller showed.
    pub(crate) token: u64,
}

pub(super) enum Event {
    Requested(ConnectionRequest),
    /// The pointer only tells which object is meant.
    Changed(*mut fid, Change),
}

/// An entry, with room for what a peer may have put into its `fi_connect`.
#[repr(C)]
struct Entry(fi_eq_cm_entry, [u8; 1024]);

pub(super) struct EventQueue {
    pub(super) object: Object<fid_eq>,
    pub(super) fabric: Arc<Fabric>,
}

impl EventQueue {
    pub(super) fn open(fabric: Arc<Fabric>) -> io::Result<Self> {
        let mut attributes = fi_eq_attr { wait_obj: FI_WAIT_FD, ..Default::default() };
        // SAFETY: the queue is opened with `FI_WAIT_FD`, and is dropped before its fabric.
        unsafe {
            let object = Object::open("fi_eq_open", |queue| {
                call!(fabric.0.get(), ops.eq_open(&mut attributes, queue, ptr::null_mut()))
            })?;
            Ok(Self { object: object.with_descriptor()?, fabric })
        }
    }

    /// The next change. After `None`, the descriptor signals that it is time to ask again.
    pub(super) fn next(&mut self) -> io::Result<Option<Event>> {
        let (mut event, mut entry) = (0, Entry(fi_eq_cm_entry::default(), [0; _]));
        let (place, room) = ((&raw mut entry).cast(), size_of::<Entry>());
        // tcp in 1.17 takes the end of a caller's socket for whatever error was last seen, and
        // after `EAGAIN` would read that socket for ever.
        nix::errno::Errno::clear();
        // SAFETY: the queue is open, and `place` has that much room.
        match unsafe { call!(self.object.get(), ops.read(&mut event, place, room, 0)) } {
            TRY_AGAIN => {
                // The descriptor stays readable until this succeeds, so its answer is not needed.
                // SAFETY: the queue is of this fabric, and has `FI_WAIT_FD`.
                return unsafe { self.fabric.may_wait(&self.object) }.map(|_| None);
            }
            code if code == -(FI_EAVAIL as isize) => return self.read_error().map(Some),
            code => check("fi_eq_read", code)?,
        };
        let changed = |change| Some(Event::Changed(entry.0.fid, change));
        Ok(match event {
            FI_CONNREQ => {
                let token = u64::from_le_bytes(std::array::from_fn(|at| entry.1[at]));
                // SAFETY: fi_eq(3): the `info` of a request is the application's to free.
                let info = unsafe { Info::adopt(entry.0.info) };
                info.map(|info| Event::Requested(ConnectionRequest { info, token }))
            }
            FI_CONNECTED => changed(Change::Connected),
            FI_SHUTDOWN => changed(Change::ShutDown),
            _ => None,
        })
    }

    fn read_error(&mut self) -> io::Result<Event> {
        let (queue, mut entry) = (self.object.get(), fi_eq_err_entry::default());
        // SAFETY: the queue is open. With no buffer given, `err_data` comes back pointing to the
        // provider's own, which lasts until the next read.
        let code = unsafe { call!(queue, ops.readerr(&mut entry, 0)) };
        check("fi_eq_readerr", code)?;
        let (fi_eq_err_entry { fid, err, prov_errno, err_data, .. }, mut room) = (entry, [0; 256]);
        // SAFETY: the arguments are from the entry just read. The text is in `room`, whose last
        // byte stays zero, or is the provider's own.
        let detail = unsafe {
            let describe = (*(*queue).ops).strerror.filter(|_| prov_errno != 0);
            describe.map(|say| text(say(queue, prov_errno, err_data, room.as_mut_ptr(), 255)))
        };
        let cause = explain("libfabric", err.saturating_abs(), &detail.unwrap_or_default());
        Ok(Event::Changed(fid, Change::Failed(cause)))
    }
}
