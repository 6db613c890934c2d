//! Zenoh's publisher or one of its three subscribers, over TCP.

#![forbid(unsafe_code)]

use std::net::TcpListener;
use std::thread;
use std::time::Duration;

use peer_loops::{Result, topic};
use zenoh::bytes::ZBytes;
use zenoh::handlers::FifoChannel;
use zenoh::qos::CongestionControl;
use zenoh::{Config, Wait};

fn main() -> Result<()> {
    let (size, count, publisher) = topic::arguments()?;
    let own = format!("tcp/{}", TcpListener::bind("127.0.0.1:0")?.local_addr()?);
    let (listen, connect) = match &publisher {
        Some(address) => ("[]".into(), format!("['{address}']")),
        None => (format!("['{own}']"), "[]".to_owned()),
    };
    let config = Config::from_json5(&format!(
        "{{ listen: {{ endpoints: {listen} }}, connect: {{ endpoints: {connect} }},
            scouting: {{ multicast: {{ enabled: false }}, gossip: {{ enabled: false }} }},
            transport: {{ unicast: {{ qos: {{ enabled: false }} }}, shared_memory: {{ enabled: false }} }} }}"
    ))?;
    let session = zenoh::open(config).wait()?;
    if publisher.is_some() {
        let subscriber = session.declare_subscriber("t").with(FifoChannel::new(8192)).wait()?;
        return topic::measure(count, |byte| {
            topic::check(&subscriber.recv()?.payload().to_bytes(), byte)
        });
    }
    println!("{own}");
    let publisher =
        session.declare_publisher("t").congestion_control(CongestionControl::Block).wait()?;
    while session.info().peers_zid().wait().count() < 3 {
        thread::sleep(Duration::from_millis(1));
    }
    // Zenoh does not count subscribers. One that came later would fail its check.
    thread::sleep(Duration::from_secs(1));
    let payloads = Vec::from_iter((0..=255).map(|byte| ZBytes::from(vec![byte; size])));
    topic::measure(count, |byte| publisher.put(payloads[usize::from(byte)].clone()).wait())
}
