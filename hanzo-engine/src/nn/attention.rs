//! A decoder's self-attention, with grouped queries and rotary positions.

use std::sync::Arc;

use burn::tensor::Tensor;
use hanzo_engine_kernels::{Activation, PAGE_TOKENS, Scoring, Span};

use super::{Mixer, Norm, Pass, Rope, head_dim};
use crate::backend::HeadNorms;
use crate::cache::StateKind;
use crate::weights::{Linear, Linears, Part, Share, Weights};
use crate::{Error, Result};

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
    is_bidirectional: bool,
    /// Whether its window is a fixed run of positions, which starts afresh at each multiple of its length.
    is_chunked: bool,
    warming: Option<Warming>,
}

/// Sharpens attention as a sequence grows: queries are multiplied by `1 + gain × ln(1 + whole periods so far)`.
#[derive(Clone, Copy)]
pub(crate) struct Warming {
    pub gain: f32,
    pub period: usize,
    /// What the first token counts as.
    pub first: usize,
}

impl Heads {
    pub fn new(queries: usize, keys: usize, dim: usize) -> Result<Self> {
        if !queries.is_multiple_of(keys) || !dim.is_multiple_of(2) || !(2..=4096).contains(&dim) {
            return Err(Error::InvalidModel(format!(
                "{queries} query and {keys} key heads of size {dim} cannot work together"
            )));
        }
        Ok(Self { queries, keys, dim })
    }

    /// A width that is divided among heads, each of which has its own keys.
    pub fn even(width: usize, count: usize) -> Result<Self> {
        Self::new(count, count, head_dim(width, count)?)
    }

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
            is_bidirectional: false,
            is_chunked: false,
            warming: None,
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

    /// Says that tokens see those after them too, so that a window given later lies on both sides.
    pub fn bidirectional(self, is_bidirectional: bool) -> Self {
        Self { is_bidirectional, ..self }
    }

    /// Limits each token to the last `window` positions, its own included. In bidirectional attention it sees that
    /// many on either side, as in transformers.
    pub fn with_window(self, window: Option<usize>) -> Self {
        match window {
            Some(window) if self.is_bidirectional => self.with_reach(window),
            _ => Self { scoring: Scoring { window, ..self.scoring }, ..self },
        }
    }

    /// Limits each token to `reach` positions on either side.
    pub fn with_reach(self, reach: usize) -> Self {
        Self { reach, scoring: Scoring { window: Some(reach + 1), ..self.scoring }, ..self }
    }

    /// Limits each token to its own run of `chunk` positions, which must be whole pages.
    pub fn with_chunks(self, chunk: Option<usize>) -> Self {
        Self { is_chunked: chunk.is_some(), ..self.with_window(chunk) }
    }

    pub fn with_warming(self, warming: Option<Warming>) -> Self {
        Self { warming, ..self }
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
        if let Some(Warming { gain, period, first }) = self.warming {
            let factors = pass
                .step
                .positions()
                .map(|position| 1.0 + gain * (((first + position) / period) as f32).ln_1p());
            queries = queries * pass.backend.upload(factors.collect(), 1);
        }
        let mut spans = pass.step.attention_spans(self.scoring.window.is_some());
        if let Some(chunk) = self.scoring.window.filter(|_| self.is_chunked) {
            spans = spans.into_iter().flat_map(|span| by_chunks(span, chunk)).collect();
        }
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

/// Makes each chunk that a span touches a sequence of its own.
fn by_chunks(span: Span<'_>, chunk: usize) -> impl Iterator<Item = Span<'_>> {
    let end = span.start + span.len;
    (span.start / chunk * chunk..end).step_by(chunk).map(move |origin| {
        let start = span.start.max(origin);
        let (len, pages) = (end.min(origin + chunk) - start, &span.pages[origin / PAGE_TOKENS..]);
        Span { start: start - origin, len, pages, ..span }
    })
}
