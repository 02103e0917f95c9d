//! Geometry for the processors that lay an image over a grid of square crops, and for putting the crops' tokens back in
//! the image's raster order.

use std::ops::Range;

use hanzo_engine_core::multimodal::RgbImage;
use hanzo_engine_core::{Error, Result};
use serde_json::Value;

use super::image_processing::{BLACK, PixelTransform};

const MAX_CROPS: u64 = 64;

/// A size in pixels, unless its use says otherwise.
#[derive(Clone, Copy)]
pub(super) struct Size {
    pub width: usize,
    pub height: usize,
}

impl Size {
    pub fn of(image: &RgbImage) -> Self {
        Self { width: image.width, height: image.height }
    }

    pub fn square(side: usize) -> Self {
        Self { width: side, height: side }
    }

    pub fn map(self, change: impl Fn(usize) -> usize) -> Self {
        Self { width: change(self.width), height: change(self.height) }
    }

    pub fn longer_side(self) -> usize {
        self.width.max(self.height)
    }

    pub fn shorter_side(self) -> usize {
        self.width.min(self.height)
    }

    pub fn area(self) -> usize {
        self.width * self.height
    }

    /// Width over height.
    pub fn aspect_ratio(self) -> f64 {
        self.width as f64 / self.height as f64
    }

    /// The whole squares of `side` that fit in this size.
    pub fn grid(self, side: usize) -> Grid {
        Grid { rows: self.height / side, columns: self.width / side }
    }

    /// The factor that makes this size just fit in `bounds`.
    pub fn scale_to_fit(self, bounds: Self) -> f64 {
        (bounds.width as f64 / self.width as f64).min(bounds.height as f64 / self.height as f64)
    }

    /// Whether the width reaches `bounds` before the height does, as this size is scaled up.
    pub fn is_wider_than(self, bounds: Self) -> bool {
        self.scale_to_fit(bounds) < bounds.height as f64 / self.height as f64
    }

    /// The largest size with this aspect ratio that fits in `bounds`. `round` rounds the side that falls short.
    pub fn fit_within(self, bounds: Self, round: fn(f64) -> f64) -> Self {
        let scale = self.scale_to_fit(bounds);
        let scaled = |side: usize, limit: usize| (round(side as f64 * scale) as usize).clamp(1, limit);
        if self.is_wider_than(bounds) {
            Self { width: bounds.width, height: scaled(self.height, bounds.height) }
        } else {
            Self { width: scaled(self.width, bounds.width), height: bounds.height }
        }
    }
}

/// In the order that [`RgbImage`]'s methods take.
impl From<Size> for [usize; 2] {
    fn from(size: Size) -> Self {
        [size.width, size.height]
    }
}

/// Rows and columns of crops, patches or tokens.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Grid {
    pub rows: usize,
    pub columns: usize,
}

impl Grid {
    pub fn square(side: usize) -> Self {
        Self { rows: side, columns: side }
    }

    /// Every grid of at most `max_cells` cells, ordered by rows and then by columns.
    pub fn all(max_cells: usize) -> impl Iterator<Item = Self> {
        (1..=max_cells)
            .flat_map(move |rows| (1..=max_cells / rows).map(move |columns| Self { rows, columns }))
    }

    pub fn map(self, change: impl Fn(usize) -> usize) -> Self {
        Self { rows: change(self.rows), columns: change(self.columns) }
    }

    pub fn transposed(self) -> Self {
        Self { rows: self.columns, columns: self.rows }
    }

    pub fn cells(self) -> usize {
        self.rows * self.columns
    }

    /// The size that the grid covers if its cells are squares of `side`.
    pub fn size(self, side: usize) -> Size {
        Size { width: self.columns * side, height: self.rows * side }
    }
}

/// In the order that `block_order` takes.
impl From<Grid> for [usize; 2] {
    fn from(grid: Grid) -> Self {
        [grid.rows, grid.columns]
    }
}

/// Reads a config's limit on the crops of an image.
pub(super) fn max_crops(stated: &Value, default: u64) -> Result<usize> {
    match stated.as_u64().unwrap_or(default) {
        crops @ 1..=MAX_CROPS => Ok(crops as usize),
        crops => {
            Err(Error::InvalidModel(format!("an image can have from 1 to {MAX_CROPS} crops, not {crops}")))
        }
    }
}

/// The tiling of Llama 3.2 Vision and Llama 4: puts an image in the top left corner of a black canvas of whole crops.
///
/// The canvas is the one that would enlarge the image least, or failing that shrink it least, with the fewest crops.
pub(super) fn pad_to_best_canvas(
    image: RgbImage,
    crop_size: usize,
    max_crops: usize,
    transform: &PixelTransform,
) -> Result<RgbImage> {
    let size = Size::of(&image);
    let rank = |grid: &Grid| {
        let scale = size.scale_to_fit(grid.size(crop_size));
        // Floats that are not negative sort as their bits do.
        (scale < 1.0, (scale - 1.0).abs().to_bits(), grid.cells())
    };
    let canvas = Grid::all(max_crops).min_by_key(rank).unwrap_or(Grid::square(1)).size(crop_size);
    // The image is enlarged to no more than one crop.
    let bounds = Size {
        width: size.width.clamp(crop_size, canvas.width),
        height: size.height.clamp(crop_size, canvas.height),
    };
    let resized = transform.resize(image, size.fit_within(bounds, f64::floor))?;
    Ok(resized.padded(canvas.into(), [0, 0], BLACK))
}

/// Where the tokens of square crops lie in a matrix of embeddings: crop after crop, each in raster order.
#[derive(Clone, Copy)]
pub(super) struct CropLayout {
    /// The matrix row of the first crop's first token.
    pub first_index: usize,
    pub crops_per_row: usize,
    /// A crop's side, in tokens.
    pub tokens_per_side: usize,
}

impl CropLayout {
    /// The matrix rows for these rows and columns of the whole image's tokens, with `newline_index` after each row.
    pub fn raster_order(self, rows: Range<usize>, columns: Range<usize>, newline_index: usize) -> Vec<usize> {
        let side = self.tokens_per_side;
        let mut indexes = Vec::new();
        for row in rows {
            for column in columns.clone() {
                let crop = row / side * self.crops_per_row + column / side;
                indexes.push(self.first_index + (crop * side + row % side) * side + column % side);
            }
            indexes.push(newline_index);
        }
        indexes
    }
}
