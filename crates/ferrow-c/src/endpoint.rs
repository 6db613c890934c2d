//! Endpoints, and waiting for them in an event loop.

use std::ffi::{c_char, c_int};
use std::os::fd::{AsFd, AsRawFd};
use std::pin::Pin;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use ferrow::{ConnectOptions, Connection, Endpoint, Error, Incoming, Message};
use ferrow_os::Notifier;
use parking_lot::Mutex;

use crate::arguments::{Out, buffer, given, text, timeout, transports};
use crate::status::{ferrow_status, free, guard, invalid};
use crate::{ferrow_connection, ferrow_message};

type Next = Pin<Box<dyn Future<Output = Result<Incoming, Error>> + Send>>;

/// Listens, and makes connections. It has a thread of its own, and is of no use in a forked child.
pub struct ferrow_endpoint {
    /// The wait that will signal the descriptor.
    armed: Mutex<Option<Next>>,
    signal: Arc<Signal>,
    is_watched: AtomicBool,
    pub(crate) inner: Endpoint,
}

struct Signal(Notifier);

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.0.notify();
    }
}

/// What has happened to an endpoint.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum ferrow_event_kind {
    /// A client has been accepted.
    FERROW_EVENT_CONNECTED = 0,
    /// A message has come.
    FERROW_EVENT_MESSAGE = 1,
    /// A client has gone, after all its messages. `ferrow_recv` on its connection says how.
    FERROW_EVENT_ENDED = 2,
}

/// What `ferrow_next_event` gives. Free both of its objects.
#[repr(C)]
pub struct ferrow_event {
    /// What has happened.
    pub kind: ferrow_event_kind,
    /// A new handle to the connection.
    pub connection: *mut ferrow_connection,
    /// The message, or NULL.
    pub message: *mut ferrow_message,
}

/// Makes an endpoint. With a `secret`, which may be NULL, peers must prove it and traffic is
/// encrypted. Without one it listens only within this machine.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrow_endpoint_new(
    secret: *const c_char,
    out: *mut *mut ferrow_endpoint,
) -> ferrow_status {
    guard(|| {
        // SAFETY: by the header's rules.
        let (out, transports) = unsafe { (Out::new(out)?, transports(secret)?) };
        let signal =
            Signal(Notifier::new().map_err(|it| Error::io("make an endpoint", it))?).into();
        out.set(ferrow_endpoint {
            armed: None.into(),
            signal,
            is_watched: false.into(),
            inner: transports.endpoint()?,
        });
        Ok(())
    })
}

/// Freeing the last object of an endpoint closes its connections, and waits up to 10 s for what is
/// queued.
#[unsafe(no_mangle)]
pub extern "C" fn ferrow_endpoint_free(endpoint: Option<Box<ferrow_endpoint>>) {
    free(endpoint);
}

/// Accepts whoever is admitted at `address`. Unless `bound_size` is 0, `bound` gets the address as
/// it was bound, for which 256 bytes are enough.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrow_listen(
    endpoint: Option<&ferrow_endpoint>,
    address: *const c_char,
    bound: *mut c_char,
    bound_size: usize,
) -> ferrow_status {
    guard(|| {
        // SAFETY: by the header's rules.
        let address = unsafe { text(address, "address") }?.parse()?;
        // SAFETY: likewise. `address` has been copied, and so may be the same buffer.
        let bound = unsafe { buffer(bound.cast(), bound_size) }?;
        let endpoint = &given(endpoint, "endpoint")?.inner;
        endpoint.accept_all()?;
        let text = format!("{}\0", endpoint.listen(&address)?);
        if bound_size > 0 {
            let too_short =
                || invalid(format!("it listens, but its address takes {} bytes", text.len()));
            bound.get_mut(..text.len()).ok_or_else(too_short)?.copy_from_slice(text.as_bytes());
        }
        Ok(())
    })
}

/// Connects to `address`, and waits until it is accepted.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrow_connect(
    endpoint: Option<&ferrow_endpoint>,
    address: *const c_char,
    timeout_ms: c_int,
    out: *mut *mut ferrow_connection,
) -> ferrow_status {
    guard(|| {
        // SAFETY: by the header's rules.
        let (out, address) = unsafe { (Out::new(out)?, text(address, "address")?) };
        let options = ConnectOptions::default().with_timeout(timeout(timeout_ms));
        let connection = given(endpoint, "endpoint")?.inner.connect(&address.parse()?, &options)?;
        // In an event loop, the endpoint is the only thing to wait for.
        if endpoint.is_some_and(|it| it.is_watched.load(Relaxed)) {
            connection.deliver_to_endpoint()?;
        }
        out.set(ferrow_connection(connection));
        Ok(())
    })
}

/// A descriptor for your own event loop, or -1 for NULL. Whenever it is readable, call
/// `ferrow_next_event` with a timeout of 0 until that times out. Do not read or close it.
///
/// The messages of connections that you make after this call come as events too.
#[unsafe(no_mangle)]
pub extern "C" fn ferrow_endpoint_descriptor(endpoint: Option<&ferrow_endpoint>) -> c_int {
    let Some(endpoint) = endpoint else { return -1 };
    if !endpoint.is_watched.swap(true, Relaxed) {
        endpoint.signal.0.notify();
    }
    endpoint.signal.0.as_fd().as_raw_fd()
}

/// Waits until a client comes or goes, or a message arrives. Calls from Rust or Python are failed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrow_next_event(
    endpoint: Option<&ferrow_endpoint>,
    timeout_ms: c_int,
    event: *mut ferrow_event,
) -> ferrow_status {
    guard(|| {
        let (endpoint, event) =
            (given(endpoint, "endpoint")?, given(ptr::NonNull::new(event), "event")?);
        // SAFETY: by the header's rules.
        unsafe { event.write_bytes(0, 1) };
        let (timeout, started) = (timeout(timeout_ms), Instant::now());
        let (kind, connection, message): (_, Connection, Option<Message>) = loop {
            match endpoint.next(timeout.saturating_sub(started.elapsed()))? {
                Incoming::Connected(from) => {
                    break (ferrow_event_kind::FERROW_EVENT_CONNECTED, from, None);
                }
                Incoming::Message(from, it) => {
                    break (ferrow_event_kind::FERROW_EVENT_MESSAGE, from, Some(it));
                }
                Incoming::Ended(from, _) => {
                    break (ferrow_event_kind::FERROW_EVENT_ENDED, from, None);
                }
                _ => {}
            }
        };
        let connection = Box::into_raw(ferrow_connection(connection).into());
        let message =
            message.map_or(ptr::null_mut(), |it| Box::into_raw(ferrow_message(it).into()));
        // SAFETY: by the header's rules.
        unsafe { event.write(ferrow_event { kind, connection, message }) };
        Ok(())
    })
}

impl ferrow_endpoint {
    fn next(&self, timeout: Duration) -> Result<Incoming, Error> {
        if !timeout.is_zero() || !self.is_watched.load(Relaxed) {
            return self.inner.incoming_timeout(timeout);
        }
        let mut armed = self.armed.lock();
        let mut next = armed.take().unwrap_or_else(|| {
            let endpoint = self.inner.clone();
            Box::pin(async move { endpoint.incoming_async().await })
        });
        self.signal.0.clear();
        match next.as_mut().poll(&mut Context::from_waker(&Waker::from(self.signal.clone()))) {
            Poll::Ready(incoming) => incoming,
            Poll::Pending => {
                *armed = Some(next);
                Err(Error::TimedOut)
            }
        }
    }
}
