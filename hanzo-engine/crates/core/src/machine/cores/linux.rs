//! Reads the cores from Linux's sysfs. A *CPU* there is a hardware thread.
//!
//! Intel's hybrid processors have a performance-monitoring unit for each kind of core, and the one named `cpu_core`
//! lists the P-cores' CPUs. On Arm, each CPU has a `cpu_capacity`.

use std::collections::BTreeMap;
use std::fs::read_to_string;
use std::path::Path;

use super::{Core, EFFICIENCY, PERFORMANCE};

pub(super) fn allowed_cores() -> Option<Vec<Core>> {
    allowed_cores_in(Path::new("/"))
}

/// `root` is the root of the file system, except in tests.
fn allowed_cores_in(root: &Path) -> Option<Vec<Core>> {
    // New threads inherit the calling thread's affinity mask, which already reflects any cpuset.
    let status = read_to_string(root.join("proc/thread-self/status")).ok()?;
    let allowed = parse_cpu_list(status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"))?)?;
    let online = read_cpu_list(&root.join("sys/devices/system/cpu/online"))?;
    let p_cores = read_cpu_list(&root.join("sys/devices/cpu_core/cpus"));

    // Keyed by the core's CPUs, since `core_id` repeats across sockets and clusters.
    let mut cores = BTreeMap::new();
    for cpu in allowed.iter().filter(|cpu| online.contains(cpu)) {
        let folder = root.join(format!("sys/devices/system/cpu/cpu{cpu}"));
        let capacity = match &p_cores {
            Some(p_cores) if p_cores.contains(cpu) => PERFORMANCE,
            Some(_) => EFFICIENCY,
            None => read_capacity(&folder).unwrap_or(PERFORMANCE),
        };
        // The newer name, `core_cpus_list`, is missing from older kernels.
        let siblings = read_cpu_list(&folder.join("topology/thread_siblings_list"))?;
        cores.insert(siblings, Core { capacity });
    }
    Some(cores.into_values().collect())
}

fn read_capacity(cpu_folder: &Path) -> Option<u32> {
    read_to_string(cpu_folder.join("cpu_capacity")).ok()?.trim().parse().ok()
}

fn read_cpu_list(path: &Path) -> Option<Vec<u16>> {
    parse_cpu_list(&read_to_string(path).ok()?)
}

/// Expands a list such as `0-3,8`.
fn parse_cpu_list(text: &str) -> Option<Vec<u16>> {
    let mut cpus = Vec::new();
    for range in text.trim().split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        cpus.extend(first.parse::<u16>().ok()?..=last.parse().ok()?);
    }
    Some(cpus)
}

#[cfg(test)]
mod tests {
    use super::super::CoreCounts;
    use super::*;

    /// A made-up file system that describes a processor.
    struct Sysfs(tempfile::TempDir);

    impl Sysfs {
        /// `cores` has each core's list of CPUs.
        fn new(cores: impl IntoIterator<Item = String>) -> Self {
            let sysfs = Self(tempfile::tempdir().unwrap());
            let cores = Vec::from_iter(cores);
            for siblings in &cores {
                for cpu in parse_cpu_list(siblings).unwrap() {
                    let path = format!("sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
                    sysfs.write(&path, siblings);
                }
            }
            sysfs.write("sys/devices/system/cpu/online", &cores.join(","));
            sysfs
        }

        /// Intel numbers the P-cores' CPUs first, with siblings side by side.
        fn intel(p_cores: usize, threads_per_p_core: usize, e_cores: usize) -> Self {
            let p_cpus = p_cores * threads_per_p_core;
            let p_lists = (0..p_cpus).step_by(threads_per_p_core).map(|first| match threads_per_p_core {
                1 => first.to_string(),
                threads => format!("{first}-{}", first + threads - 1),
            });
            let sysfs = Self::new(p_lists.chain((p_cpus..p_cpus + e_cores).map(|cpu| cpu.to_string())));
            sysfs.write("sys/devices/cpu_core/cpus", &format!("0-{}", p_cpus - 1));
            sysfs
        }

        fn arm(capacities: &[u32]) -> Self {
            Self::new((0..capacities.len()).map(|cpu| cpu.to_string())).with_capacities(capacities)
        }

        fn with_capacities(self, capacities: &[u32]) -> Self {
            for (cpu, capacity) in capacities.iter().enumerate() {
                self.write(&format!("sys/devices/system/cpu/cpu{cpu}/cpu_capacity"), &capacity.to_string());
            }
            self
        }

        fn write(&self, path: &str, text: &str) {
            let path = self.0.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, format!("{text}\n")).unwrap();
        }

        /// The performance cores, and all the cores, within an affinity mask.
        fn count(&self, allowed: &str) -> Option<(usize, usize)> {
            self.write("proc/thread-self/status", &format!("Name:\ttest\nCpus_allowed_list:\t{allowed}"));
            let counts = CoreCounts::of(&allowed_cores_in(self.0.path())?)?;
            Some((counts.performance, counts.all))
        }
    }

    #[test]
    fn intel_p_cores_are_counted_within_the_affinity() {
        // The example in the kernel's `intel-hybrid.txt`, which is a Core i9-12900K.
        let alder_lake = Sysfs::intel(8, 2, 8);
        assert_eq!(alder_lake.count("0-23"), Some((8, 16)));
        assert_eq!(alder_lake.count("0-3,16-19"), Some((2, 6)));
        assert_eq!(alder_lake.count("1,3,5"), Some((3, 3)));
        assert_eq!(alder_lake.count("16-23"), Some((8, 8)), "only E-cores are allowed");

        // A Core Ultra 7 258V. Its E-cores are left out even if they have most of a P-core's capacity.
        let lunar_lake = Sysfs::intel(4, 1, 4).with_capacities(&[1024, 1024, 1024, 1024, 700, 700, 700, 700]);
        assert_eq!(lunar_lake.count("0-7"), Some((4, 8)));
    }

    #[test]
    fn arm_cores_are_counted_unless_they_are_little() {
        // An RK3588's A55 has 530/1024 of an A76's speed for each cycle, and runs at 1.8 GHz against 2.4.
        let rk3588 = Sysfs::arm(&[397, 397, 397, 397, 1024, 1024, 1024, 1024]);
        assert_eq!(rk3588.count("0-7"), Some((4, 8)));
        assert_eq!(rk3588.count("0-3"), Some((4, 4)), "only little cores are allowed");
        // Four little cores, three big ones and a prime one, as in a Snapdragon 865.
        assert_eq!(Sysfs::arm(&[280, 280, 280, 280, 870, 870, 870, 1024]).count("0-7"), Some((4, 8)));
        assert_eq!(Sysfs::arm(&[1024; 64]).count("0-63"), Some((64, 64)));
    }

    #[test]
    fn hardware_threads_and_offline_cpus_do_not_count() {
        // A Ryzen 9 5950X numbers every core's first thread before any second one.
        let ryzen = Sysfs::new((0..16).map(|core| format!("{core},{}", core + 16)));
        assert_eq!(ryzen.count("0-127"), Some((16, 16)));
        assert_eq!(ryzen.count("0-3"), Some((4, 4)));
        assert_eq!(ryzen.count("0-1,16-17"), Some((2, 2)));
    }

    #[test]
    fn an_incomplete_sysfs_gives_no_count() {
        let sandbox = Sysfs::arm(&[1024; 2]);
        assert_eq!(sandbox.count("4-7"), None);
        assert_eq!(sandbox.count("0-x"), None);
        sandbox.write("sys/devices/system/cpu/online", "0-3");
        assert_eq!(sandbox.count("0-3"), None);
    }
}
