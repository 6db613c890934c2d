//! The side that counts, checks and echoes.

use crate::{CHECKED, COUNT, CPU, Job, LOAN, Link, Result, TALLY, TIMED, Test, cpu_nanos, repeats};

pub(crate) struct Listener {
    job: Job,
    checked: Vec<u8>,
    count: u64,
}

impl Listener {
    pub(crate) fn new(job: Job) -> Self {
        Self { job, checked: job.message(CHECKED), count: 0 }
    }

    #[inline]
    pub(crate) fn handle<L: Link>(&mut self, link: &L, message: L::Received) -> Result<()> {
        let is_intact = match L::first_byte(&message) {
            TIMED => true,
            CHECKED => L::bytes(&message) == self.checked,
            TALLY => return self.tally(link),
            _ => repeats(&L::bytes(&message), self.count as u8 | LOAN),
        };
        if !is_intact {
            return Err("bytes have changed".into());
        }
        self.count += 1;
        if self.job.test == Test::Latency { link.echo(&message) } else { Ok(()) }
    }

    #[cold]
    fn tally(&self, link: &impl Link) -> Result<()> {
        let mut tally = vec![0; CPU.end];
        tally[0] = TALLY;
        tally[COUNT].copy_from_slice(&self.count.to_ne_bytes());
        tally[CPU].copy_from_slice(&cpu_nanos()?.to_ne_bytes());
        link.send(&link.payload(tally))
    }
}
