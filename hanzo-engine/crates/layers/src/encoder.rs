//! Encoders of text, images and sound, in which each token sees its whole input unless it is told otherwise.

use burn::tensor::Tensor;
use hanzo_engine_backend::{Backend, KvCache, contiguous_block_table, non_causal_spans};
use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::{Activation, AttentionParams, CacheType};
use hanzo_engine_types::{AttentionSpan, KV_BLOCK_SIZE};

use crate::weights::{Linear, Linears, RowSlice, Weights};
use crate::{CancelCheck, FeedForward, Heads, Mlp, Norm};

pub struct Encoder {
    pub layers: Vec<EncoderLayer>,
    pub heads: Heads,
    pub scoring: AttentionParams,
    cache_type: CacheType,
}

pub struct EncoderLayer {
    pub attention_norm: Norm,
    pub qkv: Linears<3>,
    pub output: Linear,
    pub attention_scale: Option<f32>,
    pub feed_forward_norm: Norm,
    pub feed_forward: Box<dyn FeedForward>,
}

/// That of the usual encoder, which has layer norms and no gate.
#[derive(Clone, Copy)]
pub struct EncoderConfig {
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub layers: usize,
    pub heads: usize,
    pub epsilon: f32,
    pub activation: Activation,
}

/// What a family calls the parts of the usual layer.
pub struct EncoderNames {
    pub norms: [&'static str; 2],
    pub output: &'static str,
    pub mlp: [&'static str; 2],
    /// Whether a head's neighbours rotate together, rather than its halves.
    pub interleaved_rope: bool,
}

/// Which tokens each token sees.
#[derive(Clone, Copy)]
pub enum EncoderMask<'a> {
    Full,
    Causal,
    /// Those in its own run, given the runs' lengths. In the layers that are listed, it sees all.
    Windows(&'a [usize], &'a [usize]),
    /// For each run of tokens in turn: its length, and how many of the first tokens it sees.
    Prefixes(&'a [[usize; 2]]),
}

/// What the tokens of an encoder's layer can see.
pub struct EncoderAttentionContext<'a> {
    pub backend: &'a dyn Backend,
    /// Nothing outlives a layer, so they can all use one.
    pub cache: &'a mut dyn KvCache,
    pub spans: &'a [AttentionSpan<'a>],
    /// For the queries, if they do not see what `spans` says.
    pub query_spans: Option<&'a [AttentionSpan<'a>]>,
    pub head_dim: usize,
    pub scoring: AttentionParams,
    pub rope_table: Option<&'a Tensor<2>>,
}

impl EncoderNames {
    /// SigLIP's too.
    pub const CLIP: Self = Self {
        norms: ["layer_norm1", "layer_norm2"],
        output: "out_proj",
        mlp: ["mlp.fc1", "mlp.fc2"],
        interleaved_rope: false,
    };
    pub const LLAMA: Self =
        Self { norms: ["input_layernorm", "post_attention_layernorm"], output: "o_proj", ..Self::CLIP };
}

impl Encoder {
    pub fn new(
        weights: &Weights,
        heads: Heads,
        layers: impl Iterator<Item = Result<EncoderLayer>>,
    ) -> Result<Self> {
        let (scoring, cache_type) =
            (AttentionParams::for_head_dim(heads.head_dim), weights.scratch_cache_type());
        Ok(Self { layers: layers.collect::<Result<_>>()?, heads, scoring, cache_type })
    }

    /// The usual layers, which are numbered under `weights`.
    pub fn load(weights: &Weights, names: &EncoderNames, shape: EncoderConfig) -> Result<Self> {
        let layers = (0..shape.layers).map(|index| EncoderLayer::load(&weights.at(index), names, shape));
        Self::new(weights, Heads::multi_head(shape.hidden_size, shape.heads)?, layers)
    }

    /// Returns the outputs of the layers at `taps`, and then of the last.
    pub fn forward_with_hidden_states(
        &self,
        mut x: Tensor<2>,
        (reach, angles): (EncoderMask, Option<&Tensor<2>>),
        taps: &[usize],
        backend: &dyn Backend,
        still_wanted: CancelCheck,
    ) -> Result<Vec<Tensor<2>>> {
        let (all, head_dim) = ([x.dims()[0]], self.heads.head_dim);
        let (lens, whole_layers) =
            if let EncoderMask::Windows(lens, layers) = reach { (lens, layers) } else { (&all[..], &[][..]) };
        let pages = contiguous_block_table(lens.iter().map(|len| len.next_multiple_of(KV_BLOCK_SIZE)).sum());
        let mut cache = backend.new_kv_cache(self.cache_type, self.heads.kv_heads, head_dim);
        cache.grow(pages.len(), pages.len())?;
        let (whole, windowed) = (spans(&all, &pages), spans(lens, &pages));
        let reads: Option<Vec<_>> = match reach {
            EncoderMask::Full | EncoderMask::Windows(..) => None,
            EncoderMask::Causal => Some(vec![AttentionSpan { lookahead: 0, ..whole[0] }]),
            EncoderMask::Prefixes(runs) => {
                Some(runs.iter().flat_map(|&[len, seen]| non_causal_spans(len, seen, &pages)).collect())
            }
        };
        let mut outputs = Vec::new();
        for (index, layer) in self.layers.iter().enumerate() {
            still_wanted()?;
            let spans = if whole_layers.contains(&index) { &whole } else { &windowed };
            let (cache, reads, scoring) = (&mut *cache, reads.as_deref(), self.scoring);
            x = layer.forward(
                x,
                &mut EncoderAttentionContext {
                    backend,
                    cache,
                    spans,
                    query_spans: reads,
                    head_dim,
                    scoring,
                    rope_table: angles,
                },
            )?;
            outputs.extend(taps.contains(&index).then(|| x.clone()));
        }
        outputs.push(x);
        Ok(outputs)
    }

    pub fn forward(
        &self,
        x: Tensor<2>,
        reach: EncoderMask,
        angles: Option<&Tensor<2>>,
        backend: &dyn Backend,
        still_wanted: CancelCheck,
    ) -> Result<Tensor<2>> {
        Ok(self.forward_with_hidden_states(x, (reach, angles), &[], backend, still_wanted)?.remove(0))
    }
}

impl EncoderLayer {
    pub fn load(weights: &Weights, names: &EncoderNames, shape: EncoderConfig) -> Result<Self> {
        let (EncoderConfig { hidden_size: width, intermediate_size: inner, .. }, attention) =
            (shape, weights.at("self_attn"));
        let (dim, mut qkv) = (
            head_dim(width, shape.heads)?,
            ["q_proj", "k_proj", "v_proj"].map(|name| RowSlice::whole(name, width)),
        );
        qkv.iter_mut()
            .take(2)
            .filter(|_| names.interleaved_rope)
            .for_each(|part| *part = part.with_interleaved_rope(dim, dim));
        let [first, second] = names.norms.map(|name| Norm::layer(&weights.at(name), width, shape.epsilon));
        Ok(Self {
            attention_norm: first?,
            qkv: attention.linear_slices(width, qkv)?,
            output: attention.linear(names.output, width, width)?,
            attention_scale: None,
            feed_forward_norm: second?,
            feed_forward: Box::new(Mlp::load(weights, names.mlp, [width, inner, width], shape.activation)?),
        })
    }

    pub fn attend(&self, x: Tensor<2>, view: &mut EncoderAttentionContext) -> Tensor<2> {
        let [queries, keys, values] = self.qkv.forward_each(x);
        let [queries, keys] = view.rope_table.into_iter().fold([queries, keys], |heads, angles| {
            view.backend.apply_rope(heads, None, angles.clone(), view.head_dim)
        });
        let heads = match view.query_spans {
            Some(reads) => {
                view.cache.write(view.spans, [keys, values]);
                view.cache.paged_attention(reads, queries, view.scoring, None)
            }
            None => view.cache.write_and_attend(view.spans, [queries, keys, values], view.scoring, None),
        };
        self.attention_scale.into_iter().fold(self.output.forward(heads), Tensor::mul_scalar)
    }

    /// Normalizes before each block.
    fn forward(&self, x: Tensor<2>, view: &mut EncoderAttentionContext) -> Result<Tensor<2>> {
        let x = self.attend(self.attention_norm.forward(x.clone(), view.backend), view) + x;
        Ok(self
            .feed_forward
            .forward(self.feed_forward_norm.forward(x.clone(), view.backend), view.backend)?
            + x)
    }
}

/// Runs of these lengths, each of which starts on a page.
fn spans<'a>(lens: &[usize], mut pages: &'a [u32]) -> Vec<AttentionSpan<'a>> {
    let span = |&len: &usize| {
        let own;
        (own, pages) = pages.split_at(len.div_ceil(KV_BLOCK_SIZE));
        AttentionSpan { start: 0, len, lookahead: usize::MAX, block_table: own }
    };
    lens.iter().map(span).collect()
}

pub fn head_dim(width: usize, heads: usize) -> Result<usize> {
    let mismatch =
        || Error::InvalidModel(format!("a width of {width} cannot be divided among {heads} heads"));
    width.is_multiple_of(heads).then_some(width / heads).ok_or_else(mismatch)
}
