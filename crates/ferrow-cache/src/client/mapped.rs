//! Reading a cache in place, and keeping up with it as it grows or its server restarts.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrow_shm::{Index, IndexState, Segment};

use super::attachment::Attachment;
use super::line::unexpected_reply;
use super::read_counts::ReadCounts;
use super::visitors::Visitor;
use crate::Error;
use crate::format::lookahead::Lookahead;
use crate::format::sequence::Sequence;
use crate::format::spilled::{Scratch, SpilledRows};
use crate::format::view::{Place, View};
use crate::protocol::{Operation, Reply};

/// The clock is read once in this many rows, and the server gets a report at most this often.
const REPORT_ROWS: usize = 1024;
const REPORT_INTERVAL: Duration = Duration::from_secs(1);

/// One thread's mappings of a cache.
pub(super) struct Mapped {
    view: View,
    /// As it was when the view was made.
    sequence: Sequence,
    /// The server's run that the view is of, and the connection on which that was last known.
    run: u64,
    line: u64,
    scratch: Scratch,
    counts: ReadCounts,
    /// How many rows were asked for since the clock was read.
    untimed_rows: usize,
    reported: Instant,
    /// Last, so that the memory is unmapped before the server is told.
    attachment: Arc<Attachment>,
}

/// Why a pass over the ids stopped at one of them.
enum Obstacle {
    /// The row is in a segment, or has a layout, that is newer than the view.
    Unmapped,
    Damaged,
}

impl Mapped {
    /// The mappings of `attachment`, which are added to `all` if need be.
    #[inline]
    pub(super) fn among<'a>(
        all: &'a mut Vec<Self>,
        attachment: &Arc<Attachment>,
    ) -> Result<&'a mut Self, Error> {
        let position = all.iter().position(|mapped| mapped.is_of(attachment)).unwrap_or(all.len());
        if position == all.len() {
            all.push(Self::new(attachment)?);
        }
        Ok(&mut all[position])
    }

    #[inline]
    pub(super) fn is_of(&self, attachment: &Arc<Attachment>) -> bool {
        Arc::ptr_eq(&self.attachment, attachment)
    }

    #[cold]
    fn new(attachment: &Arc<Attachment>) -> Result<Self, Error> {
        let (mapped, line) = (map(attachment, None)?, attachment.line_number());
        Ok(Self::over(attachment, mapped, line, ReadCounts::of(attachment)?))
    }

    fn over(
        attachment: &Arc<Attachment>,
        (view, sequence, run): (View, Sequence, u64),
        line: u64,
        counts: ReadCounts,
    ) -> Self {
        let (attachment, scratch, reported) =
            (attachment.clone(), Scratch::default(), Instant::now());
        Self { view, sequence, run, line, scratch, counts, untimed_rows: 0, reported, attachment }
    }

    /// The view, brought up to date if the server can be reached.
    #[inline]
    pub(super) fn current(&mut self) -> Result<&View, Error> {
        if self.view.index.state() != IndexState::Live || self.line != self.attachment.line_number()
        {
            self.catch_up()?;
        }
        Ok(&self.view)
    }

    /// Shows `visitor` the row of each id, or that it is missing.
    #[inline]
    pub(super) fn visit<V: Visitor>(
        &mut self,
        ids: &[u64],
        visitor: &mut V,
    ) -> Result<(), V::Error> {
        self.current()?;
        self.counts.notice_fork();
        let outcome = self.visit_counting(ids, visitor);
        self.counts.publish();
        self.untimed_rows += ids.len();
        if self.untimed_rows >= REPORT_ROWS && outcome.is_ok() {
            self.report_if_due();
        }
        outcome
    }

    /// Tells the server any counts that it lacks, if it knows this cache's handle. Says whether it
    /// has them all.
    pub(super) fn report(&mut self) -> bool {
        self.counts.is_empty() || self.counts.report(&self.attachment)
    }

    #[inline]
    fn visit_counting<V: Visitor>(&mut self, ids: &[u64], visitor: &mut V) -> Result<(), V::Error> {
        let (mut done, mut remapped_at) =
            (visitor.take_first(&self.view, &self.sequence, ids), None);
        self.counts.hits += done as u64;
        while let Some((position, obstacle)) = self.pass(&ids[done..], visitor)? {
            done += position;
            match obstacle {
                Obstacle::Unmapped if remapped_at.replace(done) == Some(done) => {
                    return Err(Error::Protocol("the index points outside the rows".into()).into());
                }
                Obstacle::Unmapped => self.remap()?,
                Obstacle::Damaged => {
                    // It is a miss here whether or not the server hears of it.
                    _ = self.attachment.order(Operation::Verify { id: ids[done] }, &[]);
                    self.counts.misses += 1;
                    visitor.piece(ids[done], None)?;
                    done += 1;
                }
            }
        }
        Ok(())
    }

    #[inline]
    fn pass<V: Visitor>(
        &mut self,
        ids: &[u64],
        visitor: &mut V,
    ) -> Result<Option<(usize, Obstacle)>, V::Error> {
        let view = &self.view;
        // Behind `zip` and `enumerate` the look-ahead is not inlined.
        let mut places = Lookahead::new(view, ids);
        for (position, &id) in ids.iter().enumerate() {
            let Some(place) = places.next().flatten() else {
                self.counts.misses += 1;
                visitor.piece(id, None)?;
                continue;
            };
            if let Some(record) = view.read(place) {
                visitor.record(id, (&self.attachment, view), record)?;
            } else if let Some(obstacle) = from_disk(view, id, place, &mut self.scratch, visitor)? {
                return Ok(Some((position, obstacle)));
            }
            self.counts.hits += 1;
        }
        Ok(None)
    }

    #[cold]
    fn catch_up(&mut self) -> Result<(), Error> {
        if self.view.index.state() == IndexState::Dropped {
            return Err(Error::Dropped(self.attachment.key().clone()));
        }
        let line = self.attachment.line_number();
        match self.remap() {
            // Only the server that the view is from can take its rows away.
            Err(dropped @ Error::Dropped(_))
                if self.attachment.link.line_numbered(line).is_some() =>
            {
                Err(dropped)
            }
            _ => Ok(()),
        }
    }

    fn remap(&mut self) -> Result<(), Error> {
        let mapped = map(&self.attachment, Some((&self.view, self.run)));
        self.line = self.attachment.line_number();
        let mapped = mapped?;
        if mapped.2 != self.run {
            let fresh = ReadCounts::of(&self.attachment)?;
            self.report();
            self.counts = fresh;
        }
        (self.view, self.sequence, self.run) = mapped;
        Ok(())
    }

    /// This is also when a reader that asks for nothing finds its server after a fork or restart.
    #[cold]
    fn report_if_due(&mut self) {
        self.untimed_rows = 0;
        if self.reported.elapsed() >= REPORT_INTERVAL {
            if !self.counts.report(&self.attachment) && self.remap().is_ok() {
                self.report();
            }
            self.reported = Instant::now();
        }
    }
}

impl Clone for Mapped {
    fn clone(&self) -> Self {
        Self::over(
            &self.attachment,
            (self.view.clone(), self.sequence.clone(), self.run),
            self.line,
            self.counts.clone(),
        )
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        self.report();
    }
}

fn from_disk<V: Visitor>(
    view: &View,
    id: u64,
    place: Place,
    scratch: &mut Scratch,
    visitor: &mut V,
) -> Result<Option<Obstacle>, V::Error> {
    let (Some(offset), Some(spilled), Some(common)) =
        (place.disk_offset(), &view.spilled, &view.common)
    else {
        return Ok(Some(Obstacle::Unmapped));
    };
    let mut read_into = |out: &mut [u8]| spilled.read_into(id, offset, out, scratch);
    if !place.has_preamble() && visitor.fill(common, common.row_bytes(), &mut read_into) {
        return Ok(None);
    }
    match view.read_spilled(id, place, scratch) {
        Some(row) => visitor.piece(id, Some(row.into())).map(|()| None),
        None => Ok(Some(Obstacle::Damaged)),
    }
}

/// Maps the index, and every segment that is not `known` from the same run of the server.
fn map(
    attachment: &Attachment,
    known: Option<(&View, u64)>,
) -> Result<(View, Sequence, u64), Error> {
    let (mut segments, mut run) =
        known.map_or((vec![], 0), |(view, run)| (view.segments.clone(), run));
    loop {
        let request = Operation::Map { run, segments: segments.len() as u32 };
        let (Reply::Mapped(mapped), message) = attachment.call(request, &[])? else {
            return Err(unexpected_reply());
        };
        let split = message.descriptors().split_at_checked(1 + usize::from(mapped.spills));
        let Some(([index, spilled @ ..], more)) = split else { return Err(unexpected_reply()) };
        run = mapped.run;
        segments.truncate(mapped.first_segment as usize);
        for segment in more {
            segments.push(Segment::open(segment.as_fd()).map_err(Error::io("map a cache's rows"))?);
        }
        if segments.len() >= mapped.segments as usize {
            let open = if mapped.index_is_on_disk { Index::open_on_disk } else { Index::open };
            let index = open(index.as_fd()).map_err(Error::io("map a cache's index"))?;
            let spilled = spilled.first().map(OwnedFd::try_clone).transpose();
            let spilled = spilled.map_err(Error::io("open a cache's rows on disk"))?;
            let spilled = spilled.map(|file| SpilledRows::new(file, attachment.info.generation));
            return Ok((
                View { index, segments, common: mapped.common, spilled },
                mapped.sequence,
                run,
            ));
        } else if more.is_empty() {
            return Err(unexpected_reply());
        }
    }
}
