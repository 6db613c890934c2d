//! Publishing.

use std::ffi::{c_char, c_int};

use ferrow::Publisher;

use crate::arguments::{Out, given, text, timeout};
use crate::status::{ferrow_status, free, guard};
use crate::{ferrow_endpoint, ferrow_message};

/// Sends each message to all who have subscribed to its topic.
pub struct ferrow_publisher(Publisher);

/// Starts to accept subscribers, wherever the endpoint listens.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrow_publisher_new(
    endpoint: Option<&ferrow_endpoint>,
    out: *mut *mut ferrow_publisher,
) -> ferrow_status {
    guard(|| {
        // SAFETY: by the header's rules.
        let out = unsafe { Out::new(out) }?;
        out.set(ferrow_publisher(given(endpoint, "endpoint")?.inner.publisher()?));
        Ok(())
    })
}

/// Waits until there are at least `count` subscribers.
#[unsafe(no_mangle)]
pub extern "C" fn ferrow_wait_for_subscribers(
    publisher: Option<&ferrow_publisher>,
    count: usize,
    timeout_ms: c_int,
) -> ferrow_status {
    guard(|| {
        Ok(given(publisher, "publisher")?
            .0
            .wait_for_subscribers(count, timeout(timeout_ms))
            .map(drop)?)
    })
}

/// It waits while a subscriber that holds the publisher has a full queue. The message stays yours.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrow_publish(
    publisher: Option<&ferrow_publisher>,
    topic: *const c_char,
    message: Option<&ferrow_message>,
    timeout_ms: c_int,
) -> ferrow_status {
    guard(|| {
        // SAFETY: by the header's rules.
        let topic = unsafe { text(topic, "topic") }?;
        Ok(given(publisher, "publisher")?.0.publish_timeout(
            topic,
            &given(message, "message")?.0,
            timeout(timeout_ms),
        )?)
    })
}

/// Delivers what is queued, for at most 10 s, and ends every subscription.
#[unsafe(no_mangle)]
pub extern "C" fn ferrow_publisher_free(publisher: Option<Box<ferrow_publisher>>) {
    free(publisher);
}
