//! Loading a draft model.

use super::open::Opened;
use super::{Options, Runner};
use crate::backend::Backends;
use crate::text::Tokenizer;
use crate::{Error, IsqBits, ModelKind, Result};

/// Opens the draft model that `options` names, if its tokens are those of `tokenizer`.
pub(super) fn open(options: &Options, tokenizer: &Tokenizer) -> Result<Option<Draft>> {
    let Some(model) = &options.draft_model else { return Ok(None) };
    let locator = options.locator_of(model);
    // It only guesses, so it may as well be fast.
    let own = Options {
        locator,
        expected: Some(ModelKind::Text),
        isq: Some(IsqBits::Eight.into()),
        cache_type: options.cache_type,
        monitor: options.monitor.clone(),
        ..Options::new(String::new())
    };
    let opened = Opened::new(&own)?;
    let theirs = &opened.setup.text.tokenizer;
    let shared = 0..tokenizer.vocab_size().min(theirs.vocab_size()) as u32;
    // Relatives often differ in a few control tokens, which a draft merely fails to guess.
    let is_word = |&token: &u32| !tokenizer.is_control(token) && !theirs.is_control(token);
    let differing = shared.filter(is_word).find(|&token| tokenizer.bytes(token) != theirs.bytes(token));
    let sizes = (tokenizer.vocab_size(), theirs.vocab_size());
    let fault = match differing {
        Some(token) => format!("their token {token} differs"),
        None if sizes.0.abs_diff(sizes.1) > sizes.0 / 100 => {
            format!("they have {} and {} tokens", sizes.0, sizes.1)
        }
        None => return Ok(Some(Draft { opened, options: own })),
    };
    Err(Error::argument("draft_model", format!("it must have the model's vocabulary, and {fault}")))
}

pub(super) struct Draft {
    pub opened: Opened,
    options: Options,
}

impl Draft {
    /// All of it goes where the model's head is. It uses the model's page numbers, so it keeps the pages that its windows have left.
    pub fn load(self, backends: &Backends) -> Result<Runner> {
        Ok(self.opened.load(Backends::only(&backends.outer, backends.uses_gpu), &self.options, false)?.0)
    }
}
