//! The real protocol conforms on the simulator, and the suite notices a transport that does not.

use std::time::Duration;

use ferrow_core::{Error, Transport};
use ferrow_testkit::{Faults, Simulator, check_alignment, check_conformance};
use ferrow_wire::Settings;

fn address() -> ferrow_core::Address {
    "sim://server:0".parse().unwrap()
}

#[test]
fn the_protocol_conforms_on_a_perfect_network() {
    let simulator = Simulator::new(0);
    check_conformance(&simulator, address, simulator.clone());
}

#[test]
fn the_protocol_conforms_with_delays_partial_writes_and_cuts() {
    for seed in 0..4 {
        let simulator = Simulator::new(seed);
        simulator.set_faults(
            Faults::default()
                .delay(Duration::from_micros(300))
                .partial_io()
                .cut_every(200_000..3_000_000),
        );
        check_conformance(&simulator, address, simulator.clone());
    }
}

#[test]
fn an_encrypted_connection_conforms_and_aligns_while_its_bytes_are_altered() {
    let (simulator, secret) = (Simulator::new(0), ferrow_core::Secret::from_key([7; 32]));
    let faults = Faults::default().delay(Duration::from_micros(300)).partial_io();
    simulator.set_faults(faults.alter_every(200_000..3_000_000));
    let encrypted =
        || simulator.host().with_direct_rma().transport(Settings::default(), Some(&secret));
    check_conformance(&encrypted, address, simulator.clone());
    check_alignment(&encrypted, address, simulator.clone());
}

#[test]
fn the_protocol_conforms_on_a_network_with_rma_of_its_own() {
    for seed in 0..3 {
        let simulator = Simulator::new(seed);
        simulator.set_faults(Faults::default().delay(Duration::from_micros(300)).partial_io());
        let direct = || simulator.host().with_direct_rma().transport(Settings::default(), None);
        check_conformance(&direct, address, simulator.clone());
    }
}

#[test]
fn the_protocol_conforms_and_aligns_on_shared_memory() {
    for (seed, buffer_bytes) in (0..).zip([1, 20_000, 2 << 20]) {
        let simulator = Simulator::new(seed);
        let faults = Faults::default().delay(Duration::from_micros(300));
        simulator.set_faults(faults.buffer_bytes(buffer_bytes));
        let local = || simulator.host().with_shared_memory().transport(Settings::default(), None);
        check_conformance(&local, address, simulator.clone());
        check_alignment(&local, address, simulator.clone());
    }
}

#[test]
fn payloads_are_aligned_however_the_stream_is_cut() {
    for (seed, buffer_bytes) in (0..).zip([97, 1000, 4099, 1 << 20]) {
        let simulator = Simulator::new(seed);
        simulator.set_faults(Faults::default().partial_io().buffer_bytes(buffer_bytes));
        check_alignment(&simulator, address, simulator.clone());
    }
}

#[test]
#[should_panic(expected = "back_pressure_fills_the_queue_and_loses_nothing")]
fn a_transport_without_a_bound_on_its_queue_fails() {
    let simulator = Simulator::new(0);
    let unbounded = || -> Result<Box<dyn Transport>, Error> {
        simulator.host().transport(Settings::default().send_queue_bytes(usize::MAX), None)
    };
    check_conformance(&unbounded, address, simulator.clone());
}
