//! Loads a model, sizes its cache, and executes steps.

mod draft;
mod info;
mod load;
mod open;
mod options;
mod reading;
mod sight;
mod text;
mod tiles;

use std::sync::Arc;

pub use info::ModelInfo;
pub(crate) use load::{Loaded, load};
pub(crate) use open::{Setup, load_tokenizer};
pub(crate) use options::Options;
pub use options::Speculation;
pub(crate) use reading::{Pooling, Reading, Scoring};
pub(crate) use sight::Sight;
pub(crate) use text::TextSetup;
use tiles::TileEncoder;

use crate::Result;
use crate::backend::{Backend, download};
use crate::cache::Cache;
use crate::nn::{FeedForward, Network, Pass, StillWanted};
use crate::step::{Span, Step};

pub(crate) struct Runner {
    backend: Arc<dyn Backend>,
    model: Network,
    cache: Cache,
    tiles: Option<TileEncoder>,
    generates: bool,
}

/// What speculative decoding has to work with.
pub(crate) struct Guessing {
    pub gamma: usize,
    pub draft_model: Option<Runner>,
    pub at_any_cost: bool,
}

impl Runner {
    pub fn vocab_size(&self) -> usize {
        self.model.vocab_size
    }

    /// The memory of one page, in its cache and in any draft model's.
    pub fn page_bytes_with(&self, guessing: Option<&Guessing>) -> usize {
        let draft = guessing.and_then(|guessing| guessing.draft_model.as_ref());
        self.cache.page_bytes() + draft.map_or(0, |draft| draft.cache.page_bytes())
    }

    pub fn is_bidirectional(&self) -> bool {
        self.model.is_bidirectional
    }

    pub fn encoded_tiles(&self) -> u64 {
        self.tiles.as_ref().map_or(0, |tiles| tiles.encoded_tiles)
    }

    /// Encodes the span's tiles, which must be done before its step is executed.
    pub fn look_at(&mut self, span: &Span, still_wanted: StillWanted) -> Result<()> {
        let Some(tiles) = &mut self.tiles else { return Ok(()) };
        span.outline
            .tiles_in(span.positions())
            .try_for_each(|(_, tile)| tiles.prepare(tile, &*self.backend, still_wanted))
    }

    /// The length of the rows that `execute` returns.
    pub fn row_len(&self) -> usize {
        if self.generates { self.model.vocab_size } else { self.model.width }
    }

    /// Returns a row for each of the spans' outputs: its logits, or its hidden state if the model only reads.
    pub fn execute(&mut self, step: &Step) -> Result<Vec<f32>> {
        self.cache.grow(step.page_count)?;
        let images = self.tiles.as_mut().map(|tiles| tiles.rows_for(step)).unwrap_or_default();
        let mut pass = Pass::new(&*self.backend, step, &mut self.cache, images);
        match self.model.stack.hidden(&step.output_rows(), &mut pass) {
            Some(hidden) if self.generates => download(self.model.head.forward(hidden, &*self.backend)),
            Some(hidden) => download(hidden),
            None => Ok(Vec::new()),
        }
    }

    /// From the pooled states of `texts` texts to their embeddings or scores.
    pub fn conclude(&self, pooled: Vec<f32>, texts: usize) -> Result<Vec<f32>> {
        let width = pooled.len() / texts;
        download(self.model.head.forward(self.backend.upload(pooled, width), &*self.backend))
    }
}
