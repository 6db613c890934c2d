//! A camera publishes frames over shared memory. A recorder needs every one, and a slow display only
//! the newest, so it holds up nobody.
//!
//! With an address, this is only the recorder, of whoever publishes there.

use std::error::Error;
use std::thread;
use std::time::Duration;

use ferrow::{Address, Message, Subscription, Transports};

type Outcome<T> = Result<T, Box<dyn Error + Send + Sync>>;

fn main() -> Outcome<()> {
    let every = Subscription::holding(8).prefix("frames/").in_place();
    if let Some(address) = std::env::args().nth(1) {
        println!("the recorder {}", watch(&address.parse()?, &every, Duration::ZERO)?);
        return Ok(());
    }
    let camera = Transports::new().endpoint()?;
    let publisher = camera.publisher()?;
    let socket = std::env::temp_dir().join(format!("camera-{}", std::process::id()));
    let address = camera.listen(&format!("shm://{}", socket.display()).parse()?)?;

    thread::scope(|scope| {
        let recorder = scope.spawn(|| watch(&address, &every, Duration::ZERO));
        let newest = || watch(&address, &Subscription::newest(1), Duration::from_millis(200));
        let display = scope.spawn(newest);
        publisher.wait_for_subscribers(2, Duration::from_secs(60))?;
        for number in 0..100 {
            let mut frame = camera.loan(1 << 20)?;
            frame.fill(number);
            publisher.publish("frames/left", &Message::new(frame).with_tag(number.into()))?;
        }
        drop(publisher);
        println!("the recorder {}", recorder.join().expect("it does not panic")?);
        println!("the display {}", display.join().expect("it does not panic")?);
        Ok(())
    })
}

fn watch(camera: &Address, subscription: &Subscription, pause: Duration) -> Outcome<String> {
    let subscriber = Transports::new().endpoint()?.subscribe(camera, subscription)?;
    let (mut seen, mut last) = (0, 0);
    loop {
        let frame = match subscriber.recv() {
            Err(error) if error.is_closed() => break,
            sample => sample?.message().clone(),
        };
        (seen, last) = (seen + 1, frame.payload()[frame.payload().len() - 1]);
        thread::sleep(pause);
    }
    Ok(format!("saw {seen} frames up to frame {last}, and missed {}", subscriber.dropped()))
}
