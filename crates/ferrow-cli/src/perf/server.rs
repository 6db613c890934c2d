//! The listener's half of a test.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ferrow::{ConnectionId, Error, Transport};

use super::borrowed::BorrowedTransport;
use super::channel::{self, Blocking, Channel, Polled, Watchdog};
use super::protocol::{self, Api, Plan, TIMED, TOTALS, Test, Totals};

/// Accepts the request `id` and answers it. Returns the transport, and how the test went.
pub(super) fn run(
    mut transport: Box<dyn Transport>,
    id: ConnectionId,
    plan: &Plan,
    watchdog: Watchdog<'_>,
) -> Result<(Box<dyn Transport>, Result<()>)> {
    let outcome = match plan.api {
        Api::Polled => match transport.accept(id) {
            Ok(()) => answer(Polled::new(&mut *transport, id, watchdog), plan),
            Err(error) => Err(error.into()),
        },
        Api::Blocking => {
            let (borrowed, returned) = BorrowedTransport::new(transport, id);
            let outcome = channel::endpoint(Box::new(borrowed), plan).and_then(|endpoint| {
                let connection = endpoint.request_timeout(Duration::from_secs(1))?.accept()?;
                answer(Blocking { connection, watchdog }, plan)
            });
            transport = returned.recv().context("the endpoint kept the transport")?;
            outcome
        }
    };
    _ = transport.close(id, Duration::ZERO);
    transport.flush();
    Ok((transport, outcome))
}

fn answer(mut channel: impl Channel, plan: &Plan) -> Result<()> {
    let mut messages = 0;
    loop {
        let message = match channel.recv() {
            Ok(message) => message,
            Err(end) if end.downcast_ref().is_some_and(Error::is_closed) => return Ok(()),
            Err(error) => return Err(error),
        };
        if message.tag() == TOTALS {
            channel.send(&Totals::of_this_process(messages)?.encode()?)?;
            continue;
        }
        let size = message.payload().len();
        ensure!(size == plan.size, "a message has {size} bytes, and not {}", plan.size);
        ensure!(
            message.tag() == TIMED || protocol::is_intact(message.payload()),
            "bytes have changed"
        );
        messages += 1;
        if plan.test == Test::Latency {
            channel.send(&message)?;
        } else {
            messages += channel
                .discard_while(|next| next.tag() == TIMED && next.payload().len() == size)
                as u64;
        }
    }
}
