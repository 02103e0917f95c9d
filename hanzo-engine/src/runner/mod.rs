//! Loads a model, sizes its cache, and executes steps.

mod info;
mod load;
mod text;

use std::sync::Arc;

pub use info::ModelInfo;
pub(crate) use load::{Loaded, Options, load};
pub(crate) use text::{TextSetup, load_tokenizer};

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

impl Runner {
    pub fn vocab_size(&self) -> usize {
        self.model.vocab_size
    }

    pub fn page_bytes(&self) -> usize {
        self.cache.page_bytes()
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
