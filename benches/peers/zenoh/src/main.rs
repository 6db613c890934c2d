//! Zenoh: two peers with one link between them, and a key in each direction.
//!
//! The benchmark chooses the settings, in these variables:
//!
//! | Variable | Meaning |
//! |---|---|
//! | `PEER_LINK` | `tcp` or `tls` on loopback, or `unixsock-stream` or `unixpipe` in `PEER_FOLDER` |
//! | `PEER_CONFIG` | Zenoh's configuration, in JSON5. Endpoints and scouting are overridden |
//! | `PEER_BUFFERS` | Payloads go through this many buffers of shared memory, or with 0 the link |
//! | `PEER_CALLBACK` | Whether messages are handled on Zenoh's own thread |

#![forbid(unsafe_code)]

use std::borrow::Cow;
use std::net::TcpListener;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;
use std::{env, process, thread};

use peer_loops::{Certificate, Job, Link, Result, Side, Test};
use zenoh::bytes::ZBytes;
use zenoh::pubsub::Publisher;
use zenoh::qos::CongestionControl;
use zenoh::sample::Sample;
use zenoh::shm::{
    AllocAlignment, GarbageCollect, MemoryLayout, PosixShmProviderBackend, ShmProvider,
    ShmProviderBuilder, ZAllocError, ZShmMut,
};
use zenoh::{Config, Session, Wait};

fn main() -> Result<()> {
    if env::args().nth(1).is_some_and(|it| it == "clean") {
        // Zenoh names its segments itself, and a process that is killed leaves them behind.
        zenoh::shm::cleanup_orphaned_shm_segments();
        return Ok(());
    }
    let job = Job::from_arguments()?;
    let session = open(job)?;
    let outward = if job.connect.is_some() { "forth" } else { "back" };
    let publisher = session.declare_publisher(outward).express(job.test == Test::Latency);
    let publisher = publisher.congestion_control(CongestionControl::Block).wait()?;
    let pool = Pool::new(job.size, env::var("PEER_BUFFERS")?.parse()?)?;
    let link: &Outward = Box::leak(Box::new(Outward { size: job.size, publisher, pool }));

    // The listener subscribes once it can answer, and the connector starts once it has.
    let subscriber =
        session.declare_subscriber(if job.connect.is_some() { "back" } else { "forth" });
    if job.connect.is_none() {
        link.wait_for_subscriber()?;
    }
    let start = || link.wait_for_subscriber().and_then(|()| Side::start(job, link));
    // A whole stream is sent in answer to one message, which would hold up Zenoh's thread.
    let streams = job.connect.is_some() && job.test != Test::Latency;
    if streams || !env::var("PEER_CALLBACK")?.parse()? {
        let subscriber = subscriber.wait()?;
        let mut side = start()?;
        loop {
            side.handle(link, subscriber.recv()?)?;
        }
    }

    static SIDE: Mutex<Option<Side<Outward>>> = Mutex::new(None);
    let lock = || SIDE.lock().unwrap_or_else(PoisonError::into_inner);
    let mut starting = lock();
    let handle = move |sample| {
        if let Some(Err(error)) = lock().as_mut().map(|side| side.handle(link, sample)) {
            eprintln!("failed: {error}");
            process::exit(1);
        }
    };
    let _subscriber = subscriber.callback(handle).wait()?;
    *starting = Some(start()?);
    drop(starting);
    loop {
        thread::park();
    }
}

fn open(job: Job) -> Result<Session> {
    let port = match job.connect {
        Some((port, _)) => port,
        // Zenoh would not say which port it got on loopback.
        None => TcpListener::bind("127.0.0.1:0")?.local_addr()?.port(),
    };
    let endpoint = match &*env::var("PEER_LINK")? {
        "tcp" => format!("['tcp/127.0.0.1:{port}']"),
        "tls" => {
            let Certificate { certificate, key } = Certificate::of(job)?;
            let (certificate, key) = (certificate.display(), key.display());
            format!(
                "['tls/127.0.0.1:{port}#root_ca_certificate_file={certificate};\
                 listen_certificate_file={certificate};listen_private_key_file={key}']"
            )
        }
        link @ ("unixsock-stream" | "unixpipe") => {
            format!("['{link}/{}/link']", env::var("PEER_FOLDER")?)
        }
        other => return Err(format!("there is no link {other:?}").into()),
    };
    let (listen, connect) =
        if job.connect.is_some() { ("[]", &*endpoint) } else { (&*endpoint, "[]") };
    let mut config = Config::from_json5(&env::var("PEER_CONFIG")?)?;
    for (key, value) in [
        ("listen/endpoints", listen),
        ("connect/endpoints", connect),
        ("scouting/multicast/enabled", "false"),
        ("scouting/gossip/enabled", "false"),
    ] {
        config.insert_json5(key, value)?;
    }
    let session = zenoh::open(config).wait()?;
    if job.connect.is_none() {
        println!("{port}");
    }
    Ok(session)
}

struct Pool {
    provider: ShmProvider<PosixShmProviderBackend>,
    layout: MemoryLayout,
}

impl Pool {
    fn new(size: usize, buffers: usize) -> Result<Option<Self>> {
        if buffers == 0 {
            return Ok(None);
        }
        let layout = MemoryLayout::new(size, AllocAlignment::new(6)?)?;
        // The allocator keeps its own books in the segment.
        let segment = MemoryLayout::new(buffers * (size + 128) + 4096, layout.alignment())?;
        let backend = PosixShmProviderBackend::builder(segment).wait()?;
        Ok(Some(Self { provider: ShmProviderBuilder::backend(backend).wait(), layout }))
    }

    /// Zenoh's own way to wait for a buffer sleeps for a millisecond at a time.
    #[inline]
    fn take(&self) -> Result<ZShmMut> {
        let layout = self.provider.alloc_layout(self.layout)?;
        loop {
            match layout.alloc().with_policy::<GarbageCollect>().wait() {
                Err(ZAllocError::OutOfMemory | ZAllocError::NeedDefragment) => thread::yield_now(),
                result => return Ok(result?),
            }
        }
    }
}

struct Outward {
    size: usize,
    publisher: Publisher<'static>,
    pool: Option<Pool>,
}

impl Outward {
    fn wait_for_subscriber(&self) -> Result<()> {
        while !self.publisher.matching_status().wait()?.matching() {
            thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }
}

impl Link for Outward {
    type Payload = ZBytes;
    type Received = Sample;

    fn payload(&self, bytes: Vec<u8>) -> ZBytes {
        bytes.into()
    }

    #[inline]
    fn send(&self, payload: &ZBytes) -> Result<()> {
        match &self.pool {
            Some(pool) if payload.len() == self.size => {
                let mut buffer = pool.take()?;
                buffer.copy_from_slice(&payload.to_bytes());
                self.publisher.put(buffer).wait()
            }
            _ => self.publisher.put(payload.clone()).wait(),
        }
    }

    #[inline]
    fn send_loan(&self, byte: u8) -> Result<()> {
        let mut buffer = self.pool.as_ref().ok_or("loans need PEER_BUFFERS")?.take()?;
        buffer.fill(byte);
        self.publisher.put(buffer).wait()
    }

    #[inline]
    fn echo(&self, message: &Sample) -> Result<()> {
        self.send(message.payload())
    }

    #[inline]
    fn first_byte(message: &Sample) -> u8 {
        *message.payload().slices().flatten().next().expect("no message is empty")
    }

    #[inline]
    fn bytes(message: &Sample) -> Cow<'_, [u8]> {
        message.payload().to_bytes()
    }

    #[inline]
    fn is_in_place(message: &Sample) -> bool {
        message.payload().as_shm().is_some()
    }
}
