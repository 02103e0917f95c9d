//! Decides which device has each layer, and how much memory that leaves each for the cache.

use std::fmt;
use std::sync::Arc;

use hanzo_engine_backend::distributed::Split;
use hanzo_engine_backend::{Backend, Backends, Kernels, OpenGpu, gpu};
use hanzo_engine_core::reporter::ByteSize;
use hanzo_engine_core::{Device, Error, Result, machine};
use hanzo_engine_layers::weights::WeightBytes;

use crate::config::EngineConfig;

/// Of a GPU's free memory. The rest is for activations and the driver.
const GPU_FRACTION: f64 = 0.9;
/// When the engine chooses how many layers fit, it leaves this share for the cache.
const CACHE_SHARE: f64 = 0.15;
/// Weights take this much more on a GPU, where their scales are whole bytes and their rows are padded.
const PACKING: f64 = 1.05;
/// Weights that would take more than this share of the memory leave experts in their files, if they can.
const MOST_RESIDENT: f64 = 0.9;
/// The cache's limit on a device that does not say how much memory it has.
const FALLBACK_CACHE_BYTES: u64 = 4 << 30;

pub(super) struct Placement {
    pub backends: Backends,
    /// For each layer.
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

struct Planner<'a> {
    config: &'a EngineConfig,
    weights: &'a WeightBytes,
    threads: usize,
    gpus: Vec<(Device, OpenGpu)>,
}

/// An encoder's layers share one cache, so it is not `divisible`.
pub(super) fn place(
    config: &EngineConfig,
    weights: &WeightBytes,
    divisible: bool,
    kernels: Kernels,
) -> Result<Placement> {
    let threads = config.devices.thread_count();
    let mut planner = Planner { config, weights, threads, gpus: Vec::new() };
    let mut devices = planner.devices(divisible)?;
    for (layer, device) in devices.iter_mut().enumerate() {
        *device = config.quantization.topology.device_by_layer(layer).unwrap_or(*device);
    }
    let pinned = Vec::from_iter(weights.tensor_overrides.iter().map(|&(device, _)| device));
    devices
        .iter()
        .chain(&pinned)
        .filter(|device| **device != Device::Cpu)
        .try_for_each(|&device| planner.open(device))?;
    if !divisible && devices.iter().any(|device| *device != devices[0]) {
        return Err(Error::argument("n_gpu_layers", "an encoder must be on one device"));
    }
    // The embeddings, the head and any image encoder go to a GPU only with all the layers.
    let outer = devices.last().copied().filter(|_| !devices.contains(&Device::Cpu)).unwrap_or(Device::Cpu);
    let (mut rooms, mut mapped_layers) = (Vec::<(Device, u64)>::new(), 0);
    for &device in devices.iter().chain([&outer]).chain(&pinned) {
        if rooms.iter().all(|(known, _)| *known != device) {
            let layers = devices.iter().zip(&weights.layers).filter(|(own, _)| **own == device);
            let bytes = layers
                .map(|(_, bytes)| *bytes)
                .chain(
                    weights
                        .tensor_overrides
                        .iter()
                        .filter(|(own, _)| *own == device)
                        .map(|(_, bytes)| *bytes),
                )
                .chain((device == outer).then_some(weights.outside_layers))
                .fold(0, u64::saturating_add);
            let (layers, mapped) =
                if device == Device::Cpu { planner.leave_mapped(&devices, bytes) } else { (0, 0) };
            // The system needs most of what is left for the experts in use.
            rooms.push((device, planner.room(device, bytes - mapped)? / if mapped > 0 { 4 } else { 1 }));
            mapped_layers = mapped_layers.max(layers);
        }
    }
    planner.gpus.retain(|(device, _)| devices.contains(device) || pinned.contains(device));
    let cpu = (outer == Device::Cpu || pinned.contains(&Device::Cpu))
        .then(|| kernels.new_backend(threads))
        .transpose()?;
    let backend = |device: &Device| -> Arc<dyn Backend> {
        let gpu = planner.gpus.iter().find(|(own, _)| own == device).map(|(_, gpu)| &gpu.backend);
        Arc::clone(gpu.or(cpu.as_ref()).expect("each device in use has been opened"))
    };
    let backends = Backends {
        main: backend(&outer),
        layers: devices.iter().map(backend).collect(),
        uses_gpu: !planner.gpus.is_empty(),
        mmap_expert_layers: mapped_layers,
        rank: None,
        tensor_overrides: rooms
            .iter()
            .filter(|(device, _)| pinned.contains(device))
            .map(|(device, _)| (*device, backend(device)))
            .collect(),
    };
    Ok(Placement {
        backends,
        devices,
        main_device: outer,
        cache_bytes: rooms,
        gpus: planner.gpus,
        kernels,
        threads,
        weight_bytes: weights.total(),
    })
}

impl Planner<'_> {
    fn devices(&mut self, divisible: bool) -> Result<Vec<Device>> {
        let (config, count) = (self.config, self.weights.layers.len());
        if !config.devices.device_layers.is_empty() {
            let named = config
                .devices
                .device_layers
                .iter()
                .flat_map(|&(device, layers)| std::iter::repeat_n(device, layers));
            let mut devices: Vec<_> = named.take(count + 1).collect();
            if devices.len() > count {
                return Err(Error::argument("device_layers", format!("the model has only {count} layers")));
            }
            devices
                .iter()
                .filter(|device| **device != Device::Cpu)
                .try_for_each(|&device| self.open(device))?;
            devices.resize(count, Device::Cpu);
            return Ok(devices);
        }
        let device = match (config.devices.device, config.devices.gpu_layers) {
            (Device::Cpu, _) | (_, Some(0)) => None,
            (Device::Auto, _) => gpu::choose(&config.reporter),
            (device, _) => Some(device),
        };
        let Some(device) = device else {
            if config.devices.gpu_layers.is_some_and(|layers| layers > 0) {
                config.reporter.warn(format_args!("there is no GPU to put layers on, so all are on the CPU"));
            }
            return Ok(vec![Device::Cpu; count]);
        };
        self.open(device)?;
        let fitting =
            Some(self.layers_that_fit(device)).filter(|&layers| divisible || layers == count).unwrap_or(0);
        if config.devices.gpu_layers.is_none() && fitting < count {
            config.reporter.warn(format_args!(
                "only {fitting} of the {count} layers fit on {device}; the rest are on the CPU"
            ));
        }
        let on_cpu = count.saturating_sub(config.devices.gpu_layers.unwrap_or(fitting));
        Ok((0..count).map(|layer| if layer < on_cpu { Device::Cpu } else { device }).collect())
    }

    fn open(&mut self, device: Device) -> Result<()> {
        if self.gpus.iter().all(|(known, _)| *known != device) {
            self.gpus
                .push((device, gpu::open(device, self.threads, self.config.overrides.gpu_buffer_limit)?));
        }
        Ok(())
    }

    /// What the weights and the cache may take of a GPU, if that is known.
    fn budget(&self, device: Device) -> Option<u64> {
        let free = self.gpus.iter().find(|(own, _)| *own == device).and_then(|(_, gpu)| gpu.free_memory);
        let share = free
            .map(|free| (free as f64 * self.config.devices.memory_fraction.unwrap_or(GPU_FRACTION)) as u64);
        share.into_iter().chain(self.config.devices.max_gpu_bytes).min()
    }

    /// How many of the last layers.
    fn layers_that_fit(&self, device: Device) -> usize {
        let (WeightBytes { outside_layers: outer, layers, .. }, budget) =
            (self.weights, self.budget(device).unwrap_or(u64::MAX));
        let fits = |&count: &usize| {
            let bytes: f64 = layers
                .iter()
                .rev()
                .take(count)
                .chain((count == layers.len()).then_some(outer))
                .map(|&bytes| bytes as f64)
                .sum();
            bytes * PACKING <= budget as f64 * (1.0 - CACHE_SHARE)
        };
        (1..=layers.len()).take_while(fits).count()
    }

    fn available_memory(&self) -> Option<u64> {
        self.config.overrides.available_memory.or_else(machine::available_memory)
    }

    /// How many of the first layers leave their experts in their files, and how much of the CPU's `bytes` that saves.
    /// Half of the memory is left for the system to keep those in.
    fn leave_mapped(&self, devices: &[Device], bytes: u64) -> (usize, u64) {
        let Some(available) =
            self.available_memory().filter(|&available| bytes as f64 > MOST_RESIDENT * available as f64)
        else {
            return (0, 0);
        };
        let (mut layers, mut saved) = (0, 0);
        for (device, mappable) in devices.iter().zip(&self.weights.mappable) {
            if bytes - saved > available / 2 {
                (layers, saved) = (layers + 1, saved + if *device == Device::Cpu { *mappable } else { 0 });
            }
        }
        if saved > 0 {
            self.config.reporter.warn(format_args!(
                "the weights need {} and {} is available, so {} of them are read from their files as needed, which is slow",
                ByteSize(bytes), ByteSize(available), ByteSize(saved)
            ));
        }
        (layers, saved)
    }

    /// What a device has left for the cache after `bytes` of weights.
    fn room(&self, device: Device, bytes: u64) -> Result<u64> {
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
