//! What a client does in one round. It checks every byte that comes back.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use ferrow::cache::{CacheOptions, Client};
use ferrow::runtime::{Connection, Endpoint};
use ferrow::{Address, ConnectOptions, Message, RegionHandle, Transfer};
use ferrow_testkit::pattern;

use super::echo::{LEND, REGION_BYTES};
use crate::cache::{Contents, IDS, Tally};
use crate::role;

const TIMEOUT: Duration = Duration::from_secs(60);
const MESSAGES: u64 = 200;

/// A client that works until it is killed.
#[derive(clap::Args)]
pub(crate) struct Victim {
    seed: u64,
    addresses: Vec<Address>,
}

impl Victim {
    pub(crate) fn run(self) -> Result<()> {
        role::announce(&[]);
        let mut random = Rng::with_seed(!self.seed);
        loop {
            let outcome = Load::new("victim", &self.addresses)
                .and_then(|mut it| it.round(&mut random, &mut Tally::new()));
            outcome
                .or_else(|error| if super::is_lost_peer(&error) { Ok(()) } else { Err(error) })?;
        }
    }
}

pub(super) struct Load {
    /// Of its caches.
    name: &'static str,
    clients: Vec<Client>,
    endpoint: Endpoint,
    /// Each of the echo peer's addresses, with a connection that lasts from round to round.
    peers: Vec<(Address, Option<Connection>)>,
}

impl Load {
    /// The first two addresses are the cache server's, and the rest the echo peer's.
    pub(super) fn new(name: &'static str, addresses: &[Address]) -> Result<Self> {
        let (servers, peers) = addresses.split_at_checked(2).context("too few addresses")?;
        let clients = servers
            .iter()
            .map(|it| Client::connect(super::transports(), it))
            .collect::<Result<_, _>>()?;
        let peers = peers.iter().map(|address| (address.clone(), None)).collect();
        Ok(Self { name, clients, endpoint: super::transports().endpoint()?, peers })
    }

    pub(super) fn round(&mut self, random: &mut Rng, tally: &mut Tally) -> Result<()> {
        // So that a kill may find a victim at any of them.
        let mut parts = Vec::from_iter(0..=self.peers.len());
        random.shuffle(&mut parts);
        for part in parts {
            let Some((address, lasting)) = self.peers.get_mut(part) else {
                self.use_cache(random, tally).context("in the cache")?;
                continue;
            };
            let mut visit = || {
                let connect = || {
                    self.endpoint.connect(address, &ConnectOptions::default().with_timeout(TIMEOUT))
                };
                let [old, new] = [lasting.take().map_or_else(connect, Ok)?, connect()?];
                for connection in [&old, &new] {
                    exchange(connection, random, tally)?;
                    transfer(connection, random, tally)?;
                }
                *lasting = Some(old);
                abandon(new, random, tally)
            };
            visit().with_context(|| format!("at {address}"))?;
        }
        Ok(())
    }

    fn use_cache(&self, random: &mut Rng, tally: &mut Tally) -> Result<()> {
        let (contents, writer) = (Contents(random.u64(..)), &self.clients[random.usize(..2)]);
        writer.drop_cache(self.name)?;
        let ids = Vec::from_iter(IDS);
        let (mut cache, _) = writer.create(self.name, CacheOptions::new())?;
        contents.put(&cache, &ids[..100])?;
        cache.get_or_compute(&ids, |id| anyhow::Ok(contents.row(id)))?;
        for client in &self.clients {
            client.open(self.name)?.for_each(&ids, |id, row| contents.check(id, row))?;
        }
        writer.drop_cache(self.name)?;
        *tally.entry("row put and read twice").or_default() += IDS.end;

        let mut loader = writer.load(format!("{} {}", self.name, contents.0).as_str())?;
        ids[..50]
            .iter()
            .map(|&id| contents.row(id))
            .try_for_each(|row| loader.push(row.layout(), &[row.bytes()]))?;
        *tally.entry("abandoned load").or_default() += 1;
        Ok(())
    }
}

/// Everything is sent before anything is read, and it fits in the queues on the way.
fn exchange(connection: &Connection, random: &mut Rng, tally: &mut Tally) -> Result<()> {
    let sent = Vec::from_iter((0..MESSAGES).map(|tag| {
        let most = if tag % 100 == 50 { 1 << 20 } else { 1 << random.u8(..14) };
        Message::new(pattern(random.u64(..), random.usize(..most))).with_tag(tag)
    }));
    sent.iter().try_for_each(|message| connection.send_owned_timeout(message, TIMEOUT))?;
    for message in sent {
        let echoed = connection.recv_timeout(TIMEOUT)?;
        ensure!(
            echoed.borrowed() == message.borrowed(),
            "message {} came back wrong",
            message.tag()
        );
    }
    *tally.entry("message echoed").or_default() += MESSAGES;
    Ok(())
}

fn transfer(connection: &Connection, random: &mut Rng, tally: &mut Tally) -> Result<()> {
    connection.send_owned_timeout(&Message::default().with_tag(LEND), TIMEOUT)?;
    let region = RegionHandle::from_bytes(connection.recv_timeout(TIMEOUT)?.payload())?;
    let offset = random.usize(..REGION_BYTES);
    let data = pattern(random.u64(..), random.usize(..=REGION_BYTES - offset));
    let write = connection
        .transfer_timeout(&Transfer::write(region, offset as u64, data.clone()), TIMEOUT)?;
    let read = connection
        .transfer_timeout(&Transfer::read(region, offset as u64, data.len()).fenced(), TIMEOUT)?;
    write.wait_timeout(TIMEOUT)?;
    ensure!(read.wait_timeout(TIMEOUT)? == data, "a region gave back other bytes");
    *tally.entry("region written and read").or_default() += 1;
    Ok(())
}

/// Ends a connection with its answers unread: in order, or at once.
fn abandon(connection: Connection, random: &mut Rng, tally: &mut Tally) -> Result<()> {
    connection.send_timeout(&pattern(0, 100_000), TIMEOUT)?;
    if random.bool() {
        connection.close(TIMEOUT)?;
        *tally.entry("connection closed").or_default() += 1;
    } else {
        _ = connection.close(Duration::ZERO);
        *tally.entry("connection aborted").or_default() += 1;
    }
    Ok(())
}
