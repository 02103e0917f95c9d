//! Which GPUs there are, and opening one.

use std::sync::Arc;

use hanzo_engine_core::error::catch_panic;
use hanzo_engine_core::reporter::Reporter;
use hanzo_engine_core::{Device, Error, Result};
use hanzo_engine_cpu::Activation;
use hanzo_engine_gpu::{Adapter, Gpu, with_stream};

use super::{GpuBackend, Shared, failure};
use crate::{GpuInfo, OpenGpu};

const MATRIX_UNITS_VARIABLE: &str = "HANZO_ENGINE_MATRIX_UNITS";

/// CUDA's, then wgpu's, whose drivers are not loaded until they are reached.
fn adapters() -> impl Iterator<Item = (Device, Adapter)> {
    fn numbered(find: fn() -> Vec<Adapter>, name: fn(usize) -> Device) -> Vec<(Device, Adapter)> {
        (0..).map(name).zip(catch_panic(Error::Device, || Ok(find())).unwrap_or_default()).collect()
    }
    let later = std::iter::once_with(|| numbered(Adapter::wgpu, Device::Wgpu)).flatten();
    numbered(Adapter::cuda, Device::Cuda).into_iter().chain(later)
}

/// Runs one kernel, since much that can be wrong with a driver shows only then.
fn start(adapter: &Adapter) -> Result<Gpu> {
    catch_panic(Error::Device, || {
        with_stream(|| {
            let gpu = adapter.open().map_err(failure)?;
            gpu.download::<f32>(gpu.activate(Activation::Relu, &gpu.upload(vec![1.0_f32]), None))
                .map_err(failure)?;
            Ok(gpu)
        })
    })
}

pub fn list() -> Vec<GpuInfo> {
    let describe = |(device, adapter): (Device, Adapter)| {
        let name = start(&adapter).map(|gpu| gpu.name().to_owned());
        let free_memory = name.as_ref().ok().and_then(|_| adapter.free_memory());
        GpuInfo { device, name, is_software: adapter.is_software, free_memory }
    };
    adapters().map(describe).collect()
}

/// The first real GPU that works.
pub fn choose(monitor: &Reporter) -> Option<Device> {
    let works = |(device, adapter): &(Device, Adapter)| {
        start(adapter)
            .inspect_err(|error| monitor.warn(format_args!("{device} is not used: {error}")))
            .is_ok()
    };
    let found = adapters().filter(|(_, adapter)| !adapter.is_software).find(works);
    if found.is_none() {
        monitor.info(format_args!("no GPU with a working driver was found, so the CPU is used"));
    }
    found.map(|(device, _)| device)
}

/// Their kernels have never run on a GPU, so they have to be asked for.
fn wants_matrix_units() -> Result<bool> {
    match std::env::var_os(MATRIX_UNITS_VARIABLE).unwrap_or_default().to_str() {
        Some("1") => Ok(true),
        Some("" | "0") => Ok(false),
        _ => Err(Error::argument(MATRIX_UNITS_VARIABLE, "it must be 0 or 1")),
    }
}

/// With a `buffer_limit`, only the portable kernels are used, and no buffer of weights is larger.
pub fn open(device: Device, threads: usize, buffer_limit: Option<usize>) -> Result<OpenGpu> {
    let wanted =
        if device == Device::Metal && cfg!(target_vendor = "apple") { Device::Wgpu(0) } else { device };
    let Some((_, adapter)) = adapters().find(|(own, _)| *own == wanted) else {
        return Err(crate::missing_gpu(device, adapters().map(|(device, _)| device)));
    };
    let gpu = buffer_limit.into_iter().fold(start(&adapter)?, Gpu::with_buffer_limit);
    let gpu = if wants_matrix_units()? { gpu } else { gpu.portable() };
    let (name, has_matrix_units) = (gpu.name().to_owned(), gpu.has_tensor_cores());
    let backend = GpuBackend(Arc::new(Shared {
        gpu,
        device: adapter.device.clone(),
        threads,
        sent: Default::default(),
    }));
    Ok(OpenGpu {
        backend: Arc::new(backend),
        name,
        has_tensor_cores: has_matrix_units,
        free_memory: adapter.free_memory(),
    })
}
