//! A decoder's self-attention, with grouped queries and rotary positions.

use std::sync::Arc;

use burn::tensor::Tensor;
use hanzo_engine_kernels::Span;

use super::{Mixer, Norm, Pass, Rope};
use crate::Result;
use crate::backend::HeadNorms;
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
    qk_norms: Option<HeadNorms>,
    scale: f32,
    window: Option<usize>,
    /// The most later positions that a token sees, among those that see each other.
    reach: usize,
}

impl Attention {
    pub fn load(weights: &Weights, hidden: usize, heads: Heads, rope: Arc<Rope>) -> Result<Self> {
        let (queries, keys) = (heads.queries * heads.dim, heads.keys * heads.dim);
        let qkv = weights.linears(hidden, [("q_proj", queries), ("k_proj", keys), ("v_proj", keys)])?;
        let output = weights.linear("o_proj", queries, hidden)?;
        let scale = (heads.dim as f32).sqrt().recip();
        Ok(Self { heads, qkv, output, rope, qk_norms: None, scale, window: None, reach: usize::MAX })
    }

    /// Normalizes each query and key head before it is rotated.
    pub fn with_qk_norms(
        self,
        weights: &Weights,
        load: impl Fn(&Weights, usize) -> Result<Norm>,
    ) -> Result<Self> {
        let norm = |name| load(&weights.at(name), self.heads.dim);
        Ok(Self { qk_norms: Some(Norm::of_heads([norm("q_norm")?, norm("k_norm")?])), ..self })
    }

    /// Limits each token to the last `window` positions, its own included.
    pub fn with_window(self, window: Option<usize>) -> Self {
        Self { window, ..self }
    }

    /// Limits each token to `reach` positions on either side.
    pub fn with_reach(self, reach: usize) -> Self {
        Self { window: Some(reach + 1), reach, ..self }
    }

    /// Replaces the factor of the scores, which is usually one over the root of the head size.
    pub fn with_scale(self, scale: f32) -> Self {
        Self { scale, ..self }
    }
}

impl Mixer for Attention {
    fn state(&self) -> StateKind {
        StateKind::Attention { heads: self.heads.keys, head_dim: self.heads.dim }
    }

    fn forward(&self, x: Tensor<2>, layer: usize, pass: &mut Pass) -> Tensor<2> {
        let [queries, keys, values] = self.qkv.forward(x);
        let [queries, keys] =
            pass.backend.rotate([queries, keys], self.qk_norms.clone(), pass.angles_of(&self.rope));
        let qkv = [queries, keys, values];
        let spans: Vec<_> =
            pass.spans.iter().map(|span| Span { ahead: span.ahead.min(self.reach), ..*span }).collect();
        self.output.forward(pass.cache.attention(layer).attend(&spans, qkv, self.scale, self.window))
    }
}
