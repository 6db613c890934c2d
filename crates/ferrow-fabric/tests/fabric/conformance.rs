//! The conformance suite, on each provider and type of endpoint.

use ferrow_core::Secret;
use ferrow_fabric::FabricBuilder;
use ferrow_testkit::{RealTime, check_conformance};

fn conforms(builder: &FabricBuilder, scheme: &str, host: &str) {
    assert!(builder.build().unwrap().rma().is_some(), "the checks of RMA would be left out");
    check_conformance(builder, || format!("{scheme}://{host}:0").parse().unwrap(), RealTime);
}

// Each has an address of its own, so that no other takes a port that a check expects to be free.

#[test]
fn tcp_msg_conforms() {
    conforms(&FabricBuilder::new(), "ofi+tcp", "127.0.0.11");
}

#[test]
fn tcp_without_descriptors_conforms() {
    conforms(&FabricBuilder::new(), "ofi+tcp+spin", "127.0.0.19");
}

#[test]
fn tcp_rdm_conforms() {
    conforms(&FabricBuilder::new(), "ofi+tcp+rdm", "127.0.0.12");
}

#[test]
fn tcp_on_ipv6_with_a_secret_conforms() {
    let builder = FabricBuilder::new().secret(Secret::new("open sesame").unwrap());
    conforms(&builder, "ofi+tcp+msg", "[::1]");
}

#[test]
fn sockets_msg_conforms() {
    conforms(&FabricBuilder::new(), "ofi+sockets", "127.0.0.13");
}

#[test]
fn sockets_rdm_conforms() {
    conforms(&FabricBuilder::new(), "ofi+sockets+rdm", "127.0.0.14");
}

#[test]
fn shm_conforms() {
    conforms(&FabricBuilder::new(), "ofi+shm", "127.0.0.15");
}

#[test]
#[ignore = "cargo xtask verbs runs it"]
fn verbs_conforms() {
    let builder = FabricBuilder::new().admit_anyone();
    check_conformance(&builder, || crate::VERBS.parse().unwrap(), RealTime);
}
