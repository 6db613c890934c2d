//! What `ferrow cache info` and `stat` say of each member of a pool.

use std::time::Duration;

use anyhow::Result;
use ferrow::Address;
use ferrow::cache::{CacheInfo, Client, Error, Key, Member, ServerInfo};
use ferrow::text;
use serde_json::{Value, json};

use crate::output;

/// What one member said, or why it did not.
type Answer<T> = (Address, Result<T, Error>);

/// Each member's part of one cache.
pub(super) struct ShareTable(Vec<Answer<CacheInfo>>);

impl ShareTable {
    pub(super) fn of(client: &Client, key: &Key) -> Self {
        Self(ask_each(client.members(), |member| member.stat(key)))
    }

    pub(super) fn to_json(&self) -> Vec<Value> {
        to_json(&self.0, |share| {
            json!({
                "rows": share.rows,
                "memory_bytes": share.memory_bytes,
                "disk_bytes": share.disk_bytes,
                "hits": share.hits,
                "misses": share.misses,
                "declined_rows": share.declined_rows,
            })
        })
    }

    /// For one server the table would repeat what has been printed.
    pub(super) fn print(&self) -> Result<()> {
        if self.0.len() == 1 {
            return Ok(());
        }
        output::print("")?;
        print(&self.0, ["ROWS", "MEMORY", "DISK", "HITS", "MISSES"], |share| {
            let [rows, hits, misses] = [share.rows, share.hits, share.misses].map(text::count);
            let [memory, disk] = [share.memory_bytes, share.disk_bytes].map(text::size);
            [rows, memory, disk, hits, misses]
        })
    }
}

/// Each member, with how long it took to answer a heartbeat.
pub(super) struct ServerTable(Vec<Answer<(ServerInfo, Duration)>>);

impl ServerTable {
    pub(super) fn of(members: Vec<Member>) -> Self {
        Self(ask_each(members, |member| Ok((member.server_info()?, member.ping()?))))
    }

    /// One server has the form of a pool, so that a script need not know which it is given.
    pub(super) fn to_json(&self) -> Value {
        let members = to_json(&self.0, |(server, heartbeat)| {
            let disk = server.disk.as_ref();
            json!({
                "identity": format!("{:016x}", server.identity),
                "version": server.version,
                "pid": server.pid,
                "uptime_seconds": server.uptime.as_secs(),
                "heartbeat_us": heartbeat.as_micros() as u64,
                "memory_budget_bytes": server.memory_budget_bytes,
                "memory_bytes": server.memory_used_bytes,
                "spill_directory": disk.map(|disk| disk.directory.clone()),
                "disk_budget_bytes": disk.map_or(0, |disk| disk.budget_bytes),
                "disk_bytes": disk.map_or(0, |disk| disk.used_bytes),
                "disk_failures": disk.map_or(0, |disk| disk.failures),
                "caches": server.caches,
                "clients": server.clients,
                "workers": server.workers,
                "numa_nodes": server.numa_nodes,
                "preferred_cpus": server.preferred_cpus,
            })
        });
        let mut whole = json!({ "members": members });
        for key in ["memory_budget_bytes", "memory_bytes", "disk_budget_bytes", "disk_bytes"] {
            let each = members.iter().filter_map(|member| member[key].as_u64());
            whole[key] = each.fold(0, u64::saturating_add).into();
        }
        whole
    }

    pub(super) fn print(&self) -> Result<()> {
        let heading = ["IDENTITY", "MEMORY", "BUDGET", "CLIENTS", "HEARTBEAT"];
        print(&self.0, heading, |(server, heartbeat)| {
            let [used, budget] =
                [server.memory_used_bytes, server.memory_budget_bytes].map(text::size);
            let identity = format!("{:016x}", server.identity);
            [identity, used, budget, server.clients.to_string(), format!("{heartbeat:.0?}")]
        })
    }
}

fn ask_each<T>(members: Vec<Member>, call: impl Fn(Client) -> Result<T, Error>) -> Vec<Answer<T>> {
    members.into_iter().map(|member| (member.address, member.client.and_then(&call))).collect()
}

fn to_json<T>(answers: &[Answer<T>], describe: impl Fn(&T) -> Value) -> Vec<Value> {
    let member = |(address, answer): &Answer<T>| {
        let mut json =
            answer.as_ref().map_or_else(|it| json!({ "error": it.to_string() }), &describe);
        json["address"] = address.to_string().into();
        json
    };
    answers.iter().map(member).collect()
}

fn print<T>(
    answers: &[Answer<T>],
    heading: [&str; 5],
    cells: impl Fn(&T) -> [String; 5],
) -> Result<()> {
    let line =
        |member: String, [a, b, c, d, e]: [String; 5], problem| [member, a, b, c, d, e, problem];
    let lines = answers.iter().map(|(address, answer)| match answer {
        Ok(answer) => line(address.to_string(), cells(answer), String::new()),
        Err(error) => line(address.to_string(), ["-"; 5].map(String::from), error.to_string()),
    });
    let heading = line("MEMBER".into(), heading.map(String::from), String::new());
    output::table([heading].into_iter().chain(lines))
}
