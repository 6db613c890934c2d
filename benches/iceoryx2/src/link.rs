//! A publish-subscribe service in each direction, which loses nothing. The receiver spins.

use std::env;

use iceoryx2::port::publisher::Publisher;
use iceoryx2::port::subscriber::Subscriber;
use iceoryx2::prelude::*;
use iceoryx2::sample::Sample;

use crate::Result;

pub(crate) struct Link {
    publisher: Publisher<ipc::Service, [u8], ()>,
    subscriber: Subscriber<ipc::Service, [u8], ()>,
    _node: Node<ipc::Service>,
}

impl Link {
    pub(crate) fn open(size: usize, echoes: bool, listens: bool) -> Result<Self> {
        set_log_level(LogLevel::Error);
        let mut config = Config::default();
        config.global.prefix = FileName::new(env::var("PEER_NAME")?.as_bytes())?;
        config.global.set_root_path(&Path::new(env::var("PEER_FOLDER")?.as_bytes())?);
        let node = NodeBuilder::new()
            .config(&config)
            .signal_handling_mode(SignalHandlingMode::Disabled)
            .create::<ipc::Service>()?;

        let depth = match size {
            _ if echoes => 1,
            ..65536 => 1024,
            _ => 2,
        };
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
        let (outward, inward) = if listens { ("back", "forth") } else { ("forth", "back") };
        let subscriber = service(inward)?.subscriber_builder().create()?;
        let publisher = service(outward)?
            .publisher_builder()
            .initial_max_slice_len(size)
            .backpressure_strategy(BackpressureStrategy::RetryUntilDelivered)
            .create()?;
        Ok(Self { publisher, subscriber, _node: node })
    }

    #[inline]
    pub(crate) fn send(&self, message: &[u8]) -> Result<()> {
        self.publisher.loan_slice_uninit(message.len())?.write_from_slice(message).send()?;
        Ok(())
    }

    /// The message is read where the sender wrote it.
    #[inline]
    pub(crate) fn receive(&self) -> Result<Sample<ipc::Service, [u8], ()>> {
        loop {
            if let Some(sample) = self.subscriber.receive()? {
                return Ok(sample);
            }
        }
    }
}
