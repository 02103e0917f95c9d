//! Encoding the tiles of images, and remembering the results for later questions.

use std::collections::HashMap;

use burn::tensor::Tensor;

use crate::Result;
use crate::backend::Backend;
use crate::nn::{ImageRows, StillWanted, Tower};
use crate::picture::{Digest, Tile};
use crate::step::Step;

/// Beyond this, the tiles that have been unused the longest are forgotten.
const KEPT_BYTES: usize = 256 << 20;

pub(super) struct TileEncoder {
    tower: Box<dyn Tower>,
    known: HashMap<Digest, Encoded>,
    steps: u64,
    pub encoded_tiles: u64,
}

struct Encoded {
    by_layer: Vec<Tensor<2>>,
    bytes: usize,
    last_step: u64,
}

impl TileEncoder {
    pub fn new(tower: Box<dyn Tower>) -> Self {
        Self { tower, known: HashMap::new(), steps: 0, encoded_tiles: 0 }
    }

    /// Makes sure that the tile is known until the end of the coming step.
    pub fn prepare(&mut self, tile: &Tile, backend: &dyn Backend, still_wanted: StillWanted) -> Result<()> {
        if let Some(known) = self.known.get_mut(&tile.digest) {
            known.last_step = self.steps;
            return Ok(());
        }
        let by_layer = self.tower.encode(tile, backend, still_wanted)?;
        let bytes =
            by_layer.iter().map(|rows| rows.dims().iter().product::<usize>() * size_of::<f32>()).sum();
        self.known.insert(tile.digest, Encoded { by_layer, bytes, last_step: self.steps });
        self.encoded_tiles += 1;
        while self.known.values().map(|known| known.bytes).sum::<usize>() > KEPT_BYTES {
            let unused = self.known.iter().filter(|(_, known)| known.last_step < self.steps);
            let Some((&oldest, _)) = unused.min_by_key(|(_, known)| known.last_step) else { break };
            self.known.remove(&oldest);
        }
        Ok(())
    }

    /// The parts of the prepared tiles that are in this step.
    pub fn rows_for(&mut self, step: &Step) -> Vec<ImageRows> {
        let (mut images, mut span_row) = (Vec::new(), 0);
        for span in &step.spans {
            for (start, tile) in span.outline.tiles_in(span.positions()) {
                let (first, end) = (span.start.max(*start), span.positions().end.min(start + tile.tokens()));
                let layers = self.known[&tile.digest].by_layer.iter();
                images.push(ImageRows {
                    first_row: span_row + first - span.start,
                    by_layer: layers.map(|rows| rows.clone().narrow(0, first - start, end - first)).collect(),
                });
            }
            span_row += span.len;
        }
        self.steps += 1;
        images
    }
}
