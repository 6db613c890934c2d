//! What a card is asked to do, counted by its spans, since times on an emulated one mean nothing.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ferrow_core::{ConnectionId, Event, Message, Token, Transport};
use ferrow_fabric::FabricBuilder;
use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id};
use tracing::subscriber::DefaultGuard;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use crate::{noise, pair};

const MIB: usize = 1 << 20;

/// The name and the `length` of each span.
#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<(&'static str, usize)>>>);

struct Length(usize);

impl Visit for Length {
    fn record_u64(&mut self, field: &Field, value: u64) {
        if field.name() == "length" {
            self.0 = value as usize;
        }
    }

    fn record_debug(&mut self, _: &Field, _: &dyn std::fmt::Debug) {}
}

impl<S: tracing::Subscriber> Layer<S> for Log {
    fn on_new_span(&self, span: &Attributes<'_>, _: &Id, _: Context<'_, S>) {
        let mut length = Length(0);
        span.record(&mut length);
        self.0.lock().unwrap().push((span.metadata().name(), length.0));
    }
}

/// Those of this thread, from when it is made.
pub(crate) struct Spans {
    log: Log,
    _guard: DefaultGuard,
}

impl Spans {
    pub(crate) fn count() -> Self {
        let log = Log::default();
        Self {
            _guard: tracing::subscriber::set_default(
                tracing_subscriber::registry().with(log.clone()),
            ),
            log,
        }
    }

    pub(crate) fn with_length(&self, name: &str, fits: impl Fn(usize) -> bool) -> usize {
        self.log.0.lock().unwrap().iter().filter(|span| span.0 == name && fits(span.1)).count()
    }

    pub(crate) fn of(&self, name: &str) -> usize {
        self.with_length(name, |_| true)
    }
}

/// Sends what `next` gives, one message at a time, and counts once the buffers have all been used.
fn stream_costs_no_copy_and_no_registration(
    mut next: impl FnMut(&mut dyn Transport, u8) -> Message,
) {
    let (mut stage, [client, server]) = pair(&FabricBuilder::new().admit_anyone());
    let (outgoing, _): (ConnectionId, _) =
        stage.join(client, server, &crate::VERBS.parse().unwrap());
    let mut transports = [client, server].map(|node| stage.remove(node).transport);
    let deadline = Instant::now() + Duration::from_secs(120);
    let mut send = |number: u8| {
        let (message, mut events) = (next(&mut *transports[0], number), Vec::new());
        transports[0].send_owned(outgoing, &message, Some(Token(0))).unwrap();
        while events.len() < 2 {
            assert!(Instant::now() < deadline, "{events:?}");
            transports.iter_mut().for_each(|transport| transport.poll(&mut events));
        }
        let [Event::Message { message: got, .. }, Event::Completed { .. }] = &events[..] else {
            panic!("{events:?}");
        };
        assert!(got.payload() == message.payload());
    };
    (0..5).for_each(&mut send);
    let spans = Spans::count();
    (5..25).for_each(send);

    assert_eq!(spans.of("register"), 0);
    assert_eq!(
        [spans.of("transfer"), spans.with_length("transfer", |length| length == MIB)],
        [20; 2]
    );
    assert_eq!(spans.with_length("send", |length| length > 200), 0, "a payload was copied");
    assert!(spans.of("send") <= 3 * 20, "{} packets", spans.of("send"));
}

#[test]
#[ignore = "cargo xtask verbs runs it"]
fn on_verbs_a_stream_of_loans_costs_no_copy_and_no_registration() {
    stream_costs_no_copy_and_no_registration(|transport, number| {
        let mut loan = transport.loan(MIB).unwrap();
        loan.fill(number);
        Message::new(loan)
    });
}

#[test]
#[ignore = "cargo xtask verbs runs it"]
fn on_verbs_a_payload_that_is_sent_again_and_again_costs_no_copy_and_no_registration() {
    let payload = noise(MIB);
    stream_costs_no_copy_and_no_registration(|_, _| Message::new(payload.clone()));
    assert!(payload.is_unique());
}
