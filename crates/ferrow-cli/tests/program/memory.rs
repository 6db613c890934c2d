//! What a server and its readers take of the machine's memory, as the kernel counts it.

use std::collections::HashMap;
use std::fs;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::process::Stdio;

use ferrow::cache::{CacheOptions, Client, Column, ElementType, Layout};
use ferrow::{Address, Transports};

use crate::samples::{idx, noise};
use crate::sandbox::{Run, Running, Sandbox, eventually};

const MIB: u64 = 1 << 20;
const ROW_BYTES: usize = 64 << 10;

/// A process that has read `rows` from the start of a cache, and is stuck in a second pass because
/// nobody takes its output.
fn reader(sandbox: &Sandbox, cache: &str, rows: &[u8]) -> Running {
    let ids = format!("..{}", rows.len() / ROW_BYTES);
    let mut reader = sandbox.cache(&["cat", cache, &ids, &ids]).stdout(Stdio::piped()).start();
    let mut read = vec![0; rows.len()];
    reader.child.stdout.as_mut().unwrap().read_exact(&mut read).unwrap();
    assert!(read == rows);
    reader
}

/// The bytes that `field` gives in one of a process's files under `/proc`.
fn counted(process: &Running, file: &str, field: &str) -> u64 {
    let text = fs::read_to_string(format!("/proc/{}/{file}", process.child.id())).unwrap();
    let value = text.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':')).unwrap();
    value.trim_end_matches("kB").trim().parse::<u64>().unwrap() * 1024
}

/// The bytes allocated to the server's segments and indexes, whether or not it has touched them.
fn allocated(server: &Running) -> u64 {
    let descriptors = fs::read_dir(format!("/proc/{}/fd", server.child.id())).unwrap();
    let files = descriptors.filter_map(|descriptor| {
        let path = descriptor.ok()?.path();
        let (name, file) = (fs::read_link(&path).ok()?, fs::metadata(&path).ok()?);
        let is_named = |prefix| name.to_string_lossy().starts_with(prefix);
        (is_named("/memfd:ferrow-segment") || is_named("/memfd:ferrow-index"))
            .then(|| (file.ino(), file.blocks() * 512))
    });
    files.collect::<HashMap<_, _>>().values().sum()
}

#[test]
fn eight_readers_and_their_server_hold_one_copy_of_the_data() {
    let (sandbox, server) = Sandbox::serving();
    let data = noise(1024 * ROW_BYTES);
    let one_copy = data.len() as u64;
    sandbox.write("rows", idx(&[1024, ROW_BYTES as u32], &data));
    sandbox.cache(&["load", "rows", "rows"]).succeeds();

    let readers = [(); 8].map(|()| reader(&sandbox, "rows", &data));
    for reader in &readers {
        assert!(counted(reader, "smaps_rollup", "Rss") >= one_copy, "it has all rows mapped");
    }
    let summed = |field| -> u64 {
        readers.iter().chain([&server]).map(|it| counted(it, "smaps_rollup", field)).sum()
    };
    let (shared, private) = (summed("Pss_Shmem"), summed("Pss_Anon"));
    // The kernel rounds each share down.
    assert!((one_copy - MIB..one_copy * 5 / 4).contains(&shared), "{shared} bytes are shared");
    assert!(private < one_copy, "{private} bytes are private");
}

#[test]
fn a_server_offered_ten_times_its_budget_while_readers_are_killed_stays_within_it() {
    const BUDGET: u64 = 32 * MIB;
    let sandbox = Sandbox::new();
    let server = sandbox.serve(&["--memory", &BUDGET.to_string()]);
    let address = Address::unix(sandbox.path("run/cache.sock"));
    let client = Client::connect(Transports::new(), &address).unwrap();
    let layout = Layout::new([Column::new("data", ElementType::U8, [ROW_BYTES as u64])]).unwrap();
    let batch = noise(BUDGET as usize / 4);
    let rows = (batch.len() / ROW_BYTES) as u64;

    let resident =
        || counted(&server, "status", "RssAnon") + counted(&server, "status", "RssShmem");
    let (staging, connections) = (8 * MIB, 2 * MIB);
    let buffers = u64::from(client.server_info().unwrap().workers) * 4 * MIB;
    let most = resident() + BUDGET + staging + connections + buffers;

    // Each cache is offered twice the budget, and has room only if the killed let go of the last.
    for name in ["a", "b", "c", "d", "e"] {
        let (cache, _) = client.create(name, CacheOptions::new().recomputable()).unwrap();
        let mut victim = None;
        for first in (0..8).map(|turn| turn * rows) {
            cache.put_rows(&Vec::from_iter(first..first + rows), &layout, &batch).unwrap();
            drop(victim.replace(reader(&sandbox, name, &batch)));
            let (allocated, resident) = (allocated(&server), resident());
            assert!((batch.len() as u64..=BUDGET).contains(&allocated), "{allocated} allocated");
            assert!(resident <= most, "{resident} bytes are resident, of {most} allowed");
        }
        drop((victim, cache));
        eventually(|| client.stat(name).unwrap().clients == 0);
        let kept = client.stat(name).unwrap();
        assert!(kept.data_bytes > BUDGET * 3 / 4, "{kept:?}");
        assert_eq!(kept.rows + kept.declined_rows, 8 * rows);
    }
    client.drop_cache("e").unwrap();
    eventually(|| allocated(&server) == 0);
}
