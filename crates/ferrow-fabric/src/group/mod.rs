//! The channels that share one queue, and so are polled as one.

mod joining;
mod packets;

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrow_core::support::earliest;

use crate::channel::{Channel, ChannelEvent, Queue, seat_of, token_of};
use crate::providers::{Place, Provider};
use crate::raw::{Completion, PassiveEndpoint, Seat, Watch};
use crate::watch::{EntryId, GroupId, Signal, Watcher};

/// How often buffers and registrations that are not in use are looked for.
const TIDY_EVERY: Duration = Duration::from_millis(100);
/// A group is hot after this many polls that found it in use, with no longer pause than this.
const HOT_USES: u8 = 8;
const COOLS_AFTER: Duration = Duration::from_millis(1);

/// What groups have to tell their reactor.
#[derive(Default)]
pub(crate) struct Reports {
    pub(crate) events: Vec<(EntryId, ChannelEvent)>,
    /// The channels with something to take.
    pub(crate) readable: Vec<EntryId>,
    /// The channels that are ready to leave.
    pub(crate) ended: Vec<EntryId>,
}

impl Reports {
    pub(crate) fn len(&self) -> usize {
        self.events.len() + self.readable.len() + self.ended.len()
    }
}

/// Whether a group lets its owner sleep.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Readiness {
    Busy,
    /// Its descriptors will signal.
    Waitable,
    /// It has to be looked at from time to time.
    MustPoll,
}

/// Which polls look at a group.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Attention {
    Always,
    /// Those after a descriptor has signalled.
    OnSignal,
    /// One now and then.
    InTurn,
}

/// The fields are in the order in which they must be dropped.
pub(crate) struct Group {
    /// It is open only while a peer that has been admitted has yet to connect.
    listener: Option<(Watch, PassiveEndpoint)>,
    completions_watch: Option<Watch>,
    _events_watch: Option<Watch>,
    queue: Queue,
    /// By seat.
    channels: Vec<Option<Box<Channel>>>,
    /// The channels that each poll looks at.
    listed: Vec<Seat>,
    selected: Seat,
    id: GroupId,
    watcher: Watcher,
    provider: Arc<Provider>,
    /// This side's address on the channels' control sockets, and what that led to.
    own_ip: IpAddr,
    place: Place,
    pub(crate) attention: Attention,
    /// Whether it is among those that wait for a turn.
    pub(crate) has_turn: bool,
    pub(crate) was_used: bool,
    uses: u8,
    warm_until: Instant,
    tidy_at: Option<Instant>,
}

impl Group {
    /// Makes the channel at `seat` the one that [`selected`](Self::selected) gives, and has the
    /// next poll look at it. Returns false if there is none.
    #[inline]
    pub(crate) fn select(&mut self, seat: Seat) -> bool {
        let Some(Some(channel)) = self.channels.get_mut(seat) else { return false };
        if !std::mem::replace(&mut channel.is_listed, true) {
            self.listed.push(seat);
        }
        (self.selected, self.was_used) = (seat, true);
        true
    }

    #[inline]
    pub(crate) fn selected(&mut self) -> (&mut Channel, &mut Queue) {
        (self.channels[self.selected].as_mut().expect("a channel is selected"), &mut self.queue)
    }

    pub(crate) fn queue(&mut self) -> &mut Queue {
        &mut self.queue
    }

    pub(crate) fn channels(&mut self) -> impl Iterator<Item = (&mut Channel, &Queue)> {
        self.channels.iter_mut().flatten().map(|channel| (&mut **channel, &self.queue))
    }

    /// A queue of one channel is left alone once that has ended, since shm's peer could still
    /// have it write.
    #[inline]
    fn is_working(&self) -> bool {
        self.queue.is_shared() || self.channels.iter().flatten().any(|it| it.is_working())
    }

    /// Does a bounded amount of work.
    #[inline]
    pub(crate) fn progress(&mut self, now: Instant, reports: &mut Reports) {
        // This is left to the poll after the one that made it due, so that a reply can carry it.
        self.flush_listed();
        if self.look() || !self.listed.is_empty() {
            self.dispatch(now);
            self.tend(now, reports);
        }
        if std::mem::take(&mut self.was_used) {
            self.uses = if now <= self.warm_until { self.uses.saturating_add(1) } else { 1 };
            self.warm_until = now + COOLS_AFTER;
        }
        if self.queue.is_untidy() && *self.tidy_at.get_or_insert_with(|| now + TIDY_EVERY) <= now {
            self.queue.tidy();
            self.tidy_at = self.queue.is_untidy().then(|| now + TIDY_EVERY);
        }
    }

    /// Reads the completion queue, and returns whether there is something to hand out.
    #[inline]
    pub(crate) fn look(&mut self) -> bool {
        if self.is_working() && self.queue.prepare_progress() {
            self.queue.progress();
        }
        !self.queue.completed.is_empty()
    }

    #[inline]
    fn flush_listed(&mut self) {
        for &seat in &self.listed {
            if let Some(channel) = &mut self.channels[seat] {
                channel.flush(&mut self.queue);
            }
        }
    }

    #[inline]
    fn dispatch(&mut self, now: Instant) {
        while let Some(completion) = self.queue.completed.pop_front() {
            match completion {
                Completion::Arrived(packet) => {
                    if token_of(self.queue.bytes(&packet))
                        .is_some_and(|it| self.select(seat_of(it)))
                    {
                        let (channel, queue) = self.selected();
                        channel.handle_packet(queue, packet);
                    } else {
                        self.queue.give_back(packet);
                    }
                }
                Completion::Finished(seat, purpose, data) if self.select(seat) => {
                    self.selected().0.handle_finished(purpose, data, now);
                }
                Completion::Failed(seat, fault) if self.select(seat) => {
                    self.selected().0.handle_fault(fault)
                }
                Completion::Finished(..) | Completion::Failed(..) => {}
            }
        }
    }

    #[inline]
    fn tend(&mut self, now: Instant, reports: &mut Reports) {
        self.listed.retain(|&seat| {
            let Some(channel) = &mut self.channels[seat] else { return false };
            let (has_more, is_readable) =
                (channel.tend(&mut self.queue, now), channel.is_readable());
            if !channel.events.is_empty() {
                reports.events.extend(channel.events.drain(..).map(|event| (channel.id, event)));
            }
            if is_readable {
                reports.readable.push(channel.id);
            } else if channel.may_leave() {
                reports.ended.push(channel.id);
            }
            channel.is_listed = has_more || is_readable;
            channel.is_listed
        });
        if self.listener.is_some() {
            self.close_listener_if_idle();
        }
    }

    /// Whether it is in use so often that it is worth a look on every poll.
    #[inline]
    pub(crate) fn is_hot(&self, now: Instant) -> bool {
        self.uses >= HOT_USES && now <= self.warm_until
    }

    /// When [`progress`](Self::progress) is due even if no descriptor signals.
    pub(crate) fn deadline(&self) -> Option<Instant> {
        let listed = self.listed.iter().filter_map(|&seat| self.channels[seat].as_ref());
        listed.map(|channel| channel.deadline()).fold(self.tidy_at, earliest)
    }

    /// After [`progress`](Self::progress) that reported nothing: does what should not wait for the
    /// next wake-up, and says whether the owner may sleep.
    pub(crate) fn prepare_wait(&mut self, now: Instant, reports: &mut Reports) -> Readiness {
        let before = reports.len();
        self.flush_listed();
        self.tend(now, reports);
        if reports.len() > before || !self.queue.completed.is_empty() {
            return Readiness::Busy;
        }
        if !self.is_working() {
            self.unwatch_completions();
            return Readiness::Waitable;
        }
        if !self.queue.prepare_progress() {
            return Readiness::Busy;
        }
        if self.queue.has_unposted() || self.queue.completion_descriptor().is_none() {
            return Readiness::MustPoll;
        }
        match self.watch_completions().and_then(|()| self.queue.may_wait()) {
            Ok(true) => Readiness::Waitable,
            Ok(false) => Readiness::Busy,
            Err(_) => Readiness::MustPoll,
        }
    }

    fn watch_completions(&mut self) -> io::Result<()> {
        if let Some(descriptor) =
            self.queue.completion_descriptor().filter(|_| self.completions_watch.is_none())
        {
            self.completions_watch =
                Some(self.watcher.watch(descriptor, Signal::Completions(self.id))?);
        }
        Ok(())
    }

    /// For a group that is polled anyway, so that the kernel has nobody to notify of each packet.
    pub(crate) fn unwatch_completions(&mut self) {
        self.completions_watch = None;
    }
}
