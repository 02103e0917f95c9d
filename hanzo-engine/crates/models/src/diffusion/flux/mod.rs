//! FLUX.1 schnell and dev, as diffusers' `FluxPipeline` runs them.
//!
//! CLIP and T5 encode the prompt. The transformer denoises random latents in a few Euler steps of flow matching, and the
//! VAE decodes them to pixels. The three large components are each needed for one stage only, so they can be loaded in
//! turn when they do not fit in memory together. This file has the pipeline, and [`load`] finds and loads its files.

mod blocks;
mod clip;
mod load;
mod names;
mod scheduler;
mod t5;
mod tiled_decode;
mod transformer;
mod vae;

use std::hash::{BuildHasher, RandomState};
use std::ops::Range;

use hanzo_engine_backend::Backend;
use hanzo_engine_core::reporter::ByteSize;
use hanzo_engine_core::{Error, ImageRequest, Result, machine};
use hanzo_engine_layers::weights::Offloadable;
use hanzo_engine_layers::{CancelCheck, FeatureMap};
use hanzo_engine_media::GeneratedImage;
use hanzo_engine_text::Tokenizer;
use image::RgbImage;
pub(crate) use load::ARCHITECTURE;

use self::clip::{ClipConfig, ClipTextEncoder};
use self::scheduler::{Scheduler, gaussian_noise};
use self::t5::{T5Config, T5Encoder};
use self::transformer::{Conditioning, Transformer, TransformerConfig};
use self::vae::{VaeConfig, VaeDecoder};
use crate::pipeline::ImageGenerator;

/// The most T5 tokens in a prompt. Schnell was trained on half as many, and is padded to only that if the prompt fits.
const MAX_PROMPT_TOKENS: usize = 512;
const MAX_PROMPT_BYTES: usize = 1 << 16;
const MAX_SIDE: usize = 2048;
/// The side of the square of latents that is packed into one of the transformer's tokens.
const PATCH_SIZE: usize = 2;
/// About how many hidden states a denoising step holds at once, for each token.
const WORKING_HIDDEN_STATES: usize = 16;
const DEFAULT_GUIDANCE_SCALE: f32 = 3.5;
const DEFAULT_DEV_STEPS: usize = 28;
const DEFAULT_SCHNELL_STEPS: usize = 4;

/// The configs and tokenizers of the components, checked against each other.
struct FluxConfig {
    clip: ClipConfig,
    t5: T5Config,
    transformer: TransformerConfig,
    vae: VaeConfig,
    scheduler: Scheduler,
    clip_tokenizer: Tokenizer,
    t5_tokenizer: Tokenizer,
}

struct Flux {
    config: FluxConfig,
    /// Whether the transformer takes a guidance scale. Dev's does, and schnell's does not.
    has_guidance: bool,
    is_on_cpu: bool,
    clip: Offloadable<ClipTextEncoder>,
    t5: Offloadable<T5Encoder>,
    transformer: Offloadable<Transformer>,
    vae: VaeDecoder,
}

impl ImageGenerator for Flux {
    fn generate(
        &self,
        request: &ImageRequest,
        backend: &dyn Backend,
        check_cancelled: CancelCheck,
    ) -> Result<Vec<GeneratedImage>> {
        let [rows, columns] = self.token_grid(request)?;
        let t5_tokens = self.tokenize_for_t5(&request.prompt)?;
        let clip_tokens = self.tokenize_for_clip(&request.prompt)?;
        if !self.has_guidance && request.guidance_scale.is_some_and(|scale| scale != 0.0) {
            return Err(Error::argument("guidance_scale", "FLUX schnell takes no guidance"));
        }
        let conditioning = Conditioning {
            pooled_prompt: self
                .clip
                .with_loaded(|clip| clip.forward(&clip_tokens, backend, check_cancelled))?,
            prompt: self.t5.with_loaded(|t5| t5.forward(&t5_tokens, backend, check_cancelled))?,
            guidance_scale: request.guidance_scale.unwrap_or(DEFAULT_GUIDANCE_SCALE),
            rows,
            columns,
        };

        // A seed that is chosen here is short enough for any JSON reader.
        let first_seed = request.seed.unwrap_or_else(|| RandomState::new().hash_one(0) >> 32);
        let seeds = Vec::from_iter((0..request.count as u64).map(|index| first_seed.wrapping_add(index)));
        let all_latents = self.transformer.with_loaded(|transformer| {
            self.denoise(transformer, &conditioning, &seeds, request, backend, check_cancelled)
        })?;

        let mut images = Vec::new();
        for (latents, seed) in all_latents.into_iter().zip(seeds) {
            images.push(GeneratedImage::new(self.decode(latents, request, backend, check_cancelled)?, seed));
        }
        Ok(images)
    }
}

impl Flux {
    /// The rows and columns of the image's tokens. Fails if the size is invalid, or needs more memory than there is.
    fn token_grid(&self, request: &ImageRequest) -> Result<[usize; 2]> {
        let token_size = PATCH_SIZE * self.config.vae.scale_factor();
        let is_valid =
            |side: usize| (token_size..=MAX_SIDE).contains(&side) && side.is_multiple_of(token_size);
        if !is_valid(request.width) || !is_valid(request.height) {
            return Err(Error::argument(
                "size",
                format!("each side must be a multiple of {token_size}, up to {MAX_SIDE}"),
            ));
        }
        let rows = request.height / token_size;
        let columns = request.width / token_size;
        let hidden_state_bytes = self.config.transformer.hidden_size() * size_of::<f32>();
        let needed = (rows * columns * WORKING_HIDDEN_STATES * hidden_state_bytes) as u64;
        if self.is_on_cpu
            && let Some(available) = machine::available_memory()
            && available < needed
        {
            return Err(Error::OutOfMemory(format!(
                "this size needs {} and {} is available",
                ByteSize(needed),
                ByteSize(available)
            )));
        }
        Ok([rows, columns])
    }

    /// Pads the prompt to a length that the model was trained on. A longer prompt is an error.
    fn tokenize_for_t5(&self, prompt: &str) -> Result<Vec<u32>> {
        let tokenizer = &self.config.t5_tokenizer;
        let too_long = || {
            Error::argument("prompt", format!("it can have at most {MAX_PROMPT_TOKENS} tokens; shorten it"))
        };
        if prompt.len() > MAX_PROMPT_BYTES {
            return Err(too_long());
        }
        let mut tokens = tokenizer.encode_plain(prompt)?;
        tokens.push(special_token(tokenizer, "</s>")?);
        if tokens.len() > MAX_PROMPT_TOKENS {
            return Err(too_long());
        }
        let fits_schnell = !self.has_guidance && tokens.len() <= MAX_PROMPT_TOKENS / 2;
        let padded_len = if fits_schnell { MAX_PROMPT_TOKENS / 2 } else { MAX_PROMPT_TOKENS };
        tokens.resize(padded_len, special_token(tokenizer, "<pad>")?);
        Ok(tokens)
    }

    /// Truncates the prompt to CLIP's positions, as was done in training.
    fn tokenize_for_clip(&self, prompt: &str) -> Result<Vec<u32>> {
        let tokenizer = &self.config.clip_tokenizer;
        let mut tokens = vec![special_token(tokenizer, "<|startoftext|>")?];
        tokens.extend(tokenizer.encode_plain(prompt)?);
        tokens.truncate(self.config.clip.max_position_embeddings.0 - 1);
        tokens.push(special_token(tokenizer, "<|endoftext|>")?);
        Ok(tokens)
    }

    /// Returns the packed latents of an image for each seed.
    fn denoise(
        &self,
        transformer: &Transformer,
        conditioning: &Conditioning,
        seeds: &[u64],
        request: &ImageRequest,
        backend: &dyn Backend,
        check_cancelled: CancelCheck,
    ) -> Result<Vec<Vec<f32>>> {
        let num_steps = request.steps.unwrap_or(if self.has_guidance {
            DEFAULT_DEV_STEPS
        } else {
            DEFAULT_SCHNELL_STEPS
        });
        let num_tokens = conditioning.rows * conditioning.columns;
        let channels = self.config.transformer.in_channels.0;
        let sigmas = self.config.scheduler.sigmas(num_steps, num_tokens);
        let mut all_latents = Vec::new();
        for (image, &seed) in seeds.iter().enumerate() {
            let mut latents = gaussian_noise(seed, num_tokens * channels);
            for step in 0..num_steps {
                let input = backend.upload(latents.clone(), channels);
                let velocity =
                    transformer.forward(input, sigmas[step], conditioning, backend, check_cancelled)?;
                let step_size = sigmas[step + 1] - sigmas[step];
                for (latent, velocity) in latents.iter_mut().zip(backend.download(velocity)?) {
                    *latent += step_size * velocity;
                }
                request.progress.report(image * num_steps + step + 1, seeds.len() * num_steps);
            }
            all_latents.push(latents);
        }
        Ok(all_latents)
    }

    /// Unpacks an image's latents, and decodes them to pixels.
    fn decode(
        &self,
        packed: Vec<f32>,
        request: &ImageRequest,
        backend: &dyn Backend,
        check_cancelled: CancelCheck,
    ) -> Result<RgbImage> {
        let config = &self.config.vae;
        let scale_factor = config.scale_factor();
        let packed = backend.upload(packed, self.config.transformer.in_channels.0);
        let [num_tokens, _] = packed.dims();
        // A row for each latent, token after token.
        let latents = packed
            .reshape([num_tokens, config.latent_channels.0, PATCH_SIZE * PATCH_SIZE])
            .swap_dims(1, 2)
            .flatten(0, 1);
        let latents = latents / config.scaling_factor + config.shift_factor;
        let tokens_per_row = request.width / scale_factor / PATCH_SIZE;
        let latent_index = |row: usize, column: usize| {
            let token = row / PATCH_SIZE * tokens_per_row + column / PATCH_SIZE;
            (token * PATCH_SIZE + row % PATCH_SIZE) * PATCH_SIZE + column % PATCH_SIZE
        };

        let decode_tile = |pixel_columns: Range<usize>, pixel_rows: Range<usize>| {
            let columns = pixel_columns.start / scale_factor..pixel_columns.end / scale_factor;
            let rows = pixel_rows.start / scale_factor..pixel_rows.end / scale_factor;
            let indexes = rows.flat_map(|row| columns.clone().map(move |column| latent_index(row, column)));
            let tile = FeatureMap { values: backend.gather(&latents, indexes), width: columns.len() };
            self.vae.decode(&tile, backend, check_cancelled)
        };
        let colours = tiled_decode::decode(request.width, request.height, config.sample_size.0, decode_tile)?;
        if colours.iter().any(|value| !value.is_finite()) {
            return Err(Error::InvalidModel("its output is not a number".into()));
        }
        let bytes =
            colours.iter().map(|value| ((value / 2.0 + 0.5) * 255.0).round_ties_even() as u8).collect();
        RgbImage::from_raw(request.width as u32, request.height as u32, bytes)
            .ok_or_else(|| Error::Internal("an image came out short".into()))
    }
}

fn special_token(tokenizer: &Tokenizer, token: &str) -> Result<u32> {
    tokenizer.token_to_id(token).ok_or_else(|| Error::InvalidModel(format!("its tokenizers lack `{token}`")))
}
