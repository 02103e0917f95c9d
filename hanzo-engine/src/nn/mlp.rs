//! Feed-forward blocks.

use burn::tensor::Tensor;
use hanzo_engine_kernels::Activation;

use super::FeedForward;
use crate::Result;
use crate::backend::Backend;
use crate::weights::{Linear, Linears, Part, Share, Weights};

pub(crate) struct GatedMlp {
    gate_and_up: Linears<2>,
    activation: Activation,
    down: Linear,
    share: Share,
}

/// Linear layers one after another, each with or without an activation.
#[derive(Default)]
pub(crate) struct Mlp {
    layers: Vec<(Linear, Option<Activation>)>,
    share: Share,
}

/// The first two layers of a gated block, or of a stack of them, which may be stored as one.
pub(super) fn gate_and_up(weights: &Weights, inner: usize) -> [Part<'static>; 2] {
    match weights.has_stack("gate_up_proj") {
        true => Part::split("gate_up_proj", 1, [inner; 2]),
        false => ["gate_proj", "up_proj"].map(|name| Part::whole(name, inner)),
    }
}

impl GatedMlp {
    pub fn load(weights: &Weights, hidden: usize, inner: usize, activation: Activation) -> Result<Self> {
        Self::between(weights, [hidden, inner, hidden], activation)
    }

    /// Is given the widths before, inside and after.
    pub fn between(
        weights: &Weights,
        [inputs, inner, outputs]: [usize; 3],
        activation: Activation,
    ) -> Result<Self> {
        let share = weights.share(inner, "down_proj", inner);
        Ok(Self {
            gate_and_up: weights
                .parts(inputs, gate_and_up(weights, inner).map(|part| part.within(&share)))?,
            activation,
            down: weights.last_layer("down_proj", inner, outputs, &share)?,
            share,
        })
    }
}

impl FeedForward for GatedMlp {
    fn forward(&self, x: Tensor<2>, backend: &dyn Backend) -> Result<Tensor<2>> {
        let [gate, up] = self.gate_and_up.forward_each(x);
        self.share.total(self.down.after(self.activation, gate, Some(up), backend), backend)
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
        let share = weights.share(inner, last, inner);
        let first = weights.parts(inputs, [Part::whole(first, inner).within(&share)])?;
        let last = weights.last_layer(last, inner, outputs, &share)?;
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
            Some(before) => (layer.after(before, x, None, backend), *activation),
            None => (layer.forward(x), *activation),
        });
        self.share
            .total(last.into_iter().fold(x, |x, activation| backend.activate(activation, x, None)), backend)
    }
}
