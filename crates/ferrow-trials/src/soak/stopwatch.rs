//! Time that stands still while the process is suspended, as by Ctrl-Z.

use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

const TICK: Duration = Duration::from_millis(200);
/// A tick that takes this long was a suspension. It is less than any of the soak's timeouts.
const SUSPENSION: Duration = Duration::from_secs(3);
/// How long a connection may take to show that it did not survive one.
const RECOVERY_TIME: Duration = Duration::from_secs(30);

pub(super) struct Stopwatch(Arc<Mutex<Reading>>);

struct Reading {
    taken: Instant,
    elapsed: Duration,
    last_suspension: Option<Duration>,
}

impl Stopwatch {
    pub(super) fn start() -> Self {
        let reading =
            Reading { taken: Instant::now(), elapsed: Duration::ZERO, last_suspension: None };
        let stopwatch = Self(Arc::new(Mutex::new(reading)));
        let ticking = Self(stopwatch.0.clone());
        thread::spawn(move || {
            loop {
                thread::sleep(TICK);
                ticking.elapsed();
            }
        });
        stopwatch
    }

    pub(super) fn elapsed(&self) -> Duration {
        self.read().0
    }

    /// Whether there was a suspension shortly before `moment`, or since.
    pub(super) fn was_suspended_near(&self, moment: Duration) -> bool {
        self.read().1.is_some_and(|suspended| suspended + RECOVERY_TIME > moment)
    }

    fn read(&self) -> (Duration, Option<Duration>) {
        let (mut reading, now) = (self.0.lock().expect("nothing panics here"), Instant::now());
        match now.saturating_duration_since(std::mem::replace(&mut reading.taken, now)) {
            tick if tick < SUSPENSION => reading.elapsed += tick,
            _ => reading.last_suspension = Some(reading.elapsed),
        }
        (reading.elapsed, reading.last_suspension)
    }
}
