//! NVIDIA's driver, and NVRTC, which compiles the kernels.

use std::path::Path;

use cubecl::device::{CudaDevice, Device};
use cudarc::driver::result::device;
use cudarc::driver::sys::CUdevice_attribute::{self, *};
use cudarc::driver::{CudaContext, DriverError};

use super::DriverInfo;
use crate::Error;

/// Where a toolkit or NVIDIA's pip packages keep their libraries, on Linux and on Windows.
const LIBRARY_FOLDERS: [&str; 5] = ["lib64", "lib", "bin/x64", "bin/x86_64", "bin"];

pub(super) fn open(index: usize) -> Result<DriverInfo, Error> {
    if !cubecl::cuda::install::cuda_path().is_some_and(|toolkit| load_nvrtc(&toolkit)) {
        return Err(Error(
            "kernels are compiled with NVRTC; install the CUDA toolkit or set CUDA_PATH, or for the Python package \
             install `hanzo-engine[cuda]`"
                .into(),
        ));
    }
    describe(index).map_err(|error| Error(error.to_string()))
}

fn describe(index: usize) -> Result<DriverInfo, DriverError> {
    let handle = device::get(index as i32)?;
    // SAFETY: the driver has just given `handle` as that of one of its devices.
    let attribute = |attribute: CUdevice_attribute| unsafe { device::get_attribute(handle, attribute) };
    let capability = [
        attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
        attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
    ];
    let [mut driver, mut nvrtc_major, mut nvrtc_minor] = [0; 3];
    // SAFETY: both libraries are loaded, and each function only writes an integer through each pointer.
    unsafe {
        cudarc::driver::sys::cuDriverGetVersion(&mut driver).result()?;
        cudarc::nvrtc::sys::nvrtcVersion(&mut nvrtc_major, &mut nvrtc_minor);
    }
    Ok(DriverInfo {
        device: Device::Cuda(CudaDevice { index }),
        version: format!("CUDA {driver}, NVRTC {nvrtc_major}.{nvrtc_minor}"),
        has_integer_dot: capability >= [6, 1],
        shares_host_memory: attribute(CU_DEVICE_ATTRIBUTE_INTEGRATED)? == 1,
    })
}

pub(super) fn free_memory(index: usize) -> Option<u64> {
    let (free, _) = CudaContext::new(index).ok()?.mem_get_info().ok()?;
    Some(free as u64)
}

/// Returns whether cudarc can load NVRTC.
///
/// cudarc looks only on the system's library path. If NVRTC is not there, this loads it from `toolkit`, after
/// which the system finds it by its name.
fn load_nvrtc(toolkit: &Path) -> bool {
    // SAFETY: this opens NVRTC by its usual names and closes it again. That runs only the library's own
    // initializers, which have no preconditions.
    let is_found = || unsafe { cudarc::nvrtc::sys::is_culib_present() };
    if is_found() {
        return true;
    }
    let folders = LIBRARY_FOLDERS.iter().filter_map(|folder| toolkit.join(folder).read_dir().ok());
    for entry in folders.flatten().flatten() {
        if entry.file_name().to_str().is_some_and(is_nvrtc_library) {
            // SAFETY: as above, only the initializers of NVIDIA's library run. It is never unloaded.
            std::mem::forget(unsafe { libloading::Library::new(entry.path()) });
        }
    }
    is_found()
}

/// Whether a file is NVRTC or the library of built-in functions that NVRTC loads. The `.alt` builds are for
/// other hardware.
fn is_nvrtc_library(name: &str) -> bool {
    name.trim_start_matches("lib").starts_with("nvrtc")
        && name.contains(std::env::consts::DLL_SUFFIX)
        && !name.contains(".alt")
}
