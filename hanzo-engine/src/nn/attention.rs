//! Causal self-attention with grouped queries and rotary positions.

use std::sync::Arc;

use burn::tensor::Tensor;

use super::{Mixer, Pass, RmsNorm, Rope};
use crate::Result;
use crate::cache::StateKind;
use crate::weights::{Linear, Linears, Weights};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Heads {
    pub queries: usize,
    pub keys: usize,
    pub dim: usize,
}

pub(crate) struct Attention {
    heads: Heads,
    qkv: Linears<3>,
    output: Linear,
    rope: Arc<Rope>,
    qk_norms: Option<[RmsNorm; 2]>,
    window: Option<usize>,
}

impl Attention {
    pub fn load(weights: &Weights, hidden: usize, heads: Heads, rope: Arc<Rope>) -> Result<Self> {
        let (queries, keys) = (heads.queries * heads.dim, heads.keys * heads.dim);
        let qkv = weights.linears(hidden, [("q_proj", queries), ("k_proj", keys), ("v_proj", keys)])?;
        let output = weights.linear("o_proj", queries, hidden)?;
        Ok(Self { heads, qkv, output, rope, qk_norms: None, window: None })
    }

    /// Normalizes each query and key head before it is rotated.
    pub fn with_qk_norms(self, weights: &Weights, epsilon: f32) -> Result<Self> {
        let norm = |name| RmsNorm::load(&weights.at(name), self.heads.dim, epsilon);
        Ok(Self { qk_norms: Some([norm("q_norm")?, norm("k_norm")?]), ..self })
    }

    /// Limits each token to the last `window` positions, its own included.
    pub fn with_window(self, window: Option<usize>) -> Self {
        Self { window, ..self }
    }
}

impl Mixer for Attention {
    fn state(&self) -> StateKind {
        StateKind::Attention { heads: self.heads.keys, head_dim: self.heads.dim }
    }

    fn forward(&self, x: Tensor<2>, layer: usize, pass: &mut Pass) -> Tensor<2> {
        let [mut queries, mut keys, values] = self.qkv.forward(x);
        if let Some([query_norm, key_norm]) = &self.qk_norms {
            (queries, keys) = (query_norm.forward(queries, pass), key_norm.forward(keys, pass));
        }
        let qkv = [pass.rotate(queries, &self.rope), pass.rotate(keys, &self.rope), values];
        let scale = (self.heads.dim as f32).sqrt().recip();
        self.output.forward(pass.cache.attention(layer).attend(pass.step, qkv, scale, self.window))
    }
}
