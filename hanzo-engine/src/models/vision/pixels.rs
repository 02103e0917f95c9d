//! The settings that all image processors have.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::media::{self, Filter};
use crate::models::config::{parse, with_defaults};
use crate::picture::Picture;
use crate::{Error, Result};

/// No processor scales an image beyond this.
pub(super) const MAX_SIDE: usize = 4096;

#[derive(Deserialize)]
struct Config {
    resample: u8,
    do_rescale: bool,
    rescale_factor: f32,
    do_normalize: bool,
    image_mean: [f32; 3],
    image_std: [f32; 3],
}

#[derive(Clone, Copy)]
pub(super) struct Pixels {
    filter: Filter,
    /// For each channel, what each byte stands for.
    pub levels: [[f32; 256]; 3],
}

impl Pixels {
    /// `resample` is Pillow's number for the processor's default filter.
    pub fn new(processor: &Value, resample: u8) -> Result<Self> {
        let defaults = json!({
            "resample": resample, "do_rescale": true, "rescale_factor": 1.0 / 255.0, "do_normalize": true,
            "image_mean": [0.5, 0.5, 0.5], "image_std": [0.5, 0.5, 0.5],
        });
        let config: Config = parse(&with_defaults(processor, defaults))?;
        let filter = match config.resample {
            1 => Filter::Lanczos,
            2 => Filter::Bilinear,
            3 => Filter::Bicubic,
            other => {
                return Err(Error::Unsupported(format!("the resampling filter {other} is not supported")));
            }
        };
        let level = |channel: usize, byte: usize| {
            let value = byte as f32 * if config.do_rescale { config.rescale_factor } else { 1.0 };
            if config.do_normalize {
                (value - config.image_mean[channel]) / config.image_std[channel]
            } else {
                value
            }
        };
        Ok(Self {
            filter,
            levels: std::array::from_fn(|channel| std::array::from_fn(|byte| level(channel, byte))),
        })
    }

    pub fn resize(&self, picture: Picture, width: usize, height: usize) -> Result<Picture> {
        media::resize(picture, width, height, self.filter)
    }
}
