//! `ferrow cache info`, `list` and `stat`.

use anyhow::Result;
use ferrow::cache::{CacheInfo, Column};
use ferrow::text;
use serde_json::{Value, json};

use super::location::{KeyFlags, ServerFlags, check_session};
use super::members::{ServerTable, ShareTable};
use super::usage;
use crate::output;

const HEADING: [&str; 11] = [
    "NAME",
    "STATE",
    "ROWS",
    "MEMORY",
    "DISK",
    "HIT RATE",
    "SAVED",
    "LAST USED",
    "PROGRAM",
    "SESSION",
    "FINGERPRINT",
];

#[derive(clap::Args)]
pub(crate) struct Info {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    server: ServerFlags,
}

impl Info {
    pub(super) fn run(self) -> Result<()> {
        let client = self.server.connect_quietly()?;
        let members = client.members();
        let address = match &members[..] {
            _ if self.json => return output::print(ServerTable::of(members).to_json()),
            [only] => &only.address,
            _ => return ServerTable::of(members).print(),
        };
        let (server, heartbeat) = (client.server_info()?, client.ping()?);
        let share = |used, budget| format!("{} of {}", text::size(used), text::size(budget));
        let disk = server.disk.map_or("none".into(), |disk| {
            let used = share(disk.used_bytes, disk.budget_bytes);
            format!(
                "{used} in {:?}, {}",
                disk.directory,
                output::count(disk.failures, "failed write")
            )
        });
        let nodes = output::count(server.numa_nodes.into(), "NUMA node");
        print_fields([
            ("address", address.to_string()),
            ("identity", format!("{:016x}", server.identity)),
            ("version", server.version),
            ("process", format!("{}, up {} s", server.pid, server.uptime.as_secs())),
            ("heartbeat", format!("{heartbeat:.0?}")),
            ("memory", share(server.memory_used_bytes, server.memory_budget_bytes)),
            ("disk", disk),
            ("caches", server.caches.to_string()),
            ("clients", server.clients.to_string()),
            ("workers", format!("{} on {nodes}", server.workers)),
        ])
    }
}

#[derive(clap::Args)]
pub(crate) struct List {
    /// List only this session's caches
    #[arg(long, value_name = "NAME")]
    session: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    server: ServerFlags,
}

impl List {
    pub(super) fn run(self) -> Result<()> {
        let client = self.server.connect()?;
        let mut caches = client.list()?;
        if let Some(session) = self.session {
            caches.retain(|cache| cache.key.session() == session);
            check_session(&client, &session)?;
        }
        if self.json {
            return output::print(caches.iter().map(to_json).collect::<Value>());
        }
        let server = client.server_info()?;
        if !caches.is_empty() {
            let heading = HEADING.map(String::from);
            output::table([heading].into_iter().chain(caches.iter().map(to_row)))?;
        }
        let (used, budget) =
            (text::size(server.memory_used_bytes), text::size(server.memory_budget_bytes));
        let caches = output::count(caches.len() as u64, "cache");
        output::note(format_args!("{caches}; {used} of the budget of {budget} is in use"));
        Ok(())
    }
}

#[derive(clap::Args)]
pub(crate) struct Stat {
    #[command(flatten)]
    cache: KeyFlags,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    server: ServerFlags,
}

impl Stat {
    pub(super) fn run(self) -> Result<()> {
        let client = self.server.connect()?;
        let cache = client.stat(self.cache.key())?;
        let shares = ShareTable::of(&client, &cache.key);
        if self.json {
            let mut json = to_json(&cache);
            json["members"] = shares.to_json().into();
            return output::print(json);
        }
        let [in_memory, on_disk] = [cache.rows_in_memory(), cache.rows_on_disk()].map(text::count);
        let [hits, misses, declined, damaged] =
            [cache.hits, cache.misses, cache.declined_rows, cache.damaged_rows].map(text::count);
        let [data, average, memory, disk] =
            [cache.data_bytes, cache.average_row_bytes(), cache.memory_bytes, cache.disk_bytes]
                .map(text::size);
        let limit = cache.memory_limit_bytes.map(|limit| format!(" of {}", text::size(limit)));
        let nodes: Vec<_> = cache.rows_by_numa_node.iter().copied().map(text::count).collect();
        let rows = usage::rows(&cache);
        let rate = usage::hit_rate(&cache).map(|rate| format!(", a hit rate of {rate}"));
        let which = if cache.uniform { "each row" } else { "first row" };
        let recomputable = if cache.recomputable { ", recomputable" } else { "" };
        let ids = cache.id_bounds.map(|(low, high)| format!("{low} to {high}"));
        let lines = [
            ("name", cache.key.name().into()),
            ("session", cache.key.session().into()),
            ("fingerprint", cache.key.fingerprint().into()),
            ("state", format!("{}{recomputable}", cache.state)),
            ("rows", format!("{rows}: {in_memory} in memory, {on_disk} only on disk")),
            ("by NUMA node", nodes.join(" / ")),
            ("ids", ids.unwrap_or_default()),
            ("data", format!("{data}, {average} a row on average")),
            ("memory", format!("{memory}{}", limit.unwrap_or_default())),
            ("disk", if cache.spills { disk } else { "does not spill".into() }),
            ("clients", cache.clients.to_string()),
            ("program", cache.program.clone()),
            ("creator", cache.creator.map(|user| format!("user {user}")).unwrap_or_default()),
            ("last used", usage::last_use(&cache)),
            ("reads", format!("{hits} hits, {misses} misses{}", rate.unwrap_or_default())),
            ("time saved", usage::time_saved(&cache).unwrap_or_default()),
            ("not kept", format!("{declined} declined, {damaged} damaged")),
            (which, cache.layout.map(|layout| layout.to_string()).unwrap_or_default()),
        ];
        print_fields(lines.into_iter().filter(|(_, value)| !value.is_empty()))?;
        shares.print()
    }
}

fn print_fields(lines: impl IntoIterator<Item = (&'static str, String)>) -> Result<()> {
    output::table(lines.into_iter().map(|(label, value)| [label.into(), value]))
}

/// The cells under [`HEADING`].
fn to_row(cache: &CacheInfo) -> [String; HEADING.len()] {
    let or_dash = |cell: Option<String>| cell.unwrap_or_else(|| "-".into());
    [
        cache.key.name().into(),
        cache.state.to_string(),
        usage::rows(cache),
        text::size(cache.memory_bytes),
        text::size(cache.disk_bytes),
        or_dash(usage::hit_rate(cache)),
        or_dash(usage::time_saved(cache)),
        usage::last_use(cache),
        or_dash(usage::short_program(cache)),
        cache.key.session().into(),
        cache.key.fingerprint().into(),
    ]
}

pub(super) fn to_json(cache: &CacheInfo) -> Value {
    let describe = |it: &Column| json!({ "name": it.name(), "type": it.element().to_string(), "shape": it.shape() });
    let columns = cache.layout.iter().flat_map(|layout| layout.columns());
    json!({
        "name": cache.key.name(),
        "session": cache.key.session(),
        "fingerprint": cache.key.fingerprint(),
        "generation": cache.generation,
        "state": cache.state.to_string(),
        "spills": cache.spills,
        "recomputable": cache.recomputable,
        "rows": cache.rows,
        "total_rows": cache.total_rows,
        "rows_in_memory": cache.rows_in_memory(),
        "rows_on_disk": cache.rows_on_disk(),
        "rows_by_numa_node": cache.rows_by_numa_node,
        "lowest_id": cache.id_bounds.map(|(lowest, _)| lowest),
        "highest_id": cache.id_bounds.map(|(_, highest)| highest),
        "data_bytes": cache.data_bytes,
        "average_row_bytes": cache.average_row_bytes(),
        "memory_bytes": cache.memory_bytes,
        "memory_limit_bytes": cache.memory_limit_bytes,
        "disk_bytes": cache.disk_bytes,
        "clients": cache.clients,
        "hits": cache.hits,
        "misses": cache.misses,
        "hit_rate": cache.hit_rate(),
        "time_saved_seconds": cache.time_saved.as_secs_f64(),
        "last_used_unix_seconds": usage::last_used_unix_seconds(cache),
        "program": cache.program,
        "creator": cache.creator,
        "declined_rows": cache.declined_rows,
        "damaged_rows": cache.damaged_rows,
        "columns": columns.map(describe).collect::<Value>(),
        "uniform": cache.uniform,
    })
}
