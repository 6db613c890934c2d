//! A pool whose nodes are network namespaces, each with its own directory of sockets.

use std::io::Read;
use std::process::{Command, Stdio};

use ferrow::cache::{
    Batch, CacheOptions, Client, Column, ElementType, Error, Layout, Row, Servers,
};
use ferrow::{Address, Secret, Transports};
use ferrow_trials::Hosts;
use nix::sys::signal::Signal;

use crate::sandbox::{Run, Running, Sandbox, eventually};

const SECRET: &str = "the secret of the pool";

struct Cluster {
    hosts: Hosts,
    sandbox: Sandbox,
    scheme: &'static str,
}

impl Cluster {
    fn start(scheme: &'static str) -> (Self, [Running; 3]) {
        let cluster = Self { hosts: Hosts::new(3).unwrap(), sandbox: Sandbox::new(), scheme };
        let servers = [0, 1, 2].map(|node| cluster.serve(node));
        (cluster, servers)
    }

    fn address(&self, node: usize) -> String {
        format!("{}://{}:7000", self.scheme, self.hosts.address(node))
    }

    /// `ferrow cache` on `node`, with the whole pool in FERROW_SERVER.
    fn cache(&self, node: usize, arguments: &[&str]) -> Command {
        let mut command = self.hosts.command(node, env!("CARGO_BIN_EXE_ferrow"));
        let list = String::from_iter((0..3).map(|it| self.address((node + it) % 3) + ", "));
        command
            .arg("cache")
            .args(arguments)
            .current_dir(self.sandbox.path(""))
            .stdin(Stdio::null());
        command.env("FERROW_DIR", self.sandbox.path(format!("run-{node}")));
        command.env("FERROW_SERVER", list).env("FERROW_SECRET", SECRET);
        command
    }

    fn serve(&self, node: usize) -> Running {
        let (address, spill) = (self.address(node), format!("spill-{node}"));
        let mut server =
            self.cache(node, &["serve", "--listen", &address, "--spill-dir", &spill]).start();
        server.says("ready");
        server
    }

    /// Loads 100 rows of 70,000 bytes, and returns them.
    fn load(&self, seed: u64) -> Vec<u8> {
        let mut data = vec![0; 7_000_000];
        fastrand::Rng::with_seed(seed).fill(&mut data);
        let header = [0x802, 100, 70_000].map(u32::to_be_bytes);
        self.sandbox.write("rows.idx", [header.as_flattened(), &data].concat());
        self.cache(0, &["load", "rows", "rows.idx"]).succeeds();
        data
    }
}

#[test]
fn the_commands_treat_three_nodes_as_one_cache() {
    for scheme in ["tcp", "ofi+tcp"] {
        let (cluster, _servers) = Cluster::start(scheme);
        let data = cluster.load(1);
        assert!(cluster.cache(1, &["cat", "rows"]).succeeds() == data);
        let stat = cluster.cache(2, &["stat", "rows", "--json"]).json();
        let rows =
            stat["members"].as_array().unwrap().iter().map(|it| it["rows"].as_u64().unwrap());
        assert_eq!((rows.filter(|&rows| rows > 0).count(), &stat["rows"]), (3, &100.into()));
        for command in [&["stat", "rows"][..], &["info"]] {
            let text = String::from_utf8(cluster.cache(0, command).succeeds()).unwrap();
            assert!((0..3).all(|node| text.contains(&cluster.address(node))), "{text}");
        }
        cluster.cache(0, &["list"]).env("FERROW_SECRET", "another").fails(&[&cluster.address(0)]);
        let mut alone = cluster.cache(0, &["cat", "rows"]);
        alone.env_remove("FERROW_SERVER").fails(&["has no row"]);
        cluster.cache(1, &["stop"]).succeeds();
        cluster.cache(1, &["list"]).fails(&["cannot connect"]);
    }
}

#[test]
fn cat_names_a_member_that_is_down_and_never_gives_the_rows_that_it_missed_the_drop_of() {
    let (cluster, [_first, _second, third]) = Cluster::start("tcp");
    cluster.load(1);
    drop(third);
    cluster.cache(0, &["cat", "rows"]).fails(&["not whole", &cluster.address(2)]);
    cluster.cache(0, &["drop", "rows"]).fails(&[&cluster.address(2), "--give-up-lost-members"]);
    cluster.cache(0, &["drop", "rows", "--give-up-lost-members"]).succeeds();
    cluster.cache(0, &["load", "rows", "rows.idx"]).fails(&["every member", &cluster.address(2)]);
    let _third = cluster.serve(2);
    let data = cluster.load(2);
    assert!(cluster.cache(2, &["cat", "rows"]).succeeds() == data);
}

#[test]
fn cat_fails_if_a_member_is_cut_off_while_it_writes() {
    let (mut cluster, _servers) = Cluster::start("tcp");
    let data = cluster.load(1);
    let mut cat =
        cluster.cache(0, &["cat", "rows"]).args(["0..100"; 100]).stdout(Stdio::piped()).start();
    let (mut output, mut written) = (cat.child.stdout.take().unwrap(), vec![0]);
    output.read_exact(&mut written).unwrap();
    cluster.hosts.drop_packets(2, 0).unwrap();
    output.read_to_end(&mut written).unwrap();
    let (status, said) = cat.end();
    assert!(!status.success() && said.contains(&cluster.address(2)), "{said}");
    assert!(written.chunks(data.len()).all(|chunk| data.starts_with(chunk)));
}

/// Servers on loopback that are told to listen, as under torchrun.
fn told_to_listen(sandbox: &Sandbox) -> (Address, Secret) {
    let local = Client::connect(Transports::new(), Address::unix(sandbox.path("run/cache.sock")));
    local.unwrap().listen(&"tcp://127.0.0.1:0".parse().unwrap()).unwrap()
}

#[test]
fn a_frozen_member_is_waited_for_once_and_is_used_again_when_it_thaws() {
    let nodes = [(); 2].map(|()| Sandbox::serving());
    let add = |servers: Servers, (sandbox, _): &(Sandbox, Running)| {
        let (address, secret) = told_to_listen(sandbox);
        assert_eq!(told_to_listen(sandbox).0, address);
        servers.with_group(Transports::new().secret(secret), [address])
    };
    let client =
        Client::connect(Transports::new(), nodes.iter().fold(Servers::new([]), add)).unwrap();
    let (mut cache, _) = client.create("rows", CacheOptions::new().recomputable()).unwrap();
    let layout = Layout::new([Column::new("id", ElementType::U8, [8])]).unwrap();
    let mut computed_in_an_epoch = || {
        let mut computed = 0;
        // A timeout for each of these batches would take the test far past any patience.
        for ids in Vec::from_iter(0..600u64).chunks(10) {
            let rows = cache.get_or_compute(ids, |id| -> Result<_, Error> {
                computed += 1;
                Row::new(&layout, &[&id.to_le_bytes()])
            });
            assert!(rows.unwrap().iter().zip(ids).all(|(row, id)| row.bytes() == id.to_le_bytes()));
        }
        computed
    };
    assert_eq!(computed_in_an_epoch(), 600);
    let hits = || nodes[1].0.cache(&["stat", "rows", "--json"]).json()["hits"].clone();
    let its_rows = nodes[1].0.cache(&["stat", "rows", "--json"]).json()["rows"].clone();
    nodes[1].1.signal(Signal::SIGSTOP);
    assert_eq!(its_rows, computed_in_an_epoch());
    nodes[1].1.signal(Signal::SIGCONT);
    eventually(|| computed_in_an_epoch() == 0 && hits().as_u64() >= its_rows.as_u64());
}

#[test]
fn a_server_keeps_its_identity_across_a_kill_without_a_spill_directory() {
    let identity = |sandbox: &Sandbox| {
        let _server = sandbox.serve(&[]);
        sandbox.cache(&["info", "--json"]).json()["members"][0]["identity"].clone()
    };
    let [one, other] = [(); 2].map(|()| Sandbox::new());
    assert_eq!(identity(&one), identity(&one));
    assert_ne!(identity(&one), identity(&other));
}

#[test]
fn rows_of_every_size_land_in_order_over_a_fabric_even_after_a_fetch_is_given_up() {
    let nodes = [(); 2].map(|()| Sandbox::new());
    let mut servers = nodes.each_ref().map(|node| {
        let flags = [
            "serve",
            "--listen",
            "ofi+tcp://127.0.0.1:0",
            "--memory",
            "8MiB",
            "--spill-dir",
            "spill",
            "--plaintext",
        ];
        node.cache(&flags).env("FERROW_SECRET", SECRET).start()
    });
    let addresses = servers.each_mut().map(|it| it.says("ofi+tcp://").parse::<Address>().unwrap());
    let row = |id: u64| {
        let mut bytes = vec![0; [150_000, 40_000, 3, 2_500_001, 0, 150_000][id as usize % 6]];
        fastrand::Rng::with_seed(id).fill(&mut bytes);
        let column = Column::new("data", ElementType::U8, [bytes.len() as u64]);
        Row::new(&Layout::new([column]).unwrap(), &[&bytes]).unwrap()
    };
    let (ids, rows) = (Vec::from_iter(0..36), Vec::from_iter((0..36).map(row)));
    for (name, members) in [("one", &addresses[..1]), ("pool", &addresses)] {
        let transports = Transports::new().secret(Secret::new(SECRET).unwrap()).plaintext(true);
        let client =
            Client::connect(transports, Servers::new(members.to_vec()).rma_from(0)).unwrap();
        let (cache, _) = client.create(name, CacheOptions::new()).unwrap();
        // Each member's first row is large, so that the first fetch expects large ones.
        (100..120).for_each(|id| _ = cache.put(id, rows[0].borrowed()).unwrap());
        ids.iter().for_each(|&id| _ = cache.put(id, rows[id as usize].borrowed()).unwrap());

        let mut batch = Batch::new();
        client.open(name).unwrap().gather_batch(&[&ids[..], &[99]].concat(), &mut batch).unwrap();
        assert!(batch.iter().eq(rows.iter().map(|it| Some(it.borrowed())).chain([None])));
        let given_up =
            client.open(name).unwrap().for_each(&ids, |_, _| Err(Error::Invalid("enough".into())));
        assert!(matches!(given_up, Err(Error::Invalid(text)) if text == "enough"));
        let expected = Vec::from_iter(rows.iter().map(Row::bytes)).concat();
        let mut out = vec![0; expected.len()];
        client.open(name).unwrap().gather(&ids, &mut out).unwrap();
        assert!(out == expected);
    }
}
