use std::io::{self, Read};

use ferrow_cache::{Batch, Column, ElementType, Error, Layout, Missing, Rejection};

use crate::fixture::{Running, bytes_layout, create, load, noise, put, row_of};

fn shuffled(rows: usize) -> Vec<u64> {
    let mut ids: Vec<u64> = (0..rows as u64).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut ids);
    ids
}

#[test]
fn a_shuffled_epoch_gives_back_every_byte_locally_and_over_tcp() {
    let server = Running::new();
    let clients = server.both();
    for (turn, (rows, row_bytes)) in
        [(70_000, 1), (9000, 784), (100, 150_528), (3, 3_000_001)].into_iter().enumerate()
    {
        let (name, data, ids) = (turn.to_string(), noise(rows * row_bytes), shuffled(rows));
        let info = load(&clients[turn % 2], &name, row_bytes, &data).unwrap();
        assert_eq!(
            (info.rows, info.data_bytes, info.uniform),
            (rows as u64, data.len() as u64, true)
        );
        let rows: Vec<_> =
            ids.iter().map(|&id| &data[id as usize * row_bytes..][..row_bytes]).collect();
        for (client, is_local) in clients.iter().zip([true, false]) {
            let (mut cache, mut out) = (client.open(&name).unwrap(), vec![0; data.len()]);
            assert_eq!(cache.is_local(), is_local);
            assert_eq!(cache.gather(&ids, &mut out).unwrap(), data.len());
            assert!(out == rows.concat(), "rows of {row_bytes} bytes");
        }
    }
}

#[test]
fn files_of_any_size_keep_their_bytes_and_their_paths() {
    let server = Running::new();
    let mut random = fastrand::Rng::with_seed(3);
    let sizes = [0, 1, 0, 262_144, 32_768, 700_000].into_iter();
    let sizes = sizes.chain((0..3000).map(|_| random.usize(..60_000) >> random.u32(..16)));
    let files: Vec<_> =
        sizes.enumerate().map(|(n, size)| (noise(size), format!("кот/{n} .jpg"))).collect();
    let mut loader = server.local().load("folder").unwrap();
    for (data, path) in &files {
        let column = |name, bytes: usize| Column::new(name, ElementType::U8, [bytes as u64]);
        let layout = Layout::new([column("data", data.len()), column("path", path.len())]).unwrap();
        loader.push_from(&layout, 1, data.chain(path.as_bytes())).unwrap();
    }
    assert!(!loader.finish().unwrap().uniform);

    for client in server.both() {
        let (mut cache, mut visited) = (client.open("folder").unwrap(), Vec::new());
        let ids = shuffled(files.len());
        let visit = cache.for_each(&ids, |id, row| {
            let (data, path) = &files[id as usize];
            assert!(
                row.column("data") == Some(data) && row.column("path") == Some(path.as_bytes())
            );
            visited.push(id);
            Ok::<_, Error>(())
        });
        assert!(visit.is_ok() && visited == ids);
        assert!(cache.get(5).unwrap().column("data").unwrap() == files[5].0);
    }
}

#[test]
fn typed_columns_come_back_aligned_however_they_are_read() {
    let server = Running::new();
    let tag = Column::new("tag", ElementType::raw(3), []);
    let values = Column::new("values", ElementType::F64.big_endian(), [2]);
    let typed = Layout::new([tag, values, Column::new("flag", ElementType::BOOL, [])]).unwrap();
    let mut loader = server.local().load("typed").unwrap();
    for _ in 0..2 {
        loader.push(&typed, &[b"abc", &[7; 16], &[1]]).unwrap();
        loader.push(&bytes_layout(1), &[b"x"]).unwrap();
    }
    loader.finish().unwrap();

    let check = |row: ferrow_cache::RowRef<'_>| {
        if *row.layout() == typed {
            let columns: Vec<_> = row.columns().map(|(_, bytes)| bytes).collect();
            assert_eq!(columns, [&b"abc"[..], &[7; 16], &[1]]);
            assert_eq!(columns[1].as_ptr().addr() % 8, 0);
        } else {
            assert_eq!(row.bytes(), b"x");
        }
        Ok::<_, Error>(())
    };
    for client in server.both() {
        let (mut cache, mut batch) = (client.open("typed").unwrap(), Batch::new());
        check(cache.get(2).unwrap().borrowed()).unwrap();
        cache.for_each(&[1, 2, 3, 0], |_, row| check(row)).unwrap();
        cache.gather_batch(&[1, 2, 3, 0], &mut batch).unwrap();
        batch.iter().try_for_each(|row| check(row.unwrap())).unwrap();
    }
}

#[test]
fn a_missing_row_is_named_or_marked_and_the_client_goes_on() {
    let server = Running::new();
    load(&server.local(), "pairs", 2, b"aabb").unwrap();
    for client in server.both() {
        let (mut cache, mut batch) = (client.open("pairs").unwrap(), Batch::new());
        let error = cache.gather(&[0, 2, 1], &mut [0; 6]).unwrap_err();
        assert_eq!(error.to_string(), "the cache \"pairs\" has no row 2");
        assert!(matches!(cache.get(u64::MAX), Err(Error::NotFound(Missing::Row(_, u64::MAX)))));
        cache.gather_batch(&[1, 9, 9, 1], &mut batch).unwrap();
        let rows: Vec<_> = batch.iter().map(|row| row.map(|row| row.bytes())).collect();
        assert_eq!(rows, [Some(&b"bb"[..]), None, None, Some(b"bb")]);
        assert_eq!(cache.gather(&[], &mut []).unwrap(), 0);
        let error = cache.gather(&[0, 1, 0], &mut [0; 3]).unwrap_err();
        assert!(matches!(
            error,
            Error::Rejected {
                reason: Rejection::BufferTooSmall { needed_bytes: 6, buffer_bytes: 3 },
                ..
            }
        ));
    }
}

#[test]
fn giving_up_a_huge_fetch_leaves_the_client_usable() {
    let server = Running::new();
    let (client, data) = (server.remote(), noise(16 << 20));
    load(&client, "big", data.len(), &data).unwrap();
    let mut cache = client.open("big").unwrap();
    let a_terabyte = vec![0; 1 << 16];
    let error = cache.for_each(&a_terabyte, |_, _| client.list().map(drop)).unwrap_err();
    assert!(error.to_string().contains("visitor"), "{error}");
    load(&client, "again", 1024, &data).unwrap();
    assert!(cache.get(0).unwrap().bytes() == data);
}

#[test]
fn a_row_of_a_gibibyte_streams_in_and_out() {
    const BYTES: usize = 1 << 30;
    let server = Running::new();
    let mut loader = server.local().load("huge").unwrap();
    let source = io::repeat(7).take(BYTES as u64 - 3).chain(&b"end"[..]);
    loader.push_from(&bytes_layout(BYTES), 1, source).unwrap();
    loader.finish().unwrap();
    let row = server.local().open("huge").unwrap().get(0).unwrap();
    assert!(row.bytes().len() == BYTES && row.bytes().ends_with(b"\x07end"));
    let mut out = vec![0; BYTES];
    server.remote().open("huge").unwrap().gather(&[0], &mut out).unwrap();
    assert!(out == row.bytes());
}

#[test]
fn threads_share_one_client() {
    let server = Running::new();
    let data = noise(100 * 40_000);
    load(&server.local(), "rows", 40_000, &data).unwrap();
    for client in server.both() {
        let cache = client.open("rows").unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| load(&client, &format!("{client:?}"), 4, &data).unwrap());
            for mut cache in [cache.clone(), cache.clone(), cache] {
                let rows = (0..).zip(data.chunks(40_000));
                scope.spawn(move || {
                    rows.for_each(|(id, row)| assert!(cache.get(id).unwrap().bytes() == row))
                });
            }
        });
    }
}

#[test]
fn rows_that_are_gathered_by_layout_must_all_have_it() {
    let layout = bytes_layout(100);
    let signed = Layout::new([Column::new("data", ElementType::I8, [100])]).unwrap();
    for server in [Running::new(), Running::spilling(0)] {
        let (cache, data) = (create(&server.local(), "rows"), noise(5000));
        let ids = Vec::from_iter(0..50);
        cache.put_rows(&ids, &layout, &data).unwrap();
        cache.put_rows(&[50], &signed, &data[..100]).unwrap();
        for client in server.both() {
            let (mut cache, mut out) = (client.open("rows").unwrap(), vec![0; 5000]);
            cache.gather_rows(&ids, &layout, &mut out).unwrap();
            assert_eq!(out, data);
            cache.gather_rows(&[50], &signed, &mut out[..100]).unwrap();
            let mut error =
                |ids, layout| cache.gather_rows(ids, layout, &mut out[..200]).unwrap_err();
            assert!(matches!(
                error(&[1, 50], &layout),
                Error::Rejected { reason: Rejection::Layout(50, _), .. }
            ));
            assert!(matches!(
                error(&[1, 2], &signed),
                Error::Rejected { reason: Rejection::Layout(1, _), .. }
            ));
            assert!(matches!(error(&[1, 51], &layout), Error::NotFound(Missing::Row(_, 51))));
            assert!(matches!(error(&[1], &layout), Error::Invalid(_)));
        }
    }
}

#[test]
fn rows_that_come_in_order_are_found_across_segments_and_among_others() {
    let server = Running::new();
    let cache = create(&server.local(), "rows");
    for ids in [10..3000, 9000..9010, 3000..6000, 0..10] {
        put(&cache, ids, 1000);
    }
    put(&cache, 6000..6001, 999);
    put(&cache, 6001..6100, 1000);
    for client in server.both() {
        let mut cache = client.open("rows").unwrap();
        // Nearly all are in order, and those that are not include one of another size.
        let ids = Vec::from_iter(shuffled(6100).into_iter().chain(9000..9010));
        let row = |&id| row_of(id, if id == 6000 { 999 } else { 1000 }).bytes().to_vec();
        let (due, mut out) = (Vec::from_iter(ids.iter().map(row)).concat(), vec![0; 7 << 20]);
        assert_eq!(cache.gather(&ids, &mut out).unwrap(), due.len());
        assert!(out.starts_with(&due));
        let error = cache.gather(&ids[..2000], &mut out[..1_500_500]).unwrap_err();
        assert!(matches!(error, Error::Rejected { reason: Rejection::BufferTooSmall { .. }, .. }));
        let error = cache.gather(&Vec::from_iter((10..99).chain([7000])), &mut out).unwrap_err();
        assert!(matches!(error, Error::NotFound(Missing::Row(_, 7000))));
    }
}

#[test]
fn long_rows_land_in_the_buffer_among_short_and_empty_ones_with_or_without_encryption() {
    let bytes_of = |id: u64| [150_000, 40_000, 5, 7, 600_001, 0, 33_000][id as usize % 7];
    for server in [Running::new(), Running::in_plaintext()] {
        let mut cache = create(&server.remote(), "rows");
        (0..70).for_each(|id| _ = put(&cache, id..id + 1, bytes_of(id)));
        let ids = shuffled(70);
        let rows = ids.iter().map(|&id| row_of(id, bytes_of(id)).bytes().to_vec());
        let expected = Vec::from_iter(rows).concat();
        let mut out = vec![0; expected.len()];
        assert_eq!(cache.gather(&ids, &mut out).unwrap(), out.len());
        assert!(out == expected);

        let short = cache.gather(&ids, &mut out[..1_000_000]).unwrap_err();
        assert!(matches!(short, Error::Rejected { reason: Rejection::BufferTooSmall { .. }, .. }));
        let other = cache.gather_rows(&[0, 7, 1], &bytes_layout(150_000), &mut out[..450_000]);
        assert!(matches!(other, Err(Error::Rejected { reason: Rejection::Layout(1, _), .. })));
        assert!(matches!(cache.gather(&[0, 7, 99, 1], &mut out), Err(Error::NotFound(_))));
    }
}
