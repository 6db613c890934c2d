//! Making progress, and deciding when the owner may sleep.

use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::time::{Duration, Instant};

use ferrow_core::support::earliest;
use ferrow_core::{Error, Wait};
use ferrow_os::{Interest, Notifier, WaitSet};
use slotmap::{Key, KeyData};

use super::{Entry, EntryId, Reactor, Thing, graveyard};
use crate::channel::{News, Rest};

/// While there are active channels, the rest go unseen for this long at most.
const ASK_EVERY: Duration = Duration::from_micros(100);
/// Channels that did nothing for this long are left to their descriptors.
const THIN_EVERY: Duration = Duration::from_millis(1);

/// A token is an id, which is never zero, with this bit for a completion queue.
const COMPLETIONS: u64 = 1 << 31;
const BELL: u64 = 0;

pub(super) struct Poller {
    set: WaitSet,
    ready: Vec<u64>,
    ask_at: Option<Instant>,
    thin_at: Option<Instant>,
}

impl Thing {
    fn descriptor(&self) -> Option<RawFd> {
        match self {
            Self::Listener(listener) => Some(listener.descriptor()),
            Self::LifelineListener(listener) => Some(listener.as_raw_fd()),
            Self::Unresolved => None,
            Self::Call(lifeline) => Some(lifeline.descriptor()),
            Self::Channel(channel) => channel.control_descriptor(),
        }
    }
}

impl Poller {
    pub(super) fn new(bell: &Notifier) -> io::Result<Self> {
        let set = WaitSet::new()?;
        set.watch(bell.as_fd().as_raw_fd(), BELL, Interest::Readable)?;
        Ok(Self { set, ready: Vec::new(), ask_at: None, thin_at: None })
    }

    pub(super) fn watch(&mut self, id: EntryId, thing: &Thing) -> io::Result<()> {
        self.ask_at = None;
        // A lifeline that has ended stays readable.
        let is_queue = match thing {
            Thing::Channel(channel) => !channel.has_lifeline(),
            thing => matches!(thing, Thing::Listener(_)),
        };
        let interest = if is_queue { Interest::Readable } else { Interest::Changes };
        thing.descriptor().map_or(Ok(()), |it| self.set.watch(it, id.data().as_ffi(), interest))
    }

    fn watch_completions(&self, id: EntryId, queue: Option<RawFd>) -> io::Result<()> {
        let token = id.data().as_ffi() | COMPLETIONS;
        queue.map_or(Ok(()), |it| self.set.watch(it, token, Interest::Readable))
    }

    /// What it finds stays in `ready`, for the next poll.
    fn has_ready(&mut self) -> bool {
        self.set.ready(&mut self.ready).is_err() || !self.ready.is_empty()
    }

    /// Closing would not be enough: a child process may have inherited the descriptors.
    pub(super) fn unwatch(&self, thing: &Thing) {
        let queue = if let Thing::Channel(it) = thing { it.completion_descriptor() } else { None };
        queue.into_iter().chain(thing.descriptor()).for_each(|it| self.set.remove(it));
    }
}

impl Reactor {
    /// Whether the owner has polled since it last asked to sleep, with channels in use.
    #[inline]
    pub(crate) fn is_spinning(&self) -> bool {
        self.poller.ask_at.is_some() && !self.active.is_empty()
    }

    /// Does a bounded amount of work. What happened is then in `news`, and `readable` has been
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
        if self.active.is_empty() || self.poller.ask_at.is_none_or(|due| due <= now) {
            if self.is_spinning() {
                self.unwatch_active();
            }
            self.ask_descriptors(now)?;
            self.thin(now);
        }
        self.visit_active(|id, entry| {
            let Thing::Channel(channel) = &mut entry.thing else { return false };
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
                if let Thing::Channel(channel) = &mut entry.thing {
                    if !channel.news.is_empty() {
                        self.news.extend(channel.news.drain(..).map(|news| (id, news)));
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
                    if channel.is_quiet() && channel.may_be_dropped() {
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
        if let Thing::Channel(channel) = self.uninstall(id) {
            self.news.extend(channel.into_news().into_iter().map(|news| (id, news)));
        }
        self.timers.cancel(id);
        if let Some(Entry { is_known: true, fault, .. }) = self.entries.remove(id) {
            self.news.push((id, News::Gone(fault)));
        }
        graveyard::sweep();
    }

    /// Returns whether every descriptor that was ready has been seen to.
    fn ask_descriptors(&mut self, now: Instant) -> io::Result<bool> {
        self.poller.ask_at = Some(now + ASK_EVERY);
        let mut ready = std::mem::take(&mut self.poller.ready);
        let was_all = self.poller.set.ready(&mut ready)?;
        for token in ready.drain(..) {
            let id = KeyData::from_ffi(token & !COMPLETIONS).into();
            match token {
                BELL => self.answer_bell()?,
                _ if token & COMPLETIONS != 0 => _ = self.channel(id),
                _ => self.tend(id, now),
            }
        }
        self.poller.ready = ready;
        // A listener with more calls waiting is due again at once, which is for the next poll.
        for id in Vec::from_iter(std::iter::from_fn(|| self.timers.pop_due(now))) {
            match self.entries.get(id).map(|entry| &entry.thing) {
                Some(Thing::Channel(channel)) if !channel.is_opening() => _ = self.channel(id),
                Some(Thing::Listener(_) | Thing::LifelineListener(_)) => {
                    self.tend_listener(id, now)
                }
                _ => self.give_up(id, io::ErrorKind::TimedOut.into()),
            }
        }
        Ok(was_all)
    }

    fn tend(&mut self, id: EntryId, now: Instant) {
        let tended = match self.entries.get(id).map(|entry| &entry.thing) {
            Some(Thing::Listener(_) | Thing::LifelineListener(_)) => {
                return self.tend_listener(id, now);
            }
            Some(Thing::Call(_)) => self.tend_call(id),
            Some(Thing::Channel(_)) => self.tend_channel(id),
            Some(Thing::Unresolved) | None => return,
        };
        tended.unwrap_or_else(|cause| self.give_up(id, cause));
    }

    /// A name has been looked up, or a kept buffer of some channel has been let go.
    fn answer_bell(&mut self) -> io::Result<()> {
        self.bell.wait(None, Some(Instant::now()))?;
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
            if let Some(Entry { thing: Thing::Channel(channel), is_watched, .. }) =
                self.entries.get_mut(*id)
                && std::mem::take(is_watched)
                && let Some(queue) = channel.completion_descriptor()
            {
                self.poller.set.remove(queue);
            }
        }
    }

    /// Keeps an owner that never sleeps from polling every channel that it has ever used.
    fn thin(&mut self, now: Instant) {
        if self.active.len() > 1 && self.poller.thin_at.is_none_or(|due| due <= now) {
            self.poller.thin_at = Some(now + THIN_EVERY);
            self.visit_active(|_, Entry { thing, was_busy, .. }| match thing {
                Thing::Channel(channel) => {
                    std::mem::take(was_busy) || !matches!(channel.rest(now), Rest::Asleep)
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
            || !self.news.is_empty()
            || !self.ask_descriptors(now).unwrap_or(false)
        {
            return Wait::PollAgain;
        }
        let (mut is_busy, mut soonest) = (false, None);
        self.visit_active(|_, entry| {
            let Thing::Channel(channel) = &mut entry.thing else { return false };
            let rest = channel.rest(now);
            is_busy |= matches!(rest, Rest::Busy);
            soonest = earliest(soonest, channel.deadline());
            !matches!(rest, Rest::Asleep)
        });
        self.poller.ask_at = None;
        let deadline = earliest(self.timers.next(), soonest);
        // `fi_trywait` may leave a descriptor readable, as tcp does between two RMA writes, and an
        // owner with an edge-triggered loop is not woken for that.
        if is_busy || !self.news.is_empty() || self.poller.has_ready() {
            Wait::PollAgain
        } else if self.active.is_empty() {
            Wait::Sleep { descriptor: self.poller.set.as_raw_fd(), deadline }
        } else {
            Wait::NoDescriptor { deadline }
        }
    }
}
