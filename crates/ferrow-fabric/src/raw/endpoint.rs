//! An endpoint: opening it, reaching its one peer, making progress, and closing it.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::{io, mem, ptr};

use bytes::BytesMut;
use ferrow_os::{ForkDelay, Notifier};
use libfabric_sys::*;
use slotmap::SlotMap;
use socket2::SockAddr;

use super::domain::Registration;
use super::object::{Object, check};
use super::packets::Receives;
use super::slab::{OPERATIONS, RECEIVES, SENDS, Slab};
use super::transfers::Loan;
use super::{CompletionError, ConnectionEvent, Domain, Exposure, Info};

/// The longest name of an endpoint, which is shm's.
pub(crate) const MAX_NAME_BYTES: usize = 256;

/// An endpoint with one peer. Whatever is asked of it has a tag `T`, which comes back once.
pub(crate) struct Endpoint<T> {
    pub(super) object: Object<fid_ep>,
    pub(super) peer: fi_addr_t,
    pub(super) inject_bytes: usize,
    pub(super) has_immediate_data: bool,
    pub(super) slab: Arc<Slab>,
    pub(super) slab_registration: Option<Registration>,
    pub(super) receives: Receives,
    /// By operation, what each send or transfer under way gives back when it completes.
    pub(super) under_way: Vec<Option<Vec<Loan<T>>>>,
    pub(super) free_sends: Vec<usize>,
    pub(super) free_transfers: Vec<usize>,
    pub(super) exposed: SlotMap<Exposure, Loan<T>>,
    /// No longer exposed, and waiting for a send to show that the provider is done with them.
    pub(super) retiring: Vec<Loan<T>>,
    /// The tags that have come back, each with what was read under it.
    pub(crate) finished: VecDeque<(T, Option<BytesMut>)>,
    pub(super) domain: Domain,
    /// The sockets provider goes on using it.
    _info: Info,
}

impl<T> Endpoint<T> {
    /// `notifier` is told when a kept buffer is released. If no endpoint comes to own the request
    /// that `info` may stand for, `reject` gets it. One that does own it ends it by closing.
    pub(crate) fn open(
        domain: Domain,
        info: Info,
        notifier: Arc<Notifier>,
        reject: impl FnOnce(Info),
    ) -> io::Result<Self> {
        // SAFETY: the endpoint is dropped before its domain, here and as a field.
        let open = || unsafe {
            Object::open("fi_endpoint", |endpoint| {
                call!(domain.object.get(), ops.endpoint(info.as_ptr(), endpoint, ptr::null_mut()))
            })
        };
        let (slab, object) = match Slab::new(notifier).and_then(|slab| Ok((slab, open()?))) {
            Ok(opened) => opened,
            Err(cause) => {
                reject(info);
                return Err(cause);
            }
        };
        object.bind(&domain.completions.object, FI_TRANSMIT | FI_RECV)?;
        domain.events.iter().try_for_each(|events| object.bind(&events.object, 0))?;
        domain.addresses.iter().try_for_each(|addresses| object.bind(addresses, 0))?;
        object.enable()?;
        // SAFETY: the slab is writable, and `drop` keeps it until the endpoint has closed.
        let registered = unsafe { domain.register(&object, slab.whole(), FI_SEND | FI_RECV) }?;
        let mut endpoint = Self {
            object,
            peer: FI_ADDR_UNSPEC,
            inject_bytes: info.inject_bytes(),
            has_immediate_data: info.domain().cq_data_size >= size_of::<u32>(),
            slab,
            slab_registration: Some(registered),
            receives: Receives::default(),
            under_way: (0..OPERATIONS).map(|_| None).collect(),
            free_sends: (RECEIVES..RECEIVES + SENDS).collect(),
            free_transfers: (RECEIVES + SENDS..OPERATIONS).collect(),
            exposed: SlotMap::with_key(),
            retiring: Vec::new(),
            finished: VecDeque::new(),
            domain,
            _info: info,
        };
        endpoint.post_receives()?;
        Ok(endpoint)
    }

    /// Gives every send a completion.
    pub(crate) fn never_inject(&mut self) {
        self.inject_bytes = 0;
    }

    pub(crate) fn connect(&mut self, to: SocketAddr) -> io::Result<()> {
        let to = SockAddr::from(to);
        // SAFETY: connected endpoints are asked for by IP address, so this is their format.
        let code =
            unsafe { call!(self.object.get(), cm.connect(to.as_ptr().cast(), ptr::null(), 0)) };
        check("fi_connect", code).map(drop)
    }

    pub(crate) fn accept(&mut self) -> io::Result<()> {
        // SAFETY: the endpoint is open. One that was made from no request gives an error.
        check("fi_accept", unsafe { call!(self.object.get(), cm.accept(ptr::null(), 0)) }).map(drop)
    }

    /// What a connectionless peer needs to reach this endpoint, padded with zeroes.
    pub(crate) fn name(&self) -> io::Result<[u8; MAX_NAME_BYTES]> {
        let (mut name, mut length) = ([0; MAX_NAME_BYTES], MAX_NAME_BYTES);
        let place = name.as_mut_ptr().cast();
        // SAFETY: the endpoint is open, and `length` is the room at `place`.
        check("fi_getname", unsafe { call!(self.object.get(), cm.getname(place, &mut length)) })?;
        Ok(name)
    }

    /// Makes the connectionless endpoint with that [`name`](Self::name) the peer.
    pub(crate) fn insert_peer(&mut self, name: &[u8; MAX_NAME_BYTES]) -> io::Result<()> {
        let table = self.domain.addresses.as_ref().ok_or(io::ErrorKind::Unsupported)?;
        let mut aligned = [0u64; MAX_NAME_BYTES / 8];
        zerocopy::IntoBytes::as_mut_bytes(&mut aligned)[..name.len() - 1]
            .copy_from_slice(&name[..name.len() - 1]);
        let (name, peer) = (aligned.as_ptr().cast(), &raw mut self.peer);
        let _delay = ForkDelay::begin();
        // SAFETY: no format is longer than the buffer, and a string ends within it. shm takes the
        // string itself, though fi_av(3) speaks of a pointer to one.
        let code = unsafe { call!(table.get(), ops.insert(name, 1, peer, 0, ptr::null_mut())) };
        match check("fi_av_insert", code)? {
            1 => Ok(()),
            _ => Err(io::Error::other("the provider does not take the peer's address")),
        }
    }

    pub(crate) fn event_descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.domain.events.as_ref()?.object.descriptor()
    }

    pub(crate) fn completion_descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.domain.completions.object.descriptor()
    }

    /// The next change to the connection.
    pub(crate) fn next_event(&mut self) -> io::Result<Option<ConnectionEvent>> {
        self.domain.events.as_mut().map_or(Ok(None), |events| events.next())
    }

    /// Whether a send or a transfer has yet to complete.
    #[inline]
    pub(crate) fn is_sending(&self) -> bool {
        self.free_sends.len() + self.free_transfers.len() < OPERATIONS - RECEIVES
    }

    /// Reads a batch of completions. What has completed is then in `finished`, or is a
    /// [packet](Self::next_packet). What has failed keeps its memory until the endpoint closes.
    #[inline]
    pub(crate) fn progress(&mut self) -> Result<(), CompletionError> {
        self.domain.completions.read(&self.slab, |operation, entry| {
            if operation < RECEIVES {
                return self.receives.complete(operation, entry);
            }
            let Some(loans) = self.under_way.get_mut(operation).and_then(Option::take) else {
                return;
            };
            self.finished.extend(loans.into_iter().map(Loan::end));
            match operation < RECEIVES + SENDS {
                true => self.free_sends.push(operation),
                false => self.free_transfers.push(operation),
            }
        })
    }

    /// Whether the completion descriptor will signal whatever comes next.
    pub(crate) fn may_wait(&mut self) -> io::Result<bool> {
        // SAFETY: the queue is of that fabric.
        unsafe { self.domain.completions.may_wait(&self.domain.fabric) }
    }

    fn loans(&mut self) -> impl Iterator<Item = &mut Loan<T>> {
        let under_way = self.under_way.iter_mut().flatten().flatten();
        under_way.chain(self.exposed.values_mut()).chain(&mut self.retiring)
    }

    /// The tags of all that has not finished.
    pub(crate) fn unfinished(&mut self) -> impl Iterator<Item = &T> {
        self.loans().map(|loan| &loan.tag)
    }
}

impl<T> Drop for Endpoint<T> {
    fn drop(&mut self) {
        // fi_endpoint(3): closing discards every operation, and so ends the provider's use of
        // their memory. With `FI_MR_ENDPOINT` the registrations may have to close first.
        // SAFETY: nothing is used after this, but to close it.
        let is_closed = unsafe {
            self.object.close() || {
                self.loans().for_each(|loan| loan.registration = None);
                self.slab_registration = None;
                self.object.close()
            }
        };
        self.slab_registration = None;
        if !is_closed {
            let loans = (mem::take(&mut self.under_way), mem::take(&mut self.exposed));
            mem::forget((loans, mem::take(&mut self.retiring), self.slab.clone()));
        }
    }
}
