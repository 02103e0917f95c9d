//! The gated feed-forward block.

use burn::tensor::Tensor;

use super::{FeedForward, Pass};
use crate::Result;
use crate::weights::{Linear, Linears, Weights};

pub(crate) struct GatedMlp {
    gate_and_up: Linears<2>,
    down: Linear,
}

impl GatedMlp {
    pub fn load(weights: &Weights, hidden: usize, inner: usize) -> Result<Self> {
        Ok(Self {
            gate_and_up: weights.linears(hidden, [("gate_proj", inner), ("up_proj", inner)])?,
            down: weights.linear("down_proj", inner, hidden)?,
        })
    }
}

impl FeedForward for GatedMlp {
    fn forward(&self, x: Tensor<2>, pass: &Pass) -> Tensor<2> {
        let [gate, up] = self.gate_and_up.forward(x);
        self.down.forward(pass.backend.silu_gate(gate, up))
    }
}
