//! What a reader can and cannot do with a writer's descriptor.

use std::collections::HashMap;
use std::fs::File;
use std::io::Write;
use std::num::{NonZeroU64, NonZeroUsize};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;

use ferrow_shm::{HUGE_PAGE_BYTES, Index, IndexState, IndexWriter, Segment, SegmentWriter};
use nix::fcntl::{FallocateFlags, fallocate};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::mman::{MapFlags, ProtFlags, mmap};

fn file_of(writer: &SegmentWriter) -> File {
    writer.descriptor().try_clone_to_owned().unwrap().into()
}

#[test]
fn a_reader_cannot_change_a_segment() {
    let writer = SegmentWriter::create(1 << 16).unwrap();
    let mut file = file_of(&writer);
    assert!(file.write(b"x").is_err());
    assert!(file.set_len(0).is_err());
    assert!(file.set_len(1 << 20).is_err());
    let punch = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
    assert!(fallocate(&file, punch, 0, 4096).is_err());
    let (length, access) = (NonZeroUsize::MIN, ProtFlags::PROT_WRITE);
    // SAFETY: the kernel chooses the address.
    assert!(unsafe { mmap(None, length, access, MapFlags::MAP_SHARED, &file, 0) }.is_err());
}

#[test]
fn only_published_bytes_can_be_read_and_they_outlive_the_writer() {
    let mut writer = SegmentWriter::create(4096).unwrap();
    let reader = Segment::open(writer.descriptor()).unwrap();
    writer.append(b"row");
    drop(writer);
    assert_eq!(reader.get(Segment::START, 3).unwrap(), b"row");
    assert_eq!(reader.get(Segment::START, 4), None);
    assert_eq!(reader.get(0, 8), None, "the header changes, so no slice may cover it");
    assert_eq!(reader.get(usize::MAX, 2), None);
}

#[test]
fn bytes_that_are_written_in_place_are_published_only_if_their_writer_says_so() {
    let mut writer = SegmentWriter::create(4096).unwrap();
    let row = Segment::START..Segment::START + 3;
    writer.unpublished(row.clone()).copy_from_slice(b"bad");
    assert_eq!(writer.reader().get(row.start, 3), None);
    writer.unpublished(row.clone()).copy_from_slice(b"row");
    writer.publish(row.end);
    assert_eq!(writer.reader().get(row.start, 3).unwrap(), b"row");
}

#[test]
#[should_panic = "the bytes are published"]
fn published_bytes_are_not_lent_for_writing() {
    let mut writer = SegmentWriter::create(4096).unwrap();
    writer.append(b"row");
    writer.unpublished(Segment::START + 2..Segment::START + 3);
}

#[test]
fn a_segment_takes_only_the_memory_that_was_committed() {
    let mut writer = SegmentWriter::create(1 << 30).unwrap();
    writer.append(b"kept");
    writer.preallocator().commit(2 * HUGE_PAGE_BYTES).unwrap();
    assert_eq!(file_of(&writer).metadata().unwrap().blocks() * 512, 2 * HUGE_PAGE_BYTES as u64);
    assert_eq!(writer.reader().get(Segment::START, 4).unwrap(), b"kept");
}

#[test]
fn memory_that_is_unsealed_or_of_another_format_is_refused() {
    let unsealed = File::from(memfd_create(c"unsealed", MFdFlags::empty()).unwrap());
    unsealed.set_len(4096).unwrap();
    assert!(Segment::open(unsealed.as_fd()).unwrap_err().to_string().contains("sealed"));
    let segment = SegmentWriter::create(4096).unwrap();
    assert!(Index::open(segment.descriptor()).unwrap_err().to_string().contains("format"));
}

#[test]
fn a_growing_index_agrees_with_a_hash_map() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut writer = IndexWriter::create(0).unwrap();
    let mut model = HashMap::new();
    let mut any_key = || random.u64(..) >> random.u32(..64);
    for (value, key) in (1..).zip([0, u64::MAX].into_iter().chain((0..20_000).map(|_| any_key()))) {
        if writer.is_full() {
            writer.grow().unwrap();
        }
        let value = NonZeroU64::new(value).unwrap();
        assert_eq!(writer.insert(key, value), model.insert(key, value));
    }
    let index = Index::open(writer.descriptor()).unwrap();
    for key in model.keys().copied().chain((0..20_000).map(|_| any_key())) {
        assert_eq!(index.get(key), model.get(&key).copied());
    }
}

#[test]
fn readers_learn_that_a_table_was_superseded_or_dropped() {
    let mut writer = IndexWriter::create(0).unwrap();
    writer.insert(1, NonZeroU64::MIN);
    let old = Index::open(writer.descriptor()).unwrap();
    writer.grow().unwrap();
    let new = Index::open(writer.descriptor()).unwrap();
    assert_eq!((old.state(), new.state()), (IndexState::Superseded, IndexState::Live));
    assert_eq!(old.get(1), Some(NonZeroU64::MIN));
    writer.mark_dropped();
    assert_eq!(new.state(), IndexState::Dropped);
}

#[test]
fn a_reader_that_races_the_writer_sees_whole_rows_only() {
    const ROWS: u64 = 50_000;
    let mut rows = SegmentWriter::create(4 << 20).unwrap();
    let mut table = IndexWriter::create(ROWS as usize).unwrap();
    let segment = Segment::open(rows.descriptor()).unwrap();
    let index = Index::open(table.descriptor()).unwrap();
    let writer = std::thread::spawn(move || {
        for id in 0..ROWS {
            let offset = NonZeroU64::new(rows.end() as u64).unwrap();
            rows.append(&[id as u8 | 1; 64]);
            table.insert(id, offset);
        }
    });
    for id in 0..ROWS {
        while index.get(id).is_none() && !writer.is_finished() {
            std::hint::spin_loop();
        }
        let offset = index.get(id).unwrap().get() as usize;
        assert_eq!(segment.get(offset, 64).unwrap(), [id as u8 | 1; 64]);
    }
}

#[test]
fn bytes_are_mapped_privately_only_once_published_and_only_from_their_own_file() {
    let [mut writer, other] = [(); 2].map(|()| SegmentWriter::create(1 << 20).unwrap());
    let segment = Segment::open(writer.descriptor()).unwrap();
    let file = |writer: &SegmentWriter| writer.descriptor().try_clone_to_owned().ok();
    assert!(segment.map_private(Segment::START, 3, || file(&writer)).is_none());
    writer.append(&[[1; 5000], [2; 5000]].concat());
    let offset = Segment::START + 4999;
    assert!(segment.map_private(offset, 3, || file(&other)).is_none());
    assert_eq!(segment.map_private(offset, 3, || file(&writer)).unwrap().as_ref(), [1, 2, 2]);
    assert_eq!(segment.map_private(offset, 2, || None).unwrap().as_ref(), [1, 2]);
}
