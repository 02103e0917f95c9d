//! The third and fourth stages of loading: puts a language model's layers on devices, and reads their weights.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Instant;

use hanzo_engine_backend::{Backends, Kernels, with_device_stream};
use hanzo_engine_core::{Error, Result};
use hanzo_engine_formats::Tensors;
use hanzo_engine_layers::kv_cache::{CacheSpec, ModelCache};
use hanzo_engine_layers::weights::lora::XLoraClassifier;
use hanzo_engine_layers::weights::{Importance, LoadMode, PagedCacheType, QuantPlan, Weights};
use hanzo_engine_layers::{LanguageModel, Tower};
use hanzo_engine_models::multimodal::LoadTower;
use hanzo_engine_models::pooling::PoolerConfig;
use hanzo_engine_models::{Assemble, Task};
use hanzo_engine_runtime::ModelRunner;
use hanzo_engine_runtime::model_runner::{AdapterState, DiskPrefixCache, RunnerParts};

use super::cluster::JoinedRank;
use super::draft::{self, Drafter, UnloadedHead};
use super::placement::{Placement, place};
use super::{ConfiguredModel, ModelSetup, disk_cache};
use crate::config::EngineConfig;

/// Smaller weights are repacked as they load, which takes a few milliseconds.
const MIN_BYTES_TO_REPACK_LATER: u64 = 16 << 20;

/// The functions that build a checked model, and any encoders of its, from their weights.
pub(super) struct Recipe {
    pub assemble: Assemble,
    pub image_encoder: Option<LoadTower>,
    pub audio_encoder: Option<LoadTower>,
}

struct Modules {
    model: LanguageModel,
    image_encoder: Option<Box<dyn Tower>>,
    audio_encoder: Option<Box<dyn Tower>>,
}

/// A model whose devices have been chosen and opened.
pub(super) struct PlacedModel {
    model: ConfiguredModel,
    draft: Option<Drafter>,
    placement: Placement,
    started: Instant,
}

/// A model whose weights are on its devices, and whose cache has no size yet.
pub(super) struct LoadedModel {
    pub runner: ModelRunner,
    pub draft: Option<ModelRunner>,
    pub setup: ModelSetup,
    pub placement: Placement,
    pub started: Instant,
}

/// Whether the layers with a sliding window give back the blocks that the window has left.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum WindowBlocks {
    Freed,
    Kept,
}

impl ConfiguredModel {
    /// With a `rank`, only that rank's shard is counted.
    pub fn place(
        self,
        config: &EngineConfig,
        kernels: Kernels,
        rank: Option<&JoinedRank>,
    ) -> Result<PlacedModel> {
        let kernels = if self.may_round_to_bf16 { kernels.rounding_to_bf16() } else { kernels };
        let draft = draft::configure(config, &self.setup.text.tokenizer)?;
        let started = Instant::now();
        let mut bytes = self.weight_bytes();
        let rank = rank.map(|rank| rank.take_shard(&self, config, &mut bytes)).transpose()?;
        let head_bytes = self.precision.weight_bytes(&self.mtp_tensors).total();
        bytes.outside_layers = bytes.outside_layers.saturating_add(head_bytes);
        if let Some(draft) = &draft {
            bytes.outside_layers = bytes.outside_layers.saturating_add(draft.weight_bytes());
        }
        let mut placement = place(config, &bytes, !self.architecture.capabilities.is_encoder, kernels)?;
        // The engine repacks between its steps, on the main backend. A cluster's followers have no engine.
        let is_worth_deferring =
            bytes.total() >= MIN_BYTES_TO_REPACK_LATER || config.overrides.repack_small_models_later;
        placement.backends.repacks_later =
            is_worth_deferring && !placement.backends.uses_gpu && rank.is_none();
        placement.backends.rank = rank;
        let needs_cpu = matches!(config.cache.cache_type, PagedCacheType::Q8 | PagedCacheType::Q4);
        if needs_cpu && placement.backends.uses_gpu {
            return Err(Error::argument("cache_type", "only the CPU has q8 and q4; on a GPU use f8e4m3"));
        }
        Ok(PlacedModel { model: self, draft, placement, started })
    }

    /// Reads the weights onto `backends`. On a GPU, it must be called inside a [`with_device_stream`].
    pub fn into_runner(
        mut self,
        backends: Backends,
        config: &EngineConfig,
        window_blocks: WindowBlocks,
        disk_cache: Option<DiskPrefixCache>,
    ) -> Result<(ModelRunner, ModelSetup)> {
        let adapter_targets = RefCell::default();
        let mode = match &config.quantization.calibration {
            Some(calibration) => LoadMode::Calibration(calibration),
            None => LoadMode::WithAdapters(&adapter_targets),
        };
        let root = Weights::new(&self.tensors, &self.precision, &backends, &config.reporter, mode);
        let Modules { mut model, image_encoder, audio_encoder } =
            self.recipe.build(&root, self.setup.pooler.as_mut())?;
        let adapter_targets = adapter_targets.into_inner();
        let xlora = self
            .xlora
            .map(|files| {
                XLoraClassifier::load(
                    &files,
                    &adapter_targets,
                    &*backends.main,
                    model.hidden_size,
                    config.quantization.dtype,
                )
            })
            .transpose()?;

        let specs = model.backbone.cache_specs();
        let has_latents = specs.iter().any(|spec| matches!(spec, CacheSpec::Latent(_) | CacheSpec::Rows(_)));
        if has_latents && config.cache.cache_type == PagedCacheType::Q4 {
            let reason = "q4 cannot hold this model's latent, sparse or compressed attention; use q8";
            return Err(Error::argument("cache_type", reason));
        }
        let cache_type = self.precision.cache_type(config.cache.cache_type);
        let slides = window_blocks == WindowBlocks::Freed && !model.is_bidirectional;
        let new_cache = || ModelCache::new(&backends, &specs, cache_type, slides);
        let cache = if xlora.is_some() { new_cache().with_second_pass(new_cache()) } else { new_cache() };

        // The importance matrix is large, and is not needed for the adapters that load later.
        self.precision.importance = Importance::default();
        let load_mtp_head = model.load_mtp_head.take().filter(|_| !self.mtp_tensors.is_empty());
        let mut draft_head = None;
        if let Some(load) = load_mtp_head {
            let head = UnloadedHead { load, tensors: self.mtp_tensors, precision: self.precision.clone() };
            match head.load(&model, &backends, config) {
                Ok(head) => {
                    config.reporter.info(format_args!("its MTP head will draft tokens"));
                    draft_head = Some(head);
                }
                Err(error) => {
                    config.reporter.check_cancelled()?;
                    draft::warn_of_unusable_head(config, &error);
                }
            }
        }
        let mut runner = ModelRunner::new(RunnerParts {
            model,
            cache,
            image_encoder,
            audio_encoder,
            generates: self.setup.pooler.is_none(),
            adapters: AdapterState::new(adapter_targets, self.precision, xlora, &self.tensors),
            disk_cache,
            backends,
        });
        runner.set_draft_head(draft_head);
        for (name, files) in self.adapters {
            self.setup.adapters.push((name, runner.load_adapter(&files)?));
        }
        Ok((runner, self.setup))
    }

    /// Checks the weights against the config, and says how each matrix would be kept. None is read.
    pub fn dry_run(
        mut self,
        backends: &Backends,
        config: &EngineConfig,
    ) -> Result<(Tensors, BTreeMap<String, QuantPlan>)> {
        let plans = RefCell::default();
        let root = Weights::new(
            &self.tensors,
            &self.precision,
            backends,
            &config.reporter,
            LoadMode::DryRun(&plans),
        );
        self.recipe.build(&root, self.setup.pooler.as_mut())?;
        Ok((self.tensors, plans.into_inner()))
    }
}

impl PlacedModel {
    pub fn load_weights(self, config: &EngineConfig) -> Result<LoadedModel> {
        let Self { mut model, draft, placement, started } = self;
        let disk_cache = disk_cache::open(config, std::mem::take(&mut model.fingerprint), &placement)?;
        let backends = &placement.backends;
        let (mut runner, setup) = with_device_stream(backends.uses_gpu, || {
            model.into_runner(backends.clone(), config, WindowBlocks::Freed, disk_cache)
        })?;
        let draft = match draft {
            Some(Drafter::Model(draft)) => Some(draft.load(backends)?),
            Some(Drafter::Head(head)) => {
                let head =
                    with_device_stream(backends.uses_gpu, || head.load(runner.model(), backends, config))?;
                runner.set_draft_head(Some(head));
                None
            }
            None => None,
        };
        Ok(LoadedModel { runner, draft, setup, placement, started })
    }
}

impl Recipe {
    fn build(self, root: &Weights, pooler: Option<&mut PoolerConfig>) -> Result<Modules> {
        if root.is_follower() {
            // Only the leader of a cluster encodes images and sound.
            let model = (self.assemble)(root, if root.has_lm_head() { Task::Generate } else { Task::Embed })?;
            root.check_all_read()?;
            return Ok(Modules { model, image_encoder: None, audio_encoder: None });
        }
        let mut model = (self.assemble)(root, pooler.as_deref().map_or(Task::Generate, PoolerConfig::task))?;
        if let Some(pooler) = pooler {
            pooler.load_dense_modules(&mut model, root)?;
        }
        let image_encoder = self.image_encoder.map(|load| load(root, model.hidden_size)).transpose()?;
        let audio_encoder = self.audio_encoder.map(|load| load(root, model.hidden_size)).transpose()?;
        root.check_all_read()?;
        Ok(Modules { model, image_encoder, audio_encoder })
    }
}
