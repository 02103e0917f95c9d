//! From a builder's options to a model that is ready to run.

use std::sync::Arc;
use std::time::Instant;

use hanzo_engine_kernels::{Isa, PAGE_TOKENS};
use serde_json::Value;

use super::options::{DEFAULT_GAMMA, MAX_THREADS};
use super::text::tokenizer_of;
use super::{Guessing, ModelInfo, Options, Runner, Speculation, TextSetup, draft};
use crate::backend::{Backend, Kernels};
use crate::cache::Cache;
use crate::format::{Checkpoint, Tensors};
use crate::models::{self, Architecture, Assemble};
use crate::monitor::Size;
use crate::schedule::{Limits, PageLimits};
use crate::weights::{Precision, Weights};
use crate::{Error, Result, Tokenizer, machine};

/// Finished sequences' pages beyond this much are reused before the cache grows.
const IDLE_CACHE_BYTES: usize = 1 << 30;
/// The cache's limit where the system does not say how much memory there is.
const FALLBACK_CACHE_BYTES: u64 = 4 << 30;

pub(crate) struct Loaded {
    pub runner: Runner,
    pub guessing: Option<Guessing>,
    pub limits: Limits,
    pub text: TextSetup,
    pub info: ModelInfo,
    pub context_length: usize,
    pub threads: usize,
    pub isa: Isa,
}

/// A model whose files are here and have been checked, and whose weights have not been read.
pub(super) struct Opened {
    assemble: Assemble,
    tensors: Tensors,
    precision: Precision,
    pub text: TextSetup,
    info: ModelInfo,
}

impl Opened {
    pub fn new(options: &Options) -> Result<Self> {
        let checkpoint = options.locator.open(&options.monitor)?;
        if let Checkpoint::Gguf(file) = &checkpoint
            && file.tensors.is_empty()
        {
            return Err(Error::file(&file.path, "it holds only a vocabulary, and no weights to run"));
        }
        let (config, architecture) = (config_of(&checkpoint)?, architecture_of(&checkpoint)?);
        let assemble = (architecture.configure)(&config)?;
        let lender = open_tokenizer_model(options)?;
        let text = TextSetup::load(lender.as_ref().unwrap_or(&checkpoint), &config, options)?;
        let tensors = match &checkpoint {
            Checkpoint::Folder(folder) => folder.tensors()?,
            Checkpoint::Gguf(file) => architecture.gguf.tensors(file)?,
        };
        let info = ModelInfo::new(&checkpoint, &config, Some(&tensors))?;
        let precision = Precision::new(options.dtype, options.isq, &tensors);
        Ok(Self { assemble, tensors, precision, text, info })
    }

    fn weight_bytes(&self) -> u64 {
        self.precision.bytes(&self.tensors)
    }

    pub fn load(
        self,
        backend: &Arc<dyn Backend>,
        options: &Options,
    ) -> Result<(Runner, TextSetup, ModelInfo)> {
        let model =
            (self.assemble)(&Weights::new(&self.tensors, &self.precision, &**backend, &options.monitor))?;
        let cache = Cache::new(&**backend, &model.states(), self.precision.cache());
        Ok((Runner { backend: Arc::clone(backend), model, cache }, self.text, self.info))
    }
}

pub(crate) fn load(options: &Options) -> Result<Loaded> {
    options.validate()?;
    let kernels = options.kernels.map_or_else(Kernels::choose, Ok)?;
    if !hanzo_engine_kernels::IS_OPTIMIZED {
        options.monitor.warn(format_args!(
            "the kernels were built without optimization and will be very slow; use --release"
        ));
    }
    let opened = Opened::new(options)?;
    let draft = draft::open(options, &opened.text.tokenizer)?;

    let started = Instant::now();
    let weight_bytes =
        opened.weight_bytes().saturating_add(draft.as_ref().map_or(0, |draft| draft.opened.weight_bytes()));
    let spare_bytes = spare_memory(weight_bytes)?;
    let threads = options.threads.unwrap_or_else(|| machine::default_threads().min(MAX_THREADS));
    let backend = kernels.start(threads)?;
    let (runner, text, info) = opened.load(&backend, options)?;
    let draft_model = draft.map(|draft| draft.load(&backend)).transpose()?;
    let (gamma, at_any_cost) = (options.gamma.unwrap_or(DEFAULT_GAMMA), options.guess_at_any_cost);
    let guessing =
        (options.speculation != Speculation::Off).then_some(Guessing { gamma, draft_model, at_any_cost });

    let page_bytes = runner.page_bytes_with(guessing.as_ref());
    let cache_bytes =
        options.cache_bytes.or(spare_bytes.map(|bytes| bytes / 4 * 3)).unwrap_or(FALLBACK_CACHE_BYTES);
    let pages = PageLimits {
        capacity: (cache_bytes / page_bytes as u64).min(u64::from(u32::MAX) / PAGE_TOKENS as u64) as usize,
        cached_sequences: options.cached_sequences,
        cached_pages: IDLE_CACHE_BYTES / page_bytes,
    };
    let context_length =
        fit_context(options, runner.model.context_length, pages.capacity * PAGE_TOKENS, cache_bytes)?;
    options.monitor.info(format_args!(
        "loaded {} ({}, {}) in {:.1} s: context {context_length}, {threads} threads, {} kernels",
        options.locator.model,
        info.architecture,
        Size(weight_bytes),
        started.elapsed().as_secs_f32(),
        kernels.name(),
    ));
    let limits = Limits { sequences: options.max_sequences, prefill_chunk: options.prefill_chunk, pages };
    Ok(Loaded { runner, guessing, limits, text, info, context_length, threads, isa: kernels.isa() })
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
        return Err(Error::Unsupported(format!(
            "weights quantized with {method} are not supported; use a GGUF file, or the original model with ISQ"
        )));
    }
    Ok(architecture)
}

/// The memory that will be left once the weights are loaded, if the system says.
fn spare_memory(weight_bytes: u64) -> Result<Option<u64>> {
    let spare = machine::available_memory().map(|available| {
        available.checked_sub(weight_bytes).ok_or_else(|| {
            Error::OutOfMemory(format!(
                "the weights need {} and {} is available; quantize them (`--isq 4`, `with_isq`) or use a smaller model",
                Size(weight_bytes),
                Size(available),
            ))
        })
    });
    spare.transpose()
}

/// One sequence must fit in the cache by itself, or preemption could never make room for it.
fn fit_context(options: &Options, trained: usize, cache_tokens: usize, cache_bytes: u64) -> Result<usize> {
    let wanted = options.context_length.unwrap_or(trained);
    if wanted > trained {
        return Err(Error::argument(
            "context_length",
            format!("the model's own is {trained}, and it cannot be longer"),
        ));
    }
    if wanted > cache_tokens {
        let shortfall = format!(
            "a cache of {} holds {cache_tokens} tokens, not a context of {wanted}",
            Size(cache_bytes)
        );
        if options.context_length.is_some() || cache_tokens == 0 {
            return Err(Error::OutOfMemory(format!(
                "{shortfall}; ask for a shorter context or allow a larger cache"
            )));
        }
        options.monitor.warn(format_args!("{shortfall}, so the context is shortened"));
    }
    Ok(wanted.min(cache_tokens))
}
