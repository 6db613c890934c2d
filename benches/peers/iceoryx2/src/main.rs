//! iceoryx2: a publish-subscribe service in each direction, which loses nothing. It spins.
//!
//! `PEER_DEPTH` says how many messages may wait for the subscriber.

#![forbid(unsafe_code)]

use std::borrow::Cow;
use std::env;

use iceoryx2::port::publisher::Publisher;
use iceoryx2::port::subscriber::Subscriber;
use iceoryx2::prelude::*;
use iceoryx2::sample::Sample;
use peer_loops::{Job, Link, Result, Side};

fn main() -> Result<()> {
    let job = Job::from_arguments()?;
    let ports = Ports::open(job)?;
    let mut side = Side::start(job, &ports)?;
    loop {
        if let Some(sample) = ports.subscriber.receive()? {
            side.handle(&ports, sample)?;
        }
    }
}

struct Ports {
    size: usize,
    publisher: Publisher<ipc::Service, [u8], ()>,
    subscriber: Subscriber<ipc::Service, [u8], ()>,
    _node: Node<ipc::Service>,
}

impl Ports {
    fn open(Job { size, connect, .. }: Job) -> Result<Self> {
        set_log_level(LogLevel::Error);
        let mut config = Config::default();
        config.global.prefix = FileName::new(env::var("PEER_NAME")?.as_bytes())?;
        config.global.set_root_path(&Path::new(env::var("PEER_FOLDER")?.as_bytes())?);
        let node = NodeBuilder::new()
            .config(&config)
            .signal_handling_mode(SignalHandlingMode::Disabled)
            .create::<ipc::Service>()?;

        let depth = env::var("PEER_DEPTH")?.parse()?;
        let service = |name: &str| -> Result<_> {
            let builder = node.service_builder(&name.try_into()?).publish_subscribe::<[u8]>();
            Ok(builder
                .max_publishers(1)
                .max_subscribers(1)
                .history_size(0)
                .subscriber_max_buffer_size(depth)
                .enable_safe_overflow(false)
                .open_or_create()?)
        };
        let (outward, inward) =
            if connect.is_none() { ("back", "forth") } else { ("forth", "back") };
        let inward = service(inward)?;
        let subscriber = inward.subscriber_builder().create()?;
        let publisher = service(outward)?
            .publisher_builder()
            .initial_max_slice_len(size)
            .backpressure_strategy(BackpressureStrategy::RetryUntilDelivered)
            .create()?;
        let ports = Self { size, publisher, subscriber, _node: node };

        // A publisher drops what does not fit, until the subscriber has noticed it.
        if connect.is_some() {
            while ports.subscriber.receive()?.is_none() {}
            return Ok(ports);
        }
        // The sides meet by name, so the port means nothing.
        println!("0");
        while inward.dynamic_config().number_of_publishers() == 0 {}
        ports.subscriber.has_samples()?;
        ports.publish(b"ready")?;
        Ok(ports)
    }

    #[inline]
    fn publish(&self, bytes: &[u8]) -> Result<()> {
        self.publisher.loan_slice_uninit(bytes.len())?.write_from_slice(bytes).send()?;
        Ok(())
    }
}

impl Link for Ports {
    type Payload = Vec<u8>;
    type Received = Sample<ipc::Service, [u8], ()>;

    fn payload(&self, bytes: Vec<u8>) -> Vec<u8> {
        bytes
    }

    #[inline]
    fn send(&self, payload: &Vec<u8>) -> Result<()> {
        self.publish(payload)
    }

    #[inline]
    fn send_loan(&self, byte: u8) -> Result<()> {
        // This compiles to `memset`, as `fill` does.
        self.publisher.loan_slice_uninit(self.size)?.write_from_fn(|_| byte).send()?;
        Ok(())
    }

    #[inline]
    fn echo(&self, message: &Self::Received) -> Result<()> {
        self.publish(message)
    }

    #[inline]
    fn first_byte(message: &Self::Received) -> u8 {
        message[0]
    }

    #[inline]
    fn bytes(message: &Self::Received) -> Cow<'_, [u8]> {
        Cow::Borrowed(message)
    }

    #[inline]
    fn is_in_place(_: &Self::Received) -> bool {
        true
    }
}
