//! Every one of Ferrow's transports aligns the payloads that it delivers.

use ferrow::oob::{Channel, Daemon, JobId, Session};
use ferrow::runtime::{Route, Router};
use ferrow::{Error, Transport, TransportFactory, Transports};
use ferrow_testkit::{RealTime, check_alignment};

fn aligns(factory: &dyn TransportFactory, scheme: &str) {
    let (directory, mut numbers) = (tempfile::tempdir().unwrap(), 0..);
    let mut address = || match scheme {
        "unix" | "shm" => {
            format!("{scheme}://{}/{}", directory.path().display(), numbers.next().unwrap())
        }
        _ => format!("{scheme}://127.0.0.1:0"),
    };
    check_alignment(factory, || address().parse().unwrap(), RealTime);
}

#[test]
fn sockets_and_shared_memory_align_payloads() {
    for scheme in ["tcp", "unix", "shm"] {
        aligns(&Transports::new(), scheme);
    }
}

#[test]
fn fabrics_align_payloads() {
    for scheme in ["ofi+tcp", "ofi+sockets", "ofi+shm"] {
        aligns(&Transports::new(), scheme);
    }
}

#[test]
fn a_router_aligns_payloads() {
    let factory = || -> Result<Box<dyn Transport>, Error> {
        Ok(Box::new(Router::new([Route::new("shm", 1, Transports::new().create()?)])?))
    };
    aligns(&factory, "shm");
}

#[test]
fn the_out_of_band_channel_aligns_payloads() {
    let (directory, job) = (tempfile::tempdir().unwrap(), "test".parse::<JobId>().unwrap());
    let session = Session::new(directory.path(), &job);
    let daemon = Daemon::builder(job.clone(), 64).bind(&session).unwrap();
    let handle = daemon.handle();
    let thread = std::thread::spawn(move || _ = daemon.run(|_| {}));
    let (builder, mut ranks) = (Channel::builder().session(session), 0..);
    let factory = || Ok(builder.open().unwrap().1);
    check_alignment(&factory, || job.address(ranks.next().unwrap()).unwrap(), RealTime);
    handle.abort();
    thread.join().unwrap();
}
