//! Laying an image over square crops, and putting their tokens back in the image's order.

use std::ops::Range;

use hanzo_engine_core::multimodal::RgbImage;
use hanzo_engine_core::{Error, Result};
use serde_json::Value;

const MAX_CROPS: u64 = 64;

/// A processor's limit on the crops of an image.
pub(super) fn most_crops(stated: &Value, usual: u64) -> Result<usize> {
    match stated.as_u64().unwrap_or(usual) {
        crops @ 1..=MAX_CROPS => Ok(crops as usize),
        crops => {
            Err(Error::InvalidModel(format!("an image can have from 1 to {MAX_CROPS} crops, not {crops}")))
        }
    }
}

/// All the grids of at most so many crops, as their rows and columns.
pub(super) fn grids(most: usize) -> impl Iterator<Item = [usize; 2]> {
    (1..=most).flat_map(move |rows| (1..=most / rows).map(move |columns| [rows, columns]))
}

/// Llama's choice: the grid that enlarges the picture least, or failing that shrinks it least, with the fewest crops.
pub(super) fn nearest_grid(picture: &RgbImage, side: usize, most: usize) -> [usize; 2] {
    let rank = |&[rows, columns]: &[usize; 2]| {
        let scale = scale_to_fit(picture, [columns * side, rows * side]);
        (scale < 1.0, (scale - 1.0).abs().to_bits(), rows * columns)
    };
    grids(most).min_by_key(rank).unwrap_or([1, 1])
}

pub(super) fn scale_to_fit(picture: &RgbImage, [width, height]: [usize; 2]) -> f64 {
    (width as f64 / picture.width as f64).min(height as f64 / picture.height as f64)
}

/// The largest size of the picture's shape that fits in this one. The side that falls short is rounded by `round`.
pub(super) fn fitted(picture: &RgbImage, [width, height]: [usize; 2], round: fn(f64) -> f64) -> [usize; 2] {
    let scale = scale_to_fit(picture, [width, height]);
    let shorter = |len: usize, limit: usize| (round(len as f64 * scale) as usize).clamp(1, limit);
    match scale < height as f64 / picture.height as f64 {
        true => [width, shorter(picture.height, height)],
        false => [shorter(picture.width, width), height],
    }
}

/// Square crops of tokens that lie one after another in a table, each row after row.
pub(super) struct Crops {
    pub first: usize,
    pub across: usize,
    /// Of a crop, in tokens.
    pub side: usize,
}

impl Crops {
    /// The table's rows for these lines of the whole image, each of which is followed by `newline`.
    pub fn lines(
        self,
        rows: Range<usize>,
        columns: Range<usize>,
        newline: usize,
    ) -> impl Iterator<Item = usize> {
        let Self { first, across, side } = self;
        rows.flat_map(move |row| {
            let place = move |column| {
                first + ((row / side * across + column / side) * side + row % side) * side + column % side
            };
            columns.clone().map(place).chain([newline])
        })
    }
}
