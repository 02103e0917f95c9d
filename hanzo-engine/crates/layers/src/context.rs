//! The state of one forward pass. Models are immutable, so all that a pass reads or changes besides weights is here.

use std::ops::Range;
use std::sync::Arc;

use burn::tensor::Tensor;
use hanzo_engine_backend::distributed::ProcessGroup;
use hanzo_engine_backend::{Backend, Backends, HeadNorms, RowLists};
use hanzo_engine_core::Result;
use hanzo_engine_core::batch::Batch;
use hanzo_engine_core::multimodal::Digest;
use hanzo_engine_types::LatentReads;

use crate::batch_tables::ValueTable;
use crate::kv_cache::ModelCache;
use crate::row_tables::RowTable;
use crate::{BatchTables, Rope};

/// One batch on its way through a model.
pub struct ForwardContext<'a> {
    pub(crate) backends: &'a Backends,
    /// The backend of the layer that is running. Layers may be on different devices.
    pub backend: &'a dyn Backend,
    pub batch: &'a Batch,
    pub cache: &'a mut ModelCache,
    /// The cache slots that the latest indexer chose for each token's latent attention.
    pub(crate) sparse_reads: Option<RowLists>,
    multimodal_rows: Vec<MultimodalRows>,
    /// What the batch's tokens attend to in cross-attention layers, in the order of their rows.
    pub cross_attention_inputs: Vec<CrossAttentionInput>,
    /// The tables that have been used on the current backend.
    pub tables: BatchTables,
    /// The output rows' residual streams before they were mixed into one, if the model has several. A draft head reads them.
    pub final_streams: Option<Tensor<2>>,
}

/// A vision or audio encoder's outputs for consecutive tokens of a batch.
pub struct MultimodalRows {
    pub first_row: usize,
    /// The first tensor replaces the tokens' embeddings. Tensor `i` after it is added to the input of layer `i`.
    pub by_layer: Vec<Tensor<2>>,
}

/// The encoder states that consecutive tokens of a batch attend to through cross-attention.
pub struct CrossAttentionInput {
    pub rows: Range<usize>,
    /// Identifies `features`, so that their keys and values can be kept from one step to the next.
    pub digest: Digest,
    pub features: Vec<Tensor<2>>,
    pub is_before_first_image: bool,
}

impl<'a> ForwardContext<'a> {
    pub fn new(
        backends: &'a Backends,
        batch: &'a Batch,
        cache: &'a mut ModelCache,
        multimodal_rows: Vec<MultimodalRows>,
    ) -> Self {
        Self {
            backends,
            backend: &*backends.main,
            batch,
            cache,
            sparse_reads: None,
            multimodal_rows,
            cross_attention_inputs: Vec::new(),
            tables: BatchTables::default(),
            final_streams: None,
        }
    }

    /// Applies `rope` to the start of each query and key head, after `qk_norms` if there are any.
    pub fn apply_rope(
        &mut self,
        rope: &Arc<Rope>,
        queries_and_keys: [Tensor<2>; 2],
        qk_norms: Option<HeadNorms>,
        head_dim: usize,
    ) -> [Tensor<2>; 2] {
        let table = self.rope_table(rope);
        self.backend.apply_rope(queries_and_keys, qk_norms, table, head_dim)
    }

    /// The table for the batch's positions, which is computed once for all the layers that share `rope`.
    pub fn rope_table(&mut self, rope: &Arc<Rope>) -> Tensor<2> {
        self.values(ValueTable::Rope(rope.into()))
    }

    pub(crate) fn values(&mut self, key: ValueTable) -> Tensor<2> {
        self.tables.values(key, self.batch, self.backend)
    }

    pub(crate) fn row_lists(&mut self, key: RowTable) -> RowLists {
        self.tables.row_lists(key, self.batch, self.backend)
    }

    pub fn layer_backend(&self, layer: usize) -> &'a dyn Backend {
        &**self.backends.for_layer(layer)
    }

    /// Makes a layer's backend the current one, or with `None` the backend of the embedding and the head.
    /// Returns whether the backend changed, in which case the caller must move its tensors.
    pub fn switch_backend(&mut self, layer: Option<usize>) -> bool {
        let next = match layer {
            Some(layer) => self.layer_backend(layer),
            None => &*self.backends.main,
        };
        let has_changed = !std::ptr::addr_eq(self.backend, next);
        self.backend = next;
        if has_changed {
            self.tables = BatchTables::default();
        }
        has_changed
    }

    /// Sends the hidden states to the next pipeline stage, with any indexer's choice, which its layers may share.
    pub(crate) fn send_to_next_rank(&self, x: Tensor<2>, group: &ProcessGroup) -> Result<()> {
        let [_, hidden_size] = x.dims();
        let sparse_reads = self.sparse_reads.as_ref().map(RowLists::to_host);
        let header = (hidden_size, sparse_reads.as_ref().map(|reads| (&reads.rows, &reads.tokens)));
        group.send(&header, &self.backend.download(x)?)
    }

    pub(crate) fn receive_from_previous_rank(&mut self, group: &ProcessGroup) -> Result<Tensor<2>> {
        let (header, values) = group.receive()?;
        let (hidden_size, sparse_reads): (usize, Option<_>) = header;
        self.sparse_reads = sparse_reads.map(|(rows, tokens)| LatentReads { rows, tokens }.into());
        Ok(self.backend.upload(values, hidden_size))
    }

    /// Replaces the embeddings of image and audio placeholder tokens with their encoder's output.
    pub fn insert_multimodal_embeddings(&self, embeddings: Tensor<2>) -> Tensor<2> {
        self.merge_multimodal(embeddings, 0, |_, encoded| encoded)
    }

    /// Whether an encoder has features to add to the input of this layer (DeepStack).
    pub(crate) fn has_deepstack_features(&self, layer: usize) -> bool {
        layer > 0 && self.multimodal_rows.iter().any(|rows| layer < rows.by_layer.len())
    }

    pub(crate) fn add_deepstack_features(&self, x: Tensor<2>, layer: usize) -> Tensor<2> {
        self.merge_multimodal(x, layer, Tensor::add)
    }

    fn merge_multimodal(
        &self,
        mut x: Tensor<2>,
        layer: usize,
        combine: fn(Tensor<2>, Tensor<2>) -> Tensor<2>,
    ) -> Tensor<2> {
        for MultimodalRows { first_row, by_layer } in &self.multimodal_rows {
            let Some(encoded) = by_layer.get(layer) else { continue };
            let [tokens, hidden_size] = encoded.dims();
            let current = x.clone().narrow(0, *first_row, tokens);
            let merged = combine(current, encoded.clone().to_device(&x.device()));
            x = x.slice_assign([*first_row..first_row + tokens, 0..hidden_size], merged);
        }
        x
    }
}
