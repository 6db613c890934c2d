//! The worker as a process.

use std::io::{self, Write};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use ferrow_core::{Address, Error, TransportFactory, Wait};

use super::Worker;
use crate::scenario::text::{Command, Lines};

/// How long a wait may go on without a report once standard input has ended.
const ORPHANED_WAIT: Duration = Duration::from_secs(30);
/// A transport without a descriptor is polled after pauses that double from one to the other.
const POLL_PAUSES: [Duration; 2] = [Duration::from_micros(50), Duration::from_millis(1)];

/// Makes this process a worker. It listens at `address`, prints the address as bound, and then
/// obeys standard input until `quit` or its end, reporting on standard output.
///
/// # Errors
/// When the transport cannot be made or cannot listen, when nobody reads the reports, and when a
/// wait outlasts the input by 30 s. A bad command is no error: it gets an `error` line.
pub fn serve(factory: &dyn TransportFactory, address: &Address) -> Result<(), Error> {
    let mut transport = factory.create()?;
    let bound = transport.listen(address)?;
    serve_commands(Worker::new(transport), &bound)
        .map_err(|cause| Error::io("serve as a worker", cause))
}

fn serve_commands(mut worker: Worker, address: &Address) -> io::Result<()> {
    let mut input = Lines::new(io::stdin().as_fd().try_clone_to_owned()?);
    writeln!(io::stdout(), "{address}")?;
    let (mut last_report, mut pause) = (Instant::now(), POLL_PAUSES[0]);
    loop {
        let line = if worker.is_busy() { None } else { input.next() };
        let command = line.map(|line| line.and_then(|line| parse(&line)));
        let (executes, quits) = (command.is_some(), command == Some(Ok(Command::Quit)));
        match command {
            Some(command) => worker.execute(command, Instant::now()),
            None if input.has_ended() && !worker.is_busy() => return Ok(()),
            None => worker.turn(Instant::now()),
        }
        let has_reports = !worker.reports.is_empty();
        if has_reports {
            let text: String = worker.reports.drain(..).map(|it| format!("{it}\n")).collect();
            io::stdout().write_all(text.as_bytes())?;
            (last_report, pause) = (Instant::now(), POLL_PAUSES[0]);
        }
        if quits {
            return Ok(());
        } else if executes || has_reports {
            continue;
        }

        let give_up_at = input.has_ended().then_some(last_report + ORPHANED_WAIT);
        if give_up_at.is_some_and(|at| at <= Instant::now()) {
            return Err(io::Error::other("the input has ended, and the last wait has not"));
        }
        let (descriptor, timers) = match worker.prepare_wait() {
            None => (-1, [None, None]),
            Some(Wait::PollAgain) => (-1, [Some(Instant::now()), None]),
            Some(Wait::Sleep { descriptor, deadline }) => (descriptor, [deadline, None]),
            Some(Wait::NoDescriptor { deadline }) => {
                pause = POLL_PAUSES[1].min(2 * pause);
                (-1, [deadline, Some(Instant::now() + pause)])
            }
        };
        let until = timers.into_iter().flatten().chain(give_up_at).min();
        if let [true, _] = ferrow_os::wait_readable([input.descriptor(), descriptor], until)? {
            input.fill();
        }
    }
}

fn parse(line: &str) -> Result<Command<Address>, String> {
    if line.is_empty() || line.starts_with('#') { Ok(Command::Sync) } else { line.parse() }
}
