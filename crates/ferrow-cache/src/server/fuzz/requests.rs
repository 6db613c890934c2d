//! Any bytes, as what a local and a remote client send to a server, and as its replies.
//!
//! The input is messages. Each is a byte that picks the client, the lengths of its metadata and
//! of its payload in a byte each, and then those.

use std::collections::HashMap;
use std::fmt::Debug;

use super::inline::{InlineServer, bytes_layout, put};
use crate::model::{CacheOptions, Error, Key, Row};
use crate::protocol::row_stream::Unpacker;
use crate::protocol::{
    self, Decode, Encode, HandleId, Operation, Put, PutRows, Reply, Request, Target, pack_ids,
};
use crate::server::ops::Dispatcher;
use crate::store::Resource;

const BUDGET_BYTES: u64 = 64 << 10;
/// After each message the rows with these ids are looked at.
const WATCHED: [u64; 4] = [0, 1, 2, 3];

/// Checks that no row changes or goes, and that nothing is left over. Says whether every request
/// was carried out.
pub fn check(mut input: &[u8]) -> bool {
    let mut server = InlineServer::start(BUDGET_BYTES, None).unwrap();
    let mut clients = [true, false].map(|is_local| server.admit(is_local));
    let (mut watcher, mut seen, mut is_sound) = (server.admit(false), HashMap::new(), true);
    while let [client, metadata, payload, ref rest @ ..] = *input
        && let Some((metadata, rest)) = rest.split_at_checked(metadata.into())
        && let Some((payload, rest)) = rest.split_at_checked(payload.into())
    {
        input = rest;
        read_as_client(metadata, payload);
        let Some(request) = decode(metadata) else {
            is_sound = false;
            continue;
        };
        let replies = server.ask(&mut clients[usize::from(client % 2)], request, payload);
        is_sound &= !matches!(replies[..], [(Reply::Refused(_), _)]);
        assert!(server.store().budget.used(Resource::Memory) <= BUDGET_BYTES);
        watch(&mut server, &mut watcher, &mut seen);
    }

    clients.into_iter().for_each(|client| server.part(client));
    let entries = Vec::from_iter(server.store().catalog.lock().entries().cloned());
    for entry in entries {
        assert_eq!(entry.info().clients, 0, "{} is still held", entry.key);
        server.ask(&mut watcher, Request::Drop(entry.key.clone()), &[]);
    }
    let used = [Resource::Memory, Resource::Descriptors].map(|it| server.store().budget.used(it));
    assert_eq!(used, [0, 0], "the budget did not come back");
    is_sound
}

/// A cache that is put into, one that is loaded, and their management.
pub fn samples() -> Vec<Vec<u8>> {
    use Operation::*;
    let (handle, key) = (HandleId(1), || Key::new("a"));
    let send = |request: Request, payload: &[u8]| {
        let metadata = protocol::encode(&request);
        [&[0, metadata.len() as u8, payload.len() as u8], &metadata[..], payload].concat()
    };
    let on = |operation, payload: &[u8]| send(Request::On(handle, operation), payload);
    let create = |assigns_ids| {
        let options = CacheOptions::new().memory_limit(60_000).recomputable();
        send(Request::Attach(handle, Target::Created { key: key(), options, assigns_ids }), b"")
    };
    let piece = |offset| {
        let rows = PutRows::Piece { layout: bytes_layout(4), offset };
        Put(self::Put { rows, staged: None })
    };
    let rows = |ids: &[u64], bytes: &[u8]| [&pack_ids(ids), bytes].concat();
    let putting = [
        create(false),
        on(Claim { waits: true }, &rows(&[0, 2, 3], b"")),
        on(put(2, 3), &rows(&[2, 0], b"cccaaa")),
        on(piece(0), &rows(&[1], b"bb")),
        on(piece(2), &rows(&[1], b"bb")),
        on(Release, &rows(&[3], b"")),
        on(Fetch, &rows(&[0, 1, 9], b"")),
        on(Present { first: 0, last: 9 }, b""),
        on(Map { run: 0, segments: 0 }, b""),
        on(Counters, b""),
        on(Creator("c".into()), b""),
        on(Describe { program: "p".into(), total_rows: Some(4) }, b""),
        on(Computed { rows: 2, nanos: 9 }, b""),
        on(SetWritable(false), b""),
        on(Close, b""),
        send(Request::Prune { generation: 1, last_used_micros: 2 }, b""),
    ];
    let loading = [
        create(true),
        on(put(2, 1), b"ab"),
        on(piece(0), b"cccc"),
        on(Finish { pool_rows: 0 }, b""),
        send(Request::List { after: None }, b""),
        send(Request::CreateSession("s".into()), b""),
        send(Request::DropSession("s".into()), b""),
        send(Request::Drop(key()), b""),
    ];
    vec![putting.concat(), loading.concat()]
}

/// Whatever is decoded must mean the same once it has been passed on.
fn decode<T: Decode<()> + Encode + PartialEq + Debug>(bytes: &[u8]) -> Option<T> {
    let value = protocol::decode(bytes).ok()?;
    assert_eq!(protocol::decode::<T>(&protocol::encode(&value)).unwrap(), value);
    Some(value)
}

/// Takes a message as a reply. If it holds rows, they must be its payload, no more and no less.
fn read_as_client(metadata: &[u8], payload: &[u8]) {
    let Some(Reply::Rows(runs)) = decode(metadata) else { return };
    let mut bytes = Vec::new();
    let mut unpacker = Unpacker::default();
    let fed = unpacker.accept(runs, payload.to_vec().into()).and_then(|()| {
        while unpacker.has_piece()? {
            let piece = unpacker.piece();
            assert!(piece.is_none_or(|it| it.is_last == (it.bytes.len() == it.layout.row_bytes())));
            bytes.extend_from_slice(piece.map_or(&[], |piece| piece.bytes));
        }
        Ok::<_, Error>(())
    });
    assert!(fed.is_err() || bytes == payload);
}

fn watch(server: &mut InlineServer, watcher: &mut Dispatcher, seen: &mut HashMap<(u64, u64), Row>) {
    let handle = HandleId(0);
    let generations =
        Vec::from_iter(server.store().catalog.lock().entries().map(|it| it.generation));
    for generation in generations {
        server.ask(watcher, Request::Attach(handle, Target::Generation(generation)), &[]);
        let rows = server.fetch(watcher, handle, &WATCHED).unwrap_or_default();
        for (id, row) in WATCHED.into_iter().zip(rows) {
            let before = seen.remove(&(generation, id));
            assert!(before.is_none() || before == row, "row {id} was {before:?}, and is {row:?}");
            seen.extend(row.map(|row| ((generation, id), row)));
        }
        server.ask(watcher, Request::On(handle, Operation::Close), &[]);
    }
}

#[test]
fn no_request_changes_a_row_or_leaves_anything_behind() {
    ferrow_testkit::check_mutants(&samples(), 500, check);
}
