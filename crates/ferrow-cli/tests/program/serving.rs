//! Starting, reaching and stopping the server.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{env, fs, thread};

use nix::sys::signal::Signal;

use crate::samples::{idx, noise};
use crate::sandbox::{Run, Running, Sandbox, eventually};

fn over_tcp() -> (Sandbox, Running, String) {
    let sandbox = Sandbox::new();
    sandbox.write("secret", "open sesame\n");
    let mut server = sandbox.serve(&["--listen", "tcp://127.0.0.1:0", "--secret-file", "secret"]);
    let address = server.says("tcp://");
    (sandbox, server, address)
}

#[test]
fn without_a_server_each_command_says_how_to_start_one() {
    let sandbox = Sandbox::new();
    for command in
        [&["list"][..], &["stat", "a"], &["drop", "a"], &["cat", "a"], &["load", "a", "."]]
    {
        sandbox.cache(command).fails(&["cache.sock", "ferrow cache serve"]);
    }
}

#[test]
fn rows_loaded_over_tcp_are_read_both_ways() {
    let (sandbox, _server, address) = over_tcp();
    let data = noise(5_000_000);
    sandbox.write("rows", idx(&[5000, 1000], &data));
    sandbox
        .cache(&["load", "rows", "rows", "--server", &address, "--secret-file", "secret"])
        .succeeds();
    let remote = [("FERROW_SERVER", &*address), ("FERROW_SECRET", "open sesame")];
    assert!(sandbox.cache(&["cat", "rows"]).envs(remote).succeeds() == data);
    assert!(sandbox.cache(&["cat", "rows"]).succeeds() == data);
}

#[test]
fn tcp_needs_the_secret_even_on_loopback() {
    Sandbox::new().cache(&["serve", "--listen", "tcp://127.0.0.1:0"]).fails(&["FERROW_SECRET"]);

    let (sandbox, _server, address) = over_tcp();
    let list = || sandbox.cache(&["list", "--server", &address]);
    list().fails(&["without the server's secret"]);
    list().env("FERROW_SECRET", "open barley").fails(&["authentication", "--secret-file"]);
    list().args(["--secret-file", "absent"]).fails(&["\"absent\"", "No such file"]);
    list().args(["--secret-file", "/dev/null"]).fails(&["empty"]);
    list().args(["--secret-file", "/dev/zero"]).fails(&["64 KiB"]);

    let utf16 = "\u{feff}open sesame\r\n".encode_utf16().flat_map(u16::to_le_bytes);
    sandbox.write("from windows", utf16.collect::<Vec<_>>());
    list().args(["--secret-file", "from windows"]).succeeds();
}

#[test]
fn garbage_on_a_socket_costs_only_that_connection() {
    fn pester(mut stream: impl Read + Write, garbage: &[u8]) {
        _ = stream.write_all(garbage);
        _ = stream.read_to_end(&mut Vec::new());
    }
    let (sandbox, _server, address) = over_tcp();
    sandbox.write("rows", idx(&[3], b"abc"));
    sandbox.cache(&["load", "rows", "rows"]).succeeds();
    for garbage in
        [&noise(100_000)[..], &[0xff; 4096], b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"]
    {
        pester(TcpStream::connect(address.trim_start_matches("tcp://")).unwrap(), garbage);
        pester(UnixStream::connect(sandbox.path("run/cache.sock")).unwrap(), garbage);
    }
    assert_eq!(sandbox.cache(&["cat", "rows"]).succeeds(), b"abc");
}

#[test]
fn an_address_in_use_is_refused_and_its_server_goes_on() {
    let (sandbox, _server, address) = over_tcp();
    sandbox.cache(&["serve"]).fails(&["cache.sock", "already running"]);
    let mut second = sandbox.cache(&["serve", "--listen", &address, "--secret-file", "secret"]);
    second.env("FERROW_DIR", "second").fails(&[&address, "in use"]);
    assert!(!sandbox.path("second/cache.sock").exists());
    sandbox.cache(&["list"]).succeeds();
}

#[test]
fn a_signal_stops_the_server_in_order_and_a_killed_one_needs_no_cleaning_up() {
    let (sandbox, killed) = Sandbox::serving();
    drop(killed);
    for signal in [Signal::SIGINT, Signal::SIGTERM] {
        let mut server = sandbox.serve(&[]);
        server.signal(signal);
        assert!(server.end().0.success());
        assert_eq!(fs::read_dir(sandbox.path("run")).unwrap().count(), 0);
    }
}

#[test]
fn settings_that_make_no_sense_start_nothing() {
    let sandbox = Sandbox::new();
    sandbox.write("file", "");
    for command in ["serve", "start"] {
        for (flags, said) in [
            (["--memory", "16"], "unit"),
            (["--workers", "0"], "--workers"),
            (["--disk", "1G"], "--spill-dir"),
            (["--spill-dir", "file"], "not a directory"),
            (["--metrics", "ninety"], "such as 9100"),
            (["--group", "no such group"], "`id`"),
            (["--log-level", "loud"], "debug"),
        ] {
            sandbox.cache(&[command]).args(flags).fails(&[said]);
            assert!(!sandbox.path("run/cache.sock").exists());
        }
    }
}

#[test]
fn a_deleted_socket_is_made_again_with_its_directory() {
    let (sandbox, _server) = Sandbox::serving();
    fs::remove_dir_all(sandbox.path("run")).unwrap();
    eventually(|| sandbox.cache(&["info"]).output().unwrap().status.success());
}

#[test]
fn the_log_can_be_json_and_the_metrics_are_on_loopback() {
    let sandbox = Sandbox::new();
    let mut server = sandbox.serve(&["--log-format", "json", "--metrics", "0"]);
    sandbox.write("rows", idx(&[3], b"abc"));
    sandbox.cache(&["load", "../x\n", "rows"]).succeeds();
    server.says("loaded a cache");
    let event: serde_json::Value = serde_json::from_str(&server.says(r#"{"timestamp""#)).unwrap();
    assert_eq!([&event["message"], &event["cache"]], ["created a cache", r#""../x\n""#]);

    let address = server.says("127.0.0.1:").replace("/metrics", "");
    let (mut stream, mut page) = (TcpStream::connect(address).unwrap(), String::new());
    stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
    stream.read_to_string(&mut page).unwrap();
    assert!(page.contains("\nferrow_server_caches 1\n"), "{page}");
}

/// Runs the calling test through `sudo`, so that it can act as other users.
fn again_as_root() {
    let mut sudo = Command::new("sudo");
    sudo.arg(env::current_exe().unwrap()).args(["--exact", thread::current().name().unwrap()]);
    let output = sudo.output().expect("this test needs root or sudo");
    assert!(String::from_utf8_lossy(&output.stdout).contains("ok. 1 passed"), "{output:?}");
}

fn open_to_others() -> Sandbox {
    let sandbox = Sandbox::new();
    fs::set_permissions(sandbox.path(""), fs::Permissions::from_mode(0o755)).unwrap();
    // They may not be able to reach the program where it was built.
    Command::new("cp").arg(env!("CARGO_BIN_EXE_ferrow")).arg(sandbox.path("ferrow")).succeeds();
    sandbox
}

fn cache_as(sandbox: &Sandbox, (user, group): (u32, u32), arguments: &[&str]) -> Command {
    let mut command = Command::new(sandbox.path("ferrow"));
    command.arg("cache").args(arguments).env_clear().env("FERROW_DIR", sandbox.path("run"));
    command.current_dir(sandbox.path("")).uid(user).gid(group);
    command
}

#[test]
fn another_user_is_refused_with_the_reason_until_the_server_is_shared_with_their_group() {
    if !nix::unistd::geteuid().is_root() {
        return again_as_root();
    }
    let sandbox = open_to_others();
    let cat_as = |group| cache_as(&sandbox, (61_000, group), &["cat", "rows"]);
    let private = sandbox.serve(&[]);
    cat_as(61_001).fails(&["denied", "--group"]);
    drop(private);

    let mut shared =
        sandbox.cache(&["serve", "--group", "61001", "--memory", "64K", "--spill-dir", "spill"]);
    let mut shared = shared.gid(61_001).start();
    shared.says("ready");
    let data = noise(1_000_000);
    sandbox.write("rows", idx(&[10_000, 100], &data));
    sandbox.cache(&["load", "rows", "rows"]).succeeds();
    assert!(cat_as(61_001).succeeds() == data);
    cat_as(61_002).fails(&["denied", "--group"]);
}

#[test]
fn a_member_of_the_group_changes_only_their_own_caches_unless_they_hold_the_secret() {
    if !nix::unistd::geteuid().is_root() {
        return again_as_root();
    }
    let (sandbox, secret) = (open_to_others(), "a secret of the pool");
    let serve = |sandbox: &Sandbox| {
        let flags = ["--group", "61001", "--spill-dir", "spill", "--listen", "tcp://127.0.0.1:0"];
        let mut command = sandbox.cache(&["serve"]);
        let mut server = command.args(flags).env("FERROW_SECRET", secret).gid(61_001).start();
        server.says("ready");
        server
    };
    let [ann, bob] = [61_000, 61_002]
        .map(|user| (user, &sandbox))
        .map(|(user, sandbox)| move |line: &[&str]| cache_as(sandbox, (user, 61_001), line));
    let server = serve(&sandbox);
    sandbox.write("rows", idx(&[3], b"abc"));
    fs::set_permissions(sandbox.path("rows"), fs::Permissions::from_mode(0o644)).unwrap();
    sandbox.cache(&["load", "owner's", "rows"]).succeeds();
    for name in ["ann's", "spare"] {
        ann(&["load", name, "rows"]).succeeds();
    }
    drop(server);

    let mut server = serve(&sandbox);
    assert_eq!(bob(&["cat", "ann's"]).succeeds(), b"abc");
    assert_eq!(bob(&["stat", "ann's", "--json"]).json()["creator"], 61_000);
    bob(&["drop", "ann's"]).fails(&["belongs to user 61000"]);
    bob(&["writing", "ann's", "off"]).fails(&["belongs to user 61000"]);
    ann(&["drop", "owner's"]).fails(&["belongs to the server's owner"]);
    ann(&["session", "drop", "default"]).fails(&["belongs to the server's owner"]);
    ann(&["stop"]).fails(&["only the server's owner may stop it"]);
    ann(&["configure", "--memory", "1000TiB"]).fails(&["only the server's owner"]);
    let as_own = sandbox.client().build("ann's", ferrow::cache::CacheOptions::new());
    assert!(as_own.unwrap_err().to_string().contains("belongs to user 61000"));
    ann(&["drop", "ann's"]).succeeds();
    sandbox.cache(&["drop", "spare"]).succeeds();

    // This member of the pool is reached through its local socket, where the kernel says "Bob".
    let second = Sandbox::new();
    let mut other = serve(&second);
    let pool = [server.says("tcp://"), other.says("tcp://")].join(",");
    for line in [&["load", "pooled", "rows"][..], &["drop", "pooled"], &["drop", "owner's"]] {
        bob(line).env("FERROW_SERVER", &pool).env("FERROW_SECRET", secret).succeeds();
    }
    assert!(sandbox.caches().is_empty());
}

#[test]
fn a_running_server_takes_more_room_and_says_what_is_in_force() {
    let sandbox = Sandbox::new();
    let _server = sandbox.serve(&["--memory", "1MiB"]);
    let configure = |flags: &[&str]| sandbox.cache(&[&["configure"], flags].concat());
    configure(&["--disk", "1GiB"]).fails(&["--disk needs --spill-dir"]);
    let said = configure(&["--memory", "2MiB", "--spill-dir", "spill", "--disk", "3MiB"]).notes();
    assert!(said.contains("budget of 2") && said.contains("disk budget of 3"), "{said}");
    assert_eq!(configure(&["--memory", "2MiB", "--spill-dir", "./spill/", "--quiet"]).notes(), "");
    configure(&["--memory", "1MiB"]).fails(&["memory budget of 2", "cannot shrink"]);
    configure(&["--spill-dir", "other"]).fails(&["/spill", "keeps its first"]);
    assert!(!sandbox.path("other").exists());
}
