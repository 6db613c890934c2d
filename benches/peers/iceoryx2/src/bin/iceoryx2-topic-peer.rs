//! iceoryx2's publisher or one of its three subscribers, which sleep on an event between frames.

#![forbid(unsafe_code)]

use std::time::Duration;
use std::{env, thread};

use iceoryx2::prelude::*;
use peer_loops::{Result, topic};

fn main() -> Result<()> {
    let (size, count, publisher) = topic::arguments()?;
    set_log_level(LogLevel::Error);
    let mut config = Config::default();
    config.global.prefix = FileName::new(env::var("PEER_NAME")?.as_bytes())?;
    config.global.set_root_path(&Path::new(env::var("PEER_FOLDER")?.as_bytes())?);
    let node =
        NodeBuilder::new().config(&config).signal_handling_mode(SignalHandlingMode::Disabled);
    let (node, name) = (node.create::<ipc::Service>()?, "t".try_into()?);
    let frames = node.service_builder(&name).publish_subscribe::<[u8]>().history_size(0);
    let frames =
        frames.subscriber_max_buffer_size(8).enable_safe_overflow(false).open_or_create()?;
    let events = node.service_builder(&name).event().open_or_create()?;

    if publisher.is_some() {
        let (listener, subscriber) =
            (events.listener_builder().create()?, frames.subscriber_builder().create()?);
        return topic::measure(count, |byte| {
            loop {
                if let Some(frame) = subscriber.receive()? {
                    return topic::check(&frame, byte);
                }
                listener.blocking_wait(|_| {})?;
            }
        });
    }
    let publisher = frames.publisher_builder().initial_max_slice_len(size);
    let publisher =
        publisher.backpressure_strategy(BackpressureStrategy::RetryUntilDelivered).create()?;
    let notifier = events.notifier_builder().create()?;
    println!("by name");
    while frames.dynamic_config().number_of_subscribers() < 3 {
        thread::sleep(Duration::from_millis(1));
    }
    thread::sleep(Duration::from_millis(100));
    topic::measure(count, |byte| {
        publisher.loan_slice_uninit(size)?.write_from_fn(|_| byte).send()?;
        notifier.notify()?;
        thread::sleep(Duration::from_millis(2));
        Ok(())
    })
}
