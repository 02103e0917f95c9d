//! The transformer encoder that text, vision and audio models share.
//!
//! On a CPU, attention over whole windows has a kernel of its own. Other masks, and GPUs, use the decoder's paged
//! attention over a scratch KV cache. No keys or values outlive their layer, so one cache serves all the layers in turn.
//! Masks are expressed as attention spans, and never as tensors.

use burn::tensor::Tensor;
use hanzo_engine_backend::{Backend, KvCache, contiguous_block_table, non_causal_spans};
use hanzo_engine_core::Result;
use hanzo_engine_cpu::{Activation, AttentionParams, CacheType, EncoderAttentionParams};
use hanzo_engine_types::{AttentionSpan, KV_BLOCK_SIZE};

use crate::weights::{Linear, Linears, RowSlice, Weights};
use crate::{CancelCheck, FeedForward, Heads, Mlp, Norm, head_dim};

/// In shorter windows attention is too small a part of the work for rounding its operands to be worth any accuracy.
const MIN_ROUNDED_WINDOW: usize = 256;

/// A stack of pre-norm layers, with no embedding and no final norm.
pub struct Encoder {
    pub layers: Vec<EncoderLayer>,
    pub heads: Heads,
    pub params: AttentionParams,
    cache_type: CacheType,
    may_round_attention: bool,
}

pub struct EncoderLayer {
    pub attention_norm: Norm,
    pub qkv: Linears<3>,
    pub output: Linear,
    /// Multiplies the output of the attention block.
    pub attention_scale: Option<f32>,
    pub feed_forward_norm: Norm,
    pub feed_forward: Box<dyn FeedForward>,
}

/// The sizes of a standard encoder, which has layer norms and an MLP with no gate.
#[derive(Clone, Copy)]
pub struct EncoderConfig {
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub layers: usize,
    pub heads: usize,
    pub epsilon: f32,
    pub activation: Activation,
}

/// How a checkpoint names and orders the tensors of a standard layer.
pub struct EncoderNames {
    /// The norm before attention, and that before the MLP.
    pub norms: [&'static str; 2],
    /// The attention block's output projection.
    pub output: &'static str,
    pub mlp: [&'static str; 2],
    /// Whether the checkpoint's rope rotates neighbouring elements together, rather than a head's two halves.
    pub interleaved_rope: bool,
}

impl EncoderNames {
    /// The naming that CLIP set, and that most vision encoders follow.
    pub const CLIP: Self = Self {
        norms: ["layer_norm1", "layer_norm2"],
        output: "out_proj",
        mlp: ["mlp.fc1", "mlp.fc2"],
        interleaved_rope: false,
    };
    /// The naming of encoders that call their norms and their output projection as a decoder does.
    pub const DECODER_STYLE: Self =
        Self { norms: ["input_layernorm", "post_attention_layernorm"], output: "o_proj", ..Self::CLIP };
}

/// Which tokens each token attends to.
#[derive(Clone, Copy)]
pub enum EncoderMask<'a> {
    Full,
    Causal,
    /// The first list has the lengths of consecutive windows, and a token attends only within its own. The second has
    /// the indices of the layers that use full attention instead.
    Windows(&'a [usize], &'a [usize]),
    /// For each run of tokens in turn: its length, and how many of the input's first tokens it attends to.
    Prefixes(&'a [[usize; 2]]),
}

/// What the attention block of an [`EncoderLayer`] needs besides its input.
pub struct EncoderAttentionContext<'a> {
    pub backend: &'a dyn Backend,
    pub cache: &'a mut dyn KvCache,
    /// Where the keys and values are written, and by default what the queries attend to.
    pub spans: &'a [AttentionSpan<'a>],
    /// What the queries attend to, if that differs from `spans`.
    pub query_spans: Option<&'a [AttentionSpan<'a>]>,
    pub head_dim: usize,
    pub params: AttentionParams,
    pub rope_table: Option<&'a Tensor<2>>,
}

impl Encoder {
    pub fn new(
        weights: &Weights,
        heads: Heads,
        layers: impl Iterator<Item = Result<EncoderLayer>>,
    ) -> Result<Self> {
        Ok(Self {
            layers: layers.collect::<Result<_>>()?,
            heads,
            params: AttentionParams::for_head_dim(heads.head_dim),
            cache_type: weights.scratch_cache_type(),
            may_round_attention: weights.may_round_attention(),
        })
    }

    /// Loads standard layers, which are numbered directly under `weights`.
    pub fn load(weights: &Weights, names: &EncoderNames, config: EncoderConfig) -> Result<Self> {
        let layers = (0..config.layers).map(|index| EncoderLayer::load(&weights.at(index), names, config));
        Self::new(weights, Heads::multi_head(config.hidden_size, config.heads)?, layers)
    }

    pub fn forward(
        &self,
        x: Tensor<2>,
        mask: EncoderMask,
        rope_table: Option<&Tensor<2>>,
        backend: &dyn Backend,
        check_cancelled: CancelCheck,
    ) -> Result<Tensor<2>> {
        let mut outputs =
            self.forward_with_hidden_states(x, (mask, rope_table), &[], backend, check_cancelled)?;
        Ok(outputs.remove(0))
    }

    /// Returns the outputs of the layers in `output_layers`, in the layers' order, and then that of the last layer.
    pub fn forward_with_hidden_states(
        &self,
        mut x: Tensor<2>,
        (mask, rope_table): (EncoderMask, Option<&Tensor<2>>),
        output_layers: &[usize],
        backend: &dyn Backend,
        check_cancelled: CancelCheck,
    ) -> Result<Vec<Tensor<2>>> {
        let one_window = [x.dims()[0]];
        let (window_lens, full_attention_layers): (&[usize], &[usize]) = match mask {
            EncoderMask::Windows(lens, layers) => (lens, layers),
            _ => (&one_window, &[]),
        };
        let slots = window_lens.iter().map(|len| len.next_multiple_of(KV_BLOCK_SIZE)).sum();
        let block_table = contiguous_block_table(slots);
        let mut cache = backend.new_kv_cache(self.cache_type, self.heads.kv_heads, self.heads.head_dim);
        let uncached_params = self.uncached_params(mask, backend);
        if uncached_params.is_none() {
            cache.grow(block_table.len(), block_table.len())?;
        }

        let full_spans = window_spans(&one_window, &block_table);
        let windowed_spans = window_spans(window_lens, &block_table);
        let query_spans = match mask {
            EncoderMask::Full | EncoderMask::Windows(..) => None,
            EncoderMask::Causal => Some(vec![AttentionSpan { lookahead: 0, ..full_spans[0] }]),
            EncoderMask::Prefixes(runs) => Some(
                runs.iter().flat_map(|&[len, prefix]| non_causal_spans(len, prefix, &block_table)).collect(),
            ),
        };

        let mut outputs = Vec::new();
        for (index, layer) in self.layers.iter().enumerate() {
            check_cancelled()?;
            let mut context = EncoderAttentionContext {
                backend,
                cache: &mut *cache,
                spans: if full_attention_layers.contains(&index) { &full_spans } else { &windowed_spans },
                query_spans: query_spans.as_deref(),
                head_dim: self.heads.head_dim,
                params: self.params,
                rope_table,
            };
            x = layer.forward(x, &mut context, uncached_params)?;
            if output_layers.contains(&index) {
                outputs.push(x.clone());
            }
        }
        outputs.push(x);
        Ok(outputs)
    }

    /// The parameters of [`Backend::encoder_attention`], if that can stand in for paged attention and is faster.
    fn uncached_params(&self, mask: EncoderMask, backend: &dyn Backend) -> Option<EncoderAttentionParams> {
        let AttentionParams { scale, window: None, soft_cap: None } = self.params else { return None };
        let sees_whole_windows = matches!(mask, EncoderMask::Full | EncoderMask::Windows(..));
        let params = EncoderAttentionParams {
            head_dim: self.heads.head_dim,
            scale,
            may_round: self.may_round_attention,
        };
        (sees_whole_windows && backend.has_fast_encoder_attention()).then_some(params)
    }
}

impl EncoderLayer {
    pub fn load(weights: &Weights, names: &EncoderNames, config: EncoderConfig) -> Result<Self> {
        let EncoderConfig { hidden_size, intermediate_size, .. } = config;
        let head_dim = head_dim(hidden_size, config.heads)?;
        let [mut q, mut k, v] = ["q_proj", "k_proj", "v_proj"].map(|name| RowSlice::whole(name, hidden_size));
        if names.interleaved_rope {
            q = q.with_interleaved_rope(head_dim, head_dim);
            k = k.with_interleaved_rope(head_dim, head_dim);
        }
        let attention = weights.at("self_attn");
        let norm = |name| Norm::layer(&weights.at(name), hidden_size, config.epsilon);
        let mlp_sizes = [hidden_size, intermediate_size, hidden_size];
        Ok(Self {
            attention_norm: norm(names.norms[0])?,
            qkv: attention.linear_slices(hidden_size, [q, k, v])?,
            output: attention.linear(names.output, hidden_size, hidden_size)?,
            attention_scale: None,
            feed_forward_norm: norm(names.norms[1])?,
            feed_forward: Box::new(Mlp::load(weights, names.mlp, mlp_sizes, config.activation)?),
        })
    }

    /// The pre-norm form of the layer. With `uncached_params`, the context's cache is not used.
    fn forward(
        &self,
        x: Tensor<2>,
        context: &mut EncoderAttentionContext,
        uncached_params: Option<EncoderAttentionParams>,
    ) -> Result<Tensor<2>> {
        let backend = context.backend;
        let qkv = self.project_qkv(self.attention_norm.forward(x.clone(), backend), context);
        let attended = match uncached_params {
            Some(mut params) => {
                let lens = Vec::from_iter(context.spans.iter().map(|span| span.len));
                params.may_round &= lens.iter().any(|&len| len >= MIN_ROUNDED_WINDOW);
                backend.encoder_attention(qkv, &lens, params, None)
            }
            None => context.paged_attention(qkv),
        };
        let x = backend.add_residual(self.output.forward(attended), self.attention_scale.unwrap_or(1.0), x);
        let normalized = self.feed_forward_norm.forward(x.clone(), backend);
        Ok(backend.add_residual(self.feed_forward.forward(normalized, backend)?, 1.0, x))
    }

    /// The attention block alone, with no norm and no residual, for models that arrange those differently.
    pub fn attend(&self, x: Tensor<2>, context: &mut EncoderAttentionContext) -> Tensor<2> {
        let qkv = self.project_qkv(x, context);
        let output = self.output.forward(context.paged_attention(qkv));
        match self.attention_scale {
            Some(scale) => output.mul_scalar(scale),
            None => output,
        }
    }

    fn project_qkv(&self, x: Tensor<2>, context: &EncoderAttentionContext) -> [Tensor<2>; 3] {
        let [mut queries, mut keys, values] = self.qkv.forward_each(x);
        if let Some(table) = context.rope_table {
            [queries, keys] =
                context.backend.apply_rope([queries, keys], None, table.clone(), context.head_dim);
        }
        [queries, keys, values]
    }
}

impl EncoderAttentionContext<'_> {
    fn paged_attention(&mut self, [queries, keys, values]: [Tensor<2>; 3]) -> Tensor<2> {
        match self.query_spans {
            Some(query_spans) => {
                self.cache.write(self.spans, [keys, values]);
                self.cache.paged_attention(query_spans, queries, self.params, None)
            }
            None => self.cache.write_and_attend(self.spans, [queries, keys, values], self.params, None),
        }
    }
}

/// A bidirectional span for each window. Each starts on a KV block of its own.
fn window_spans<'a>(window_lens: &[usize], mut free_blocks: &'a [u32]) -> Vec<AttentionSpan<'a>> {
    let mut spans = Vec::with_capacity(window_lens.len());
    for &len in window_lens {
        let (block_table, rest) = free_blocks.split_at(len.div_ceil(KV_BLOCK_SIZE));
        free_blocks = rest;
        spans.push(AttentionSpan { start: 0, len, lookahead: usize::MAX, block_table });
    }
    spans
}
