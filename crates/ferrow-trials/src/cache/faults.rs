//! The steps that end the server, damage its files or race it.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::{io, mem, thread};

use anyhow::{Context, Result, ensure};
use ferrow::cache::Error;

use super::Tally;
use super::episode::{Episode, LOCAL};
use super::model::IDS;

impl Episode {
    pub(super) fn kill(&mut self) -> Result<()> {
        self.server.kill()?;
        self.server = self.serve.start()?;
        self.recover()
    }

    pub(super) fn stop(&mut self, client: usize) -> Result<()> {
        self.clients[client].stop_server()?;
        self.server.wait()?;
        self.names().into_iter().try_for_each(|name| self.note_durable(name))?;
        self.server = self.serve.start()?;
        self.recover()
    }

    pub(super) fn kill_during_load(&mut self, name: &str, client: usize) -> Result<()> {
        let (loader, _) = self.begin_load(name, client)?;
        self.kill()?;
        ensure!(loader.finish().is_err(), "a load was finished on a server that never had it");
        Ok(())
    }

    /// Each file loses some of what was written since its last flush.
    pub(super) fn cut_power(&mut self) -> Result<()> {
        self.server.kill()?;
        for name in self.names() {
            let (flushed, lengths) = self.model(name).flushed.clone();
            for (file, kept) in self.files(name)?.iter().zip(lengths) {
                file.set_len(self.random.u64(kept..=file.metadata()?.len()))?;
            }
            let model = self.model(name);
            model.unsure.extend(model.present.extract_if(.., |id| !flushed.contains(id)));
        }
        self.server = self.serve.start()?;
        self.recover()?;
        self.names().into_iter().try_for_each(|name| self.note_durable(name))
    }

    /// One bit of the file of rows changes, unless it is empty. That may cost one row.
    pub(super) fn flip_bit(&mut self, name: &str, tally: &mut Tally) -> Result<()> {
        self.server.kill()?;
        let rows = &self.files(name)?[0];
        // Whether the file is empty depends on timing, which must not change the later steps.
        let mut random = self.random.fork();
        if let Some(last) = rows.metadata()?.len().checked_sub(1) {
            // Long rows take most of the file, and would draw nearly every flip.
            let (at, mut byte) = (last - (random.u64(..=last) >> random.u8(..10)), [0]);
            rows.read_exact_at(&mut byte, at)?;
            rows.write_all_at(&[byte[0] ^ 1 << random.u8(..8)], at)?;
            *tally.entry("flipped bit").or_default() += 1;
        }
        let model = self.model(name);
        let before = model.present.clone();
        model.unsure = mem::take(&mut model.present);
        self.server = self.serve.start()?;
        self.recover()?;
        let lost = Vec::from_iter(before.difference(&self.model(name).present).copied());
        ensure!(lost.len() <= 1, "one bit cost the rows {lost:?}");
        self.note_durable(name)
    }

    /// The other client reads rows while they are being put. It must see them whole or not at all.
    pub(super) fn race(
        &mut self,
        name: &str,
        client: usize,
        kills: bool,
        tally: &mut Tally,
    ) -> Result<()> {
        let (first, reads_before_kill) = (self.random.u64(IDS), self.random.usize(..60));
        let ids = Vec::from_iter((first..IDS.end).take(50));
        let model = self.model(name);
        let (contents, writer) = (model.contents, model.handles[client].clone());
        let mut reader = model.handles[1 - client].clone();
        let mut awaited =
            Vec::from_iter(ids.iter().copied().filter(|id| !model.present.contains(id)));
        let outcome = thread::scope(|scope| {
            let put = scope.spawn(|| contents.put(&writer, &ids));
            for reads in 0.. {
                if put.is_finished() || kills && reads > reads_before_kill {
                    break;
                }
                for (id, row) in
                    mem::take(&mut awaited).into_iter().map(|id| (id, reader.get_many(&[id])))
                {
                    match &row?[0] {
                        Some(row) => {
                            contents.check(id, row.borrowed())?;
                            *tally.entry("new row that a racing read saw").or_default() += 1;
                        }
                        None => awaited.push(id),
                    }
                }
                thread::yield_now();
            }
            if kills {
                self.server.kill()?;
                self.server = self.serve.start()?;
            }
            anyhow::Ok(put.join().expect("a put does not panic"))
        })?;
        let model = self.model(name);
        match outcome {
            Ok(_) => _ = model.add(&ids),
            Err(Error::Connect { .. } | Error::Disconnected { .. } | Error::Dropped(_))
                if kills =>
            {
                model.unsure.extend(ids.iter().filter(|id| !model.present.contains(id)));
                *tally.entry("put that a kill cut short").or_default() += 1;
            }
            Err(error) => return Err(error.into()),
        }
        if kills { self.recover() } else { Ok(()) }
    }

    pub(super) fn note_durable(&mut self, name: &str) -> Result<()> {
        let mut lengths = [0; 2];
        for (file, length) in self.files(name)?.iter().zip(&mut lengths) {
            *length = file.metadata()?.len();
        }
        let model = self.model(name);
        model.flushed = (model.present.clone(), lengths);
        Ok(())
    }

    /// After a restart: the handles from before it go on, and only caches that spill are left.
    fn recover(&mut self) -> Result<()> {
        self.caches.retain(|_, model| model.spills);
        for (name, model) in &mut self.caches {
            model.claims.clear();
            // A local reader learns of a restart only when it asks the server something.
            model.handles[LOCAL].stat().with_context(|| format!("in cache {name}"))?;
        }
        self.audit()
    }

    fn names(&self) -> Vec<&'static str> {
        self.caches.keys().copied().collect()
    }

    /// A cache's rows and extents, if it spills.
    fn files(&self, name: &str) -> io::Result<Vec<File>> {
        let model = &self.caches[name];
        let stem = format!("ferrow-{:016x}", model.handles[LOCAL].info().generation);
        let path = |ending| self.serve.spill_directory.join(&stem).with_extension(ending);
        let endings = ["rows", "extents"].into_iter().filter(|_| model.spills);
        endings.map(|ending| File::options().read(true).write(true).open(path(ending))).collect()
    }
}
