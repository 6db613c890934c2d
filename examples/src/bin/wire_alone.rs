//! The protocol without sockets: two links talk over a line that keeps breaking in the middle of a
//! frame. Needs `ferrow-wire` and `ferrow-core`.

use std::error::Error;
use std::time::Instant;

use ferrow_core::{Class, ConnectionId, Event};
use ferrow_wire::{Context, Link, Settings};

/// What each stream carries one way before it breaks. A message is longer than this.
const STREAM_BYTES: usize = 700;

fn main() -> Result<(), Box<dyn Error>> {
    let mut context = Context::new(Instant::now());
    let [mut sender, mut receiver] = [1, 2].map(|id| {
        Link::new(ConnectionId::from_raw(id), Class::ReliableOrdered, &Settings::default())
    });
    let sent: Vec<_> = (0..100).map(|number| vec![number; 1000]).collect();
    for payload in &sent {
        sender.send(&mut context, payload.into(), None)?;
    }

    let mut streams = 0;
    while sender.counters().queued_messages > 0 {
        streams += 1;
        assert!(streams < 1000, "the links make no progress");
        sender.attach(&context);
        receiver.attach(&context);
        for _ in 0..2 {
            let is_broken = carry(&mut context, &mut sender, &mut receiver)?;
            if is_broken {
                break;
            }
            carry(&mut context, &mut receiver, &mut sender)?;
        }
        sender.detach(&mut context);
        receiver.detach(&mut context);
    }

    let received = context.events.iter().filter_map(|event| match event {
        Event::Message { message, .. } => Some(message.payload()),
        _ => None,
    });
    assert!(received.eq(&sent) && streams > sent.len());
    println!("{} messages arrived once and in order", sent.len());
    Ok(())
}

/// Hands over what `from` has to write, and says whether the stream broke under it.
fn carry(context: &mut Context, from: &mut Link, to: &mut Link) -> Result<bool, Box<dyn Error>> {
    let Some(bytes) = from.poll_output(context) else { return Ok(false) };
    to.handle_input(context, bytes.slice(..bytes.len().min(STREAM_BYTES)))?;
    Ok(bytes.len() > STREAM_BYTES)
}
