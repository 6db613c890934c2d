//! Each transport is tried with a real message, which stays within the machine.

use std::time::Duration;

use anyhow::{Result, ensure};
use ferrow::fabric::{self, ProviderInfo, Survey};
use ferrow::socket::plaintext_from_environment;
use ferrow::{Address, ConnectOptions, Message, PeerInfo, Secret, Transports};

use super::{Finding, State};

const TIMEOUT: Duration = Duration::from_secs(10);
/// Large enough that a provider moves it by RMA, and so has to register it.
const MESSAGE_BYTES: usize = 1 << 20;
const GOT_THROUGH: &str = "a message got through";
const LOG_HELP: &str = "run with FI_LOG_LEVEL=warn to hear libfabric's side";
const CARD_HELP: &str = "check that the card's port is up and has an address, raise ulimit -l, \
    name another card with FERROW_FABRIC_CARD, or run with FI_LOG_LEVEL=warn";
/// The providers that need no card, and so can be tried on loopback.
const SOFTWARE: [&str; 3] = ["tcp", "sockets", "shm"];
/// The providers for cards, each with what it takes.
const HARDWARE: [(&str, &str); 3] = [
    ("verbs", "an InfiniBand, RoCE or iWARP card, and rdma-core"),
    ("efa", "an AWS instance with an Elastic Fabric Adapter, and its driver"),
    ("cxi", "an HPE Slingshot card, and a libfabric built for it"),
];

pub(super) fn sockets() -> Vec<Finding> {
    let at = |text: &str| send_test_message(&text.parse()?);
    let local = |scheme: &str| {
        let folder = tempfile::tempdir()?;
        at(&format!("{scheme}://{}/socket", folder.path().display()))
    };
    vec![
        Finding::of("tcp", at("tcp://127.0.0.1:0"), "bring loopback up: ip link set lo up"),
        Finding::of("tcp over IPv6", at("tcp://[::1]:0"), "use IPv4 addresses, or enable IPv6"),
        Finding::of("unix", local("unix"), "set TMPDIR to a local folder that you can write to"),
        Finding::of("shm", local("shm"), "it needs what unix does, and memfd_create with seals"),
    ]
}

/// What a connection with a secret gets in this environment.
pub(super) fn encryption() -> Finding {
    let is_encrypted = || {
        let transports = Transports::new().plaintext(plaintext_from_environment()?);
        Ok(try_out(&transports.secret(Secret::random()?), &"tcp://127.0.0.1:0".parse()?)?.encrypted)
    };
    match is_encrypted() {
        Ok(false) => Finding::new("encryption", State::Low, "off, since FERROW_PLAINTEXT is set")
            .help("unset it, unless you trust everyone on the network"),
        on => {
            let on = on.map(|_| "on for connections that have a secret");
            Finding::of("encryption", on, "it needs what tcp does, and FERROW_PLAINTEXT unset")
        }
    }
}

pub(super) fn fabrics() -> Vec<Finding> {
    let Survey { version: (major, minor), providers, .. } = match fabric::survey() {
        Ok(survey) => survey,
        Err(error) => {
            let finding = Finding::new("libfabric", State::Missing, error);
            return vec![finding.help("only ofi+ addresses need it")];
        }
    };
    let mut findings = vec![Finding::new("libfabric", State::Ok, format!("{major}.{minor}"))];
    findings.extend(providers.iter().map(provider));
    let needs =
        SOFTWARE.map(|name| (name, "a libfabric built with it")).into_iter().chain(HARDWARE);
    for (name, needs) in needs.filter(|(name, _)| providers.iter().all(|it| it.name != *name)) {
        let finding =
            Finding::new(&scheme(name), State::Missing, "libfabric does not offer it here");
        findings
            .push(finding.help(format!("it needs {needs}; FI_PROVIDER, if set, must allow it")));
    }
    findings
}

fn scheme(provider: &str) -> String {
    format!("{}{provider}", fabric::SCHEME_PREFIX)
}

fn provider(found: &ProviderInfo) -> Finding {
    let scheme = scheme(&found.name);
    let kinds = [("msg", found.msg), ("rdm", found.rdm)].into_iter().filter(|(_, has)| *has);
    let kinds = kinds.map(|(kind, _)| kind).collect::<Vec<_>>().join(" and ") + " endpoints";
    let is_hardware = !found.cards.is_empty();
    if !(is_hardware || SOFTWARE.contains(&&*found.name)) {
        let finding = Finding::new(&scheme, State::Found, format!("{kinds}; not tried"));
        return finding.help("try it with `ferrow perf`");
    }
    let cards = if is_hardware { format!(" on {}", found.cards.join(", ")) } else { String::new() };
    // Only the greeting goes over loopback. The rest goes through a card, if there is one.
    let tried = || try_out(&Transports::new(), &format!("{scheme}://127.0.0.1:0").parse()?);
    match (tried(), &found.direct_rma_needs) {
        (Ok(PeerInfo { direct_rma: false, .. }), Some(needs)) => {
            let detail = format!("it works, but copies what the card could move; {kinds}{cards}");
            Finding::new(&scheme, State::Low, detail).help(format!("it needs {needs}"))
        }
        (tried, _) => {
            let tried = tried.map(|_| format!("{GOT_THROUGH}; {kinds}{cards}"));
            Finding::of(&scheme, tried, if is_hardware { CARD_HELP } else { LOG_HELP })
        }
    }
}

fn send_test_message(address: &Address) -> Result<&'static str> {
    try_out(&Transports::new(), address).map(|_| GOT_THROUGH)
}

fn try_out(transports: &Transports, address: &Address) -> Result<PeerInfo> {
    let (server, client) = (transports.endpoint()?, transports.endpoint()?);
    let address = server.listen(address)?;
    server.accept_all()?;
    let connection = client.connect(&address, &ConnectOptions::default().with_timeout(TIMEOUT))?;
    let message = Message::new(Vec::from_iter((0..=250).cycle().take(MESSAGE_BYTES)));
    connection.send(&message)?;
    let received = server.recv_timeout(TIMEOUT)?.1;
    ensure!(received.payload() == message.payload(), "the message was changed");
    Ok(connection.peer_info()?)
}
