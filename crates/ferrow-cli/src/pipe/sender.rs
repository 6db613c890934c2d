//! `ferrow pipe connect`.

use std::io;
use std::sync::mpsc::Receiver;

use anyhow::{Context, Result, bail};
use ferrow::{Bytes, ConnectionId, Event, Message, Outcome, SendError, Token, Transport};

use super::{CHUNK_BYTES, DATA, END, FAILED, HELLO, WRITTEN, stdio};
use crate::interrupt::Interrupt;
use crate::output;
use crate::peers::{CLOSE_TIMEOUT, Connect, close};

pub(super) fn run(flags: &Connect, interrupt: &Interrupt) -> Result<()> {
    let mut transport = flags.transport(CHUNK_BYTES)?;
    let id = transport.connect(&flags.address, &flags.options().with_payload(HELLO))?;
    let mut sender = Sender { id, input: None, next: None, read: 0, acknowledged: 0, ended: false };
    let outcome = sender.run(&mut *transport, flags, interrupt);
    close(&mut *transport, id, CLOSE_TIMEOUT, interrupt);
    if sender.input.is_none() {
        return outcome;
    }
    let acknowledged = output::count(sender.acknowledged, "byte");
    outcome.with_context(|| {
        format!("the pipe to {} failed with {acknowledged} acknowledged", flags.address)
    })
}

struct Sender {
    id: ConnectionId,
    /// No input is taken before the connection is open.
    input: Option<Receiver<io::Result<Bytes>>>,
    /// The message for which the transport had no room.
    next: Option<Message>,
    /// Bytes of input. A message's token is this count at its end.
    read: u64,
    acknowledged: u64,
    ended: bool,
}

impl Sender {
    fn run(
        &mut self,
        transport: &mut dyn Transport,
        flags: &Connect,
        interrupt: &Interrupt,
    ) -> Result<()> {
        loop {
            for event in interrupt.poll(transport)? {
                match event {
                    Event::Connected { .. } => {
                        self.input = Some(stdio::read_input(interrupt.sleeper.waker())?);
                    }
                    Event::Completed { token, outcome: Outcome::Acknowledged, .. } => {
                        self.acknowledged = token.0;
                    }
                    Event::Message { message, .. } => return self.reply(&message),
                    Event::Ended { reason, .. } if self.input.is_none() => {
                        return Err(flags.failure(&reason));
                    }
                    Event::Ended { reason, .. } => bail!(reason),
                    _ => {}
                }
            }
            self.send_input(transport)?;
        }
    }

    /// Sends until the input has nothing ready, or the transport no room.
    fn send_input(&mut self, transport: &mut dyn Transport) -> Result<()> {
        while let Some(message) = self.next_message()? {
            match transport.send_owned(self.id, &message, Some(Token(self.read))) {
                Ok(()) => self.ended = message.tag() == END,
                // An event follows either, and says what became of the connection.
                Err(SendError::Full | SendError::Closed) => {
                    self.next = Some(message);
                    break;
                }
                Err(error) => bail!(error),
            }
        }
        transport.flush();
        Ok(())
    }

    fn next_message(&mut self) -> Result<Option<Message>> {
        if self.next.is_none()
            && let Some(Ok(chunk)) = self.input.as_ref().map(Receiver::try_recv)
        {
            let chunk = chunk.context("cannot read standard input")?;
            self.read += chunk.len() as u64;
            let tag = if chunk.is_empty() { END } else { DATA };
            self.next = Some(Message::new(chunk).with_tag(tag));
        }
        Ok(self.next.take())
    }

    fn reply(&self, message: &Message) -> Result<()> {
        match message.tag() {
            WRITTEN if self.ended => Ok(()),
            FAILED => bail!("the listener says: {}", String::from_utf8_lossy(message.payload())),
            _ => bail!("the listener does not answer as a pipe does"),
        }
    }
}
