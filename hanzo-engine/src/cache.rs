//! What a model's layers remember between steps.

use hanzo_engine_kernels::CacheType;

use crate::Result;
use crate::backend::{Backends, KvCache};

/// What one layer needs to remember.
#[derive(Clone, Copy, Debug)]
pub(crate) enum StateKind {
    /// A key and a value for each position and head.
    Attention { heads: usize, head_dim: usize },
}

/// All the layers' state. A page number means the same positions in each.
pub(crate) struct Cache {
    layers: Vec<Box<dyn KvCache>>,
    /// The most pages that it may grow to.
    pub capacity: usize,
}

impl Cache {
    pub fn new(backends: &Backends, layers: &[StateKind], kind: CacheType) -> Self {
        let layer = |(index, &StateKind::Attention { heads, head_dim })| {
            backends.of_layer(index).kv_cache(kind, heads, head_dim)
        };
        let layers: Vec<_> = layers.iter().enumerate().map(layer).collect();
        Self { capacity: layers.iter().map(|layer| layer.max_pages()).min().unwrap_or(usize::MAX), layers }
    }

    /// The memory that one page takes in each layer.
    pub fn page_bytes(&self) -> impl Iterator<Item = usize> {
        self.layers.iter().map(|layer| layer.page_bytes())
    }

    /// Calls `on_move` if any page moves.
    pub fn grow(&mut self, pages: usize, mut on_move: impl FnMut()) -> Result<()> {
        self.layers
            .iter_mut()
            .try_for_each(|layer| layer.grow(pages, self.capacity).map(|moved| _ = moved.then(&mut on_move)))
    }

    pub fn attention(&mut self, layer: usize) -> &mut dyn KvCache {
        &mut *self.layers[layer]
    }
}
