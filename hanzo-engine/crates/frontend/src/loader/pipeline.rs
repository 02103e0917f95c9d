//! Loads a pipeline: a model that transcribes, speaks or makes images, one request at a time.

use std::time::Instant;

use hanzo_engine_backend::{Backends, Kernels, with_device_stream};
use hanzo_engine_core::reporter::ByteSize;
use hanzo_engine_core::{Device, Result};
use hanzo_engine_formats::{Checkpoint, Tensors};
use hanzo_engine_layers::weights::{ModelDType, OffloadedWeights, Precision, WeightBytes};
use hanzo_engine_models::pipeline::{
    Component, Pipeline, PipelineArchitecture, PipelinePlan, PipelineSource,
};
use hanzo_engine_text::Tokenizer;

use super::ModelInfo;
use super::placement::place;
use crate::config::EngineConfig;

/// A pipeline whose files are here and have been checked, and whose weights have not been read.
pub(super) struct ConfiguredPipeline {
    architecture: &'static PipelineArchitecture,
    plan: PipelinePlan,
    pub info: ModelInfo,
}

/// A pipeline that is ready for its thread to start.
pub(crate) struct LoadedPipeline {
    pub pipeline: Pipeline,
    pub backends: Backends,
    pub tokenizer: Tokenizer,
    pub context_length: usize,
    pub info: ModelInfo,
    pub threads: usize,
    pub device: Device,
}

impl ConfiguredPipeline {
    pub fn new(
        architecture: &'static PipelineArchitecture,
        checkpoint: &Checkpoint,
        config: &EngineConfig,
    ) -> Result<Self> {
        config.validate_for(architecture.kind, matches!(checkpoint, Checkpoint::Gguf(_)))?;
        let plan = (architecture.plan)(&PipelineSource {
            checkpoint,
            locator: &config.source.locator,
            tokenizer_json: config.source.tokenizer_json.as_deref(),
            tok_model_id: config.source.tok_model_id.as_deref(),
            codec_model_id: config.source.dac_model_id.as_deref(),
            as_floats: config.quantization.dequantizes(),
            reporter: &config.reporter,
        })?;
        // Components may name their tensors alike, so they are counted under numbers.
        let tensors = plan.components.iter().flat_map(|component| component.tensors.values());
        let numbered: Tensors =
            tensors.enumerate().map(|(number, tensor)| (number.to_string(), tensor.clone())).collect();
        let mut info = ModelInfo::for_pipeline(architecture, checkpoint, Some(&numbered))?;
        info.context_length = Some(plan.context_length);
        Ok(Self { architecture, plan, info })
    }

    pub fn load(self, config: &EngineConfig, kernels: Kernels) -> Result<LoadedPipeline> {
        let Self { architecture, plan, info } = self;
        let started = Instant::now();
        let dtype = config.quantization.dtype;
        let rounds_to_bf16 =
            dtype == ModelDType::BF16 || dtype == ModelDType::Auto && architecture.prefers_bf16;
        let kernels = if rounds_to_bf16 { kernels.rounding_to_bf16() } else { kernels };

        let mut components = Vec::new();
        let mut total_bytes = 0_u64;
        let mut largest_bytes = 0;
        for Component { tensors, is_quantizable } in plan.components {
            let precision =
                Precision::new(dtype, config.quantization.isq.filter(|_| is_quantizable), &tensors);
            let bytes = precision.weight_bytes(&tensors).total();
            total_bytes = total_bytes.saturating_add(bytes);
            largest_bytes = largest_bytes.max(bytes);
            components.push((tensors, precision));
        }

        // It is placed as one layer, of the size that must be in memory at once.
        let needed_bytes = if plan.can_offload { largest_bytes } else { total_bytes };
        let one_layer = WeightBytes {
            outside_layers: 0,
            layers: vec![needed_bytes],
            mappable: vec![0],
            mappable_dense: vec![0],
            tensor_overrides: Vec::new(),
        };
        let placement = place(config, &one_layer, false, kernels)?;
        let all_fit = placement.cache_bytes.iter().all(|&(_, spare)| spare >= total_bytes - needed_bytes);
        if !all_fit {
            config.reporter.warn(format_args!(
                "the weights need {}, so their parts will be loaded in turn for each request",
                ByteSize(total_bytes)
            ));
        }

        let backends = placement.backends.clone();
        let weights = components
            .into_iter()
            .map(|(tensors, precision)| OffloadedWeights {
                tensors,
                precision,
                backends: backends.clone(),
                reporter: config.reporter.clone(),
            })
            .collect();
        let pipeline = with_device_stream(backends.uses_gpu, || (plan.load)(weights, all_fit))?;
        config.reporter.info(format_args!(
            "loaded {} ({}, {}) in {:.1} s: {placement}",
            config.source.locator.model,
            info.architecture,
            ByteSize(total_bytes),
            started.elapsed().as_secs_f32(),
        ));
        Ok(LoadedPipeline {
            pipeline,
            backends,
            tokenizer: plan.tokenizer,
            context_length: plan.context_length,
            info,
            threads: placement.threads,
            device: placement.main_device,
        })
    }
}
