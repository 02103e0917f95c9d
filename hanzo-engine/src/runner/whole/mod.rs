//! Opens and loads the models that run whole jobs: Whisper, Dia and FLUX.

#[cfg(feature = "diffusion")]
mod drawing;
#[cfg(feature = "audio")]
mod speech;

use std::any::Any;
use std::time::Instant;

use serde_json::json;

use super::placement::place;
use super::{ModelInfo, Options, load};
use crate::backend::{Backends, Kernels, session};
use crate::format::{Checkpoint, Tensors};
use crate::monitor::Size;
use crate::weights::{Precision, Shelf, WeightBytes};
use crate::{Device, ModelDType, ModelKind, Result, Tokenizer, machine, media};

/// One whose files are here and have been checked, and whose weights have not been read.
pub(super) struct Opened {
    pub info: ModelInfo,
    plan: Plan,
}

struct Plan {
    tokenizer: Tokenizer,
    context_length: usize,
    /// Each with whether it may be quantized.
    parts: Vec<(Tensors, bool)>,
    /// Whether the largest part alone need fit in memory.
    can_take_turns: bool,
    assemble: Assemble,
}

/// Is given the parts, and whether they all fit at once.
type Assemble = Box<dyn FnOnce(Vec<Shelf>, bool) -> Result<Box<dyn Any + Send>>>;

pub(crate) struct Loaded {
    /// Its kind says what it is.
    pub model: Box<dyn Any + Send>,
    pub backends: Backends,
    pub tokenizer: Tokenizer,
    pub context_length: usize,
    pub info: ModelInfo,
    pub threads: usize,
    pub device: Device,
}

/// `None` for the models that are run by steps.
pub(super) fn kind_of(checkpoint: &Checkpoint) -> Option<ModelKind> {
    let name = match checkpoint {
        Checkpoint::Folder(folder) => {
            folder.config["model_type"].as_str().or(folder.config["_class_name"].as_str())
        }
        Checkpoint::Gguf(file) => file.architecture().ok().filter(|&name| name == "flux"),
    };
    match name? {
        "whisper" => Some(ModelKind::Transcription),
        "dia" => Some(ModelKind::Speech),
        "flux" | "FluxPipeline" => Some(ModelKind::Diffusion),
        _ => None,
    }
}

pub(super) fn describe(
    checkpoint: &Checkpoint,
    kind: ModelKind,
    tensors: Option<&Tensors>,
) -> Result<ModelInfo> {
    let config = match checkpoint {
        Checkpoint::Folder(folder) if kind != ModelKind::Diffusion => folder.config.clone(),
        _ => json!({"model_type": "flux"}),
    };
    ModelInfo::new(checkpoint, &config, tensors, Some(kind))
}

impl Opened {
    pub fn of(checkpoint: &Checkpoint, options: &Options) -> Result<Option<Self>> {
        let Some(kind) = kind_of(checkpoint) else { return Ok(None) };
        options.validate_for(kind, matches!(checkpoint, Checkpoint::Gguf(_)))?;
        let plan = Plan::new(kind, checkpoint, options)?;
        let numbered = plan.parts.iter().flat_map(|(tensors, _)| tensors.values()).enumerate();
        let all = numbered.map(|(number, tensor)| (number.to_string(), tensor.clone())).collect();
        Ok(Some(Self {
            info: ModelInfo {
                context_length: Some(plan.context_length),
                ..describe(checkpoint, kind, Some(&all))?
            },
            plan,
        }))
    }

    pub fn load(self, options: &Options, kernels: Kernels) -> Result<Loaded> {
        let (
            Self { info, plan: Plan { tokenizer, context_length, parts, can_take_turns, assemble } },
            started,
        ) = (self, Instant::now());
        // FLUX is made to run in BF16, and nearly all its time goes to products.
        let rounds = match options.dtype {
            ModelDType::Auto => info.kind == Some(ModelKind::Diffusion),
            dtype => dtype == ModelDType::BF16,
        };
        let kernels = if rounds { kernels.rounding_to_bf16() } else { kernels };
        let precise = |(tensors, is_quantized): (Tensors, bool)| {
            (Precision::new(options.dtype, options.isq.filter(|_| is_quantized), &tensors), tensors)
        };
        let parts = Vec::from_iter(parts.into_iter().map(precise));
        let sizes = parts.iter().map(|(precision, tensors)| precision.bytes(tensors).total());
        let total = sizes.clone().fold(0, u64::saturating_add);
        let least = sizes.max().filter(|_| can_take_turns).unwrap_or(total);

        let threads = options.threads.unwrap_or_else(machine::default_threads);
        let bytes = WeightBytes { outer: 0, layers: vec![least], mappable: vec![0], pinned: Vec::new() };
        let placement = place(options, &bytes, false, kernels, threads)?;
        let are_kept = placement.rooms.iter().all(|&(_, room)| room >= total - least);
        if !are_kept {
            options.monitor.warn(format_args!(
                "the weights need {}, so their parts will be loaded in turn for each request",
                Size(total)
            ));
        }
        let backends = placement.backends.clone();
        let shelve = |(precision, tensors)| Shelf {
            tensors,
            precision,
            backends: backends.clone(),
            monitor: options.monitor.clone(),
        };
        let model =
            session(backends.uses_gpu, || assemble(parts.into_iter().map(shelve).collect(), are_kept))?;
        options.monitor.info(format_args!(
            "loaded {} ({}, {}) in {:.1} s: {}",
            options.locator.model,
            info.architecture,
            Size(total),
            started.elapsed().as_secs_f32(),
            load::describe(&placement, threads, kernels),
        ));
        Ok(Loaded { model, backends, tokenizer, context_length, info, threads, device: placement.outer })
    }
}

impl Plan {
    #[cfg_attr(not(any(feature = "audio", feature = "diffusion")), expect(unused_variables))]
    fn new(kind: ModelKind, checkpoint: &Checkpoint, options: &Options) -> Result<Self> {
        match (kind, checkpoint) {
            #[cfg(feature = "audio")]
            (ModelKind::Transcription, Checkpoint::Folder(folder)) => {
                speech::whisper(checkpoint, folder, options)
            }
            #[cfg(feature = "audio")]
            (ModelKind::Speech, Checkpoint::Folder(folder)) => speech::dia(folder, options),
            #[cfg(feature = "diffusion")]
            (ModelKind::Diffusion, _) => drawing::flux(checkpoint, options),
            _ if kind == ModelKind::Diffusion => Err(media::lacks_feature("diffusion", "image models")),
            _ => Err(media::lacks_feature("audio", "speech models")),
        }
    }
}
