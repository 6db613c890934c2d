//! Telling a server that many programs share from the processes of the job that started it.

use std::ffi::CStr;
use std::io;

const NAME: &CStr = c"ferrow-cache";

/// Leaves the caller's session, under a name by which `ferrow run` knows to leave it running. Call
/// it on the main thread.
///
/// # Errors
/// When this process leads a process group.
pub fn detach_as_shared_server() -> io::Result<()> {
    nix::sys::prctl::set_name(NAME)?;
    Ok(nix::unistd::setsid().map(drop)?)
}

/// Whether the process with this id, session and name has [detached](detach_as_shared_server).
pub fn is_shared_server(process: i32, session: i32, name: &str) -> bool {
    process == session && name.as_bytes() == NAME.to_bytes()
}
