//! `ferrow pipe`: the connector's standard input reaches the listener's standard output.
//!
//! On each side the main thread polls the transport, and another blocks on the standard stream.
//! So heartbeats go on, and a lost peer is noticed, however long that stream stalls.

mod receiver;
mod sender;
mod stdio;

use anyhow::Result;
use ferrow::{Event, Transport};

use crate::interrupt::Interrupt;
use crate::peers;

/// The connect payload. The number is the version of the tags below.
const HELLO: &[u8] = b"ferrow pipe 1\n";

/// From the connector: the next bytes of its input.
const DATA: u64 = 0;
/// From the connector: its input has ended.
const END: u64 = 1;
/// From the listener: it has written everything before the end.
const WRITTEN: u64 = 2;
/// From the listener: why it cannot, as text.
const FAILED: u64 = 3;

/// The most input in one message.
const CHUNK_BYTES: usize = 256 << 10;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Take one connector, and write what it sends to standard output
    Listen(peers::Listen),
    /// Send standard input to a listener, and wait until it has written all of it
    Connect(peers::Connect),
}

impl Command {
    pub(crate) fn run(self) -> Result<()> {
        Interrupt::around(|interrupt| match self {
            Self::Listen(flags) => receiver::run(&flags, interrupt),
            Self::Connect(flags) => sender::run(&flags, interrupt),
        })
    }
}

fn reject(transport: &mut dyn Transport, event: &Event) {
    let why = match event {
        Event::Requested { payload, .. } if payload == HELLO => {
            "this pipe already has its connector"
        }
        _ => "this is a `ferrow pipe` listener",
    };
    peers::reject(transport, event, why);
}
