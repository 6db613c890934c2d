//! How much memory this process can hope for, and how much of that is still free.

use std::fs;
use std::path::{Path, PathBuf};

/// What is assumed where `/proc` is not mounted.
const UNKNOWN_BYTES: u64 = 2 << 30;

/// The machine's memory, or the tightest limit on this process's cgroup and those above it
/// (v1 or v2), whichever is less. It is 2 GiB where `/proc` cannot be read.
///
/// A server's budget is half of this by default, since the trainer shares the same limit.
pub fn memory_limit() -> u64 {
    Container::under(Path::new("/")).limit_or_guess()
}

/// What a version of cgroups calls things.
#[derive(Debug)]
struct Names {
    limits: &'static [&'static str],
    usage: &'static str,
    /// The keys in `memory.stat` of pages that the kernel can take back. Shared memory is not.
    file_cache: [&'static str; 2],
}

const CGROUP_V1: Names = Names {
    limits: &["memory.limit_in_bytes"],
    usage: "memory.usage_in_bytes",
    file_cache: ["total_inactive_file", "total_active_file"],
};
const CGROUP_V2: Names = Names {
    limits: &["memory.max", "memory.high"],
    usage: "memory.current",
    file_cache: ["inactive_file", "active_file"],
};

/// This process's cgroup, or one above it.
#[derive(Debug)]
struct Level {
    directory: PathBuf,
    names: &'static Names,
}

impl Level {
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
        Some(spare(limit, limit.saturating_sub(usage.saturating_sub(file_cache))))
    }
}

/// Everything that limits this process's memory.
#[derive(Debug)]
pub(crate) struct Container {
    meminfo: PathBuf,
    levels: Vec<Level>,
}

impl Container {
    /// As `proc` and the cgroup mounts below `root` describe it.
    pub(crate) fn under(root: &Path) -> Self {
        let [groups, mounts] =
            ["proc/self/cgroup", "proc/self/mountinfo"].map(|path| read(&root.join(path)));
        let levels = mounts.lines().filter_map(|mount| levels(root, mount, &groups)).flatten();
        Self { meminfo: root.join("proc/meminfo"), levels: levels.collect() }
    }

    pub(crate) fn limit_or_guess(&self) -> u64 {
        self.limit().unwrap_or(UNKNOWN_BYTES)
    }

    fn limit(&self) -> Option<u64> {
        self.levels.iter().filter_map(Level::limit).chain(self.machine("MemTotal:")).min()
    }

    /// How much more can be taken now, leaving a margin at every level.
    pub(crate) fn headroom(&self) -> Option<u64> {
        let machine = self.machine("MemTotal:").zip(self.machine("MemAvailable:"));
        let machine = machine.map(|(total, available)| spare(total, available));
        self.levels.iter().filter_map(Level::headroom).chain(machine).min()
    }

    fn machine(&self, key: &str) -> Option<u64> {
        value(&read(&self.meminfo), key)?.checked_mul(1024)
    }
}

/// The margin is a twentieth of the limit, and at most 1 GiB.
fn spare(limit: u64, free: u64) -> u64 {
    free.saturating_sub((limit / 20).min(1 << 30))
}

fn read(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

/// The number on the line that starts with the word `key`.
fn value(text: &str, key: &str) -> Option<u64> {
    let mut lines = text.lines().map(str::split_whitespace);
    lines.find_map(|mut words| (words.next()? == key).then(|| words.next()?.parse().ok())?)
}

/// The groups that may limit this process, if `mount` is of a hierarchy with memory in it.
fn levels(root: &Path, mount: &str, groups: &str) -> Option<Vec<Level>> {
    let has_memory = |list: &str| list.split(',').any(|item| item == "memory");
    let (place, filesystem) = mount.split_once(" - ")?;
    let (names, unified) = match filesystem.split(' ').collect::<Vec<_>>()[..] {
        ["cgroup2", ..] => (&CGROUP_V2, true),
        ["cgroup", _, options] if has_memory(options) => (&CGROUP_V1, false),
        _ => return None,
    };
    let group = groups.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        if unified { controllers.is_empty() } else { has_memory(controllers) }.then_some(path)
    })?;
    let mut fields = place.split(' ').skip(3).map(unescape);
    let (mounted_group, mount_point) = (fields.next()?, fields.next()?);
    // A container sees only its own branch, so the mount's top stands for a group outside it.
    let below = Path::new(group).strip_prefix(mounted_group).unwrap_or(Path::new(""));
    let top = root.join(mount_point.trim_start_matches('/'));
    Some(below.ancestors().map(|level| Level { directory: top.join(level), names }).collect())
}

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

    fn limit_with(files: &[(&str, &str)]) -> Option<u64> {
        Container::under(machine(files).path()).limit()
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
        assert_eq!(Container::under(v2.path()).headroom(), Some(1500));

        let v1 = machine(&[
            ("proc/self/cgroup", "4:memory:/\n"),
            ("proc/self/mountinfo", "35 30 0:31 / /memory ro - cgroup cgroup rw,memory"),
            ("memory/memory.limit_in_bytes", "10000\n"),
            ("memory/memory.usage_in_bytes", "9900\n"),
            ("memory/memory.stat", "inactive_file 9000\ntotal_inactive_file 100\n"),
        ]);
        assert_eq!(Container::under(v1.path()).headroom(), Some(0));
    }

    #[test]
    fn without_a_tighter_cgroup_the_limit_is_the_machines_memory() {
        let files = [
            ("proc/self/cgroup", "0::/\n"),
            ("proc/self/mountinfo", V2),
            ("sys/fs/cgroup/memory.max", "9999999999\n"),
        ];
        assert_eq!(limit_with(&files), Some(1_024_000));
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
        assert_eq!(limit_with(&files), Some(5000));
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
        assert_eq!(limit_with(&files), Some(4096));
    }
}
