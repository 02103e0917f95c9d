//! The KV cache of a whole model: the memory behind the scheduler's block tables.
//!
//! The scheduler decides which blocks each sequence owns, and never touches their contents. This module owns the
//! contents, and knows nothing of sequences. Each layer declares what it stores with a [`CacheSpec`], and gets its
//! own storage on its own device. A block or slot number means the same in every layer that uses its pool, so one
//! block table serves them all.
//!
//! Hybrid models need three pools, because their entries are freed at different times:
//!
//! | Pool | Used by | An entry holds | A sequence needs |
//! |---|---|---|---|
//! | `blocks` | Full and latent attention | `KV_BLOCK_SIZE` positions | Blocks for all its positions |
//! | `window_blocks` | Sliding-window attention | `KV_BLOCK_SIZE` positions | Only the blocks inside the window |
//! | `state_slots` | Recurrent layers | One recurrent state | One slot, whatever its length |
//!
//! Nothing is allocated up front. Before each batch the model runner calls [`ModelCache::grow`] with the number of
//! entries in use, so memory follows the load until it reaches [`ModelCache::capacity`].

use hanzo_engine_backend::{
    Backend, Backends, CacheStore, CrossAttentionKv, KvCache, LatentCache, StateSlots,
};
use hanzo_engine_core::batch::{CacheEntries, CacheSizes};
use hanzo_engine_core::multimodal::Digest;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::CacheType;

use crate::row_cache::{RowCache, RowCacheSpec};

/// What one layer stores between forward passes.
#[derive(Clone, Debug)]
pub enum CacheSpec {
    /// A key and a value per position and KV head. `window` is the size of the sliding window, if there is one.
    Attention { kv_heads: usize, head_dim: usize, window: Option<usize> },
    /// Latent attention (MLA): one cache for each of these widths, with one row per position.
    Latent(Vec<usize>),
    /// Compressed attention: several caches of rows, some with a sliding window and some with few rows for a block.
    Rows(Vec<RowCacheSpec>),
    /// One state for each of these lengths per sequence, such as a convolution state and an SSM state.
    Recurrent(Vec<usize>),
    /// The keys and values of the images that are being attended to. They are not paged.
    CrossAttention,
    /// Nothing, because the layer reads an earlier layer's KV cache.
    Shared,
    /// Nothing, because the layer treats each token alone.
    Stateless,
}

impl CacheSpec {
    /// The longest sliding window among the layer's caches.
    fn window(&self) -> Option<usize> {
        match self {
            Self::Attention { window, .. } => *window,
            Self::Rows(specs) => specs.iter().filter_map(|spec| spec.window).max(),
            _ => None,
        }
    }
}

/// The storage of one layer.
enum LayerCache {
    FullAttention(Box<dyn KvCache>),
    SlidingWindow(Box<dyn KvCache>),
    Latent(Vec<Box<dyn LatentCache>>),
    Rows(Vec<RowCache>),
    Recurrent(Vec<Box<dyn StateSlots>>),
    /// Keyed by the digest of the images, from the least to the most recently used.
    CrossAttention(Vec<(Digest, CrossAttentionKv)>),
    /// The layer stores nothing of its own, or runs on another rank.
    Empty,
}

impl LayerCache {
    fn new(backend: &dyn Backend, spec: &CacheSpec, cache_type: CacheType, use_window_pool: bool) -> Self {
        match spec {
            &CacheSpec::Attention { kv_heads, head_dim, window } => {
                let cache = backend.new_kv_cache(cache_type, kv_heads, head_dim);
                if window.is_some() && use_window_pool {
                    Self::SlidingWindow(cache)
                } else {
                    Self::FullAttention(cache)
                }
            }
            CacheSpec::Latent(widths) => Self::Latent(
                widths.iter().map(|&width| backend.new_latent_cache(cache_type, width)).collect(),
            ),
            CacheSpec::Rows(specs) => Self::Rows(
                specs.iter().map(|&spec| RowCache::new(backend, spec, cache_type, use_window_pool)).collect(),
            ),
            CacheSpec::Recurrent(state_lens) => {
                Self::Recurrent(state_lens.iter().map(|&len| backend.new_state_slots(len)).collect())
            }
            CacheSpec::CrossAttention => Self::CrossAttention(Vec::new()),
            CacheSpec::Shared | CacheSpec::Stateless => Self::Empty,
        }
    }

    /// The layer's stores that the scheduler allocates from, each with the pool that numbers its entries.
    fn stores(&mut self) -> Vec<(Pool, &mut dyn CacheStore)> {
        match self {
            Self::FullAttention(cache) => vec![(Pool::Blocks, &mut **cache)],
            Self::SlidingWindow(cache) => vec![(Pool::WindowBlocks, &mut **cache)],
            Self::Latent(caches) => {
                caches.iter_mut().map(|cache| (Pool::Blocks, &mut **cache as _)).collect()
            }
            Self::Rows(caches) => {
                let pool_of =
                    |cache: &RowCache| if cache.uses_window_pool { Pool::WindowBlocks } else { Pool::Blocks };
                caches.iter_mut().map(|cache| (pool_of(cache), cache as _)).collect()
            }
            Self::Recurrent(states) => {
                states.iter_mut().map(|slots| (Pool::StateSlots, &mut **slots as _)).collect()
            }
            Self::CrossAttention(_) | Self::Empty => Vec::new(),
        }
    }
}

/// One of the scheduler's three pools.
#[derive(Clone, Copy)]
enum Pool {
    Blocks,
    WindowBlocks,
    StateSlots,
}

impl Pool {
    fn size(self, mut sizes: CacheSizes) -> usize {
        *self.size_mut(&mut sizes)
    }

    fn size_mut(self, sizes: &mut CacheSizes) -> &mut usize {
        match self {
            Self::Blocks => &mut sizes.blocks,
            Self::WindowBlocks => &mut sizes.window_blocks,
            Self::StateSlots => &mut sizes.state_slots,
        }
    }

    fn entries(self, entries: &CacheEntries) -> &[u32] {
        match self {
            Self::Blocks => &entries.blocks,
            Self::WindowBlocks => &entries.window_blocks,
            Self::StateSlots => &entries.state_slots,
        }
    }
}

/// The caches of all of a model's layers.
pub struct ModelCache {
    layers: Vec<LayerCache>,
    /// The longest window among the layers that use the `window_blocks` pool. `None` if no layer does.
    pub sliding_window: Option<usize>,
    /// Whether any layer uses the `state_slots` pool.
    pub is_recurrent: bool,
    /// The most entries that each pool may grow to.
    pub capacity: CacheSizes,
    /// The entries of each pool that every layer has allocated so far.
    allocated: CacheSizes,
    /// For each layer, the bytes that one entry of each pool takes in that layer.
    pub entry_bytes: Vec<CacheSizes>,
    /// A second cache with the same block tables, for X-LoRA, which runs each batch through the model twice.
    pub second_pass: Option<Box<Self>>,
    /// For tests: growing a pool past this many entries fails, as if the machine were out of memory.
    pub fails_beyond: Option<usize>,
}

impl ModelCache {
    /// Creates an empty cache for layers with these `specs`.
    ///
    /// Without `use_window_pool`, sliding-window layers keep the blocks of all positions, like full-attention layers.
    pub fn new(
        backends: &Backends,
        specs: &[CacheSpec],
        cache_type: CacheType,
        use_window_pool: bool,
    ) -> Self {
        let mut layers = Vec::new();
        let mut entry_bytes = Vec::new();
        let mut capacity =
            CacheSizes { blocks: usize::MAX, window_blocks: usize::MAX, state_slots: usize::MAX };
        for (index, spec) in specs.iter().enumerate() {
            let mut layer = if backends.has_layer(index) {
                LayerCache::new(&**backends.for_layer(index), spec, cache_type, use_window_pool)
            } else {
                LayerCache::Empty
            };
            let mut layer_bytes = CacheSizes::default();
            for (pool, store) in layer.stores() {
                *pool.size_mut(&mut layer_bytes) += store.entry_bytes();
                *pool.size_mut(&mut capacity) = pool.size(capacity).min(store.max_entries());
            }
            layers.push(layer);
            entry_bytes.push(layer_bytes);
        }

        // These two cover the layers of other ranks too, since one scheduler allocates for all ranks.
        let windows = specs.iter().filter_map(CacheSpec::window).filter(|_| use_window_pool);
        let is_recurrent = specs.iter().any(|spec| matches!(spec, CacheSpec::Recurrent(_)));
        Self {
            layers,
            sliding_window: windows.max(),
            is_recurrent,
            capacity,
            allocated: CacheSizes::default(),
            entry_bytes,
            second_pass: None,
            fails_beyond: None,
        }
    }

    /// Attaches an identical cache for X-LoRA's other pass, which doubles the size of every entry.
    pub fn with_second_pass(self, second_pass: Self) -> Self {
        let entry_bytes = self.entry_bytes.iter().map(|&bytes| CacheSizes::sum([bytes; 2])).collect();
        Self { entry_bytes, second_pass: Some(Box::new(second_pass)), ..self }
    }

    /// Makes every layer hold at least `needed` entries of each pool.
    ///
    /// Calls `on_move` if existing entries move to a new address, which invalidates CUDA graphs. If memory runs out,
    /// this lowers the pool's [`capacity`](Self::capacity), so that the scheduler can retry with less.
    pub fn grow(&mut self, needed: CacheSizes, mut on_move: impl FnMut()) -> Result<()> {
        if fits_within(needed, self.allocated) {
            return Ok(());
        }
        if !fits_within(needed, self.capacity) {
            return Err(Error::OutOfMemory("the cache could not grow so far before".into()));
        }
        for (pool, store) in all_stores(&mut self.layers, &mut self.second_pass) {
            let count = pool.size(needed);
            let capacity = pool.size_mut(&mut self.capacity);
            let mut outcome = store.grow(count, *capacity);
            if self.fails_beyond.is_some_and(|limit| count > limit) {
                outcome = Err(Error::OutOfMemory("the test allows no more".into()));
            }
            match outcome {
                Ok(true) => on_move(),
                Ok(false) => {}
                Err(error) => {
                    *capacity = capacity_after_failure(*capacity, pool.size(self.allocated), count);
                    return Err(error);
                }
            }
        }
        self.allocated = self.allocated.zip_with(needed, usize::max);
        Ok(())
    }

    /// The paged KV cache of an attention layer.
    pub fn kv_cache(&mut self, layer: usize) -> &mut dyn KvCache {
        match &mut self.layers[layer] {
            LayerCache::FullAttention(cache) | LayerCache::SlidingWindow(cache) => &mut **cache,
            _ => unreachable!("layer {layer} did not declare a KV cache"),
        }
    }

    /// The cache for width number `index` of a layer's [`CacheSpec::Latent`].
    pub fn latent_cache(&mut self, layer: usize, index: usize) -> &mut dyn LatentCache {
        match &mut self.layers[layer] {
            LayerCache::Latent(caches) => &mut *caches[index],
            _ => unreachable!("layer {layer} did not declare a latent cache"),
        }
    }

    /// Cache number `index` of a layer's [`CacheSpec::Rows`]. Its rows are numbered `block × rows_per_block + offset`.
    pub fn row_cache(&mut self, layer: usize, index: usize) -> &mut dyn LatentCache {
        match &mut self.layers[layer] {
            LayerCache::Rows(caches) => &mut *caches[index].rows,
            _ => unreachable!("layer {layer} did not declare caches of rows"),
        }
    }

    /// The slots for state number `index` of a layer's [`CacheSpec::Recurrent`].
    pub fn state_slots(&mut self, layer: usize, index: usize) -> &mut dyn StateSlots {
        match &mut self.layers[layer] {
            LayerCache::Recurrent(states) => &mut *states[index],
            _ => unreachable!("layer {layer} did not declare a recurrent state"),
        }
    }

    /// The cached keys and values of a cross-attention layer, which that layer itself fills and evicts.
    pub fn cross_attention_kv(&mut self, layer: usize) -> &mut Vec<(Digest, CrossAttentionKv)> {
        match &mut self.layers[layer] {
            LayerCache::CrossAttention(entries) => entries,
            _ => unreachable!("layer {layer} did not declare cross-attention"),
        }
    }

    /// The bytes that `entries` take in all layers together.
    pub fn byte_size(&self, entries: &CacheEntries) -> usize {
        let counts = CacheSizes {
            blocks: entries.blocks.len(),
            window_blocks: entries.window_blocks.len(),
            state_slots: entries.state_slots.len(),
        };
        let bytes_per_entry = CacheSizes::sum(self.entry_bytes.iter().copied());
        counts.total_bytes(bytes_per_entry) as usize
    }

    /// Copies `entries` between the cache and a host buffer of [`byte_size`](Self::byte_size) bytes.
    ///
    /// `copy` is called for each entry of each store, with that entry's slice of `bytes`, and chooses the direction.
    /// The order of the calls is the file layout of the disk prefix cache.
    pub fn transfer(
        &mut self,
        entries: &CacheEntries,
        bytes: &mut [u8],
        copy: impl Fn(&mut dyn CacheStore, u32, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let mut offset = 0;
        for (pool, store) in all_stores(&mut self.layers, &mut self.second_pass) {
            let entry_bytes = store.entry_bytes();
            for &index in pool.entries(entries) {
                copy(store, index, &mut bytes[offset..][..entry_bytes])?;
                offset += entry_bytes;
            }
        }
        Ok(())
    }
}

/// The stores of `layers`, and then those of the second pass.
fn all_stores<'a>(
    layers: &'a mut [LayerCache],
    second_pass: &'a mut Option<Box<ModelCache>>,
) -> impl Iterator<Item = (Pool, &'a mut dyn CacheStore)> {
    let second_pass_layers = second_pass.iter_mut().flat_map(|cache| &mut cache.layers);
    layers.iter_mut().chain(second_pass_layers).flat_map(LayerCache::stores)
}

fn fits_within(sizes: CacheSizes, limits: CacheSizes) -> bool {
    sizes.zip_with(limits, usize::max) == limits
}

/// The new capacity of a pool that has `allocated` entries, and failed to grow to `needed`.
///
/// A GPU allocates more than it is asked for, up to the capacity, so the first retry is for exactly `needed`. If
/// that fails too, each further failure halves the distance to what is already allocated.
fn capacity_after_failure(capacity: usize, allocated: usize, needed: usize) -> usize {
    let lowered = if needed < capacity { needed } else { allocated.midpoint(needed) };
    lowered.max(allocated)
}
