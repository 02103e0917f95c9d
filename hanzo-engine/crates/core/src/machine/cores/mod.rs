//! Counts the physical cores that this process may use, and the performance cores among them.
//!
//! Each system has a file that lists those cores with their relative speeds, and one rule then serves them all.

#[cfg(target_vendor = "apple")]
mod apple;
#[cfg(not(any(target_vendor = "apple", windows)))]
mod linux;
#[cfg(windows)]
mod windows;

#[cfg(target_vendor = "apple")]
use apple::allowed_cores;
#[cfg(not(any(target_vendor = "apple", windows)))]
use linux::allowed_cores;
#[cfg(windows)]
use windows::allowed_cores;

/// The capacities of the two kinds of core, where a system gives only the kind.
const PERFORMANCE: u32 = 1024;
const EFFICIENCY: u32 = 1;
/// A performance core has at least this percentage of the fastest one's capacity. That takes in the middle cores of
/// an Arm processor with three kinds, and leaves out the little ones.
const MIN_CAPACITY_PERCENT: u64 = 60;

/// One physical core, however many hardware threads it has.
#[derive(Clone, Copy)]
struct Core {
    /// Its speed relative to the other cores, as in Linux's `cpu_capacity`.
    capacity: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct CoreCounts {
    pub all: usize,
    /// Cores are compared only with others that the process may use, so this is never zero.
    pub performance: usize,
}

impl CoreCounts {
    /// `None` if the system does not describe its cores.
    pub fn detect() -> Option<Self> {
        Self::of(&allowed_cores()?)
    }

    fn of(cores: &[Core]) -> Option<Self> {
        let fastest = u64::from(cores.iter().map(|core| core.capacity).max()?);
        let is_fast = |core: &&Core| 100 * u64::from(core.capacity) >= MIN_CAPACITY_PERCENT * fastest;
        Some(Self { all: cores.len(), performance: cores.iter().filter(is_fast).count() })
    }
}
