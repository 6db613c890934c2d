//! Reading a cache in place, and keeping up with it as it grows or its server restarts.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrow_shm::{IndexState, Segment};

use super::counts::ReadCounts;
use super::sink::Sink;
use crate::client::connection::{Handle, unexpected_reply};
use crate::format::index::RowIndex;
use crate::format::lookahead::Lookahead;
use crate::format::sequence::Sequence;
use crate::format::spilled::{Scratch, SpilledRows};
use crate::format::view::{Place, View};
use crate::model::{Error, Result};
use crate::protocol::{Operation, Reply};

/// The clock is read once in this many rows, and the server gets a report at most this often.
const REPORT_ROWS: usize = 1024;
const REPORT_INTERVAL: Duration = Duration::from_secs(1);

/// One thread's mappings of a cache.
pub(super) struct Mapping {
    view: View,
    /// As it was when the view was made.
    sequence: Sequence,
    /// The server's run that the view is of, and the connection on which that was last known.
    run: u64,
    connection: u64,
    scratch: Scratch,
    counts: ReadCounts,
    /// How many rows were asked for since the clock was read.
    untimed_rows: usize,
    reported: Instant,
    /// Last, so that the memory is unmapped before the server is told.
    handle: Arc<Handle>,
}

/// Why a pass over the ids stopped at one of them.
enum Stop {
    /// The row is in a segment, or has a layout, that is newer than the view.
    Unmapped,
    Damaged,
}

impl Mapping {
    /// The mappings of `handle`, which are added to `all` if need be.
    #[inline]
    pub(super) fn get_or_map<'a>(
        all: &'a mut Vec<Self>,
        handle: &Arc<Handle>,
    ) -> Result<&'a mut Self> {
        let position = all.iter().position(|mapped| mapped.is_of(handle)).unwrap_or(all.len());
        if position == all.len() {
            all.push(Self::new(handle)?);
        }
        Ok(&mut all[position])
    }

    #[inline]
    pub(super) fn is_of(&self, handle: &Arc<Handle>) -> bool {
        Arc::ptr_eq(&self.handle, handle)
    }

    #[cold]
    fn new(handle: &Arc<Handle>) -> Result<Self> {
        let (view, sequence, run) = map(handle, None)?;
        Ok(Self {
            view,
            sequence,
            run,
            connection: handle.connection_number(),
            scratch: Scratch::default(),
            counts: ReadCounts::of(handle)?,
            untimed_rows: 0,
            reported: Instant::now(),
            handle: handle.clone(),
        })
    }

    /// The view, brought up to date if the server can be reached.
    #[inline]
    pub(super) fn current(&mut self) -> Result<&View> {
        if self.view.index.state() != IndexState::Live
            || self.connection != self.handle.connection_number()
        {
            self.catch_up()?;
        }
        Ok(&self.view)
    }

    /// Shows `sink` the row of each id, or that it is missing.
    #[inline]
    pub(super) fn visit<V: Sink>(&mut self, ids: &[u64], sink: &mut V) -> Result<(), V::Error> {
        self.current()?;
        self.counts.notice_fork();
        let outcome = self.visit_counting(ids, sink);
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
        self.counts.is_empty() || self.counts.report(&self.handle)
    }

    #[inline]
    fn visit_counting<V: Sink>(&mut self, ids: &[u64], sink: &mut V) -> Result<(), V::Error> {
        let (mut done, mut remapped_at) = (sink.take_first(&self.view, &self.sequence, ids), None);
        self.counts.hits += done as u64;
        while let Some((position, stop)) = self.pass(&ids[done..], sink)? {
            done += position;
            match stop {
                Stop::Unmapped if remapped_at.replace(done) == Some(done) => {
                    return Err(Error::Protocol("the index points outside the rows".into()).into());
                }
                Stop::Unmapped => self.remap()?,
                Stop::Damaged => {
                    // It is a miss here whether or not the server hears of it.
                    _ = self.handle.execute(Operation::Verify { id: ids[done] });
                    self.counts.misses += 1;
                    sink.piece(ids[done], None)?;
                    done += 1;
                }
            }
        }
        Ok(())
    }

    #[inline]
    fn pass<V: Sink>(
        &mut self,
        ids: &[u64],
        sink: &mut V,
    ) -> Result<Option<(usize, Stop)>, V::Error> {
        let view = &self.view;
        // Behind `zip` and `enumerate` the look-ahead is not inlined.
        let mut places = Lookahead::new(view, ids);
        for (position, &id) in ids.iter().enumerate() {
            let Some(place) = places.next().flatten() else {
                self.counts.misses += 1;
                sink.piece(id, None)?;
                continue;
            };
            if let Some(record) = view.read(place) {
                sink.record(id, (&self.handle, view), record)?;
            } else if let Some(stop) = from_disk(view, id, place, &mut self.scratch, sink)? {
                return Ok(Some((position, stop)));
            }
            self.counts.hits += 1;
        }
        Ok(None)
    }

    #[cold]
    fn catch_up(&mut self) -> Result<()> {
        if self.view.index.state() == IndexState::Dropped {
            return Err(Error::Dropped(self.handle.key().clone()));
        }
        let connection = self.handle.connection_number();
        match self.remap() {
            // Only the server that the view is from can take its rows away.
            Err(dropped @ Error::Dropped(_))
                if self.handle.server.numbered(connection).is_some() =>
            {
                Err(dropped)
            }
            _ => Ok(()),
        }
    }

    fn remap(&mut self) -> Result<()> {
        let mapped = map(&self.handle, Some((&self.view, self.run)));
        self.connection = self.handle.connection_number();
        let mapped = mapped?;
        if mapped.2 != self.run {
            let fresh = ReadCounts::of(&self.handle)?;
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
            if !self.counts.report(&self.handle) && self.remap().is_ok() {
                self.report();
            }
            self.reported = Instant::now();
        }
    }
}

impl Clone for Mapping {
    fn clone(&self) -> Self {
        Self {
            view: self.view.clone(),
            sequence: self.sequence.clone(),
            scratch: Scratch::default(),
            counts: self.counts.clone(),
            handle: self.handle.clone(),
            untimed_rows: 0,
            reported: Instant::now(),
            ..*self
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        self.report();
    }
}

fn from_disk<V: Sink>(
    view: &View,
    id: u64,
    place: Place,
    scratch: &mut Scratch,
    sink: &mut V,
) -> Result<Option<Stop>, V::Error> {
    let (Some(offset), Some(spilled), Some(common)) =
        (place.disk_offset(), &view.spilled, &view.common)
    else {
        return Ok(Some(Stop::Unmapped));
    };
    let mut read_into = |out: &mut [u8]| spilled.read_into(id, offset, out, scratch);
    if !place.has_preamble() && sink.fill(common, common.row_bytes(), &mut read_into) {
        return Ok(None);
    }
    match view.read_spilled(id, place, scratch) {
        Some(row) => sink.piece(id, Some(row.into())).map(|()| None),
        None => Ok(Some(Stop::Damaged)),
    }
}

/// Maps the index, and every segment that is not `known` from the same run of the server.
fn map(handle: &Handle, known: Option<(&View, u64)>) -> Result<(View, Sequence, u64)> {
    let (mut segments, mut run) =
        known.map_or((vec![], 0), |(view, run)| (view.segments.clone(), run));
    loop {
        let request = Operation::Map { run, segments: segments.len() as u32 };
        let (Reply::Mapped(mapped), message) = handle.call(request)? else {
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
            let index = RowIndex::open(index, mapped.index_is_on_disk);
            let index = index.map_err(Error::io("map a cache's index"))?;
            let spilled = spilled.first().map(OwnedFd::try_clone).transpose();
            let spilled = spilled.map_err(Error::io("open a cache's rows on disk"))?;
            let spilled = spilled.map(|file| SpilledRows::new(file, handle.info.generation));
            let view = View { index, segments, common: mapped.common, spilled };
            return Ok((view, mapped.sequence, run));
        } else if more.is_empty() {
            return Err(unexpected_reply());
        }
    }
}
