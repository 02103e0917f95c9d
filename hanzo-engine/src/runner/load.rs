//! From a builder's options to a model that is ready to run.

use std::time::Instant;

use hanzo_engine_kernels::{Isa, PAGE_TOKENS};

use super::open::Opened;
use super::options::{DEFAULT_GAMMA, MAX_THREADS};
use super::placement::{Placement, place};
use super::{Guessing, Options, Runner, Setup, Speculation, draft};
use crate::backend::Kernels;
use crate::monitor::Size;
use crate::schedule::{Limits, PageLimits};
use crate::{Device, Error, PagedCacheType, Result, machine};

/// Larger steps are no faster, and make running streams and cancellations wait longer.
const DEFAULT_PREFILL_CHUNK: usize = 144;
/// While answers stream, a step takes this many prompt tokens for each thread: the fewest that keep it busy.
const SHARED_CHUNK_PER_THREAD: usize = 16;
/// Nothing streams from a model that only reads, and those are small, so their steps are larger.
const DEFAULT_READING_CHUNK: usize = 288;
const GPU_CHUNK: usize = 512;
const MATRIX_UNIT_CHUNK: usize = 2048;
/// Finished sequences' pages beyond this much are reused before the cache grows.
const IDLE_CACHE_BYTES: usize = 1 << 30;

pub(crate) struct Loaded {
    pub runner: Runner,
    pub guessing: Option<Guessing>,
    pub limits: Limits,
    pub setup: Setup,
    pub context_length: usize,
    pub threads: usize,
    pub devices: Vec<Device>,
    pub isa: Isa,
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
    let kernels = match kernels {
        Kernels::Cpu(isa) if opened.may_round_to_bf16 => Kernels::Cpu(isa.rounding_to_bf16().unwrap_or(isa)),
        kernels => kernels,
    };
    let draft = draft::open(options, &opened.setup.text.tokenizer)?;

    let started = Instant::now();
    let mut weights = opened.weight_bytes();
    weights.outer =
        weights.outer.saturating_add(draft.as_ref().map_or(0, |draft| draft.opened.weight_bytes().total()));
    let threads = options.threads.unwrap_or_else(|| machine::default_threads().min(MAX_THREADS));
    let placement = place(options, &weights, !opened.is_encoder, kernels, threads)?;
    if options.cache_type == PagedCacheType::Q8 && placement.backends.uses_gpu {
        return Err(Error::argument("cache_type", "only the CPU has q8; on a GPU use f8e4m3"));
    }
    let (mut runner, setup) = opened.load(placement.backends.clone(), options)?;
    let mut draft_model = draft.map(|draft| draft.load(&placement.backends)).transpose()?;
    let capacity = capacity(options, &placement, &runner, draft_model.as_ref())?;
    draft_model.iter_mut().chain([&mut runner]).for_each(|runner| runner.cache.capacity = capacity);
    let (gamma, at_any_cost) = (options.gamma.unwrap_or(DEFAULT_GAMMA), options.guess_at_any_cost);
    let guessing = (runner.generates && options.speculation != Speculation::Off).then_some(Guessing {
        gamma,
        draft_model,
        at_any_cost,
    });

    let page_bytes = runner.page_bytes_with(guessing.as_ref());
    let cache_bytes = options.cache_bytes.unwrap_or((capacity * page_bytes) as u64);
    let pages = PageLimits {
        capacity,
        pages_per_block: options.block_size / PAGE_TOKENS,
        // Where tokens see those after them, texts that start alike have nothing to share.
        cached_sequences: if runner.model.is_bidirectional { 0 } else { options.cached_sequences },
        cached_pages: IDLE_CACHE_BYTES / page_bytes,
    };
    let (trained, stated) =
        (runner.model.context_length, setup.reading.as_ref().and_then(|reading| reading.max_length));
    let usual = stated.map_or(trained, |stated| stated.clamp(1, trained));
    let context_length = fit_context(options, [usual, trained], pages.capacity * PAGE_TOKENS, cache_bytes)?;
    options.monitor.info(format_args!(
        "loaded {} ({}, {}) in {:.1} s: context {context_length}, {}",
        options.locator.model,
        setup.info.architecture,
        Size(weights.total()),
        started.elapsed().as_secs_f32(),
        describe(&placement, threads, kernels),
    ));
    let prefill_chunk = options.prefill_chunk.unwrap_or(match placement.devices.contains(&Device::Cpu) {
        true if runner.generates => DEFAULT_PREFILL_CHUNK,
        true => DEFAULT_READING_CHUNK,
        false if placement.gpus.iter().all(|(_, gpu)| gpu.has_matrix_units) => MATRIX_UNIT_CHUNK,
        false => GPU_CHUNK,
    });
    let shared_chunk = match options.prefill_chunk {
        None if placement.devices.contains(&Device::Cpu) => {
            prefill_chunk.min(SHARED_CHUNK_PER_THREAD * threads)
        }
        _ => prefill_chunk,
    };
    let (limits, devices) =
        (Limits { sequences: options.max_sequences, prefill_chunk, shared_chunk, pages }, placement.devices);
    Ok(Loaded { runner, guessing, limits, setup, context_length, threads, devices, isa: kernels.isa() })
}

fn describe(placement: &Placement, threads: usize, kernels: Kernels) -> String {
    let layers_on = |device| placement.devices.iter().filter(|own| **own == device).count();
    let gpus = placement
        .gpus
        .iter()
        .map(|(device, gpu)| format!("{} layers on {device} ({})", layers_on(*device), gpu.name));
    let cpu = (layers_on(Device::Cpu) > 0).then(|| format!("{threads} threads, {} kernels", kernels.name()));
    gpus.chain(cpu).collect::<Vec<_>>().join(", ")
}

/// The most pages that the cache may have: as many as were asked for, or as the fullest device has room for.
fn capacity(
    options: &Options,
    placement: &Placement,
    runner: &Runner,
    draft: Option<&Runner>,
) -> Result<usize> {
    let mut capacity = draft
        .into_iter()
        .chain([runner])
        .map(|runner| runner.cache.capacity)
        .fold(u32::MAX as usize / PAGE_TOKENS, usize::min);
    let drafts =
        draft.into_iter().flat_map(|draft| draft.cache.page_bytes()).map(|bytes| (&placement.outer, bytes));
    let layers: Vec<_> = placement.devices.iter().zip(runner.cache.page_bytes()).chain(drafts).collect();
    let total: u64 = layers.iter().map(|(_, bytes)| *bytes as u64).sum();
    let asked = options.cache_bytes.map(|bytes| bytes / total.max(1));
    for &(device, room) in &placement.rooms {
        let page_bytes: u64 =
            layers.iter().filter(|(own, _)| **own == device).map(|(_, bytes)| *bytes as u64).sum();
        let fitting = room.checked_div(page_bytes).unwrap_or(u64::MAX);
        if device != Device::Cpu && asked.is_some_and(|pages| pages > fitting) {
            return Err(Error::OutOfMemory(format!(
                "{device} has room for a cache of {}; ask for no more",
                Size(fitting * total)
            )));
        }
        capacity = capacity.min(asked.unwrap_or(fitting).try_into().unwrap_or(usize::MAX));
    }
    Ok(capacity)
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
