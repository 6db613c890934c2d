//! Joins a transport to a program's own mio loop, beside another source of work.
//!
//! A thread writes lines into a pipe. The loop sends each through a connection, and prints it as
//! it arrives at the other end. Run it with `cargo run -p ferrow-socket --example mio_loop`.

use std::error::Error;
use std::io::{self, Read, Write};
use std::time::{Duration, Instant};

use ferrow_core::{ConnectOptions, EndReason, Event, Transport, Wait};
use ferrow_socket::SocketTransport;
use mio::unix::{SourceFd, pipe};
use mio::{Events, Interest, Poll, Token};

const TRANSPORT: Token = Token(0);
const PIPE: Token = Token(1);

fn main() -> Result<(), Box<dyn Error>> {
    let mut transport = SocketTransport::new()?;
    let address = transport.listen(&"tcp://127.0.0.1:0".parse()?)?;
    let outgoing = transport.connect(&address, &ConnectOptions::default())?;

    let mut poll = Poll::new()?;
    let (mut writer, mut reader) = pipe::new()?;
    poll.registry().register(&mut reader, PIPE, Interest::READABLE)?;
    std::thread::spawn(move || (1..=3).try_for_each(|number| writeln!(writer, "line {number}")));

    let (mut ready, mut events, mut registered) = (Events::with_capacity(8), Vec::new(), false);
    loop {
        // Ask just before every sleep: it writes what is queued, and says how long is safe.
        let deadline = match transport.prepare_wait() {
            Wait::PollAgain => Some(Instant::now()),
            Wait::NoDescriptor { .. } => Some(Instant::now() + Duration::from_millis(1)),
            Wait::Sleep { descriptor, deadline } => {
                if !std::mem::replace(&mut registered, true) {
                    poll.registry().register(
                        &mut SourceFd(&descriptor),
                        TRANSPORT,
                        Interest::READABLE,
                    )?;
                }
                deadline
            }
        };
        poll.poll(&mut ready, deadline.map(|at| at.saturating_duration_since(Instant::now())))?;

        if ready.iter().any(|event| event.token() == PIPE) {
            let mut text = Vec::new();
            let read = reader.read_to_end(&mut text);
            transport.send(outgoing, (&text).into(), None)?;
            match read {
                Ok(_) => {
                    poll.registry().deregister(&mut reader)?;
                    transport.close(outgoing, Duration::from_secs(5))?;
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) => return Err(error.into()),
            }
        }

        transport.poll(&mut events);
        for event in events.drain(..) {
            match event {
                Event::Requested { connection, .. } => transport.accept(connection)?,
                Event::Message { message, .. } => io::stdout().write_all(message.payload())?,
                Event::Ended { reason: EndReason::PeerClosed, .. } => return Ok(()),
                Event::Ended { reason, .. } => return Err(reason.into()),
                _ => {}
            }
        }
    }
}

#[test]
fn the_loop_runs_to_an_orderly_close() {
    main().unwrap();
}
