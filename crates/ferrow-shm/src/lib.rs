//! Shared memory with one writer and any number of readers, who need no lock and no system call.
//!
//! ```
//! use ferrow_shm::{Segment, SegmentWriter};
//!
//! let mut writer = SegmentWriter::create(4096)?;
//! // Another process would get this descriptor over a unix socket.
//! let reader = Segment::open(writer.descriptor())?;
//! let offset = writer.end();
//! assert_eq!(reader.get(offset, 3), None);
//! writer.append(b"row");
//! assert_eq!(reader.get(offset, 3), Some(&b"row"[..]));
//! # Ok::<(), std::io::Error>(())
//! ```
//!
//! A [`Segment`] holds bytes, and an [`Index`] maps numbers to numbers. Each is a memfd that its
//! writer maps and then seals, so that nobody else can write it and nobody can resize it. The
//! kernel frees it with its last mapping or descriptor, however the processes end.
//!
//! Seals protect the writer from its readers. Readers trust the writer to use this crate, and so
//! never to change a byte that it has published.
//!
//! A [`RingWriter`] sends packets to a [`RingReader`], which trusts it with nothing. Beside a ring, a
//! [`Lender`] hands the buffers of a [`LoanPool`] to a [`Borrower`] without copying them.

mod counters;
mod index;
mod loan;
mod mapping;
mod prefetch;
mod private;
mod ring;
mod scatter;
mod segment;
mod staging;
mod volatile;

pub use counters::Counters;
pub use index::{Index, IndexState, IndexWriter, slot_order};
pub use loan::{Borrowed, Borrower, Lender, LentRange, LoanPool, Notice};
pub use mapping::{HUGE_PAGE_BYTES, page_bytes};
pub use prefetch::{CACHE_LINE_BYTES, prefetch};
pub use private::PrivateBytes;
#[cfg(any(test, fuzzing))]
pub use ring::fuzz;
pub use ring::{RingReader, RingWriter};
pub use scatter::ScatterReader;
pub use segment::{Preallocator, Segment, SegmentWriter};
pub use staging::{Staging, StagingWriter};
pub use volatile::VolatileSlice;
