//! Which CPUs share which memory, and how workers and clients are spread over them.

use std::fs;
use std::path::Path;

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

/// Two at least, so that one slow write leaves a worker free.
const DEFAULT_WORKERS: (usize, usize) = (2, 16);
const MOST_WORKERS_PER_CPU: usize = 4;

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Placement {
    /// The CPUs that the server may use, for each NUMA node that has some. It is never empty.
    pub(super) nodes: Vec<Vec<u32>>,
    /// A multiple of the number of nodes.
    pub(super) workers: usize,
}

impl Placement {
    /// For the nodes that `sys` below `root` describes.
    pub(super) fn detect(root: &Path, workers: Option<usize>) -> Self {
        let allowed = sched_getaffinity(Pid::from_raw(0)).unwrap_or_default();
        let allowed = (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true));
        Self::fit(read_nodes(root), allowed.map(|cpu| cpu as u32).collect(), workers)
    }

    fn fit(mut nodes: Vec<Vec<u32>>, allowed: Vec<u32>, workers: Option<usize>) -> Self {
        nodes.iter_mut().for_each(|cpus| cpus.retain(|cpu| allowed.contains(cpu)));
        nodes.retain(|cpus| !cpus.is_empty());
        if nodes.is_empty() {
            nodes.push(allowed);
        }
        let cpus = nodes.iter().map(Vec::len).sum::<usize>().max(1);
        let wanted = workers.unwrap_or(cpus.clamp(DEFAULT_WORKERS.0, DEFAULT_WORKERS.1));
        let workers = wanted.clamp(1, MOST_WORKERS_PER_CPU * cpus).next_multiple_of(nodes.len());
        Self { nodes, workers }
    }

    /// The node of the worker, or the client, with this number.
    pub(super) fn node_of(&self, number: usize) -> usize {
        number % self.nodes.len()
    }

    /// Keeps the calling thread on `node`. The kernel then takes the pages that it commits there.
    pub(super) fn pin(&self, node: usize) {
        if self.nodes.len() > 1 {
            let mut cpus = CpuSet::new();
            self.nodes[node].iter().for_each(|&cpu| _ = cpus.set(cpu as usize));
            if let Err(cause) = sched_setaffinity(Pid::from_raw(0), &cpus) {
                tracing::warn!(node, %cause, "cannot keep a worker on its node");
            }
        }
    }
}

fn read_nodes(root: &Path) -> Vec<Vec<u32>> {
    let directory = root.join("sys/devices/system/node");
    let list =
        |name: &str| parse_list(&fs::read_to_string(directory.join(name)).unwrap_or_default());
    list("online").into_iter().map(|node| list(&format!("node{node}/cpulist"))).collect()
}

/// Reads the kernel's "0-3,8".
fn parse_list(text: &str) -> Vec<u32> {
    let range = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        Some(first.parse().ok()?..=last.parse::<u16>().ok()?.into())
    };
    text.trim().split(',').filter_map(range).flatten().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two sockets with their hyperthreads, and between them a node that has only memory.
    fn two_sockets() -> Vec<Vec<u32>> {
        let root = tempfile::tempdir().unwrap();
        let directory = root.path().join("sys/devices/system/node");
        for (node, cpus) in [(0, "0-1,4-5\n"), (1, "\n"), (10, "2-3,6,7\n")] {
            fs::create_dir_all(directory.join(format!("node{node}"))).unwrap();
            fs::write(directory.join(format!("node{node}/cpulist")), cpus).unwrap();
        }
        fs::write(directory.join("online"), "0-1,10\n").unwrap();
        read_nodes(root.path())
    }

    #[test]
    fn every_node_with_cpus_gets_as_many_workers_and_clients_as_the_next() {
        let fit = |workers| Placement::fit(two_sockets(), (0..8).collect(), workers);
        assert_eq!(fit(None).nodes, [[0, 1, 4, 5], [2, 3, 6, 7]]);
        assert_eq!([None, Some(1), Some(5), Some(999)].map(|it| fit(it).workers), [8, 2, 6, 32]);
        assert_eq!([0, 1, 2, 3].map(|number| fit(None).node_of(number)), [0, 1, 0, 1]);
    }

    #[test]
    fn a_job_that_is_confined_uses_only_its_own_cpus() {
        let confined = Placement::fit(two_sockets(), vec![6], None);
        assert_eq!(confined, Placement { nodes: vec![vec![6]], workers: 2 });
    }

    #[test]
    fn a_machine_that_names_no_nodes_is_one_node() {
        let placement = Placement::fit(vec![], (0..64).collect(), None);
        assert_eq!((placement.nodes.len(), placement.workers), (1, 16));
    }
}
