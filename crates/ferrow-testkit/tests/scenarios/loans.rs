//! The driver and the conformance suite notice a transport that mishandles loans or alignment.

use std::fs::File;
use std::os::unix::fs::FileExt;

use ferrow_core::{Address, Bytes, Error, Event, Loan, Message, Transport, TransportFactory};
use ferrow_testkit::scenario::Driver;
use ferrow_testkit::{Simulator, check_alignment, check_conformance};

use crate::faulty::{Fault, Faulty, assert_caught, assert_caught_by, driver_with};

/// Delivers each message as `change` remakes it from its payload.
fn remaking(
    mut change: impl FnMut(&Bytes) -> Message + Clone + Send + Sync + 'static,
) -> impl Fault {
    move |mut event, told: &mut Vec<Event>| {
        if let Event::Message { message, .. } = &mut event {
            let (tag, metadata) = (message.tag(), message.metadata().clone());
            *message = change(message.payload()).with_tag(tag).with_metadata(metadata);
        }
        told.push(event);
    }
}

fn copy_at(offset: usize, payload: &[u8]) -> Bytes {
    let mut loan = Loan::private(offset + payload.len()).unwrap();
    loan[offset..].copy_from_slice(payload);
    Bytes::from(loan).slice(offset..)
}

/// Delivers into slots, and in a later poll writes over all but the latest, held or not. It spares
/// more than a worker holds unasked.
fn reusing_slots() -> impl Fault {
    let (mut slots, mut into_slot) =
        (Vec::<Bytes>::new(), remaking(|it| Message::new(copy_at(0, it))));
    move |event, told: &mut Vec<Event>| {
        let reused = if told.is_empty() { slots.len().saturating_sub(8) } else { 0 };
        for slot in slots.drain(..reused) {
            // Safe code has no other way to write to what others are reading.
            let memory = File::options().write(true).open("/proc/self/mem").unwrap();
            memory.write_all_at(&vec![0; slot.len()], slot.as_ptr().addr() as u64).unwrap();
        }
        into_slot(event, told);
        if let Some(Event::Message { message, .. }) = told.last() {
            slots.push(message.payload().clone());
        }
    }
}

/// Puts large payloads where only small ones may lie.
fn misaligning() -> impl Fault {
    remaking(|payload| Message::new(copy_at(8, payload)))
}

fn unasked_in_place() -> impl Fault {
    remaking(|payload| Message::in_place(payload.clone()))
}

fn factory(simulator: &Simulator, fault: impl Fault) -> impl TransportFactory {
    let simulator = simulator.clone();
    move || -> Result<Box<dyn Transport>, Error> {
        Ok(Box::new(Faulty(simulator.transport(), fault.clone())))
    }
}

fn address() -> Address {
    "sim://server:0".parse().unwrap()
}

#[test]
fn a_slot_that_is_reused_while_it_is_held_is_caught() {
    let failure = assert_caught_by(driver_with(reusing_slots()), "a worker finds nothing wrong");
    assert!(failure.contains("a held payload has changed"), "{failure}");
}

#[test]
fn a_held_payload_is_checked_however_it_is_let_go_of() {
    for (last, next) in [("b: release 1", "kill b"), ("b: drop id=1", "kill b"), ("kill a", "")] {
        let script = format!(
            "b: accept 1
            a: connect 1 timeout=24h to=b
            b: wait connection 1
            b: hold 1
            a: send 1 id=1 bytes=100 count=9 loan
            b: wait message 1 id=9
            a: send 1 id=10
            b: wait message 1 id=10
            {last}
            {next}"
        );
        let script = script.parse().unwrap();
        Driver::simulated().run(&script).unwrap();
        let failure = driver_with(reusing_slots()).run(&script).unwrap_err().to_string();
        assert!(failure.contains("has changed: message 1 is wrong from byte 0"), "{failure}");
    }
}

#[test]
fn a_payload_in_place_that_nobody_asked_for_is_caught() {
    assert_caught("only a loan is in place, and only on request", unasked_in_place());
}

#[test]
fn a_misaligned_payload_is_caught_only_where_alignment_is_required() {
    assert_caught_by(driver_with(misaligning()).requiring_alignment(), "payloads are aligned");
    driver_with(misaligning()).check(0..30).unwrap();
}

#[test]
#[should_panic(expected = "a_held_payload_never_changes_whatever_becomes_of_its_sender")]
fn a_transport_that_reuses_a_held_slot_does_not_conform() {
    let simulator = Simulator::new(0);
    check_conformance(&factory(&simulator, reusing_slots()), address, simulator.clone());
}

#[test]
#[should_panic(expected = "a_slow_holder_stops_nobody_and_pins_a_bounded_amount")]
fn a_transport_whose_loans_stay_pinned_does_not_conform() {
    let (simulator, mut left) = (Simulator::new(0), 0..32);
    let fault = remaking(move |payload| match left.next() {
        Some(_) => Message::in_place(payload.clone()),
        None => Message::new(payload.clone()),
    });
    check_conformance(&factory(&simulator, fault), address, simulator.clone());
}

#[test]
#[should_panic(expected = "payloads_are_aligned_whatever_their_size_and_metadata")]
fn a_transport_that_misaligns_fails_the_check_of_alignment() {
    let simulator = Simulator::new(0);
    check_alignment(&factory(&simulator, misaligning()), address, simulator.clone());
}
