//! Reads the cores from Windows's *CPU sets*, of which there is one for each hardware thread.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ptr::null_mut;

use super::{Core, EFFICIENCY, PERFORMANCE};

#[link(name = "kernel32")]
unsafe extern "system" {
    safe fn GetCurrentProcess() -> *mut c_void;
    fn GetProcessAffinityMask(process: *mut c_void, allowed: *mut usize, in_system: *mut usize) -> i32;
    fn GetSystemCpuSetInformation(
        records: *mut c_void,
        capacity: u32,
        len: *mut u32,
        process: *mut c_void,
        flags: u32,
    ) -> i32;
}

/// The fields that we use of a `SYSTEM_CPU_SET_INFORMATION`.
struct CpuSet {
    /// The processor group, within which the two indices count.
    group: u16,
    logical_index: u8,
    core_index: u8,
    /// Higher for a faster core.
    efficiency_class: u8,
}

pub(super) fn allowed_cores() -> Option<Vec<Core>> {
    let mut sets = cpu_sets()?;
    // An affinity mask covers one processor group, so it says nothing of a machine with several.
    if sets.iter().all(|set| set.group == 0) {
        let mask = affinity_mask()?;
        sets.retain(|set| mask.checked_shr(set.logical_index.into()).is_some_and(|bits| bits & 1 == 1));
    }
    let fastest = sets.iter().map(|set| set.efficiency_class).max()?;
    let mut cores = BTreeMap::new();
    for set in sets {
        let capacity = if set.efficiency_class == fastest { PERFORMANCE } else { EFFICIENCY };
        cores.insert((set.group, set.core_index), Core { capacity });
    }
    Some(cores.into_values().collect())
}

fn affinity_mask() -> Option<usize> {
    let mut allowed = 0;
    let mut in_system = 0;
    // SAFETY: the handle is this process's own, and the call writes one `usize` through each pointer.
    let succeeded = unsafe { GetProcessAffinityMask(GetCurrentProcess(), &mut allowed, &mut in_system) };
    (succeeded != 0).then_some(allowed)
}

fn cpu_sets() -> Option<Vec<CpuSet>> {
    let mut len = 0;
    // SAFETY: with a capacity of zero, the call writes only the length that it needs, to `len`.
    unsafe { GetSystemCpuSetInformation(null_mut(), 0, &mut len, GetCurrentProcess(), 0) };
    let mut buffer = vec![0_u64; (len as usize).div_ceil(size_of::<u64>())];
    // SAFETY: the call writes at most `len` bytes, which `buffer` has, with the records' alignment of eight.
    let succeeded = unsafe {
        GetSystemCpuSetInformation(buffer.as_mut_ptr().cast(), len, &mut len, GetCurrentProcess(), 0)
    };
    if succeeded == 0 {
        return None;
    }

    // Each record starts with its size and its type, which is zero for a CPU set.
    let mut records: &[u8] = bytemuck::cast_slice(&buffer).get(..len as usize)?;
    let mut sets = Vec::new();
    while let Some(record) = records.first_chunk::<20>() {
        let [size, kind] = bytemuck::pod_read_unaligned::<[u32; 2]>(&record[..8]);
        if kind == 0 {
            sets.push(CpuSet {
                group: u16::from_ne_bytes([record[12], record[13]]),
                logical_index: record[14],
                core_index: record[15],
                efficiency_class: record[18],
            });
        }
        records = records.get(size as usize..).filter(|_| size > 0)?;
    }
    Some(sets)
}
