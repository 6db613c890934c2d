//! Many processes send numbered messages to one, which checks that each one's come in order.

use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use ferrow::{ConnectOptions, MessageRef, Transports};
use serde::{Deserialize, Serialize};

use crate::compiler::compile;
use crate::suites::messaging::scratch::Scratch;
use crate::suites::socket::ZMQ;
use crate::{Child, Effort, Metric, Sample, Work, hear, tell};

const SENDERS: u32 = 64;

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Load {
    senders: u32,
    size: usize,
    /// How many messages each sends.
    each: u32,
}

pub(super) fn works(effort: Effort) -> [Work; 2] {
    let totals = [(64, effort.pick(1 << 20, 1 << 23)), (64 << 10, effort.pick(1 << 12, 1 << 15))];
    totals.map(|(size, total): (usize, u32)| {
        let [many, one] = [SENDERS, 1].map(|senders| Load { senders, size, each: total / senders });
        Work::new(format!("{SENDERS} senders into one receiver, {}", crate::plot::bytes(size)))
            .contender("Ferrow, TCP", move || ours("tcp", many))
            .contender("Ferrow, TCP, one sender", move || ours("tcp", one))
            .contender("Ferrow, shm", move || ours("shm", many))
            .contender("Ferrow, shm, one sender", move || ours("shm", one))
            .contender("ZeroMQ, TCP", move || zeromq(many))
            .note("all use blocking calls that copy the message, and each sender is a process")
            .note("the time runs from the word to start until the receiver has every message")
    })
}

fn ours(scheme: &str, load: Load) -> Result<Sample> {
    let scratch = Scratch::new()?;
    let address = match scheme {
        "tcp" => "tcp://127.0.0.1:0".into(),
        _ => format!("shm://{}/socket", scratch.folder().display()),
    };
    let receiver = Child::role("receiver", &(load, address))?;
    race(load, receiver, |address, sender| Child::role("sender", &(load, address, sender)))
}

fn zeromq(load: Load) -> Result<Sample> {
    let built = compile(&[("fan_in.c", include_str!("c/fan_in.c"))], Some(ZMQ))?;
    let start = |more: &[String]| {
        let mut command = Command::new(built.path().join("peer"));
        command.args([load.senders as usize, load.size, load.each as usize].map(|n| n.to_string()));
        Child::program(command.args(more), "cargo xtask bench")
    };
    race(load, start(&[])?, |address, sender| start(&[address.into(), sender.to_string()]))
}

fn race(
    load: Load,
    mut receiver: Child,
    start: impl Fn(&str, u32) -> Result<Child>,
) -> Result<Sample> {
    let address: String = receiver.hear()?;
    let mut senders: Vec<_> =
        (0..load.senders).map(|sender| start(&address, sender)).collect::<Result<_>>()?;
    senders.iter_mut().try_for_each(Child::hear::<()>)?;
    let began = Instant::now();
    senders.iter_mut().try_for_each(|sender| sender.tell(&()))?;
    receiver.hear::<()>()?;
    let messages = f64::from(load.senders * load.each) / began.elapsed().as_secs_f64();
    Ok(Sample::new().with(Metric::MESSAGES, messages))
}

pub(super) fn receiver() -> Result<()> {
    let (load, address): (Load, String) = hear()?;
    let endpoint = Transports::new().endpoint()?;
    endpoint.accept_all()?;
    tell(&endpoint.listen(&address.parse()?)?.to_string())?;
    let mut next = vec![0; load.senders as usize];
    for _ in 0..load.senders * load.each {
        let (_, message) = endpoint.recv()?;
        let (sender, number) = (message.tag() >> 32, message.tag() as u32);
        let expected = next.get_mut(sender as usize).context("a message has no sender")?;
        ensure!(number == *expected && message.payload().len() == load.size, "a message is amiss");
        *expected += 1;
    }
    tell(&())
}

pub(super) fn sender() -> Result<()> {
    let (load, address, sender): (Load, String, u64) = hear()?;
    let endpoint = Transports::new().endpoint()?;
    let connection = endpoint.connect(&address.parse()?, &ConnectOptions::default())?;
    let payload = vec![7; load.size];
    tell(&())?;
    hear::<()>()?;
    for number in 0..load.each {
        connection.send(MessageRef::new(&payload).with_tag(sender << 32 | u64::from(number)))?;
    }
    // The contender ends this process once the receiver has everything.
    hear()
}
