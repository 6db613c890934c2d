//! `ferrow pipe listen`.

use std::io;
use std::sync::mpsc::{Receiver, Sender, TryRecvError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use ferrow::{Bytes, ConnectionId, Event, Message, Transport, Wait};

use super::{CHUNK_BYTES, DATA, END, FAILED, HELLO, WRITTEN, reject, stdio};
use crate::interrupt::Interrupt;
use crate::peers::{Listen, close};
use crate::{failure, output};

/// With this much unwritten, the connector gets no more credit.
const PAUSE_AT_BYTES: u64 = 1 << 20;

pub(super) fn run(flags: &Listen, interrupt: &Interrupt) -> Result<()> {
    let (mut transport, address) = flags.start(CHUNK_BYTES)?;
    output::note(format_args!("listening on {address}"));
    let (chunks, writes) = stdio::write_output(interrupt.sleeper.waker())?;
    let mut sink = Sink { id: None, chunks, writes, received: 0, written: 0, ended: false };

    let outcome = sink.run(&mut *transport, interrupt);
    if let Some(id) = sink.id {
        let reply = match &outcome {
            Ok(()) => Message::default().with_tag(WRITTEN),
            Err(error) => Message::new(failure::describe(error)).with_tag(FAILED),
        };
        _ = transport.send_owned(id, &reply, None);
        close(&mut *transport, id, flags.peer.timeout, interrupt);
    }
    drop(transport);
    sink.drain(flags.peer.timeout, interrupt);
    let written = output::count(sink.written, "byte");
    outcome.with_context(|| format!("the pipe failed with {written} written"))
}

struct Sink {
    id: Option<ConnectionId>,
    chunks: Sender<Bytes>,
    writes: Receiver<io::Result<usize>>,
    received: u64,
    written: u64,
    ended: bool,
}

impl Sink {
    fn run(&mut self, transport: &mut dyn Transport, interrupt: &Interrupt) -> Result<()> {
        while !self.ended || self.written < self.received {
            for event in interrupt.poll(transport)? {
                self.handle(transport, event)?;
            }
            for count in self.writes.try_iter() {
                self.written += count.context("cannot write to standard output")? as u64;
            }
            if let Some(id) = self.id {
                _ = transport.set_paused(id, self.received - self.written >= PAUSE_AT_BYTES);
            }
        }
        Ok(())
    }

    fn handle(&mut self, transport: &mut dyn Transport, event: Event) -> Result<()> {
        match event {
            Event::Requested { connection, payload } if self.id.is_none() && payload == HELLO => {
                self.id = transport.accept(connection).ok().map(|()| connection);
            }
            Event::Message { message, .. } => match message.tag() {
                DATA if !self.ended => {
                    self.received += message.payload().len() as u64;
                    // If the thread has gone, its error waits in `writes`.
                    _ = self.chunks.send(message.payload().clone());
                }
                END => self.ended = true,
                _ => bail!("the connector does not send as a pipe does"),
            },
            Event::Ended { connection, reason, .. } if Some(connection) == self.id => bail!(reason),
            _ => reject(transport, &event),
        }
        Ok(())
    }

    /// After a failure, writes what was acknowledged, unless the output stalls for `timeout`.
    fn drain(&mut self, timeout: Duration, interrupt: &Interrupt) {
        let mut deadline = Instant::now() + timeout;
        while self.written < self.received && Instant::now() < deadline {
            match self.writes.try_recv() {
                Ok(Ok(count)) => {
                    self.written += count as u64;
                    deadline = Instant::now() + timeout;
                }
                Err(TryRecvError::Empty) if interrupt.check().is_ok() => {
                    interrupt.sleeper.sleep(Wait::NoDescriptor { deadline: None }, None);
                }
                _ => break,
            }
        }
    }
}
