//! Loads a model, sizes its cache, and executes steps.

mod adapters;
mod capacity;
mod draft;
mod export;
mod info;
mod load;
mod open;
mod options;
mod placement;
mod ranks;
mod reading;
mod saved;
mod senses;
mod text;
mod tiles;
pub(crate) mod whole;

use std::collections::HashSet;
use std::sync::Arc;

use adapters::Adapting;
pub(crate) use adapters::{AdapterFiles, Base};
use burn::tensor::Tensor;
pub(crate) use export::{export, propose_topology};
pub use info::ModelInfo;
pub(crate) use load::{Either, Loaded, download, load};
pub(crate) use open::{Setup, load_tokenizer};
pub(crate) use options::Options;
pub use options::Speculation;
pub(crate) use ranks::follow;
pub(crate) use reading::{Pooling, Reading, Scoring};
use saved::Saving;
pub(crate) use senses::Senses;
pub(crate) use text::TextSetup;
pub(crate) use tiles::Towers;
use tiles::{Encoded, TileEncoder};

use crate::Result;
use crate::backend::{Backends, Outputs, Replayer, session};
use crate::cache::Cache;
use crate::nn::{FeedForward, Network, Pass, Rope, select};
use crate::picture::{Digest, Tile};
use crate::step::{AdapterRef, Shares, Span, Step};

pub(crate) struct Runner {
    /// Dropped first, since what it has recorded uses the rest.
    replayer: Option<Box<dyn Replayer>>,
    /// Those that the last step used.
    ropes: Vec<Arc<Rope>>,
    model: Network,
    cache: Cache,
    tiles: Option<TileEncoder>,
    generates: bool,
    adapting: Adapting,
    saving: Option<Saving>,
    /// The states that the last step gave for the spans that a generating model only read.
    pub states: Vec<f32>,
    backends: Backends,
    followers: Option<ranks::Followers>,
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

    pub fn width(&self) -> usize {
        self.model.width
    }

    /// The memory of each kind of entry, in its cache and in any draft model's.
    pub fn entry_bytes_with(&self, draft: Option<&Self>) -> Shares {
        Shares::sum(draft.into_iter().chain([self]).flat_map(|runner| &runner.cache.entry_bytes).copied())
    }

    pub fn is_bidirectional(&self) -> bool {
        self.model.is_bidirectional
    }

    pub fn encoded_tiles(&self) -> u64 {
        self.tiles.as_ref().map_or(0, |tiles| tiles.encoded_tiles)
    }

    /// `None` if the model neither sees nor hears.
    pub fn take_towers(&mut self) -> Option<Towers> {
        self.tiles.as_mut().map(|tiles| tiles.take_towers(&self.backends))
    }

    /// The tiles that must be encoded, and [kept](Self::keep_tile), before the span's step is executed.
    pub fn missing_tiles(&mut self, span: &Span) -> Vec<Arc<Tile>> {
        self.tiles.as_mut().map(|tiles| tiles.missing(span)).unwrap_or_default()
    }

    pub fn has_tile(&self, key: &Digest) -> bool {
        self.tiles.as_ref().is_some_and(|tiles| tiles.has(key))
    }

    /// Chooses the adapters with which the towers encode, until this is called again.
    pub fn encode_with(&self, adapters: &[AdapterRef]) {
        self.choose_encoder_adapters(adapters);
    }

    /// The tiles that are `in_use` are not forgotten to make room for this one.
    pub fn keep_tile(&mut self, key: Digest, encoded: Encoded, in_use: HashSet<Digest>) {
        if let Some(tiles) = &mut self.tiles {
            tiles.insert(key, encoded, in_use);
        }
    }

    /// Makes room for a step's entries. A failure lowers the [capacity](Self::cache_capacity).
    pub fn reserve_cache(&mut self, counts: Shares) -> Result<()> {
        session(self.backends.uses_gpu, || self.grow_cache(counts))
    }

    pub fn cache_capacity(&self) -> Shares {
        self.cache.capacity
    }

    pub fn set_cache_capacity(&mut self, capacity: Shares) {
        self.cache.capacity = capacity;
    }

    #[cfg(test)]
    pub fn fail_to_grow_beyond(&mut self, pages: usize) {
        self.cache.fails_beyond = Some(pages);
    }

    pub fn recorded_steps(&self) -> usize {
        self.replayer.as_ref().map_or(0, |replayer| replayer.recorded())
    }

    /// Returns a row for each of the spans' outputs: its logits, or its hidden state if the model only reads.
    /// If `best_will_do`, a row may have only its best logits.
    pub fn execute(&mut self, step: &Step, best_will_do: bool) -> Result<Outputs> {
        session(self.backends.uses_gpu, || {
            self.grow_cache(step.counts)?;
            let output = match self.group() {
                Some(group) => ranks::reporting(&group, || self.forward(step)),
                None => self.forward(step),
            };
            // Or an adapter that has been unloaded would be kept until the next step.
            self.adapting.sites.switch(Vec::new(), &[]);
            let Some(output) = output? else {
                return Ok(Outputs { values: Vec::new(), tokens: Vec::new(), row_len: 1 });
            };
            let ([_, row_len], backend) = (output.dims(), &self.backends.outer);
            if best_will_do {
                backend.download_best(output)
            } else {
                Ok(Outputs { values: backend.download(output)?, tokens: Vec::new(), row_len })
            }
        })
    }

    fn grow_cache(&mut self, counts: Shares) -> Result<()> {
        self.cache.grow(counts, || self.replayer.iter_mut().for_each(|replayer| replayer.forget()))
    }

    fn forward(&mut self, step: &Step) -> Result<Option<Tensor<2>>> {
        let is_adapted = self.choose_adapters(step)?;
        let Self { model, cache, backends, ropes, generates, states, .. } = self;
        let (images, rows) =
            (self.tiles.as_mut().map(|tiles| tiles.rows_for(step)).unwrap_or_default(), step.output_rows());
        if let Some(rank) = &backends.rank {
            ranks::announce(&rank.group, step, &images, &*backends.outer)?;
        }
        let [read, predicted] = [true, false].map(|are_read| step.outputs_that(are_read));
        let mut run = |pass: &mut Pass| {
            let Some(hidden) = model.stack.hidden(&rows, pass)? else { return Ok(None) };
            if !*generates {
                return Ok(Some(hidden));
            }
            if let Some(hidden) = select(hidden.clone(), &read, pass.backend) {
                *states = pass.backend.download(hidden)?;
            }
            select(hidden, &predicted, pass.backend)
                .map(|hidden| model.logits(hidden, pass.backend))
                .transpose()
        };
        let is_plain = *generates
            && !is_adapted
            && images.is_empty()
            && predicted.len() == step.tokens.len()
            && !ropes.is_empty();
        if let Some(replayer) = self.replayer.as_mut().filter(|_| is_plain) {
            let mut run_with = |angles: Vec<_>| {
                let mut pass = Pass::new(backends, step, cache, Vec::new());
                pass.angles = ropes.iter().cloned().zip(angles).collect();
                // A step that fails here is run again as usual, and fails there.
                run(&mut pass).ok().flatten()
            };
            if let Some(output) =
                replayer.run(step, ropes.iter().map(|rope| rope.angles(step)).collect(), &mut run_with)?
            {
                return Ok(Some(output));
            }
        }
        let mut pass = Pass::new(backends, step, cache, images);
        pass.seen = self.tiles.iter().flat_map(|tiles| tiles.seen_by(step)).collect();
        let output = run(&mut pass);
        *ropes = pass.angles.into_iter().map(|(rope, _)| rope).collect();
        output
    }

    /// From the pooled states of `texts` texts to their embeddings or scores, if the model makes those.
    pub fn conclude(&self, pooled: Vec<f32>, texts: usize) -> Result<Vec<f32>> {
        if self.generates {
            return Ok(pooled);
        }
        let (width, backend) = (pooled.len() / texts, &*self.backends.outer);
        session(self.backends.uses_gpu, || {
            backend.download(self.model.head.forward(backend.upload(pooled, width), backend)?)
        })
    }
}
