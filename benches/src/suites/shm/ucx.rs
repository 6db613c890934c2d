//! The fastest ways to run UCX over shared memory. Which of them wins varies from run to run.

use crate::suites::messaging::job::{Job, Test};
use crate::suites::messaging::ucx::Ucx;

type Settings = &'static [(&'static str, &'static str)];

const POSIX: Settings = &[("UCX_TLS", "posix,cma")];
const SYSV: Settings = &[("UCX_TLS", "sysv,cma")];
const DEEP_POSIX: Settings = &[("UCX_TLS", "posix"), ("UCX_MM_FIFO_SIZE", "1024")];
const DEEP_SYSV: Settings = &[("UCX_TLS", "sysv"), ("UCX_MM_FIFO_SIZE", "1024")];
/// Both sides copy at once, which can beat the kernel's one copy. Version 1.13 aborts at 64k.
const EAGER: Settings =
    &[("UCX_TLS", "posix"), ("UCX_RNDV_THRESH", "inf"), ("UCX_MM_SEG_SIZE", "32k")];

/// The whole message lies in one element of the queue.
macro_rules! inline {
    ($element_bytes:literal) => {
        &[
            ("UCX_TLS", "posix"),
            ("UCX_RNDV_THRESH", "inf"),
            ("UCX_MM_SEG_SIZE", "32k"),
            ("UCX_MM_FIFO_ELEM_SIZE", $element_bytes),
        ]
    };
}

/// The handler of `ucx_perftest` does not look at an active message that came in one piece. So all
/// but its first cache line never reaches the other core.
pub(super) const UNREAD: &str = "UCX active, unread";

/// The ways in which the receiver gets the bytes.
pub(super) fn names(job: Job) -> impl Iterator<Item = &'static str> {
    ways(job).into_iter().map(|(name, _)| name).filter(|name| *name != UNREAD)
}

pub(super) fn ways(job: Job) -> [(&'static str, Ucx); 3] {
    let tag = |settings| Ucx { settings, interface: "tag" };
    let active = |settings| Ucx { settings, interface: "ucp_am" };
    let inline: Option<Settings> = match job.size {
        _ if job.test != Test::Latency => None,
        65..=512 => Some(inline!("640")),
        513..=4096 => Some(inline!("4224")),
        4097..=16384 => Some(inline!("16512")),
        _ => None,
    };
    if let Some(inline) = inline {
        return [
            ("UCX tag, inline", tag(inline)),
            ("UCX tag, cma", tag(SYSV)),
            (UNREAD, active(inline)),
        ];
    }
    if !job.is_small() {
        return [
            ("UCX tag, eager", tag(EAGER)),
            ("UCX tag, cma", tag(SYSV)),
            ("UCX active, cma", active(SYSV)),
        ];
    }
    let (posix, sysv) =
        if job.test == Test::Stream { (DEEP_POSIX, DEEP_SYSV) } else { (POSIX, SYSV) };
    [
        ("UCX tag, posix", tag(posix)),
        ("UCX tag, sysv", tag(sysv)),
        ("UCX active, posix", active(posix)),
    ]
}
