//! Stands in for the GPU backend in a build without one.

use super::{OpenGpu, missing_gpu};
use crate::monitor::Monitor;
use crate::{Device, GpuInfo, Result};

pub(crate) fn list() -> Vec<GpuInfo> {
    Vec::new()
}

pub(crate) fn choose(_: &Monitor) -> Option<Device> {
    None
}

pub(crate) fn open(device: Device, _: usize, _: Option<usize>) -> Result<OpenGpu> {
    Err(missing_gpu(device, std::iter::empty()))
}

pub(crate) fn session<T>(work: impl FnOnce() -> T) -> T {
    work()
}
