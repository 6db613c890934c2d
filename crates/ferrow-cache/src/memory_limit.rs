//! How much memory this process can hope for.

use std::fs;
use std::path::{Path, PathBuf};

/// What is assumed where `/proc` is not mounted.
const UNKNOWN_BYTES: u64 = 2 << 30;

/// The machine's memory, or the tightest limit on this process's cgroup and those above it
/// (v1 or v2), whichever is less. It is 2 GiB where `/proc` cannot be read.
///
/// A server's budget is half of this by default, since the trainer shares the same limit.
pub fn memory_limit() -> u64 {
    limit_under(Path::new("/")).unwrap_or(UNKNOWN_BYTES)
}

fn limit_under(root: &Path) -> Option<u64> {
    let read = |path| {
        let bytes = fs::read(root.join(path)).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into_owned()
    };
    let (groups, mounts) = (read("proc/self/cgroup"), read("proc/self/mountinfo"));
    let files = mounts.lines().filter_map(|mount| limit_files(mount, &groups)).flatten();
    // A file that says "max" sets no limit.
    let limits =
        files.filter_map(|file| fs::read_to_string(root.join(file)).ok()?.trim().parse().ok());
    limits.chain(total_memory(&read("proc/meminfo"))).min()
}

fn total_memory(meminfo: &str) -> Option<u64> {
    let line = meminfo.lines().find_map(|line| line.strip_prefix("MemTotal:"))?;
    line.split_whitespace().next()?.parse::<u64>().ok()?.checked_mul(1024)
}

/// The files that may limit this process, if `mount` is of a cgroup hierarchy with memory in it.
fn limit_files(mount: &str, groups: &str) -> Option<Vec<PathBuf>> {
    let has_memory = |list: &str| list.split(',').any(|item| item == "memory");
    let (place, filesystem) = mount.split_once(" - ")?;
    let names: &[&str] = match filesystem.split(' ').collect::<Vec<_>>()[..] {
        ["cgroup2", ..] => &["memory.max", "memory.high"],
        ["cgroup", _, options] if has_memory(options) => &["memory.limit_in_bytes"],
        _ => return None,
    };
    let unified = filesystem.starts_with("cgroup2");
    let group = groups.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        if unified { controllers.is_empty() } else { has_memory(controllers) }.then_some(path)
    })?;
    let mut fields = place.split(' ').skip(3).map(unescape);
    let (mounted_group, mount_point) = (fields.next()?, fields.next()?);
    // A container sees only its own branch, so the mount's top stands for a group outside it.
    let below = Path::new(group).strip_prefix(mounted_group).unwrap_or(Path::new(""));
    let top = Path::new(mount_point.trim_start_matches('/'));
    let files = |level| names.iter().map(move |name| top.join(level).join(name));
    Some(below.ancestors().flat_map(files).collect())
}

fn unescape(field: &str) -> String {
    field.replace("\\040", " ").replace("\\011", "\t").replace("\\134", "\\")
}

#[cfg(test)]
mod tests {
    use super::*;

    const V2: &str = "30 23 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n";

    fn limit_with(files: &[(&str, &str)]) -> Option<u64> {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in [("proc/meminfo", "MemTotal:   1000 kB\n")].iter().chain(files) {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        limit_under(root.path())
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
