//! Finds this machine's GPUs, and opens one.

use std::sync::Arc;

use hanzo_engine_core::error::catch_panic;
use hanzo_engine_core::reporter::Reporter;
use hanzo_engine_core::{Device, Error, Result};
use hanzo_engine_cpu::Activation;
use hanzo_engine_gpu::{Adapter, Gpu, with_stream};

use super::{GpuBackend, to_engine_error};
use crate::info::missing_gpu;
use crate::{GpuInfo, OpenGpu};

const TENSOR_CORES_VARIABLE: &str = "HANZO_ENGINE_MATRIX_UNITS";

/// Lists CUDA's adapters and then wgpu's. wgpu's drivers are not loaded unless the iterator gets that far.
fn adapters() -> impl Iterator<Item = (Device, Adapter)> {
    let cuda = numbered_adapters(Adapter::cuda, Device::Cuda);
    let wgpu = std::iter::once_with(|| numbered_adapters(Adapter::wgpu, Device::Wgpu)).flatten();
    cuda.into_iter().chain(wgpu)
}

/// Lists the adapters of one API. A driver that panics counts as having none.
fn numbered_adapters(enumerate: fn() -> Vec<Adapter>, device: fn(usize) -> Device) -> Vec<(Device, Adapter)> {
    let adapters = catch_panic(Error::Device, || Ok(enumerate())).unwrap_or_default();
    adapters.into_iter().enumerate().map(|(index, adapter)| (device(index), adapter)).collect()
}

/// Opens an adapter and runs one kernel on it, since many driver faults show only then.
fn open_and_probe(adapter: &Adapter) -> Result<Gpu> {
    let probe = || {
        let gpu = adapter.open()?;
        let output = gpu.activate(Activation::Relu, &gpu.upload(vec![1.0_f32]), None);
        gpu.download::<f32>(output)?;
        Ok(gpu)
    };
    catch_panic(Error::Device, || with_stream(probe).map_err(to_engine_error))
}

/// Describes every GPU, including those that cannot be used.
pub fn list() -> Vec<GpuInfo> {
    let describe = |(device, adapter): (Device, Adapter)| {
        let name = open_and_probe(&adapter).map(|gpu| gpu.name().to_owned());
        let free_memory = if name.is_ok() { adapter.free_memory() } else { None };
        GpuInfo { device, name, is_software: adapter.is_software, free_memory }
    };
    adapters().map(describe).collect()
}

/// Resolves [`Device::Auto`] to the first hardware GPU that works, if there is one.
pub fn choose(reporter: &Reporter) -> Option<Device> {
    for (device, adapter) in adapters().filter(|(_, adapter)| !adapter.is_software) {
        match open_and_probe(&adapter) {
            Ok(_) => return Some(device),
            Err(error) => reporter.warn(format_args!("{device} is not used: {error}")),
        }
    }
    reporter.info(format_args!("no GPU with a working driver was found, so the CPU is used"));
    None
}

/// The tensor-core kernels are opt-in, because they have never run on real hardware.
fn tensor_cores_enabled() -> Result<bool> {
    match std::env::var_os(TENSOR_CORES_VARIABLE).unwrap_or_default().to_str() {
        Some("1") => Ok(true),
        Some("" | "0") => Ok(false),
        _ => Err(Error::argument(TENSOR_CORES_VARIABLE, "it must be 0 or 1")),
    }
}

/// Opens `device` as a backend, which will repack weights on `threads` host threads.
///
/// With a `buffer_limit`, only the portable kernels are used, and no weight buffer is larger than that.
pub fn open(device: Device, threads: usize, buffer_limit: Option<usize>) -> Result<OpenGpu> {
    // Metal is reached through wgpu.
    let is_metal = device == Device::Metal && cfg!(target_vendor = "apple");
    let wanted = if is_metal { Device::Wgpu(0) } else { device };
    let Some((_, adapter)) = adapters().find(|(candidate, _)| *candidate == wanted) else {
        return Err(missing_gpu(device, adapters().map(|(available, _)| available)));
    };
    let mut gpu = open_and_probe(&adapter)?;
    if let Some(limit) = buffer_limit {
        gpu = gpu.with_buffer_limit(limit);
    }
    if !tensor_cores_enabled()? {
        gpu = gpu.portable();
    }
    Ok(OpenGpu {
        name: gpu.name().to_owned(),
        has_tensor_cores: gpu.has_tensor_cores(),
        backend: Arc::new(GpuBackend::new(gpu, adapter.device.clone(), threads)),
        free_memory: adapter.free_memory(),
    })
}
