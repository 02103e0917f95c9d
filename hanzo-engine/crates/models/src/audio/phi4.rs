//! Phi 4 Multimodal's hearing: a conformer over a spectrogram that is shrunk to an eighth.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::Result;
use hanzo_engine_core::multimodal::MultimodalItem;
use hanzo_engine_cpu::Activation;
use hanzo_engine_layers::weights::{Linear, Linears, RowSlice, Weights};
use hanzo_engine_layers::{
    CancelCheck, Convolution, FeatureMap, FeedForward, Mlp, Norm, Padding, Tower, attend_with_bias,
    bias_by_distance, head_dim,
};
use hanzo_engine_media::sound::{MelScale, MelSpectrogram, SAMPLE_RATE};
use hanzo_engine_text::PlaceholderFormat;
use serde_json::json;

use super::{
    AudioArchitecture, Configured, HOP, MultimodalConfig, ProcessedInput, checked_bands, require_usual,
};

const FRAME: usize = 400;
const EMPHASIS: f32 = 0.97;
const SHRINK: usize = 8;
/// The tokens that attend together.
const WINDOW: usize = 500;
const EPSILON: f32 = 1e-5;

const MARKUPS: [PlaceholderFormat; 2] =
    [PlaceholderFormat::new("<|audio|>"), PlaceholderFormat::new("<|endoftext11|>")];
pub(crate) const CONVERTED: AudioArchitecture = AudioArchitecture {
    name: "phi4_multimodal",
    decoder: None,
    transcription_prompt: None,
    markup: PlaceholderFormat::new(MARKUPS[0].marker),
    configure: |own| configure(own, &MARKUPS[0]),
};
pub(crate) const ORIGINAL: AudioArchitecture = AudioArchitecture {
    name: "phi4mm",
    decoder: None,
    transcription_prompt: None,
    markup: PlaceholderFormat::new(MARKUPS[1].marker),
    configure: |own| configure(own, &MARKUPS[1]),
};

struct Phi4 {
    /// Each band's mean, and one over its deviation.
    statistics: [Tensor<2>; 2],
    /// Each with whether an activation follows it.
    shrinking: Vec<(Convolution, bool)>,
    embedding: Linear,
    /// A row for each distance, from the farthest back.
    biases: Tensor<2>,
    layers: Vec<Layer>,
    /// For a chat without images, and for one with them.
    projections: [Mlp; 2],
}

struct Layer {
    /// Before and after the other blocks.
    halves: [Gated; 2],
    attention_norm: Norm,
    qkv: Linears<3>,
    output: Linear,
    convolution_norm: Norm,
    gate: [Linear; 2],
    depthwise: Convolution,
    pointwise: Mlp,
    norm: Norm,
}

struct Gated {
    norm: Norm,
    up_and_gate: Linears<2>,
    down: Linear,
}

fn configure(
    MultimodalConfig { config, processor, .. }: &MultimodalConfig,
    markup: &'static PlaceholderFormat,
) -> Result<Configured> {
    let audio = if config["audio_config"].is_object() {
        &config["audio_config"]
    } else {
        &config["audio_processor"]["config"]
    };
    let usual = json!({
        "time_reduction": SHRINK, "chunk_size": -1, "depthwise_multiplier": 1, "downsample_rate": 1, "bias_symmetric": false,
        "activation": "swish", "conv_activation": "swish", "conv_glu_type": "swish", "nemo_activation": "relu",
    });
    require_usual(audio, usual)?;
    let bands = checked_bands(audio["input_size"].as_u64().unwrap_or(80).max(1) as usize)?;
    require_usual(
        processor,
        json!({"sampling_rate": SAMPLE_RATE, "hop_length": HOP, "win_length": FRAME, "n_fft": 512, "feature_size": bands}),
    )?;
    let spectrum = MelSpectrogram::new(
        MelSpectrogram::hamming_window(FRAME),
        512,
        MelScale::Kaldi,
        bands,
        [0.0, 7690.0],
    );
    Ok(Configured {
        processor: Box::new(move |samples, has_images| {
            let (count, sample) = (samples.len().saturating_sub(FRAME) / HOP + 1, |at: usize| {
                samples.get(at).copied().unwrap_or(0.0)
            });
            let emphasized = |frame: usize, at: usize| {
                32_768.0 * (sample(frame * HOP + at) - EMPHASIS * sample(frame * HOP + at.saturating_sub(1)))
            };
            let frames = Vec::from_iter(
                spectrum.compute(count, emphasized).into_iter().map(|value| value.max(1.0).ln()),
            );
            let tile = |first: usize| {
                // The shrinking looks a token back.
                let (before, end) = (first.min(SHRINK), count.min(first + WINDOW * SHRINK));
                let notes = [before / SHRINK, usize::from(count > WINDOW * SHRINK), usize::from(has_images)];
                MultimodalItem::audio(
                    frames[(first - before) * bands..end * bands].to_vec(),
                    notes,
                    (end - first).div_ceil(SHRINK),
                )
            };
            Ok(ProcessedInput::placeholders_only(
                markup,
                (0..count).step_by(WINDOW * SHRINK).map(tile).collect(),
            ))
        }),
        load_tower: Box::new(move |root, outputs| {
            let outer =
                root.prefix_containing("up_proj_for_speech.weight", "model.embed_tokens_extend.audio_embed");
            Ok(Box::new(Phi4::load(&outer, bands, outputs)?))
        }),
    })
}

impl Phi4 {
    /// Its two configs name its sizes differently, so they are read off the tensors.
    fn load(outer: &Weights, bands: usize, outputs: usize) -> Result<Self> {
        const BIASES: &str = "relative_attention_bias_layer.bias_values.weight";
        let (model, filters) = (outer.at("encoder"), outer.at("encoder.embed.conv"));
        let (width, channels, heads) =
            (model.rows_of("embed.out.weight")?, filters.rows_of("0.weight")?, model.columns_of(BIASES)?);
        head_dim(width, heads)?;
        let mut shrinking =
            vec![(Convolution::load(&filters.at(0), [1, channels], [3; 2])?.with_stride([2; 2]), true)];
        for index in [2, 5] {
            shrinking.push((
                Convolution::depthwise(&filters.at(index), channels, [3; 2])?.with_stride([2; 2]),
                false,
            ));
            shrinking.push((Convolution::load(&filters.at(index + 1), [channels; 2], [1; 2])?, true));
        }
        let statistic = |name| model.at("encoder_embedding").dense_matrix(name, 1, bands);
        let projection = |names| Mlp::load(outer, names, [width, outputs, outputs], Activation::Gelu);
        Ok(Self {
            statistics: [statistic("global_mean")?, statistic("global_invstd")?],
            shrinking,
            embedding: model.linear("embed.out", channels * bands.div_ceil(SHRINK), width)?,
            biases: model.dense_matrix(BIASES, model.rows_of(BIASES)?, heads)?,
            layers: model
                .at("encoders")
                .numbered_children()
                .iter()
                .map(|weights| Layer::load(weights, width))
                .collect::<Result<_>>()?,
            projections: [
                projection(["up_proj_for_speech", "down_proj_for_speech"])?,
                projection(["up_proj_for_vision_speech", "down_proj_for_vision_speech"])?,
            ],
        })
    }
}

impl Layer {
    fn load(weights: &Weights, width: usize) -> Result<Self> {
        let (attention, module) = (weights.at("self_attn"), weights.at("conv"));
        let norm = |weights: Weights| Norm::layer(&weights, width, EPSILON);
        let half = |weights: Weights| -> Result<_> {
            let inner = weights.columns_of("down_proj.weight")?;
            let up_and_gate = weights.linear_slices(width, RowSlice::split("gate_up_proj", 1, [inner; 2]))?;
            Ok(Gated {
                norm: norm(weights.at("layer_norm"))?,
                up_and_gate,
                down: weights.linear("down_proj", inner, width)?,
            })
        };
        let pointwise =
            |weights: Weights| weights.linear_from_values(&weights.values("weight", &[width; 2])?, width);
        let (glu, taps) = (module.at("glu"), module.columns_of("dw_sep_conv_1d.dw_conv.weight")?);
        let (matrix, bias) = (
            glu.values("ext_pw_conv_1d.weight", &[2 * width, width])?,
            glu.values("ext_pw_conv_1d.bias", &[2 * width])?,
        );
        let gate = |side: usize, name| {
            let bias = Vec::from_iter(
                glu.values(name, &[width])?.iter().zip(&bias[side * width..]).map(|(own, more)| own + more),
            );
            glu.linear_with_bias(&matrix[side * width * width..][..width * width], width, Some(&bias))
        };
        let depthwise = Convolution::depthwise(&module.at("dw_sep_conv_1d.dw_conv"), width, [taps, 1])?;
        Ok(Self {
            halves: [half(weights.at("feed_forward_in"))?, half(weights.at("feed_forward_out"))?],
            attention_norm: norm(weights.at("layer_norm_att"))?,
            qkv: attention.linears(width, ["q_proj", "k_proj", "v_proj"].map(|name| (name, width)))?,
            output: attention.linear("o_proj", width, width)?,
            convolution_norm: norm(module.at("layer_norm"))?,
            gate: [gate(0, "b1")?, gate(1, "b2")?],
            depthwise: depthwise.with_padding(Padding::Explicit([[taps - 1, 0], [0; 2]])),
            pointwise: Mlp::default()
                .then(pointwise(module.at("dw_sep_conv_1d.pw_conv"))?, Some(Activation::Silu))
                .then(pointwise(module.at("ext_pw_conv_1d"))?, None),
            norm: norm(weights.at("layer_norm"))?,
        })
    }

    fn forward(&self, x: Tensor<2>, bias: &Tensor<3>, backend: &dyn Backend) -> Result<Tensor<2>> {
        let feed = |Gated { norm, up_and_gate, down }: &Gated, x: Tensor<2>| {
            let [up, gate] = up_and_gate.forward_each(norm.forward(x.clone(), backend));
            x + down.forward_activated(Activation::Silu, gate, Some(up), backend) * 0.5
        };
        let (scale, x) = (((x.dims()[1] / bias.dims()[0]) as f32).sqrt().recip(), feed(&self.halves[0], x));
        let qkv = self.qkv.forward_each(self.attention_norm.forward(x.clone(), backend));
        let x = x + self.output.forward(attend_with_bias(qkv, bias, scale));
        let normalized = self.convolution_norm.forward(x.clone(), backend);
        let [up, gate] = self.gate.each_ref().map(|layer| layer.forward(normalized.clone()));
        let mixed = self.depthwise.forward_1d(backend.activate(Activation::Silu, gate, Some(up)), backend);
        Ok(self.norm.forward(feed(&self.halves[1], x + self.pointwise.forward(mixed, backend)?), backend))
    }
}

impl Tower for Phi4 {
    fn encode(
        &self,
        tile: &MultimodalItem,
        backend: &dyn Backend,
        still_wanted: CancelCheck,
    ) -> Result<Vec<Tensor<2>>> {
        let ([skipped, is_padded, has_images], [mean, spread]) = (tile.encoder_args, self.statistics.clone());
        let [_, bands] = mean.dims();
        let values = ((backend.upload(tile.spectrogram.clone(), bands) - mean) * spread)
            .reshape([tile.spectrogram.len(), 1]);
        let shrink = |x, (layer, activates): &(Convolution, bool)| {
            layer
                .forward(&x, backend)
                .map(|x| if *activates { backend.activate(Activation::Relu, x, None) } else { x })
        };
        let x = self.embedding.forward(
            self.shrinking.iter().fold(FeatureMap { values, width: bands }, shrink).flatten_channel_major(),
        );
        // The last of several windows is filled with zeros, which are seen.
        let len = if is_padded == 1 { WINDOW } else { tile.num_tokens() };
        let mut x = backend.gather_padded(&x, &Vec::from_iter(skipped as u32..(skipped + len) as u32));
        let rows = self.biases.dims()[0] as isize;
        let bias = bias_by_distance(
            &self.biases,
            len,
            |distance| (distance + rows / 2).clamp(0, rows - 1) as usize,
            backend,
        );
        for layer in &self.layers {
            still_wanted()?;
            x = layer.forward(x, &bias, backend)?;
        }
        Ok(vec![self.projections[has_images].forward(x.narrow(0, 0, tile.num_tokens()), backend)?])
    }
}
