//! Paged attention, with an online softmax as in FlashAttention, so the matrix of scores is never stored.
//!
//! The host describes a batch once, as [`AttentionMetadata`]: the slot mapping, the query tiles and the block
//! tables. For each layer, [`Gpu::write_kv_cache`] stores the new keys and values, and
//! [`Gpu::paged_attention`] launches *workers*. A worker is a warp in the `tensor_core` kernel, and a cube
//! in the `cooperative` and `portable` ones. The work is divided four ways:
//!
//! | Division | Is |
//! |---|---|
//! | tile | Up to 16 consecutive tokens of one sequence |
//! | KV head | The tile's *rows* for it are each token's query heads that share it |
//! | band | As many of those rows as one worker takes |
//! | split | A range of the context |
//!
//! The context is split, as in flash-decoding, only when there are too few rows to fill the GPU. Each worker
//! then writes a partial result with its softmax statistics, and a second kernel merges those.

mod choice;
mod compressed;
mod cooperative;
mod indexer;
mod kv_cache;
mod latent;
mod metadata;
mod portable;
mod row_lists;
mod tensor_core;
mod worker;

use choice::AttentionKernel;
pub(crate) use choice::AttentionVariant;
use cubecl::prelude::*;
use cubecl::server::Handle;
pub use kv_cache::PagedKvCache;
pub use latent::PagedLatentCache;
pub use metadata::{AttentionLayout, AttentionMetadata, DeviceAttentionMetadata};
pub use row_lists::{DeviceRowLists, RowListLayout, RowListTable};
use worker::{AttentionSizes, AttentionSizesLaunch, Work};

use crate::floats::{LOWEST, safe_tanh};
use crate::launch::{arg, cubes, units, words};
use crate::ptx::LANES;
use crate::{Gpu, bounds};

/// About as many workers as a large GPU runs at once.
const WANTED_WORKERS: usize = 2048;
const MAX_SPLITS: usize = 128;
const MERGE_UNITS: usize = 64;
/// The floats that follow a partial result: its highest score, and its sum of weights.
const STATISTICS: usize = 2;

/// The inputs of [`Gpu::paged_attention`].
#[derive(Clone, Copy)]
pub struct PagedAttentionArgs<'a> {
    /// `[tokens, query heads, head_dim]`.
    pub queries: &'a Handle,
    /// The tokens' positions, and their sequences' block tables.
    pub metadata: &'a DeviceAttentionMetadata,
    /// The factor of `query · key`.
    pub scale: f32,
    /// The sliding window: a token sees this many positions back, its own included.
    pub window: Option<usize>,
    /// Replaces each score with `cap × tanh(score / cap)`.
    pub soft_cap: Option<f32>,
    /// A logit for each query head, which joins the softmax's denominator but has no value.
    pub sinks: Option<&'a Handle>,
}

impl Gpu {
    /// Attention from the queries to the cache, which must already hold their own keys and values. The result
    /// has the shape of the queries.
    pub fn paged_attention(&self, cache: &PagedKvCache, args: PagedAttentionArgs) -> Handle {
        self.launch_attention(self.choose_attention(cache.head), cache, args, MAX_SPLITS)
    }

    fn launch_attention(
        &self,
        kernel: AttentionKernel,
        cache: &PagedKvCache,
        args: PagedAttentionArgs,
        max_splits: usize,
    ) -> Handle {
        let head = cache.head;
        let layout = args.metadata.host_metadata().layout();
        let group = bounds::paged_attention(
            layout.tokens,
            [cache.kv_heads, head.dim],
            words(args.queries),
            args.sinks.map(words),
            args.window,
        );
        let metadata = args.metadata.buffer_for(cache.blocks);
        let rows = words(args.queries) / head.dim;
        let bands = (layout.longest_tile * group).div_ceil(kernel.band_rows());
        let useful_splits = (WANTED_WORKERS / (layout.tiles * cache.kv_heads * bands))
            .min(layout.max_blocks / kernel.min_blocks_per_split());
        let splits = 1 << useful_splits.clamp(1, max_splits).ilog2();
        // Only the merge kernel knows of sinks.
        let is_partial = splits > 1 || args.sinks.is_some();
        let partial = self
            .empty(rows * if is_partial { splits * (head.value_dim + STATISTICS) } else { head.value_dim });
        for part in &cache.parts {
            let workers = layout.tiles * part.heads.len() * bands * splits;
            let sizes = AttentionSizesLaunch::new(
                layout.tokens,
                layout.tiles,
                part.heads.len(),
                part.heads.start,
                cache.kv_heads,
                group,
                bands,
                splits,
                args.window.unwrap_or(usize::MAX).min(bounds::MAX_POSITIONS),
                args.scale,
                args.soft_cap.unwrap_or(0.0),
            );
            let [queries, buffer, metadata, out] = [args.queries, &part.buffer, metadata, &partial].map(arg);
            // Takes the kernel, the workers and the units of a cube, and any last argument.
            macro_rules! launch {
                ($kernel:path, $workers:expr, $units:expr $(, $option:expr)?) => {{
                    let count = cubes(workers.div_ceil($workers));
                    // SAFETY: `bounds::paged_attention` showed that each of the metadata's tokens has `group`
                    // queries for each KV head, and that the window is not empty. Each block table covers
                    // every position up to its span's end, no worker reads a block beyond that, and
                    // `buffer_for` showed that all those blocks are in the cache, whole. `partial` has a
                    // result, or `splits` of them, for each query. A spare worker takes the last tile with no
                    // rows and no positions, so it reads only that tile's queries and writes nothing.
                    unsafe {
                        $kernel(&self.client, count, units($units), queries, buffer, metadata, out, sizes, head, is_partial $(, $option)?)
                    }
                }};
            }
            match kernel {
                AttentionKernel::Portable => {
                    launch!(portable::paged_attention::launch_unchecked, 1, portable::UNITS)
                }
                AttentionKernel::Cooperative(instruction) => {
                    launch!(
                        cooperative::cooperative_attention::launch_unchecked,
                        1,
                        instruction.units,
                        instruction
                    )
                }
                AttentionKernel::Ptx => {
                    // The bands of a tile read the same blocks, so they share a cube and its L1 cache.
                    let warps = if bands > 1 { 4 } else { 1 };
                    launch!(tensor_core::paged_attention::launch_unchecked, warps, warps * LANES)
                }
            }
        }
        if !is_partial {
            return partial;
        }
        let len = rows * head.value_dim;
        let sinks = args.sinks.unwrap_or(&partial);
        let out = self.empty(len);
        // SAFETY: `partial` has `splits` results, each with its statistics, for each of the `rows` queries,
        // and the kernel clamps the split that it reads. `out` has `len` values, and only units below `len`
        // run. The sinks are read only if there are any, and `bounds::paged_attention` showed that each query
        // head has one.
        unsafe {
            merge_splits::launch_unchecked(
                &self.client,
                cubes(len.div_ceil(MERGE_UNITS)),
                units(MERGE_UNITS),
                arg(&partial),
                arg(sinks),
                arg(&out),
                len,
                cache.kv_heads * group,
                splits,
                head.value_dim,
                args.sinks.is_some(),
            );
        }
        out
    }
}

/// Applies the soft cap, unless it is zero.
#[cube]
fn capped(score: f32, cap: f32) -> f32 {
    let mut result = score;
    if cap > 0.0 {
        result = cap * safe_tanh(score / cap);
    }
    result
}

/// Returns where a row's weighted sums go in `out`, and the factor that normalizes them.
///
/// A partial result is left unnormalized, and the one unit for which `is_leader` is true writes its
/// statistics.
#[cube]
fn finish(
    out: &mut [f32],
    sizes: AttentionSizes,
    work: Work,
    row: usize,
    highest: f32,
    total: f32,
    is_leader: bool,
    #[comptime] dim: usize,
    #[comptime] is_partial: bool,
) -> (usize, f32) {
    let (mut start, mut scale) = (work.query(sizes, row) * dim, 1.0f32);
    if is_partial {
        start = (work.query(sizes, row) * sizes.splits + work.split) * (dim + STATISTICS);
        if is_leader {
            out[start + dim] = highest;
            out[start + dim + 1] = total;
        }
    } else {
        scale = 1.0 / total;
    }
    (start, scale)
}

/// Merges the partial results of each row's splits, and its sink. A unit computes one output value.
#[cube(launch_unchecked)]
fn merge_splits(
    partial: &[f32],
    sinks: &[f32],
    out: &mut [f32],
    len: usize,
    heads: usize,
    splits: usize,
    #[comptime] dim: usize,
    #[comptime] has_sinks: bool,
) {
    const READ_AT_ONCE: usize = 16;
    let index = CUBE_POS * MERGE_UNITS + UNIT_POS as usize;
    if index < len {
        let (mut highest, mut total, mut sum) = (LOWEST.runtime(), 0.0f32, 0.0f32);
        if has_sinks {
            highest = sinks[index / dim % heads];
            total = 1.0;
        }
        for first in range_stepped(0usize, splits, READ_AT_ONCE) {
            let mut read = Array::<f32>::new(comptime![3 * READ_AT_ONCE]);
            let before = highest;
            #[unroll]
            for part in 0..READ_AT_ONCE {
                let start = (index / dim * splits + min(first + part, splits - 1)) * (dim + STATISTICS);
                read[3 * part] = partial[start + dim];
                read[3 * part + 1] = partial[start + dim + 1];
                read[3 * part + 2] = partial[start + index % dim];
                highest = max(highest, read[3 * part]);
            }
            let rescale = max(before - highest, -100.0).exp();
            total *= rescale;
            sum *= rescale;
            #[unroll]
            for part in 0..READ_AT_ONCE {
                let weight = select(first + part < splits, max(read[3 * part] - highest, -100.0).exp(), 0.0);
                total += weight * read[3 * part + 1];
                sum += weight * read[3 * part + 2];
            }
        }
        out[index] = sum / total;
    }
}
