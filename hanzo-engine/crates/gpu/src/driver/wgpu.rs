//! Opens a wgpu device on CubeCL's behalf, which is the only way to get at its adapter.

use std::sync::{Mutex, PoisonError};

use cubecl::device::{WgpuDevice, WgpuDeviceKind};
use cubecl::wgpu::{AutoGraphicsApi, RuntimeOptions, WgpuInitError, try_init_setup};

use super::{DriverInfo, vulkan};
use crate::Error;

/// CubeCL opens each device once, and keeps it to the end of the process.
static ADAPTERS: Mutex<Vec<(WgpuDevice, Option<wgpu::Adapter>)>> = Mutex::new(Vec::new());

pub(super) fn open(device: &WgpuDevice) -> Result<DriverInfo, Error> {
    let shares_host_memory = matches!(device.kind, WgpuDeviceKind::IntegratedGpu(_) | WgpuDeviceKind::Cpu);
    let Some(adapter) = adapter_of(device)? else {
        return Ok(DriverInfo { shares_host_memory, ..DriverInfo::default() });
    };
    let info = adapter.get_info();
    Ok(DriverInfo {
        version: format!("{} {}", info.driver, info.driver_info),
        has_integer_dot: vulkan::has_integer_dot(&adapter),
        shares_host_memory,
    })
}

/// Opens the device, unless that has been done. Returns `None` if the application opened it, through Burn.
pub(super) fn adapter_of(device: &WgpuDevice) -> Result<Option<wgpu::Adapter>, Error> {
    let mut adapters = ADAPTERS.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some((_, adapter)) = adapters.iter().find(|(opened, _)| opened == device) {
        return Ok(adapter.clone());
    }
    let setup =
        RuntimeOptions::try_default().and_then(|options| try_init_setup::<AutoGraphicsApi>(device, options));
    let adapter = match setup {
        Ok(setup) => Some(setup.adapter),
        Err(WgpuInitError::Registration { .. }) => None,
        Err(error) => return Err(Error(error.to_string())),
    };
    adapters.push((device.clone(), adapter.clone()));
    Ok(adapter)
}
