//! A domain with its queues, and registering memory with it.

use std::ffi::c_void;
use std::sync::Arc;
use std::{io, ptr};

use ferrow_wire::RemoteKey;
use libfabric_sys::*;

use super::completions::CompletionQueue;
use super::events::EventQueue;
use super::object::Object;
use super::{Fabric, Info, Kind};

/// All that one endpoint stands on. No two share any of it, so a key is good on one connection
/// only, and closing an endpoint leaves no completion behind in a queue that lives on.
///
/// The fields are in the order in which they close.
pub(crate) struct Domain {
    pub(super) completions: CompletionQueue,
    /// Only for a connectionless endpoint.
    pub(super) addresses: Option<Object<fid_av>>,
    pub(super) object: Object<fid_domain>,
    /// Only for a connected one.
    pub(super) events: Option<EventQueue>,
    pub(super) fabric: Arc<Fabric>,
    mode: u32,
    key_mask: u64,
}

pub(super) struct Registration {
    pub(super) object: Object<fid_mr>,
    pub(super) window: RemoteKey,
}

impl Registration {
    #[inline]
    pub(super) fn descriptor(&self) -> *mut c_void {
        // SAFETY: it is open.
        unsafe { (*self.object.get()).mem_desc }
    }
}

impl Domain {
    /// `sleeps` asks for a completion queue with a descriptor.
    pub(crate) fn open(fabric: Arc<Fabric>, info: &Info, sleeps: bool) -> io::Result<Self> {
        let is_connected = info.kind() == Kind::Connected;
        let events = is_connected.then(|| EventQueue::open(fabric.clone())).transpose()?;
        let (mut table, none) = (fi_av_attr { count: 1, ..Default::default() }, ptr::null_mut());
        let key_bytes = info.domain().mr_key_size.clamp(1, 8);
        // SAFETY: each object is opened on one that is dropped after it, here and as a field.
        unsafe {
            let object = Object::<fid_domain>::open("fi_domain", |domain| {
                call!(fabric.0.get(), ops.domain(info.as_ptr(), domain, none))
            })?;
            let open_table = |av| call!(object.get(), ops.av_open(&mut table, av, none));
            let addresses = (!is_connected).then(|| Object::open("fi_av_open", open_table));
            Ok(Self {
                addresses: addresses.transpose()?,
                completions: CompletionQueue::open(&object, sleeps)?,
                object,
                events,
                fabric,
                mode: info.domain().mr_mode as u32,
                key_mask: u64::MAX >> (64 - 8 * key_bytes),
            })
        }
    }

    /// Whether even memory that no peer reaches has to be registered.
    pub(super) fn registers_local_memory(&self) -> bool {
        self.mode & FI_MR_LOCAL != 0
    }

    /// Registers `memory` for `endpoint`.
    ///
    /// # Safety
    /// The memory must allow `access`, and last until nothing can touch it. Closing the
    /// registration is not enough for that: it stops no transfer that has begun.
    pub(super) unsafe fn register(
        &self,
        endpoint: &Object<fid_ep>,
        memory: iovec,
        access: u32,
    ) -> io::Result<Registration> {
        let (iovec { iov_base: start, iov_len: length }, none) = (memory, ptr::null_mut());
        let domain = self.object.get();
        // With `FI_MR_PROV_KEY` the provider ignores this. All ones would mean "no key".
        let wanted = (getrandom::u64()? & self.key_mask) >> 1;
        // SAFETY: as the caller says.
        let object = unsafe {
            Object::<fid_mr>::open("fi_mr_reg", |mr| {
                call!(domain, mr.reg(start, length, access.into(), 0, wanted, 0, mr, none))
            })
        }?;
        if self.mode & FI_MR_ENDPOINT != 0 {
            object.bind(endpoint, 0)?;
            object.enable()?;
        }
        // SAFETY: it is open, and by now has its key.
        let key = unsafe { (*object.get()).key };
        let address = if self.mode & FI_MR_VIRT_ADDR != 0 { start as u64 } else { 0 };
        Ok(Registration { object, window: RemoteKey { key, address } })
    }
}
