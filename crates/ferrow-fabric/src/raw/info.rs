//! Asking which providers can do what this crate needs.

use std::ffi::{CStr, c_int};
use std::net::{IpAddr, SocketAddr};
use std::{io, iter, ptr};

use ferrow_os::ForkDelay;
use libfabric_sys::*;
use socket2::SockAddr;

use super::object::{check, library, text};
use super::queue::{MAX_RECEIVES, PEER_OPERATIONS};
use crate::quirks::Version;

/// How many operations the queues of an endpoint with one peer take. That is well above what is
/// posted, since shm's also hold the peer's.
const QUEUE_DEPTH: usize = 128;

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
    pub(crate) domain: Option<&'a CStr>,
    /// Whether many peers will use one queue.
    pub(crate) is_shared: bool,
    pub(crate) interface: Version,
}

/// A domain of a provider, with one of its addresses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Card {
    pub(crate) domain: String,
    pub(crate) ip: Option<IpAddr>,
}

/// A list of `fi_info`, best first. What gives one answer speaks of the first.
pub(crate) struct Info(ptr::NonNull<fi_info>);

// SAFETY: the list is plain data, with one owner.
unsafe impl Send for Info {}

impl Info {
    /// `None` when no provider fits.
    pub(crate) fn find(query: Query<'_>) -> io::Result<Option<Self>> {
        let msg_order = FI_ORDER_SAS.into();
        let (sends, receives, rx_ctx_cnt) = match query.kind {
            _ if !query.is_shared => (QUEUE_DEPTH, QUEUE_DEPTH, 0),
            Kind::Connected => (PEER_OPERATIONS, MAX_RECEIVES, FI_SHARED_CONTEXT),
            // Zero asks for the provider's own sizes, which are meant for many peers.
            Kind::Connectionless => (0, 0, 0),
        };
        let mut transmit = fi_tx_attr { msg_order, size: sends, ..Default::default() };
        let mut receive = fi_rx_attr { msg_order, size: receives, ..Default::default() };
        let type_ = if query.kind == Kind::Connected { FI_EP_MSG } else { FI_EP_RDM };
        let mut endpoint = fi_ep_attr { type_, rx_ctx_cnt, ..Default::default() };
        let obeyed = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
        let mut domain = fi_domain_attr {
            name: query.domain.map_or(ptr::null(), CStr::as_ptr).cast_mut(),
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
        let version = u32::from(query.interface.0) << 16 | u32::from(query.interface.1);
        // SAFETY: the hints and all they point to outlive the call, which only reads them.
        let code = unsafe { find(version, ptr::null(), ptr::null(), 0, &hints, &mut list) };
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

    pub(super) fn transmit(&self) -> &fi_tx_attr {
        // SAFETY: as above.
        unsafe { &*self.get().tx_attr }
    }

    /// Says whether an endpoint that is made from this will be bound to a shared receive context.
    pub(super) fn share_receives(&mut self, shares: bool) {
        // SAFETY: as above.
        unsafe { (*self.get().ep_attr).rx_ctx_cnt = if shares { FI_SHARED_CONTEXT } else { 1 } }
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

    fn entries(&self) -> impl Iterator<Item = &fi_info> {
        // SAFETY: each entry lives as long as the list.
        iter::successors(Some(self.get()), |info| unsafe { info.next.as_ref() })
    }

    /// The core provider of each entry, without the utility providers that are layered on it.
    pub(crate) fn providers(&self) -> impl Iterator<Item = String> {
        self.entries().map(|info| {
            // SAFETY: each has fabric attributes, with a name that is null or a C string.
            let name = unsafe { text((*info.fabric_attr).prov_name) };
            name.split(';').next().unwrap_or_default().to_ascii_lowercase()
        })
    }

    /// The card of each entry.
    pub(crate) fn cards(&self) -> impl Iterator<Item = Card> {
        self.entries().map(|&fi_info { domain_attr, src_addr, src_addrlen, .. }| {
            // SAFETY: an address has the length given with it.
            let bytes = || unsafe { std::slice::from_raw_parts(src_addr.cast(), src_addrlen) };
            let address =
                (self.uses_ip() && !src_addr.is_null()).then(bytes).and_then(socket_address);
            // SAFETY: each has domain attributes, with a name that is null or a C string.
            Card { domain: unsafe { text((*domain_attr).name) }, ip: address.map(|it| it.ip()) }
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
