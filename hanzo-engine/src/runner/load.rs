//! From a builder's options to a model that is ready to run.

use std::time::Instant;

use hanzo_engine_kernels::{Isa, PAGE_TOKENS};

use super::open::Opened;
use super::options::{DEFAULT_GAMMA, MAX_THREADS};
use super::{Guessing, Options, Runner, Setup, Speculation, draft};
use crate::backend::Kernels;
use crate::monitor::Size;
use crate::schedule::{Limits, PageLimits};
use crate::{Error, ModelDType, Result, machine};

/// Larger steps are no faster, and make running streams and cancellations wait longer.
const DEFAULT_PREFILL_CHUNK: usize = 144;
/// Nothing streams from a model that only reads, and those are small, so their steps are larger.
const DEFAULT_READING_CHUNK: usize = 288;
/// Finished sequences' pages beyond this much are reused before the cache grows.
const IDLE_CACHE_BYTES: usize = 1 << 30;
/// The cache's limit where the system does not say how much memory there is.
const FALLBACK_CACHE_BYTES: u64 = 4 << 30;

pub(crate) struct Loaded {
    pub runner: Runner,
    pub guessing: Option<Guessing>,
    pub limits: Limits,
    pub setup: Setup,
    pub context_length: usize,
    pub threads: usize,
    pub isa: Isa,
}

pub(crate) fn load(options: &Options) -> Result<Loaded> {
    options.validate()?;
    let kernels = match options.kernels.map_or_else(Kernels::choose, Ok)? {
        Kernels::Cpu(isa) if options.dtype == ModelDType::BF16 => {
            Kernels::Cpu(isa.rounding_to_bf16().unwrap_or(isa))
        }
        kernels => kernels,
    };
    if !hanzo_engine_kernels::IS_OPTIMIZED {
        options.monitor.warn(format_args!(
            "the kernels were built without optimization and will be very slow; use --release"
        ));
    }
    let opened = Opened::new(options)?;
    let draft = draft::open(options, &opened.setup.text.tokenizer)?;

    let started = Instant::now();
    let weight_bytes =
        opened.weight_bytes().saturating_add(draft.as_ref().map_or(0, |draft| draft.opened.weight_bytes()));
    let spare_bytes = spare_memory(weight_bytes)?;
    let threads = options.threads.unwrap_or_else(|| machine::default_threads().min(MAX_THREADS));
    let backend = kernels.start(threads)?;
    let (runner, setup) = opened.load(&backend, options)?;
    let draft_model = draft.map(|draft| draft.load(&backend)).transpose()?;
    let (gamma, at_any_cost) = (options.gamma.unwrap_or(DEFAULT_GAMMA), options.guess_at_any_cost);
    let guessing = (runner.generates && options.speculation != Speculation::Off).then_some(Guessing {
        gamma,
        draft_model,
        at_any_cost,
    });

    let page_bytes = runner.page_bytes_with(guessing.as_ref());
    let cache_bytes =
        options.cache_bytes.or(spare_bytes.map(|bytes| bytes / 4 * 3)).unwrap_or(FALLBACK_CACHE_BYTES);
    let pages = PageLimits {
        capacity: (cache_bytes / page_bytes as u64).min(u64::from(u32::MAX) / PAGE_TOKENS as u64) as usize,
        // Where tokens see those after them, texts that start alike have nothing to share.
        cached_sequences: if runner.model.is_bidirectional { 0 } else { options.cached_sequences },
        cached_pages: IDLE_CACHE_BYTES / page_bytes,
    };
    let (trained, stated) =
        (runner.model.context_length, setup.reading.as_ref().and_then(|reading| reading.max_length));
    let usual = stated.map_or(trained, |stated| stated.clamp(1, trained));
    let context_length = fit_context(options, [usual, trained], pages.capacity * PAGE_TOKENS, cache_bytes)?;
    options.monitor.info(format_args!(
        "loaded {} ({}, {}) in {:.1} s: context {context_length}, {threads} threads, {} kernels",
        options.locator.model,
        setup.info.architecture,
        Size(weight_bytes),
        started.elapsed().as_secs_f32(),
        kernels.name(),
    ));
    let prefill_chunk = options.prefill_chunk.unwrap_or(if runner.generates {
        DEFAULT_PREFILL_CHUNK
    } else {
        DEFAULT_READING_CHUNK
    });
    let limits = Limits { sequences: options.max_sequences, prefill_chunk, pages };
    Ok(Loaded { runner, guessing, limits, setup, context_length, threads, isa: kernels.isa() })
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
fn fit_context(
    options: &Options,
    [usual, trained]: [usize; 2],
    cache_tokens: usize,
    cache_bytes: u64,
) -> Result<usize> {
    let wanted = options.context_length.unwrap_or(usual);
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
