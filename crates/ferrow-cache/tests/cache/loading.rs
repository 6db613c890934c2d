use std::io::ErrorKind;

use ferrow_cache::{CacheState, Error};

use crate::fixture::{Running, SECRET, bytes_layout, load, noise};

#[test]
fn a_cache_cannot_be_opened_until_its_load_has_finished() {
    let server = Running::new();
    let [loading, other] = server.both();
    let mut loader = loading.load("rows").unwrap();
    loader.push_rows(&bytes_layout(1), 1 << 20, &noise(1 << 20)).unwrap();
    assert_eq!(other.stat("rows").unwrap().state, CacheState::Loading);
    assert!(matches!(other.open("rows"), Err(Error::StillLoading { .. })));
    assert!(matches!(other.load("rows"), Err(Error::NameTaken { .. })));
    loader.finish().unwrap();
    assert_eq!(other.open("rows").unwrap().info().rows, 1 << 20);
}

#[test]
fn a_name_that_is_loaded_is_refused_and_keeps_its_rows() {
    let server = Running::new();
    let client = server.local();
    load(&client, "rows", 3, b"old").unwrap();
    let error = load(&client, "rows", 3, b"new").unwrap_err();
    assert!(error.to_string().contains("already loaded") && error.help().is_some());
    assert_eq!(client.open("rows").unwrap().get(0).unwrap().bytes(), b"old");
}

#[test]
fn reaching_the_budget_says_after_how_many_rows_and_keeps_nothing() {
    let server = Running::with(5 << 20, SECRET);
    let kept = load(&server.local(), "kept", 3, b"row").unwrap();
    for client in server.both() {
        let error = load(&client, "big", 1 << 20, &noise(20 << 20)).unwrap_err();
        assert!(
            matches!(error, Error::BudgetReached { rows: 4, budget_bytes: 5_242_880, .. }),
            "{error}"
        );
        assert_eq!(client.list().unwrap(), std::slice::from_ref(&kept));
        assert_eq!(client.server_info().unwrap().used_bytes, kept.memory_bytes);
    }
}

#[test]
fn endless_empty_rows_reach_the_budget_through_the_index() {
    let server = Running::with(1 << 20, SECRET);
    let mut loader = server.local().load("void").unwrap();
    let error = loader.push_rows(&bytes_layout(0), u64::MAX, &[]).unwrap_err();
    assert!(matches!(error, Error::BudgetReached { .. }), "{error}");
}

#[test]
fn a_source_that_ends_early_names_the_row_and_cannot_be_finished() {
    let server = Running::new();
    let client = server.local();
    let mut loader = client.load("short").unwrap();
    let error = loader.push_from(&bytes_layout(10), 1 << 40, &noise(1_000_005)[..]).unwrap_err();
    assert!(
        matches!(error, Error::Source { row: 100_000, cause } if cause.kind() == ErrorKind::UnexpectedEof)
    );
    assert!(loader.finish().unwrap_err().to_string().contains("already failed"));
    assert!(matches!(client.stat("short"), Err(Error::NoSuchCache { .. })));
}

#[test]
fn bytes_that_do_not_fit_the_layout_are_refused() {
    let server = Running::new();
    let (client, layout) = (server.local(), bytes_layout(4));
    for error in [
        client.load("a").unwrap().push(&layout, &[b"abc"]),
        client.load("b").unwrap().push(&layout, &[b"abcd", b""]),
        client.load("c").unwrap().push_rows(&layout, 2, b"abcd"),
    ] {
        assert!(error.unwrap_err().to_string().contains("do not fit data: uint8[4]"));
    }
    assert_eq!(client.list().unwrap(), []);
}

#[test]
fn dropping_a_cache_ends_its_load_and_spares_its_successor() {
    let server = Running::new();
    let client = server.local();
    let loader = client.load("rows").unwrap();
    assert!(client.drop_cache("rows").unwrap());
    load(&client, "rows", 3, b"new").unwrap();
    assert!(matches!(loader.finish(), Err(Error::Dropped { .. })));
    assert_eq!(client.stat("rows").unwrap().rows, 1);
}

#[test]
fn a_cache_may_have_no_rows_or_only_empty_ones() {
    let server = Running::new();
    server.local().load("none").unwrap().finish().unwrap();
    let mut loader = server.local().load("empty").unwrap();
    loader.push_rows(&bytes_layout(0), 70_000, &[]).unwrap();
    loader.finish().unwrap();
    for client in server.both() {
        assert!(matches!(client.open("none").unwrap().get(0), Err(Error::NoSuchRow { .. })));
        assert_eq!(client.open("empty").unwrap().get(69_999).unwrap().bytes(), b"");
    }
}

#[test]
fn small_rows_cost_under_64_bytes_each_even_just_after_the_index_has_grown() {
    const ROWS: usize = (3 << 16) + 1;
    let server = Running::new();
    let info = load(&server.local(), "small", 64, &noise(ROWS * 64)).unwrap();
    assert!(info.memory_bytes - info.data_bytes < 64 * ROWS as u64, "{info:?}");
}

#[test]
fn any_text_is_a_name_and_a_long_list_comes_whole_and_sorted() {
    let server = Running::new();
    let client = server.local();
    let odd = ["../x", "my données 画像", "a\n\u{1b}[2J"].map(String::from);
    let mut names: Vec<_> = (0..300).map(|n| format!("{n:255}")).chain(odd).collect();
    names.iter().for_each(|name| _ = client.load(name).unwrap().finish().unwrap());
    names.sort();
    assert!(client.list().unwrap().into_iter().map(|cache| cache.name).eq(names));
    assert_eq!(client.open("b\n").unwrap_err().to_string(), r#"there is no cache named "b\n""#);
    for name in [String::new(), "x".repeat(100_000)] {
        assert!(client.load(&name).unwrap_err().to_string().contains("1 to 255 bytes"));
    }
}
