//! The blocks of FLUX's transformer. The step's embedding gives each sublayer a shift, a scale and a gate (adaLN).
//!
//! Tokens go through a block in chunks, to keep their activations in the CPU's cache. Since every token attends to every
//! other, a block makes two passes: the first writes all the chunks' keys and values, and the second attends.

use burn::tensor::Tensor;
use hanzo_engine_backend::{Backend, HeadNorms, KvCache, non_causal_spans};
use hanzo_engine_core::Result;
use hanzo_engine_cpu::{Activation, AttentionParams};
use hanzo_engine_layers::weights::{Linear, Linears, RowSlice, Weights, interleaved_rope_row};
use hanzo_engine_layers::{FeedForward, Mlp, Norm};
use hanzo_engine_types::AttentionSpan;

const EPSILON: f32 = 1e-6;
const MLP_RATIO: usize = 4;
const CHUNK_TOKENS: usize = 256;

/// What all the blocks of one denoising step share.
pub(super) struct StepContext<'a> {
    pub backend: &'a dyn Backend,
    pub step_embedding: Tensor<2>,
    /// For the text's tokens, and then the image's.
    pub rope_table: Tensor<2>,
    pub cache: &'a mut dyn KvCache,
    /// All the tokens.
    pub span: AttentionSpan<'a>,
    pub head_dim: usize,
}

impl StepContext<'_> {
    /// Projects the step's embedding to `N` vectors: shifts, scales and gates.
    pub fn modulation<const N: usize>(&self, projection: &Linear) -> [Tensor<2>; N] {
        let all = projection.forward(self.step_embedding.clone());
        let hidden_size = all.dims()[1] / N;
        std::array::from_fn(|index| all.clone().narrow(1, index * hidden_size, hidden_size))
    }

    /// A layer norm whose weight is `1 + scale`, and whose bias is `shift`.
    pub fn adaptive_norm(&self, x: Tensor<2>, shift: &Tensor<2>, scale: &Tensor<2>) -> Tensor<2> {
        self.backend.layer_norm(x, (scale.clone() + 1.0).flatten(0, 1), shift.clone().flatten(0, 1), EPSILON)
    }

    /// Normalizes and rotates the heads of the tokens from `start` on. Stores their keys and values, and returns their
    /// queries.
    fn write_kv(
        &mut self,
        [queries, keys, values]: [Tensor<2>; 3],
        qk_norms: &HeadNorms,
        start: usize,
    ) -> Tensor<2> {
        let [len, _] = queries.dims();
        let rope_table = self.rope_table.clone().narrow(0, start, len);
        let [queries, keys] =
            self.backend.apply_rope([queries, keys], Some(qk_norms.clone()), rope_table, self.head_dim);
        self.cache.write(&[AttentionSpan { start, len, ..self.span }], [keys, values]);
        queries
    }

    /// Every token's keys and values must have been written.
    fn attend(&self, queries: Tensor<2>) -> Tensor<2> {
        let spans = Vec::from_iter(non_causal_spans(queries.dims()[0], self.span.len, self.span.block_table));
        self.cache.paged_attention(&spans, queries, AttentionParams::for_head_dim(self.head_dim), None)
    }
}

/// The text and the image have weights of their own, and meet only in attention.
pub(super) struct DoubleStreamBlock {
    text: Stream,
    image: Stream,
}

impl DoubleStreamBlock {
    pub fn load(weights: &Weights, hidden_size: usize, head_dim: usize) -> Result<Self> {
        Ok(Self {
            text: Stream::load(weights, &TEXT_NAMES, hidden_size, head_dim)?,
            image: Stream::load(weights, &IMAGE_NAMES, hidden_size, head_dim)?,
        })
    }

    /// Returns the text's hidden states, and the image's.
    pub fn forward(
        &self,
        text: Tensor<2>,
        image: Tensor<2>,
        context: &mut StepContext,
    ) -> Result<(Tensor<2>, Tensor<2>)> {
        let [text_len, _] = text.dims();
        let text = self.text.first_pass(&text, 0, context);
        let image = self.image.first_pass(&image, text_len, context);
        Ok((self.text.second_pass(text, context)?, self.image.second_pass(image, context)?))
    }
}

/// The tensor names of one stream of a double block.
struct StreamNames {
    modulation: &'static str,
    /// The original checkpoint has this, and diffusers has `qkv`.
    fused_qkv: &'static str,
    qkv: [&'static str; 3],
    qk_norms: [&'static str; 2],
    output: &'static str,
    mlp: &'static str,
}

const TEXT_NAMES: StreamNames = StreamNames {
    modulation: "norm1_context.linear",
    fused_qkv: "txt_attn.qkv",
    qkv: ["attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"],
    qk_norms: ["attn.norm_added_q", "attn.norm_added_k"],
    output: "attn.to_add_out",
    mlp: "ff_context.net",
};

const IMAGE_NAMES: StreamNames = StreamNames {
    modulation: "norm1.linear",
    fused_qkv: "img_attn.qkv",
    qkv: ["attn.to_q", "attn.to_k", "attn.to_v"],
    qk_norms: ["attn.norm_q", "attn.norm_k"],
    output: "attn.to_out.0",
    mlp: "ff.net",
};

struct Stream {
    modulation: Linear,
    qkv: Linears<3>,
    qk_norms: HeadNorms,
    output: Linear,
    mlp: Mlp,
}

/// What a stream's first pass leaves for its second.
struct PendingStream {
    /// Each chunk's input and queries.
    chunks: Vec<(Tensor<2>, Tensor<2>)>,
    attention_gate: Tensor<2>,
    mlp_shift: Tensor<2>,
    mlp_scale: Tensor<2>,
    mlp_gate: Tensor<2>,
}

impl Stream {
    fn load(weights: &Weights, names: &StreamNames, hidden_size: usize, head_dim: usize) -> Result<Self> {
        let qkv = projection_slices(weights, names.fused_qkv, names.qkv, [hidden_size; 3], head_dim);
        let mlp_sizes = [hidden_size, MLP_RATIO * hidden_size, hidden_size];
        Ok(Self {
            modulation: weights.linear(names.modulation, hidden_size, 6 * hidden_size)?,
            qkv: weights.linear_slices(hidden_size, qkv)?,
            qk_norms: load_qk_norms(weights, names.qk_norms, head_dim)?,
            output: weights.linear(names.output, hidden_size, hidden_size)?,
            mlp: Mlp::load(&weights.at(names.mlp), ["0.proj", "2"], mlp_sizes, Activation::GeluTanh)?,
        })
    }

    /// `start` is the position of the stream's first token among all the tokens.
    fn first_pass(&self, x: &Tensor<2>, start: usize, context: &mut StepContext) -> PendingStream {
        let [shift, scale, attention_gate, mlp_shift, mlp_scale, mlp_gate] =
            context.modulation(&self.modulation);
        let mut chunks = Vec::new();
        for (offset, chunk) in token_chunks(x) {
            let qkv = self.qkv.forward_each(context.adaptive_norm(chunk.clone(), &shift, &scale));
            chunks.push((chunk, context.write_kv(qkv, &self.qk_norms, start + offset)));
        }
        PendingStream { chunks, attention_gate, mlp_shift, mlp_scale, mlp_gate }
    }

    fn second_pass(&self, pending: PendingStream, context: &StepContext) -> Result<Tensor<2>> {
        let mut outputs = Vec::new();
        for (x, queries) in pending.chunks {
            let x = self.output.forward(context.attend(queries)) * pending.attention_gate.clone() + x;
            let normalized = context.adaptive_norm(x.clone(), &pending.mlp_shift, &pending.mlp_scale);
            outputs.push(self.mlp.forward(normalized, context.backend)? * pending.mlp_gate.clone() + x);
        }
        Ok(Tensor::cat(outputs, 0))
    }
}

/// The text and the image are one sequence, and attention runs in parallel with the MLP.
pub(super) struct SingleStreamBlock {
    modulation: Linear,
    qkv_and_up: Linears<4>,
    qk_norms: HeadNorms,
    /// This and `down` are stored as one layer. Kept apart, their large inputs need not be concatenated.
    attention_output: Linear,
    down: Linear,
}

impl SingleStreamBlock {
    pub fn load(weights: &Weights, hidden_size: usize, head_dim: usize) -> Result<Self> {
        let intermediate_size = MLP_RATIO * hidden_size;
        let names = ["attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp"];
        let sizes = [hidden_size, hidden_size, hidden_size, intermediate_size];
        let joined_size = hidden_size + intermediate_size;
        Ok(Self {
            modulation: weights.linear("norm.linear", hidden_size, 3 * hidden_size)?,
            qkv_and_up: weights
                .linear_slices(hidden_size, projection_slices(weights, "linear1", names, sizes, head_dim))?,
            qk_norms: load_qk_norms(weights, ["attn.norm_q", "attn.norm_k"], head_dim)?,
            attention_output: weights.linear_columns(
                "proj_out",
                [joined_size, hidden_size],
                0..hidden_size,
            )?,
            down: weights.linear_columns("proj_out", [joined_size, hidden_size], hidden_size..joined_size)?,
        })
    }

    pub fn forward(&self, x: Tensor<2>, context: &mut StepContext) -> Tensor<2> {
        let [shift, scale, gate] = context.modulation(&self.modulation);
        let mut chunks = Vec::new();
        for (start, chunk) in token_chunks(&x) {
            let [queries, keys, values, up] =
                self.qkv_and_up.forward_each(context.adaptive_norm(chunk, &shift, &scale));
            let queries = context.write_kv([queries, keys, values], &self.qk_norms, start);
            let mlp_output = self.down.forward_activated(Activation::GeluTanh, up, None, context.backend);
            chunks.push((queries, mlp_output));
        }
        let outputs = chunks
            .into_iter()
            .map(|(queries, mlp_output)| self.attention_output.forward(context.attend(queries)) + mlp_output);
        Tensor::cat(outputs.collect(), 0) * gate + x
    }
}

/// The projections of one input, whether they are stored as one `fused_name` or under their own `names`. The first two
/// make queries and keys, whose rows are reordered for interleaved RoPE.
fn projection_slices<const N: usize>(
    weights: &Weights,
    fused_name: &'static str,
    names: [&'static str; N],
    sizes: [usize; N],
    head_dim: usize,
) -> [RowSlice<'static>; N] {
    let mut slices = if weights.at(fused_name).exists() {
        RowSlice::split(fused_name, 1, sizes)
    } else {
        std::array::from_fn(|index| RowSlice::whole(names[index], sizes[index]))
    };
    for slice in &mut slices[..2] {
        *slice = slice.with_interleaved_rope(head_dim, head_dim);
    }
    slices
}

/// The norms' weights are reordered as the rows of the queries and keys are.
fn load_qk_norms(weights: &Weights, [query_name, key_name]: [&str; 2], head_dim: usize) -> Result<HeadNorms> {
    let norm = |name| {
        Norm::rms_permuted(&weights.at(name), head_dim, EPSILON, |row| {
            interleaved_rope_row(row, head_dim, head_dim)
        })
    };
    Ok(Norm::qk_pair([norm(query_name)?, norm(key_name)?]))
}

/// Each chunk of `x`, with the index of its first token.
fn token_chunks(x: &Tensor<2>) -> impl Iterator<Item = (usize, Tensor<2>)> {
    let [len, _] = x.dims();
    (0..len)
        .step_by(CHUNK_TOKENS)
        .map(move |start| (start, x.clone().narrow(0, start, CHUNK_TOKENS.min(len - start))))
}
