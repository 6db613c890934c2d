//! Sends and closes that have to wait for a path.

use std::time::{Duration, Instant};

use ferrow_core::{
    Bytes, Class, ConnectionId, EndReason, Event, Message, MessageRef, Outcome, Outcomes,
    SendError, Token,
};

use super::{Router, Timer};

impl Router {
    #[cold]
    pub(super) fn hold(
        &mut self,
        id: ConnectionId,
        message: &Message,
        token: Option<Token>,
    ) -> Result<(), SendError> {
        let id = self.resolve(id);
        let open = self.connections.get_mut(id).filter(|routed| routed.close_by.is_none());
        let routed = open.ok_or(SendError::Closed)?;
        let (metadata, payload) = (message.metadata().len(), message.payload().len());
        let (part, size, limit) = match message.is_urgent() {
            true => ("urgent content in bytes", metadata + payload, Message::MAX_URGENT_BYTES),
            false => ("metadata in bytes", metadata, Message::MAX_METADATA_BYTES),
        };
        if size > limit {
            return Err(SendError::TooLarge { part, size, limit });
        }
        if routed.search.is_some() && !message.descriptors().is_empty() {
            return Err(SendError::CannotPassDescriptors);
        }
        match &routed.search {
            Some(_) if routed.backlog_bytes < self.backlog_limit_bytes => {
                routed.hold(message.clone(), token)
            }
            Some(search) if search.options.class == Class::Unreliable => {
                routed.dropped += 1;
                self.pending.extend(token.map(|token| not_sent(id, token)));
            }
            _ => {
                routed.owes_writable = true;
                return Err(SendError::Full);
            }
        }
        Ok(())
    }

    #[cold]
    pub(super) fn hold_copy(
        &mut self,
        id: ConnectionId,
        message: MessageRef<'_>,
        token: Option<Token>,
    ) -> Result<(), SendError> {
        let copy = Message::new(Bytes::copy_from_slice(message.payload))
            .with_metadata(Bytes::copy_from_slice(message.metadata));
        let copy = if message.is_urgent { copy.urgent() } else { copy };
        self.hold(id, &copy.with_tag(message.tag), token)
    }

    /// Hands the backlog to the subflow, as far as it has room.
    pub(super) fn drain(&mut self, id: ConnectionId) {
        let Some(routed) = self.connections.get_mut(id).filter(|routed| routed.search.is_none())
        else {
            return;
        };
        let Some(subflow) = routed.subflow else { return };
        let Some(transport) = self.routes[subflow.route].transport() else { return };
        while let Some((message, token)) = routed.backlog.front() {
            match transport.send_owned(subflow.id, message, *token) {
                Ok(()) => routed.release_first(),
                Err(SendError::Full | SendError::Closed) => return,
                // Skipping the message would leave a gap.
                Err(_) => return drop(transport.close(subflow.id, Duration::ZERO)),
            }
        }
        routed.direct = Some(subflow);
        if let Some(deadline) = routed.close_by {
            _ = transport.close(subflow.id, deadline.saturating_duration_since(Instant::now()));
        } else if std::mem::take(&mut routed.owes_writable) {
            self.pending.push(Event::Writable { connection: id });
        }
    }

    pub(super) fn begin_close(&mut self, id: ConnectionId, deadline: Instant) {
        let Some(routed) = self.get(id) else { return };
        let deadline = *routed
            .close_by
            .insert(routed.close_by.map_or(deadline, |earlier| earlier.min(deadline)));
        if routed.direct.is_none() {
            self.timers.set(Timer::Close(id), deadline);
        }
        self.drain(id);
        self.poll_all_next();
    }

    pub(super) fn fire_timers(&mut self) {
        let now = Instant::now();
        while let Some(timer) = self.timers.pop_due(now) {
            let (Timer::Close(id) | Timer::Retry(id)) = timer;
            let Some(routed) = self.get(id) else { continue };
            let reason = match (timer, routed.subflow, &routed.search) {
                (Timer::Close(_), _, Some(_)) => EndReason::Aborted,
                (Timer::Close(_), Some(subflow), None) => {
                    _ = self.on_subflow(subflow, |transport| {
                        transport.close(subflow.id, Duration::ZERO)
                    });
                    continue;
                }
                (Timer::Retry(_), None, Some(search)) if search.deadline <= now => {
                    EndReason::TimedOut
                }
                (Timer::Retry(_), None, Some(_)) => match self.try_next(id) {
                    Ok(()) => continue,
                    Err(why) => EndReason::Refused(why),
                },
                _ => continue,
            };
            self.abandon_subflow(id);
            self.end(id, reason, Outcomes::default());
        }
    }

    /// Ends the connection, adding to its subflow's `outcomes` the sends that never got that far.
    pub(super) fn end(&mut self, id: ConnectionId, mut reason: EndReason, mut outcomes: Outcomes) {
        let Some(routed) = self.remove(id) else { return };
        if matches!(reason, EndReason::Closed | EndReason::PeerClosed) && !routed.backlog.is_empty()
        {
            reason =
                EndReason::PeerAborted("it closed before the route had taken every send".into());
        }
        outcomes.not_sent += routed.dropped + routed.backlog.len() as u64;
        self.pending
            .extend(routed.backlog.into_iter().filter_map(|(_, token)| Some(not_sent(id, token?))));
        self.pending.push(Event::Ended { connection: id, reason, outcomes });
    }
}

fn not_sent(connection: ConnectionId, token: Token) -> Event {
    Event::Completed { connection, token, outcome: Outcome::NotSent }
}
