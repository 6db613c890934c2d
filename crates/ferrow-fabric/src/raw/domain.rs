//! A domain with its queues, and registering memory with it.

use std::ffi::c_void;
use std::sync::Arc;
use std::{io, ptr};

use ferrow_wire::RemoteKey;
use libfabric_sys::*;

use super::completions::CompletionQueue;
use super::events::EventQueue;
use super::object::{Fabric, Object, check};
use super::{Info, Kind, precautions};
use crate::quirks::Quirks;

/// All that the endpoints of one queue stand on. The fields are in the order in which they close.
pub(super) struct Domain {
    pub(super) completions: CompletionQueue,
    /// Only for a connectionless endpoint.
    pub(super) addresses: Option<Object<fid_av>>,
    pub(super) object: Object<fid_domain>,
    /// Only for connected ones.
    pub(super) events: Option<EventQueue>,
    pub(super) fabric: Arc<Fabric>,
    pub(super) lending_refusal: Option<String>,
    mode: u32,
    key_mask: u64,
}

pub(super) struct Registration {
    pub(super) object: Object<fid_mr>,
    /// What to take from an address in this process to have the peer's for it.
    origin: usize,
}

// SAFETY: through a shared reference, only fields that never change are read.
unsafe impl Sync for Registration {}

impl Registration {
    #[inline]
    pub(super) fn descriptor(&self) -> *mut c_void {
        // SAFETY: it is open.
        unsafe { (*self.object.get()).mem_desc }
    }

    pub(super) fn key(&self) -> u64 {
        // SAFETY: it is open, and has its key once it is enabled.
        unsafe { (*self.object.get()).key }
    }

    /// How a peer reaches the byte at `place`.
    pub(super) fn window(&self, place: *const u8) -> RemoteKey {
        RemoteKey { key: self.key(), address: (place.addr() - self.origin) as u64 }
    }
}

impl Domain {
    /// The completion queue has room for `entries`, and a descriptor if it `sleeps`.
    pub(super) fn open(
        info: &Info,
        quirks: &Quirks,
        entries: usize,
        sleeps: bool,
    ) -> io::Result<Self> {
        let (fabric, is_connected) = (Fabric::open(info)?, info.kind() == Kind::Connected);
        let events = is_connected.then(|| EventQueue::open(fabric.clone())).transpose()?;
        let (mut table, none) = (fi_av_attr { count: 1, ..Default::default() }, ptr::null_mut());
        let key_bytes = info.domain().mr_key_size.clamp(1, 8);
        // SAFETY: each object is opened on one that is dropped after it, here and as a field.
        let mut domain = unsafe {
            let object = Object::<fid_domain>::open("fi_domain", |domain| {
                precautions::one_at_a_time(|| {
                    call!(fabric.0.get(), ops.domain(info.as_ptr(), domain, none))
                })
            })?;
            let open_table = |av| call!(object.get(), ops.av_open(&mut table, av, none));
            let addresses = (!is_connected).then(|| Object::open("fi_av_open", open_table));
            Self {
                addresses: addresses.transpose()?,
                completions: CompletionQueue::open(&object, entries, sleeps)?,
                object,
                events,
                fabric,
                lending_refusal: None,
                mode: info.domain().mr_mode as u32,
                key_mask: u64::MAX >> (64 - 8 * key_bytes),
            }
        };
        domain.lending_refusal = precautions::lending_refusal(&domain, quirks);
        Ok(domain)
    }

    /// Whether even memory that no peer reaches has to be registered.
    pub(super) fn registers_local_memory(&self) -> bool {
        self.mode & FI_MR_LOCAL != 0
    }

    /// Whether a registration belongs to an endpoint.
    pub(super) fn binds_registrations(&self) -> bool {
        self.mode & FI_MR_ENDPOINT != 0
    }

    /// Registers `memory`, for `endpoint` if the provider asks for one.
    ///
    /// # Safety
    /// The endpoint must be open. The memory must allow `access`, and last until nothing can touch
    /// it. In software, closing the registration is not enough for that: it stops no transfer that
    /// has begun.
    pub(super) unsafe fn register(
        &self,
        endpoint: Option<*mut fid>,
        memory: iovec,
        access: u32,
    ) -> io::Result<Registration> {
        let (iovec { iov_base: start, iov_len: length }, none) = (memory, ptr::null_mut());
        let _span = tracing::trace_span!("register", length).entered();
        let domain = self.object.get();
        // With `FI_MR_PROV_KEY` the provider ignores this. All ones would mean "no key".
        let wanted = (getrandom::u64()? & self.key_mask) >> 1;
        // SAFETY: as the caller says.
        let object = unsafe {
            Object::<fid_mr>::open("fi_mr_reg", |mr| {
                call!(domain, mr.reg(start, length, access.into(), 0, wanted, 0, mr, none))
            })
        }
        .map_err(|cause| match cause.kind() {
            kind @ io::ErrorKind::OutOfMemory => {
                io::Error::new(kind, format!("{cause}; is `ulimit -l` too low?"))
            }
            _ => cause,
        })?;
        if let Some(endpoint) = endpoint.filter(|_| self.binds_registrations()) {
            // SAFETY: both are open.
            check("fi_mr_bind", unsafe { call!(object.fid(), ops.bind(endpoint, 0)) })?;
            object.enable()?;
        }
        let origin = if self.mode & FI_MR_VIRT_ADDR != 0 { 0 } else { start.addr() };
        Ok(Registration { object, origin })
    }
}

#[cfg(test)]
mod tests {
    use super::super::Query;
    use super::*;

    #[test]
    #[ignore = "cargo xtask verbs runs it"]
    fn on_verbs_domains_that_are_opened_at_the_same_moment_have_no_cache() {
        let quirks = Quirks::of("verbs", (1, 17));
        let query = Query {
            provider: Some(c"verbs"),
            kind: Kind::Connected,
            source: None,
            destination: None,
            domain: None,
            is_shared: false,
            interface: quirks.interface,
        };
        let open_many = || {
            let info = Info::find(query).unwrap().unwrap();
            precautions::prepare_process(&quirks).unwrap();
            for _ in 0..500 {
                assert_eq!(Domain::open(&info, &quirks, 8, false).unwrap().lending_refusal, None);
            }
        };
        std::thread::scope(|scope| _ = [(); 4].map(|()| scope.spawn(open_many)));
    }
}
