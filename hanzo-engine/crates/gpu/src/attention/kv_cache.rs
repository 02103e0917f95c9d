//! The paged KV cache of one layer, and the kernels that write to it and move it.
//!
//! A buffer is laid out as `[blocks][kv_heads][keys, values][KV_BLOCK_SIZE][padded head_dim]`. A cache that is
//! too large for one buffer is cut into *parts*, each with some of the KV heads, and kernels run on each part.

use std::ops::Range;

use cubecl::prelude::*;
use cubecl::server::Handle;
use hanzo_engine_cpu::CacheType;
use hanzo_engine_types::KV_BLOCK_SIZE;

use super::{DeviceAttentionMetadata, tensor_core};
use crate::failures::Persistent;
use crate::floats::{E4M3, F16, SmallFloat, narrow};
use crate::launch::{arg, cubes, units, words};
use crate::{Error, Gpu, bounds};

const UNITS: usize = 128;

/// How one head's key or value is packed into words.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct HeadLayout {
    /// The element type, or `None` for F32.
    pub small: Option<SmallFloat>,
    pub dim: usize,
    /// The length in words, padding included.
    pub words: usize,
    /// The number of elements in a word.
    pub per_word: usize,
    /// How many rows after its key a value is. In a latent cache it is zero, as a value is part of its key.
    pub values_at: usize,
    /// The number of elements in a value.
    pub value_dim: usize,
}

/// The keys and values of one layer, in blocks of `KV_BLOCK_SIZE` positions.
pub struct PagedKvCache {
    pub(super) head: HeadLayout,
    pub(super) kv_heads: usize,
    pub(super) blocks: usize,
    /// Empty until the cache has been grown.
    pub(super) parts: Vec<CachePart>,
}

/// All the blocks of some KV heads.
pub(super) struct CachePart {
    pub heads: Range<usize>,
    pub buffer: Persistent,
}

impl HeadLayout {
    /// The layout of keys and values of `dim` elements, padded with zeros to a multiple of `multiple`.
    pub fn new(kind: CacheType, dim: usize, multiple: usize) -> Self {
        let small = match kind {
            CacheType::F32 => None,
            CacheType::F16 => Some(F16),
            CacheType::F8E4M3 => Some(E4M3),
            CacheType::Q8 | CacheType::Q4 => {
                unreachable!("a model with a {kind:?} cache is never placed on a GPU")
            }
        };
        let per_word = 32 / kind.bits();
        let words = dim.next_multiple_of(multiple) / per_word;
        Self { small, dim, words, per_word, values_at: KV_BLOCK_SIZE, value_dim: dim }
    }

    pub fn padded_dim(self) -> usize {
        self.words * self.per_word
    }

    /// The words that one head has in a block.
    fn block_words(self) -> usize {
        (KV_BLOCK_SIZE + self.values_at) * self.words
    }
}

impl PagedKvCache {
    pub(super) fn new(head: HeadLayout, kv_heads: usize) -> Self {
        Self { head, kv_heads, blocks: 0, parts: Vec::new() }
    }

    /// The size of one block.
    pub fn block_bytes(&self) -> usize {
        self.kv_heads * self.head_block_bytes()
    }

    /// The size of one head's share of a block. All of a head's blocks must fit in one buffer.
    pub fn head_block_bytes(&self) -> usize {
        4 * self.head.block_words()
    }

    /// The buffers. Each has an equal share for every block, and a block is its shares one after another.
    pub fn buffers(&self) -> impl Iterator<Item = &Handle> {
        self.parts.iter().map(|part| &*part.buffer)
    }

    /// The number of blocks that the buffers hold.
    pub fn num_blocks(&self) -> usize {
        self.blocks
    }
}

impl Gpu {
    /// A cache with no blocks yet.
    pub fn new_kv_cache(&self, kind: CacheType, kv_heads: usize, head_dim: usize) -> PagedKvCache {
        let head = HeadLayout::new(kind, head_dim, 16);
        if self.features.ptx.is_some() && tensor_core::supports(head.small, head_dim) {
            return PagedKvCache::new(HeadLayout::new(kind, head_dim, tensor_core::DIM_CHUNK), kv_heads);
        }
        PagedKvCache::new(head, kv_heads)
    }

    /// Moves the cache to buffers of `blocks` blocks. New blocks are zeros, because a masked value is still
    /// multiplied by its weight of zero, and must not be NaN. After a failure the cache is as it was.
    pub fn grow_kv_cache(&self, cache: &mut PagedKvCache, blocks: usize) -> Result<(), Error> {
        let head_words = blocks.saturating_mul(cache.head.block_words());
        bounds::growth(cache.blocks * cache.head.block_words(), head_words);
        let heads_per_part = (self.buffer_limit / 4 / head_words).max(1);
        let mut parts = Vec::new();
        for first in (0..cache.kv_heads).step_by(heads_per_part) {
            let heads = first..cache.kv_heads.min(first + heads_per_part);
            let part = CachePart { buffer: self.zeros(heads.len() * head_words)?, heads };
            for old in &cache.parts {
                self.copy_shared_heads(old, &part, cache.blocks, cache.head.block_words());
            }
            parts.push(part);
        }
        cache.parts = parts;
        cache.blocks = blocks;
        Ok(())
    }

    /// Copies the first `blocks` blocks of the heads that are in both parts. A head has `block_words` in each.
    fn copy_shared_heads(&self, from: &CachePart, to: &CachePart, blocks: usize, block_words: usize) {
        let heads = from.heads.start.max(to.heads.start)..from.heads.end.min(to.heads.end);
        if heads.is_empty() {
            return;
        }
        let run = heads.len() * block_words;
        let [from_start, to_start] = [from, to].map(|part| (heads.start - part.heads.start) * block_words);
        let [from_stride, to_stride] = [from, to].map(|part| part.heads.len() * block_words);
        // SAFETY: each part has at least `blocks` blocks of its stride, and `heads` is among its heads, so each
        // run is inside its block. Only units below `blocks × run` run, each copying one word of those.
        unsafe {
            copy_runs::launch_unchecked(
                &self.client,
                cubes((blocks * run).div_ceil(UNITS)),
                units(UNITS),
                arg(&from.buffer),
                arg(&to.buffer),
                blocks * run,
                run,
                from_start,
                from_stride,
                to_start,
                to_stride,
            )
        };
    }

    /// Stores the keys and values, each `[tokens, kv_heads, head_dim]`, where the metadata's slot mapping
    /// says. Panics unless the cache has those blocks.
    pub fn write_kv_cache(
        &self,
        cache: &PagedKvCache,
        metadata: &DeviceAttentionMetadata,
        [keys, values]: [&Handle; 2],
    ) {
        let tokens = metadata.host_metadata().layout().tokens;
        bounds::write_kv_cache(tokens, [cache.kv_heads, cache.head.dim], words(keys), words(values));
        let metadata = metadata.buffer_for(cache.blocks);
        for part in &cache.parts {
            let count = tokens * part.heads.len() * cache.head.words;
            let [keys, values, metadata, buffer] = [keys, values, metadata, &part.buffer].map(arg);
            // SAFETY: `bounds::write_kv_cache` showed that there is a key and a value for each KV head of each
            // of the metadata's tokens. The metadata starts with a slot for each token, and `buffer_for` showed
            // that the block of every slot is in the cache. Only units below `count` run, one for each word of
            // this part's keys, and they clamp the columns that they read to a head's length.
            unsafe {
                write_kv_cache::launch_unchecked(
                    &self.client,
                    cubes(count.div_ceil(UNITS)),
                    units(UNITS),
                    keys,
                    values,
                    metadata,
                    buffer,
                    count,
                    part.heads.len(),
                    part.heads.start,
                    cache.kv_heads,
                    cache.head,
                )
            };
        }
    }
}

/// The index of a key among all the keys and values of a part that has `kv_heads` heads.
#[cube]
pub(super) fn key_index(
    block: usize,
    kv_heads: usize,
    kv_head: usize,
    offset: usize,
    #[comptime] head: HeadLayout,
) -> usize {
    (block * kv_heads + kv_head) * comptime![KV_BLOCK_SIZE + head.values_at] + offset
}

#[cube(launch_unchecked)]
fn copy_runs(
    from: &[u32],
    to: &mut [u32],
    count: usize,
    run: usize,
    from_start: usize,
    from_stride: usize,
    to_start: usize,
    to_stride: usize,
) {
    let index = CUBE_POS * UNITS + UNIT_POS as usize;
    if index < count {
        let (block, word) = (index / run, index % run);
        to[to_start + block * to_stride + word] = from[from_start + block * from_stride + word];
    }
}

/// A unit writes one word of a key, and the same word of its value.
#[cube(launch_unchecked)]
fn write_kv_cache(
    keys: &[f32],
    values: &[f32],
    slot_mapping: &[u32],
    cache: &mut [u32],
    count: usize,
    kv_heads: usize,
    first_kv_head: usize,
    all_kv_heads: usize,
    #[comptime] head: HeadLayout,
) {
    let index = CUBE_POS * UNITS + UNIT_POS as usize;
    if index < count {
        let word = index % head.words;
        let kv_head = index / head.words % kv_heads;
        let token = index / head.words / kv_heads;
        let row = token * all_kv_heads + first_kv_head + kv_head;
        let slot = slot_mapping[token] as usize;
        let key = key_index(slot / KV_BLOCK_SIZE, kv_heads, kv_head, slot % KV_BLOCK_SIZE, head);
        cache[key * head.words + word] = word_of(keys, row, word, head);
        if comptime![head.values_at > 0] {
            cache[(key + head.values_at) * head.words + word] = word_of(values, row, word, head);
        }
    }
}

/// Converts and packs the elements of row `row` of `x` that make up word number `word`.
#[cube]
pub(super) fn word_of(x: &[f32], row: usize, word: usize, #[comptime] head: HeadLayout) -> u32 {
    let mut packed = 0u32;
    #[unroll]
    for part in 0..head.per_word {
        let at = word * head.per_word + part;
        let value = select(at < head.dim, x[row * head.dim + min(at, head.dim - 1)], 0.0);
        let bits = if comptime![head.small.is_some()] {
            narrow(value, comptime![head.small.unwrap_or(F16)])
        } else {
            u32::reinterpret(value)
        };
        packed |= bits << comptime![(32 * part / head.per_word) as u32];
    }
    packed
}
