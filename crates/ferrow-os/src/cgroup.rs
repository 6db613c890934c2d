//! How much memory this process may use, and how much of that is still free.

use std::fs;
use std::path::{Path, PathBuf};

use procfs_core::process::MountInfo;
use procfs_core::{FromRead, ProcessCGroup, ProcessCGroups};

/// The limit that is assumed where `/proc` is not mounted.
const ASSUMED_BYTES: u64 = 2 << 30;

/// The [limit](MemoryLimits::limit) on this process's memory, in bytes.
pub fn memory_limit() -> u64 {
    MemoryLimits::under(Path::new("/")).limit()
}

/// The names that one version of cgroups uses for its files.
#[derive(Debug)]
struct FileNames {
    limits: &'static [&'static str],
    usage: &'static str,
    /// The keys in `memory.stat` of pages that the kernel can reclaim, unlike shared memory.
    file_cache: [&'static str; 2],
}

const V1: FileNames = FileNames {
    limits: &["memory.limit_in_bytes"],
    usage: "memory.usage_in_bytes",
    file_cache: ["total_inactive_file", "total_active_file"],
};
const V2: FileNames = FileNames {
    limits: &["memory.max", "memory.high"],
    usage: "memory.current",
    file_cache: ["inactive_file", "active_file"],
};

/// This process's cgroup, or one above it.
#[derive(Debug)]
struct Cgroup {
    directory: PathBuf,
    names: &'static FileNames,
}

impl Cgroup {
    /// A file that says "max" has no number.
    fn number(&self, name: &str) -> Option<u64> {
        read(&self.directory.join(name)).trim().parse().ok()
    }

    fn limit(&self) -> Option<u64> {
        self.names.limits.iter().filter_map(|name| self.number(name)).min()
    }

    fn headroom(&self) -> Option<u64> {
        let (limit, usage) = (self.limit()?, self.number(self.names.usage)?);
        let stat = read(&self.directory.join("memory.stat"));
        let file_cache = self.names.file_cache.iter().filter_map(|key| value(&stat, key)).sum();
        Some(less_margin(limit, limit.saturating_sub(usage.saturating_sub(file_cache))))
    }
}

/// What limits this process's memory: the machine, its cgroup (v1 or v2) and those above it.
#[derive(Debug)]
pub struct MemoryLimits {
    meminfo: PathBuf,
    cgroups: Vec<Cgroup>,
}

impl MemoryLimits {
    /// Finds the limits in `proc` and the cgroup mounts below `root`, which is normally `/`.
    pub fn under(root: &Path) -> Self {
        let own = ProcessCGroups::from_file(root.join("proc/self/cgroup"));
        let own = own.map_or(Vec::new(), |groups| groups.0);
        let mountinfo = read(&root.join("proc/self/mountinfo"));
        let mounts = mountinfo.lines().flat_map(MountInfo::from_line);
        let cgroups = mounts.filter_map(|mount| cgroups(root, &mount, &own)).flatten();
        Self { meminfo: root.join("proc/meminfo"), cgroups: cgroups.collect() }
    }

    /// The tightest limit, in bytes. It is 2 GiB where none can be read.
    pub fn limit(&self) -> u64 {
        let machine = value(&read(&self.meminfo), "MemTotal:").map(kibibytes);
        self.cgroups.iter().filter_map(Cgroup::limit).chain(machine).min().unwrap_or(ASSUMED_BYTES)
    }

    /// How many more bytes can be taken now, leaving a margin under every limit.
    pub fn headroom(&self) -> Option<u64> {
        let meminfo = read(&self.meminfo);
        let machine = value(&meminfo, "MemTotal:").zip(value(&meminfo, "MemAvailable:"));
        let machine = machine.map(|(total, free)| less_margin(kibibytes(total), kibibytes(free)));
        self.cgroups.iter().filter_map(Cgroup::headroom).chain(machine).min()
    }
}

/// The margin is a twentieth of the limit, and at most 1 GiB.
fn less_margin(limit: u64, free: u64) -> u64 {
    free.saturating_sub((limit / 20).min(1 << 30))
}

fn kibibytes(count: u64) -> u64 {
    count.saturating_mul(1024)
}

fn read(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

/// The number on the line that starts with the word `key`. The procfs crate has no parser for
/// `memory.stat`, and its parser for `meminfo` fails if any of 16 other lines is missing.
fn value(text: &str, key: &str) -> Option<u64> {
    let mut lines = text.lines().map(str::split_whitespace);
    lines.find_map(|mut words| (words.next()? == key).then(|| words.next()?.parse().ok())?)
}

/// The cgroups that may limit this process, if `mount` is of a hierarchy that controls memory.
fn cgroups(root: &Path, mount: &MountInfo, own: &[ProcessCGroup]) -> Option<Vec<Cgroup>> {
    let (names, group) = match mount.fs_type.as_str() {
        "cgroup2" => (&V2, own.iter().find(|it| it.controllers.is_empty())?),
        "cgroup" if mount.super_options.contains_key("memory") => {
            (&V1, own.iter().find(|it| it.controllers.contains(&"memory".into()))?)
        }
        _ => return None,
    };
    // A container sees only its own branch, so the mount's top stands for a group outside it.
    let below = Path::new(&group.pathname).strip_prefix(unescape(&mount.root));
    let top = root.join(unescape(mount.mount_point.to_str()?).trim_start_matches('/'));
    let levels = below.unwrap_or(Path::new("")).ancestors();
    Some(levels.map(|level| Cgroup { directory: top.join(level), names }).collect())
}

/// The procfs crate leaves the kernel's octal escapes in a mount's paths.
fn unescape(field: &str) -> String {
    field.replace("\\040", " ").replace("\\011", "\t").replace("\\134", "\\")
}

#[cfg(test)]
mod tests {
    use super::*;

    const V2: &str = "30 23 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n";

    fn machine(files: &[(&str, &str)]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in [("proc/meminfo", "MemTotal:   1000 kB\n")].iter().chain(files) {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        root
    }

    fn limit_with(files: &[(&str, &str)]) -> u64 {
        MemoryLimits::under(machine(files).path()).limit()
    }

    #[test]
    fn headroom_is_the_least_that_any_level_can_spare_with_its_file_cache_counted_as_free() {
        let v2 = machine(&[
            ("proc/meminfo", "MemTotal: 1000 kB\nMemAvailable: 900 kB\n"),
            ("proc/self/cgroup", "0::/job/task\n"),
            ("proc/self/mountinfo", V2),
            ("sys/fs/cgroup/job/memory.max", "10000\n"),
            ("sys/fs/cgroup/job/memory.current", "9000\n"),
            ("sys/fs/cgroup/job/memory.stat", "shmem 5000\ninactive_file 700\nactive_file 300\n"),
            ("sys/fs/cgroup/job/task/memory.max", "8000\n"),
            ("sys/fs/cgroup/job/task/memory.current", "1000\n"),
        ]);
        assert_eq!(MemoryLimits::under(v2.path()).headroom(), Some(1500));

        let v1 = machine(&[
            ("proc/self/cgroup", "4:memory:/\n"),
            ("proc/self/mountinfo", "35 30 0:31 / /memory ro - cgroup cgroup rw,memory"),
            ("memory/memory.limit_in_bytes", "10000\n"),
            ("memory/memory.usage_in_bytes", "9900\n"),
            ("memory/memory.stat", "inactive_file 9000\ntotal_inactive_file 100\n"),
        ]);
        assert_eq!(MemoryLimits::under(v1.path()).headroom(), Some(0));
    }

    #[test]
    fn without_a_tighter_cgroup_the_limit_is_the_machines_memory() {
        let files = [
            ("proc/self/cgroup", "0::/\n"),
            ("proc/self/mountinfo", V2),
            ("sys/fs/cgroup/memory.max", "9999999999\n"),
        ];
        assert_eq!(limit_with(&files), 1_024_000);
    }

    #[test]
    fn the_tightest_v2_limit_above_the_process_counts() {
        let files = [
            ("proc/self/cgroup", "0::/job/step/task\n"),
            ("proc/self/mountinfo", V2),
            ("sys/fs/cgroup/job/memory.max", "5000\n"),
            ("sys/fs/cgroup/job/step/memory.max", "7000\n"),
            ("sys/fs/cgroup/job/step/task/memory.max", "max\n"),
            ("sys/fs/cgroup/other/memory.max", "1\n"),
        ];
        assert_eq!(limit_with(&files), 5000);
    }

    #[test]
    fn a_v1_container_that_sees_only_its_branch_finds_its_limit() {
        let mount = "35 30 0:31 /docker/a\\040b /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory";
        let files = [
            ("proc/self/cgroup", "5:cpu:/elsewhere\n4:memory:/docker/a b/inner\n0::/\n"),
            ("proc/self/mountinfo", mount),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n"),
            ("sys/fs/cgroup/memory/inner/memory.limit_in_bytes", "4096\n"),
        ];
        assert_eq!(limit_with(&files), 4096);
    }
}
