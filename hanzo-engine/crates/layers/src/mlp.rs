//! Feed-forward blocks.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::Result;
use hanzo_engine_cpu::Activation;

use crate::FeedForward;
use crate::weights::{Linear, Linears, RowSlice, Shard, Weights};

pub struct GatedMlp {
    gate_and_up: Linears<2>,
    activation: Activation,
    down: Linear,
    share: Shard,
}

/// Linear layers one after another, each with or without an activation.
#[derive(Default)]
pub struct Mlp {
    layers: Vec<(Linear, Option<Activation>)>,
    share: Shard,
}

/// The first two layers of a gated block, or of a stack of them, which may be stored as one.
pub(super) fn gate_and_up(weights: &Weights, inner: usize) -> [RowSlice<'static>; 2] {
    match weights.has_grouped("gate_up_proj") {
        true => RowSlice::split("gate_up_proj", 1, [inner; 2]),
        false => ["gate_proj", "up_proj"].map(|name| RowSlice::whole(name, inner)),
    }
}

impl GatedMlp {
    pub fn load(weights: &Weights, hidden: usize, inner: usize, activation: Activation) -> Result<Self> {
        Self::load_with_widths(weights, [hidden, inner, hidden], activation)
    }

    /// Is given the widths before, inside and after.
    pub fn load_with_widths(
        weights: &Weights,
        [inputs, inner, outputs]: [usize; 3],
        activation: Activation,
    ) -> Result<Self> {
        let share = weights.shard(inner, "down_proj", inner);
        Ok(Self {
            gate_and_up: weights
                .linear_slices(inputs, gate_and_up(weights, inner).map(|part| part.sharded(&share)))?,
            activation,
            down: weights.row_parallel_linear("down_proj", inner, outputs, &share)?,
            share,
        })
    }
}

impl FeedForward for GatedMlp {
    fn forward(&self, x: Tensor<2>, backend: &dyn Backend) -> Result<Tensor<2>> {
        let [gate, up] = self.gate_and_up.forward_each(x);
        self.share.all_reduce(self.down.forward_activated(self.activation, gate, Some(up), backend), backend)
    }
}

impl Mlp {
    /// Two layers with the activation between them, given the widths before, between and after.
    pub fn load(
        weights: &Weights,
        names: [&str; 2],
        widths: [usize; 3],
        activation: Activation,
    ) -> Result<Self> {
        let ([inputs, inner, outputs], [first, last]) = (widths, names);
        let share = weights.shard(inner, last, inner);
        let first = weights.linear_slices(inputs, [RowSlice::whole(first, inner).sharded(&share)])?;
        let last = weights.row_parallel_linear(last, inner, outputs, &share)?;
        Ok(Self { layers: vec![(first, Some(activation)), (last, None)], share })
    }

    pub fn then(mut self, layer: Linear, activation: Option<Activation>) -> Self {
        self.layers.push((layer, activation));
        self
    }
}

impl From<Linear> for Mlp {
    fn from(layer: Linear) -> Self {
        Self::default().then(layer, None)
    }
}

impl FeedForward for Mlp {
    fn forward(&self, x: Tensor<2>, backend: &dyn Backend) -> Result<Tensor<2>> {
        let (x, last) = self.layers.iter().fold((x, None), |(x, before), (layer, activation)| match before {
            Some(before) => (layer.forward_activated(before, x, None, backend), *activation),
            None => (layer.forward(x), *activation),
        });
        self.share.all_reduce(
            last.into_iter().fold(x, |x, activation| backend.activate(activation, x, None)),
            backend,
        )
    }
}
