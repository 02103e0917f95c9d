//! One step on its way through a model, which itself never changes.

use std::sync::Arc;

use burn::tensor::Tensor;
use hanzo_engine_kernels::Span;

use super::Rope;
use crate::backend::Backend;
use crate::cache::Cache;
use crate::step::Step;

pub(crate) struct Pass<'a> {
    pub backend: &'a dyn Backend,
    pub step: &'a Step,
    pub cache: &'a mut Cache,
    /// The step's spans as attention takes them.
    pub spans: Vec<Span<'a>>,
    images: Vec<ImageRows>,
    angles: Vec<(Arc<Rope>, Tensor<2>)>,
}

/// A tower's outputs for consecutive tokens of a step.
pub(crate) struct ImageRows {
    pub first_row: usize,
    pub by_layer: Vec<Tensor<2>>,
}

impl<'a> Pass<'a> {
    pub fn new(
        backend: &'a dyn Backend,
        step: &'a Step,
        cache: &'a mut Cache,
        images: Vec<ImageRows>,
    ) -> Self {
        Self { backend, step, cache, spans: step.attention_spans(), images, angles: Vec::new() }
    }

    /// Rotates heads to their tokens' positions. The angles are made once, for all the layers that share `rope`.
    pub(super) fn rotate(&mut self, x: Tensor<2>, rope: &Arc<Rope>) -> Tensor<2> {
        let index = self.angles.iter().position(|(known, _)| Arc::ptr_eq(known, rope)).unwrap_or_else(|| {
            self.angles
                .push((Arc::clone(rope), self.backend.upload(rope.angles(self.step), rope.head_dim())));
            self.angles.len() - 1
        });
        self.backend.rotate(x, self.angles[index].1.clone())
    }

    /// Combines the rows of image tokens with what their tower has for this layer, if anything.
    pub(super) fn merge_images(
        &self,
        mut x: Tensor<2>,
        layer: usize,
        combine: fn(Tensor<2>, Tensor<2>) -> Tensor<2>,
    ) -> Tensor<2> {
        for ImageRows { first_row, by_layer } in &self.images {
            if let Some(image) = by_layer.get(layer) {
                let [len, width] = image.dims();
                let rows = combine(x.clone().narrow(0, *first_row, len), image.clone());
                x = x.slice_assign([*first_row..first_row + len, 0..width], rows);
            }
        }
        x
    }
}
