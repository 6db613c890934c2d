//! Asking which providers can do what this crate needs.

use std::ffi::{CStr, c_int};
use std::net::SocketAddr;
use std::{io, iter, ptr};

use ferrow_os::ForkDelay;
use libfabric_sys::*;
use socket2::SockAddr;

use super::object::{check, library, text};

/// How many operations an endpoint's queues take. That is well above what a channel posts, since
/// shm's also hold the peer's.
pub(super) const QUEUE_DEPTH: usize = 128;

/// The type of an endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// `FI_EP_MSG`.
    Connected,
    /// `FI_EP_RDM`.
    Connectionless,
}

#[derive(Clone, Copy)]
pub(crate) struct Query<'a> {
    pub(crate) provider: Option<&'a CStr>,
    pub(crate) kind: Kind,
    pub(crate) source: Option<SocketAddr>,
    pub(crate) destination: Option<SocketAddr>,
}

/// A list of `fi_info`, best first. All but [`providers`](Self::providers) speaks of the first.
pub(crate) struct Info(ptr::NonNull<fi_info>);

// SAFETY: the list is plain data, with one owner.
unsafe impl Send for Info {}

impl Info {
    /// `None` when no provider fits.
    pub(crate) fn find(query: Query<'_>) -> io::Result<Option<Self>> {
        let msg_order = FI_ORDER_SAS.into();
        let mut transmit = fi_tx_attr { msg_order, size: QUEUE_DEPTH, ..Default::default() };
        let mut receive = fi_rx_attr { msg_order, size: QUEUE_DEPTH, ..Default::default() };
        let type_ = if query.kind == Kind::Connected { FI_EP_MSG } else { FI_EP_RDM };
        let mut endpoint = fi_ep_attr { type_, ..Default::default() };
        let obeyed = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
        let mut domain = fi_domain_attr {
            threading: FI_THREAD_DOMAIN,
            data_progress: FI_PROGRESS_MANUAL,
            resource_mgmt: FI_RM_ENABLED,
            mr_mode: (obeyed | FI_MR_ENDPOINT) as c_int,
            ..Default::default()
        };
        let prov_name = query.provider.map_or(ptr::null(), CStr::as_ptr).cast_mut();
        let mut fabric = fi_fabric_attr { prov_name, ..Default::default() };
        let addresses = [query.source, query.destination].map(|ip| ip.map(SockAddr::from));
        let [(src_addr, src_addrlen), (dest_addr, dest_addrlen)] =
            addresses.each_ref().map(|address| match address {
                Some(address) => (address.as_ptr().cast_mut().cast(), address.len() as usize),
                None => (ptr::null_mut(), 0),
            });
        let hints = fi_info {
            caps: (FI_MSG | FI_RMA).into(),
            // `FI_RX_CQ_DATA` binds only RMA writes with immediate data, and none is made.
            mode: FI_CONTEXT | FI_CONTEXT2 | FI_RX_CQ_DATA,
            addr_format: match query.source {
                Some(SocketAddr::V4(_)) => FI_SOCKADDR_IN,
                Some(SocketAddr::V6(_)) => FI_SOCKADDR_IN6,
                None => FI_FORMAT_UNSPEC,
            },
            src_addr,
            src_addrlen,
            dest_addr,
            dest_addrlen,
            tx_attr: &raw mut transmit,
            rx_attr: &raw mut receive,
            ep_attr: &raw mut endpoint,
            domain_attr: &raw mut domain,
            fabric_attr: &raw mut fabric,
            ..Default::default()
        };
        let _delay = ForkDelay::begin();
        let (find, mut list) = (library()?.fi_getinfo, ptr::null_mut());
        // SAFETY: the hints and all they point to outlive the call, which only reads them.
        let code = unsafe { find(API_VERSION, ptr::null(), ptr::null(), 0, &hints, &mut list) };
        if code == -(FI_ENODATA as c_int) {
            return Ok(None);
        }
        check("fi_getinfo", code as isize)?;
        // SAFETY: the list is the caller's to free.
        Ok(unsafe { Self::adopt(list) })
    }

    /// # Safety
    /// `list` must be null, or come from the library and be the caller's to free.
    pub(super) unsafe fn adopt(list: *mut fi_info) -> Option<Self> {
        ptr::NonNull::new(list).map(Self)
    }

    pub(super) fn as_ptr(&self) -> *mut fi_info {
        self.0.as_ptr()
    }

    pub(super) fn get(&self) -> &fi_info {
        // SAFETY: the list lives until it is dropped.
        unsafe { self.0.as_ref() }
    }

    pub(super) fn domain(&self) -> &fi_domain_attr {
        // SAFETY: an `fi_info` from the library has every attribute, and owns it.
        unsafe { &*self.get().domain_attr }
    }

    pub(super) fn inject_bytes(&self) -> usize {
        // SAFETY: as above.
        unsafe { (*self.get().tx_attr).inject_size }
    }

    pub(super) fn kind(&self) -> Kind {
        // SAFETY: as above.
        let type_ = unsafe { (*self.get().ep_attr).type_ };
        if type_ == FI_EP_MSG { Kind::Connected } else { Kind::Connectionless }
    }

    /// Whether endpoints are named by an IP address and a port.
    pub(crate) fn uses_ip(&self) -> bool {
        matches!(self.get().addr_format, FI_SOCKADDR | FI_SOCKADDR_IN | FI_SOCKADDR_IN6)
    }

    /// Where a connection request came from.
    pub(crate) fn destination(&self) -> Option<SocketAddr> {
        let fi_info { dest_addr, dest_addrlen, .. } = *self.get();
        // SAFETY: an address has the length given with it.
        let bytes = || unsafe { std::slice::from_raw_parts(dest_addr.cast(), dest_addrlen) };
        socket_address((!dest_addr.is_null()).then(bytes)?)
    }

    /// The core provider of each entry, without the utility providers that are layered on it.
    pub(crate) fn providers(&self) -> impl Iterator<Item = String> {
        // SAFETY: each entry lives as long as the list.
        iter::successors(Some(self.get()), |info| unsafe { info.next.as_ref() }).map(|info| {
            // SAFETY: each has fabric attributes, with a name that is null or a C string.
            let name = unsafe { text((*info.fabric_attr).prov_name) };
            name.split(';').next().unwrap_or_default().to_ascii_lowercase()
        })
    }
}

impl Drop for Info {
    fn drop(&mut self) {
        if let Ok(library) = library() {
            // SAFETY: the list is this value's to free.
            unsafe { (library.fi_freeinfo)(self.as_ptr()) }
        }
    }
}

/// Reads a `sockaddr_in` or a `sockaddr_in6`.
pub(crate) fn socket_address(bytes: &[u8]) -> Option<SocketAddr> {
    let family = c_int::from(u16::from_ne_bytes(*bytes.first_chunk()?));
    let port = u16::from_be_bytes(*bytes.get(2..)?.first_chunk()?);
    match family {
        nix::libc::AF_INET => Some((*bytes.get(4..)?.first_chunk::<4>()?, port).into()),
        nix::libc::AF_INET6 => Some((*bytes.get(8..)?.first_chunk::<16>()?, port).into()),
        _ => None,
    }
}
