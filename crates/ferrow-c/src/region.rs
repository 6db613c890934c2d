//! Remote memory.

use std::ffi::c_void;
use std::ptr;

use ferrow::{Access, Bytes, Endpoint, Message, Region, RegionHandle, Transfer};

use crate::arguments::{Out, given, items};
use crate::status::{ferrow_status, guard};
use crate::{ferrow_connection, ferrow_endpoint, ferrow_message};

/// Memory that peers reach with `ferrow_read` and `ferrow_write`.
pub struct ferrow_region(Region, Endpoint);

/// What a peer needs to reach a region. Send it like any other bytes.
#[repr(C)]
#[derive(Default)]
pub struct ferrow_region_handle {
    /// They mean nothing to you.
    pub bytes: [u8; 32],
}

/// Makes a region of `size` zeros, which peers may read, and write if it is `writable`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrow_region_new(
    endpoint: Option<&ferrow_endpoint>,
    size: usize,
    writable: bool,
    out: *mut *mut ferrow_region,
) -> ferrow_status {
    guard(|| {
        // SAFETY: by the header's rules.
        let out = unsafe { Out::new(out) }?;
        let endpoint = &given(endpoint, "endpoint")?.inner;
        let region = Region::new(size, if writable { Access::ReadWrite } else { Access::Read })?;
        endpoint.register(&region)?;
        out.set(ferrow_region(region, endpoint.clone()));
        Ok(())
    })
}

/// Its memory, which this process may always read and write.
#[unsafe(no_mangle)]
pub extern "C" fn ferrow_region_data(region: Option<&ferrow_region>) -> *mut c_void {
    region.map_or(ptr::null_mut(), |it| it.0.as_ptr().cast())
}

/// Its handle.
#[unsafe(no_mangle)]
pub extern "C" fn ferrow_region_get_handle(region: Option<&ferrow_region>) -> ferrow_region_handle {
    region.map(|it| ferrow_region_handle { bytes: it.0.handle().to_bytes() }).unwrap_or_default()
}

/// Waits until no peer can reach the region, and frees it.
#[unsafe(no_mangle)]
pub extern "C" fn ferrow_region_free(region: Option<Box<ferrow_region>>) {
    guard(|| region.map_or(Ok(()), |it| Ok(it.1.deregister(&it.0)?)));
}

/// Reads `size` bytes of the peer's region, as the payload of a message.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrow_read(
    connection: Option<&ferrow_connection>,
    region: Option<&ferrow_region_handle>,
    offset: u64,
    size: usize,
    out: *mut *mut ferrow_message,
) -> ferrow_status {
    guard(|| {
        // SAFETY: by the header's rules.
        let out = unsafe { Out::new(out) }?;
        let read = Transfer::read(
            RegionHandle::from_bytes(&given(region, "region")?.bytes)?,
            offset,
            size,
        );
        out.set(ferrow_message(Message::new(
            given(connection, "connection")?.0.transfer(&read)?.wait()?,
        )));
        Ok(())
    })
}

/// Writes `size` bytes into the peer's region, and waits until they are there.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrow_write(
    connection: Option<&ferrow_connection>,
    region: Option<&ferrow_region_handle>,
    offset: u64,
    data: *const c_void,
    size: usize,
) -> ferrow_status {
    guard(|| {
        // SAFETY: by the header's rules.
        let data = Bytes::copy_from_slice(unsafe { items(data.cast(), size) }?);
        let write = Transfer::write(
            RegionHandle::from_bytes(&given(region, "region")?.bytes)?,
            offset,
            data,
        );
        Ok(given(connection, "connection")?.0.transfer(&write)?.wait().map(drop)?)
    })
}
