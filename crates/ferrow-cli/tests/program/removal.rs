//! Dropping caches by name or pattern, and pruning.

use ferrow::cache::{CacheOptions, Key};

use crate::samples::idx;
use crate::sandbox::{Run, Sandbox, eventually};

/// Makes recomputable caches, and waits until the server knows that they are closed.
fn leave_behind(sandbox: &Sandbox, keys: impl IntoIterator<Item = impl Into<Key>>) {
    let client = sandbox.client();
    for key in keys.into_iter().map(Into::into) {
        client.create(&key, CacheOptions::new().recomputable()).unwrap();
        eventually(|| client.stat(&key).unwrap().clients == 0);
    }
}

fn load(sandbox: &Sandbox, arguments: &[&str]) {
    sandbox.write("rows", idx(&[2], b"ab"));
    sandbox.cache(&["load"]).args(arguments).arg("rows").succeeds();
}

#[test]
fn a_name_drops_all_its_fingerprints_unless_one_cannot_be_recomputed() {
    let (sandbox, _server) = Sandbox::serving();
    let versions = ["", "v1", "v2"].map(|it| Key::new("train").with_fingerprint(it));
    leave_behind(&sandbox, &versions);
    leave_behind(&sandbox, ["train-2"]);
    assert_eq!(sandbox.cache(&["drop", "train"]).notes().matches("dropped").count(), 3);
    assert_eq!(sandbox.caches(), ["train-2"]);

    leave_behind(&sandbox, &versions);
    load(&sandbox, &["train", "--fingerprint", "gold"]);
    sandbox.cache(&["drop", "train"]).fails(&["\"gold\" cannot be recomputed", "--force"]);
    assert_eq!(sandbox.caches().len(), 5);
    sandbox.cache(&["drop", "train", "--force"]).succeeds();
    assert_eq!(sandbox.caches(), ["train-2"]);
}

#[test]
fn a_pattern_drops_nothing_that_cannot_be_recomputed_unless_it_is_forced() {
    let (sandbox, _server) = Sandbox::serving();
    sandbox.cache(&["session", "create", "sweep"]).succeeds();
    leave_behind(&sandbox, ["train-a", "train-b", "val"]);
    leave_behind(&sandbox, [Key::new("train-a").in_session("sweep")]);
    load(&sandbox, &["train-gold"]);
    for pattern in ["train-*", "*gold"] {
        sandbox.cache(&["drop", pattern]).fails(&["\"train-gold\" cannot be", "--force"]);
    }
    let foreseen = sandbox.cache(&["drop", "train-*", "--force", "--dry-run"]).notes();
    assert_eq!((foreseen.matches("would drop").count(), sandbox.caches().len()), (3, 5));

    sandbox.cache(&["drop", "train-?"]).succeeds();
    assert_eq!(sandbox.caches(), ["train-gold", "val", "train-a"]);
    sandbox.cache(&["drop", "train-?"]).fails(&["\"train-?\"", "ferrow cache list"]);
    sandbox.cache(&["drop", "*", "--force"]).succeeds();
    assert_eq!(sandbox.caches(), ["train-a"]);
}

#[test]
fn a_name_that_looks_like_a_pattern_is_dropped_alone() {
    let (sandbox, _server) = Sandbox::serving();
    leave_behind(&sandbox, ["a1", "a*", "a?"]);
    load(&sandbox, &["a[1]"]);
    sandbox.cache(&["drop", "a*", "--fingerprint", "other"]).fails(&["\"other\""]);
    for (command, name) in [("drop", "a*"), ("drop", "a[1]"), ("prune", "a?")] {
        sandbox.cache(&[command, name]).succeeds();
    }
    sandbox.cache(&["drop", "a*", "--exact"]).fails(&["\"a*\""]);
    assert_eq!(sandbox.caches(), ["a1"]);
}

#[test]
fn prune_drops_the_unused_recomputable_caches_that_it_is_asked_for_and_says_what_that_freed() {
    let (sandbox, _server) = Sandbox::serving();
    sandbox.cache(&["session", "create", "sweep"]).succeeds();
    leave_behind(&sandbox, ["open", "train-a", "val"]);
    leave_behind(&sandbox, ["other", "train-b"].map(|it| Key::new(it).in_session("sweep")));
    load(&sandbox, &["train-gold"]);
    let _open = sandbox.client().open("open").unwrap();
    let prune = |flags: &[&str]| sandbox.cache(&["prune"]).args(flags).notes();

    assert!(prune(&["--older-than", "30d"]).starts_with("nothing to prune"));
    assert!(prune(&["--dry-run"]).contains("would drop 4 caches, which would free"));
    assert_eq!(sandbox.caches().len(), 6);
    let said = prune(&["train-*", "--older-than", "1us"]);
    assert!(
        said.contains("dropped \"train-a\"") && said.contains("2 caches, which freed"),
        "{said}"
    );
    prune(&["--session", "sweep"]);
    assert_eq!(sandbox.caches(), ["open", "train-gold", "val"]);
    prune(&[]);
    assert_eq!(sandbox.caches(), ["open", "train-gold"]);

    sandbox.cache(&["prune", "--older-than", "7"]).fails(&["unit", "7d"]);
    sandbox.cache(&["prune", "--session", "swep"]).fails(&["no session"]);
}
