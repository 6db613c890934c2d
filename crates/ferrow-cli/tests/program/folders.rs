//! Loading folders.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;

use nix::{sys::stat::Mode, unistd::mkfifo};

use crate::sandbox::{Run, Sandbox};

#[test]
fn files_become_rows_in_the_byte_order_of_their_paths() {
    let (sandbox, _server) = Sandbox::serving();
    let sorted: [&[u8]; 8] =
        [b".hidden", b"B", b"a b", b"a.txt", b"a/deep/er", b"a0", "кот".as_bytes(), b"\xff\n"];
    for name in sorted.into_iter().rev() {
        sandbox.write(OsStr::from_bytes(&[b"my files/", name].concat()), name);
    }
    sandbox.write("my files/A", "");
    fs::create_dir(sandbox.path("my files/hollow")).unwrap();

    assert_eq!(sandbox.cache(&["load", "files", "my files/", "--json"]).json()["rows"], 9);
    assert_eq!(sandbox.cache(&["cat", "files"]).succeeds(), sorted.concat());
    assert_eq!(sandbox.cache(&["cat", "files", "1"]).succeeds(), b"");
}

#[test]
fn a_folder_without_files_is_refused_as_empty() {
    let (sandbox, _server) = Sandbox::serving();
    fs::create_dir_all(sandbox.path("files/hollow")).unwrap();
    sandbox.cache(&["load", "none", "files"]).fails(&["\"files\" is empty"]);
    assert!(sandbox.caches().is_empty());
}

#[test]
fn links_to_files_and_folders_are_followed() {
    let (sandbox, _server) = Sandbox::serving();
    sandbox.write("store/one", "1");
    sandbox.write("view/b.txt", "2");
    symlink("../store/one", sandbox.path("view/a")).unwrap();
    symlink("../store", sandbox.path("view/b")).unwrap();
    sandbox.cache(&["load", "files", "view"]).succeeds();
    assert_eq!(sandbox.cache(&["cat", "files"]).succeeds(), b"121");
}

#[test]
fn an_entry_that_cannot_be_a_row_is_named_and_nothing_is_loaded() {
    let (sandbox, _server) = Sandbox::serving();
    sandbox.write("files/a/good", "1");
    let odd = sandbox.path("files/a/odd");
    let refused = |cause| {
        sandbox.cache(&["load", "files", "files"]).fails(&["files/a/odd", cause]);
        assert!(sandbox.caches().is_empty());
        fs::remove_file(&odd).unwrap();
    };
    for (target, cause) in [
        ("..", "loop"),
        ("odd", "levels of symbolic links"),
        ("nowhere", "No such file"),
        // Reading this at its start fails for every user, root too.
        ("/proc/self/mem", "Input/output error"),
        ("/proc/self/status", "changed while"),
    ] {
        symlink(target, &odd).unwrap();
        refused(cause);
    }
    mkfifo(&odd, Mode::S_IRWXU).unwrap();
    refused("a pipe");
    File::create(&odd).unwrap().set_len(2 << 30).unwrap();
    refused("cannot make a row");
}
