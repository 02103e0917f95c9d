//! How many cores and how much memory this process may use.

use std::path::{Path, PathBuf};

use sysinfo::System;

/// For the threads that compute. Unoptimized builds give the inlined kernels very large frames.
pub const STACK_BYTES: usize = 16 << 20;

/// One thread for each physical core, within the affinity mask and any container's CPU quota.
pub fn default_threads() -> usize {
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    threads_within(Path::new("/"), allowed.min(System::physical_core_count().unwrap_or(allowed)))
}

/// The memory that can be taken without swapping or passing a container's limit, if that is known.
pub fn available_memory() -> Option<u64> {
    let mut system = System::new().ok()?;
    system.refresh_memory();
    let free = Some(system.available_memory()).filter(|&bytes| bytes > 0);
    free.into_iter().chain(memory_left_in_cgroup(Path::new("/"))).min()
}

fn threads_within(root: &Path, cores: usize) -> usize {
    let quotas = cgroups(root, "cpu").into_iter().filter_map(|group| {
        let (quota, period) = match number(&group, "cpu.max", 0) {
            Some(quota) => (quota, number(&group, "cpu.max", 1)?),
            None => (number(&group, "cpu.cfs_quota_us", 0)?, number(&group, "cpu.cfs_period_us", 0)?),
        };
        quota.checked_div(period)
    });
    quotas.fold(cores as u64, u64::min).max(1) as usize
}

fn memory_left_in_cgroup(root: &Path) -> Option<u64> {
    let left = cgroups(root, "memory").into_iter().filter_map(|group| {
        let limit = number(&group, "memory.max", 0).or_else(|| number(&group, "memory.limit_in_bytes", 0))?;
        // The group's total use includes cached files, which the system gives up on demand.
        let stat = std::fs::read_to_string(group.join("memory.stat")).unwrap_or_default();
        let used =
            stat.lines().find_map(|line| line.strip_prefix("anon ").or(line.strip_prefix("total_rss ")));
        Some(limit.saturating_sub(used.and_then(|bytes| bytes.parse().ok()).unwrap_or(0)))
    });
    left.min()
}

/// The folders of this process's control groups and all their parents, in versions 1 and 2.
fn cgroups(root: &Path, controller: &str) -> Vec<PathBuf> {
    let memberships = std::fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    let mut folders = Vec::new();
    for line in memberships.lines() {
        let Some((controllers, group)) = line.split_once(':').and_then(|(_, rest)| rest.split_once(':'))
        else {
            continue;
        };
        if controllers.is_empty() || controllers.split(',').any(|name| name == controller) {
            let mount = root.join("sys/fs/cgroup").join(controllers);
            folders
                .extend(Path::new(group.trim_start_matches('/')).ancestors().map(|group| mount.join(group)));
        }
    }
    folders
}

/// A field of a file, unless it is one of the spellings of "no limit".
fn number(folder: &Path, file: &str, field: usize) -> Option<u64> {
    std::fs::read_to_string(folder.join(file)).ok()?.split_whitespace().nth(field)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn machine(files: &[(&str, &str)]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = root.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        root
    }

    #[test]
    fn threads_follow_the_quota_and_the_affinity() {
        let v2 = |parent, own| {
            machine(&[
                ("proc/self/cgroup", "0::/pod/app\n"),
                ("sys/fs/cgroup/pod/cpu.max", parent),
                ("sys/fs/cgroup/pod/app/cpu.max", own),
            ])
        };
        assert_eq!(threads_within(v2("max 100000\n", "250000 100000\n").path(), 48), 2);
        assert_eq!(threads_within(v2("250000 100000\n", "800000 100000\n").path(), 48), 2);
        assert_eq!(threads_within(v2("max 100000\n", "50000 100000\n").path(), 48), 1);
        assert_eq!(threads_within(v2("max 100000\n", "800000 100000\n").path(), 3), 3);
        let v1 = |quota| {
            machine(&[
                ("proc/self/cgroup", "5:memory:/x\n4:cpu,cpuacct:/docker/abc\n"),
                ("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", quota),
                ("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n"),
            ])
        };
        assert_eq!(threads_within(v1("250000\n").path(), 48), 2);
        assert_eq!(threads_within(v1("-1\n").path(), 48), 48);
    }

    #[test]
    fn cached_files_do_not_count_against_a_memory_limit() {
        let root = machine(&[
            ("proc/self/cgroup", "0::/\n"),
            ("sys/fs/cgroup/memory.max", "1000\n"),
            ("sys/fs/cgroup/memory.stat", "anon 300\nfile 650\n"),
        ]);
        assert_eq!(memory_left_in_cgroup(root.path()), Some(700));
    }
}
