//! The loops of `ferrow perf` over iceoryx2, with the command line and the output of `loops.c`.

#![forbid(unsafe_code)]

mod link;

use std::error::Error;
use std::time::{Duration, Instant};

use self::link::Link;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// A message's first byte.
const TIMED: u8 = 0;
const CHECKED: u8 = 1;
const TALLY: u8 = 2;

/// A stream reads the clock once for about this many bytes.
const BYTES_PER_CLOCK_READ: usize = 64 << 10;

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let (test, size, duration) = match &arguments[..] {
        [test, size, _] => (test, size, None),
        [test, size, _, _, seconds] => (test, size, Some(seconds.parse()?)),
        _ => return Err("usage: iceoryx2-peer latency|stream SIZE spin [PORT SECONDS]".into()),
    };
    let (echoes, size) = (test == "latency", size.parse()?);
    if size < 16 {
        return Err("a message needs 16 bytes, to hold a tally".into());
    }
    let link = Link::open(size, echoes, duration.is_none())?;
    let mut side = Side { link, echoes, size, sent: 0, round_trips: Vec::new() };
    match duration {
        Some(seconds) => side.measure(Duration::try_from_secs_f64(seconds)?),
        None => side.serve(),
    }
}

struct Side {
    link: Link,
    echoes: bool,
    size: usize,
    sent: u64,
    round_trips: Vec<Duration>,
}

impl Side {
    fn message(&self, kind: u8) -> Vec<u8> {
        (0..self.size).map(|at| if at == 0 { kind } else { (at % 251) as u8 }).collect()
    }

    /// The benchmark kills this process once the connector has reported.
    fn serve(&self) -> Result<()> {
        // The sides meet by name, so the port means nothing.
        println!("0");
        let (checked, mut tally, mut count) = (self.message(CHECKED), self.message(TALLY), 0u64);
        loop {
            let message = self.link.receive()?;
            if message[0] == TALLY {
                tally[8..16].copy_from_slice(&count.to_ne_bytes());
                self.link.send(&tally)?;
                continue;
            }
            if message[0] != TIMED && *message != *checked {
                return Err("bytes have changed".into());
            }
            count += 1;
            if self.echoes {
                self.link.send(&message)?;
            }
        }
    }

    fn measure(&mut self, duration: Duration) -> Result<()> {
        self.send_for(CHECKED, duration / 10)?;
        let start = Instant::now();
        let rate = self.send_for(TIMED, duration)? as f64 / start.elapsed().as_secs_f64();
        let mut times = std::mem::take(&mut self.round_trips);
        self.send_for(CHECKED, Duration::ZERO)?;

        times.sort_unstable();
        print!("{{");
        for (key, percent) in [("round_trip_us", 50), ("round_trip_p99_us", 99)] {
            if let Some(time) = times.get(times.len() * percent / 100) {
                print!("\"{key}\":{},", time.as_secs_f64() * 1e6);
            }
        }
        println!("\"messages_per_second\":{rate}}}");
        Ok(())
    }

    /// Sends for `duration`, waits until the listener has it all, and returns how many that was.
    fn send_for(&mut self, kind: u8, duration: Duration) -> Result<u64> {
        let message = self.message(kind);
        let batch = if self.echoes { 1 } else { BYTES_PER_CLOCK_READ.div_ceil(self.size) as u64 };
        let (end, mut count) = (Instant::now() + duration, 0);
        self.round_trips.clear();
        while let start = Instant::now()
            && (count == 0 || start < end)
        {
            (0..batch).try_for_each(|_| self.link.send(&message))?;
            count += batch;
            if self.echoes {
                let echo = self.link.receive()?;
                self.round_trips.push(start.elapsed());
                if *echo != *message {
                    return Err("a message came back changed".into());
                }
            }
        }
        self.sent += count;
        self.link.send(&self.message(TALLY))?;
        if self.link.receive()?[8..16] != self.sent.to_ne_bytes() {
            return Err("the listener counted another number of messages".into());
        }
        Ok(count)
    }
}
