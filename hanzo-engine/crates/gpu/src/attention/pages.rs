//! One layer's cache: for each page and head, the keys of its positions and then their values.

use cubecl::prelude::*;
use cubecl::server::Handle;
use hanzo_engine_cpu::CacheType;
use hanzo_engine_types::KV_BLOCK_SIZE;

use super::DeviceAttentionMetadata;
use crate::device::{arg, cubes, units, words};
use crate::floats::{E4M3, F16, Small, narrow};
use crate::{Error, Gpu, bounds};

const UNITS: usize = 128;
/// With longer heads, the matrix-unit kernel would run out of registers.
const MAX_WARP_DIM: usize = 256;

/// The shape of a key or a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Head {
    /// `None` for F32.
    pub small: Option<Small>,
    pub dim: usize,
    /// With its padding.
    pub words: usize,
    pub per_word: usize,
}

/// A layer's keys and values.
pub struct PagedKvCache {
    pub(super) head: Head,
    pub(super) heads: usize,
    pub(super) uses_matrix_units: bool,
    pub(super) buffer: Option<Handle>,
}

impl Head {
    pub fn new(kind: CacheType, dim: usize, multiple: usize) -> Self {
        let small = match kind {
            CacheType::F32 => None,
            CacheType::F16 => Some(F16),
            CacheType::F8E4M3 => Some(E4M3),
            CacheType::Q8 => unreachable!("a model that asks for this is not put on a GPU"),
        };
        let per_word = 4 / kind.bytes();
        Self { small, dim, words: dim.next_multiple_of(multiple) / per_word, per_word }
    }
}

impl PagedKvCache {
    /// The memory of a page.
    pub fn block_bytes(&self) -> usize {
        4 * 2 * KV_BLOCK_SIZE * self.heads * self.head.words
    }

    /// Its entries, one after another. There is none until it has grown.
    pub fn buffer(&self) -> Option<&Handle> {
        self.buffer.as_ref()
    }

    /// How many pages it has room for now.
    pub fn num_blocks(&self) -> usize {
        self.buffer.as_ref().map_or(0, |buffer| 4 * words(buffer) / self.block_bytes())
    }
}

impl Gpu {
    /// An empty cache.
    pub fn new_kv_cache(&self, kind: CacheType, heads: usize, dim: usize) -> PagedKvCache {
        let uses_matrix_units = self.has_tensor_cores() && kind != CacheType::F32 && dim <= MAX_WARP_DIM;
        PagedKvCache {
            head: Head::new(kind, dim, if uses_matrix_units { 64 } else { 16 }),
            heads,
            uses_matrix_units,
            buffer: None,
        }
    }

    /// Moves the cache to a buffer of `pages` pages. New ones are zeros, since masked values are still multiplied.
    pub fn grow_kv_cache(&self, cache: &mut PagedKvCache, pages: usize) -> Result<(), Error> {
        let len = pages.saturating_mul(cache.block_bytes() / 4);
        self.extend(&mut cache.buffer, len)
    }

    /// Moves a buffer's words to the start of one of `len`, which ends with zeros.
    pub(crate) fn extend(&self, buffer: &mut Option<Handle>, len: usize) -> Result<(), Error> {
        bounds::growth(buffer.as_ref().map_or(0, words), len);
        let new = self.keep(|| self.empty(len))?;
        let (old, kept) = buffer.take().map_or_else(|| (self.empty(1), 0), |old| (old.clone(), words(&old)));
        // SAFETY: `old` has at least `kept` words and `new` has `len`, which `bounds::growth` showed is no
        // fewer. A unit reads its own index only below `kept`, and writes it only below `len`.
        unsafe {
            extend::launch_unchecked(
                &self.client,
                cubes(len.div_ceil(UNITS)),
                units(UNITS),
                arg(&old),
                arg(&new),
                kept,
                len,
            )
        };
        *buffer = Some(new);
        Ok(())
    }

    /// Stores a row of keys and of values for each token of a table of spans. Panics unless the cache has their pages.
    pub fn write_kv_cache(
        &self,
        cache: &PagedKvCache,
        table: &DeviceAttentionMetadata,
        [keys, values]: [&Handle; 2],
    ) {
        let tokens = table.host_metadata().layout().tokens;
        bounds::cache_write(tokens, [cache.heads, cache.head.dim], words(keys), words(values));
        let table = table.buffer_for(cache);
        let buffer = cache.buffer.as_ref().expect("the cache has been grown");
        let count = words(keys) / cache.head.dim * cache.head.words;
        let [keys, values, table, buffer] = [keys, values, table, buffer].map(arg);
        // SAFETY: `bounds::cache_write` showed that there is a key and a value for each head of each of the
        // table's tokens. The table starts with a slot for each token, and `buffer_for` showed that the page
        // of every slot is in the cache. Only units below `count` run, one for each word of those keys, and
        // they clamp the columns that they read to a head's length.
        unsafe {
            write::launch_unchecked(
                &self.client,
                cubes(count.div_ceil(UNITS)),
                units(UNITS),
                keys,
                values,
                table,
                buffer,
                count,
                cache.heads,
                cache.head,
            )
        };
    }
}

/// Which key this is, among all the keys and values. Its value is `PAGE_TOKENS` later.
#[cube]
pub(super) fn key_index(page: usize, heads: usize, head: usize, offset: usize) -> usize {
    (page * heads + head) * 2 * KV_BLOCK_SIZE + offset
}

#[cube(launch_unchecked)]
fn extend(old: &[u32], new: &mut [u32], kept: usize, len: usize) {
    let index = CUBE_POS * UNITS + UNIT_POS as usize;
    if index < kept {
        new[index] = old[index];
    } else if index < len {
        new[index] = 0;
    }
}

#[cube(launch_unchecked)]
pub(crate) fn write(
    keys: &[f32],
    values: &[f32],
    slots: &[u32],
    cache: &mut [u32],
    count: usize,
    heads: usize,
    #[comptime] head: Head,
) {
    let index = CUBE_POS * UNITS + UNIT_POS as usize;
    if index < count {
        let (row, word) = (index / head.words, index % head.words);
        let slot = slots[row / heads] as usize;
        let key = key_index(slot / KV_BLOCK_SIZE, heads, row % heads, slot % KV_BLOCK_SIZE);
        cache[key * head.words + word] = word_of(keys, row, word, head);
        cache[(key + KV_BLOCK_SIZE) * head.words + word] = word_of(values, row, word, head);
    }
}

#[cube]
pub(super) fn word_of(x: &[f32], row: usize, word: usize, #[comptime] head: Head) -> u32 {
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
