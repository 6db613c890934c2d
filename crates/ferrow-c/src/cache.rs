//! Reading a cache.

use std::ffi::{c_char, c_void};
use std::ptr;

use ferrow::cache::{Cache, Client, Key, Row, Servers};

use crate::arguments::{Out, buffer, given, items, text, transports};
use crate::status::{ferrow_status, free, guard};

/// An open cache. Unlike the other objects, it is for one thread at a time.
pub struct ferrow_cache {
    inner: Cache,
    _client: Client,
}

/// One row. On the server's machine it is a view of the shared pages.
pub struct ferrow_row(Row);

/// Opens the cache `name` of the default session. `servers` is an address, a pool's with commas
/// between, or NULL for `FERROW_SERVER` or else the local server.
/// `fingerprint` and `secret` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrow_cache_open(
    servers: *const c_char,
    secret: *const c_char,
    name: *const c_char,
    fingerprint: *const c_char,
    out: *mut *mut ferrow_cache,
) -> ferrow_status {
    guard(|| {
        // SAFETY: by the header's rules.
        let (out, transports, name) =
            unsafe { (Out::new(out)?, transports(secret)?, text(name, "name")?) };
        let optional = |it: *const c_char, name| {
            // SAFETY: likewise.
            (!it.is_null()).then(|| unsafe { text(it, name) }).transpose()
        };
        let servers = Servers::resolve(optional(servers, "servers")?)?;
        let key = optional(fingerprint, "fingerprint")?
            .into_iter()
            .fold(Key::new(name), Key::with_fingerprint);
        let client = Client::connect(transports, servers)?;
        out.set(ferrow_cache { inner: client.open(key)?, _client: client });
        Ok(())
    })
}

/// Its rows stay valid.
#[unsafe(no_mangle)]
pub extern "C" fn ferrow_cache_free(cache: Option<Box<ferrow_cache>>) {
    free(cache);
}

/// How many rows the cache has now.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrow_cache_rows(
    cache: Option<&mut ferrow_cache>,
    rows: *mut u64,
) -> ferrow_status {
    guard(|| {
        let (place, count) =
            (given(ptr::NonNull::new(rows), "rows")?, given(cache, "cache")?.inner.stat()?.rows);
        // SAFETY: by the header's rules.
        unsafe { place.write(count) };
        Ok(())
    })
}

/// Copies the rows of `count` ids into `out`, end to end. Unless it is NULL, `written` gets how
/// many bytes they took.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrow_cache_gather(
    cache: Option<&mut ferrow_cache>,
    ids: *const u64,
    count: usize,
    out: *mut c_void,
    out_size: usize,
    written: *mut usize,
) -> ferrow_status {
    guard(|| {
        // SAFETY: by the header's rules.
        let (ids, out) = unsafe { (items(ids, count)?, buffer(out.cast(), out_size)?) };
        let bytes = given(cache, "cache")?.inner.gather(ids, out)?;
        if !written.is_null() {
            // SAFETY: likewise.
            unsafe { written.write(bytes) };
        }
        Ok(())
    })
}

/// One row.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrow_cache_get(
    cache: Option<&mut ferrow_cache>,
    id: u64,
    out: *mut *mut ferrow_row,
) -> ferrow_status {
    guard(|| {
        // SAFETY: by the header's rules.
        let out = unsafe { Out::new(out) }?;
        out.set(ferrow_row(given(cache, "cache")?.inner.get(id)?));
        Ok(())
    })
}

/// The bytes of the column `name`, or of the whole row if that is NULL, until the row is freed.
/// `size` gets how many they are. It returns NULL if there is no such column.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrow_row_data(
    row: Option<&ferrow_row>,
    name: *const c_char,
    size: *mut usize,
) -> *const c_void {
    let bytes = row.and_then(|it| {
        if name.is_null() {
            Some(it.0.bytes())
        } else {
            // SAFETY: by the header's rules.
            it.0.column(unsafe { text(name, "name") }.ok()?)
        }
    });
    if !size.is_null() {
        // SAFETY: likewise.
        unsafe { size.write(bytes.map_or(0, <[u8]>::len)) };
    }
    bytes.map_or(ptr::null(), |it| it.as_ptr().cast())
}

/// Lets go of the row.
#[unsafe(no_mangle)]
pub extern "C" fn ferrow_row_free(row: Option<Box<ferrow_row>>) {
    free(row);
}
