//! The settings that all image processors have.

use hanzo_engine_core::multimodal::RgbImage;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_layers::NormalizationTable;
use hanzo_engine_media as media;
use hanzo_engine_media::ResizeFilter;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::config::{parse, with_defaults};

/// No processor scales an image beyond this.
pub(super) const MAX_SIDE: usize = 4096;
const MAX_ASPECT_RATIO: usize = 200;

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
pub(super) struct PixelTransform {
    filter: ResizeFilter,
    pub levels: NormalizationTable,
    /// The colour that stands for zero.
    pub mean: [u8; 3],
}

impl PixelTransform {
    /// `resample` is Pillow's number for the processor's default filter.
    pub fn new(processor: &Value, resample: u8) -> Result<Self> {
        Self::rounding(processor, resample, std::convert::identity)
    }

    /// The same where the colours are normalized as CLIP's are, unless the processor says otherwise.
    pub fn like_clip(processor: &Value, resample: u8) -> Result<Self> {
        let colours = json!({"image_mean": [0.481_454_66, 0.457_827_5, 0.408_210_73], "image_std": [0.268_629_54, 0.261_302_58, 0.275_777_11]});
        Self::new(&with_defaults(processor, colours), resample)
    }

    /// For a processor whose arithmetic is less precise.
    pub fn rounding(processor: &Value, resample: u8, round: fn(f32) -> f32) -> Result<Self> {
        let defaults = json!({
            "resample": resample, "do_rescale": true, "rescale_factor": 1.0 / 255.0, "do_normalize": true,
            "image_mean": [0.5, 0.5, 0.5], "image_std": [0.5, 0.5, 0.5],
        });
        let config: Config = parse(&with_defaults(processor, defaults))?;
        let filter = match config.resample {
            1 => ResizeFilter::Lanczos,
            2 => ResizeFilter::Bilinear,
            3 => ResizeFilter::Bicubic,
            other => {
                return Err(Error::Unsupported(format!("the resampling filter {other} is not supported")));
            }
        };
        let level = |channel: usize, byte: usize| {
            let value = round(byte as f32 * if config.do_rescale { config.rescale_factor } else { 1.0 });
            if config.do_normalize {
                round(round(value - round(config.image_mean[channel])) / round(config.image_std[channel]))
            } else {
                value
            }
        };
        Ok(Self {
            filter,
            mean: config.image_mean.map(|mean| (mean * 255.0) as u8),
            levels: std::array::from_fn(|channel| std::array::from_fn(|byte| level(channel, byte))),
        })
    }

    pub fn resize(&self, picture: RgbImage, width: usize, height: usize) -> Result<RgbImage> {
        media::resize(picture, width.max(1), height.max(1), self.filter)
    }

    /// Scales a picture down until it keeps to the user's limit.
    pub fn within(&self, picture: RgbImage, max_edge: Option<usize>) -> Result<RgbImage> {
        let longer = picture.width.max(picture.height);
        let [width, height] =
            [picture.width, picture.height].map(|len| len * max_edge.unwrap_or(longer).min(longer) / longer);
        self.resize(picture, width, height)
    }
}

/// For the processors that would make a very thin picture huge.
pub(super) fn refuse_sliver(picture: &RgbImage) -> Result<()> {
    if picture.width.max(picture.height) > MAX_ASPECT_RATIO * picture.width.min(picture.height) {
        let reason = format!("for this model, one side can be at most {MAX_ASPECT_RATIO} times the other");
        return Err(Error::argument("image", reason));
    }
    Ok(())
}

pub(super) fn refuse_max_edge(max_edge: Option<usize>) -> Result<()> {
    max_edge.map_or(Ok(()), |_| {
        Err(Error::argument("max_edge", "this model scales every image to a size of its own"))
    })
}
