use std::fs::File;
use std::io::{ErrorKind, Read};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};

/// The longest line. It holds an address with the longest path.
const MAX_LINE_BYTES: usize = 8 << 10;

/// Cuts a pipe into lines, for a caller that sleeps on other descriptors too.
pub(crate) struct Lines {
    /// `None` once the end has been read.
    source: Option<File>,
    buffer: Vec<u8>,
    is_skipping: bool,
}

impl Lines {
    pub(crate) fn new(source: OwnedFd) -> Self {
        Self { source: Some(source.into()), buffer: Vec::new(), is_skipping: false }
    }

    /// What to sleep on. It is -1, which poll(2) skips, while there is no use in reading.
    pub(crate) fn descriptor(&self) -> RawFd {
        let source = self.source.as_ref().filter(|_| self.buffer.len() <= 8 * MAX_LINE_BYTES);
        source.map_or(-1, File::as_raw_fd)
    }

    /// Whether the end has been read. Lines may still be waiting.
    pub(crate) fn has_ended(&self) -> bool {
        self.source.is_none()
    }

    /// Reads once, when the descriptor is readable.
    pub(crate) fn fill(&mut self) {
        let mut chunk = [0; MAX_LINE_BYTES];
        match self.source.as_mut().map(|source| source.read(&mut chunk)) {
            Some(Ok(count @ 1..)) => self.buffer.extend_from_slice(&chunk[..count]),
            Some(Err(error)) if error.kind() == ErrorKind::Interrupted => {}
            _ => self.source = None,
        }
    }

    /// The next whole line, or what is wrong with it.
    pub(crate) fn next(&mut self) -> Option<Result<String, String>> {
        let is_last = self.has_ended() && (self.is_skipping || !self.buffer.is_empty());
        let end = self.buffer.iter().position(|byte| *byte == b'\n').map(|at| at + 1);
        let Some(end) = end.or(is_last.then_some(self.buffer.len())) else {
            if self.buffer.len() > MAX_LINE_BYTES {
                self.buffer.clear();
                self.is_skipping = true;
            }
            return None;
        };
        let line = String::from_utf8(self.buffer.drain(..end).collect());
        Some(match line {
            _ if std::mem::take(&mut self.is_skipping) || end > MAX_LINE_BYTES => {
                Err(format!("the line is longer than {MAX_LINE_BYTES} bytes"))
            }
            Ok(line) => Ok(line.trim_start_matches('\u{feff}').trim().into()),
            Err(_) => Err("the line is not UTF-8".into()),
        })
    }
}
