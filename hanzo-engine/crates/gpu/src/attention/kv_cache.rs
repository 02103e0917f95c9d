//! The paged KV cache of one layer, and the kernel that writes to it.
//!
//! The cache is one buffer, laid out as `[blocks][kv_heads][keys, values][KV_BLOCK_SIZE][padded head_dim]`.

use cubecl::prelude::*;
use cubecl::server::Handle;
use hanzo_engine_cpu::CacheType;
use hanzo_engine_types::KV_BLOCK_SIZE;

use super::DeviceAttentionMetadata;
use crate::floats::{E4M3, F16, SmallFloat, narrow};
use crate::launch::{arg, cubes, units, words};
use crate::{Error, Gpu, bounds};

const UNITS: usize = 128;
/// The longest head for the tensor core kernel, which would run out of registers with a longer one.
const MAX_TENSOR_CORE_HEAD_DIM: usize = 256;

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
}

/// The keys and values of one layer, in blocks of `KV_BLOCK_SIZE` positions.
pub struct PagedKvCache {
    pub(super) head: HeadLayout,
    pub(super) kv_heads: usize,
    pub(super) uses_tensor_cores: bool,
    pub(super) buffer: Option<Handle>,
}

impl HeadLayout {
    /// The layout of `dim` elements, padded with zeros to a multiple of `multiple`.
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
        Self { small, dim, words: dim.next_multiple_of(multiple) / per_word, per_word }
    }
}

impl PagedKvCache {
    /// The size of one block.
    pub fn block_bytes(&self) -> usize {
        4 * 2 * KV_BLOCK_SIZE * self.kv_heads * self.head.words
    }

    /// The blocks, one after another. There is no buffer until the cache has been grown.
    pub fn buffer(&self) -> Option<&Handle> {
        self.buffer.as_ref()
    }

    /// The number of blocks that the buffer holds.
    pub fn num_blocks(&self) -> usize {
        self.buffer.as_ref().map_or(0, |buffer| 4 * words(buffer) / self.block_bytes())
    }
}

impl Gpu {
    /// A cache with no blocks yet.
    pub fn new_kv_cache(&self, kind: CacheType, kv_heads: usize, head_dim: usize) -> PagedKvCache {
        let uses_tensor_cores =
            self.has_tensor_cores() && kind != CacheType::F32 && head_dim <= MAX_TENSOR_CORE_HEAD_DIM;
        PagedKvCache {
            head: HeadLayout::new(kind, head_dim, if uses_tensor_cores { 64 } else { 16 }),
            kv_heads,
            uses_tensor_cores,
            buffer: None,
        }
    }

    /// Moves the cache to a buffer of `blocks` blocks. New blocks are zeros, because a masked value is still
    /// multiplied by its weight of zero, and must not be NaN.
    pub fn grow_kv_cache(&self, cache: &mut PagedKvCache, blocks: usize) -> Result<(), Error> {
        let len = blocks.saturating_mul(cache.block_bytes() / 4);
        self.grow_buffer(&mut cache.buffer, len)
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
        let metadata = metadata.buffer_for(cache);
        let buffer = cache.buffer.as_ref().expect("the cache has been grown");
        let count = words(keys) / cache.head.dim * cache.head.words;
        let [keys, values, metadata, buffer] = [keys, values, metadata, buffer].map(arg);
        // SAFETY: `bounds::write_kv_cache` showed that there is a key and a value for each KV head of each of
        // the metadata's tokens. The metadata starts with a slot for each token, and `buffer_for` showed that
        // the block of every slot is in the cache. Only units below `count` run, one for each word of those
        // keys, and they clamp the columns that they read to a head's length.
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
                cache.kv_heads,
                cache.head,
            )
        };
    }
}

/// The index of a key among all the cache's keys and values. Its value is `KV_BLOCK_SIZE` later.
#[cube]
pub(super) fn key_index(block: usize, kv_heads: usize, kv_head: usize, offset: usize) -> usize {
    (block * kv_heads + kv_head) * 2 * KV_BLOCK_SIZE + offset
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
    #[comptime] head: HeadLayout,
) {
    let index = CUBE_POS * UNITS + UNIT_POS as usize;
    if index < count {
        let (row, word) = (index / head.words, index % head.words);
        let slot = slot_mapping[row / kv_heads] as usize;
        let key = key_index(slot / KV_BLOCK_SIZE, kv_heads, row % kv_heads, slot % KV_BLOCK_SIZE);
        cache[key * head.words + word] = word_of(keys, row, word, head);
        cache[(key + KV_BLOCK_SIZE) * head.words + word] = word_of(values, row, word, head);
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
