//! Sending and receiving.

use std::ffi::{c_int, c_void};

use ferrow::{Connection, MessageRef};

use crate::arguments::{Out, given, items, timeout};
use crate::ferrow_message;
use crate::status::{ferrow_status, free, guard};

/// A handle to an open connection.
pub struct ferrow_connection(pub(crate) Connection);

/// Freeing the last handle closes a connection that you made, but not one that was accepted.
#[unsafe(no_mangle)]
pub extern "C" fn ferrow_connection_free(connection: Option<Box<ferrow_connection>>) {
    free(connection);
}

/// A number that is the same for all handles to the connection, and for no other of its endpoint.
#[unsafe(no_mangle)]
pub extern "C" fn ferrow_connection_id(connection: Option<&ferrow_connection>) -> u64 {
    connection.map_or(0, |it| it.0.id().raw())
}

/// Queues a copy of `size` bytes, and waits only if the queue is full.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrow_send(
    connection: Option<&ferrow_connection>,
    tag: u64,
    data: *const c_void,
    size: usize,
    timeout_ms: c_int,
) -> ferrow_status {
    guard(|| {
        // SAFETY: by the header's rules.
        let message = MessageRef::new(unsafe { items(data.cast(), size) }?).with_tag(tag);
        Ok(given(connection, "connection")?.0.send_timeout(message, timeout(timeout_ms))?)
    })
}

/// Likewise, without copying a large payload. The message stays yours, to send again or to free.
#[unsafe(no_mangle)]
pub extern "C" fn ferrow_send_message(
    connection: Option<&ferrow_connection>,
    message: Option<&ferrow_message>,
    timeout_ms: c_int,
) -> ferrow_status {
    guard(|| {
        Ok(given(connection, "connection")?
            .0
            .send_timeout(&given(message, "message")?.0, timeout(timeout_ms))?)
    })
}

/// Waits for the connection's next message.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrow_recv(
    connection: Option<&ferrow_connection>,
    timeout_ms: c_int,
    out: *mut *mut ferrow_message,
) -> ferrow_status {
    guard(|| {
        // SAFETY: by the header's rules.
        let out = unsafe { Out::new(out) }?;
        out.set(ferrow_message(
            given(connection, "connection")?.0.recv_timeout(timeout(timeout_ms))?,
        ));
        Ok(())
    })
}

/// Likewise, but leaves a loan on shared memory where it lies. That trusts its sender, a process of
/// the same user, not to change it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrow_recv_in_place(
    connection: Option<&ferrow_connection>,
    timeout_ms: c_int,
    out: *mut *mut ferrow_message,
) -> ferrow_status {
    guard(|| {
        // SAFETY: by the header's rules.
        let out = unsafe { Out::new(out) }?;
        out.set(ferrow_message(
            given(connection, "connection")?.0.recv_in_place_timeout(timeout(timeout_ms))?,
        ));
        Ok(())
    })
}

/// Delivers what is queued and ends the connection. It fails unless everything has arrived.
#[unsafe(no_mangle)]
pub extern "C" fn ferrow_close(
    connection: Option<&ferrow_connection>,
    timeout_ms: c_int,
) -> ferrow_status {
    guard(|| Ok(given(connection, "connection")?.0.close(timeout(timeout_ms))?))
}
