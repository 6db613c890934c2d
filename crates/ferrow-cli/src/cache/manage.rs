//! `ferrow cache list`, `stat` and `drop`.

use anyhow::Result;
use ferrow::cache::{CacheInfo, Column};
use indicatif::{HumanBytes, HumanCount};
use serde_json::{Value, json};

use super::location::ServerFlags;
use crate::failure::with_help;
use crate::output;

#[derive(clap::Args)]
pub(crate) struct List {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    server: ServerFlags,
}

impl List {
    pub(super) fn run(self) -> Result<()> {
        let client = self.server.connect()?;
        let caches = client.list()?;
        if self.json {
            return output::print(caches.iter().map(to_json).collect::<Value>());
        }
        let server = client.server_info()?;
        if !caches.is_empty() {
            let rows = caches.iter().map(|cache| {
                let (rows, memory) = (HumanCount(cache.rows), HumanBytes(cache.memory_bytes));
                [cache.name.clone(), cache.state.to_string(), rows.to_string(), memory.to_string()]
            });
            let heading = ["NAME", "STATE", "ROWS", "MEMORY"].map(String::from);
            output::table([heading].into_iter().chain(rows))?;
        }
        let (used, budget) = (HumanBytes(server.used_bytes), HumanBytes(server.budget_bytes));
        let caches = output::count(caches.len() as u64, "cache");
        output::note(format_args!("{caches}; {used} of the budget of {budget} is in use"));
        Ok(())
    }
}

#[derive(clap::Args)]
pub(crate) struct Stat {
    /// The cache
    name: String,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    server: ServerFlags,
}

impl Stat {
    pub(super) fn run(self) -> Result<()> {
        let cache = self.server.connect()?.stat(&self.name)?;
        if self.json {
            return output::print(to_json(&cache));
        }
        let which = if cache.uniform { "each row" } else { "first row" };
        let facts = [
            ("name", cache.name),
            ("state", cache.state.to_string()),
            ("rows", HumanCount(cache.rows).to_string()),
            ("data", HumanBytes(cache.data_bytes).to_string()),
            ("memory", HumanBytes(cache.memory_bytes).to_string()),
        ];
        let layout = cache.layout.map(|layout| (which, layout.to_string()));
        output::table(facts.into_iter().chain(layout).map(|(label, value)| [label.into(), value]))
    }
}

#[derive(clap::Args)]
pub(crate) struct Remove {
    /// The cache
    name: String,
    #[command(flatten)]
    server: ServerFlags,
}

impl Remove {
    pub(super) fn run(self) -> Result<()> {
        if !self.server.connect()?.drop_cache(&self.name)? {
            let problem = format!("there is no cache named {:?}", self.name);
            return Err(with_help(problem, super::SEE_THE_LIST));
        }
        output::note(format_args!("dropped {:?}", self.name));
        Ok(())
    }
}

pub(super) fn to_json(cache: &CacheInfo) -> Value {
    let describe = |it: &Column| json!({ "name": it.name(), "type": it.element().to_string(), "shape": it.shape() });
    let columns = cache.layout.iter().flat_map(|layout| layout.columns());
    json!({
        "name": cache.name,
        "state": cache.state.to_string(),
        "rows": cache.rows,
        "data_bytes": cache.data_bytes,
        "memory_bytes": cache.memory_bytes,
        "columns": columns.map(describe).collect::<Value>(),
        "uniform": cache.uniform,
    })
}
