//! Decodes a large image in overlapping tiles, as diffusers' tiled VAE does. Each tile is blended with the one above it
//! and the one to its left, across their overlap.

use std::ops::Range;

use hanzo_engine_core::Result;

type Colour = [f32; 3];

/// Returns the image's colours in raster order. All sizes are in pixels, and `decode_tile` takes a tile's columns and
/// rows.
pub(super) fn decode(
    width: usize,
    height: usize,
    tile_size: usize,
    decode_tile: impl Fn(Range<usize>, Range<usize>) -> Result<Vec<f32>>,
) -> Result<Vec<f32>> {
    if width.max(height) <= tile_size {
        return decode_tile(0..width, 0..height);
    }
    let overlap = tile_size / 4;
    let stride = tile_size - overlap;
    let mut image: Vec<Colour> = Vec::with_capacity(width * height);
    let mut tiles_above: Vec<Tile> = Vec::new();
    for top in (0..height).step_by(stride) {
        let mut tiles: Vec<Tile> = Vec::new();
        for left in (0..width).step_by(stride) {
            let columns = left..width.min(left + tile_size);
            let values = decode_tile(columns.clone(), top..height.min(top + tile_size))?;
            let mut tile = Tile { width: columns.len(), pixels: values.as_chunks().0.to_vec() };
            if let Some(above) = tiles_above.get(tiles.len()) {
                tile.blend_with_above(above, overlap);
            }
            if let Some(left) = tiles.last() {
                tile.blend_with_left(left, overlap);
            }
            tiles.push(tile);
        }
        for row in 0..stride.min(height - top) {
            for tile in &tiles {
                image.extend(&tile.pixels[row * tile.width..][..stride.min(tile.width)]);
            }
        }
        tiles_above = tiles;
    }
    Ok(image.into_flattened())
}

struct Tile {
    width: usize,
    /// In raster order.
    pixels: Vec<Colour>,
}

impl Tile {
    fn height(&self) -> usize {
        self.pixels.len() / self.width
    }

    fn blend_with_above(&mut self, above: &Self, overlap: usize) {
        let rows = overlap.min(self.height()).min(above.height());
        let shared = &above.pixels[above.pixels.len() - rows * self.width..];
        for (index, &other) in shared.iter().enumerate() {
            blend(&mut self.pixels[index], other, (index / above.width) as f32 / rows as f32);
        }
    }

    fn blend_with_left(&mut self, left: &Self, overlap: usize) {
        let columns = overlap.min(self.width).min(left.width);
        for (row, left_row) in left.pixels.chunks(left.width).enumerate() {
            for (column, &other) in left_row[left.width - columns..].iter().enumerate() {
                blend(&mut self.pixels[row * self.width + column], other, column as f32 / columns as f32);
            }
        }
    }
}

/// Keeps `weight` of `pixel`, and takes the rest from `other`.
fn blend(pixel: &mut Colour, other: Colour, weight: f32) {
    for (value, other) in pixel.iter_mut().zip(other) {
        *value = other * (1.0 - weight) + *value * weight;
    }
}
