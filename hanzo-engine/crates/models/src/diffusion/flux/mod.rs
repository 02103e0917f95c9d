//! FLUX schnell and dev: two text encoders steer a transformer from noise to latents, which a VAE makes into pixels.

mod blocks;
mod clip;
mod names;
mod plan;
mod schedule;
mod t5;
mod tiles;
mod transformer;
mod vae;

use std::hash::{BuildHasher, RandomState};

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::reporter::ByteSize;
use hanzo_engine_core::{Error, ImageRequest, Result, machine};
use hanzo_engine_formats::Tensors;
use hanzo_engine_layers::weights::{Offloadable, OffloadedWeights};
use hanzo_engine_layers::{CancelCheck, FeatureMap};
use hanzo_engine_media::GeneratedImage;
use hanzo_engine_text::Tokenizer;
use image::RgbImage;
pub use names::rename_original_tensors;
pub(crate) use plan::ARCHITECTURE;
use schedule::{Schedule, noise};
use serde_json::Value;
use transformer::{Subject, Transformer};

use crate::pipeline::ImageGenerator;

/// The folders of its parts, in the order in which their configs and weights are given.
pub const COMPONENTS: [&str; 4] = ["text_encoder", "text_encoder_2", "transformer", "vae"];
/// The most tokens of a prompt. Schnell was trained on half as many, so it is given no more padding than that.
pub const MAX_PROMPT_TOKENS: usize = 512;
const MAX_PROMPT_BYTES: usize = 1 << 16;
const MAX_SIDE: usize = 2048;
/// The side of the square of latents that makes a token.
const PATCH: usize = 2;
/// About how many floats a step holds at once, for each token and each of the transformer's width.
const WORKING_FLOATS: usize = 16;

/// One whose configs have been checked.
pub struct FluxConfig {
    clip: clip::Config,
    t5: t5::Config,
    transformer: transformer::Config,
    vae: vae::Config,
    schedule: Schedule,
    /// CLIP's and T5's.
    tokenizers: [Tokenizer; 2],
}

pub struct Flux {
    design: FluxConfig,
    /// Dev is, and schnell is not.
    is_guided: bool,
    is_on_cpu: bool,
    clip: Offloadable<clip::Clip>,
    t5: Offloadable<t5::T5>,
    transformer: Offloadable<Transformer>,
    vae: vae::Vae,
}

pub fn is_guided(transformer: &Tensors) -> bool {
    transformer.keys().any(|name| name.contains("guidance_embedder"))
}

impl FluxConfig {
    pub fn new(
        [clip, t5, transformer, vae]: [Value; 4],
        scheduler: &Value,
        tokenizers: [Tokenizer; 2],
    ) -> Result<Self> {
        let (clip, t5, vae) = (clip::Config::new(&clip)?, t5::Config::new(&t5)?, vae::Config::new(&vae)?);
        let transformer = transformer::Config::new(&transformer)?;
        let fits = transformer.joint_attention_dim.0 == t5.d_model.0
            && transformer.pooled_projection_dim.0 == clip.hidden_size.0
            && transformer.in_channels.0 == vae.latent_channels.0 * PATCH * PATCH
            && clip.max_position_embeddings.0 > 2
            && tokenizers[0].vocab_size() <= clip.vocab_size.0
            && tokenizers[1].vocab_size() <= t5.vocab_size.0;
        if !fits {
            return Err(Error::InvalidModel("its parts are not those of one text-to-image pipeline".into()));
        }
        Ok(Self { clip, t5, transformer, vae, schedule: Schedule::new(scheduler)?, tokenizers })
    }

    /// Unless its parts are `kept`, each but the VAE is loaded only while it is used.
    pub fn load(self, [clip, t5, transformer, vae]: [OffloadedWeights; 4], are_kept: bool) -> Result<Flux> {
        let configs = (self.clip.clone(), self.t5.clone(), self.transformer.clone());
        Ok(Flux {
            is_guided: is_guided(&transformer.tensors),
            is_on_cpu: !transformer.backends.uses_gpu,
            clip: Offloadable::new(clip, are_kept, move |root| configs.0.load(root))?,
            t5: Offloadable::new(t5, are_kept, move |root| configs.1.load(root))?,
            transformer: Offloadable::new(transformer, are_kept, move |root| configs.2.load(root))?,
            vae: vae.load(|root| self.vae.load(root))?,
            design: self,
        })
    }
}

impl ImageGenerator for Flux {
    fn generate(
        &self,
        request: &ImageRequest,
        backend: &dyn Backend,
        still_wanted: CancelCheck,
    ) -> Result<Vec<GeneratedImage>> {
        let (grid, [short, long]) = (self.grid_of(request)?, self.tokens_of(&request.prompt)?);
        if !self.is_guided && request.guidance_scale.is_some_and(|scale| scale != 0.0) {
            return Err(Error::argument("guidance_scale", "FLUX schnell takes no guidance"));
        }
        let subject = Subject {
            summary: self.clip.with_loaded(|clip| clip.forward(&short, backend, still_wanted))?,
            tokens: self.t5.with_loaded(|t5| t5.forward(&long, backend, still_wanted))?,
            guidance: request.guidance_scale.unwrap_or(3.5),
            grid,
        };
        let (steps, channels) = (
            request.steps.unwrap_or(if self.is_guided { 28 } else { 4 }),
            self.design.transformer.in_channels.0,
        );
        // A seed that is chosen here is short enough for any JSON reader.
        let first_seed = request.seed.unwrap_or_else(|| RandomState::new().hash_one(0) >> 32);
        let (seeds, levels) = (
            (0..request.count as u64).map(|index| first_seed.wrapping_add(index)),
            self.design.schedule.levels(steps, grid[0] * grid[1]),
        );
        let all_latents = self.transformer.with_loaded(|transformer| {
            let denoise = |(index, seed): (usize, u64)| {
                let mut latents = noise(seed, grid[0] * grid[1] * channels);
                for (step, pair) in levels.windows(2).enumerate() {
                    let velocity = transformer.velocity(
                        backend.upload(latents.clone(), channels),
                        pair[0],
                        &subject,
                        backend,
                        still_wanted,
                    )?;
                    latents
                        .iter_mut()
                        .zip(backend.download(velocity)?)
                        .for_each(|(value, change)| *value += (pair[1] - pair[0]) * change);
                    request.progress.report(index * steps + step + 1, request.count * steps);
                }
                Ok((seed, latents))
            };
            seeds.enumerate().map(denoise).collect::<Result<Vec<_>>>()
        })?;
        let finish = |(seed, latents)| {
            Ok(GeneratedImage::new(
                self.pixels_of(backend.upload(latents, channels), request, backend, still_wanted)?,
                seed,
            ))
        };
        all_latents.into_iter().map(finish).collect()
    }
}

impl Flux {
    /// The rows and columns of its tokens.
    fn grid_of(&self, &ImageRequest { width, height, .. }: &ImageRequest) -> Result<[usize; 2]> {
        let cell = PATCH * self.design.vae.zoom();
        if ![width, height].iter().all(|len| (cell..=MAX_SIDE).contains(len) && len.is_multiple_of(cell)) {
            return Err(Error::argument(
                "size",
                format!("each side must be a multiple of {cell}, up to {MAX_SIDE}"),
            ));
        }
        let needed = (width * height / (cell * cell)
            * self.design.transformer.width()
            * WORKING_FLOATS
            * size_of::<f32>()) as u64;
        match machine::available_memory().filter(|&available| self.is_on_cpu && available < needed) {
            Some(available) => Err(Error::OutOfMemory(format!(
                "this size needs {} and {} is available",
                ByteSize(needed),
                ByteSize(available)
            ))),
            None => Ok([height / cell, width / cell]),
        }
    }

    /// CLIP's, which is cut to its length as it was in training, and T5's, which is padded.
    fn tokens_of(&self, prompt: &str) -> Result<[Vec<u32>; 2]> {
        let [clip, t5] = &self.design.tokenizers;
        let too_long = || {
            Error::argument("prompt", format!("it can have at most {MAX_PROMPT_TOKENS} tokens; shorten it"))
        };
        if prompt.len() > MAX_PROMPT_BYTES {
            return Err(too_long());
        }
        let named = |tokenizer: &Tokenizer, name| {
            tokenizer
                .token_to_id(name)
                .ok_or_else(|| Error::InvalidModel(format!("its tokenizers lack `{name}`")))
        };
        let (mut short, mut long) =
            (clip.encode_plain(prompt)?, [t5.encode_plain(prompt)?, vec![named(t5, "</s>")?]].concat());
        short.truncate(self.design.clip.max_position_embeddings.0 - 2);
        let lens = [MAX_PROMPT_TOKENS / 2, MAX_PROMPT_TOKENS].into_iter().skip(usize::from(self.is_guided));
        long.resize(lens.filter(|&len| len >= long.len()).min().ok_or_else(too_long)?, named(t5, "<pad>")?);
        Ok([
            [vec![named(clip, "<|startoftext|>")?], short, vec![named(clip, "<|endoftext|>")?]].concat(),
            long,
        ])
    }

    fn pixels_of(
        &self,
        tokens: Tensor<2>,
        request: &ImageRequest,
        backend: &dyn Backend,
        still_wanted: CancelCheck,
    ) -> Result<RgbImage> {
        let (config, [count, _]) = (&self.design.vae, tokens.dims());
        let (zoom, channels) = (config.zoom(), config.latent_channels.0);
        let latents = tokens.reshape([count, channels, PATCH * PATCH]).swap_dims(1, 2).flatten(0, 1)
            / config.scaling_factor
            + config.shift_factor;
        let across = request.width / zoom / PATCH;
        let place = |row: usize, column: usize| {
            ((row / PATCH * across + column / PATCH) * PATCH + row % PATCH) * PATCH + column % PATCH
        };
        let colours =
            tiles::in_tiles([request.width, request.height], config.sample_size.0, |columns, rows| {
                let [columns, rows] = [columns, rows].map(|pixels| pixels.start / zoom..pixels.end / zoom);
                let own = rows.flat_map(|row| columns.clone().map(move |column| place(row, column)));
                self.vae.decode(
                    &FeatureMap { values: backend.gather(&latents, own), width: columns.len() },
                    backend,
                    still_wanted,
                )
            })?;
        if colours.iter().any(|value| !value.is_finite()) {
            return Err(Error::InvalidModel("its output is not a number".into()));
        }
        let bytes =
            colours.iter().map(|value| ((value / 2.0 + 0.5) * 255.0).round_ties_even() as u8).collect();
        RgbImage::from_raw(request.width as u32, request.height as u32, bytes)
            .ok_or_else(|| Error::Internal("an image came out short".into()))
    }
}
