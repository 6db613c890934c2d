//! A server with a spill directory is killed, or runs out of disk.

use std::os::unix::process::CommandExt;
use std::thread;

use ferrow::cache::{
    Cache, CacheOptions, Client, Column, Decline, ElementType, Error, Layout, Stored,
};
use ferrow::{Address, Transports};
use nix::sys::resource::{Resource, setrlimit};

use crate::samples::{idx, noise};
use crate::sandbox::{Run, Sandbox, eventually};

const SPILL: &[&str] = &["--memory", "1MiB", "--spill-dir", "spill"];
const ROW_BYTES: usize = 40_000;

fn create(sandbox: &Sandbox) -> Cache {
    let client = Client::connect(Transports::new(), Address::unix(sandbox.path("run/cache.sock")));
    client.unwrap().create("rows", CacheOptions::new()).unwrap().0
}

fn row(id: u64) -> Vec<u8> {
    id.to_le_bytes().repeat(ROW_BYTES / 8)
}

fn put(cache: &Cache, id: u64) -> Result<Stored, Error> {
    let layout = Layout::new([Column::new("data", ElementType::U8, [ROW_BYTES as u64])])?;
    cache.put_rows(&[id], &layout, &row(id))
}

#[test]
fn a_load_outlives_a_kill_and_a_dropped_cache_stays_dropped() {
    let (sandbox, data) = (Sandbox::new(), noise(3_000_000));
    let killed = sandbox.serve(SPILL);
    sandbox.write("rows", idx(&[3000, 1000], &data));
    for name in ["kept", "dropped"] {
        sandbox.cache(&["load", name, "rows", "--spill"]).succeeds();
    }
    sandbox.cache(&["load", "large", "rows", "--no-spill"]).fails(&["1 MiB", "--memory"]);
    sandbox.cache(&["drop", "dropped"]).succeeds();
    drop(killed);

    let _server = sandbox.serve(SPILL);
    assert_eq!(sandbox.caches(), ["kept"]);
    assert!(sandbox.cache(&["cat", "kept"]).succeeds() == data);
}

#[test]
fn after_each_kill_in_mid_fill_the_same_client_finds_every_row_whole_or_missing() {
    let sandbox = Sandbox::new();
    let mut server = sandbox.serve(SPILL);
    let (mut cache, mut acknowledged) = (create(&sandbox), 0);
    for _ in 0..4 {
        let filler = create(&sandbox);
        let fill =
            thread::spawn(move || (acknowledged..1 << 14).find(|&id| put(&filler, id).is_err()));
        eventually(|| cache.stat().unwrap().rows > acknowledged + 50);
        drop(server);
        acknowledged = fill.join().unwrap().unwrap();
        server = sandbox.serve(SPILL);
        cache.flush().unwrap();
        for id in 0..acknowledged + 2 {
            let found = cache.get(id).ok();
            assert!(found.map_or(id >= acknowledged, |found| found.bytes() == row(id)), "row {id}");
        }
    }
}

#[test]
fn a_full_disk_declines_rows_says_so_and_loses_none() {
    let sandbox = Sandbox::new();
    let mut serve = sandbox.cache(&[&["serve"], SPILL].concat());
    // SAFETY: setting a limit is one system call.
    unsafe { serve.pre_exec(|| Ok(setrlimit(Resource::RLIMIT_FSIZE, 3 << 20, 3 << 20)?)) };
    let mut server = serve.start();
    server.says("ready");
    let cache = create(&sandbox);
    let stored: Vec<_> = (0..100).map(|id| put(&cache, id).unwrap()).collect();
    let kept = stored.iter().take_while(|stored| stored.added == 1).count() as u64;
    assert!(kept == 78 && matches!(stored[99].reason, Some(Decline::DiskFailed(_))), "{kept}");
    server.says("cannot write to the spill directory");
    assert_eq!(sandbox.cache(&["info", "--json"]).json()["members"][0]["disk_failures"], 22);
    sandbox.write("large", idx(&[4000, 1000], &noise(4_000_000)));
    sandbox.cache(&["load", "large", "large"]).fails(&["File too large", "free space"]);
    drop(server);

    let _server = sandbox.serve(SPILL);
    assert!(sandbox.cache(&["cat", "rows"]).succeeds() == Vec::from_iter((0..kept).flat_map(row)));
    assert_eq!(put(&cache, 99).unwrap().added, 1);
}
