//! From C's arguments to Rust's. A null pointer is an error, and never followed.

use std::ffi::{CStr, c_char, c_int};
use std::mem::MaybeUninit;
use std::time::Duration;
use std::{ptr, slice};

use ferrow::socket::plaintext_from_environment;
use ferrow::{Secret, Transports};

use crate::status::{Failure, invalid};

pub(crate) fn given<T>(argument: Option<T>, name: &str) -> Result<T, Failure> {
    argument.ok_or_else(|| invalid(format!("{name} is NULL")))
}

/// Where a result goes.
pub(crate) struct Out<'a, T>(&'a mut MaybeUninit<*mut T>);

impl<T> Out<'_, T> {
    /// Sets it to null, which it stays if the call fails.
    pub(crate) unsafe fn new(place: *mut *mut T) -> Result<Self, Failure> {
        // SAFETY: the caller's pointer is null, or may be written.
        let place = given(
            unsafe { place.cast::<MaybeUninit<*mut T>>().as_mut() },
            "the place for the result",
        )?;
        place.write(ptr::null_mut());
        Ok(Self(place))
    }

    pub(crate) fn set(self, value: T) {
        self.0.write(Box::into_raw(Box::new(value)));
    }
}

pub(crate) unsafe fn text<'a>(pointer: *const c_char, name: &str) -> Result<&'a str, Failure> {
    // SAFETY: the caller's pointer is null, or that of a C string.
    let text = given((!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }), name)?;
    text.to_str().map_err(|_| invalid(format!("{name} is not UTF-8")))
}

pub(crate) unsafe fn items<'a, T>(pointer: *const T, count: usize) -> Result<&'a [T], Failure> {
    check(pointer, count)?;
    // SAFETY: the caller's pointer is that of so many items.
    Ok(if count == 0 { &[] } else { unsafe { slice::from_raw_parts(pointer, count) } })
}

pub(crate) unsafe fn buffer<'a>(pointer: *mut u8, size: usize) -> Result<&'a mut [u8], Failure> {
    check(pointer, size)?;
    // SAFETY: the caller's pointer is that of so many bytes, which nothing else uses meanwhile.
    Ok(if size == 0 { &mut [] } else { unsafe { slice::from_raw_parts_mut(pointer, size) } })
}

fn check<T>(pointer: *const T, count: usize) -> Result<(), Failure> {
    let is_possible =
        count <= isize::MAX as usize / size_of::<T>() && (count == 0 || !pointer.is_null());
    is_possible
        .then_some(())
        .ok_or_else(|| invalid(format!("a buffer of {count} items is NULL, or impossibly long")))
}

pub(crate) fn timeout(milliseconds: c_int) -> Duration {
    u64::try_from(milliseconds).map_or(Duration::MAX, Duration::from_millis)
}

/// With `secret`, which may be null.
pub(crate) unsafe fn transports(secret: *const c_char) -> Result<Transports, Failure> {
    let transports = Transports::new().plaintext(plaintext_from_environment()?);
    if secret.is_null() {
        return Ok(transports);
    }
    // SAFETY: the caller's pointer is that of a C string.
    Ok(transports.secret(Secret::new(unsafe { CStr::from_ptr(secret) }.to_bytes())?))
}
