//! Decides which device has each layer, and how much memory that leaves each for the cache.

use std::fmt;
use std::sync::Arc;

use hanzo_engine_backend::distributed::Split;
use hanzo_engine_backend::{Backend, Backends, GpuOptions, Kernels, OpenGpu, gpu};
use hanzo_engine_core::reporter::ByteSize;
use hanzo_engine_core::{Device, Error, Result, machine};
use hanzo_engine_layers::weights::WeightBytes;

use crate::config::EngineConfig;

/// The share of a GPU's free memory that the weights and the cache may take. The rest is for activations and the driver.
const GPU_FRACTION: f64 = 0.9;
/// When the engine chooses how many layers fit, it leaves this share for the cache.
const CACHE_SHARE: f64 = 0.15;
/// Weights take this much more on a GPU, where their scales are whole bytes and their rows are padded.
const PACKING: f64 = 1.05;
/// Weights that would take more than this share of the memory leave experts in their files, if they can.
const MOST_RESIDENT: f64 = 0.9;
/// What stays in memory once layers are left in their files whole, as a share of that memory. Each token reads all of those
/// layers from the disk, so they are as few as leaves room for the cache.
const RESIDENT_BESIDE_DENSE_LAYERS: f64 = 0.75;
/// The cache's limit on a device that does not say how much memory it has.
const FALLBACK_CACHE_BYTES: u64 = 4 << 30;

/// Where a model runs.
pub(super) struct Placement {
    pub backends: Backends,
    /// The device of each layer.
    pub devices: Vec<Device>,
    /// The device of all that is outside the layers.
    pub main_device: Device,
    /// The memory that each device in use has for the cache.
    pub cache_bytes: Vec<(Device, u64)>,
    pub gpus: Vec<(Device, OpenGpu)>,
    pub kernels: Kernels,
    pub threads: usize,
    /// The size of all the weights that were placed.
    pub weight_bytes: u64,
}

/// The weights of the CPU that stay in their files, because they do not fit in memory.
#[derive(Default)]
struct Offload {
    /// The number of leading layers whose experts do.
    expert_layers: usize,
    /// The number of leading layers whose other matrices do.
    dense_layers: usize,
    bytes: u64,
}

/// Opens GPUs as it needs them, and works out what fits on each device.
struct Planner<'a> {
    config: &'a EngineConfig,
    weights: &'a WeightBytes,
    threads: usize,
    gpus: Vec<(Device, OpenGpu)>,
    /// The weights that integrated GPUs keep in the host's memory.
    host_bytes_on_gpus: u64,
}

/// Chooses and opens the devices of a model. Unless it is `divisible`, all its layers must be on one, as an encoder's
/// share one cache.
pub(super) fn place(
    config: &EngineConfig,
    weights: &WeightBytes,
    divisible: bool,
    kernels: Kernels,
) -> Result<Placement> {
    let threads = config.devices.thread_count();
    let mut planner = Planner { config, weights, threads, gpus: Vec::new(), host_bytes_on_gpus: 0 };
    let mut devices = planner.layer_devices(divisible)?;
    for (layer, device) in devices.iter_mut().enumerate() {
        *device = config.quantization.topology.device_by_layer(layer).unwrap_or(*device);
    }
    let override_devices: Vec<_> = weights.tensor_overrides.iter().map(|&(device, _)| device).collect();
    for &device in devices.iter().chain(&override_devices) {
        planner.open(device)?;
    }
    if !divisible && devices.iter().any(|device| *device != devices[0]) {
        return Err(Error::argument("n_gpu_layers", "an encoder must be on one device"));
    }
    // The embeddings, the head and any image encoder go to a GPU only with all the layers.
    let main_device =
        devices.last().copied().filter(|_| !devices.contains(&Device::Cpu)).unwrap_or(Device::Cpu);

    let mut devices_in_use = Vec::new();
    for &device in devices.iter().chain([&main_device]).chain(&override_devices) {
        if !devices_in_use.contains(&device) {
            devices_in_use.push(device);
        }
    }
    let integrated = devices_in_use.iter().filter(|&&device| planner.is_integrated(device));
    let integrated_bytes: u64 =
        integrated.map(|&device| planner.weight_bytes_on(device, &devices, main_device)).sum();
    planner.host_bytes_on_gpus = (integrated_bytes as f64 * PACKING) as u64;

    let mut cache_bytes = Vec::<(Device, u64)>::new();
    let mut offload = Offload::default();
    for &device in &devices_in_use {
        let bytes = planner.weight_bytes_on(device, &devices, main_device);
        let mut mapped_bytes = 0;
        if device == Device::Cpu {
            offload = planner.offload(&devices, bytes);
            mapped_bytes = offload.bytes;
        }
        let spare = planner.spare_bytes(device, bytes - mapped_bytes)?;
        // With weights left in their files, the system needs most of the spare memory for those in use.
        cache_bytes.push((device, if mapped_bytes > 0 { spare / 4 } else { spare }));
    }
    planner.share_host_memory(&mut cache_bytes, &devices);

    let mut gpus = planner.gpus;
    gpus.retain(|(device, _)| devices.contains(device) || override_devices.contains(device));
    let uses_cpu = main_device == Device::Cpu || override_devices.contains(&Device::Cpu);
    let cpu = uses_cpu.then(|| kernels.new_backend(threads)).transpose()?;
    let backend_of = |device: &Device| -> Arc<dyn Backend> {
        let gpu = gpus.iter().find(|(opened, _)| opened == device).map(|(_, gpu)| &gpu.backend);
        Arc::clone(gpu.or(cpu.as_ref()).expect("each device in use has been opened"))
    };
    let backends = Backends {
        main: backend_of(&main_device),
        layers: devices.iter().map(backend_of).collect(),
        uses_gpu: !gpus.is_empty(),
        mmap_expert_layers: offload.expert_layers,
        mmap_dense_layers: offload.dense_layers,
        repacks_later: false,
        rank: None,
        tensor_overrides: devices_in_use
            .iter()
            .filter(|device| override_devices.contains(device))
            .map(|device| (*device, backend_of(device)))
            .collect(),
    };
    Ok(Placement {
        backends,
        devices,
        main_device,
        cache_bytes,
        gpus,
        kernels,
        threads,
        weight_bytes: weights.total(),
    })
}

impl Planner<'_> {
    /// The device of each layer, before any topology has its say.
    fn layer_devices(&mut self, divisible: bool) -> Result<Vec<Device>> {
        let EngineConfig { devices: asked, reporter, .. } = self.config;
        let count = self.weights.layers.len();
        if !asked.device_layers.is_empty() {
            let named =
                asked.device_layers.iter().flat_map(|&(device, layers)| std::iter::repeat_n(device, layers));
            let mut devices: Vec<_> = named.take(count + 1).collect();
            if devices.len() > count {
                return Err(Error::argument("device_layers", format!("the model has only {count} layers")));
            }
            for &device in &devices {
                self.open(device)?;
            }
            devices.resize(count, Device::Cpu);
            return Ok(devices);
        }

        let gpu = match (asked.device, asked.gpu_layers) {
            (Device::Cpu, _) | (_, Some(0)) => None,
            (Device::Auto, _) => gpu::choose(self.threads, reporter),
            (device, _) => Some(device),
        };
        let Some(gpu) = gpu else {
            if asked.gpu_layers.is_some_and(|layers| layers > 0) {
                reporter.warn(format_args!("there is no GPU to put layers on, so all are on the CPU"));
            }
            return Ok(vec![Device::Cpu; count]);
        };
        self.open(gpu)?;
        let mut fitting = self.layers_that_fit(gpu);
        if !divisible && fitting < count {
            fitting = 0;
        }
        if asked.gpu_layers.is_none() && fitting < count {
            reporter.warn(format_args!(
                "only {fitting} of the {count} layers fit on {gpu}; the rest are on the CPU"
            ));
        }
        let on_cpu = count.saturating_sub(asked.gpu_layers.unwrap_or(fitting));
        Ok((0..count).map(|layer| if layer < on_cpu { Device::Cpu } else { gpu }).collect())
    }

    fn weight_bytes_on(&self, device: Device, layer_devices: &[Device], main_device: Device) -> u64 {
        let layers = layer_devices.iter().copied().zip(self.weights.layers.iter().copied());
        let parts = layers
            .chain(self.weights.tensor_overrides.iter().copied())
            .chain([(main_device, self.weights.outside_layers)]);
        parts.filter(|(holder, _)| *holder == device).map(|(_, bytes)| bytes).fold(0, u64::saturating_add)
    }

    /// Opens a GPU, unless it is open already. The CPU needs no opening.
    fn open(&mut self, device: Device) -> Result<()> {
        if device != Device::Cpu && self.gpus.iter().all(|(known, _)| *known != device) {
            self.gpus.push((
                device,
                gpu::open(
                    device,
                    self.threads,
                    GpuOptions { prints: self.config.reporter.print, ..GpuOptions::default() },
                )?,
            ));
        }
        Ok(())
    }

    fn opened(&self, device: Device) -> Option<&OpenGpu> {
        self.gpus.iter().find(|(opened, _)| *opened == device).map(|(_, gpu)| gpu)
    }

    /// Whether a device is a GPU that takes its memory from the host's. One whose limit the user gave is taken to have
    /// memory of its own, as some do that the firmware sets aside.
    fn is_integrated(&self, device: Device) -> bool {
        self.config.devices.max_gpu_bytes.is_none()
            && self.opened(device).is_some_and(|gpu| gpu.shares_host_memory)
    }

    /// Divides the CPU's spare memory among it and any integrated GPU, by their numbers of layers, so that it is counted
    /// only once.
    fn share_host_memory(&self, cache_bytes: &mut [(Device, u64)], layer_devices: &[Device]) {
        let Some(&(_, spare)) = cache_bytes.iter().find(|(device, _)| *device == Device::Cpu) else { return };
        let uses_host = |device: Device| device == Device::Cpu || self.is_integrated(device);
        let host_layers = layer_devices.iter().filter(|&&device| uses_host(device)).count();
        if !layer_devices.iter().any(|&device| self.is_integrated(device)) {
            return;
        }
        for (device, bytes) in cache_bytes.iter_mut().filter(|(device, _)| uses_host(*device)) {
            let layers = layer_devices.iter().filter(|&layer_device| layer_device == device).count();
            *bytes = (*bytes).min(spare / host_layers as u64 * layers as u64);
        }
    }

    /// What the weights and the cache may take of a GPU, if that is known.
    fn budget(&self, device: Device) -> Option<u64> {
        let in_host = self.host_memory().filter(|_| self.is_integrated(device));
        let free = self.opened(device).and_then(|gpu| gpu.free_memory).into_iter().chain(in_host).min();
        let share = free
            .map(|free| (free as f64 * self.config.devices.memory_fraction.unwrap_or(GPU_FRACTION)) as u64);
        share.into_iter().chain(self.config.devices.max_gpu_bytes).min()
    }

    /// How many of the model's last layers fit on a GPU, with room left for their cache.
    fn layers_that_fit(&self, device: Device) -> usize {
        let WeightBytes { outside_layers, layers, .. } = self.weights;
        let budget = self.budget(device).unwrap_or(u64::MAX) as f64 * (1.0 - CACHE_SHARE);
        let fits = |&count: &usize| {
            let mut bytes: f64 = layers.iter().rev().take(count).map(|&bytes| bytes as f64).sum();
            if count == layers.len() {
                bytes += *outside_layers as f64;
            }
            bytes * PACKING <= budget
        };
        (1..=layers.len()).take_while(fits).count()
    }

    /// The host's free memory, less the weights of integrated GPUs.
    fn available_memory(&self) -> Option<u64> {
        Some(self.host_memory()?.saturating_sub(self.host_bytes_on_gpus))
    }

    fn host_memory(&self) -> Option<u64> {
        // The system does not know what a model that has just been loaded is about to take.
        let reserved = hanzo_engine_cpu::memory_reserved_for_repacking() as u64;
        let in_machine = || Some(machine::available_memory()?.saturating_sub(reserved));
        self.config.overrides.available_memory.or_else(in_machine)
    }

    /// Decides which of the CPU's `bytes` of weights stay in their files.
    ///
    /// Experts go first, until half of the memory is left for the system to keep those in use. Other matrices follow only
    /// if the model could not run otherwise.
    fn offload(&self, devices: &[Device], bytes: u64) -> Offload {
        let Some(available) =
            self.available_memory().filter(|&available| bytes as f64 > MOST_RESIDENT * available as f64)
        else {
            return Offload::default();
        };
        let mut resident = bytes;
        let expert_layers = offload_layers(devices, &self.weights.mappable, &mut resident, available / 2);
        let mut dense_layers = 0;
        if resident > available {
            let target = (available as f64 * RESIDENT_BESIDE_DENSE_LAYERS) as u64;
            dense_layers = offload_layers(devices, &self.weights.mappable_dense, &mut resident, target);
        }
        if resident < bytes && resident <= available {
            let cost =
                if dense_layers > 0 { "very slow; a smaller quantization would be faster" } else { "slow" };
            self.config.reporter.warn(format_args!(
                "the weights need {} and {} is available, so {} of them are read from their files as needed, which is {cost}",
                ByteSize(bytes), ByteSize(available), ByteSize(bytes - resident)
            ));
        }
        Offload { expert_layers, dense_layers, bytes: bytes - resident }
    }

    /// What a device has left for the cache after `bytes` of weights.
    fn spare_bytes(&self, device: Device, bytes: u64) -> Result<u64> {
        let (available, needed) = match device {
            Device::Cpu => (self.available_memory(), bytes),
            _ => (self.budget(device), (bytes as f64 * PACKING) as u64),
        };
        let Some(available) = available else { return Ok(FALLBACK_CACHE_BYTES) };
        let shortfall =
            format!("the weights need {} and {} is available", ByteSize(needed), ByteSize(available));
        let remedy = "quantize them (`--isq 4`, `with_isq`) or use a smaller model";
        match (available.checked_sub(needed), device, self.config.devices.memory_fraction) {
            (Some(spare), Device::Cpu, None) => Ok(spare / 4 * 3),
            (Some(_), Device::Cpu, Some(fraction)) => {
                Ok(((available as f64 * fraction) as u64).saturating_sub(needed))
            }
            (Some(spare), ..) => Ok(spare),
            (None, Device::Cpu, _) => Err(Error::OutOfMemory(format!("{shortfall}; {remedy}"))),
            (None, ..) => Err(Error::OutOfMemory(format!(
                "on {device} {shortfall}; {} of the {} layers would fit (`--n-gpu-layers`), or {remedy}",
                self.layers_that_fit(device),
                self.weights.layers.len(),
            ))),
        }
    }
}

/// Takes the `mappable` bytes of the CPU's leading layers off `resident`, until that is within `target`. Returns how many
/// layers that took.
fn offload_layers(devices: &[Device], mappable: &[u64], resident: &mut u64, target: u64) -> usize {
    let mut layers = 0;
    for (device, bytes) in devices.iter().zip(mappable) {
        if *resident <= target {
            break;
        }
        layers += 1;
        if *device == Device::Cpu {
            *resident -= bytes;
        }
    }
    layers
}

/// Says where a model runs, for the line that is logged when it has loaded.
impl fmt::Display for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let layers_on = |device| self.devices.iter().filter(|layer_device| **layer_device == device).count();
        let mut parts = Vec::new();
        for (device, gpu) in &self.gpus {
            parts.push(format!("{} layers on {device} ({})", layers_on(*device), gpu.name));
        }
        if layers_on(Device::Cpu) > 0 {
            parts.push(format!("{} threads, {} kernels", self.threads, self.kernels.name()));
        }
        if let Some(rank) = &self.backends.rank {
            let shard = match (rank.split, &rank.nccl_devices) {
                (Split::Layers, _) => format!("layers {} to {}", rank.layers.start, rank.layers.end - 1),
                (_, Some(_)) => "a part of each layer, through NCCL".into(),
                (_, None) => "a part of each layer".into(),
            };
            parts.push(format!("rank {} of {} with {shard}", rank.group.rank, rank.group.world_size));
        }
        f.write_str(&parts.join(", "))
    }
}
