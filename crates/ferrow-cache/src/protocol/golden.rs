//! The bytes of every message, which never change within a version.

use std::fmt::Debug;
use std::time::{Duration, UNIX_EPOCH};

use super::*;
use crate::format::view::Place;
use crate::model::{CacheState, Column, Decline, DiskInfo, ElementType, Field, Usage};

const KEY: &[u8] = b"\x01s\x01a\0";
const OPTIONS: &[u8] = b"\x01\x09\x01\0\x01";
const SHARE: &[u8] = b"\x05\x02\x06\x07\x08\x01\x06\x09";
const LAYOUT: &[u8] = b"\x0b\x01\0\x01xu\0\x01\0\0\0\0";
const SCHEMA: &[u8] = b"\x01\x01xu\0\x01\0\0\0\x01\x02\0\x01\x03";
const USAGE: &[u8] = b"\x17\x01p\x01\x01\x18\x02\x06";

#[track_caller]
fn keeps<T: Encode + Decode<()> + PartialEq + Debug>(value: T, golden: &[&[u8]]) {
    assert_eq!(encode(&value), golden.concat(), "{value:?}");
    assert_eq!(decode::<T>(&golden.concat()).unwrap(), value);
}

fn key() -> Key {
    Key::new("a").in_session("s")
}

fn options() -> CacheOptions {
    CacheOptions::new().memory_limit(9).spill(false).recomputable()
}

fn share() -> Share {
    Share { generation: 5, owners: vec![6, 7], rows: 8, weights: vec![Owner::new(6, 9)] }
}

fn layout() -> Layout {
    Layout::new([Column::new("x", ElementType::U8, [])]).unwrap()
}

fn schema() -> Schema {
    Schema::new([Field::new("x", ElementType::U8).with_shape([None, Some(3)])])
}

fn cache() -> (Box<CacheInfo>, Vec<u8>) {
    let info = CacheInfo {
        key: key(),
        generation: 10,
        state: CacheState::Writable,
        spills: false,
        recomputable: true,
        memory_limit_bytes: Some(9),
        rows: 11,
        rows_by_numa_node: vec![12],
        data_bytes: 13,
        memory_bytes: 14,
        disk_bytes: 15,
        id_bounds: Some((16, 17)),
        layout: Some(layout()),
        uniform: true,
        clients: 18,
        hits: 19,
        misses: 20,
        declined_rows: 21,
        damaged_rows: 22,
        last_used: UNIX_EPOCH + Duration::from_micros(23),
        program: "p".into(),
        total_rows: Some(24),
        time_saved: Duration::from_nanos(19 * 3),
        usage: Usage {
            last_used_micros: 23,
            program: "p".into(),
            is_described: true,
            total_rows: Some(24),
            computed_rows: 2,
            compute_nanos: 6,
        },
        options: options(),
        share: Some(share()),
        has_schema: true,
        creator: Some(25),
    };
    let sizes = [10, 2, 0, 1, 1, 9, 11, 1, 12, 13, 14, 15, 1, 16, 17, 1];
    let counts = [1, 18, 19, 20, 21, 22];
    (
        info.into(),
        [KEY, &sizes, LAYOUT, &counts, OPTIONS, &[1], SHARE, &[1, 1, 25, 8], USAGE].concat(),
    )
}

#[test]
fn numbers_keep_their_bytes() {
    keeps(250u64, &[b"\xfa"]);
    keeps(251u64, &[b"\xfb\xfb\0"]);
    keeps(1u64 << 16, &[b"\xfc\0\0\x01\0"]);
    keeps(1u64 << 32, &[b"\xfd\0\0\0\0\x01\0\0\0"]);
}

#[test]
fn requests_keep_their_bytes() {
    use Request::*;
    keeps(Ping, &[&[0]]);
    keeps(Server, &[&[1]]);
    keeps(FlushAll, &[&[2]]);
    keeps(Stop, &[&[3]]);
    keeps(CreateSession("s".into()), &[&[4, 1], b"s"]);
    keeps(ListSessions { after: "s".into() }, &[&[5, 1], b"s"]);
    keeps(DropSession("s".into()), &[&[6, 1], b"s"]);
    keeps(List { after: Some(key()) }, &[&[7, 1], KEY]);
    keeps(Stat(key()), &[&[8], KEY]);
    keeps(Drop(key().with_fingerprint("f")), &[&[9], b"\x01s\x01a\x01\x01f"]);
    keeps(Attach(HandleId(2), Target::Generation(4)), &[&[10, 2, 3, 4]]);
    keeps(Stage, &[&[11]]);
    keeps(Cancel, &[&[12]]);
    keeps(On(HandleId(2), Operation::Close), &[&[13, 2, 0]]);
    keeps(DropScope { scope: Scope(3), through: 4 }, &[&[14, 3, 4]]);
    keeps(Tombstones, &[&[15]]);
    keeps(Listen("t".into()), &[&[16, 1], b"t"]);
    keeps(FreeSlot, &[&[17]]);
    keeps(Prune { generation: 2, last_used_micros: 3 }, &[&[18, 2, 3]]);
    let (memory_bytes, spill_directory) = (Some(2), Some(vec![b'd']));
    keeps(
        Configure { memory_bytes, spill_directory, disk_bytes: None },
        &[&[19, 1, 2, 1, 1], b"d\0"],
    );
    keeps(Pass, &[&[20]]);
    keeps(ShowPass(vec![7]), &[&[21, 1, 7]]);
}

#[test]
fn targets_keep_their_bytes() {
    let options = options();
    keeps(Target::Existing(key()), &[&[0], KEY]);
    keeps(Target::Created { key: key(), options, assigns_ids: true }, &[&[1], KEY, OPTIONS, &[1]]);
    keeps(Target::Load(key(), Cookie(7)), &[&[2], KEY, &[7]]);
    let Share { owners, weights, .. } = share();
    let founded =
        Target::FirstShare { key: key(), options, assigns_ids: false, owners, weights, after: 7 };
    keeps(founded, &[&[4], KEY, OPTIONS, &[0, 2, 6, 7, 1, 6, 9, 7]]);
    let share = Target::Share { key: key(), options: None, assigns_ids: true, share: share() };
    keeps(share, &[&[5], KEY, &[0, 1], SHARE]);
}

#[test]
fn operations_keep_their_bytes() {
    use Operation::*;
    keeps(Report { hits: 2, misses: 3 }, &[&[1, 2, 3]]);
    keeps(Stat, &[&[2]]);
    keeps(AwaitReady, &[&[3]]);
    keeps(Map { run: 5, segments: 6 }, &[&[4, 5, 6]]);
    keeps(Fetch, &[&[5]]);
    let rows = PutRows::Whole(vec![Run { rows: 2, layout: Some(layout().encoded().into()) }]);
    let staged = Some(Staged::new(3, 4));
    keeps(Put(super::Put { rows, staged }), &[&[6, 0, 1, 2, 1], LAYOUT, &[1, 3, 4]]);
    keeps(PutRows::Piece { layout: layout(), offset: 2 }, &[&[1], LAYOUT, &[2]]);
    keeps(Finish { pool_rows: 2 }, &[&[7, 2]]);
    keeps(Leave, &[&[8]]);
    keeps(Present { first: 2, last: 3 }, &[&[9, 2, 3]]);
    keeps(Claim { waits: true }, &[&[10, 1]]);
    keeps(Release, &[&[11]]);
    keeps(Verify { id: 2 }, &[&[12, 2]]);
    keeps(SetSchema(schema()), &[&[13], SCHEMA]);
    keeps(Schema, &[&[14]]);
    keeps(SetWritable(true), &[&[15, 1]]);
    keeps(Flush, &[&[16]]);
    keeps(Progress, &[&[17]]);
    keeps(FetchInto([7; 32]), &[&[18], &[7; 32]]);
    keeps(Counters, &[&[19]]);
    keeps(Describe { program: "p".into(), total_rows: Some(2) }, &[&[20, 1, b'p', 1, 2]]);
    keeps(Creator("p".into()), &[&[21, 1, b'p']]);
    keeps(Computed { rows: 2, nanos: 3 }, &[&[22, 2, 3]]);
    keeps(Segment(2), &[&[23, 2]]);
}

#[test]
fn replies_keep_their_bytes() {
    let (info, cache) = cache();
    keeps(Reply::Refused(Refusal::NoSuchCache), &[&[0, 4]]);
    keeps(Reply::Done, &[&[1]]);
    let disk = DiskInfo { directory: "d".into(), budget_bytes: 9, used_bytes: 10, failures: 11 };
    let server = ServerInfo {
        identity: 3,
        run: 4,
        pid: 5,
        version: "v".into(),
        uptime: Duration::new(6, 99),
        memory_budget_bytes: 7,
        memory_used_bytes: 8,
        disk: Some(disk),
        caches: 12,
        clients: 13,
        workers: 14,
        numa_nodes: 15,
        preferred_cpus: vec![16],
        user: None,
    };
    let bytes =
        [2, 3, 4, 5, 1, b'v', 6, 99, 7, 8, 1, 1, b'd', 9, 10, 11, 0, 12, 13, 14, 15, 1, 16, 0, 0];
    keeps(Reply::Server(server.into()), &[&bytes]);
    keeps(Reply::Created(true), &[&[3, 1]]);
    let session = SessionInfo { name: "s".into(), caches: 2 };
    keeps(Reply::Sessions(vec![session]), &[&[4, 1, 1, b's', 2, 0]]);
    keeps(Reply::Dropped { caches: 2 }, &[&[5, 2]]);
    keeps(Reply::Caches(vec![*info.clone()]), &[&[6, 1], &cache]);
    keeps(Reply::Cache(info.clone()), &[&[7], &cache]);
    let attached = Reply::Attached { info, created: false, cookie: Some(Cookie(7)) };
    keeps(attached, &[&[8], &cache, &[0, 1, 7]]);
    let mut sequence = Sequence::default();
    sequence.extend(&[5, 6], Place::in_memory(0, 64, false), 1);
    let mapped = Mapped {
        run: 2,
        first_segment: 3,
        segments: 4,
        index_is_on_disk: false,
        spills: true,
        common: Some(layout()),
        sequence,
    };
    keeps(Reply::Mapped(mapped), &[&[9, 2, 3, 4, 0, 1, 1], LAYOUT, &[5, 2, 1, 0, 64]]);
    keeps(Reply::Rows(vec![Run { rows: 2, layout: None }]), &[&[10, 1, 2, 0]]);
    let stored = Stored { added: 1, present: 2, declined: 3, reason: Some(Decline::WritingOff) };
    keeps(Reply::Stored(stored), &[&[11, 1, 2, 3, 1, 7]]);
    keeps(Reply::Present { more: true }, &[&[12, 1]]);
    keeps(Reply::Claimed, &[&[13]]);
    keeps(Reply::Schema(Some(schema())), &[&[14, 1], SCHEMA]);
    keeps(Reply::Listening { address: "t".into(), secret: vec![7] }, &[&[15, 1, b't', 1, 7]]);
    let parts = vec![RmaPart { reply: vec![1], bytes: 9 }];
    keeps(Reply::RmaWritten { sequence: 5, parts }, &[&[16, 5, 1, 1, 1, 9]]);
    keeps(Reply::Tombstones, &[&[17]]);
    keeps(Reply::Pass(vec![7]), &[&[18, 1, 7]]);
}

#[test]
fn refusals_keep_their_bytes() {
    use Refusal::*;
    for (code, refusal) in (0..).zip([Invalid, Failed, Disk, NoSuchSession]) {
        keeps(refusal("t".into()), &[&[code, 1, b't']]);
    }
    keeps(Ambiguous(vec!["f".into()]), &[&[5, 1, 1, b'f']]);
    keeps(StillLoading, &[&[6]]);
    keeps(Dropped, &[&[7]]);
    keeps(WrongKind { assigns_ids: true }, &[&[8, 1]]);
    keeps(WrongCookie, &[&[9]]);
    keeps(NoSpillDirectory, &[&[10]]);
    let largest = vec![(key(), 7)];
    keeps(NoRoom { reason: Decline::LowHeadroom, largest }, &[&[11, 2, 1], KEY, &[7]]);
    keeps(Declined { reason: Decline::MemoryBudget(9), rows: 8 }, &[&[12, 0, 9, 8]]);
    keeps(Conflict { id: 2 }, &[&[13, 2]]);
    keeps(SchemaMismatch("t".into()), &[&[14, 1, b't']]);
    keeps(OtherGeneration, &[&[15]]);
    keeps(Unsupported, &[&[16]]);
    keeps(NotPermitted("t".into()), &[&[17, 1, b't']]);
}

#[test]
fn reasons_and_states_keep_their_bytes() {
    keeps(Decline::CacheLimit(9), &[&[1, 9]]);
    keeps(Decline::DiskBudget(9), &[&[3, 9]]);
    keeps(Decline::DiskFailed("t".into()), &[&[4, 1, b't']]);
    keeps(Decline::Descriptors(9), &[&[5, 9]]);
    keeps(Decline::System("t".into()), &[&[6, 1, b't']]);
    keeps(Decline::OwnerAway, &[&[8]]);
    keeps([CacheState::Loading, CacheState::Ready, CacheState::ReadOnly], &[&[0, 1, 3]]);
}

#[test]
fn the_fields_that_a_later_release_adds_to_a_report_are_passed_over() {
    let (info, mut cache) = cache();
    cache.splice(cache.len() - 1 - USAGE.len().., [&[12], USAGE, b"more"].concat());
    let reply = decode::<Reply>(&[&[6, 2], &cache[..], &cache].concat()).unwrap();
    assert_eq!(reply, Reply::Caches(vec![*info; 2]));
}
