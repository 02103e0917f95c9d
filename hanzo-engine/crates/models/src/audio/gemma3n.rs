//! Gemma 3n's hearing: a conformer that looks a little way back, whose output is padded to a fixed length.

use burn::tensor::Tensor;
use burn::tensor::activation::softmax;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::Result;
use hanzo_engine_core::multimodal::MultimodalItem;
use hanzo_engine_cpu::Activation;
use hanzo_engine_layers::weights::{Linear, Linears, RowSlice, Weights};
use hanzo_engine_layers::{
    CancelCheck, Convolution, FeatureMap, FeedForward, Mlp, Norm, Padding, Tower, head_dim,
};
use hanzo_engine_media::sound::{MelScale, MelSpectrogram, SAMPLE_RATE};
use hanzo_engine_text::PlaceholderFormat;
use serde::Deserialize;
use serde_json::json;

use super::{
    AudioArchitecture, Configured, HOP, MultimodalConfig, ProcessedInput, checked_bands, require_usual,
    sinusoids,
};
use crate::config::{Dimension, parse, with_defaults};
use crate::text::gemma3n::MultimodalEmbedder;

const PLACEHOLDER: &str = "<audio_soft_token>";
const FRAME: usize = 512;
const EMPHASIS: f32 = 0.97;
/// The frames of a row, and the rows of a token.
const SHRINK: usize = 4;
const MAX_TOKENS: usize = 188;
const MAX_SAMPLES: usize = 30 * SAMPLE_RATE;
const EPSILON: f32 = 1e-6;

pub(crate) const ARCHITECTURE: AudioArchitecture = AudioArchitecture {
    name: "gemma3n",
    decoder: None,
    transcription_prompt: None,
    markup: PlaceholderFormat::new(PLACEHOLDER),
    configure,
};

#[derive(Deserialize)]
struct Config {
    input_feat_size: Dimension,
    conf_num_attention_heads: Dimension,
    /// Its own row is one of these.
    conf_attention_context_left: Dimension,
    conf_attention_logit_cap: f32,
    conf_residual_weight: f32,
    sscp_conv_group_norm_eps: f32,
    rms_norm_eps: f32,
}

struct Gemma3n {
    config: Config,
    /// Each with the weights of its norm.
    shrinking: Vec<(Convolution, Vec<f32>)>,
    embedding: Linear,
    layers: Vec<Layer>,
    embedder: MultimodalEmbedder,
}

struct Layer {
    /// Before and after the other blocks, each between its norms.
    halves: [(Mlp, [Norm; 2]); 2],
    attention_norms: [Norm; 2],
    qkv: Linears<3>,
    query_scales: Tensor<2>,
    /// Makes what is added to a key for its distance.
    distances: Linear,
    output: Linear,
    convolution_norms: [Norm; 2],
    up_and_gate: Linears<2>,
    depthwise: Convolution,
    down: Linear,
    norm: Norm,
}

fn configure(MultimodalConfig { config, processor, .. }: &MultimodalConfig) -> Result<Configured> {
    let defaults = json!({
        "input_feat_size": 128, "conf_num_attention_heads": 8, "conf_attention_context_left": 13, "conf_attention_logit_cap": 50,
        "conf_residual_weight": 0.5, "sscp_conv_group_norm_eps": 1e-3, "rms_norm_eps": 1e-6,
    });
    let audio = config["audio_config"].clone();
    let own: Config = parse(&with_defaults(&audio, defaults))?;
    let bands = checked_bands(own.input_feat_size.0)?;
    require_usual(
        &audio,
        json!({"conf_attention_context_right": 0, "conf_reduction_factor": SHRINK, "sscp_conv_stride_size": [[2, 2], [2, 2]]}),
    )?;
    require_usual(config, json!({"audio_soft_tokens_per_image": MAX_TOKENS}))?;
    let usual = json!({
        "sampling_rate": SAMPLE_RATE, "feature_size": bands, "frame_length": FRAME, "hop_length": HOP, "fft_overdrive": true,
        "preemphasis": 0.97, "preemphasis_htk_flavor": true, "min_frequency": 125, "max_frequency": 7600,
        "input_scale_factor": 1, "mel_floor": 1e-5, "per_bin_mean": null, "per_bin_stddev": null,
    });
    require_usual(processor, usual)?;
    let spectrum = MelSpectrogram::new(
        MelSpectrogram::hann_window(FRAME),
        2 * FRAME,
        MelScale::Htk,
        bands,
        [125.0, 7600.0],
    )
    .with_magnitudes();
    Ok(Configured {
        // A longer recording becomes several.
        processor: Box::new(move |samples, _| {
            let tile = |samples: &[f32]| {
                let count = samples.len().next_multiple_of(128).saturating_sub(FRAME + 1) / HOP + 1;
                let sample = |at: usize| samples.get(at).copied().unwrap_or(0.0);
                let frames = spectrum.compute(count, |frame, at| {
                    sample(frame * HOP + at) - EMPHASIS * sample(frame * HOP + at.saturating_sub(1))
                });
                MultimodalItem::audio(
                    frames.into_iter().map(|value| value.max(1e-5).ln()).collect(),
                    [0; 3],
                    MAX_TOKENS,
                )
            };
            let tiles = Vec::from_iter(samples.chunks(MAX_SAMPLES).map(tile));
            Ok(ProcessedInput {
                replacement: format!(
                    "\n\n<start_of_audio>{}<end_of_audio>\n\n",
                    PLACEHOLDER.repeat(MAX_TOKENS)
                )
                .repeat(tiles.len()),
                items: tiles,
            })
        }),
        load_tower: Box::new(move |root, outputs| {
            let embedder = MultimodalEmbedder::load(root, "embed_audio", &audio, outputs)?;
            let model = root
                .prefix_containing("subsample_conv_projection.input_proj_linear.weight", "model.audio_tower");
            let (first, mut shrinking, mut channels) = (model.at("subsample_conv_projection"), Vec::new(), 1);
            for weights in ["conv_0", "conv_1"].map(|name| first.at(name)) {
                let inputs = std::mem::replace(&mut channels, weights.rows_of("conv.weight")?);
                let filter =
                    Convolution::load(&weights.at("conv"), [inputs, channels], [3; 2])?.with_stride([2; 2]);
                shrinking.push((
                    filter.with_padding(Padding::Explicit([[0, 2], [1, 1]])),
                    weights.values("norm.weight", &[channels])?,
                ));
            }
            let (embedding, layers) = (
                first.linear("input_proj_linear", channels * bands.div_ceil(SHRINK), embedder.input_size)?,
                model
                    .at("conformer")
                    .numbered_children()
                    .iter()
                    .map(|weights| Layer::load(weights, embedder.input_size, &own))
                    .collect::<Result<_>>()?,
            );
            Ok(Box::new(Gemma3n { config: own, shrinking, embedding, layers, embedder }))
        }),
    })
}

impl Layer {
    fn load(weights: &Weights, width: usize, config: &Config) -> Result<Self> {
        let (outer, attention, module) =
            (weights.at("attention"), weights.at("attention.attn"), weights.at("lconv1d"));
        let norms = |weights: &Weights, [first, second]: [&str; 2], epsilon| -> Result<_> {
            Ok([
                Norm::rms(&weights.at(first), width, epsilon)?,
                Norm::rms(&weights.at(second), width, epsilon)?,
            ])
        };
        let half = |weights: Weights| -> Result<_> {
            let [before, after] = norms(&weights, ["pre_layer_norm", "post_layer_norm"], EPSILON)?;
            let mlp = Mlp::load(
                &weights,
                ["ffw_layer_1", "ffw_layer_2"],
                [width, 4 * width, width],
                Activation::Silu,
            )?;
            Ok((mlp, [before, after.scaled_by(config.conf_residual_weight)]))
        };
        let (dim, taps) = (
            head_dim(width, config.conf_num_attention_heads.0)?,
            module.columns_of("depthwise_conv1d.weight")?,
        );
        let scale = |stored: &f32| stored.exp().ln_1p() / std::f32::consts::LN_2 / (dim as f32).sqrt();
        let scales = Vec::from_iter(attention.values("per_dim_scale", &[dim])?.iter().map(scale));
        let depthwise = Convolution::depthwise(&module.at("depthwise_conv1d"), width, [taps, 1])?;
        Ok(Self {
            halves: [half(weights.at("ffw_layer_start"))?, half(weights.at("ffw_layer_end"))?],
            attention_norms: norms(&outer, ["pre_attn_norm", "post_norm"], EPSILON)?,
            qkv: attention.linears(width, ["q_proj", "k_proj", "v_proj"].map(|name| (name, width)))?,
            query_scales: attention.upload(scales.repeat(width / dim), width),
            distances: attention.linear("relative_position_embedding.pos_proj", width, width)?,
            output: outer.linear("post", width, width)?,
            convolution_norms: norms(&module, ["pre_layer_norm", "conv_norm"], config.rms_norm_eps)?,
            up_and_gate: module.linear_slices(width, RowSlice::split("linear_start", 1, [width; 2]))?,
            depthwise: depthwise.with_padding(Padding::Explicit([[taps - 1, 0], [0; 2]])),
            down: module.linear("linear_end", width, width)?,
            norm: Norm::rms(&weights.at("norm"), width, EPSILON)?,
        })
    }

    fn forward(&self, x: Tensor<2>, config: &Config, backend: &dyn Backend) -> Result<Tensor<2>> {
        let feed = |(mlp, [before, after]): &(Mlp, [Norm; 2]), x: Tensor<2>| -> Result<_> {
            Ok(after.forward(mlp.forward(before.forward(x.clone(), backend), backend)?, backend) + x)
        };
        let (x, [before, after]) = (feed(&self.halves[0], x)?, &self.attention_norms);
        let x = after.forward(self.attend(before.forward(x.clone(), backend), config, backend), backend) + x;
        let [before, within] = &self.convolution_norms;
        let [up, gate] = self.up_and_gate.forward_each(before.forward(x.clone(), backend));
        let mixed = within.forward(
            self.depthwise.forward_1d(backend.activate(Activation::Sigmoid, gate, Some(up)), backend),
            backend,
        );
        Ok(self.norm.forward(
            feed(&self.halves[1], x + self.down.forward_activated(Activation::Silu, mixed, None, backend))?,
            backend,
        ))
    }

    /// So few rows are seen that each distance is taken in turn.
    fn attend(&self, x: Tensor<2>, config: &Config, backend: &dyn Backend) -> Tensor<2> {
        let ([len, width], heads, cap) =
            (x.dims(), config.conf_num_attention_heads.0, config.conf_attention_logit_cap);
        let ([queries, keys, values], reach) =
            (self.qkv.forward_each(x), config.conf_attention_context_left.0.min(len));
        let (queries, distances) = (
            queries * self.query_scales.clone(),
            self.distances.forward(backend.upload(sinusoids(0..reach as isize, width), width)),
        );
        let earlier = |x, distance: usize| {
            backend.gather_padded(x, &Vec::from_iter((0..len).map(|row| row.wrapping_sub(distance) as u32)))
        };
        let by_head = |x: Tensor<2>| x.reshape([len * heads, width / heads]);
        let score = |distance| {
            by_head(queries.clone() * (earlier(&keys, distance) + distances.clone().narrow(0, distance, 1)))
                .sum_dim(1)
        };
        let scores =
            backend.activate(Activation::Tanh, Tensor::cat((0..reach).map(score).collect(), 1) / cap, None)
                * cap;
        let mask =
            (0..len * heads * reach).map(|at| if at % reach > at / reach / heads { -1e30 } else { 0.0 });
        let weights = softmax(scores + backend.upload(mask.collect(), reach), 1);
        let term = |distance| by_head(earlier(&values, distance)) * weights.clone().narrow(1, distance, 1);
        self.output.forward((1..reach).map(term).fold(term(0), Tensor::add).reshape([len, width]))
    }
}

/// Normalizes each line of `len` values by the statistics of all the lines up to it, and keeps what is positive.
fn normalize_so_far(values: &mut [f32], len: usize, weights: &[f32], epsilon: f32) {
    let (mut sum, mut squares) = (0.0, 0.0);
    for (lines, line) in (1..).zip(values.chunks_exact_mut(len)) {
        sum += line.iter().copied().map(f64::from).sum::<f64>();
        let mean = (sum / (lines * len) as f64) as f32;
        squares += line.iter().map(|value| f64::from(value - mean).powi(2)).sum::<f64>();
        let scale = ((squares / (lines * len) as f64) as f32 + epsilon).sqrt().recip();
        line.iter_mut()
            .zip(weights.iter().cycle())
            .for_each(|(value, weight)| *value = ((*value - mean) * scale * weight).max(0.0));
    }
}

impl Tower for Gemma3n {
    fn encode(
        &self,
        tile: &MultimodalItem,
        backend: &dyn Backend,
        still_wanted: CancelCheck,
    ) -> Result<Vec<Tensor<2>>> {
        let mut grid = FeatureMap {
            values: backend.upload(tile.spectrogram.clone(), 1),
            width: self.config.input_feat_size.0,
        };
        for (filter, weights) in &self.shrinking {
            let FeatureMap { values, width } = filter.forward(&grid, backend);
            let mut values = backend.download(values)?;
            normalize_so_far(
                &mut values,
                width * weights.len(),
                weights,
                self.config.sscp_conv_group_norm_eps,
            );
            grid = FeatureMap { values: backend.upload(values, weights.len()), width };
        }
        let (len, [_, channels]) = (grid.height(), grid.values.dims());
        let mut x = self.embedding.forward(grid.values.reshape([len, grid.width * channels]));
        for layer in &self.layers {
            still_wanted()?;
            x = layer.forward(x, &self.config, backend)?;
        }
        let heard = self.embedder.embed_features(backend.gather(&x, (0..len).step_by(SHRINK)), backend);
        let table = Tensor::cat(
            vec![heard, self.embedder.embed_tokens([self.embedder.vocab_size - 1].into_iter(), backend)],
            0,
        );
        Ok(vec![backend.gather(&table, (0..tile.num_tokens()).map(|row| row.min(len.div_ceil(SHRINK))))])
    }
}
