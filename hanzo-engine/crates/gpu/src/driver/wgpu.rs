//! Opens a wgpu device on CubeCL's behalf, which is the only way to get at its adapter.

use std::sync::{Mutex, PoisonError};

use cubecl::device::{Device, WgpuDevice, WgpuDeviceKind};
use cubecl::future::block_on;
use cubecl::wgpu::{
    AutoGraphicsApi, RuntimeOptions, WgpuInitError, WgpuSetup, try_init_device, try_init_setup,
};

use super::{DriverInfo, vulkan};
use crate::Error;

#[derive(Clone)]
pub(super) struct Opened {
    /// The device to use in the place of the one that was asked for.
    device: WgpuDevice,
    /// `None` if the application opened the device itself, through Burn.
    pub adapter: Option<wgpu::Adapter>,
}

pub(super) fn open(requested: &WgpuDevice) -> Result<DriverInfo, Error> {
    let Opened { device, adapter } = open_once(requested)?;
    let version_of = |info: wgpu::AdapterInfo| format!("{} {}", info.driver, info.driver_info);
    Ok(DriverInfo {
        version: adapter.as_ref().map(|adapter| version_of(adapter.get_info())).unwrap_or_default(),
        // WGSL only emulates the instruction.
        has_integer_dot: device == *requested && adapter.as_ref().is_some_and(vulkan::has_integer_dot),
        shares_host_memory: matches!(requested.kind, WgpuDeviceKind::IntegratedGpu(_) | WgpuDeviceKind::Cpu),
        device: Device::Wgpu(device),
    })
}

/// CubeCL opens each device once, and keeps it to the end of the process.
pub(super) fn open_once(requested: &WgpuDevice) -> Result<Opened, Error> {
    static OPENED: Mutex<Vec<(WgpuDevice, Result<Opened, String>)>> = Mutex::new(Vec::new());

    let mut known = OPENED.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some((_, outcome)) = known.iter().find(|(device, _)| device == requested) {
        return outcome.clone().map_err(Error);
    }
    let options = RuntimeOptions::try_default();
    let outcome = match options.and_then(|options| try_init_setup::<AutoGraphicsApi>(requested, options)) {
        Ok(WgpuSetup { adapter, .. }) if vulkan::cannot_take_spirv(&adapter) => {
            let device = reopen_for_wgsl(&adapter.get_info(), requested).map_err(|error| error.to_string());
            device.map(|device| Opened { device, adapter: Some(adapter) })
        }
        Ok(WgpuSetup { adapter, .. }) => Ok(Opened { device: requested.clone(), adapter: Some(adapter) }),
        Err(WgpuInitError::Registration { .. }) => Ok(Opened { device: requested.clone(), adapter: None }),
        // CubeCL has not kept the device, so it can be tried again.
        Err(error) => return Err(Error(error.to_string())),
    };
    known.push((requested.clone(), outcome.clone()));
    outcome.map_err(Error)
}

/// Opens a Vulkan device a second time, so that its kernels go through WGSL.
fn reopen_for_wgsl(
    info: &wgpu::AdapterInfo,
    requested: &WgpuDevice,
) -> Result<WgpuDevice, Box<dyn std::error::Error>> {
    use WgpuDeviceKind::*;
    let index = match requested.kind {
        DiscreteGpu(index) | IntegratedGpu(index) | VirtualGpu(index) | Other(index) => index,
        _ => 0,
    };
    let instance = vulkan::oldest_instance()?;
    let adapters = block_on(instance.enumerate_adapters(wgpu::Backends::VULKAN));
    let mut of_its_kind =
        adapters.into_iter().filter(|adapter| adapter.get_info().device_type == info.device_type);
    let adapter = of_its_kind.nth(index).filter(|adapter| adapter.get_info().name == info.name);
    let adapter = adapter.ok_or("its driver is too old; update it")?;
    let description = wgpu::DeviceDescriptor {
        // CubeCL uses whatever the adapter has. Mappable buffers would only be slower.
        required_features: adapter.features()
            - wgpu::Features::MAPPABLE_PRIMARY_BUFFERS
            - wgpu::Features::all_experimental_mask(),
        required_limits: adapter.limits(),
        memory_hints: wgpu::MemoryHints::MemoryUsage,
        ..Default::default()
    };
    let (device, queue) = block_on(adapter.request_device(&description))?;
    let setup = WgpuSetup { instance, adapter, device, queue, backend: wgpu::Backend::Vulkan };
    Ok(try_init_device(setup, RuntimeOptions::try_default()?)?)
}
