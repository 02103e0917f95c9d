//! Qwen 3 Omni's hearing: each second of a spectrogram is shrunk as a picture, and a few seconds attend together.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::Result;
use hanzo_engine_core::multimodal::MultimodalItem;
use hanzo_engine_cpu::Activation;
use hanzo_engine_layers::weights::Linear;
use hanzo_engine_layers::{
    CancelCheck, Convolution, Encoder, EncoderMask, FeatureMap, FeedForward, Mlp, Norm, Tower, transposed,
};
use hanzo_engine_text::PlaceholderFormat;

use super::whisper::encoder::{AudioEncoderShape, FeatureExtractor, NAMES};
use super::{AudioArchitecture, Configured, HOP, MultimodalConfig, ProcessedInput, require_usual, sinusoids};

const MARKUP: PlaceholderFormat = PlaceholderFormat::new("<|audio_pad|>");
/// The frames that are shrunk together, and the frames of a token.
const CHUNK: usize = 100;
const SHRINK: usize = 8;

pub(crate) const ARCHITECTURE: AudioArchitecture = AudioArchitecture {
    name: "qwen3_omni_moe",
    decoder: None,
    transcription_prompt: None,
    markup: MARKUP,
    configure,
};

struct Omni {
    bands: usize,
    convolutions: [Convolution; 3],
    embedding: Linear,
    positions: Tensor<2>,
    encoder: Encoder,
    norm: Norm,
    projection: Mlp,
}

fn configure(MultimodalConfig { config, processor, .. }: &MultimodalConfig) -> Result<Configured> {
    let audio = &config["audio_config"];
    require_usual(audio, serde_json::json!({"n_window": CHUNK / 2}))?;
    let AudioEncoderShape { bands, encoder, .. } = AudioEncoderShape::new(audio)?;
    let mel = FeatureExtractor::new(processor, bands)?;
    let together =
        (audio["n_window_infer"].as_u64().unwrap_or(800) as usize / CHUNK).clamp(1, 1 << 10) * CHUNK;
    Ok(Configured {
        processor: Box::new(move |samples, _| {
            let frames = mel.frames(samples, samples.len().max(3 * HOP));
            let tile = |own: &[f32]| {
                let (len, mut own) = (own.len() / bands, own.to_vec());
                // The last chunk is padded, unless it is the only one.
                own.resize(len.next_multiple_of(CHUNK.min(frames.len() / bands)) * bands, 0.0);
                MultimodalItem::audio(
                    own,
                    [len, 0, 0],
                    len / CHUNK * CHUNK.div_ceil(SHRINK) + (len % CHUNK).div_ceil(SHRINK),
                )
            };
            Ok(ProcessedInput::placeholders_only(
                &MARKUP,
                frames.chunks(together * bands).map(tile).collect(),
            ))
        }),
        load_tower: Box::new(move |root, outputs| {
            let (model, width) =
                (root.prefix_containing("conv2d1.weight", "audio_tower"), encoder.hidden_size);
            let channels = model.rows_of("conv2d1.weight")?;
            let convolution = |name, inputs| {
                Convolution::load(&model.at(name), [inputs, channels], [3; 2])
                    .map(|own| own.with_stride([2; 2]))
            };
            Ok(Box::new(Omni {
                bands,
                convolutions: [
                    convolution("conv2d1", 1)?,
                    convolution("conv2d2", channels)?,
                    convolution("conv2d3", channels)?,
                ],
                embedding: model.linear("conv_out", channels * bands.div_ceil(SHRINK), width)?,
                encoder: Encoder::load(&model.at("layers"), &NAMES, encoder)?,
                positions: model.upload(sinusoids(0..CHUNK.div_ceil(SHRINK) as isize, width), width),
                norm: Norm::layer(&model.at("ln_post"), width, encoder.epsilon)?,
                projection: Mlp::load(
                    &model,
                    ["proj1", "proj2"],
                    [width, width, outputs],
                    encoder.activation,
                )?,
            }))
        }),
    })
}

impl Tower for Omni {
    fn encode(
        &self,
        tile: &MultimodalItem,
        backend: &dyn Backend,
        still_wanted: CancelCheck,
    ) -> Result<Vec<Tensor<2>>> {
        let shrink = |frames: &[f32]| {
            // Its pictures have the bands down and the time across.
            let picture = FeatureMap {
                values: backend.upload(transposed(frames, self.bands), 1),
                width: frames.len() / self.bands,
            };
            let convolve = |x, layer: &Convolution| {
                layer.forward(&x, backend).map(|x| backend.activate(Activation::Gelu, x, None))
            };
            let x = self.convolutions.iter().fold(picture, convolve);
            let (bands, len, [_, channels]) = (x.height(), x.width, x.values.dims());
            let by_time = x.values.reshape([bands, len, channels]).permute([1, 2, 0]).flatten(1, 2);
            self.embedding.forward(by_time) + self.positions.clone().narrow(0, 0, len)
        };
        let x = Tensor::cat(tile.spectrogram.chunks(CHUNK * self.bands).map(shrink).collect(), 0).narrow(
            0,
            0,
            tile.num_tokens(),
        );
        let x = self
            .norm
            .forward(self.encoder.forward(x, EncoderMask::Full, None, backend, still_wanted)?, backend);
        Ok(vec![self.projection.forward(x, backend)?])
    }
}
