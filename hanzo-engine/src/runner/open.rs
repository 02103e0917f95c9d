//! Finds a model's files, checks them, and works out what kind of model they hold.

use hanzo_engine_kernels::DType;
use serde_json::Value;

use super::sight::{self, Search};
use super::text::tokenizer_of;
use super::tiles::TileEncoder;
use super::{ModelInfo, Options, Reading, Runner, Sight, TextSetup};
use crate::backend::{Backends, session};
use crate::cache::{Cache, StateKind};
use crate::format::{Checkpoint, Tensors};
use crate::models::{self, Architecture, Assemble, Task, vision};
use crate::weights::{self, Precision, WeightBytes, Weights};
use crate::{Error, ModelDType, ModelKind, Result, Tokenizer};

/// A model whose files are here and have been checked, and whose weights have not been read.
pub(super) struct Opened {
    assemble: Assemble,
    assemble_tower: Option<vision::AssembleTower>,
    tensors: Tensors,
    precision: Precision,
    pub is_encoder: bool,
    /// Whether the inputs of BF16 weights may be rounded to BF16.
    pub may_round_to_bf16: bool,
    pub setup: Setup,
}

/// All that is known of a model besides its weights.
pub(crate) struct Setup {
    pub text: TextSetup,
    pub sight: Option<Sight>,
    pub reading: Option<Reading>,
    pub info: ModelInfo,
}

impl Opened {
    pub fn new(options: &Options) -> Result<Self> {
        let (checkpoint, projectors) = options.locator.open_with_projectors(&options.monitor)?;
        if let Checkpoint::Gguf(file) = &checkpoint
            && file.tensors.is_empty()
        {
            return Err(Error::file(&file.path, "it holds only a vocabulary, and no weights to run"));
        }
        let (config, architecture) = (config_of(&checkpoint)?, architecture_of(&checkpoint)?);
        let assemble = (architecture.configure)(&config)?;
        let reading = Reading::detect(&checkpoint, &config, architecture)?;
        let lender = open_tokenizer_model(options)?;
        let text = TextSetup::load(lender.as_ref().unwrap_or(&checkpoint), &config, options)?;
        let search = Search { options, decoder: architecture, config: &config, tokenizer: &text.tokenizer };
        let mut tower = if reading.is_none() { search.run(&checkpoint, &projectors)? } else { None };
        let kind = kind_of(reading.as_ref(), tower.is_some());
        let is_gguf = matches!(checkpoint, Checkpoint::Gguf(_));
        options.validate_for(kind, is_gguf)?;

        let mut tensors = match &checkpoint {
            Checkpoint::Folder(folder) => (architecture.adapt)(folder.tensors()?)?,
            Checkpoint::Gguf(file) => architecture.gguf.tensors(file)?,
        };
        if let (Checkpoint::Folder(folder), Some(reading)) = (&checkpoint, &reading) {
            tensors.extend(reading.dense_tensors(folder)?);
        }
        tensors.extend(tower.iter_mut().filter_map(|tower| tower.tensors.take()).flatten());
        let layers = config["num_hidden_layers"].as_u64().map_or(usize::MAX, |layers| layers as usize);
        tensors.retain(|name, _| weights::is_used(name, layers, tower.is_some()));
        let info = ModelInfo::new(&checkpoint, &config, Some(&tensors), Some(kind))?;
        let precision = Precision::new(options.dtype, options.isq, &tensors);
        // GGUF files are made for llama.cpp, which rounds too.
        let may_round_to_bf16 = options.dtype == ModelDType::BF16
            || is_gguf && tensors.values().any(|tensor| matches!(tensor.dtype, Ok(DType::BF16)));
        let (sight, assemble_tower) =
            tower.map(|sight::Found { sight, assemble, .. }| (sight, assemble)).unzip();
        Ok(Self {
            assemble,
            assemble_tower,
            tensors,
            precision,
            is_encoder: architecture.is_encoder(),
            may_round_to_bf16,
            setup: Setup { text, sight, reading, info },
        })
    }

    pub fn weight_bytes(&self) -> WeightBytes {
        self.precision.bytes(&self.tensors)
    }

    /// Unless it `slides`, its layers with a window keep all their pages.
    pub fn load(self, backends: Backends, options: &Options, slides: bool) -> Result<(Runner, Setup)> {
        session(backends.uses_gpu, || self.read_weights(backends, options, slides))
    }

    fn read_weights(
        mut self,
        backends: Backends,
        options: &Options,
        slides: bool,
    ) -> Result<(Runner, Setup)> {
        let root = Weights::new(&self.tensors, &self.precision, &backends, &options.monitor);
        let reading = self.setup.reading.as_mut();
        let mut model = (self.assemble)(&root, reading.as_deref().map_or(Task::Generate, Reading::task))?;
        let generates = reading.map(|reading| reading.complete(&mut model, &root)).transpose()?.is_none();
        let tower = self.assemble_tower.map(|assemble| assemble(&root, model.width)).transpose()?;
        let (states, kind) = (model.stack.states(), self.precision.cache(options.cache_type));
        let cache = Cache::new(&backends, &states, kind, slides && !model.is_bidirectional);
        // The other kinds of layer send the GPU more than a step's usual tables, and experts are chosen on the host.
        let is_plain = states.iter().all(|state| matches!(state, StateKind::Attention { .. }))
            && !model.stack.has_experts();
        let (replayer, tiles) = (
            backends.outer.replayer().filter(|_| is_plain && backends.is_one()),
            tower.map(TileEncoder::new),
        );
        Ok((Runner { replayer, ropes: Vec::new(), model, cache, tiles, generates, backends }, self.setup))
    }
}

pub(super) fn kind_of(reading: Option<&Reading>, sees: bool) -> ModelKind {
    reading.map_or(if sees { ModelKind::Vision } else { ModelKind::Text }, Reading::kind)
}

fn open_tokenizer_model(options: &Options) -> Result<Option<Checkpoint>> {
    options.tokenizer_model.as_ref().map(|model| options.locator_of(model).open(&options.monitor)).transpose()
}

/// Loads nothing else.
pub(crate) fn load_tokenizer(options: &Options) -> Result<Tokenizer> {
    let checkpoint =
        open_tokenizer_model(options)?.map_or_else(|| options.locator.open(&options.monitor), Ok)?;
    tokenizer_of(&checkpoint, options)
}

pub(super) fn config_of(checkpoint: &Checkpoint) -> Result<Value> {
    match checkpoint {
        Checkpoint::Folder(folder) => Ok(models::config::flatten(&folder.config)),
        Checkpoint::Gguf(file) => models::gguf::config(file),
    }
}

pub(super) fn architecture_of(checkpoint: &Checkpoint) -> Result<&'static Architecture> {
    let config = match checkpoint {
        Checkpoint::Gguf(file) => return Architecture::for_gguf(file.architecture()?),
        Checkpoint::Folder(folder) => models::config::flatten(&folder.config),
    };
    let architecture = Architecture::for_config(&config)?;
    if let Some(quantization) =
        ["quantization_config", "quantization"].iter().find_map(|key| config[key].as_object())
    {
        let method = quantization.get("quant_method").and_then(Value::as_str).unwrap_or("an unnamed method");
        if (method, architecture.name) == ("mxfp4", "gpt_oss") {
            return Ok(architecture);
        }
        return Err(Error::Unsupported(format!(
            "weights quantized with {method} are not supported; use a GGUF file, or the original model with ISQ"
        )));
    }
    Ok(architecture)
}
