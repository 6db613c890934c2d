//! What somebody on the network sees of a pipe and of a pool, and what they can change.

use std::fs::{self, File};

use ferrow_testkit::{Cut, Proxy};

use crate::pipe::{ANY_PORT, listening};
use crate::samples::idx;
use crate::sandbox::{Run, Sandbox};

const ROW: &[u8; 32] = b"a row that nobody else may read.";

fn shows_a_row(capture: &[u8]) -> bool {
    capture.windows(16).any(|seen| seen == &ROW[..16])
}

fn new_secret(sandbox: &Sandbox) -> String {
    String::from_utf8(sandbox.ferrow(&["secret"]).succeeds()).unwrap()
}

/// It flips a bit of each of its first connections, somewhere past the handshake.
fn flipping(server: &str) -> Proxy {
    let (mut random, mut left) = (fastrand::Rng::with_seed(1), 0..5);
    let plan = move || match left.next() {
        Some(_) => Cut::after(random.u64(1000..30_000), random.u64(1000..30_000)).flipping_a_bit(),
        None => Cut::NEVER,
    };
    let proxy = Proxy::start(&server.parse().unwrap(), plan).unwrap();
    proxy.capture();
    proxy
}

#[test]
fn a_pipe_is_neither_read_nor_changed_on_its_way_unless_both_sides_opt_out() {
    let sandbox = Sandbox::new();
    sandbox.write("secret", new_secret(&sandbox));
    sandbox.write("in", ROW.repeat(20_000));
    for plaintext in [false, true] {
        let pipe = |side, address: &str| {
            let mut command = sandbox.ferrow(&["pipe", side, address, "--secret-file", "secret"]);
            command.args(plaintext.then_some("--plaintext"));
            command
        };
        let out = File::create(sandbox.path("out")).unwrap();
        let (mut listener, address) = listening(pipe("listen", ANY_PORT).stdout(out));
        let proxy = match plaintext {
            true => Proxy::start(&address.parse().unwrap(), || Cut::NEVER).unwrap(),
            false => flipping(&address),
        };
        proxy.capture();
        let input = File::open(sandbox.path("in")).unwrap();
        pipe("connect", &proxy.address().to_string()).stdin(input).succeeds();
        assert!(listener.end().0.success());
        assert!(fs::read(sandbox.path("out")).unwrap() == ROW.repeat(20_000));
        assert_eq!((shows_a_row(&proxy.capture()), proxy.cuts() > 0), (plaintext, !plaintext));
    }
}

#[test]
fn plaintext_on_one_side_alone_is_an_error_that_names_it() {
    let sandbox = Sandbox::new();
    for [listens, connects] in [["1", "0"], ["0", "1"]] {
        let pipe = |side, address: &str, plaintext| {
            let mut command = sandbox.ferrow(&["pipe", side, address]);
            command.env("FERROW_SECRET", "typed by hand").env("FERROW_PLAINTEXT", plaintext);
            command
        };
        let (_listener, address) = listening(&mut pipe("listen", ANY_PORT, listens));
        pipe("connect", &address, connects).fails(&["--plaintext", "both"]);
    }
}

#[test]
fn a_pools_rows_and_names_are_neither_read_nor_changed_on_their_way() {
    let (client, nodes) = (Sandbox::new(), [Sandbox::new(), Sandbox::new()]);
    let secret = new_secret(&client);
    assert_ne!(secret, new_secret(&client));
    let members = nodes.each_ref().map(|node| {
        let mut command = node.cache(&["serve", "--listen", ANY_PORT]);
        let mut server = command.env("FERROW_SECRET", &secret).start();
        (flipping(&server.says("tcp://")), server)
    });
    let pool = members.each_ref().map(|(proxy, _)| proxy.address().to_string()).join(",");
    let run = |line: &[&str]| {
        client.cache(line).env("FERROW_SERVER", &pool).env("FERROW_SECRET", &secret).succeeds()
    };
    let name = str::from_utf8(ROW).unwrap();
    client.write("rows", idx(&[20_000, 32], &ROW.repeat(20_000)));
    run(&["load", name, "rows"]);
    assert!(run(&["cat", name]) == ROW.repeat(20_000));
    for (proxy, _) in &members {
        let capture = proxy.capture();
        assert!(capture.len() > 500_000 && proxy.cuts() > 0 && !shows_a_row(&capture));
    }
}
