//! The `gpu` module of a build that has no GPU feature: it finds no device, and can open none.

use hanzo_engine_core::reporter::Reporter;
use hanzo_engine_core::{Device, Result};

use crate::info::missing_gpu;
use crate::{GpuInfo, OpenGpu};

pub fn list() -> Vec<GpuInfo> {
    Vec::new()
}

pub fn choose(_reporter: &Reporter) -> Option<Device> {
    None
}

pub fn open(device: Device, _threads: usize, _buffer_limit: Option<usize>) -> Result<OpenGpu> {
    Err(missing_gpu(device, std::iter::empty()))
}

pub fn with_stream<T>(work: impl FnOnce() -> T) -> T {
    work()
}
