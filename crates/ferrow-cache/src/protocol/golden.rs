//! The codes and bytes of messages, which must not change within a version.

use std::fmt::Debug;

use super::*;
use crate::Decline;

fn keeps<T: Encode + Decode<()> + PartialEq + Debug>(value: T, golden: &[u8]) {
    assert_eq!(encode(&value), golden, "{value:?}");
    assert_eq!(decode::<T>(golden).unwrap(), value);
}

#[test]
fn requests_keep_their_bytes() {
    let key = || Key::new("a").in_session("s");
    keeps(Request::Stop, b"\x03");
    keeps(Request::DropSession("s".into()), b"\x06\x01s");
    keeps(Request::Drop(key().with_fingerprint("f")), b"\x09\x01s\x01a\x01\x01f");
    keeps(Request::Attach(HandleId(2), Target::Generation(300)), b"\x0a\x02\x03\xfb\x2c\x01");
    let options = CacheOptions::new().memory_limit(9).spill(false).recomputable();
    keeps(
        Target::Created { key: key(), options, is_loaded: true },
        b"\x01\x01s\x01a\0\x01\x09\x01\0\x01\x01",
    );
    keeps(Request::Cancel, b"\x0c");
    keeps(Request::On(HandleId(2), Operation::Claim { waits: true }), b"\x0d\x02\x0a\x01");
    keeps(Operation::Flush, b"\x10");
    keeps(Operation::FinishShare { rows: 7 }, b"\x11\x07");
    keeps(Request::Retire { scope: Scope(3), through: 4 }, b"\x0e\x03\x04");
    let share = Share { generation: 5, owners: vec![6, 7], rows: 8 };
    keeps(
        Target::Share { key: key(), options: None, share },
        b"\x05\x01s\x01a\0\0\x05\x02\x06\x07\x08",
    );
    let rows = PutRows::Whole(vec![Run { rows: 2, layout: Some(vec![0, 0]) }]);
    let staged = Some(Staged { offset: 3, bytes: 4, checksum: 5 });
    keeps(Operation::Put(Put { rows, staged }), b"\x06\0\x01\x02\x01\x02\0\0\x01\x03\x04\x05");
}

#[test]
fn replies_keep_their_bytes() {
    let reason = Decline::MemoryBudget(9);
    keeps(Reply::Refused(Refusal::Declined { reason, rows: 8 }), b"\0\x0c\0\x09\x08");
    keeps(Reply::Dropped { caches: 2 }, b"\x05\x02");
    keeps(Reply::Rows(vec![Run { rows: 2, layout: None }]), b"\x0a\x01\x02\0");
    let stored = Stored { added: 1, present: 2, declined: 3, reason: Some(Decline::WritingOff) };
    keeps(Reply::Stored(stored), b"\x0b\x01\x02\x03\x01\x07");
    let parts = vec![LandedPart { reply: vec![1], bytes: 9 }];
    keeps(Reply::Landed { sequence: 5, parts }, b"\x10\x05\x01\x01\x01\x09");
    keeps(Reply::Schema(None), b"\x0e\0");
}
