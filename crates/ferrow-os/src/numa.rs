//! Which CPUs share which memory.

use std::path::Path;
use std::{fs, io};

use nix::sched::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use nix::unistd::Pid;

/// The CPUs that this thread may use, for each NUMA node that has some, as `sys` below `root`
/// describes them. `root` is normally `/`. A machine that names no nodes counts as one node.
pub fn numa_nodes(root: &Path) -> Vec<Vec<u32>> {
    let allowed = sched_getaffinity(Pid::from_raw(0)).unwrap_or_default();
    let allowed = (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true));
    nodes_of(root, allowed.map(|cpu| cpu as u32).collect())
}

/// Keeps the calling thread on `cpus`. The kernel then takes new pages from their node.
///
/// # Errors
/// When the thread may use none of them.
pub fn pin_thread(cpus: &[u32]) -> io::Result<()> {
    let mut set = CpuSet::new();
    cpus.iter().for_each(|&cpu| _ = set.set(cpu as usize));
    Ok(sched_setaffinity(Pid::from_raw(0), &set)?)
}

/// Whether the `device`, a folder in sysfs, is on the same node as the CPU that runs this thread.
pub fn is_near(device: &Path) -> bool {
    let near = parse_list(&fs::read_to_string(device.join("local_cpulist")).unwrap_or_default());
    sched_getcpu().is_ok_and(|cpu| near.contains(&(cpu as u32)))
}

fn nodes_of(root: &Path, allowed: Vec<u32>) -> Vec<Vec<u32>> {
    let directory = root.join("sys/devices/system/node");
    let list = |name| parse_list(&fs::read_to_string(directory.join(name)).unwrap_or_default());
    let nodes = list("online".into()).into_iter().map(|node| list(format!("node{node}/cpulist")));
    let mut nodes = Vec::from_iter(nodes);
    nodes.iter_mut().for_each(|cpus| cpus.retain(|cpu| allowed.contains(cpu)));
    nodes.retain(|cpus| !cpus.is_empty());
    if nodes.is_empty() { vec![allowed] } else { nodes }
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
    fn two_sockets(allowed: Vec<u32>) -> Vec<Vec<u32>> {
        let root = tempfile::tempdir().unwrap();
        let directory = root.path().join("sys/devices/system/node");
        for (node, cpus) in [(0, "0-1,4-5\n"), (1, "\n"), (10, "2-3,6,7\n")] {
            fs::create_dir_all(directory.join(format!("node{node}"))).unwrap();
            fs::write(directory.join(format!("node{node}/cpulist")), cpus).unwrap();
        }
        fs::write(directory.join("online"), "0-1,10\n").unwrap();
        nodes_of(root.path(), allowed)
    }

    #[test]
    fn a_device_is_near_if_it_lists_the_cpu_that_asks() {
        let device = tempfile::tempdir().unwrap();
        assert!(!is_near(device.path()));
        for (cpus, expected) in [("0-4095\n", true), ("4096-4099\n", false)] {
            fs::write(device.path().join("local_cpulist"), cpus).unwrap();
            assert_eq!(is_near(device.path()), expected);
        }
    }

    #[test]
    fn only_nodes_with_cpus_count() {
        assert_eq!(two_sockets((0..8).collect()), [[0, 1, 4, 5], [2, 3, 6, 7]]);
    }

    #[test]
    fn a_job_that_is_confined_uses_only_its_own_cpus() {
        assert_eq!(two_sockets(vec![6]), [[6]]);
    }

    #[test]
    fn a_machine_that_names_no_nodes_is_one_node() {
        assert_eq!(nodes_of(Path::new("/dev/null"), vec![0, 1]), [[0, 1]]);
    }
}
