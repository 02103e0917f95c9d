//! The steps that all image processors share: resizing with the configured filter, rescaling and normalizing.

use hanzo_engine_core::multimodal::RgbImage;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_layers::NormalizationTable;
use hanzo_engine_media::ResizeFilter;
use serde::Deserialize;
use serde_json::{Value, json};

use super::tiling::Size;
use crate::config::{parse, with_defaults};
use crate::multimodal::keys::{IMAGE_PROCESSOR, require_values};

/// No processor scales an image's side beyond this many pixels.
pub(super) const MAX_SIDE: usize = 4096;
const MAX_ASPECT_RATIO: usize = 200;

pub(super) const BLACK: [u8; 3] = [0; 3];
pub(super) const WHITE: [u8; 3] = [255; 3];

/// Pillow's numbers for its filters, which a processor's `resample` holds.
pub(super) const LANCZOS: u8 = 1;
pub(super) const BILINEAR: u8 = 2;
pub(super) const BICUBIC: u8 = 3;

#[derive(Deserialize)]
struct Config {
    resample: u8,
    do_rescale: bool,
    rescale_factor: f32,
    do_normalize: bool,
    image_mean: [f32; 3],
    image_std: [f32; 3],
}

/// A processor's resize filter and normalization. Items keep their pixels as bytes, and the tower normalizes them.
#[derive(Clone, Copy)]
pub(super) struct PixelTransform {
    filter: ResizeFilter,
    /// The rescaled and normalized value of each byte, for each channel.
    pub normalization: NormalizationTable,
    /// The colour that normalizes to zero.
    pub mean_colour: [u8; 3],
}

impl PixelTransform {
    /// For a processor class whose mean and standard deviation default to 0.5.
    pub fn new(processor: &Value, default_resample: u8) -> Result<Self> {
        Self::with_rounding(processor, default_resample, std::convert::identity)
    }

    /// For a processor class whose mean and standard deviation default to CLIP's.
    pub fn with_clip_defaults(processor: &Value, default_resample: u8) -> Result<Self> {
        let statistics = json!({
            "image_mean": [0.481_454_66, 0.457_827_5, 0.408_210_73],
            "image_std": [0.268_629_54, 0.261_302_58, 0.275_777_11],
        });
        Self::new(&with_defaults(processor, statistics), default_resample)
    }

    /// For a processor that normalizes in a narrower type. `round` is applied wherever it would round.
    pub fn with_rounding(processor: &Value, default_resample: u8, round: fn(f32) -> f32) -> Result<Self> {
        let defaults = json!({
            "resample": default_resample, "do_rescale": true, "rescale_factor": 1.0 / 255.0, "do_normalize": true,
            "image_mean": [0.5, 0.5, 0.5], "image_std": [0.5, 0.5, 0.5],
        });
        let config: Config = parse(&with_defaults(processor, defaults))?;
        let filter = match config.resample {
            LANCZOS => ResizeFilter::Lanczos,
            BILINEAR => ResizeFilter::Bilinear,
            BICUBIC => ResizeFilter::Bicubic,
            other => {
                return Err(Error::Unsupported(format!("the resampling filter {other} is not supported")));
            }
        };
        let rescale_factor = if config.do_rescale { config.rescale_factor } else { 1.0 };
        let normalize = |channel: usize, byte: usize| {
            let value = round(byte as f32 * rescale_factor);
            if !config.do_normalize {
                return value;
            }
            round(round(value - round(config.image_mean[channel])) / round(config.image_std[channel]))
        };
        Ok(Self {
            filter,
            normalization: std::array::from_fn(|channel| {
                std::array::from_fn(|byte| normalize(channel, byte))
            }),
            mean_colour: config.image_mean.map(|mean| (mean * 255.0) as u8),
        })
    }

    /// Resizes to `size`, but never to less than one pixel a side.
    pub fn resize(&self, image: RgbImage, size: Size) -> Result<RgbImage> {
        hanzo_engine_media::resize(image, size.width.max(1), size.height.max(1), self.filter)
    }

    /// Scales an image down, if need be, until its longer side is at most `max_edge`.
    pub fn limit_edge(&self, image: RgbImage, max_edge: Option<usize>) -> Result<RgbImage> {
        let size = Size::of(&image);
        let longer = size.longer_side();
        let limit = max_edge.unwrap_or(longer).min(longer);
        self.resize(image, size.map(|side| side * limit / longer))
    }
}

/// Refuses a very thin image, for the processors that would make it huge.
pub(super) fn check_aspect_ratio(image: &RgbImage) -> Result<()> {
    let size = Size::of(image);
    if size.longer_side() > MAX_ASPECT_RATIO * size.shorter_side() {
        let reason = format!("for this model, one side can be at most {MAX_ASPECT_RATIO} times the other");
        return Err(Error::argument("image", reason));
    }
    Ok(())
}

/// Refuses `max_edge`, for the processors on which it would have no effect.
pub(super) fn refuse_max_edge(max_edge: Option<usize>) -> Result<()> {
    if max_edge.is_some() {
        return Err(Error::argument("max_edge", "this model scales every image to a size of its own"));
    }
    Ok(())
}

/// Refuses a processor whose `key` is another size than a square of `side`. It may be a number, or a height and width.
pub(super) fn require_square(processor: &Value, key: &str, side: usize) -> Result<()> {
    let expected = if processor[key].is_object() {
        json!({format!("{key}.height"): side, format!("{key}.width"): side})
    } else {
        json!({key: side})
    };
    require_values(IMAGE_PROCESSOR, processor, expected)
}
