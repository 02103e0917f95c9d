//! Loads a model, sizes its cache, and executes steps.

mod draft;
mod info;
mod load;
mod options;
mod text;

use std::sync::Arc;

pub use info::ModelInfo;
pub(crate) use load::{Loaded, load, load_tokenizer};
pub(crate) use options::Options;
pub use options::Speculation;
pub(crate) use text::TextSetup;

use crate::Result;
use crate::backend::{Backend, download};
use crate::cache::Cache;
use crate::nn::{Decoder, Pass};
use crate::step::Step;

pub(crate) struct Runner {
    backend: Arc<dyn Backend>,
    model: Decoder,
    cache: Cache,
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

    /// Returns a row of logits for each of the spans' outputs.
    pub fn execute(&mut self, step: &Step) -> Result<Vec<f32>> {
        self.cache.grow(step.page_count)?;
        let mut pass = Pass::new(&*self.backend, step, &mut self.cache);
        match self.model.hidden(&step.output_rows(), &mut pass) {
            Some(hidden) => download(self.model.head.forward(hidden)),
            None => Ok(Vec::new()),
        }
    }
}
