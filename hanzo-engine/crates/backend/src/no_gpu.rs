//! The `gpu` module of a build that has no GPU feature: it finds no device, and can open none.

use hanzo_engine_core::reporter::Reporter;
use hanzo_engine_core::{Device, Result};

use crate::info::missing_gpu;
use crate::{GpuInfo, GpuOptions, OpenGpu};

pub fn list() -> Vec<GpuInfo> {
    Vec::new()
}

pub fn choose(_threads: usize, _reporter: &Reporter) -> Option<Device> {
    None
}

pub fn open(device: Device, _threads: usize, _options: GpuOptions) -> Result<OpenGpu> {
    Err(missing_gpu(device, std::iter::empty()))
}

pub fn nccl_version() -> Option<[u32; 3]> {
    None
}

pub fn with_stream<T>(work: impl FnOnce() -> T) -> T {
    work()
}
