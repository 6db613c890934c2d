//! A spill directory of format 1, which every release must open. These bytes never change.

use std::fs;
use std::time::{Duration, SystemTime};

use ferrow_cache::{CacheState, ElementType, Field, Key, Schema};

use crate::fixture::{Running, create, pool};

#[rustfmt::skip]
const FILES: &[(&str, &[&[u8]])] = &[
    ("ferrow-format", &[
        b"ferrow-cache 1\nidentity 0123456789abcdef\n",
    ]),
    ("ferrow-sessions", &[
        b"\x03\x07default\x05empty\x05sweep",
        b"3\xd8yy",
    ]),
    ("ferrow-retired", &[
        b"\x01\xfd4\x957UG3\xa3S\xfd\0\0\0\0\0\0\x10\0",
        b"\x16\x9a\x60\x17",
    ]),
    ("ferrow-0000000000000001.manifest", &[
        b"\x01\x07default\x07letters\x01\0",
        b"\0\0\0\x01",
        b"\x01\x12\x01\0\x04datau\0\x01\0\0\0\x01\x02\0\0\0",
        b"\0\x03\0",
        b"K7\x40\xcf",
    ]),
    ("ferrow-0000000000000001.rows", &[
        b"gg\x92\x22\xc5\x3c",
        b"hhF\xa3i\xe6",
        b"ii\x9b9\x97\xe7",
    ]),
    ("ferrow-0000000000000001.extents", &[
        b"\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0",
        b"\x03\0\0\0\0\0\0\0\x02\0\0\0\x11\xc2\xf3\x0f",
    ]),
    ("ferrow-0006637201626222.manifest", &[
        b"\xfd\x22bb\x01rc\x06\0\x05sweep\x05mixed\x01\x02v2",
        b"\x01\xfc\0\0\x10\0\x01\x01\x01\x03",
        b"\x01\x12\x01\0\x04datau\0\x01\0\0\0\x01\x05\0\0\0",
        b"\x01\x01\x04datau\0\x01\0\0\0\x01\x01\0",
        b"\0\x01M\0\0",
        b"\x95\xe6\x89\x9b",
    ]),
    ("ferrow-0006637201626222.rows", &[
        b"seven\x19\x40\x82\x2f",
        b"eight\x10\x2c\x9e\xb3",
        b"\x07\0\0\0\x12\0\0\0",
        b"\x01\0\x04datau\0\x01\0\0\0\x01\x07\0\0\0\0\0\0\0\0\0",
        b"its own7Z\x08\xc2",
    ]),
    ("ferrow-0006637201626222.extents", &[
        b"\x07\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0",
        b"\x02\0\0\0\0\0\0\0\x05\0\0\0\xdf\x3b\xcc\x78",
        b"\0\0\0\0\0\x01\0\0\x12\0\0\0\0\0\0\0",
        b"\x01\0\0\0\x20\0\0\0\x07\0\0\0\x7d\xda\xdf\xb6",
    ]),
];

fn server() -> Running {
    Running::set_up(|builder, spill| {
        if fs::create_dir(spill).is_ok() {
            FILES
                .iter()
                .for_each(|(name, parts)| fs::write(spill.join(name), parts.concat()).unwrap());
        }
        builder.spill_directory(spill)
    })
}

#[test]
fn a_directory_of_format_1_gives_back_its_caches_with_their_rows_and_rules() {
    let server = server();
    for client in server.both() {
        let (mut loaded, mut letters) = (client.open("letters").unwrap(), [0; 6]);
        loaded.gather(&[2, 0, 1], &mut letters).unwrap();
        assert_eq!((&letters, loaded.info().state), (b"iigghh", CacheState::Ready));

        let key = Key::new("mixed").in_session("sweep").with_fingerprint("v2");
        let mut mixed = client.open(key).unwrap();
        let rows = mixed.get_many(&[7, 8, 9, 1 << 40]).unwrap();
        let rows = Vec::from_iter(rows.iter().map(|row| row.as_ref()?.column("data")));
        assert_eq!(rows, [Some(&b"seven"[..]), Some(b"eight"), None, Some(b"its own")]);
        let field = Field::new("data", ElementType::U8).with_shape([None]);
        assert_eq!(mixed.schema().unwrap(), Some(Schema::new([field])));
        let info = mixed.stat().unwrap();
        assert_eq!((info.state, info.memory_limit_bytes), (CacheState::ReadOnly, Some(1 << 20)));
        assert!(info.recomputable && info.damaged_rows == 0);
    }
}

#[test]
fn a_directory_without_usage_counts_its_caches_as_used_when_the_server_started() {
    let before = SystemTime::now() - Duration::from_micros(1);
    let caches = server().local().list().unwrap();
    assert_eq!(caches.len(), 2);
    for cache in caches {
        assert!(cache.last_used >= before && cache.program.is_empty() && cache.rows == 3);
    }
}

#[test]
fn a_file_of_usage_gives_back_the_program_total_mean_time_and_last_use() {
    let mut server = server();
    server.stop();
    let usage = b"\x01\x01\x17\x08train.py\x01\x01\x09\x02\x06\x90\xda\x63\x67";
    fs::write(server.spill_directory().join("ferrow-usage"), usage).unwrap();
    server.start();
    let client = server.local();
    let info = client.stat("letters").unwrap();
    assert_eq!((&*info.program, info.total_rows), ("train.py", Some(9)));
    assert_eq!(info.last_used, SystemTime::UNIX_EPOCH + Duration::from_micros(23));
    client.open("letters").unwrap().get(0).unwrap();
    assert_eq!(client.stat("letters").unwrap().time_saved, Duration::from_nanos(3));
}

#[test]
fn a_directory_of_format_1_gives_back_the_servers_identity_sessions_and_place_in_a_pool() {
    let server = server();
    assert_eq!(server.local().server_info().unwrap().identity, 0x0123_4567_89ab_cdef);
    let sessions = server.local().sessions().unwrap();
    assert!(sessions.iter().map(|it| &it.name).eq(["default", "empty", "sweep"]));
    let client = pool([&server]);
    assert_eq!(client.stat(Key::new("mixed").in_session("sweep")).unwrap().generation, 77);
    // That key is retired through a generation far ahead of the clock.
    assert_eq!(create(&client, "gone").info().generation, (1 << 52) + 1);
}
