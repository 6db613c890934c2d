//! What caches and servers report, as the dicts that `_stats.py` describes.

use ferrow::Address;
use ferrow::cache::{CacheInfo, CacheState, Client, Error, Member, ServerInfo};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::cache::Cache;
use crate::gil::call_client;

macro_rules! dict {
    ($py:expr, $($key:ident: $value:expr),* $(,)?) => {{
        let dict = PyDict::new($py);
        $(dict.set_item(stringify!($key), $value)?;)*
        dict
    }};
}

pub(crate) fn describe<'py>(
    py: Python<'py>,
    info: &CacheInfo,
    client: &Client,
) -> PyResult<Bound<'py, PyDict>> {
    let servers =
        |Member { address, client, .. }| (address, client.and_then(|it| it.server_info()));
    let servers: Vec<_> =
        call_client(py, || Ok(client.members().into_iter().map(servers).collect()))?;
    let members = servers.iter().map(|(address, server)| member(py, address, server));
    Ok(dict! {
        py,
        name: info.key.name(),
        fingerprint: info.key.fingerprint(),
        session: info.key.session(),
        state: info.state.to_string(),
        generation: info.generation,
        rows: info.rows,
        rows_in_memory: info.rows_in_memory(),
        rows_on_disk: info.rows_on_disk(),
        data_bytes: info.data_bytes,
        memory_bytes: info.memory_bytes,
        disk_bytes: info.disk_bytes,
        clients: info.clients,
        hits: info.hits,
        misses: info.misses,
        declined_rows: info.declined_rows,
        damaged_rows: info.damaged_rows,
        servers: members.collect::<PyResult<Vec<_>>>()?,
    })
}

fn member<'py>(
    py: Python<'py>,
    address: &Address,
    server: &Result<ServerInfo, Error>,
) -> PyResult<Bound<'py, PyDict>> {
    let (error, server) = (server.as_ref().err(), server.as_ref().ok());
    let disk = server.and_then(|server| server.disk.as_ref());
    Ok(dict! {
        py,
        address: address.to_string(),
        error: error.map(Error::to_string),
        pid: server.map_or(0, |server| server.pid),
        memory_budget_bytes: server.map_or(0, |server| server.memory_budget_bytes),
        memory_bytes: server.map_or(0, |server| server.memory_used_bytes),
        disk_budget_bytes: disk.map_or(0, |disk| disk.budget_bytes),
        disk_bytes: disk.map_or(0, |disk| disk.used_bytes),
    })
}

/// What the cache holds and could still get, in memory or on disk, counting evictions. With it
/// come the settings that would give it more.
#[pyfunction]
pub(crate) fn room_bytes(py: Python<'_>, cache: &Cache) -> PyResult<(u64, &'static str)> {
    let (client, key) = (cache.handles.client(py)?, &cache.handles.key);
    let (own, server, all) =
        call_client(py, || Ok((client.stat(key)?, client.server_info()?, client.list()?)))?;
    let evictable = all
        .iter()
        .filter(|it| it.recomputable && it.clients == 0 && it.state != CacheState::Loading);
    let room = |budget: u64, used: u64, held: fn(&CacheInfo) -> u64| {
        budget.saturating_sub(used) + held(&own) + evictable.clone().map(held).sum::<u64>()
    };
    let in_memory =
        room(server.memory_budget_bytes, server.memory_used_bytes, |it| it.memory_bytes);
    let disk = server.disk.filter(|_| own.spills);
    let settings =
        if disk.is_some() { "FERROW_DISK" } else { "FERROW_MEMORY or a FERROW_SPILL_DIR" };
    let on_disk =
        disk.map_or(0, |disk| room(disk.budget_bytes, disk.used_bytes, |it| it.disk_bytes));
    Ok((in_memory.min(own.memory_limit_bytes.unwrap_or(u64::MAX)).max(on_disk), settings))
}

/// A number of bytes, as the command prints it.
#[pyfunction]
pub(crate) fn size_text(bytes: u64) -> String {
    ferrow::text::size(bytes).to_string()
}
