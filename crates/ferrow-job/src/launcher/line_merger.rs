//! Merging the output of many ranks, a whole line at a time.

/// A longer line is forwarded in pieces.
const LINE_LIMIT_BYTES: usize = 1 << 20;

/// Untagged bytes are never changed, except that a line feed parts two ranks' unfinished lines.
pub(super) struct LineMerger {
    /// For each rank, the start of a line whose end is yet to come.
    held: Vec<Vec<u8>>,
    tagged: bool,
    /// The rank in the middle of whose line the output stands.
    unfinished: Option<usize>,
    /// Whether the last byte was a carriage return, after which a terminal writes over the tag.
    returned: bool,
    /// What is ready to be written.
    pub(super) merged: Vec<u8>,
}

impl LineMerger {
    pub(super) fn new(ranks: usize, tagged: bool) -> Self {
        let held = vec![Vec::new(); ranks];
        Self { held, tagged, unfinished: None, returned: false, merged: Vec::new() }
    }

    pub(super) fn push(&mut self, rank: usize, bytes: &[u8]) {
        if self.held[rank].ends_with(b"\r") && !bytes.starts_with(b"\n") {
            self.release(rank);
        }
        // A progress bar ends its lines with a carriage return. At the very end, one may instead
        // be half of a CR LF.
        let ends_line =
            |&(at, byte): &(usize, &u8)| *byte == b'\n' || *byte == b'\r' && at + 1 < bytes.len();
        let whole = match bytes.iter().enumerate().rfind(ends_line) {
            // With no other rank to mix with, a prompt need not wait for its line to end.
            _ if self.held.len() == 1 => bytes.len(),
            Some((at, _)) => at + 1,
            None if self.held[rank].len() + bytes.len() > LINE_LIMIT_BYTES => bytes.len(),
            None => 0,
        };
        if whole > 0 {
            self.release(rank);
            self.emit(rank, &bytes[..whole]);
        }
        self.held[rank].extend_from_slice(&bytes[whole..]);
    }

    /// Lets go of the rank's last line, finished or not.
    pub(super) fn end(&mut self, rank: usize) {
        self.release(rank);
        if self.tagged && self.unfinished == Some(rank) {
            self.finish_line();
        }
    }

    fn release(&mut self, rank: usize) {
        let held = std::mem::take(&mut self.held[rank]);
        self.emit(rank, &held);
    }

    fn finish_line(&mut self) {
        self.merged.extend(self.unfinished.take().map(|_| b'\n'));
    }

    fn emit(&mut self, rank: usize, bytes: &[u8]) {
        let tagged = self.tagged;
        for line in bytes.split_inclusive(|byte| tagged && matches!(byte, b'\n' | b'\r')) {
            let is_new = self.unfinished != Some(rank);
            if is_new {
                self.finish_line();
            }
            if tagged && (is_new || self.returned && line != b"\n") {
                self.merged.extend(format!("[{rank}] ").bytes());
            }
            self.merged.extend_from_slice(line);
            self.returned = line.ends_with(b"\r");
            self.unfinished = (!line.ends_with(b"\n")).then_some(rank);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn merge(tagged: bool, reads: &[(usize, &str)]) -> String {
        let mut lines = LineMerger::new(2, tagged);
        reads.iter().for_each(|(rank, text)| lines.push(*rank, text.as_bytes()));
        (0..2).for_each(|rank| lines.end(rank));
        String::from_utf8(lines.merged).unwrap()
    }

    #[test]
    fn lines_that_come_in_pieces_leave_whole() {
        let reads = [(0, "a"), (1, "x\r"), (0, "b\n\nc"), (1, "\ny")];
        assert_eq!(merge(false, &reads), "ab\n\nx\r\nc\ny");
        assert_eq!(merge(true, &reads), "[0] ab\n[0] \n[1] x\r\n[0] c\n[1] y\n");
    }

    #[test]
    fn a_progress_bar_is_shown_as_it_moves() {
        let reads = [(0, "\r1%"), (0, "\r2%"), (1, "x\n"), (0, "\n")];
        assert_eq!(merge(false, &reads), "\r1%\r\nx\n2%\n");
        let reads = [(0, "1%\r"), (0, "2%\r"), (1, "x\n")];
        assert_eq!(merge(false, &reads), "1%\r\nx\n2%\r");
    }

    #[test]
    fn the_tag_follows_each_carriage_return_that_no_line_feed_does_wherever_reads_end() {
        let text = b"\r1%\r2%\r\ndone\r";
        for (ranks, read_bytes) in (1..=text.len()).flat_map(|bytes| [(1, bytes), (2, bytes)]) {
            let mut lines = LineMerger::new(ranks, true);
            text.chunks(read_bytes).for_each(|read| lines.push(0, read));
            lines.end(0);
            let merged = String::from_utf8(lines.merged).unwrap();
            assert_eq!(merged, "[0] \r[0] 1%\r[0] 2%\r\n[0] done\r\n", "reads of {read_bytes}");
        }
        let reads = [(0, "1%\r2%"), (1, "x\n"), (0, "\n")];
        assert_eq!(merge(true, &reads), "[0] 1%\r\n[1] x\n[0] 2%\n");
    }

    #[test]
    fn a_line_past_the_limit_is_cut_only_if_another_comes_between() {
        let long = "a".repeat(LINE_LIMIT_BYTES + 1);
        assert!(merge(true, &[(0, &long), (0, "b\n")]) == format!("[0] {long}b\n"));
        let merged = merge(true, &[(0, &long), (1, "x\n"), (0, "b\n")]);
        assert!(merged == format!("[0] {long}\n[1] x\n[0] b\n"));
    }
}
