//! From an [`EngineConfig`] to a running model.
//!
//! Loading is a line of stages, each of which takes the value of the one before:
//!
//! 1. [`ModelFiles::resolve`] finds the files, and downloads the small ones.
//! 2. [`ConfiguredModel::new`] reads and checks the configs, the tokenizer and the names of the tensors.
//! 3. [`ConfiguredModel::place`] decides which device has each layer.
//! 4. [`PlacedModel::load_weights`](weights::PlacedModel::load_weights) reads the weights, quantizing them if asked.
//! 5. [`LoadedModel::size_cache`](weights::LoadedModel::size_cache) gives the KV cache the memory that is left.
//! 6. [`Model::start_engine`] starts the model's thread.
//!
//! A pipeline, such as a transcriber, has no KV cache to size, and takes the shorter line in [`pipeline`].

mod cache_size;
mod calibration;
mod cluster;
mod configure;
mod disk_cache;
mod draft;
mod export;
mod info;
mod pipeline;
mod placement;
mod scheduling;
mod weights;

pub(crate) use calibration::calibrate;
use cluster::JoinedRank;
pub(crate) use cluster::follow;
use configure::ConfiguredModel;
pub(crate) use configure::ModelSetup;
pub(crate) use export::{export, propose_topology};
use hanzo_engine_agent::Toolbox;
use hanzo_engine_backend::Kernels;
use hanzo_engine_core::Result;
use hanzo_engine_formats::{Checkpoint, ProjectorFiles};
use hanzo_engine_models::pipeline::PipelineArchitecture;
use hanzo_engine_models::registry::check_gguf_architecture;
use hanzo_engine_text::Tokenizer;
pub use info::ModelInfo;
use pipeline::ConfiguredPipeline;
pub(crate) use pipeline::LoadedPipeline;
pub(crate) use scheduling::ReadyModel;

use crate::Model;
use crate::config::EngineConfig;

/// A model's files, of which the weights may not have been downloaded yet.
struct ModelFiles {
    checkpoint: Checkpoint,
    /// The `mmproj` files beside a GGUF model.
    projectors: ProjectorFiles,
}

impl ModelFiles {
    fn resolve(config: &EngineConfig) -> Result<Self> {
        let (checkpoint, projectors) =
            config.source.locator.open_with_projectors(&config.reporter, check_gguf_architecture)?;
        Ok(Self { checkpoint, projectors })
    }
}

/// Does all that a builder's `build` does.
pub(crate) fn load(config: &EngineConfig) -> Result<Model> {
    let toolbox = config.tools.connect()?;
    let config = export::through_uqff(calibrate(config)?)?;
    let model = load_and_start(&config, toolbox)?;
    if let Some(progress) = &config.reporter.load_progress {
        progress.finish();
    }
    Ok(model)
}

fn load_and_start(config: &EngineConfig, toolbox: Toolbox) -> Result<Model> {
    config.validate()?;
    if let Some(cluster) = &config.devices.cluster {
        return Model::start_engine(cluster::lead(config, cluster)?, config, toolbox);
    }
    let kernels = choose_kernels(config)?;
    let files = ModelFiles::resolve(config)?;
    if let Some(architecture) = PipelineArchitecture::for_checkpoint(&files.checkpoint)? {
        let configured = ConfiguredPipeline::new(architecture, &files.checkpoint, config)?;
        return Model::start_pipeline(configured.load(config, kernels)?, toolbox);
    }
    Model::start_engine(load_language_model(files, config, kernels, None)?, config, toolbox)
}

/// Runs stages 2 to 5. With a `rank`, it loads only that rank's shard.
fn load_language_model(
    files: ModelFiles,
    config: &EngineConfig,
    kernels: Kernels,
    rank: Option<&JoinedRank>,
) -> Result<ReadyModel> {
    let configured = ConfiguredModel::new(&files, config)?;
    // A GGUF file's metadata takes tens of megabytes, and is no longer needed.
    drop(files);
    let placed = configured.place(config, kernels, rank)?;
    let loaded = placed.load_weights(config)?;
    loaded.size_cache(config)
}

/// Fetches and checks every file that loading needs. No weight is loaded.
pub(crate) fn download(config: &EngineConfig) -> Result<ModelInfo> {
    let files = ModelFiles::resolve(config)?;
    files.checkpoint.verify_checksums(&config.reporter)?;
    if let Some(architecture) = PipelineArchitecture::for_checkpoint(&files.checkpoint)? {
        return Ok(ConfiguredPipeline::new(architecture, &files.checkpoint, config)?.info);
    }
    let setup = ConfiguredModel::new(&files, config)?.setup;
    draft::configure(config, &setup.text.tokenizer)?;
    Ok(setup.info)
}

/// Loads the tokenizer, and nothing else.
pub(crate) fn load_tokenizer(config: &EngineConfig) -> Result<Tokenizer> {
    let checkpoint = match configure::open_tokenizer_model(config)? {
        Some(checkpoint) => checkpoint,
        None => config.source.locator.open(&config.reporter)?,
    };
    hanzo_engine_text::checkpoint::load_tokenizer(&checkpoint, config.source.tokenizer_json.as_deref())
}

fn choose_kernels(config: &EngineConfig) -> Result<Kernels> {
    let kernels = config.overrides.kernels.map_or_else(Kernels::from_env, Ok)?;
    if !hanzo_engine_cpu::IS_OPTIMIZED {
        config.reporter.warn(format_args!(
            "the kernels were built without optimization and will be very slow; use --release"
        ));
    }
    Ok(kernels)
}
