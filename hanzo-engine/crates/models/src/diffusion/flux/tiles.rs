//! Decoding a large image in overlapping tiles, each of which fades in over its neighbours, as diffusers does.

use std::ops::Range;

use hanzo_engine_core::Result;

/// Colours, row after row.
struct Tile {
    width: usize,
    values: Vec<[f32; 3]>,
}

impl Tile {
    fn height(&self) -> usize {
        self.values.len() / self.width
    }

    fn fade(&mut self, at: usize, from: [f32; 3], share: f32) {
        self.values[at]
            .iter_mut()
            .zip(from)
            .for_each(|(own, other)| *own = other * (1.0 - share) + *own * share);
    }

    fn fade_from_above(&mut self, above: &Self, overlap: usize) {
        let lines = overlap.min(self.height()).min(above.height());
        let seen = &above.values[above.values.len() - lines * self.width..];
        seen.iter()
            .enumerate()
            .for_each(|(at, &other)| self.fade(at, other, (at / above.width) as f32 / lines as f32));
    }

    fn fade_from_left(&mut self, left: &Self, overlap: usize) {
        let columns = overlap.min(self.width).min(left.width);
        for (row, line) in left.values.chunks(left.width).enumerate() {
            for (column, &other) in line[left.width - columns..].iter().enumerate() {
                self.fade(row * self.width + column, other, column as f32 / columns as f32);
            }
        }
    }
}

/// All sizes are in pixels, and `decode` is given a tile's columns and rows.
pub(super) fn in_tiles(
    [width, height]: [usize; 2],
    side: usize,
    decode: impl Fn(Range<usize>, Range<usize>) -> Result<Vec<f32>>,
) -> Result<Vec<f32>> {
    if width.max(height) <= side {
        return decode(0..width, 0..height);
    }
    let (overlap, step) = (side / 4, side - side / 4);
    let (mut whole, mut above) = (Vec::<[f32; 3]>::with_capacity(width * height), Vec::<Tile>::new());
    for top in (0..height).step_by(step) {
        let mut line = Vec::<Tile>::new();
        for left in (0..width).step_by(step) {
            let columns = left..width.min(left + side);
            let values = decode(columns.clone(), top..height.min(top + side))?.as_chunks().0.to_vec();
            let mut tile = Tile { width: columns.len(), values };
            above.get(line.len()).into_iter().for_each(|above| tile.fade_from_above(above, overlap));
            line.last().into_iter().for_each(|left| tile.fade_from_left(left, overlap));
            line.push(tile);
        }
        for row in 0..step.min(height - top) {
            line.iter()
                .for_each(|tile| whole.extend(&tile.values[row * tile.width..][..step.min(tile.width)]));
        }
        above = line;
    }
    Ok(whole.into_flattened())
}
