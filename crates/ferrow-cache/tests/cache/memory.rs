use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use ferrow_cache::{Build, CacheOptions, Client, Decline, Error, RowRef};

use crate::fixture::{Running, SECRET, bytes_layout, create, load, misses, noise, put, wait_until};

fn names(client: &Client) -> Vec<String> {
    client.list().unwrap().iter().map(|cache| cache.key.name().into()).collect()
}

fn leave_idle(client: &Client, name: &str, row_bytes: usize) {
    put(&client.create(name, CacheOptions::new().recomputable()).unwrap().0, 0..1, row_bytes);
    wait_until(|| client.stat(name).unwrap().clients == 0);
}

fn write(root: &Path, path: &str, text: &str) {
    fs::create_dir_all(root.join(path).parent().unwrap()).unwrap();
    fs::write(root.join(path), text).unwrap();
}

#[test]
fn ten_times_the_capacity_fills_the_budget_and_no_more_and_what_was_kept_stays() {
    for row_bytes in [784, 150_528] {
        let server = Running::with(8 << 20, SECRET);
        let (client, rows) = (server.local(), (80 << 20) / row_bytes as u64);
        let mut cache = create(&client, "rows");
        let stored = put(&cache, 0..rows, row_bytes);
        assert_eq!(stored.reason, Some(Decline::MemoryBudget(8 << 20)));
        assert!(stored.added >= (8 << 20) / (row_bytes as u64 + 64) - 1, "{stored:?}");
        assert!(client.server_info().unwrap().memory_used_bytes <= 8 << 20);
        assert_eq!(misses(&mut cache, 0..rows, row_bytes).len() as u64, stored.declined);
    }
}

#[test]
fn a_cache_stops_at_its_own_limit_and_leaves_the_rest_to_others() {
    let server = Running::new();
    let client = server.local();
    let (mut small, _) = client.create("small", CacheOptions::new().memory_limit(1 << 20)).unwrap();
    assert_eq!(put(&small, 0..300, 10_000).reason, Some(Decline::CacheLimit(1 << 20)));
    assert!((900_000..=1 << 20).contains(&small.stat().unwrap().memory_bytes));
    assert_eq!(put(&create(&client, "large"), 0..300, 10_000).added, 300);
}

#[test]
fn a_full_server_refuses_a_new_cache_and_says_what_to_drop() {
    let server = Running::with(4 << 20, SECRET);
    let client = server.local();
    load(&client, "half", 1 << 20, &noise(2 << 20)).unwrap();
    let error = client.create("new", CacheOptions::new().memory_limit(3 << 20)).unwrap_err();
    assert!(error.to_string().contains(r#"to make room, drop "half", 2"#), "{error}");
    put(&create(&client, "rest"), 0..5000, 1000);
    let error = client.create("new", CacheOptions::new()).unwrap_err();
    assert!(matches!(error, Error::Full { largest, .. } if largest.len() == 2));
    assert_eq!(names(&client), ["half", "rest"]);
}

#[test]
fn under_pressure_idle_recomputable_caches_go_oldest_first_and_no_others() {
    let server = Running::with(5 << 20, SECRET);
    let client = server.local();
    load(&client, "loaded", 1 << 20, &noise(1 << 20)).unwrap();
    let [_open, ..] = ["open", "recent", "stale"].map(|name| {
        let (cache, _) = client.create(name, CacheOptions::new().recomputable()).unwrap();
        put(&cache, 0..1, 1 << 20);
        (name == "open").then_some(cache)
    });
    drop(client.open("recent").unwrap());

    let newcomer = create(&client, "new");
    assert_eq!(put(&newcomer, 0..1, 1 << 20).added, 1);
    assert_eq!(names(&client), ["loaded", "new", "open", "recent"]);
    assert_eq!(put(&newcomer, 1..5, 1 << 20).added, 1);
    assert_eq!(names(&client), ["loaded", "new", "open"]);
}

#[test]
fn no_cache_is_dropped_for_rows_or_an_index_that_can_stay_on_disk() {
    let server = Running::spilling(4 << 20);
    let client = server.local();
    leave_idle(&client, "idle", 2 << 20);
    let cache = create(&client, "new");
    assert_eq!(put(&cache, 0..1, 3 << 20).added, 1);
    assert_eq!(put(&cache, 1..40, 100_000).added, 39);
    assert_eq!(put(&cache, 40..5000, 10).added, 4960);
    assert_eq!(names(&client), ["idle", "new"]);
}

#[test]
fn no_cache_is_dropped_if_that_would_not_make_enough_room_and_a_recomputable_load_is_if_it_would() {
    let server = Running::with(5 << 20, SECRET);
    let client = server.local();
    let Ok(Build::Won(mut loader)) = client.build("loaded", CacheOptions::new().recomputable())
    else {
        panic!()
    };
    loader.push_rows(&bytes_layout(1 << 20), 3, &noise(3 << 20)).unwrap();
    loader.finish().unwrap();
    leave_idle(&client, "idle", 100_000);
    let open = client.open("loaded").unwrap();
    assert_eq!(put(&create(&client, "new"), 0..1, 3 << 20).declined, 1);
    assert_eq!(names(&client), ["idle", "loaded", "new"]);
    drop(open);
    assert_eq!(put(&create(&client, "new"), 0..1, 3 << 20).added, 1);
    assert_eq!(names(&client), ["new"]);
}

#[test]
fn after_a_restart_the_oldest_cache_still_goes_first() {
    let mut server = Running::set_up(|it, spill| it.spill_directory(spill).disk_budget(1 << 20));
    ["b", "a", "c"].iter().for_each(|name| leave_idle(&server.local(), name, 300_000));
    server.restart();
    assert_eq!(put(&create(&server.local(), "new"), 0..1, 300_000).added, 1);
    assert_eq!(names(&server.local()), ["a", "c", "new"]);
}

#[test]
fn the_largest_budget_has_room_beside_an_idle_cache() {
    let server = Running::with(u64::MAX, SECRET);
    leave_idle(&server.local(), "idle", 100);
    assert_eq!(put(&create(&server.local(), "new"), 0..1, 100).added, 1);
}

#[test]
fn the_budget_is_half_of_the_container_and_growth_stops_when_that_is_nearly_full() {
    let server = Running::set_up(|builder, root| {
        write(root, "proc/self/cgroup", "0::/job\n");
        write(root, "proc/self/mountinfo", "30 23 0:26 / /cgroup rw - cgroup2 cgroup2 rw\n");
        write(root, "cgroup/job/memory.max", "100000000\n");
        write(root, "cgroup/job/memory.current", "1000000\n");
        builder.system_root(root)
    });
    let (client, root) = (server.local(), server.spill_directory());
    assert_eq!(client.server_info().unwrap().memory_budget_bytes, 50_000_000);
    let cache = create(&client, "rows");
    assert_eq!(put(&cache, 0..10, 100_000).added, 10);

    write(&root, "cgroup/job/memory.current", "96000000\n");
    let mut ids = 10..;
    wait_until(|| {
        std::thread::sleep(std::time::Duration::from_millis(10));
        let id = ids.next().unwrap();
        put(&cache, id..id + 1, 100_000).reason == Some(Decline::LowHeadroom)
    });
    write(&root, "cgroup/job/memory.current", "1000000\n");
    assert_eq!(put(&cache, 1000..1030, 100_000).added, 30);
}

#[test]
fn caches_stop_short_of_the_limit_on_mappings_and_the_server_goes_on() {
    let server = Running::set_up(|builder, root| {
        write(root, "proc/sys/vm/max_map_count", "400\n");
        builder.system_root(root)
    });
    let client = server.local();
    let error = (0..).find_map(|n| load(&client, &n.to_string(), 3, b"row").err()).unwrap();
    assert!(matches!(error, Error::Full { reason: Decline::Descriptors(100), .. }), "{error}");
    assert_eq!(server.local().open("49").unwrap().get(0).unwrap().bytes(), b"row");
    client.drop_cache("0").unwrap();
    load(&client, "another", 3, b"row").unwrap();
}

/// Runs the test called `name` again in a process of its own, unless this is that process.
fn has_run_alone(name: &str) -> bool {
    const ALONE: &str = "FERROW_TEST_ALONE";
    if std::env::var_os(ALONE).is_some() {
        return false;
    }
    let mut alone = std::process::Command::new(std::env::current_exe().unwrap());
    let output = alone.arg(name).env(ALONE, "1").output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
    true
}

#[test]
fn a_long_row_on_disk_is_warmed_and_compared_without_being_held_whole() {
    if has_run_alone("a_long_row_on_disk_is_warmed") {
        return;
    }
    let peak_kib = || {
        let status = fs::read_to_string("/proc/self/status").unwrap();
        let mut words = status.split_whitespace().skip_while(|&word| word != "VmHWM:");
        words.nth(1).unwrap().parse::<u64>().unwrap()
    };
    let (layout, bytes) = (bytes_layout(64 << 20), vec![7; 64 << 20]);
    let (mut server, row) = (Running::spilling(1 << 20), RowRef::new(&layout, &bytes).unwrap());
    assert_eq!(create(&server.local(), "rows").put(0, row).unwrap().added, 1);
    let before = peak_kib();
    server.restart();
    assert_eq!(create(&server.local(), "rows").put(0, row).unwrap().present, 1);
    server.stop();
    assert!(peak_kib() < before + (32 << 10), "{before} KiB became {}", peak_kib());
}

#[test]
fn the_budget_counts_what_the_kernel_counts() {
    if has_run_alone("the_budget_counts_what") {
        return;
    }
    for row_bytes in [1, 784, 3 << 20] {
        let server = Running::with(9 << 20, SECRET);
        let client = server.remote();
        put(&create(&client, "rows"), 0..(12 << 20) / row_bytes.max(500) as u64, row_bytes);
        let files = fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path());
        let is_shared = |file: &_| {
            fs::read_link(file).is_ok_and(|it| it.to_string_lossy().starts_with("/memfd"))
        };
        let held: u64 =
            files.filter(is_shared).map(|it| it.metadata().unwrap().blocks() * 512).sum();
        assert_eq!(
            client.server_info().unwrap().memory_used_bytes,
            held,
            "rows of {row_bytes} bytes"
        );
    }
}
