use std::io::{ErrorKind, Read, repeat};
use std::time::Duration;

use ferrow_cache::{Build, CacheOptions, CacheState, Cookie, Error, Missing, Rejection};

use crate::fixture::{PATIENCE, Running, SECRET, bytes_layout, load, noise};

#[test]
fn a_cache_cannot_be_opened_until_its_load_has_finished() {
    let server = Running::new();
    let [loading, other] = server.both();
    let mut loader = loading.load("rows").unwrap();
    loader.push_rows(&bytes_layout(1), 1 << 20, &noise(1 << 20)).unwrap();
    assert_eq!(other.stat("rows").unwrap().state, CacheState::Loading);
    assert!(matches!(other.open("rows"), Err(Error::StillLoading(_))));
    assert!(matches!(
        other.load("rows"),
        Err(Error::Rejected { reason: Rejection::NameTaken, .. })
    ));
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
        let said = r#"cannot load "big": the memory budget of 5 MiB was reached after 4 rows"#;
        assert_eq!(error.to_string(), said);
        assert!(client.list().unwrap().iter().map(|cache| &cache.key).eq([&kept.key]));
        assert_eq!(client.server_info().unwrap().memory_used_bytes, kept.memory_bytes);
    }
}

#[test]
fn endless_empty_rows_reach_the_budget_through_the_index() {
    let server = Running::with(1 << 20, SECRET);
    let mut loader = server.local().load("void").unwrap();
    let error = loader.push_rows(&bytes_layout(0), u64::MAX, &[]).unwrap_err();
    assert!(matches!(error, Error::Full { loaded_rows: Some(_), .. }), "{error}");
}

#[test]
fn a_source_that_ends_early_names_the_row_and_cannot_be_finished() {
    let server = Running::new();
    let client = server.local();
    let mut loader = client.load("short").unwrap();
    let error = loader.push_from(&bytes_layout(10), 1 << 40, &noise(1_000_005)[..]).unwrap_err();
    assert!(
        matches!(error, Error::Io { context, source, .. } if context == "cannot read row 100000" && source.kind() == ErrorKind::UnexpectedEof)
    );
    assert!(loader.finish().unwrap_err().to_string().contains("already failed"));
    assert!(matches!(client.stat("short"), Err(Error::NotFound(Missing::Cache(_)))));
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
    assert!(matches!(loader.finish(), Err(Error::Dropped(_))));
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
        assert!(matches!(
            client.open("none").unwrap().get(0),
            Err(Error::NotFound(Missing::Row(..)))
        ));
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
    assert!(client.list().unwrap().into_iter().map(|cache| cache.key.name().to_owned()).eq(names));
    assert_eq!(client.open("b\n").unwrap_err().to_string(), r#"there is no cache named "b\n""#);
    for name in [String::new(), "x".repeat(100_000)] {
        assert!(client.load(&name).unwrap_err().to_string().contains("1 to 255 bytes"));
    }
}

#[test]
fn the_second_builder_attaches_and_waits_for_the_first() {
    let server = Running::new();
    for (name, waiting) in ["near", "far"].into_iter().zip(server.both()) {
        let mut loader = server.local().load(name).unwrap();
        let Ok(Build::Attached(mut cache)) = waiting.build(name, CacheOptions::new()) else {
            panic!()
        };
        assert!(matches!(cache.get(0), Err(Error::StillLoading(_))));
        assert!(matches!(cache.wait_ready(Duration::ZERO), Err(Error::StillLoading(_))));
        std::thread::spawn(move || {
            loader.push(&bytes_layout(3), &[b"row"]).unwrap();
            loader.finish().unwrap();
        });
        assert_eq!(cache.wait_ready(PATIENCE).unwrap().rows, 1);
        assert_eq!(cache.get(0).unwrap().bytes(), b"row");
    }
}

#[test]
fn only_the_cookie_lets_another_client_add_to_a_load() {
    let server = Running::new();
    let ([first, second], layout) = (server.both(), bytes_layout(1));
    let mut loader = first.load("rows").unwrap();
    let (cookie, row) = (loader.cookie(), ferrow_cache::RowRef::new(&layout, b"x").unwrap());
    assert_eq!(cookie.to_string().parse::<Cookie>().unwrap(), cookie);
    assert!("biscuit".parse::<Cookie>().is_err());
    assert!(matches!(
        second.join_load("rows", "0".parse().unwrap()),
        Err(Error::Rejected { reason: Rejection::WrongCookie, .. })
    ));
    assert!(matches!(
        second.watch("rows").unwrap().put(0, row),
        Err(Error::Rejected { reason: Rejection::WrongCookie, .. })
    ));

    let mut helper = second.join_load("rows", cookie).unwrap();
    helper.push_rows(&layout, 2, b"ab").unwrap();
    helper.leave().unwrap();
    loader.push_rows(&layout, 1, b"c").unwrap();
    loader.finish().unwrap();
    let (mut cache, mut out) = (second.open("rows").unwrap(), [0; 3]);
    cache.gather(&[0, 1, 2], &mut out).unwrap();
    assert_eq!(&out, b"abc");
    assert!(matches!(
        second.join_load("rows", cookie),
        Err(Error::Rejected { reason: Rejection::WrongCookie, .. })
    ));
    assert!(matches!(
        cache.put(3, row),
        Err(Error::Rejected { reason: Rejection::WrongKind { assigns_ids: true }, .. })
    ));
}

#[test]
fn only_the_last_loader_can_finish() {
    let server = Running::new();
    let ([first, second], layout) = (server.both(), bytes_layout(1));
    let mut early = first.load("rows").unwrap();
    let mut late = second.join_load("rows", early.cookie()).unwrap();
    early.push_rows(&layout, 1, b"a").unwrap();
    assert!(early.finish().unwrap_err().to_string().contains("others are still loading"));
    assert_eq!(first.stat("rows").unwrap().state, CacheState::Loading);
    late.push_rows(&layout, 2, b"bc").unwrap();
    assert_eq!(late.finish().unwrap().rows, 3);
}

#[test]
fn a_load_that_all_have_left_can_be_joined_but_does_not_wait_for_ever() {
    let patient = Running::new();
    let loader = patient.local().load("rows").unwrap();
    let cookie = loader.cookie();
    loader.leave().unwrap();
    patient.local().join_load("rows", cookie).unwrap().finish().unwrap();

    let hasty = Running::set_up(|builder, _| builder.join_patience(Duration::from_millis(20)));
    let loader = hasty.local().load("rows").unwrap();
    let waiter = hasty.local().watch("rows").unwrap();
    loader.leave().unwrap();
    assert!(matches!(waiter.wait_ready(PATIENCE), Err(Error::Dropped(_))));
    assert_eq!(hasty.local().list().unwrap(), []);
}

/// Each row that is half way in holds a segment to itself.
#[test]
fn long_rows_that_arrive_at_once_stay_apart_in_more_segments_than_one_message_carries() {
    struct Pausing<'a>(&'a std::sync::Barrier);
    impl Read for Pausing<'_> {
        fn read(&mut self, _: &mut [u8]) -> std::io::Result<usize> {
            self.0.wait();
            self.0.wait();
            Ok(0)
        }
    }
    const ROWS: usize = 70;
    const BYTES: usize = (1 << 20) + 1;
    let (server, barrier) = (Running::new(), std::sync::Barrier::new(ROWS + 1));
    let client = server.local();
    let loader = client.load("rows").unwrap();
    std::thread::scope(|scope| {
        for row in 0..ROWS as u8 {
            let mut helper = client.join_load("rows", loader.cookie()).unwrap();
            let source = repeat(row).take(1 << 20).chain(Pausing(&barrier)).chain(repeat(row));
            scope.spawn(move || {
                helper.push_from(&bytes_layout(BYTES), 1, source).unwrap();
                helper.leave().unwrap();
            });
        }
        barrier.wait();
        barrier.wait();
    });
    loader.finish().unwrap();
    let rows = client.open("rows").unwrap().get_many(&Vec::from_iter(0..ROWS as u64)).unwrap();
    let mut rows: Vec<_> = rows.iter().flatten().map(|row| row.bytes()).collect();
    rows.sort();
    assert!(rows.into_iter().eq((0..ROWS as u8).map(|row| vec![row; BYTES])));
}
