//! How many cores and how much memory this process may use, and how it starts threads.
//!
//! A container's limits are read from its control groups (cgroups), in both versions, and from all their parents.

mod cores;

use std::path::{Path, PathBuf};
use std::thread::{self, JoinHandle};

use cores::CoreCounts;
use sysinfo::System;

use crate::{Error, Result};

/// The stack size of the engine's threads. Unoptimized builds give the inlined kernels very large frames.
pub const STACK_BYTES: usize = 16 << 20;

/// Starts a named thread with a stack of [`STACK_BYTES`].
pub fn spawn_thread(name: &str, body: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let builder = thread::Builder::new().name(name.into()).stack_size(STACK_BYTES);
    builder.spawn(body).map_err(|error| Error::OutOfMemory(format!("cannot start a thread: {error}")))
}

/// The threads of a model: one for each of the [`usable_cores`] that is a performance core.
///
/// A step is hundreds of short jobs, and each ends only when its slowest thread does.
pub fn default_threads() -> usize {
    within_limits(CoreCounts::detect().map(|counts| counts.performance))
}

/// The physical cores of any kind, within the affinity mask and any container's CPU quota.
pub fn usable_cores() -> usize {
    within_limits(CoreCounts::detect().map(|counts| counts.all))
}

/// `cores`, or if they are not known all the physical cores, lowered to what the process may use.
fn within_limits(cores: Option<usize>) -> usize {
    let allowed = thread::available_parallelism().map_or(1, usize::from);
    let cores = cores.unwrap_or_else(|| System::physical_core_count().unwrap_or(allowed));
    threads_within(Path::new("/"), allowed.min(cores))
}

/// The memory that can be taken without swapping or passing a container's limit, if that is known.
pub fn available_memory() -> Option<u64> {
    let mut system = System::new().ok()?;
    system.refresh_memory();
    let available = if cfg!(target_os = "macos") {
        // What macOS calls available includes the memory that programs are using, since it could be compressed.
        system.total_memory().saturating_sub(system.used_memory())
    } else {
        system.available_memory()
    };
    // Zero means that the system does not say.
    let in_system = Some(available).filter(|&bytes| bytes > 0);
    let in_cgroup = memory_left_in_cgroup(Path::new("/"));
    [in_system, in_cgroup].into_iter().flatten().min()
}

/// `cores`, lowered to the tightest CPU quota. `root` is the root of the file system, except in tests.
fn threads_within(root: &Path, cores: usize) -> usize {
    let quotas = cgroups(root, "cpu").into_iter().filter_map(|group| cpu_quota(&group));
    quotas.fold(cores as u64, u64::min).max(1) as usize
}

/// One cgroup's CPU quota, rounded down to whole cores.
fn cpu_quota(group: &Path) -> Option<u64> {
    if let Some(quota) = read_limit(group, "cpu.max", 0) {
        return quota.checked_div(read_limit(group, "cpu.max", 1)?);
    }
    read_limit(group, "cpu.cfs_quota_us", 0)?.checked_div(read_limit(group, "cpu.cfs_period_us", 0)?)
}

fn memory_left_in_cgroup(root: &Path) -> Option<u64> {
    cgroups(root, "memory").iter().filter_map(|group| memory_left(group)).min()
}

/// One cgroup's memory limit, less its anonymous memory. Its total use would include cached files, which the system
/// gives up on demand.
fn memory_left(group: &Path) -> Option<u64> {
    let limit =
        read_limit(group, "memory.max", 0).or_else(|| read_limit(group, "memory.limit_in_bytes", 0))?;
    let stat = std::fs::read_to_string(group.join("memory.stat")).unwrap_or_default();
    let anonymous =
        stat.lines().find_map(|line| line.strip_prefix("anon ").or(line.strip_prefix("total_rss ")));
    let anonymous = anonymous.and_then(|bytes| bytes.parse().ok()).unwrap_or(0);
    Some(limit.saturating_sub(anonymous))
}

/// The folders of this process's control groups and all their parents, in versions 1 and 2.
fn cgroups(root: &Path, controller: &str) -> Vec<PathBuf> {
    let memberships = std::fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    let mut folders = Vec::new();
    for line in memberships.lines() {
        // A line is `id:controllers:path`. Version 2 lists no controllers.
        let fields: Vec<&str> = line.splitn(3, ':').collect();
        let [_, controllers, path] = fields[..] else { continue };
        if controllers.is_empty() || controllers.split(',').any(|name| name == controller) {
            let mount = root.join("sys/fs/cgroup").join(controllers);
            let path = Path::new(path.trim_start_matches('/'));
            folders.extend(path.ancestors().map(|ancestor| mount.join(ancestor)));
        }
    }
    folders
}

/// The number in one field of a file. `None` for `max` and `-1`, which mean no limit, and for a missing file.
fn read_limit(folder: &Path, file: &str, field: usize) -> Option<u64> {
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
        let v2 = |parent, child| {
            machine(&[
                ("proc/self/cgroup", "0::/pod/app\n"),
                ("sys/fs/cgroup/pod/cpu.max", parent),
                ("sys/fs/cgroup/pod/app/cpu.max", child),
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
