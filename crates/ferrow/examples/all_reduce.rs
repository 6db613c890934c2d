//! A ring all-reduce of gradients, checked against the serial sum.
//!
//! ```text
//! cargo build --release -p ferrow-cli -p ferrow --bins --example all_reduce
//! target/release/ferrow run -n 4 -- target/release/examples/all_reduce [VALUES] [STEPS]
//! mpiexec -n 4 target/release/examples/all_reduce [VALUES] [STEPS]
//! ```

use std::error::Error;
use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Instant;

use ferrow::{Job, JobError};

/// The most values in one message. Ranks send and receive by turns, so no queue can fill.
const PIECE: usize = 64 << 10;

fn main() -> ExitCode {
    let run = || train(argument(1, 1_000_000)?, argument(2, 3)?);
    let Err(error) = run() else { return ExitCode::SUCCESS };
    eprintln!("error: {error}");
    ExitCode::FAILURE
}

pub(crate) fn train(values: usize, steps: usize) -> Result<(), Box<dyn Error>> {
    let job = Job::join()?;
    for step in 0..steps {
        let mut gradients: Vec<_> = (0..values).map(|at| gradient(job.rank(), step, at)).collect();
        let started = Instant::now();
        all_reduce(&job, &mut gradients)?;
        let elapsed = started.elapsed();

        let serial = |at| (0..job.size()).map(|rank| gradient(rank, step, at)).sum::<f32>();
        if let Some(at) = (0..values).find(|&at| gradients[at] != serial(at)) {
            return Err(format!("value {at} is {}, not {}", gradients[at], serial(at)).into());
        }
        let next = (job.rank() + 1) % job.size();
        let path = job.path(next).map_or("doing nothing".into(), |path| path.to_string());
        writeln!(
            io::stdout(),
            "step {step}: {values} values equal the serial sum, in {elapsed:.1?}; \
             rank {} reaches rank {next} by {path}",
            job.rank(),
        )?;
    }
    Ok(job.barrier()?)
}

fn argument(position: usize, default: usize) -> Result<usize, String> {
    let Some(text) = std::env::args_os().nth(position) else { return Ok(default) };
    let count = text.to_str().and_then(|text| text.parse().ok());
    count.ok_or(format!("{text:?} is not a count; the arguments are [VALUES] [STEPS]"))
}

/// Multiples of 1/64, whose sums are exact in any order.
fn gradient(rank: u32, step: usize, at: usize) -> f32 {
    ((at * 7 + rank as usize * 31 + step * 3) % 251) as f32 / 64.0 - 2.0
}

/// Each rank's share goes once round the ring to be summed, and once more to be handed out.
fn all_reduce(job: &Job, gradients: &mut [f32]) -> Result<(), JobError> {
    let (rank, size) = (job.rank() as usize, job.size() as usize);
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    for block in gradients.chunks_mut(PIECE * size) {
        let length = block.len();
        let share =
            |index: usize| (index % size) * length / size..(index % size + 1) * length / size;
        for hop in 0..2 * (size - 1) {
            let sent = rank + 2 * size - hop;
            let bytes: Vec<_> = block[share(sent)].iter().flat_map(|it| it.to_le_bytes()).collect();
            job.send(next as u32, &bytes)?;

            let message = job.recv_from(previous as u32)?;
            let received = message.payload().as_chunks().0.iter().map(|it| f32::from_le_bytes(*it));
            for (own, theirs) in block[share(sent - 1)].iter_mut().zip(received) {
                *own = if hop < size - 1 { *own + theirs } else { theirs };
            }
        }
    }
    Ok(())
}
