//! Making progress, and deciding when the owner may sleep.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::{Duration, Instant};

use ferrow_core::support::{PollSchedule, earliest};
use ferrow_core::{Error, Wait};
use ferrow_os::Notifier;
use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use slotmap::{Key, KeyData};

use super::{Entry, EntryId, Reactor, Resource, shutdown};
use crate::channel::{ChannelEvent, Readiness};

/// While there are active channels, the rest go unseen for this long at most.
const EPOLL_EVERY: Duration = Duration::from_micros(100);
/// Channels that did nothing for this long are left to their descriptors.
const DEMOTE_EVERY: Duration = Duration::from_millis(1);

/// A token is an id, which is never zero, with this bit for a completion queue.
const COMPLETIONS: u64 = 1 << 31;
const NOTIFIER: u64 = 0;

pub(super) struct Poller {
    epoll: Epoll,
    ready: Vec<u64>,
    /// When to ask epoll, and when to look for active channels that have become idle.
    schedule: PollSchedule,
    demotions: PollSchedule,
}

impl Resource {
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        match self {
            Self::Listener(listener) => listener.descriptor(),
            Self::ControlListener(listener) => Some(listener.as_fd()),
            Self::Unresolved => None,
            Self::Handshake(control) => Some(control.descriptor()),
            Self::Channel(channel) => channel.control_descriptor(),
        }
    }
}

impl Poller {
    pub(super) fn new(notifier: &Notifier) -> io::Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        epoll.add(notifier, EpollEvent::new(EpollFlags::EPOLLIN, NOTIFIER))?;
        let [schedule, demotions] = [EPOLL_EVERY, DEMOTE_EVERY].map(PollSchedule::new);
        Ok(Self { epoll, ready: Vec::new(), schedule, demotions })
    }

    pub(super) fn watch(&mut self, id: EntryId, resource: &Resource) -> io::Result<()> {
        self.schedule.reset();
        // A control socket that has ended stays readable.
        let is_queue = match resource {
            Resource::Channel(channel) => !channel.has_control_socket(),
            resource => matches!(resource, Resource::Listener(_)),
        };
        let edges =
            if is_queue { EpollFlags::empty() } else { EpollFlags::EPOLLOUT | EpollFlags::EPOLLET };
        let event = EpollEvent::new(EpollFlags::EPOLLIN | edges, id.data().as_ffi());
        resource.descriptor().map_or(Ok(()), |it| Ok(self.epoll.add(it, event)?))
    }

    fn watch_completions(&self, id: EntryId, queue: Option<BorrowedFd<'_>>) -> io::Result<()> {
        let event = EpollEvent::new(EpollFlags::EPOLLIN, id.data().as_ffi() | COMPLETIONS);
        queue.map_or(Ok(()), |it| Ok(self.epoll.add(it, event)?))
    }

    /// Appends the tokens of some descriptors that are ready. Returns whether that was all.
    fn collect_ready(&mut self) -> io::Result<bool> {
        let mut events = [EpollEvent::empty(); 64];
        let count = match self.epoll.wait(&mut events, EpollTimeout::ZERO) {
            Err(Errno::EINTR) => return Ok(false),
            count => count?,
        };
        self.ready.extend(events[..count].iter().map(EpollEvent::data));
        Ok(count < events.len())
    }

    /// What it finds stays in `ready`, for the next poll.
    fn has_ready(&mut self) -> bool {
        self.collect_ready().is_err() || !self.ready.is_empty()
    }

    /// Closing would not be enough: a child process may have inherited the descriptors.
    pub(super) fn unwatch(&self, resource: &Resource) {
        let queue =
            if let Resource::Channel(it) = resource { it.completion_descriptor() } else { None };
        queue.into_iter().chain(resource.descriptor()).for_each(|it| _ = self.epoll.delete(it));
    }
}

impl Reactor {
    /// Whether the owner has polled since it last asked to sleep, with channels in use.
    #[inline]
    pub(crate) fn is_spinning(&self) -> bool {
        self.poller.schedule.has_polled() && !self.active.is_empty()
    }

    /// Does a bounded amount of work. What happened is then in `events`, and `readable` has been
    /// called for each channel with something to take.
    #[inline]
    pub(crate) fn turn(
        &mut self,
        now: Instant,
        mut readable: impl FnMut(EntryId),
    ) -> io::Result<()> {
        if !self.process.is_current() {
            return Err(io::Error::other(Error::Forked));
        }
        if self.poller.schedule.is_due(now, !self.active.is_empty()) {
            if self.is_spinning() {
                self.unwatch_active();
            }
            self.poll_descriptors(now)?;
            self.demote_idle(now);
        }
        self.visit_active(|id, entry| {
            let Resource::Channel(channel) = &mut entry.resource else { return false };
            channel.progress(now);
            if channel.is_readable() {
                readable(id);
            }
            true
        });
        Ok(())
    }

    /// Calls `visit` for each active channel, which stays so if it returns true.
    #[inline]
    fn visit_active(&mut self, mut visit: impl FnMut(EntryId, &mut Entry) -> bool) {
        let mut index = 0;
        while let Some(&id) = self.active.get(index) {
            let mut stays = false;
            if let Some(entry) = self.entries.get_mut(id) {
                stays = visit(id, entry);
                if let Resource::Channel(channel) = &mut entry.resource {
                    if !channel.events.is_empty() {
                        self.events.extend(channel.events.drain(..).map(|event| (id, event)));
                    }
                    if !stays && !entry.is_watched && !channel.is_opening() {
                        let queue = channel.completion_descriptor();
                        entry.is_watched = self.poller.watch_completions(id, queue).is_ok();
                        stays = !entry.is_watched;
                    }
                    entry.is_active = stays;
                    if !stays && let Some(due) = channel.deadline() {
                        self.timers.set(id, due);
                    }
                    if channel.is_stopped() && channel.may_be_dropped() {
                        self.remove(id);
                        stays = false;
                    }
                }
            }
            if stays {
                index += 1;
            } else {
                self.active.swap_remove(index);
            }
        }
    }

    #[cold]
    pub(super) fn remove(&mut self, id: EntryId) {
        if !self.entries.contains_key(id) {
            return;
        }
        if let Resource::Channel(channel) = self.uninstall(id) {
            self.events.extend(channel.into_events().into_iter().map(|event| (id, event)));
        }
        self.timers.cancel(id);
        if let Some(Entry { is_known: true, fault, .. }) = self.entries.remove(id) {
            self.events.push((id, ChannelEvent::Gone(fault)));
        }
        shutdown::sweep();
    }

    /// Returns whether every descriptor that was ready has been seen to.
    fn poll_descriptors(&mut self, now: Instant) -> io::Result<bool> {
        self.poller.schedule.polled(now);
        let was_all = self.poller.collect_ready()?;
        let mut ready = std::mem::take(&mut self.poller.ready);
        for token in ready.drain(..) {
            let id = KeyData::from_ffi(token & !COMPLETIONS).into();
            match token {
                NOTIFIER => self.handle_notification()?,
                _ if token & COMPLETIONS != 0 => _ = self.channel(id),
                _ => self.handle_ready(id, now),
            }
        }
        self.poller.ready = ready;
        // A listener with more calls waiting is due again at once, which is for the next poll.
        for id in Vec::from_iter(std::iter::from_fn(|| self.timers.pop_due(now))) {
            match self.entries.get(id).map(|entry| &entry.resource) {
                Some(Resource::Channel(channel)) if !channel.is_opening() => _ = self.channel(id),
                Some(Resource::Listener(_) | Resource::ControlListener(_)) => {
                    self.handle_listener(id, now)
                }
                _ => self.fail_connect(id, io::ErrorKind::TimedOut.into()),
            }
        }
        Ok(was_all)
    }

    fn handle_ready(&mut self, id: EntryId, now: Instant) {
        let tended = match self.entries.get(id).map(|entry| &entry.resource) {
            Some(Resource::Listener(_) | Resource::ControlListener(_)) => {
                return self.handle_listener(id, now);
            }
            Some(Resource::Handshake(_)) => self.handle_handshake(id),
            Some(Resource::Channel(_)) => self.handle_channel(id),
            Some(Resource::Unresolved) | None => return,
        };
        tended.unwrap_or_else(|cause| self.fail_connect(id, cause));
    }

    /// A name has been looked up, or a kept buffer of some channel has been released.
    fn handle_notification(&mut self) -> io::Result<()> {
        self.notifier.wait(None, Some(Instant::now()))?;
        while let Some((dials, answer)) = self.resolver.next_answer() {
            dials.into_iter().for_each(|id| self.begin_dial(id, answer.clone()));
        }
        self.entries.keys().collect::<Vec<_>>().into_iter().for_each(|id| _ = self.channel(id));
        Ok(())
    }

    /// Takes the queues that are polled anyway out of the set, so that the kernel has nobody to
    /// notify of each packet.
    fn unwatch_active(&mut self) {
        for id in &self.active {
            if let Some(Entry { resource: Resource::Channel(channel), is_watched, .. }) =
                self.entries.get_mut(*id)
                && std::mem::take(is_watched)
                && let Some(queue) = channel.completion_descriptor()
            {
                _ = self.poller.epoll.delete(queue);
            }
        }
    }

    /// Keeps an owner that never sleeps from polling every channel that it has ever used.
    fn demote_idle(&mut self, now: Instant) {
        if self.active.len() > 1 && self.poller.demotions.is_due(now, true) {
            self.poller.demotions.polled(now);
            self.visit_active(|_, Entry { resource, was_busy, .. }| match resource {
                Resource::Channel(channel) => {
                    std::mem::take(was_busy)
                        || !matches!(channel.prepare_wait(now), Readiness::Waitable)
                }
                _ => false,
            });
        }
    }

    /// Says whether the owner may sleep, which is only once `fi_trywait` has agreed for every
    /// queue. The answer holds until the next call that takes `&mut self`.
    pub fn prepare_wait(&mut self) -> Wait {
        let now = Instant::now();
        if !self.process.is_current()
            || !self.events.is_empty()
            || !self.poll_descriptors(now).unwrap_or(false)
        {
            return Wait::PollAgain;
        }
        let (mut is_busy, mut soonest) = (false, None);
        self.visit_active(|_, entry| {
            let Resource::Channel(channel) = &mut entry.resource else { return false };
            let readiness = channel.prepare_wait(now);
            is_busy |= matches!(readiness, Readiness::Busy);
            soonest = earliest(soonest, channel.deadline());
            !matches!(readiness, Readiness::Waitable)
        });
        self.poller.schedule.reset();
        let deadline = earliest(self.timers.next(), soonest);
        // `fi_trywait` may leave a descriptor readable, as tcp does between two RMA writes, and an
        // owner with an edge-triggered loop is not woken for that.
        if is_busy || !self.events.is_empty() || self.poller.has_ready() {
            Wait::PollAgain
        } else if self.active.is_empty() {
            Wait::Sleep { descriptor: self.poller.epoll.0.as_raw_fd(), deadline }
        } else {
            Wait::NoDescriptor { deadline }
        }
    }
}
