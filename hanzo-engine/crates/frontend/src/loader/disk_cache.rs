//! Opens the disk prefix cache, under a key that stands for all that a model's cached numbers depend on.

use hanzo_engine_core::Result;
use hanzo_engine_formats::{DiskCache, ModelFingerprint, Tensors};
use hanzo_engine_layers::weights::Precision;
use hanzo_engine_runtime::model_runner::DiskPrefixCache;
use serde_json::Value;

use super::placement::Placement;
use crate::config::EngineConfig;

const DEFAULT_BYTES: u64 = 8 << 30;

/// Raise this with any change to the numbers that a model puts in its cache: to its mathematics, to how its files are
/// read, to a quantizer or to a kernel. What earlier revisions saved is then computed again, and evicted in its turn.
const NUMERICS_REVISION: u32 = 4;

/// `None` unless the user named a folder. `fingerprint` has the model's weights and settings already.
pub(super) fn open(
    config: &EngineConfig,
    mut fingerprint: ModelFingerprint,
    placement: &Placement,
) -> Result<Option<DiskPrefixCache>> {
    let Some(folder) = &config.cache.disk_folder else { return Ok(None) };
    let mut files = DiskCache::open(folder, config.cache.max_disk_bytes.unwrap_or(DEFAULT_BYTES))?;
    let revision = config.overrides.numerics_revision.unwrap_or(NUMERICS_REVISION);
    // The keys of the first revision do not name it.
    if revision > 1 {
        fingerprint.add_setting(format_args!("numerics revision {revision}"));
    }
    fingerprint.add_setting(placement.kernels.name());
    for device in &placement.devices {
        fingerprint.add_setting(device);
    }
    for (_, gpu) in &placement.gpus {
        fingerprint.add_setting(&gpu.name);
        // These change both the numbers and how a block is laid out.
        fingerprint.add_setting(format_args!(
            "tensor cores {}, integer dot {}",
            gpu.has_tensor_cores, gpu.has_integer_dot
        ));
    }
    let digest = fingerprint.digest(&mut files)?;
    Ok(Some(DiskPrefixCache::new(files, digest)))
}

/// Adds a model's config to a fingerprint, and how its weights and its cache are kept.
pub(super) fn add_settings(
    fingerprint: &mut ModelFingerprint,
    model_config: &Value,
    tensors: &Tensors,
    precision: &Precision,
    config: &EngineConfig,
) -> Result<()> {
    fingerprint.add_setting(model_config);
    let cache_type = precision.cache_type(config.cache.cache_type);
    fingerprint.add_setting(format_args!("{:?} {cache_type:?}", precision.dtype));
    for (name, tensor) in tensors {
        if let Ok(stored) = tensor.dtype {
            fingerprint.add_setting(precision.matrix_dtype(name, stored, tensor.columns()));
        }
        if let Some(device) = precision.topology.device_by_name(name) {
            fingerprint.add_setting(device);
        }
    }
    for path in config.quantization.imatrix.iter().chain(&config.quantization.calibration_file) {
        fingerprint.add_file(path)?;
    }
    Ok(())
}
