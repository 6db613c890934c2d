//! What the contenders of the benchmarks' `topics.rs` share.

use std::time::Instant;
use std::{env, thread};

use crate::{Result, cpu_nanos};

/// The size of a message, how many there are, and the publisher's address if this is a subscriber.
pub fn arguments() -> Result<(usize, usize, Option<String>)> {
    let mut arguments = env::args().skip(1);
    let mut number =
        || -> Result<usize> { Ok(arguments.next().ok_or("too few arguments")?.parse()?) };
    Ok((number()?, number()?, arguments.next()))
}

/// Runs `step` for each message's byte, reports the time since the first, and waits to be killed.
pub fn measure(count: usize, mut step: impl FnMut(u8) -> Result<()>) -> Result<()> {
    step(0)?;
    let (time, cpu) = (Instant::now(), cpu_nanos()?);
    (1..count).try_for_each(|number| step(number as u8))?;
    println!("[{},{}]", time.elapsed().as_secs_f64(), (cpu_nanos()? - cpu) / 1000);
    loop {
        thread::park();
    }
}

/// Reads all of `message`.
pub fn check(message: &[u8], byte: u8) -> Result<()> {
    if crate::repeats(message, byte) { Ok(()) } else { Err("a message is wrong".into()) }
}
