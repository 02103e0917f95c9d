//! The same interface for a build without the `grammar` feature. It refuses any request that needs a grammar.

use hanzo_engine_core::{Constraint, Error, Result};

use super::ChatContext;
use crate::Tokenizer;

pub struct GrammarFactory;

/// No value of this type exists, so its methods are never called.
pub enum GrammarMatcher {}

impl GrammarFactory {
    pub fn new(_: Tokenizer, _: usize, _: &[u32], _: &[u32]) -> Self {
        Self
    }

    pub fn matcher_for(
        &self,
        constraint: &Constraint,
        context: Option<ChatContext>,
    ) -> Result<Option<GrammarMatcher>> {
        if super::needs_grammar(constraint, context) {
            return Err(Error::Unsupported(
                "constraints and enforced tool calls need the `grammar` feature".into(),
            ));
        }
        Ok(None)
    }
}

impl GrammarMatcher {
    pub fn fork(&self) -> Self {
        match *self {}
    }

    pub fn apply_token_bitmask(&self, _: &mut [f32], _: bool) {
        match *self {}
    }

    pub fn token_bitmask(&self, _: usize, _: bool) -> Vec<u32> {
        match *self {}
    }

    pub fn accept_token(&mut self, _: u32) -> Result<()> {
        match *self {}
    }

    pub fn is_finished(&self) -> bool {
        match *self {}
    }
}
