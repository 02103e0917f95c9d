//! What a model's layers remember between steps.

use hanzo_engine_kernels::CacheType;

use crate::backend::{Backends, KvCache, LatentCache, Memory, Slots, Store};
use crate::picture::Digest;
use crate::step::{EntrySet, Shares};
use crate::{Error, Result};

/// What one layer needs to remember.
#[derive(Clone, Debug)]
pub(crate) enum StateKind {
    /// A key and a value for each position and head.
    Attention { heads: usize, head_dim: usize, window: Option<usize> },
    /// For each position, a row of each of these widths.
    Latent(Vec<usize>),
    /// For each sequence, a state of each of these lengths.
    Recurrent(Vec<usize>),
    /// For each set of images that is being looked at, their keys and values.
    Cross,
    /// It reads another layer's.
    Borrowed,
}

enum State {
    Attention(Box<dyn KvCache>),
    Window(Box<dyn KvCache>),
    Latent(Vec<Box<dyn LatentCache>>),
    Recurrent(Vec<Box<dyn Slots>>),
    /// The last to be used comes last.
    Cross(Vec<(Digest, Memory)>),
}

/// All the layers' state. The number of a page or a slot means the same in each.
pub(crate) struct Cache {
    layers: Vec<State>,
    /// The longest window of the layers that give their old pages back.
    pub window: Option<usize>,
    pub is_recurrent: bool,
    /// The most entries that it may grow to.
    pub capacity: Shares,
    /// The entries that every layer has room for.
    grown: Shares,
    /// Stands in for a machine that runs out of memory beyond this many pages.
    #[cfg(test)]
    pub fails_beyond: Option<usize>,
    /// The memory that an entry takes in each layer.
    pub entry_bytes: Vec<Shares>,
    /// For a model that goes through each step twice. Its entries have the same numbers.
    pub twin: Option<Box<Self>>,
}

impl State {
    fn stores(&mut self) -> Vec<&mut dyn Store> {
        match self {
            Self::Attention(store) | Self::Window(store) => vec![&mut **store],
            Self::Latent(stores) => stores.iter_mut().map(|store| &mut **store as _).collect(),
            Self::Recurrent(stores) => stores.iter_mut().map(|store| &mut **store as _).collect(),
            Self::Cross(_) => Vec::new(),
        }
    }

    fn share<'a>(&self, all: &'a mut Shares) -> &'a mut usize {
        match self {
            Self::Attention(_) | Self::Latent(_) | Self::Cross(_) => &mut all.pages,
            Self::Window(_) => &mut all.window_pages,
            Self::Recurrent(_) => &mut all.states,
        }
    }
}

impl Cache {
    /// Unless it `slides`, layers with a window keep every page, as the others do.
    pub fn new(backends: &Backends, layers: &[StateKind], kind: CacheType, slides: bool) -> Self {
        let capacity = Shares { pages: usize::MAX, window_pages: usize::MAX, states: usize::MAX };
        let window = |layer: &StateKind| match layer {
            StateKind::Attention { window, .. } => window.filter(|_| slides),
            _ => None,
        };
        let mut cache = Self {
            layers: Vec::new(),
            window: layers.iter().filter_map(window).max(),
            is_recurrent: layers.iter().any(|layer| matches!(layer, StateKind::Recurrent(_))),
            capacity,
            grown: Shares::default(),
            #[cfg(test)]
            fails_beyond: None,
            entry_bytes: Vec::new(),
            twin: None,
        };
        for (index, layer) in layers.iter().enumerate() {
            let backend = backends.of_layer(index);
            let mut state = match layer {
                // Another rank keeps it.
                _ if !backends.has_layer(index) => State::Latent(Vec::new()),
                &StateKind::Attention { heads, head_dim, .. } if window(layer).is_some() => {
                    State::Window(backend.kv_cache(kind, heads, head_dim))
                }
                &StateKind::Attention { heads, head_dim, .. } => {
                    State::Attention(backend.kv_cache(kind, heads, head_dim))
                }
                StateKind::Cross => State::Cross(Vec::new()),
                StateKind::Borrowed => State::Latent(Vec::new()),
                StateKind::Latent(widths) => {
                    State::Latent(widths.iter().map(|&width| backend.latent_cache(kind, width)).collect())
                }
                StateKind::Recurrent(lens) => {
                    State::Recurrent(lens.iter().map(|&len| backend.slots(len)).collect())
                }
            };
            let (mut bytes, limit) = (Shares::default(), state.share(&mut cache.capacity));
            *limit = state.stores().iter().map(|store| store.max_entries()).fold(*limit, usize::min);
            *state.share(&mut bytes) = state.stores().iter().map(|store| store.entry_bytes()).sum();
            cache.entry_bytes.push(bytes);
            cache.layers.push(state);
        }
        cache
    }

    pub fn with_twin(self, twin: Self) -> Self {
        let entry_bytes = self.entry_bytes.iter().map(|&bytes| Shares::sum([bytes; 2])).collect();
        Self { entry_bytes, twin: Some(Box::new(twin)), ..self }
    }

    /// Makes room for `counts` entries, and calls `on_move` if any entry moves.
    ///
    /// A failure lowers the capacity for that kind of entry. The first time that is to the count asked for, since a GPU
    /// tries for more than it is asked. After that it is halfway down to what the cache has.
    pub fn grow(&mut self, mut counts: Shares, mut on_move: impl FnMut()) -> Result<()> {
        if counts.combine(self.grown, usize::max) == self.grown {
            return Ok(());
        }
        if counts.combine(self.capacity, usize::max) != self.capacity {
            return Err(Error::OutOfMemory("the cache could not grow so far before".into()));
        }
        for layer in self.layers.iter_mut().chain(self.twin.iter_mut().flat_map(|twin| &mut twin.layers)) {
            let (count, grown) = (*layer.share(&mut counts), *layer.share(&mut self.grown));
            let limit = layer.share(&mut self.capacity);
            for store in layer.stores() {
                let moved = store.grow(count, *limit);
                #[cfg(test)]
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
        self.grown = self.grown.combine(counts, usize::max);
        Ok(())
    }

    /// The memory of these entries.
    pub fn bytes_of(&self, entries: &EntrySet) -> usize {
        let EntrySet { pages, window_pages, states } = entries;
        let counts = Shares { pages: pages.len(), window_pages: window_pages.len(), states: states.len() };
        counts.memory(Shares::sum(self.entry_bytes.iter().copied())) as usize
    }

    /// Calls `copy` for each of these entries in each store, with its own part of `bytes`.
    pub fn transfer(
        &mut self,
        entries: &EntrySet,
        mut bytes: &mut [u8],
        copy: impl Fn(&mut dyn Store, u32, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        for layer in self.layers.iter_mut().chain(self.twin.iter_mut().flat_map(|twin| &mut twin.layers)) {
            let numbers = match layer {
                State::Attention(_) | State::Latent(_) | State::Cross(_) => &entries.pages,
                State::Window(_) => &entries.window_pages,
                State::Recurrent(_) => &entries.states,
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

    pub fn attention(&mut self, layer: usize) -> &mut dyn KvCache {
        let (State::Attention(cache) | State::Window(cache)) = &mut self.layers[layer] else {
            unreachable!("{DECLARED}")
        };
        &mut **cache
    }

    pub fn latents(&mut self, layer: usize, part: usize) -> &mut dyn LatentCache {
        let State::Latent(caches) = &mut self.layers[layer] else { unreachable!("{DECLARED}") };
        &mut *caches[part]
    }

    pub fn memories(&mut self, layer: usize) -> &mut Vec<(Digest, Memory)> {
        let State::Cross(memories) = &mut self.layers[layer] else { unreachable!("{DECLARED}") };
        memories
    }

    pub fn slots(&mut self, layer: usize, part: usize) -> &mut dyn Slots {
        let State::Recurrent(slots) = &mut self.layers[layer] else { unreachable!("{DECLARED}") };
        &mut *slots[part]
    }
}

const DECLARED: &str = "a layer uses the state that it declared";
