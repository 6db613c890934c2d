//! What `list` and `stat` say of how a cache is used.

use std::time::{Duration, UNIX_EPOCH};

use ferrow::cache::{CacheOptions, Column, ElementType, Layout};
use serde_json::json;

use crate::samples::idx;
use crate::sandbox::{Run, Sandbox};

#[test]
fn list_and_stat_show_the_program_its_progress_and_what_the_hits_saved() {
    let (sandbox, _server) = Sandbox::serving();
    let (mut cache, _) = sandbox.client().create("rows", CacheOptions::new()).unwrap();
    let layout = Layout::new([Column::new("data", ElementType::U8, [1])]).unwrap();
    let program = "train.py\x1b[2J\n--config a-rather-long-name.yaml";
    cache.describe(program, Some(1000)).unwrap();
    cache.report_compute_time(3, Duration::from_secs(90));
    cache.put_rows(&[0, 1, 2], &layout, b"abc").unwrap();
    cache.get_many(&[0, 1, 2, 3]).unwrap();

    for command in [&["list"][..], &["stat", "rows"]] {
        let text = String::from_utf8(sandbox.cache(command).succeeds()).unwrap();
        for phrase in ["3 of 1,000", "75%", "1.5 min", "now", r"train.py\u{1b}[2J\n--config"] {
            assert!(text.contains(phrase), "{phrase:?} is not in:\n{text}");
        }
    }
    let listed = &sandbox.cache(&["list", "--json"]).json()[0];
    let values = ["program", "total_rows", "hit_rate", "time_saved_seconds"].map(|it| &listed[it]);
    assert_eq!(json!(values), json!([program, 1000, 0.75, 90.0]));
    let opened = cache.info().last_used.duration_since(UNIX_EPOCH).unwrap();
    assert!(listed["last_used_unix_seconds"].as_u64() >= Some(opened.as_secs()));
}

#[test]
fn a_cache_that_the_command_loads_names_it_and_has_no_rate_until_it_is_read() {
    let (sandbox, _server) = Sandbox::serving();
    sandbox.write("rows", idx(&[2], b"ab"));
    let loaded = sandbox.cache(&["load", "rows", "rows", "--json"]).json();
    let values = ["program", "total_rows", "hit_rate"].map(|it| &loaded[it]);
    assert_eq!(json!(values), json!(["ferrow", null, null]));
}
