//! What caches and servers report, as the dicts that `_stats.py` describes.

use ferrow::cache::{CacheInfo, Client};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};

use crate::cache::Cache;
use crate::location::Location;
use crate::waiting::ask;

macro_rules! dict {
    ($py:expr, $($key:ident: $value:expr),* $(,)?) => {{
        let dict = PyDict::new($py);
        $(dict.set_item(stringify!($key), $value)?;)*
        dict
    }};
}

pub(crate) fn describe<'py>(
    info: &CacheInfo,
    members: &Bound<'py, PyList>,
) -> PyResult<Bound<'py, PyDict>> {
    Ok(dict! {
        members.py(),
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
        members: members,
    })
}

pub(crate) fn members<'py>(
    py: Python<'py>,
    client: &Client,
    location: &Location,
) -> PyResult<Bound<'py, PyList>> {
    let server = ask(py, || client.server_info())?;
    let member = dict! {
        py,
        address: &location.server,
        pid: server.process,
        memory_budget_bytes: server.budget_bytes,
        memory_bytes: server.used_bytes,
        disk_budget_bytes: server.disk.as_ref().map_or(0, |disk| disk.budget_bytes),
        disk_bytes: server.disk.as_ref().map_or(0, |disk| disk.used_bytes),
    };
    PyList::new(py, [member])
}

/// What the cache holds and could still get, in memory or on disk, counting evictions.
#[pyfunction]
pub(crate) fn room_bytes(py: Python<'_>, cache: &Cache) -> PyResult<u64> {
    let (client, key) = (cache.handles.client(py)?, &cache.handles.key);
    let (own, server, all) =
        ask(py, || Ok((client.stat(key)?, client.server_info()?, client.list()?)))?;
    let evictable =
        all.iter().filter(|it| it.recomputable && it.clients == 0 && !it.state.is_loaded());
    let room = |budget: u64, used: u64, held: fn(&CacheInfo) -> u64| {
        budget.saturating_sub(used) + held(&own) + evictable.clone().map(held).sum::<u64>()
    };
    let in_memory = room(server.budget_bytes, server.used_bytes, |it| it.memory_bytes);
    let disk = server.disk.filter(|_| own.spills);
    let on_disk =
        disk.map_or(0, |disk| room(disk.budget_bytes, disk.used_bytes, |it| it.disk_bytes));
    Ok(in_memory.min(own.memory_limit.unwrap_or(u64::MAX)).max(on_disk))
}
