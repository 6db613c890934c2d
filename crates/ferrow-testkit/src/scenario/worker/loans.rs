//! Loans, and the payloads that a worker holds. Each is checked again when it is let go of.

use std::collections::{BTreeMap, VecDeque};

use ferrow_core::{Message, Token};

use super::{Worker, content};
use crate::scenario::text::{Fill, Label, Number};

/// How many of the latest messages are held unasked, so that later ones could overwrite them.
const RECENT_MESSAGES: usize = 4;

#[derive(Default)]
pub(super) struct Held {
    recent: VecDeque<Message>,
    /// What the script has asked for, with the connection that brought it unless it is a loan of
    /// the worker's own.
    asked: BTreeMap<Number, (Option<Label>, Message)>,
}

fn check_all(messages: impl IntoIterator<Item = Message>) -> Result<(), String> {
    let checked = messages.into_iter().map(|message| content::open(&message).map(drop));
    checked.fold(Ok(()), Result::and).map_err(|it| format!("a held payload has changed: {it}"))
}

impl Held {
    /// Holds `message` until it is released if it came `on` such a connection, or else briefly.
    pub(super) fn add(&mut self, on: Option<Label>, message: Message) -> Result<(), String> {
        match on {
            Some(_) => _ = self.asked.insert(message.tag() as Number, (on, message)),
            None => self.recent.push_back(message),
        }
        check_all(self.recent.drain(..self.recent.len().saturating_sub(RECENT_MESSAGES)))
    }

    pub(super) fn drop_one(&mut self, number: Number) -> Result<(), String> {
        check_all([self.asked.remove(&number).ok_or_else(|| not_held(number))?.1])
    }

    pub(super) fn release(&mut self, label: Label) -> Result<(), String> {
        let released = self.asked.extract_if(.., |_, (on, _)| *on == Some(label));
        check_all(released.map(|(_, (_, message))| message))
    }

    pub(super) fn release_all(&mut self) -> Result<(), String> {
        let Self { recent, asked } = std::mem::take(self);
        check_all(asked.into_values().map(|(_, message)| message).chain(recent))
    }
}

fn not_held(number: Number) -> String {
    format!("payload {number} is not held")
}

impl Worker {
    /// The message of that number, as a loan or a slice of one.
    pub(super) fn lend(&mut self, fill: Fill) -> Result<Message, String> {
        let Fill { number, offset, bytes } = fill;
        let mut loan = self.transport.loan(offset + bytes).map_err(|error| error.to_string())?;
        if loan.len() != offset + bytes {
            return Err(format!("loan {number} has {} bytes, not {}", loan.len(), offset + bytes));
        }
        loan[offset..].copy_from_slice(&content::pattern(number, bytes));
        Ok(content::lent(number, ferrow_core::Bytes::from(loan).slice(offset..)))
    }

    pub(super) fn hold_loan(&mut self, fill: Fill) -> Result<(), String> {
        let message = self.lend(fill)?;
        self.held.asked.insert(fill.number, (None, message));
        Ok(())
    }

    /// Sends the payload that is held as `of`, without a copy, as the message `number`.
    pub(super) fn forward(
        &mut self,
        label: Label,
        number: Number,
        of: Number,
    ) -> Result<(), String> {
        let (_, held) = self.held.asked.get(&of).ok_or_else(|| not_held(of))?;
        let message = content::forwarded(number, held);
        self.send(label, &message, true, Some(Token(number.into()))).map(drop)
    }
}
