//! `ferrow cache drop` and `prune`.

use std::time::Duration;

use anyhow::Result;
use ferrow::cache::{CacheInfo, Client, DEFAULT_SESSION, Error, Key, Missing, Pruned};
use ferrow::text;

use super::location::{DropFlags, ServerFlags, check_session};
use super::pattern::Pattern;
use super::usage;
use crate::failure::with_help;
use crate::{duration, output};

/// How many caches an error names.
const EXAMPLES: usize = 3;

#[derive(clap::Args)]
pub(crate) struct Drop {
    /// The caches of this name. If there are none, it is a pattern such as 'train-*'
    name: String,
    /// The session that they are in
    #[arg(long, value_name = "NAME", default_value = DEFAULT_SESSION)]
    session: String,
    /// Drop only this pipeline's rows [default: every fingerprint]
    #[arg(long, value_name = "TEXT")]
    fingerprint: Option<String>,
    /// Never take the name for a pattern
    #[arg(long)]
    exact: bool,
    /// Drop several caches, or those of a pattern, even if they cannot be recomputed
    #[arg(long)]
    force: bool,
    /// Say what would be dropped, and drop nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    server: DropFlags,
}

impl Drop {
    pub(super) fn run(self) -> Result<()> {
        let client = self.server.connect()?;
        let mut caches = client.list()?;
        caches.retain(|cache| cache.key.session() == self.session);
        let is_named = self.exact || has_name(&caches, &self.name);
        let matches = name_filter(&self.name, is_named);
        caches.retain(|CacheInfo { key, .. }| {
            matches(key) && self.fingerprint.as_ref().is_none_or(|it| it == key.fingerprint())
        });
        if caches.is_empty() {
            return self.drop_unlisted(&client);
        } else if !(self.force || is_named && caches.len() == 1) {
            self.check_recomputable(&caches, is_named)?;
        }
        for CacheInfo { key, .. } in caches {
            if self.dry_run {
                output::note(format_args!("would drop {key}"));
            } else if client.drop_cache(&key)? {
                output::note(format_args!("dropped {key}"));
            }
        }
        Ok(())
    }

    /// A cache that is not listed may have files left, or be on a member of a pool that is away.
    fn drop_unlisted(&self, client: &Client) -> Result<()> {
        let key = Key::new(&self.name).in_session(&self.session);
        let key = self.fingerprint.iter().fold(key, Key::with_fingerprint);
        if self.dry_run {
            check_session(client, &self.session)?;
        } else if client.drop_cache(&key)? {
            output::note(format_args!("dropped {key}"));
            return Ok(());
        }
        Err(Error::NotFound(Missing::Cache(key)).into())
    }

    fn check_recomputable(&self, caches: &[CacheInfo], is_named: bool) -> Result<()> {
        let keys = caches.iter().filter(|cache| !cache.recomputable).map(|cache| &cache.key);
        let mut names = Vec::from_iter(keys.map(|key| match is_named {
            true => format!("{:?}", key.fingerprint()),
            false => key.to_string(),
        }));
        if names.is_empty() {
            return Ok(());
        } else if names.len() > EXAMPLES {
            let more = names.split_off(EXAMPLES).len();
            names.push(format!("and {more} more"));
        }
        let (found, help) = match is_named {
            true => (
                format!("has {} fingerprints", caches.len()),
                "choose one with --fingerprint, or drop them all with --force",
            ),
            false => (
                format!("matches {}", output::count(caches.len() as u64, "cache")),
                "drop them all with --force, or only unused recomputable ones with `ferrow cache prune`",
            ),
        };
        let (name, names) = (&self.name, names.join(", "));
        let problem =
            format!("nothing was dropped: {name:?} {found}, of which {names} cannot be recomputed");
        Err(with_help(problem, help))
    }
}

#[derive(clap::Args)]
pub(crate) struct Prune {
    /// Only the caches of this name. If there are none, it is a pattern such as 'train-*'
    name: Option<String>,
    /// Only this session's caches [default: every session]
    #[arg(long, value_name = "NAME")]
    session: Option<String>,
    /// Only the caches that have not been used for this long, as in 12h or 7d
    #[arg(long, value_name = "TIME", value_parser = duration::parse_age)]
    older_than: Option<Duration>,
    /// Say what would be dropped, and drop nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    server: ServerFlags,
}

impl Prune {
    pub(super) fn run(self) -> Result<()> {
        let client = self.server.connect()?;
        self.session.iter().try_for_each(|session| check_session(&client, session))?;
        let is_in_session =
            |cache: &CacheInfo| self.session.as_ref().is_none_or(|it| it == cache.key.session());
        let name = self.name.as_deref().unwrap_or("*");
        let is_named = self.name.is_some()
            && has_name(&Vec::from_iter(client.list()?.into_iter().filter(is_in_session)), name);
        let matches = name_filter(name, is_named);
        let is_meant = |cache: &CacheInfo| {
            is_in_session(cache)
                && matches(&cache.key)
                && self.older_than.is_none_or(|age| usage::idle_time(cache) >= Some(age))
        };
        let (pruned, [dropped, freed]) = match self.dry_run {
            true => (client.prunable(is_meant)?, ["would drop", "which would free"]),
            false => (client.prune(is_meant)?, ["dropped", "which freed"]),
        };
        for cache in &pruned.caches {
            let (key, last_use) = (&cache.key, usage::last_use(cache));
            let size = text::size(cache.data_bytes);
            output::note(format_args!("{dropped} {key}: {size} of rows, last used {last_use}"));
        }
        let caches = output::count(pruned.caches.len() as u64, "cache");
        match [pruned.memory_bytes, pruned.disk_bytes].map(text::size) {
            _ if pruned == Pruned::default() => output::note(
                "nothing to prune: no cache that was asked for is both recomputable and unused",
            ),
            [memory, disk] => output::note(format_args!(
                "{dropped} {caches}, {freed} {memory} of memory and {disk} of disk"
            )),
        }
        Ok(())
    }
}

/// Selects the keys with this name, or else those that match it as a pattern.
fn name_filter(name: &str, is_named: bool) -> impl Fn(&Key) -> bool {
    let pattern = Pattern::new(name);
    move |key| if is_named { key.name() == name } else { pattern.matches(key.name()) }
}

fn has_name(caches: &[CacheInfo], name: &str) -> bool {
    caches.iter().any(|cache| cache.key.name() == name)
}
