//! One step on its way through a model, which itself never changes.

use std::ops::Range;
use std::sync::Arc;

use burn::tensor::Tensor;
use hanzo_engine_kernels::Reads;

use super::Rope;
use crate::Result;
use crate::backend::{Backend, Backends, HeadNorms};
use crate::cache::Cache;
use crate::cluster::Group;
use crate::picture::Digest;
use crate::step::Step;

pub(crate) struct Pass<'a> {
    pub(super) backends: &'a Backends,
    /// That of the part of the model which is running.
    pub backend: &'a dyn Backend,
    pub step: &'a Step,
    pub cache: &'a mut Cache,
    /// What each token reads of a latent cache: all before it, or what the latest indexer chose.
    pub(super) reads: Option<Reads>,
    /// Whether an indexer chose those.
    pub(super) is_sparse: bool,
    images: Vec<ImageRows>,
    /// In the order of their rows.
    pub seen: Vec<Seen>,
    pub angles: Vec<(Arc<Rope>, Tensor<2>)>,
}

/// A tower's outputs for consecutive tokens of a step.
pub(crate) struct ImageRows {
    pub first_row: usize,
    pub by_layer: Vec<Tensor<2>>,
}

/// What consecutive tokens of a step look at through cross-attention.
pub(crate) struct Seen {
    pub rows: Range<usize>,
    /// Stands for `features`.
    pub digest: Digest,
    pub features: Vec<Tensor<2>>,
    /// Whether the tokens come before the first image.
    pub is_ahead: bool,
}

impl<'a> Pass<'a> {
    pub fn new(backends: &'a Backends, step: &'a Step, cache: &'a mut Cache, images: Vec<ImageRows>) -> Self {
        Self {
            backends,
            backend: &*backends.outer,
            step,
            cache,
            reads: None,
            is_sparse: false,
            images,
            seen: Vec::new(),
            angles: Vec::new(),
        }
    }

    /// The angles of the step's tokens, which are made once for all the layers that share `rope`.
    fn angles_of(&mut self, rope: &Arc<Rope>) -> Tensor<2> {
        let index = self.angles.iter().position(|(known, _)| Arc::ptr_eq(known, rope)).unwrap_or_else(|| {
            self.angles.push((Arc::clone(rope), self.backend.upload(rope.angles(self.step), rope.turned())));
            self.angles.len() - 1
        });
        self.angles[index].1.clone()
    }

    /// Rotates the start of each head, after any norms.
    pub fn rotate(
        &mut self,
        rope: &Arc<Rope>,
        heads: [Tensor<2>; 2],
        norms: Option<HeadNorms>,
        head_dim: usize,
    ) -> [Tensor<2>; 2] {
        self.backend.rotate(heads, norms, self.angles_of(rope), head_dim)
    }

    /// Goes to the backend of a layer, or with `None` to that outside the layers. Returns whether it is another.
    pub fn go_to(&mut self, layer: Option<usize>) -> bool {
        let next = layer.map_or(&*self.backends.outer, |layer| &**self.backends.of_layer(layer));
        let moves = !std::ptr::addr_eq(self.backend, next);
        self.backend = next;
        if moves {
            self.angles.clear();
        }
        moves
    }

    pub fn backend_of(&self, layer: usize) -> &'a dyn Backend {
        &**self.backends.of_layer(layer)
    }

    /// Gives the next rank all that its layers need of this one's.
    pub(super) fn hand_over(&self, x: Tensor<2>, group: &Group) -> Result<()> {
        let ([_, width], reads) = (x.dims(), self.reads.as_ref().filter(|_| self.is_sparse));
        group.send(&(width, reads.map(|reads| (&reads.rows, &reads.tokens))), &self.backend.download(x)?)
    }

    pub(super) fn take_over(&mut self, group: &Group) -> Result<Tensor<2>> {
        let ((width, reads), values): ((_, Option<_>), _) = group.receive()?;
        self.reads = reads.map(|(rows, tokens)| Reads { rows, tokens });
        self.is_sparse = self.reads.is_some();
        Ok(self.backend.upload(values, width))
    }

    pub(super) fn has_images_for(&self, layer: usize) -> bool {
        self.images.iter().any(|image| layer < image.by_layer.len())
    }

    /// Combines the rows of image tokens with what their tower has for this layer, if anything.
    pub fn merge_images(
        &self,
        mut x: Tensor<2>,
        layer: usize,
        combine: fn(Tensor<2>, Tensor<2>) -> Tensor<2>,
    ) -> Tensor<2> {
        for ImageRows { first_row, by_layer } in &self.images {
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
