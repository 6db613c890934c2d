//! Files in the spill directory are cut short, or have a bit flipped.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use ferrow_cache::{Error, Missing};

use crate::fixture::{Running, create, misses, put, row_of, wait_until};

const ROW: usize = 100_000;

fn flip(path: &Path, offset: u64) {
    let (file, mut byte) = (File::options().read(true).write(true).open(path).unwrap(), [0]);
    file.read_exact_at(&mut byte, offset).unwrap();
    file.write_all_at(&[byte[0] ^ 0x10], offset).unwrap();
}

fn cut(path: &Path, bytes: u64) {
    File::options().write(true).open(path).unwrap().set_len(bytes).unwrap();
}

/// Puts a directory in a file's place, so that opening and unlinking it fail. Returns the cure.
fn obstruct(path: &Path) -> impl FnOnce() + use<> {
    let (path, aside) = (path.to_owned(), path.with_extension("aside"));
    fs::rename(&path, &aside).and_then(|()| fs::create_dir(&path)).unwrap();
    move || fs::remove_dir(&path).and_then(|()| fs::rename(aside, path)).unwrap()
}

#[test]
fn damage_under_a_running_server_makes_misses_that_are_counted_and_can_be_put_again() {
    for reader in 0..2 {
        let mut server = Running::spilling(64 << 10);
        let mut cache = create(&server.both()[reader], "rows");
        put(&cache, 0..10, ROW);
        flip(&server.files(".rows")[0], 250_000);
        cut(&server.files(".rows")[0], 850_000);
        let error = cache.gather(&[1, 2], &mut vec![0; 2 * ROW]).unwrap_err();
        assert!(matches!(error, Error::NotFound(Missing::Row(_, 2))), "{error}");
        assert_eq!(misses(&mut cache, 0..10, ROW), [2, 8, 9]);
        let info = cache.stat().unwrap();
        assert_eq!((info.rows, info.damaged_rows), (7, 3));

        assert_eq!(put(&cache, 0..10, ROW).added, 3);
        server.restart();
        assert_eq!(cache.stat().unwrap().rows, 10);
        assert_eq!(misses(&mut cache, 0..10, ROW), []);
    }
}

#[test]
fn whatever_is_damaged_between_runs_no_row_has_wrong_bytes() {
    let (mut server, mut random) = (Running::spilling(1 << 20), fastrand::Rng::with_seed(9));
    let size = |id: u64| [40, 40, 7, 300][id as usize % 4];
    let ids = Vec::from_iter(0..20);
    let mut lost = 0;
    for _ in 0..60 {
        let cache = create(&server.local(), "rows");
        ids.iter().for_each(|&id| _ = put(&cache, id..id + 1, size(id)));
        drop(cache);
        server.stop();
        let files = server.files([".rows", ".extents", ".manifest"][random.usize(..3)]);
        let file = files.iter().max().unwrap();
        let offset = random.u64(..fs::metadata(file).unwrap().len());
        [flip, cut][random.usize(..2)](file, offset);
        server.start();

        let mut cache = create(&server.both()[random.usize(..2)], "rows");
        for (&id, row) in ids.iter().zip(cache.get_many(&ids).unwrap()) {
            lost += u32::from(row.is_none());
            assert!(row.is_none_or(|row| row == row_of(id, size(id))));
        }
    }
    assert!(lost > 60, "only {lost} rows were hit");
}

#[test]
fn a_cache_whose_manifest_is_damaged_keeps_its_files_and_returns_once_it_is_mended() {
    let mut server = Running::spilling(1 << 20);
    put(&create(&server.local(), "rows"), 0..10, 100);
    let manifest = &server.files(".manifest")[0];
    flip(manifest, 12);
    server.restart();
    assert_eq!(server.local().list().unwrap(), []);
    assert!(server.local().server_info().unwrap().disk.unwrap().used_bytes > 1000);
    flip(manifest, 12);
    server.restart();
    assert_eq!(misses(&mut server.local().open("rows").unwrap(), 0..10, 100), []);
}

#[test]
fn a_cache_that_cannot_be_restored_keeps_its_files_and_stops_no_other() {
    let mut server = Running::spilling(1 << 20);
    put(&create(&server.local(), "unlucky"), 0..10, 100);
    let mend = obstruct(&server.files(".extents")[0]);
    put(&create(&server.local(), "other"), 0..10, 100);
    server.restart();
    assert_eq!(server.local().list().unwrap()[0].key.name(), "other");
    mend();
    server.restart();
    assert_eq!(misses(&mut server.local().open("unlucky").unwrap(), 0..10, 100), []);
}

#[test]
fn a_drop_that_fails_is_tried_again_by_a_drop_a_flush_and_a_stop() {
    let retries: [fn(&mut Running); 3] = [
        |server| _ = server.local().drop_cache("rows").unwrap(),
        |server| server.local().flush().unwrap(),
        Running::stop,
    ];
    for retry in retries {
        let mut server = Running::spilling(1 << 20);
        put(&create(&server.local(), "rows"), 0..10, 100);
        let mend = obstruct(&server.files(".manifest")[0]);
        for _ in 0..2 {
            assert!(matches!(server.local().drop_cache("rows"), Err(Error::Io { .. })));
        }
        mend();
        retry(&mut server);
        assert!(server.files(".manifest").is_empty() && server.files(".rows").is_empty());
    }
}

#[test]
fn rows_whose_extents_are_cut_off_are_counted() {
    for extents_bytes in [32, 40] {
        let mut server = Running::spilling(1 << 20);
        let cache = create(&server.local(), "rows");
        put(&cache, 0..4, 100);
        put(&cache, 4..10, 100);
        server.stop();
        cut(&server.files(".extents")[0], extents_bytes);
        server.start();
        let info = server.local().stat("rows").unwrap();
        assert_eq!((info.rows, info.damaged_rows), (4, 6));
    }
}

#[test]
fn the_files_of_another_cache_give_no_rows() {
    for (ending, rows_at_start) in [(".rows", 10), (".extents", 0)] {
        let mut server = Running::spilling(1 << 20);
        for name in ["first", "second"] {
            put(&create(&server.local(), name), 0..10, 100);
        }
        server.stop();
        let files = server.files(ending);
        fs::copy(files.iter().min().unwrap(), files.iter().max().unwrap()).unwrap();
        server.start();
        assert_eq!(server.local().stat("second").unwrap().rows, rows_at_start);
        assert_eq!(misses(&mut server.local().open("second").unwrap(), 0..10, 100).len(), 10);
    }
}

#[test]
fn long_rows_come_back_to_memory_unless_they_are_damaged() {
    let mut server = Running::spilling(64 << 20);
    let sizes = [2_500_001, 2_500_001, 1_500_003, 7, 2_500_001];
    let cache = create(&server.local(), "rows");
    (0..).zip(sizes).for_each(|(id, bytes)| _ = put(&cache, id..id + 1, bytes));
    flip(&server.files(".rows")[0], 4_900_000);
    server.restart();
    let mut cache = server.local().open("rows").unwrap();
    wait_until(|| cache.stat().unwrap().rows_in_memory() == 4);
    let lost = (0..).zip(sizes).flat_map(|(id, bytes)| misses(&mut cache, id..id + 1, bytes));
    assert_eq!(Vec::from_iter(lost), [1]);
}

#[test]
fn an_index_on_disk_that_cannot_be_read_makes_misses_and_ends_no_process() {
    use std::os::unix::fs::PermissionsExt;

    let server = Running::spilling(64 << 10);
    let mut cache = create(&server.local(), "rows");
    assert_eq!(put(&cache, 0..20_000, 8).added, 20_000);
    assert_eq!(misses(&mut cache, 0..20_000, 8), []);
    let descriptors = fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path());
    let is_index = |link: &std::path::PathBuf| {
        let file = fs::read_link(link).unwrap_or_default();
        file.starts_with(server.spill_directory()) && file.to_string_lossy().ends_with("(deleted)")
    };
    for index in descriptors.filter(is_index) {
        fs::set_permissions(&index, fs::Permissions::from_mode(0o600)).unwrap();
        fs::File::options().write(true).open(index).unwrap().set_len(0).unwrap();
    }
    assert_eq!(misses(&mut cache, 19_900..20_000, 8).len(), 100);
    assert_eq!(misses(&mut create(&server.remote(), "rows"), 19_900..20_000, 8).len(), 100);
    assert_eq!(put(&cache, 20_000..20_001, 8).declined, 1);

    let mut server = server;
    server.restart();
    assert_eq!(misses(&mut create(&server.local(), "rows"), 0..20_000, 8), []);
}
