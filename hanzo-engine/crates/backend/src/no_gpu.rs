//! Stands in for the GPU backend in a build without one.

use hanzo_engine_core::reporter::Monitor;
use hanzo_engine_core::{Device, Result};

use crate::{GpuInfo, OpenGpu, missing_gpu};

pub fn list() -> Vec<GpuInfo> {
    Vec::new()
}

pub fn choose(_: &Monitor) -> Option<Device> {
    None
}

pub fn open(device: Device, _: usize, _: Option<usize>) -> Result<OpenGpu> {
    Err(missing_gpu(device, std::iter::empty()))
}

pub fn session<T>(work: impl FnOnce() -> T) -> T {
    work()
}
