//! Finds this machine's GPUs, and opens one.

use std::sync::Arc;

use hanzo_engine_core::error::catch_panic;
use hanzo_engine_core::reporter::Reporter;
use hanzo_engine_core::{Device, Error, Result, parse_choice};
use hanzo_engine_cpu::Activation;
use hanzo_engine_gpu::{Adapter, Gpu, KernelChoice, with_stream};

use super::comparison::beats_the_cpu;
use super::{GpuBackend, to_engine_error};
use crate::info::missing_gpu;
use crate::{GpuInfo, GpuOptions, OpenGpu};

const KERNELS_VARIABLE: &str = "HANZO_ENGINE_GPU_KERNELS";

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
fn open_and_probe(adapter: &Adapter, kernels: KernelChoice) -> Result<Gpu> {
    let probe = || {
        let gpu = adapter.open(kernels)?;
        let output = gpu.activate(Activation::Relu, &gpu.upload(vec![1.0_f32]), None);
        gpu.download::<f32>(output)?;
        Ok(gpu)
    };
    catch_panic(Error::Device, || with_stream(probe).map_err(to_engine_error))
}

/// Describes every GPU, including those that cannot be used.
pub fn list() -> Vec<GpuInfo> {
    let describe = |(device, adapter): (Device, Adapter)| {
        let name = open_and_probe(&adapter, KernelChoice::Portable).map(|gpu| gpu.name().to_owned());
        let free_memory = if name.is_ok() { adapter.free_memory() } else { None };
        GpuInfo { device, name, is_software: adapter.is_software, free_memory }
    };
    adapters().map(describe).collect()
}

/// Resolves [`Device::Auto`] to the first hardware GPU that works, if there is one. An integrated GPU must also be
/// faster than `threads` threads of the CPU.
pub fn choose(threads: usize, reporter: &Reporter) -> Option<Device> {
    for (device, adapter) in adapters().filter(|(_, adapter)| !adapter.is_software) {
        match is_worth_using(&adapter, threads, reporter.print) {
            Ok(true) => return Some(device),
            Ok(false) => reporter.info(format_args!("{device} is not used: it is no faster than the CPU")),
            Err(error) => reporter.warn(format_args!("{device} is not used: {error}")),
        }
    }
    reporter.info(format_args!("no GPU that would help was found, so the CPU is used"));
    None
}

/// Whether [`Device::Auto`] would take `device`, if it were hardware and came first.
pub fn would_choose(device: Device, threads: usize) -> Result<bool> {
    is_worth_using(&find(device)?, threads, false)
}

fn is_worth_using(adapter: &Adapter, threads: usize, prints: bool) -> Result<bool> {
    // A bad choice of kernels is reported when the GPU is opened for the model.
    let gpu = open_and_probe(adapter, requested_kernels().unwrap_or(KernelChoice::Auto))?;
    if !gpu.shares_host_memory() {
        return Ok(true);
    }
    let backend = GpuBackend::new(with_warnings(gpu, prints), threads);
    catch_panic(Error::Device, || beats_the_cpu(&backend, threads))
}

fn with_warnings(gpu: Gpu, print: bool) -> Gpu {
    let reporter = Reporter { print, ..Reporter::default() };
    gpu.with_warnings(move |message| reporter.warn(format_args!("{message}")))
}

fn requested_kernels() -> Result<KernelChoice> {
    use KernelChoice::*;
    match std::env::var(KERNELS_VARIABLE).unwrap_or_default().as_str() {
        "" => Ok(Auto),
        name => parse_choice(
            KERNELS_VARIABLE,
            name,
            &[("auto", Auto), ("portable", Portable), ("unchecked", Unchecked)],
        ),
    }
}

fn find(device: Device) -> Result<Adapter> {
    // Metal is reached through wgpu.
    let is_metal = device == Device::Metal && cfg!(target_vendor = "apple");
    let wanted = if is_metal { Device::Wgpu(0) } else { device };
    match adapters().find(|(candidate, _)| *candidate == wanted) {
        Some((_, adapter)) => Ok(adapter),
        None => Err(missing_gpu(device, adapters().map(|(available, _)| available))),
    }
}

/// Opens `device` as a backend, which will repack weights on `threads` host threads.
pub fn open(device: Device, threads: usize, options: GpuOptions) -> Result<OpenGpu> {
    let kernels = match requested_kernels()? {
        _ if options.is_portable => KernelChoice::Portable,
        KernelChoice::Auto if options.rechecks => KernelChoice::Recheck,
        requested => requested,
    };
    let adapter = find(device)?;
    let mut gpu = with_warnings(open_and_probe(&adapter, kernels)?, options.prints);
    if let Some(limit) = options.buffer_limit {
        gpu = gpu.with_buffer_limit(limit);
    }
    Ok(OpenGpu {
        name: gpu.name().to_owned(),
        has_tensor_cores: gpu.has_tensor_cores(),
        has_integer_dot: gpu.has_integer_dot(),
        shares_host_memory: gpu.shares_host_memory(),
        backend: Arc::new(GpuBackend::new(gpu, threads)),
        free_memory: adapter.free_memory(),
    })
}

/// NCCL's version as `[major, minor, patch]`, if the build can use NCCL and it is installed.
pub fn nccl_version() -> Option<[u32; 3]> {
    #[cfg(feature = "nccl")]
    return hanzo_engine_gpu::nccl_version();
    #[cfg(not(feature = "nccl"))]
    None
}
