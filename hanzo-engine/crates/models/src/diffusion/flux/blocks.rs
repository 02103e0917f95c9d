//! The blocks of FLUX's transformer. The step's conditioning shifts, scales and gates each of their parts.

use burn::tensor::Tensor;
use hanzo_engine_backend::{Backend, HeadNorms, KvCache, non_causal_spans};
use hanzo_engine_core::Result;
use hanzo_engine_cpu::{Activation, AttentionParams};
use hanzo_engine_layers::weights::{Linear, Linears, RowSlice, Weights, interleaved_rope_row};
use hanzo_engine_layers::{FeedForward, Heads, Mlp, Norm};
use hanzo_engine_types::AttentionSpan;

const EPSILON: f32 = 1e-6;
/// How much wider the inside of a feed-forward block is.
const WIDENING: usize = 4;
/// The tokens that go through a layer at once. Few enough that their activations stay in the cache.
const BAND: usize = 256;

/// What all the blocks of one step share.
pub(super) struct Scene<'a> {
    pub backend: &'a dyn Backend,
    /// After its activation.
    pub conditioning: Tensor<2>,
    /// For the text's tokens, and then the image's.
    pub angles: Tensor<2>,
    pub cache: &'a mut dyn KvCache,
    pub span: AttentionSpan<'a>,
    pub head_dim: usize,
}

/// The text and the image have weights of their own, and meet only in attention.
pub(super) struct Double([Stream; 2]);

struct Stream {
    modulation: Linear,
    qkv: Linears<3>,
    norms: HeadNorms,
    output: Linear,
    feed_forward: Mlp,
}

/// The text and the image are one sequence, and attention runs beside the feed-forward block.
pub(super) struct Single {
    modulation: Linear,
    qkv_and_up: Linears<4>,
    norms: HeadNorms,
    /// These two are stored as one layer. Apart, their large inputs need not be joined.
    output: Linear,
    down: Linear,
}

impl Scene<'_> {
    pub fn modulations<const N: usize>(&self, layer: &Linear) -> [Tensor<2>; N] {
        let all = layer.forward(self.conditioning.clone());
        let width = all.dims()[1] / N;
        std::array::from_fn(|index| all.clone().narrow(1, index * width, width))
    }

    pub fn normalize(&self, x: Tensor<2>, shift: Tensor<2>, scale: Tensor<2>) -> Tensor<2> {
        self.backend.layer_norm(x, (scale + 1.0).flatten(0, 1), shift.flatten(0, 1), EPSILON)
    }

    /// Stores the keys and values of the tokens from `first` on, and returns their queries.
    fn offer(
        &mut self,
        [queries, keys, values]: [Tensor<2>; 3],
        norms: &HeadNorms,
        first: usize,
    ) -> Tensor<2> {
        let [len, _] = queries.dims();
        let angles = self.angles.clone().narrow(0, first, len);
        let [queries, keys] =
            self.backend.apply_rope([queries, keys], Some(norms.clone()), angles, self.head_dim);
        self.cache.write(&[AttentionSpan { start: first, len, ..self.span }], [keys, values]);
        queries
    }

    /// Every token must have been offered.
    fn attend(&self, queries: Tensor<2>) -> Tensor<2> {
        let spans = Vec::from_iter(non_causal_spans(queries.dims()[0], self.span.len, self.span.block_table));
        self.cache.paged_attention(&spans, queries, AttentionParams::for_head_dim(self.head_dim), None)
    }
}

/// The layers that read one input, whether they are stored `apart` or as the one that is `fused`. The first two
/// make heads whose neighbours rotate together.
fn parts<const N: usize>(
    weights: &Weights,
    fused: &'static str,
    apart: [&'static str; N],
    lens: [usize; N],
    dim: usize,
) -> [RowSlice<'static>; N] {
    let mut parts = match weights.at(fused).exists() {
        true => RowSlice::split(fused, 1, lens),
        false => std::array::from_fn(|index| RowSlice::whole(apart[index], lens[index])),
    };
    parts.iter_mut().take(2).for_each(|part| *part = part.with_interleaved_rope(dim, dim));
    parts
}

fn head_norms(weights: &Weights, names: [&str; 2], dim: usize) -> Result<HeadNorms> {
    let [queries, keys] = names.map(|name| {
        Norm::rms_permuted(&weights.at(name), dim, EPSILON, |at| interleaved_rope_row(at, dim, dim))
    });
    Ok(Norm::qk_pair([queries?, keys?]))
}

impl Double {
    pub fn load(weights: &Weights, Heads { query_heads: queries, head_dim: dim, .. }: Heads) -> Result<Self> {
        let width = queries * dim;
        let stream = |[modulation, fused, output, mlp]: [&'static str; 4], qkv, norms| -> Result<_> {
            let widths = [width, WIDENING * width, width];
            Ok(Stream {
                modulation: weights.linear(modulation, width, 6 * width)?,
                qkv: weights.linear_slices(width, parts(weights, fused, qkv, [width; 3], dim))?,
                norms: head_norms(&weights.at("attn"), norms, dim)?,
                output: weights.linear(output, width, width)?,
                feed_forward: Mlp::load(&weights.at(mlp), ["0.proj", "2"], widths, Activation::GeluTanh)?,
            })
        };
        Ok(Self([
            stream(
                ["norm1_context.linear", "txt_attn.qkv", "attn.to_add_out", "ff_context.net"],
                ["attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"],
                ["norm_added_q", "norm_added_k"],
            )?,
            stream(
                ["norm1.linear", "img_attn.qkv", "attn.to_out.0", "ff.net"],
                ["attn.to_q", "attn.to_k", "attn.to_v"],
                ["norm_q", "norm_k"],
            )?,
        ]))
    }

    /// Takes and gives the text's rows, and the image's.
    pub fn forward(&self, x: [Tensor<2>; 2], scene: &mut Scene) -> Result<[Tensor<2>; 2]> {
        let (firsts, modulations) =
            ([0, x[0].dims()[0]], self.0.each_ref().map(|stream| scene.modulations::<6>(&stream.modulation)));
        let bands = [0, 1].map(|side| {
            let (stream, [shift, scale, ..]) = (&self.0[side], &modulations[side]);
            Vec::from_iter(bands_of(&x[side]).map(|(first, x)| {
                let qkv = stream.qkv.forward_each(scene.normalize(x.clone(), shift.clone(), scale.clone()));
                (x, scene.offer(qkv, &stream.norms, firsts[side] + first))
            }))
        });
        let [text, image] = [0, 1].map(|side| -> Result<_> {
            let finish = |(x, queries): (Tensor<2>, _)| {
                let (stream, [_, _, gate, shift, scale, last_gate]) =
                    (&self.0[side], modulations[side].clone());
                let x = stream.output.forward(scene.attend(queries)) * gate + x;
                let fed =
                    stream.feed_forward.forward(scene.normalize(x.clone(), shift, scale), scene.backend)?;
                Ok(fed * last_gate + x)
            };
            Ok(Tensor::cat(bands[side].iter().cloned().map(finish).collect::<Result<_>>()?, 0))
        });
        Ok([text?, image?])
    }
}

impl Single {
    pub fn load(weights: &Weights, Heads { query_heads: queries, head_dim: dim, .. }: Heads) -> Result<Self> {
        let (width, apart) = (queries * dim, ["attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp"]);
        let joined = (1 + WIDENING) * width;
        Ok(Self {
            modulation: weights.linear("norm.linear", width, 3 * width)?,
            qkv_and_up: weights.linear_slices(
                width,
                parts(weights, "linear1", apart, [width, width, width, WIDENING * width], dim),
            )?,
            norms: head_norms(&weights.at("attn"), ["norm_q", "norm_k"], dim)?,
            output: weights.linear_columns("proj_out", [joined, width], 0..width)?,
            down: weights.linear_columns("proj_out", [joined, width], width..joined)?,
        })
    }

    pub fn forward(&self, x: Tensor<2>, scene: &mut Scene) -> Tensor<2> {
        let [shift, scale, gate] = scene.modulations(&self.modulation);
        let bands = Vec::from_iter(bands_of(&x).map(|(first, x)| {
            let [queries, keys, values, up] =
                self.qkv_and_up.forward_each(scene.normalize(x, shift.clone(), scale.clone()));
            let queries = scene.offer([queries, keys, values], &self.norms, first);
            (queries, self.down.forward_activated(Activation::GeluTanh, up, None, scene.backend))
        }));
        let outputs =
            bands.into_iter().map(|(queries, fed)| self.output.forward(scene.attend(queries)) + fed);
        Tensor::cat(outputs.collect(), 0) * gate + x
    }
}

/// Each with the number of its first row.
fn bands_of(x: &Tensor<2>) -> impl Iterator<Item = (usize, Tensor<2>)> {
    let [len, _] = x.dims();
    (0..len).step_by(BAND).map(move |first| (first, x.clone().narrow(0, first, BAND.min(len - first))))
}
