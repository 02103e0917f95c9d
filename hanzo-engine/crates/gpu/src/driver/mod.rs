//! What CubeCL does not report, asked of each API's own driver.

#[cfg(feature = "cuda")]
mod cuda;
#[cfg(feature = "nccl")]
mod nccl;
#[cfg(feature = "wgpu")]
mod vulkan;
#[cfg(feature = "wgpu")]
mod wgpu;

use cubecl::device::Device;
#[cfg(feature = "nccl")]
pub use nccl::nccl_version;

use crate::Error;

#[derive(Clone, Debug)]
pub(crate) struct DriverInfo {
    /// The device as CubeCL and Burn know it, now that it is open.
    pub device: Device,
    /// Changes when the driver or its compiler is updated. It is empty if the driver does not say.
    pub version: String,
    /// Whether the hardware has a dot product of four bytes, as opposed to an emulation of it.
    pub has_integer_dot: bool,
    pub shares_host_memory: bool,
}

/// Prepares the device for CubeCL's first use of it, and describes it.
pub(crate) fn open(device: &Device) -> Result<DriverInfo, Error> {
    match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(device) => cuda::open(device.index),
        #[cfg(feature = "wgpu")]
        Device::Wgpu(device) => wgpu::open(device),
        _ => Err(Error(format!("this build cannot use {device:?}"))),
    }
}

/// The bytes that this process may still allocate, given what every process holds now.
pub(crate) fn free_memory(device: &Device) -> Option<u64> {
    match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(device) => cuda::free_memory(device.index),
        #[cfg(feature = "wgpu")]
        Device::Wgpu(device) => vulkan::free_memory(&wgpu::open_once(device).ok()?.adapter?),
        _ => None,
    }
}
