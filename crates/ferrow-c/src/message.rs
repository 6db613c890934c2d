//! Messages and loans.

use std::ffi::c_void;
use std::ptr;

use ferrow::{Loan, Message};

use crate::arguments::{Out, given};
use crate::ferrow_endpoint;
use crate::status::{ferrow_status, free, guard};

/// A tag and a payload, which never change.
pub struct ferrow_message(pub(crate) Message);

/// A buffer to fill and then send. On shared memory it is not copied.
pub struct ferrow_loan(Loan);

/// The payload, until the message is freed. It is aligned to 8 bytes, and to 64 from 4 KiB on.
#[unsafe(no_mangle)]
pub extern "C" fn ferrow_message_data(message: Option<&ferrow_message>) -> *const c_void {
    message.map_or(ptr::null(), |it| it.0.payload().as_ptr().cast())
}

/// The bytes of the payload.
#[unsafe(no_mangle)]
pub extern "C" fn ferrow_message_size(message: Option<&ferrow_message>) -> usize {
    message.map_or(0, |it| it.0.payload().len())
}

/// The tag, a number that means nothing to the transport.
#[unsafe(no_mangle)]
pub extern "C" fn ferrow_message_tag(message: Option<&ferrow_message>) -> u64 {
    message.map_or(0, |it| it.0.tag())
}

/// Sends of it that are queued go on.
#[unsafe(no_mangle)]
pub extern "C" fn ferrow_message_free(message: Option<Box<ferrow_message>>) {
    free(message);
}

/// Lends `size` bytes, which may hold what an earlier loan held.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrow_loan_new(
    endpoint: Option<&ferrow_endpoint>,
    size: usize,
    out: *mut *mut ferrow_loan,
) -> ferrow_status {
    guard(|| {
        // SAFETY: by the header's rules.
        let out = unsafe { Out::new(out) }?;
        out.set(ferrow_loan(given(endpoint, "endpoint")?.inner.loan(size)?));
        Ok(())
    })
}

/// The buffer, which may be written until the loan becomes a message.
#[unsafe(no_mangle)]
pub extern "C" fn ferrow_loan_data(loan: Option<&mut ferrow_loan>) -> *mut c_void {
    loan.map_or(ptr::null_mut(), |it| it.0.as_mut_ptr().cast())
}

/// Frees the loan, and returns a message that has its buffer. That is also how to give one back.
#[unsafe(no_mangle)]
pub extern "C" fn ferrow_loan_into_message(
    loan: Option<Box<ferrow_loan>>,
    tag: u64,
) -> Option<Box<ferrow_message>> {
    loan.map(|it| ferrow_message(Message::new(it.0).with_tag(tag)).into())
}
