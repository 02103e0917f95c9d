//! One step on its way through a model, which itself never changes.

use std::ops::Range;
use std::sync::Arc;

use burn::tensor::Tensor;
use hanzo_engine_backend::distributed::ProcessGroup;
use hanzo_engine_backend::{Backend, Backends, HeadNorms};
use hanzo_engine_core::Result;
use hanzo_engine_core::batch::Batch;
use hanzo_engine_core::multimodal::Digest;
use hanzo_engine_types::LatentReads;

use crate::Rope;
use crate::kv_cache::ModelCache;

pub struct ForwardContext<'a> {
    pub(super) backends: &'a Backends,
    /// That of the part of the model which is running.
    pub backend: &'a dyn Backend,
    pub batch: &'a Batch,
    pub cache: &'a mut ModelCache,
    /// What each token reads of a latent cache: all before it, or what the latest indexer chose.
    pub(super) latent_reads: Option<LatentReads>,
    /// Whether an indexer chose those.
    pub(super) is_sparse: bool,
    multimodal_rows: Vec<MultimodalRows>,
    /// In the order of their rows.
    pub cross_attention_inputs: Vec<CrossAttentionInput>,
    pub rope_tables: Vec<(Arc<Rope>, Tensor<2>)>,
}

/// A tower's outputs for consecutive tokens of a step.
pub struct MultimodalRows {
    pub first_row: usize,
    pub by_layer: Vec<Tensor<2>>,
}

/// What consecutive tokens of a step look at through cross-attention.
pub struct CrossAttentionInput {
    pub rows: Range<usize>,
    /// Stands for `features`.
    pub digest: Digest,
    pub features: Vec<Tensor<2>>,
    /// Whether the tokens come before the first image.
    pub is_before_first_image: bool,
}

impl<'a> ForwardContext<'a> {
    pub fn new(
        backends: &'a Backends,
        step: &'a Batch,
        cache: &'a mut ModelCache,
        images: Vec<MultimodalRows>,
    ) -> Self {
        Self {
            backends,
            backend: &*backends.main,
            batch: step,
            cache,
            latent_reads: None,
            is_sparse: false,
            multimodal_rows: images,
            cross_attention_inputs: Vec::new(),
            rope_tables: Vec::new(),
        }
    }

    /// The angles of the step's tokens, which are made once for all the layers that share `rope`.
    fn rope_table(&mut self, rope: &Arc<Rope>) -> Tensor<2> {
        let index =
            self.rope_tables.iter().position(|(known, _)| Arc::ptr_eq(known, rope)).unwrap_or_else(|| {
                self.rope_tables
                    .push((Arc::clone(rope), self.backend.upload(rope.table(self.batch), rope.rotary_dim())));
                self.rope_tables.len() - 1
            });
        self.rope_tables[index].1.clone()
    }

    /// Rotates the start of each head, after any norms.
    pub fn rotate(
        &mut self,
        rope: &Arc<Rope>,
        heads: [Tensor<2>; 2],
        norms: Option<HeadNorms>,
        head_dim: usize,
    ) -> [Tensor<2>; 2] {
        self.backend.apply_rope(heads, norms, self.rope_table(rope), head_dim)
    }

    /// Goes to the backend of a layer, or with `None` to that outside the layers. Returns whether it is another.
    pub fn switch_backend(&mut self, layer: Option<usize>) -> bool {
        let next = layer.map_or(&*self.backends.main, |layer| &**self.backends.for_layer(layer));
        let moves = !std::ptr::addr_eq(self.backend, next);
        self.backend = next;
        if moves {
            self.rope_tables.clear();
        }
        moves
    }

    pub fn layer_backend(&self, layer: usize) -> &'a dyn Backend {
        &**self.backends.for_layer(layer)
    }

    /// Gives the next rank all that its layers need of this one's.
    pub(super) fn send_to_next_rank(&self, x: Tensor<2>, group: &ProcessGroup) -> Result<()> {
        let ([_, width], reads) = (x.dims(), self.latent_reads.as_ref().filter(|_| self.is_sparse));
        group.send(&(width, reads.map(|reads| (&reads.rows, &reads.tokens))), &self.backend.download(x)?)
    }

    pub(super) fn receive_from_previous_rank(&mut self, group: &ProcessGroup) -> Result<Tensor<2>> {
        let ((width, reads), values): ((_, Option<_>), _) = group.receive()?;
        self.latent_reads = reads.map(|(rows, tokens)| LatentReads { rows, tokens });
        self.is_sparse = self.latent_reads.is_some();
        Ok(self.backend.upload(values, width))
    }

    pub(super) fn has_multimodal_rows(&self, layer: usize) -> bool {
        self.multimodal_rows.iter().any(|image| layer < image.by_layer.len())
    }

    /// Combines the rows of image tokens with what their tower has for this layer, if anything.
    pub fn merge_multimodal(
        &self,
        mut x: Tensor<2>,
        layer: usize,
        combine: fn(Tensor<2>, Tensor<2>) -> Tensor<2>,
    ) -> Tensor<2> {
        for MultimodalRows { first_row, by_layer } in &self.multimodal_rows {
            if let Some(image) = by_layer.get(layer) {
                let [len, width] = image.dims();
                let rows =
                    combine(x.clone().narrow(0, *first_row, len), image.clone().to_device(&x.device()));
                x = x.slice_assign([*first_row..first_row + len, 0..width], rows);
            }
        }
        x
    }
}
