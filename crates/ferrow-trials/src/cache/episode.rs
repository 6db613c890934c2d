//! One seed's run: a server, a local and a remote client, and the steps that they take.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use fastrand::Rng;
use ferrow::Address;
use ferrow::cache::{CacheOptions, Client, Error, Loader, Row};
use tempfile::TempDir;

use super::model::{Contents, IDS, Model};
use super::{Serve, Tally};
use crate::role::{self, Role};

const STEPS: usize = 60;
const NAMES: [&str; 3] = ["a", "b", "c"];
/// Room for every row.
const AMPLE_BYTES: u64 = 512 << 20;
pub(super) const LOCAL: usize = 0;

pub(crate) struct Episode {
    pub(super) random: Rng,
    pub(super) caches: BTreeMap<&'static str, Model>,
    pub(super) clients: Vec<Client>,
    pub(super) server: Role,
    pub(super) serve: Serve,
    /// Rows that were fetched. They must stay as they are, whatever follows.
    held: Vec<(Contents, u64, Row)>,
    _directory: TempDir,
}

impl Episode {
    pub(crate) fn run(seed: u64, tally: &mut Tally) -> Result<()> {
        let (mut episode, mut story) = (Self::begin(seed)?, Vec::new());
        for _ in 0..STEPS {
            let (name, client) = (NAMES[episode.random.usize(..3)], episode.random.usize(..2));
            let (kind, outcome) = episode.step(name, client, tally);
            story.push(format!("{kind}: cache {name}, {} client", ["local", "remote"][client]));
            outcome
                .with_context(|| format!("in the last of these steps:\n{}", story.join("\n")))?;
            *tally.entry(kind).or_default() += 1;
        }
        episode.audit().context("at the end")?;
        episode.release_held()
    }

    fn release_held(&mut self) -> Result<()> {
        self.held.drain(..).try_for_each(|(contents, id, row)| contents.check(id, row.borrowed()))
    }

    fn begin(seed: u64) -> Result<Self> {
        let (mut random, directory) = (Rng::with_seed(seed), tempfile::tempdir()?);
        let tcp = Address::tcp((role::own_loopback(), 0).into());
        let mut serve = Serve {
            spill_directory: directory.path().join("spill"),
            // With none at all, even the index is on disk.
            memory_bytes: [0, 200 << 10, 6 << 20, AMPLE_BYTES][random.usize(..4)],
            addresses: vec![Address::unix(directory.path().join("cache")), tcp],
        };
        let server = serve.start()?;
        let clients = server.addresses.iter().map(|it| Client::connect(role::transports(), it));
        let (clients, caches, held) =
            (clients.collect::<Result<_, _>>()?, BTreeMap::new(), Vec::new());
        Ok(Self { random, caches, clients, server, serve, held, _directory: directory })
    }

    /// Takes a step that is possible now, and names its kind. A fault that may miss adds to
    /// `tally` what it did.
    fn step(
        &mut self,
        name: &'static str,
        client: usize,
        tally: &mut Tally,
    ) -> (&'static str, Result<()>) {
        let first = self.random.u64(IDS);
        let ids = match (self.random.bool(), self.random.usize(1..40)) {
            (true, count) => Vec::from_iter((first..IDS.end).take(count)),
            (false, count) => Vec::from_iter((0..count).map(|_| self.random.u64(IDS))),
        };
        let choice = self.random.u8(..100);
        let Some(model) = self.caches.get_mut(name) else {
            return match choice {
                0..65 => ("create", self.create(name, client)),
                65..90 => ("load", self.load(name, client)),
                _ => ("kill during a load", self.kill_during_load(name, client)),
            };
        };
        let is_writable = !model.is_loaded;
        match (choice, model.present.range(first..).next()) {
            (0..22, _) if is_writable => ("put", model.put(client, &ids)),
            (22..34, _) if is_writable => ("claim", model.claim(client, &ids)),
            (34..38, _) if is_writable => ("release", model.release(client, &ids)),
            (38..42, Some(&id)) if is_writable => ("conflict", model.contradict(client, id)),
            (42..50, _) if is_writable => {
                ("read during a put", self.race(name, client, false, tally))
            }
            (50..53, _) if is_writable => {
                ("kill during a put", self.race(name, client, true, tally))
            }
            (53..58, _) => ("flush", self.flush(name, client)),
            (58..62, _) => ("reopen", self.reopen(name, client)),
            (62..67, _) => ("drop", self.drop_cache(name, client)),
            (67..69, _) => ("kill", self.kill()),
            (69..71, _) => ("stop", self.stop(client)),
            (71..74, _) => ("power cut", self.cut_power()),
            (74..77, _) if model.spills => ("damage", self.flip_bit(name, tally)),
            (90.., _) => ("gather", model.gather(client, &ids)),
            _ => {
                let hold = |rows: Vec<Option<Row>>, contents| {
                    rows[0].clone().map(|it| (contents, ids[0], it))
                };
                let fetched = model.fetch(client, &ids);
                ("fetch", fetched.map(|rows| self.held.extend(hold(rows, model.contents))))
            }
        }
    }

    pub(super) fn model(&mut self, name: &str) -> &mut Model {
        self.caches.get_mut(name).expect("steps are taken on caches that exist")
    }

    /// Checks every row of every cache, and that there is no other cache.
    pub(super) fn audit(&mut self) -> Result<()> {
        for (name, model) in &mut self.caches {
            let first = self.random.usize(..2);
            for client in [first, 1 - first] {
                model
                    .fetch(client, &Vec::from_iter(IDS))
                    .with_context(|| format!("in cache {name}"))?;
            }
            let (handle, due) = (&mut model.handles[first], model.present.len() as u64);
            if handle.stat()?.rows != due {
                // Damage that warming finds is counted when its step ends, which a flush waits for.
                handle.flush()?;
            }
            let rows = handle.stat()?.rows;
            ensure!(rows == due, "cache {name} counts {rows} rows, and has {due}");
        }
        let listed = self.clients[LOCAL].list()?;
        let names = Vec::from_iter(listed.iter().map(|it| it.key.name()));
        ensure!(names.iter().eq(self.caches.keys()), "the server lists {names:?}");
        Ok(())
    }

    fn create(&mut self, name: &'static str, client: usize) -> Result<()> {
        let spills = self.serve.memory_bytes < AMPLE_BYTES || self.random.bool();
        let (_, is_new) = self.clients[client].create(name, CacheOptions::new().spill(spills))?;
        ensure!(is_new, "the cache was there already");
        let contents = Contents(self.random.u64(..));
        self.adopt(name, contents, spills, false)
    }

    pub(super) fn begin_load(&mut self, name: &str, client: usize) -> Result<(Loader, Contents)> {
        let (mut loader, contents) =
            (self.clients[client].load(name)?, Contents(self.random.u64(..)));
        for row in (0..self.random.u64(..60)).map(|id| contents.row(id)) {
            loader.push(row.layout(), &[row.bytes()])?;
        }
        Ok((loader, contents))
    }

    fn load(&mut self, name: &'static str, client: usize) -> Result<()> {
        let (loader, contents) = self.begin_load(name, client)?;
        let rows = loader.rows();
        loader.finish()?;
        self.adopt(name, contents, true, true)?;
        self.model(name).present.extend(0..rows);
        self.note_durable(name)
    }

    fn adopt(
        &mut self,
        name: &'static str,
        contents: Contents,
        spills: bool,
        is_loaded: bool,
    ) -> Result<()> {
        let handles = self.clients.iter().map(|it| it.open(name)).collect::<Result<_, _>>()?;
        let (present, unsure, flushed, claims) = Default::default();
        self.caches.insert(
            name,
            Model { contents, is_loaded, spills, present, unsure, flushed, claims, handles },
        );
        Ok(())
    }

    fn flush(&mut self, name: &str, client: usize) -> Result<()> {
        self.model(name).handles[client].flush()?;
        self.note_durable(name)
    }

    fn reopen(&mut self, name: &str, client: usize) -> Result<()> {
        // A local row keeps its handle open, and so its claims.
        self.release_held()?;
        self.model(name).handles[client] = self.clients[client].open(name)?;
        self.model(name).claims.retain(|_, holder| *holder != client);
        // Closing has no reply, and the next step may be the other client's.
        Ok(self.clients[client].ping().map(drop)?)
    }

    fn drop_cache(&mut self, name: &str, client: usize) -> Result<()> {
        ensure!(self.clients[client].drop_cache(name)?, "there was nothing to drop");
        for mut handle in self.caches.remove(name).into_iter().flat_map(|it| it.handles) {
            match handle.get_many(&[0]) {
                Err(Error::Dropped(_)) => {}
                other => bail!("a dropped cache answers {:?}", other.map(|rows| rows.len())),
            }
        }
        Ok(())
    }
}
