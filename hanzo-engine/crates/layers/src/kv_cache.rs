//! What a model's layers remember between steps.

use hanzo_engine_backend::{Backends, CacheStore, CrossAttentionKv, KvCache, LatentCache, StateSlots};
use hanzo_engine_core::batch::{CacheEntries, CacheSizes};
use hanzo_engine_core::multimodal::Digest;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::CacheType;

/// What one layer needs to remember.
#[derive(Clone, Debug)]
pub enum CacheSpec {
    /// A key and a value for each position and head.
    Attention { kv_heads: usize, head_dim: usize, window: Option<usize> },
    /// For each position, a row of each of these widths.
    Latent(Vec<usize>),
    /// For each sequence, a state of each of these lengths.
    Recurrent(Vec<usize>),
    /// For each set of images that is being looked at, their keys and values.
    CrossAttention,
    /// It reads another layer's.
    Shared,
}

enum State {
    Attention(Box<dyn KvCache>),
    Window(Box<dyn KvCache>),
    Latent(Vec<Box<dyn LatentCache>>),
    Recurrent(Vec<Box<dyn StateSlots>>),
    /// The last to be used comes last.
    Cross(Vec<(Digest, CrossAttentionKv)>),
}

/// All the layers' state. The number of a page or a slot means the same in each.
pub struct ModelCache {
    layers: Vec<State>,
    /// The longest window of the layers that give their old pages back.
    pub sliding_window: Option<usize>,
    pub is_recurrent: bool,
    /// The most entries that it may grow to.
    pub capacity: CacheSizes,
    /// The entries that every layer has room for.
    grown: CacheSizes,
    /// Stands in for a machine that runs out of memory beyond this many pages.
    pub fails_beyond: Option<usize>,
    /// The memory that an entry takes in each layer.
    pub entry_bytes: Vec<CacheSizes>,
    /// For a model that goes through each step twice. Its entries have the same numbers.
    pub second_pass: Option<Box<Self>>,
}

impl State {
    fn stores(&mut self) -> Vec<&mut dyn CacheStore> {
        match self {
            Self::Attention(store) | Self::Window(store) => vec![&mut **store],
            Self::Latent(stores) => stores.iter_mut().map(|store| &mut **store as _).collect(),
            Self::Recurrent(stores) => stores.iter_mut().map(|store| &mut **store as _).collect(),
            Self::Cross(_) => Vec::new(),
        }
    }

    fn share<'a>(&self, all: &'a mut CacheSizes) -> &'a mut usize {
        match self {
            Self::Attention(_) | Self::Latent(_) | Self::Cross(_) => &mut all.blocks,
            Self::Window(_) => &mut all.window_blocks,
            Self::Recurrent(_) => &mut all.state_slots,
        }
    }
}

impl ModelCache {
    /// Unless it `slides`, layers with a window keep every page, as the others do.
    pub fn new(backends: &Backends, layers: &[CacheSpec], kind: CacheType, slides: bool) -> Self {
        let capacity = CacheSizes { blocks: usize::MAX, window_blocks: usize::MAX, state_slots: usize::MAX };
        let window = |layer: &CacheSpec| match layer {
            CacheSpec::Attention { window, .. } => window.filter(|_| slides),
            _ => None,
        };
        let mut cache = Self {
            layers: Vec::new(),
            sliding_window: layers.iter().filter_map(window).max(),
            is_recurrent: layers.iter().any(|layer| matches!(layer, CacheSpec::Recurrent(_))),
            capacity,
            grown: CacheSizes::default(),
            fails_beyond: None,
            entry_bytes: Vec::new(),
            second_pass: None,
        };
        for (index, layer) in layers.iter().enumerate() {
            let backend = backends.for_layer(index);
            let mut state = match layer {
                // Another rank keeps it.
                _ if !backends.has_layer(index) => State::Latent(Vec::new()),
                &CacheSpec::Attention { kv_heads: heads, head_dim, .. } if window(layer).is_some() => {
                    State::Window(backend.new_kv_cache(kind, heads, head_dim))
                }
                &CacheSpec::Attention { kv_heads: heads, head_dim, .. } => {
                    State::Attention(backend.new_kv_cache(kind, heads, head_dim))
                }
                CacheSpec::CrossAttention => State::Cross(Vec::new()),
                CacheSpec::Shared => State::Latent(Vec::new()),
                CacheSpec::Latent(widths) => {
                    State::Latent(widths.iter().map(|&width| backend.new_latent_cache(kind, width)).collect())
                }
                CacheSpec::Recurrent(lens) => {
                    State::Recurrent(lens.iter().map(|&len| backend.new_state_slots(len)).collect())
                }
            };
            let (mut bytes, limit) = (CacheSizes::default(), state.share(&mut cache.capacity));
            *limit = state.stores().iter().map(|store| store.max_entries()).fold(*limit, usize::min);
            *state.share(&mut bytes) = state.stores().iter().map(|store| store.entry_bytes()).sum();
            cache.entry_bytes.push(bytes);
            cache.layers.push(state);
        }
        cache
    }

    pub fn with_second_pass(self, twin: Self) -> Self {
        let entry_bytes = self.entry_bytes.iter().map(|&bytes| CacheSizes::sum([bytes; 2])).collect();
        Self { entry_bytes, second_pass: Some(Box::new(twin)), ..self }
    }

    /// Makes room for `counts` entries, and calls `on_move` if any entry moves.
    ///
    /// A failure lowers the capacity for that kind of entry. The first time that is to the count asked for, since a GPU
    /// tries for more than it is asked. After that it is halfway down to what the cache has.
    pub fn grow(&mut self, mut counts: CacheSizes, mut on_move: impl FnMut()) -> Result<()> {
        if counts.zip_with(self.grown, usize::max) == self.grown {
            return Ok(());
        }
        if counts.zip_with(self.capacity, usize::max) != self.capacity {
            return Err(Error::OutOfMemory("the cache could not grow so far before".into()));
        }
        for layer in
            self.layers.iter_mut().chain(self.second_pass.iter_mut().flat_map(|twin| &mut twin.layers))
        {
            let (count, grown) = (*layer.share(&mut counts), *layer.share(&mut self.grown));
            let limit = layer.share(&mut self.capacity);
            for store in layer.stores() {
                let moved = store.grow(count, *limit);
                let moved = match self.fails_beyond {
                    Some(most) if count > most => Err(Error::OutOfMemory("the test allows no more".into())),
                    _ => moved,
                };
                match moved {
                    Ok(true) => on_move(),
                    Ok(false) => {}
                    Err(error) => {
                        *limit = grown.max(if count < *limit { count } else { grown.midpoint(count) });
                        return Err(error);
                    }
                }
            }
        }
        self.grown = self.grown.zip_with(counts, usize::max);
        Ok(())
    }

    /// The memory of these entries.
    pub fn byte_size(&self, entries: &CacheEntries) -> usize {
        let CacheEntries { blocks: pages, window_blocks: window_pages, state_slots: states } = entries;
        let counts =
            CacheSizes { blocks: pages.len(), window_blocks: window_pages.len(), state_slots: states.len() };
        counts.total_bytes(CacheSizes::sum(self.entry_bytes.iter().copied())) as usize
    }

    /// Calls `copy` for each of these entries in each store, with its own part of `bytes`.
    pub fn transfer(
        &mut self,
        entries: &CacheEntries,
        mut bytes: &mut [u8],
        copy: impl Fn(&mut dyn CacheStore, u32, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        for layer in
            self.layers.iter_mut().chain(self.second_pass.iter_mut().flat_map(|twin| &mut twin.layers))
        {
            let numbers = match layer {
                State::Attention(_) | State::Latent(_) | State::Cross(_) => &entries.blocks,
                State::Window(_) => &entries.window_blocks,
                State::Recurrent(_) => &entries.state_slots,
            };
            for store in layer.stores() {
                for &number in numbers {
                    let own;
                    (own, bytes) = std::mem::take(&mut bytes).split_at_mut(store.entry_bytes());
                    copy(store, number, own)?;
                }
            }
        }
        Ok(())
    }

    pub fn kv_cache(&mut self, layer: usize) -> &mut dyn KvCache {
        let (State::Attention(cache) | State::Window(cache)) = &mut self.layers[layer] else {
            unreachable!("{DECLARED}")
        };
        &mut **cache
    }

    pub fn latent_cache(&mut self, layer: usize, part: usize) -> &mut dyn LatentCache {
        let State::Latent(caches) = &mut self.layers[layer] else { unreachable!("{DECLARED}") };
        &mut *caches[part]
    }

    pub fn cross_attention_kv(&mut self, layer: usize) -> &mut Vec<(Digest, CrossAttentionKv)> {
        let State::Cross(memories) = &mut self.layers[layer] else { unreachable!("{DECLARED}") };
        memories
    }

    pub fn state_slots(&mut self, layer: usize, part: usize) -> &mut dyn StateSlots {
        let State::Recurrent(slots) = &mut self.layers[layer] else { unreachable!("{DECLARED}") };
        &mut *slots[part]
    }
}

const DECLARED: &str = "a layer uses the state that it declared";
