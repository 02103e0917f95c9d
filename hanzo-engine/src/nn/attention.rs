//! A decoder's self-attention, with grouped queries and rotary positions.

use std::sync::Arc;

use burn::tensor::Tensor;
use hanzo_engine_kernels::{Activation, Scoring};

use super::{Mixer, Norm, Pass, Rope};
use crate::Result;
use crate::backend::HeadNorms;
use crate::cache::StateKind;
use crate::weights::{Linear, Linears, Part, Share, Weights};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Heads {
    pub queries: usize,
    pub keys: usize,
    pub dim: usize,
}

pub(crate) struct Attention {
    /// Of the key heads. `heads` counts only those that it has.
    share: Share,
    heads: Heads,
    qkv: Linears<3>,
    /// Its sigmoid multiplies the heads' outputs.
    gate: Option<Linear>,
    output: Linear,
    rope: Option<Arc<Rope>>,
    qk_norms: Option<HeadNorms>,
    scoring: Scoring,
    sinks: Option<Tensor<1>>,
    /// The most later positions that a token sees, among those that see each other.
    reach: usize,
}

impl Heads {
    /// The layers that make the queries, keys and values, which may be stored as one.
    pub fn parts(self, weights: &Weights) -> [Part<'static>; 3] {
        let (queries, keys) = (self.queries * self.dim, self.keys * self.dim);
        match weights.has("qkv_proj.weight") {
            true => Part::split("qkv_proj", 1, [queries, keys, keys]),
            false => {
                [Part::whole("q_proj", queries), Part::whole("k_proj", keys), Part::whole("v_proj", keys)]
            }
        }
    }
}

impl Attention {
    /// It has sinks if the checkpoint has them.
    pub fn load(
        weights: &Weights,
        hidden: usize,
        heads: Heads,
        qkv: [Part; 3],
        rope: Arc<Rope>,
    ) -> Result<Self> {
        let inner = heads.queries * heads.dim;
        let share = weights.share(heads.keys, "o_proj", inner);
        let (queries, sinks) = (share.of(heads.queries), || weights.values("sinks", &[heads.queries]));
        Ok(Self {
            heads: Heads { queries: queries.len(), keys: share.own.len(), ..heads },
            qkv: weights.parts(hidden, qkv.map(|part| part.within(&share)))?,
            gate: None,
            output: weights.last_layer("o_proj", inner, hidden, &share)?,
            rope: Some(rope),
            qk_norms: None,
            scoring: Scoring::of_heads(heads.dim),
            sinks: weights
                .has("sinks")
                .then(sinks)
                .transpose()?
                .map(|all| weights.upload(all[queries].to_vec(), 1).flatten(0, 1)),
            reach: usize::MAX,
            share,
        })
    }

    pub fn with_gate(self, weights: &Weights, hidden: usize, gate: Part) -> Result<Self> {
        Ok(Self { gate: Some(weights.parts(hidden, [gate.within(&self.share)])?), ..self })
    }

    /// With `false`, its queries and keys go to the cache as they are, and it has no sense of position.
    pub fn with_rope(self, rotates: bool) -> Self {
        Self { rope: self.rope.filter(|_| rotates), ..self }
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
        Self { scoring: Scoring { window, ..self.scoring }, ..self }
    }

    /// Limits each token to `reach` positions on either side.
    pub fn with_reach(self, reach: usize) -> Self {
        Self { reach, ..self.with_window(Some(reach + 1)) }
    }

    /// Replaces the factor of the scores, which is usually one over the root of the head size.
    pub fn with_scale(self, scale: f32) -> Self {
        Self { scoring: Scoring { scale, ..self.scoring }, ..self }
    }

    pub fn with_soft_cap(self, soft_cap: Option<f32>) -> Self {
        Self { scoring: Scoring { soft_cap, ..self.scoring }, ..self }
    }
}

impl Mixer for Attention {
    fn state(&self) -> StateKind {
        StateKind::Attention { heads: self.heads.keys, head_dim: self.heads.dim, window: self.scoring.window }
    }

    fn forward(&self, x: Tensor<2>, layer: usize, pass: &mut Pass) -> Result<Tensor<2>> {
        let [mut queries, mut keys, values] = self.qkv.forward_each(x.clone());
        if let Some(rope) = &self.rope {
            [queries, keys] = pass.rotate(rope, [queries, keys], self.qk_norms.clone(), self.heads.dim);
        }
        let mut spans = pass.step.attention_spans(self.scoring.window.is_some());
        spans.iter_mut().for_each(|span| span.ahead = span.ahead.min(self.reach));
        let heads = pass.cache.attention(layer).attend(
            &spans,
            [queries, keys, values],
            self.scoring,
            self.sinks.clone(),
        );
        let own = match &self.gate {
            Some(gate) => self.output.after(Activation::Sigmoid, gate.forward(x), Some(heads), pass.backend),
            None => self.output.forward(heads),
        };
        self.share.total(own, pass.backend)
    }
}
