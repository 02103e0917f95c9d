//! Qwen 3 Omni's hearing: each second of a spectrogram is shrunk as a picture, and a few seconds attend together.

use burn::tensor::Tensor;
use hanzo_engine_kernels::Activation;

use super::whisper::encoder::{LogMel, NAMES, Shape};
use super::{Configured, Cut, HOP, Hearing, Settings, require_usual, sinusoids};
use crate::Result;
use crate::backend::Backend;
use crate::nn::{Convolution, Encoder, FeedForward, Grid, Mlp, Norm, Reach, StillWanted, Tower, transposed};
use crate::picture::Tile;
use crate::text::Markup;
use crate::weights::Linear;

const MARKUP: Markup = Markup::of("<|audio_pad|>");
/// The frames that are shrunk together, and the frames of a token.
const CHUNK: usize = 100;
const SHRINK: usize = 8;

pub(super) const HEARING: Hearing = Hearing { name: "qwen3_omni_moe", markup: MARKUP, configure };

struct Omni {
    bands: usize,
    convolutions: [Convolution; 3],
    embedding: Linear,
    positions: Tensor<2>,
    encoder: Encoder,
    norm: Norm,
    projection: Mlp,
}

fn configure(Settings { config, processor, .. }: &Settings) -> Result<Configured> {
    let audio = &config["audio_config"];
    require_usual(audio, serde_json::json!({"n_window": CHUNK / 2}))?;
    let Shape { bands, encoder, .. } = Shape::new(audio)?;
    let mel = LogMel::new(processor, bands)?;
    let together =
        (audio["n_window_infer"].as_u64().unwrap_or(800) as usize / CHUNK).clamp(1, 1 << 10) * CHUNK;
    Ok(Configured {
        cut: Box::new(move |samples, _| {
            let frames = mel.frames(samples, samples.len().max(3 * HOP));
            let tile = |own: &[f32]| {
                let (len, mut own) = (own.len() / bands, own.to_vec());
                // The last chunk is padded, unless it is the only one.
                own.resize(len.next_multiple_of(CHUNK.min(frames.len() / bands)) * bands, 0.0);
                Tile::sound(
                    own,
                    [len, 0, 0],
                    len / CHUNK * CHUNK.div_ceil(SHRINK) + (len % CHUNK).div_ceil(SHRINK),
                )
            };
            Ok(Cut::plain(&MARKUP, frames.chunks(together * bands).map(tile).collect()))
        }),
        assemble: Box::new(move |root, outputs| {
            let (model, width) = (root.holding("conv2d1.weight", "audio_tower"), encoder.width);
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
        tile: &Tile,
        backend: &dyn Backend,
        still_wanted: StillWanted,
    ) -> Result<Vec<Tensor<2>>> {
        let shrink = |frames: &[f32]| {
            // Its pictures have the bands down and the time across.
            let picture = Grid {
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
        let x = Tensor::cat(tile.frames.chunks(CHUNK * self.bands).map(shrink).collect(), 0).narrow(
            0,
            0,
            tile.tokens(),
        );
        let x = self.norm.forward(self.encoder.forward(x, Reach::All, None, backend, still_wanted)?, backend);
        Ok(vec![self.projection.forward(x, backend)?])
    }
}
