//! What a model's layers remember between steps.

use hanzo_engine_kernels::DType;

use crate::Result;
use crate::backend::{Backend, KvCache};

/// What one layer needs to remember.
#[derive(Clone, Copy, Debug)]
pub(crate) enum StateKind {
    /// A key and a value for each position and head.
    Attention { heads: usize, head_dim: usize },
}

/// All the layers' state. A page number means the same positions in each.
pub(crate) struct Cache {
    layers: Vec<Box<dyn KvCache>>,
}

impl Cache {
    pub fn new(backend: &dyn Backend, layers: &[StateKind], dtype: DType) -> Self {
        let layer = |&StateKind::Attention { heads, head_dim }| backend.kv_cache(dtype, heads, head_dim);
        Self { layers: layers.iter().map(layer).collect() }
    }

    /// The memory that one page takes over all the layers.
    pub fn page_bytes(&self) -> usize {
        self.layers.iter().map(|layer| layer.page_bytes()).sum()
    }

    pub fn grow(&mut self, pages: usize) -> Result<()> {
        self.layers.iter_mut().try_for_each(|layer| layer.grow(pages))
    }

    pub fn attention(&mut self, layer: usize) -> &mut dyn KvCache {
        &mut *self.layers[layer]
    }
}
