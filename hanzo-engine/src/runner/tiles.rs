//! Encoding the tiles of images and sounds, and remembering the results for later questions.

use std::collections::HashMap;

use burn::tensor::Tensor;

use crate::backend::Backend;
use crate::nn::{ImageRows, Seen, StillWanted, Tower};
use crate::picture::{Digest, Tile};
use crate::step::Step;
use crate::{Error, Result};

/// Beyond this, the tiles that have been unused the longest are forgotten.
const KEPT_BYTES: usize = 256 << 20;

pub(super) struct TileEncoder {
    /// For sight, and for hearing.
    towers: [Option<Box<dyn Tower>>; 2],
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
    /// `None` if there is no tower.
    pub fn new(towers: [Option<Box<dyn Tower>>; 2]) -> Option<Self> {
        towers.iter().any(Option::is_some).then(|| Self {
            towers,
            known: HashMap::new(),
            steps: 0,
            encoded_tiles: 0,
        })
    }

    /// Makes sure that the tile is known until the end of the coming step.
    pub fn prepare(&mut self, tile: &Tile, backend: &dyn Backend, still_wanted: StillWanted) -> Result<()> {
        if let Some(known) = self.known.get_mut(&tile.digest) {
            known.last_step = self.steps;
            return Ok(());
        }
        let tower = self.towers[usize::from(tile.is_sound())].as_ref();
        let by_layer = tower.ok_or_else(|| Error::Internal("a tile has no tower".into()))?.encode(
            tile,
            backend,
            still_wanted,
        )?;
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
                let layers = self.known[&tile.digest].by_layer.iter().take(if span.outline.sees_all_tiles {
                    1
                } else {
                    usize::MAX
                });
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

    /// Each token looks at the last run of images that are next to each other. As in transformers, one that comes
    /// before any image looks at all of them, and at their padding.
    pub fn seen_by(&self, step: &Step) -> Vec<Seen> {
        let (mut seen, mut span_row) = (Vec::new(), 0);
        for span in &step.spans {
            let tiles = if span.outline.sees_all_tiles { &span.outline.tiles[..] } else { &[] };
            let passed = |position| tiles.partition_point(|(start, _)| *start <= position);
            let (positions, mut row) =
                (Vec::from_iter(span.positions().filter(|_| !tiles.is_empty())), span_row);
            for run in positions.chunk_by(|&a, &b| passed(a) == passed(b)) {
                let neighbours = tiles[..passed(run[0])].chunk_by(|(a, _), (b, _)| a + 1 == *b).next_back();
                let (is_ahead, mut digest, mut features) =
                    (neighbours.is_none(), blake3::Hasher::new(), Vec::new());
                for (_, tile) in neighbours.unwrap_or(tiles) {
                    let parts = &self.known[&tile.digest].by_layer[1..];
                    let parts = if is_ahead { parts } else { &parts[..1] };
                    digest.update(&tile.digest).update(&[parts.len() as u8]);
                    features.extend_from_slice(parts);
                }
                seen.push(Seen {
                    rows: row..row + run.len(),
                    digest: digest.finalize().into(),
                    features,
                    is_ahead,
                });
                row += run.len();
            }
            span_row += span.len;
        }
        seen
    }
}
