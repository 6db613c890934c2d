//! A spill directory with any damage, which a server starts on, fills again and starts on again.
//!
//! The input is a byte of options, and then edits of five bytes: the file, the kind of edit, an
//! offset of two bytes, and a value.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use tempfile::TempDir;

use super::inline::{InlineServer, put};
use crate::format::checksum::checksum;
use crate::model::{CacheOptions, Key};
use crate::protocol::{HandleId, Reply, Request, Target};
use crate::server::ops::Dispatcher;

const HANDLE: HandleId = HandleId(0);
const IDS: [u64; 8] = [0, 1, 2, 3, 4, 5, 6, u64::MAX];
/// How the files' names end. Edits count them in this order.
const FILES: [&str; 4] = ["rows", "extents", "manifest", "format"];
const EXTENT_BYTES: usize = 32;

/// The options: whether rows return to memory, and whether checksums are made to fit the edits.
const WARMS: u8 = 1;
const FORGES: u8 = 2;

/// The name and the contents of each file, before any damage.
static SOUND: LazyLock<[(PathBuf, Vec<u8>); 4]> = LazyLock::new(|| {
    let directory = tempfile::tempdir().unwrap();
    assert!(Visit::begin(directory.path(), 0).unwrap().fill());
    let paths = Vec::from_iter(fs::read_dir(&directory).unwrap().map(|it| it.unwrap().path()));
    FILES.map(|ending| {
        let path = paths.iter().find(|it| it.to_string_lossy().ends_with(ending)).unwrap();
        (path.file_name().unwrap().into(), fs::read(path).unwrap())
    })
});

/// Checks that damage makes only misses, and those only where it is. Says whether it made none.
pub fn check(input: &[u8]) -> bool {
    let (&options, edits) = input.split_first().unwrap_or((&0, &[]));
    let mut files = SOUND.clone().map(|(_, contents)| contents);
    edits.as_chunks().0.iter().take(8).for_each(|&edit| apply(edit, &mut files));
    if options & FORGES != 0 {
        forge(&mut files);
    }
    let directory = lay_out(&files);
    let is_sound = |file: usize| files[file] == SOUND[file].1;
    let is_described = is_sound(2) && is_sound(3);
    let memory_bytes = if options & WARMS != 0 { 1 << 20 } else { 0 };
    let Some(mut visit) = Visit::begin(directory.path(), memory_bytes) else {
        assert!(!is_described, "damaged rows kept the cache from opening");
        return false;
    };

    let found = visit.read();
    // Each row was put alone, so it has an extent of its own.
    for (number, extent) in SOUND[1].1.chunks(EXTENT_BYTES).enumerate() {
        let field = |at: usize| u32::from_le_bytes(extent[at..at + 4].try_into().unwrap()) as usize;
        let record = field(8)..field(8) + field(20) + field(24) + 4;
        let is_whole = files[0].get(record.clone()) == Some(&SOUND[0].1[record])
            && files[1].chunks(EXTENT_BYTES).nth(number) == Some(extent);
        let is_due = is_whole && is_described && options & FORGES == 0;
        assert!(found[number] || !is_due, "row {number} was lost to damage elsewhere");
    }
    if visit.fill() {
        assert_eq!(visit.read(), [true; IDS.len()], "a row that was put again is missing");
        drop(visit);
        let later = Visit::begin(directory.path(), memory_bytes).unwrap().read();
        for (number, (was_there, is_there)) in found.iter().zip(later).enumerate() {
            // A forged extent past the file's end takes its row's place once the file has grown.
            let may_go = *was_there && options & FORGES != 0;
            assert!(is_there || may_go, "row {number} did not last");
        }
    } else {
        assert!(options & FORGES != 0, "a lost row could not be put again");
    }
    !found.contains(&false)
}

/// Edits that change nothing, of each file and with each option.
pub fn samples() -> Vec<Vec<u8>> {
    (0..4).map(|options| vec![options, 0, 0, 70, 0, 0, 1, 0, 40, 0, 0, 2, 0, 9, 0, 0]).collect()
}

fn lay_out(files: &[Vec<u8>; 4]) -> TempDir {
    let directory = tempfile::tempdir().unwrap();
    for ((name, _), contents) in SOUND.iter().zip(files) {
        fs::write(directory.path().join(name), contents).unwrap();
    }
    directory
}

fn apply([file, kind, low, high, value]: [u8; 5], files: &mut [Vec<u8>; 4]) {
    let file = &mut files[usize::from(file) % FILES.len()];
    let at = usize::from(u16::from_le_bytes([low, high])) % (file.len() + 1);
    let span = at..file.len().min(at + usize::from(value));
    match kind % 6 {
        0 => file.iter_mut().skip(at).take(1).for_each(|byte| *byte ^= value),
        1 => file.truncate(at),
        2 => file[span].fill(0),
        3 => file[span].fill(0xff),
        4 => file.extend_from_within(span),
        _ => _ = file.drain(span),
    }
}

/// Takes the edits past the checksums of the extents and of the manifest, to what is behind them.
fn forge([_, extents, manifest, _]: &mut [Vec<u8>; 4]) {
    let (fields, sum) = SOUND[1].1[..EXTENT_BYTES].split_last_chunk().unwrap();
    let salt = checksum(fields) ^ u32::from_le_bytes(*sum);
    let records = extents.chunks_exact_mut(EXTENT_BYTES).map(|extent| (extent, salt));
    for (record, salt) in records.chain([(&mut manifest[..], 0)]) {
        if let Some((fields, sum)) = record.split_last_chunk_mut() {
            *sum = (checksum(fields) ^ salt).to_le_bytes();
        }
    }
}

/// Most rows have the common layout, and some their own.
fn row(id: u64) -> Vec<u8> {
    vec![id as u8 ^ 0x5a; if id % 3 == 2 { 9 } else { 12 }]
}

/// One run of a server, with the cache open.
struct Visit(InlineServer, Dispatcher);

impl Visit {
    fn begin(directory: &Path, memory_bytes: u64) -> Option<Self> {
        let mut server = InlineServer::start(memory_bytes, Some(directory)).ok()?;
        let (mut client, options) = (server.admit(false), CacheOptions::new());
        let target = Target::Created { key: Key::new("a"), options, assigns_ids: false };
        let replies = server.ask(&mut client, Request::Attach(HANDLE, target), &[]);
        matches!(replies[0].0, Reply::Attached { .. }).then_some(Self(server, client))
    }

    /// Which rows are there. Each of those must be right.
    fn read(&mut self) -> Vec<bool> {
        let rows = self.0.fetch(&mut self.1, HANDLE, &IDS).unwrap();
        for (id, found) in IDS.into_iter().zip(&rows) {
            assert!(found.as_ref().is_none_or(|it| it.bytes() == row(id)), "row {id} is {found:?}");
        }
        rows.iter().map(Option::is_some).collect()
    }

    /// Offers every row, and says whether all were taken.
    fn fill(&mut self) -> bool {
        IDS.into_iter().all(|id| {
            let (request, payload) =
                (put(1, row(id).len()), [&id.to_le_bytes(), &row(id)[..]].concat());
            let replies = self.0.ask(&mut self.1, Request::On(HANDLE, request), &payload);
            matches!(&replies[0].0, Reply::Stored(stored) if stored.declined == 0)
        })
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        self.0.store().directory.get().inspect(|directory| directory.unlock());
    }
}

#[test]
fn damage_to_the_files_costs_only_the_rows_that_it_touches() {
    ferrow_testkit::check_mutants(&samples(), 200, check);
}

#[test]
fn sizes_that_pass_their_checksum_and_cannot_be_true_are_damage() {
    let [_, (_, extents), (_, manifest), _] = &*SOUND;
    let layout = super::inline::bytes_layout(12);
    let layout_at = manifest.windows(layout.encoded().len()).position(|it| it == layout.encoded());
    let (mut with_huge_rows, mut with_endless_extent) = (manifest.clone(), extents.clone());
    with_huge_rows[layout_at.unwrap() + layout.encoded().len() - 1] = 0x3f;
    with_endless_extent[19] = 0xff;
    for (extents, manifest, sound_rows) in
        [(extents, &with_huge_rows, 2), (&with_endless_extent, manifest, 7)]
    {
        let mut files = [&SOUND[0].1, extents, manifest, &SOUND[3].1].map(Vec::clone);
        forge(&mut files);
        let directory = lay_out(&files);
        let server = InlineServer::start(0, Some(directory.path())).unwrap();
        let info = server.store().catalog.lock().entries().next().unwrap().info();
        assert_eq!((info.rows, info.damaged_rows), (sound_rows, 8 - sound_rows));
    }
}
