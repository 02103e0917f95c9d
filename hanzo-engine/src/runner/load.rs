//! From a builder's options to a model that is ready to run.

use std::sync::atomic::Ordering;
use std::time::Instant;

use hanzo_engine_kernels::{Isa, PAGE_TOKENS};

use super::capacity::{Needs, capacity, fit_context};
use super::open::Opened;
use super::options::{DEFAULT_GAMMA, MAX_THREADS};
use super::placement::{Placement, place};
use super::ranks::{self, Seat};
use super::{Guessing, ModelInfo, Options, Runner, Saving, Setup, Speculation, draft, whole};
use crate::backend::{Kernels, Rank};
use crate::monitor::Size;
use crate::schedule::Limits;
use crate::step::{MAX_TOKENS_TOGETHER, Shares};
use crate::{Device, Error, PagedCacheType, Result, Split, machine};

/// Larger steps are no faster, and make running streams and cancellations wait longer.
const DEFAULT_PREFILL_CHUNK: usize = 144;
/// Each expert sees only a few of a step's tokens, and must be read for them.
const EXPERT_PREFILL_CHUNK: usize = 432;
/// While answers stream, a step takes this many prompt tokens for each thread: the fewest that keep it busy.
const SHARED_CHUNK_PER_THREAD: usize = 16;
/// Nothing streams from a model that only reads, and those are small, so their steps are larger.
const DEFAULT_READING_CHUNK: usize = 288;
const GPU_CHUNK: usize = 512;
const MATRIX_UNIT_CHUNK: usize = 2048;
/// Each guess takes a copy of a recurrent model's state.
const RECURRENT_GAMMA: usize = 4;
/// Finished sequences' pages, and their snapshots, may always take this much before they are evicted.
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

pub(crate) fn download(options: &Options) -> Result<ModelInfo> {
    let (checkpoint, projectors) = options.locator.open_with_projectors(&options.monitor)?;
    checkpoint.verify(&options.monitor)?;
    if let Some(opened) = whole::Opened::of(&checkpoint, options)? {
        return Ok(opened.info);
    }
    let setup = Opened::of(&checkpoint, &projectors, options)?.setup;
    draft::open(options, &setup.text.tokenizer)?;
    Ok(setup.info)
}

/// A model that is run a step at a time, or a job at a time.
pub(crate) enum Either {
    Steps(Box<Loaded>),
    Jobs(Box<whole::Loaded>),
}

pub(crate) fn load(options: &Options) -> Result<Either> {
    options.validate()?;
    if let Some(cluster) = &options.cluster {
        return Ok(Either::Steps(ranks::lead(options, cluster)?.into()));
    }
    let kernels = choose_kernels(options)?;
    let (checkpoint, projectors) = options.locator.open_with_projectors(&options.monitor)?;
    Ok(match whole::Opened::of(&checkpoint, options)? {
        Some(opened) => Either::Jobs(opened.load(options, kernels)?.into()),
        None => {
            let opened = Opened::of(&checkpoint, &projectors, options)?;
            drop((checkpoint, projectors));
            Either::Steps(load_opened(opened, options, kernels, None)?.into())
        }
    })
}

pub(super) fn load_share(options: &Options, seat: Option<&Seat>) -> Result<Loaded> {
    load_opened(Opened::new(options)?, options, choose_kernels(options)?, seat)
}

fn choose_kernels(options: &Options) -> Result<Kernels> {
    let kernels = options.kernels.map_or_else(Kernels::choose, Ok)?;
    if !hanzo_engine_kernels::IS_OPTIMIZED {
        options.monitor.warn(format_args!(
            "the kernels were built without optimization and will be very slow; use --release"
        ));
    }
    Ok(kernels)
}

/// Without a `seat` in a cluster, it loads all of the model.
fn load_opened(
    mut opened: Opened,
    options: &Options,
    kernels: Kernels,
    seat: Option<&Seat>,
) -> Result<Loaded> {
    let kernels = if opened.may_round_to_bf16 { kernels.rounding_to_bf16() } else { kernels };
    let draft = draft::open(options, &opened.setup.text.tokenizer)?;

    let started = Instant::now();
    let mut weights = opened.weight_bytes();
    let rank = seat.map(|seat| seat.agree(&opened, options, &mut weights)).transpose()?;
    weights.outer =
        weights.outer.saturating_add(draft.as_ref().map_or(0, |draft| draft.opened.weight_bytes().total()));
    let threads = options.threads.unwrap_or_else(|| machine::default_threads().min(MAX_THREADS));
    let mut placement = place(options, &weights, !opened.is_encoder, kernels, threads)?;
    placement.backends.rank = rank;
    if options.cache_type == PagedCacheType::Q8 && placement.backends.uses_gpu {
        return Err(Error::argument("cache_type", "only the CPU has q8; on a GPU use f8e4m3"));
    }
    opened.saving = Saving::open(options, std::mem::take(&mut opened.identity), kernels, &placement)?;
    let (mut runner, setup) = opened.load(placement.backends.clone(), options, true)?;
    let mut draft_model = draft.map(|draft| draft.load(&placement.backends)).transpose()?;
    let limits = limits(options, &placement, &runner, draft_model.as_ref(), threads);
    let gamma = options.gamma.unwrap_or(if limits.is_recurrent || limits.has_recurrent_draft {
        RECURRENT_GAMMA
    } else {
        DEFAULT_GAMMA
    });

    let (trained, stated) =
        (runner.model.context_length, setup.reading.as_ref().and_then(|reading| reading.max_length));
    let wanted = options.context_length.unwrap_or(stated.map_or(trained, |stated| stated.clamp(1, trained)));
    if wanted > trained {
        return Err(Error::argument(
            "context_length",
            format!("the model's own is {trained}, and it cannot be longer"),
        ));
    }
    let step = limits.prefill_chunk.min(wanted)
        + gamma
        + setup.senses.sight.as_ref().map_or(0, |_| MAX_TOKENS_TOGETHER);
    // Neither end of a window is on the edge of a page, and it moves a page at a time.
    let window_pages = limits
        .window
        .map_or(0, |window| ((window + step) / PAGE_TOKENS + 3).min(wanted.div_ceil(PAGE_TOKENS)));
    let needs = Needs { context_length: wanted, window_pages };
    let mut capacity = capacity(options, &placement, &runner, draft_model.as_ref(), needs)?;
    let mut entry_bytes = runner.entry_bytes_with(draft_model.as_ref());
    if let Some(rank) = &placement.backends.rank {
        (capacity, entry_bytes) = ranks::agree_on_cache(&rank.group, capacity, entry_bytes)?;
        if let blocks @ 1.. = rank.whole_blocks.load(Ordering::Relaxed) {
            options.monitor.warn(format_args!(
                "{blocks} blocks cannot be divided among {} ranks, so each has them whole; a split by layers would not",
                rank.group.size
            ));
        }
    }
    let context_length = fit_context(options, capacity, entry_bytes, needs)?;
    draft_model.iter_mut().chain([&mut runner]).for_each(|runner| runner.cache.capacity = capacity);
    let guessing = (runner.generates && options.speculation != Speculation::Off).then_some(Guessing {
        gamma,
        draft_model,
        at_any_cost: options.guess_at_any_cost,
    });
    options.monitor.info(format_args!(
        "loaded {} ({}, {}) in {:.1} s: context {context_length}, {}",
        options.locator.model,
        setup.info.architecture,
        Size(weights.total()),
        started.elapsed().as_secs_f32(),
        describe(&placement, threads, kernels),
    ));
    // A cache whose size the user chose is all theirs to fill. Otherwise idle prefixes leave most of the memory free.
    let cached = match options.cache_bytes {
        Some(_) => capacity,
        None => limits.cached.combine(capacity, |least, all| least.max(all / 4)),
    };
    let (limits, devices) = (Limits { capacity, cached, window_pages, ..limits }, placement.devices);
    Ok(Loaded { runner, guessing, limits, setup, context_length, threads, devices, isa: kernels.isa() })
}

/// All but those that depend on the memory.
fn limits(
    options: &Options,
    placement: &Placement,
    runner: &Runner,
    draft: Option<&Runner>,
    threads: usize,
) -> Limits {
    let prefill_chunk = options.prefill_chunk.unwrap_or(match placement.devices.contains(&Device::Cpu) {
        true if runner.model.stack.has_experts() => EXPERT_PREFILL_CHUNK,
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
    let bytes = runner.entry_bytes_with(draft);
    let [pages, states] =
        [bytes.pages + bytes.window_pages, bytes.states].map(|bytes| IDLE_CACHE_BYTES / bytes.max(1));
    Limits {
        sequences: options.max_sequences,
        prefill_chunk,
        shared_chunk,
        capacity: Shares::default(),
        cached: Shares { pages, window_pages: pages, states },
        // Where tokens see those after them, texts that start alike have nothing to share.
        cached_sequences: if runner.model.is_bidirectional { 0 } else { options.cached_sequences },
        pages_per_block: options.block_size / PAGE_TOKENS,
        window: runner.cache.window,
        window_pages: 0,
        is_recurrent: runner.cache.is_recurrent,
        has_recurrent_draft: draft.is_some_and(|draft| draft.cache.is_recurrent),
        long_after: runner.model.long_after,
    }
}

pub(super) fn describe(placement: &Placement, threads: usize, kernels: Kernels) -> String {
    let layers_on = |device| placement.devices.iter().filter(|own| **own == device).count();
    let gpus = placement
        .gpus
        .iter()
        .map(|(device, gpu)| format!("{} layers on {device} ({})", layers_on(*device), gpu.name));
    let cpu = (layers_on(Device::Cpu) > 0).then(|| format!("{threads} threads, {} kernels", kernels.name()));
    let rank =
        placement.backends.rank.as_deref().map(|Rank { group, split, layers, nccl_devices, .. }| {
            let share = match (split, nccl_devices) {
                (Split::Layers, _) => format!("layers {} to {}", layers.start, layers.end - 1),
                (Split::Tensor, Some(_)) => "a part of each layer, through NCCL".into(),
                (Split::Tensor, None) => "a part of each layer".into(),
            };
            format!("rank {} of {} with {share}", group.rank, group.size)
        });
    gpus.chain(cpu).chain(rank).collect::<Vec<_>>().join(", ")
}
