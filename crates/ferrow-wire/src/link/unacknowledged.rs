use std::collections::VecDeque;

/// Counts the bytes of some of the messages in a sequence, until they are acknowledged.
#[derive(Debug, Default)]
pub(crate) struct Unacknowledged {
    /// Each message's end, and its length.
    messages: VecDeque<(u64, u64)>,
    bytes: u64,
}

impl Unacknowledged {
    #[inline]
    pub(crate) fn bytes(&self) -> u64 {
        self.bytes
    }

    pub(crate) fn push(&mut self, end: u64, bytes: u64) {
        self.messages.push_back((end, bytes));
        self.bytes += bytes;
    }

    /// Forgets the messages that end at or before `offset`.
    #[inline]
    pub(crate) fn settle(&mut self, offset: u64) {
        while let Some((_, bytes)) = self.messages.pop_front_if(|(end, _)| *end <= offset) {
            self.bytes -= bytes;
        }
    }
}
