//! What a provider's [`Quirks`] ask for before it is safe to use.

use std::ffi::{CStr, c_int};
use std::sync::{Mutex, Once};
use std::{env, fs, io, mem, ptr};

use ferrow_os::ForkDelay;
use libfabric_sys::*;
use memmap2::MmapMut;
use nix::libc;

use super::domain::Domain;
use super::object::{Object, library};
use crate::quirks::{Fork, Lending, Quirks};

/// From this version on, a fork copies the pages that are pinned.
const SAFE_KERNEL: (u32, u32) = (5, 12);

/// Must come after the provider has been found, and before its first domain.
pub(crate) fn prepare_process(quirks: &Quirks) -> io::Result<()> {
    let _delay = ForkDelay::begin();
    if quirks.lending == Lending::WithoutCache {
        static ONCE: Once = Once::new();
        // `lending_refusal` finds out whether it worked.
        ONCE.call_once(|| _ = turn_cache_off());
    }
    let variable = match quirks.fork {
        Fork::RdmaCore if !protect_rdma_core() => "RDMAV_FORK_SAFE",
        Fork::KernelOr(variable) if env::var_os(variable).is_none() && !is_kernel_safe() => {
            variable
        }
        _ => return Ok(()),
    };
    let problem =
        format!("with this kernel a fork would corrupt what the card moves; set {variable}=1");
    Err(io::Error::new(io::ErrorKind::Unsupported, problem))
}

fn is_kernel_safe() -> bool {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let mut numbers =
        release.split(|it: char| !it.is_ascii_digit()).map_while(|it| it.parse().ok());
    numbers.next().zip(numbers.next()).is_some_and(|version| version >= SAFE_KERNEL)
}

/// Has rdma-core keep registered pages from children, unless the kernel makes that needless.
fn protect_rdma_core() -> bool {
    // SAFETY: the name is a C string. The provider has loaded the library, which stays.
    let handle =
        unsafe { libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD) };
    let call = |name: &CStr| {
        // SAFETY: the handle is open, and both functions take nothing and return an int.
        unsafe {
            let address = libc::dlsym(handle, name.as_ptr());
            mem::transmute::<*mut libc::c_void, Option<extern "C" fn() -> c_int>>(address)
                .map(|it| it())
        }
    };
    match handle.is_null() {
        true => env::var_os("RDMAV_FORK_SAFE").is_some() || is_kernel_safe(),
        false => {
            call(c"ibv_is_fork_initialized").is_some_and(|it| it != 0)
                || call(c"ibv_fork_init") == Some(0)
        }
    }
}

/// A cache of registrations needs a monitor of the process's memory. So this hands the library one,
/// and closes it again, which leaves the library with none that starts.
fn turn_cache_off() -> io::Result<()> {
    extern "C" fn never_start(_: *mut fid_mem_monitor) -> c_int {
        -(FI_ENOSYS as c_int)
    }
    // The rest is called only on a monitor that has started.
    let table = [size_of::<[usize; 6]>(), never_start as *const () as usize, 0, 0, 0, 0];
    let open = library()?.fi_open.ok_or(io::ErrorKind::Unsupported)?;
    let monitor: *mut fid_mem_monitor = Box::leak(Box::default());
    let none = ptr::null_mut();
    // SAFETY: the cache is an object of the library, which stays loaded. The monitor and its
    // table live for good.
    unsafe {
        let cache = Object::<fid>::open("fi_open", |cache| {
            open(1 << 16 | 13, c"mr_cache".as_ptr(), none, 0, 0, cache, none) as isize
        })?;
        ((*monitor).fid.fclass, (*monitor).export_ops) =
            (FI_CLASS_MEM_MONITOR, Box::leak(Box::new(table)));
        if call!(cache.fid(), ops.bind(monitor.cast(), 0)) == 0 {
            call!(monitor.cast::<fid>(), ops.close());
        }
    }
    Ok(())
}

/// Opens a domain while no other is being opened. libfabric starts the monitor only for the first
/// cache on its list, so one that joined before that start had failed would use the closed monitor.
pub(super) fn one_at_a_time<T>(open_domain: impl FnOnce() -> T) -> T {
    static OPENING: Mutex<()> = Mutex::new(());
    let _delay = ForkDelay::begin();
    let _turn = OPENING.lock();
    open_domain()
}

/// Prepares a new domain for lending memory to peers, or says what keeps it from that.
pub(super) fn lending_refusal(domain: &Domain, quirks: &Quirks) -> Option<String> {
    let is_safe = match quirks.lending {
        Lending::Always => true,
        Lending::WithoutCache => !has_cache(domain),
        Lending::WithMatchEvents => count_match_events(domain),
        Lending::NotBefore(_) => false,
    };
    let condition = quirks.lending.condition().filter(|_| !is_safe)?;
    Some(format!("this provider lends memory to a peer safely only with {condition}"))
}

/// A cache cannot register a read-only page, or else gives the same key for it twice.
fn has_cache(domain: &Domain) -> bool {
    let Ok(page) = MmapMut::map_anon(1).and_then(MmapMut::make_read_only) else { return true };
    let span = iovec { iov_base: page.as_ptr().cast_mut().cast(), iov_len: 1 };
    // SAFETY: the page is only to be read, outlives both registrations, and no peer has their keys.
    match [(); 2].map(|()| unsafe { domain.register(None, span, FI_REMOTE_READ) }) {
        [Ok(first), Ok(second)] => first.key() == second.key(),
        _ => true,
    }
}

fn count_match_events(domain: &Domain) -> bool {
    let set = |option, mut value: bool| {
        // SAFETY: the domain is open, and both controls take a bool.
        unsafe { call!(domain.object.fid(), ops.control(option, (&raw mut value).cast())) == 0 }
    };
    // fi_cxi(7) advises against optimized registrations where they come and go.
    set(FI_OPT_CXI_SET_OPTIMIZED_MRS, false);
    set(FI_OPT_CXI_SET_MR_MATCH_EVENTS, true)
        || env::var("FI_CXI_MR_MATCH_EVENTS").as_deref() == Ok("1")
}

/// Keeps an endpoint that has yet to be enabled from using shm. Returns whether that worked.
pub(super) fn forbid_shm(endpoint: &Object<fid_ep>) -> bool {
    let (option, permitted) = (FI_OPT_SHARED_MEMORY_PERMITTED, false);
    let value = (&raw const permitted).cast();
    // SAFETY: the endpoint is open, and the option takes a bool.
    let code = unsafe { call!(endpoint.get(), ops.setopt(FI_OPT_ENDPOINT, option, value, 1)) };
    code == 0 || env::var("FI_EFA_ENABLE_SHM_TRANSFER").as_deref() == Ok("0")
}
