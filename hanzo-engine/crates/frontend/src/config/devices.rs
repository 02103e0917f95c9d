//! Where a model runs: its devices, their memory, its threads and any cluster.

use hanzo_engine_backend::distributed::Cluster;
use hanzo_engine_core::{Device, Error, Result, machine};
use hanzo_engine_runtime::model_runner::NO_ADAPTERS_IN_A_CLUSTER;
use serde_json::Value;

use super::ValueKind::{Bytes, Count, Custom, File, Integer, Number, Parsed};
use super::{Commands, EngineConfig, LoadOption, UsedBy, refuse_if};
use crate::builder::expects::sealed::Expects;
use crate::{Builder, ModelBuilder};

const MAX_THREADS: usize = 1024;

#[derive(Clone, Debug, Default)]
pub(crate) struct DeviceConfig {
    pub device: Device,
    /// `usize::MAX` stands for all of them.
    pub gpu_layers: Option<usize>,
    pub device_layers: Vec<(Device, usize)>,
    pub max_gpu_bytes: Option<u64>,
    pub memory_fraction: Option<f64>,
    pub threads: Option<usize>,
    pub cluster: Option<Cluster>,
}

pub(super) const OPTIONS: &[LoadOption] = &[
    LoadOption::new(
        "device",
        "with_device",
        Parsed(|builder, text| Ok(builder.with_device(text.parse()?))),
        "auto, cpu, cuda:N, wgpu:N or metal. A GPU needs a build with its feature",
    )
    .default("auto")
    .flag("--device", "DEVICE", Commands::Running),
    LoadOption::new(
        "n_gpu_layers",
        "with_n_gpu_layers",
        Integer(Builder::with_n_gpu_layers),
        "Layers to put on the GPU, or -1 for all",
    )
    .default("as many as fit")
    .flag("--n-gpu-layers", "COUNT", Commands::Running)
    .only_for(UsedBy::LanguageModels, |config| matches!(config.devices.gpu_layers, Some(1..usize::MAX))),
    LoadOption::new(
        "device_layers",
        "with_device_layers",
        Custom(|builder, value| Ok(builder.with_device_layers(parse_device_layers(value)?))),
        "Layers for each device in turn, such as cuda:0=16,cuda:1=16. The CPU gets the rest",
    )
    .flag("--device-layers", "LIST", Commands::Running)
    .python_type("Sequence[tuple[str, int]] | str")
    .only_for(UsedBy::LanguageModels, |config| !config.devices.device_layers.is_empty()),
    LoadOption::new(
        "max_gpu_bytes",
        "with_max_gpu_bytes",
        Bytes(Builder::with_max_gpu_bytes),
        "The most that the weights and the cache take of each GPU, such as 6GiB",
    )
    .flag("--gpu-memory", "SIZE", Commands::Running)
    .toml("gpu_memory"),
    LoadOption::new(
        "memory_fraction",
        "with_memory_fraction",
        Number(Builder::with_memory_fraction),
        "The share of each device's free memory that the weights and the cache may take",
    )
    .default("0.9 on a GPU")
    .flag("--gpu-mem-fraction", "SHARE", Commands::Running)
    .toml("gpu_mem_fraction"),
    LoadOption::new("threads", "with_threads", Count(Builder::with_threads), "Threads to compute with")
        .default("the physical performance cores that this process may use")
        .flag("--threads", "THREADS", Commands::ReadingWeights),
    LoadOption::new(
        "ring_config",
        "with_cluster",
        File(|builder, path| Ok(builder.with_cluster(Cluster::ring(path)?))),
        "The JSON file of a ring's rank 0. Its other ranks run the command",
    )
    .no_toml(),
    LoadOption::new(
        "local_world_size",
        "with_cluster",
        Custom(with_local_ranks),
        "Divide the model among this many GPUs of this machine",
    )
    .no_toml()
    .python_type("int"),
    LoadOption::new(
        "split",
        "Cluster::with_split",
        Parsed(with_split),
        "How a cluster divides the model: tensor or layers",
    )
    .no_toml()
    .python_type("Literal[\"tensor\", \"layers\"]"),
];

impl<Kind: Expects> Builder<Kind> {
    /// Chooses where the model runs. The default is a GPU if the build and the machine have one.
    pub fn with_device(mut self, device: Device) -> Self {
        self.config.devices.device = device;
        self
    }

    /// Runs on the CPU, and opens no GPU.
    pub fn with_force_cpu(self) -> Self {
        self.with_device(Device::Cpu)
    }

    /// Puts the last `layers` layers on the GPU, or all if it is negative. By default as many as fit go there.
    pub fn with_n_gpu_layers(mut self, layers: i64) -> Self {
        self.config.devices.gpu_layers = Some(layers.try_into().unwrap_or(usize::MAX));
        self
    }

    /// Gives each device in turn so many layers, from the first. The CPU gets any that are left.
    pub fn with_device_layers(mut self, layers: impl IntoIterator<Item = (Device, usize)>) -> Self {
        self.config.devices.device_layers = layers.into_iter().collect();
        self
    }

    /// Limits what the weights and the cache take of each GPU's memory.
    pub fn with_max_gpu_bytes(mut self, bytes: u64) -> Self {
        self.config.devices.max_gpu_bytes = Some(bytes);
        self
    }

    /// Sets the share of each device's free memory that the weights and the cache may take. A GPU's default is 0.9.
    pub fn with_memory_fraction(mut self, fraction: f64) -> Self {
        self.config.devices.memory_fraction = Some(fraction);
        self
    }

    /// Sets the number of threads. By default there is one for each physical performance core that the process may use.
    pub fn with_threads(mut self, threads: usize) -> Self {
        self.config.devices.threads = Some(threads);
        self
    }

    /// Loads only this process's share of the model. Every rank needs the same files and quantization.
    pub fn with_cluster(mut self, cluster: Cluster) -> Self {
        self.config.devices.cluster = Some(cluster);
        self
    }
}

/// Reads text such as `cuda:0=16,cpu=8`, or a list of pairs.
fn parse_device_layers(value: &Value) -> Result<Vec<(Device, usize)>> {
    let malformed = || {
        let text = value.as_str().map_or_else(|| value.to_string(), String::from);
        Error::argument("device_layers", format!("`{text}` is not like cuda:0=16,cpu=8"))
    };
    let Some(text) = value.as_str() else {
        let pairs: Vec<(String, usize)> = serde_json::from_value(value.clone()).map_err(|_| malformed())?;
        return pairs.into_iter().map(|(device, layers)| Ok((device.parse()?, layers))).collect();
    };
    let parse_pair = |pair: &str| {
        let (device, layers) = pair.split_once('=')?;
        Some((device.parse().ok()?, layers.trim().parse().ok()?))
    };
    text.split(',').map(|pair| parse_pair(pair).ok_or_else(malformed)).collect()
}

fn with_local_ranks(builder: ModelBuilder, ranks: &Value) -> Result<ModelBuilder> {
    refuse_if(
        builder.config.devices.cluster.is_some(),
        "ring_config",
        "it cannot be given with `local_world_size`",
    )?;
    let ranks = ranks
        .as_u64()
        .ok_or_else(|| Error::argument("local_world_size", "it must be a whole number, and not negative"))?;
    Ok(builder.with_cluster(Cluster::local(ranks as usize)?))
}

fn with_split(mut builder: ModelBuilder, split: &str) -> Result<ModelBuilder> {
    let Some(cluster) = builder.config.devices.cluster.take() else {
        return Err(Error::argument("split", "it needs `ring_config` or `local_world_size`"));
    };
    Ok(builder.with_cluster(cluster.with_split(split.parse()?)))
}

impl DeviceConfig {
    /// The number of threads that was asked for, or the default.
    pub fn thread_count(&self) -> usize {
        self.threads.unwrap_or_else(|| machine::default_threads().min(MAX_THREADS))
    }
}

impl EngineConfig {
    pub(super) fn validate_devices(&self) -> Result<()> {
        let DeviceConfig { device, gpu_layers, device_layers, memory_fraction, threads, .. } = &self.devices;
        let places_twice = !device_layers.is_empty() && (*device != Device::Auto || gpu_layers.is_some());
        refuse_if(places_twice, "device_layers", "it cannot be given with `device` or `n_gpu_layers`")?;
        let names_auto = device_layers.iter().any(|(device, _)| *device == Device::Auto);
        refuse_if(names_auto, "device_layers", "it must name each device, and not `auto`")?;
        refuse_if(
            *device == Device::Cpu && matches!(gpu_layers, Some(1..)),
            "n_gpu_layers",
            "the device is the CPU",
        )?;
        let is_a_share = memory_fraction.is_none_or(|share| share > 0.0 && share <= 1.0);
        refuse_if(!is_a_share, "memory_fraction", "it must be above 0 and at most 1")?;
        let is_in_range = threads.is_none_or(|threads| (1..=MAX_THREADS).contains(&threads));
        refuse_if(!is_in_range, "threads", format_args!("it must be between 1 and {MAX_THREADS}"))
    }

    pub(super) fn validate_cluster(&self) -> Result<()> {
        const QUANTIZE_FIRST: &str = "a cluster cannot do this; `quantize` the model first";
        const ONE_DEVICE_EACH: &str = "each rank of one process has one whole device";
        let Self { adapters, quantization, cache, devices, .. } = self;
        let Some(cluster) = &devices.cluster else { return Ok(()) };
        refuse_if(adapters.lora.is_some(), "lora", NO_ADAPTERS_IN_A_CLUSTER)?;
        refuse_if(
            !adapters.named.is_empty() || adapters.gate.is_some(),
            "adapter",
            NO_ADAPTERS_IN_A_CLUSTER,
        )?;
        refuse_if(adapters.xlora.is_some(), "xlora", "a cluster cannot run one")?;
        refuse_if(quantization.calibration_file.is_some(), "calibration_file", QUANTIZE_FIRST)?;
        refuse_if(quantization.write_uqff.is_some(), "write_uqff", QUANTIZE_FIRST)?;
        refuse_if(cache.disk_folder.is_some(), "prefix_cache_dir", "a cluster's cache cannot be saved")?;
        if cluster.local_ranks() > 1 {
            refuse_if(!devices.device_layers.is_empty(), "device_layers", ONE_DEVICE_EACH)?;
            refuse_if(matches!(devices.gpu_layers, Some(..usize::MAX)), "n_gpu_layers", ONE_DEVICE_EACH)?;
        }
        Ok(())
    }
}
