//! The listener's half of a test.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ferrow::{ConnectionId, Error, Transport};

use super::borrowed::BorrowedTransport;
use super::channel::{Channel, Watchdog};
use super::handles::{self, Handles};
use super::payload;
use super::polled::Polled;
use super::protocol::{Api, Plan, TOTALS, Test, Totals};

/// Accepts the request `id` and answers it. Returns the transport, and how the test went.
pub(super) fn run(
    mut transport: Box<dyn Transport>,
    id: ConnectionId,
    plan: &Plan,
    watchdog: Watchdog<'_>,
) -> Result<(Box<dyn Transport>, Result<()>)> {
    let outcome = match plan.api {
        Api::Polled => match transport.accept(id) {
            Ok(()) => Polled::new(&mut *transport, id, plan.loan, watchdog)
                .and_then(|channel| answer(channel, plan)),
            Err(error) => Err(error.into()),
        },
        Api::Blocking | Api::Async => {
            let (borrowed, returned) = BorrowedTransport::new(transport, id);
            let outcome = handles::endpoint(Box::new(borrowed), plan).and_then(|endpoint| {
                let connection = endpoint.request_timeout(Duration::from_secs(1))?.accept()?;
                answer(Handles::new(&endpoint, connection, plan, watchdog)?, plan)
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
        let (size, tag) = (message.payload().len(), message.tag());
        ensure!(size == plan.size, "a message has {size} bytes, and not {}", plan.size);
        ensure!(payload::is_intact(message, plan.loan.then_some(messages)), "bytes have changed");
        if plan.loan {
            channel.release();
        }
        match plan.test {
            Test::Latency if plan.loan => payload::send_loan(&mut channel, size, tag, messages)?,
            Test::Latency => channel.echo()?,
            Test::Stream => {}
        }
        messages += 1;
    }
}
