//! Connections that resume after their provider's sockets are cut.

use std::fs;

use ferrow_core::{Access, Message, Region, RmaError, Secret, Token, Transfer};
use ferrow_fabric::FabricBuilder;
use nix::sys::socket::{Shutdown, SockaddrIn, getpeername, shutdown};

use crate::process::alone;
use crate::rma::run;
use crate::{noise, pair};

/// Breaks every TCP connection of this process.
fn cut() {
    for entry in fs::read_dir("/proc/self/fd").unwrap() {
        let descriptor = entry.unwrap().file_name().to_str().unwrap().parse().unwrap();
        if getpeername::<SockaddrIn>(descriptor).is_ok() {
            _ = shutdown(descriptor, Shutdown::Both);
        }
    }
}

#[test]
fn on_tcp_messages_of_every_size_arrive_once_and_in_order_through_cuts() {
    alone(&[], || {
        let encrypted = FabricBuilder::new().secret(Secret::new("open sesame").unwrap());
        for (scheme, builder) in [
            ("ofi+tcp", FabricBuilder::new()),
            ("ofi+tcp", encrypted.clone()),
            ("ofi+tcp+rdm", FabricBuilder::new()),
            ("ofi+tcp+rdm", encrypted),
        ] {
            survives_cuts(scheme, &builder);
        }
    });
}

fn survives_cuts(scheme: &str, builder: &FabricBuilder) {
    let (mut stage, nodes @ [client, server]) = pair(builder);
    let ends: [_; 2] =
        stage.join(client, server, &format!("{scheme}://127.0.0.1:0").parse().unwrap()).into();
    let (mut random, mut sent) = (fastrand::Rng::with_seed(20), [Vec::new(), Vec::new()]);
    for round in 1..=6 {
        for tag in 0..40 {
            let (side, limit) = (random.usize(..2), [100, 10_000, 200_000, 2_500_000][tag % 4]);
            let message = Message::new(noise(random.usize(..limit))).with_tag(tag as u64);
            let is_owned = random.bool();
            stage.until("there is room", |stage| {
                let transport = &mut stage[nodes[side]].transport;
                match is_owned {
                    true => transport.send_owned(ends[side], &message, None).is_ok(),
                    false => transport.send(ends[side], message.borrowed(), None).is_ok(),
                }
            });
            sent[side].push(message);
        }
        cut();
        stage.until("it resumes, and all has arrived", |stage| {
            stage[client].transport.counters(ends[0]).unwrap().reconnects >= round
                && (0..2).all(|side| {
                    stage[nodes[side]].received(ends[side]).len() >= sent[1 - side].len()
                })
        });
    }
    for side in 0..2 {
        let received = stage[nodes[side]].received(ends[side]);
        let expected = sent[1 - side].iter().map(Message::borrowed);
        assert!(received.iter().map(|it| it.borrowed()).eq(expected), "{scheme}, {builder:?}");
    }
}

#[test]
fn on_tcp_a_resumed_connection_gets_a_new_window() {
    alone(&[], || {
        let (mut stage, [client, server]) = pair(&FabricBuilder::new());
        let (outgoing, incoming) =
            stage.join(client, server, &"ofi+tcp://127.0.0.1:0".parse().unwrap());
        let region = Region::new(32 << 20, Access::Write).unwrap();
        stage[server].transport.rma().unwrap().register(&region).unwrap();
        run(&mut stage, (client, outgoing), &Transfer::write(region.handle(), 0, "first")).unwrap();

        let (write, token) =
            (Transfer::write(region.handle(), 0, noise(32 << 20)), Token(u64::MAX));
        stage[client].transport.rma().unwrap().transfer(outgoing, &write, token).unwrap();
        stage[client].transport.flush();
        cut();
        stage.until("it is cut short", |stage| stage[client].result_of(token).is_some());
        let cut_short = stage[client].result_of(token).unwrap();
        assert!(matches!(cut_short, Err(RmaError::Interrupted(_))), "{cut_short:?}");
        run(&mut stage, (client, outgoing), &write).unwrap();
        let link = stage[server].transport.counters(incoming).unwrap();
        assert!(link.reconnects == 1 && link.bytes_received < 1000, "{link:?}");

        stage[server].transport.rma().unwrap().deregister(region.handle()).unwrap();
        stage.until("the region is free", |stage| stage[server].has_deregistered(region.handle()));
        assert!(region.into_bytes().unwrap() == noise(32 << 20));
    });
}
