//! The driver notices a transport that breaks a promise, and shrinks the evidence.

use std::time::Duration;

use ferrow_core::{EndReason, Event, Message, Outcome, Transport};
use ferrow_testkit::scenario::{Driver, Script};

/// Adds what the owner is told in place of an event. Each transport has a clone of its own.
pub(crate) trait Fault:
    FnMut(Event, &mut Vec<Event>) + Clone + Send + Sync + 'static
{
}
impl<F: FnMut(Event, &mut Vec<Event>) + Clone + Send + Sync + 'static> Fault for F {}

pub(crate) struct Faulty<F>(pub(crate) Box<dyn Transport>, pub(crate) F);

impl<F: Fault> Transport for Faulty<F> {
    ferrow_core::forward_transport!(0: listen, connect, peer, accept, reject, send, send_owned,
        loan, set_in_place, flush, set_paused, close, prepare_wait, peer_info, counters, rma);

    fn poll(&mut self, events: &mut Vec<Event>) {
        let mut truth = Vec::new();
        self.0.poll(&mut truth);
        truth.into_iter().for_each(|event| self.1(event, events));
    }
}

pub(crate) fn driver_with(fault: impl Fault) -> Driver {
    Driver::simulated_with(move |host, settings| {
        Ok(Box::new(Faulty(host.transport(settings, None)?, fault.clone())))
    })
}

#[track_caller]
pub(crate) fn assert_caught(claim: &str, fault: impl Fault) {
    assert_caught_by(driver_with(fault), claim);
}

/// Returns the failure as it prints.
#[track_caller]
pub(crate) fn assert_caught_by(driver: Driver, claim: &str) -> String {
    let mut driver = driver.shrink_for(Duration::MAX);
    // Short scripts shrink soonest.
    let mut seeds = Vec::from_iter(0..300);
    seeds.sort_by_cached_key(|seed| Script::generate(*seed).to_string().len());
    let failure = seeds.into_iter().find_map(|seed| driver.check(seed..seed + 1).err());
    let failure = failure.expect("the fault went unnoticed");
    assert_eq!(failure.claim(), claim, "{failure}");
    let text = failure.script().to_string();
    assert!(text.lines().count() <= 14, "{failure}");
    assert_eq!(driver.run(&text.parse().unwrap()).unwrap_err().to_string(), failure.to_string());
    failure.to_string()
}

#[test]
fn a_repeated_message_is_caught() {
    assert_caught("nothing arrives twice", |event, told| {
        if let Event::Message { connection, message } = &event {
            told.push(Event::Message { connection: *connection, message: message.clone() });
        }
        told.push(event);
    });
}

#[test]
fn messages_out_of_order_are_caught() {
    assert_caught("messages keep their order", |event, told| {
        told.push(event);
        if let [.., first @ Event::Message { .. }, second @ Event::Message { .. }] = &mut told[..] {
            std::mem::swap(first, second);
        }
    });
}

#[test]
fn a_changed_byte_is_caught() {
    assert_caught("a worker finds nothing wrong", |mut event, told| {
        if let Event::Message { message, .. } = &mut event
            && message.payload().len() > 1000
        {
            let mut bytes = message.payload().to_vec();
            bytes[1000] ^= 1;
            let metadata = message.metadata().clone();
            *message = Message::new(bytes).with_tag(message.tag()).with_metadata(metadata);
        }
        told.push(event);
    });
}

#[test]
fn a_send_without_an_outcome_is_caught() {
    assert_caught("every send and transfer has one outcome", |event, told| {
        if !matches!(event, Event::Completed { outcome: Outcome::NotSent, .. }) {
            told.push(event);
        }
    });
}

/// Tells of every unknown send, in tokens and counts alike, that it had `outcome`.
fn pretend(outcome: Outcome, mut event: Event) -> Event {
    match &mut event {
        Event::Completed { outcome: told @ Outcome::Unknown, .. } => *told = outcome,
        Event::Ended { outcomes, .. } if outcome == Outcome::NotSent => {
            outcomes.not_sent += std::mem::take(&mut outcomes.unknown);
        }
        Event::Ended { outcomes, .. } => {
            outcomes.acknowledged += std::mem::take(&mut outcomes.unknown);
        }
        _ => {}
    }
    event
}

#[test]
fn an_outcome_that_claims_too_much_is_caught_either_way() {
    assert_caught("no outcome lies", |event, told| told.push(pretend(Outcome::NotSent, event)));
    assert_caught("no outcome lies", |it, told| told.push(pretend(Outcome::Acknowledged, it)));
}

#[test]
fn an_end_for_the_wrong_reason_is_caught() {
    assert_caught("nothing fails without a cause", |mut event, told| {
        if let Event::Ended { reason: reason @ EndReason::PeerClosed, .. } = &mut event {
            *reason = EndReason::PeerLost("for no reason".into());
        }
        told.push(event);
    });
}

#[test]
fn a_queue_that_never_says_that_it_has_room_is_caught() {
    assert_caught("a worker answers in time", |event, told| {
        told.extend(Some(event).filter(|event| !matches!(event, Event::Writable { .. })));
    });
}

#[test]
fn a_panic_is_the_death_of_its_worker() {
    assert_caught("a worker runs until it is ended", |event, told| match event {
        Event::Merged { .. } => std::panic::resume_unwind(Box::new("a merge")),
        event => told.push(event),
    });
}
