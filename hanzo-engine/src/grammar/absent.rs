//! Stands in for constrained decoding in a build without the `grammar` feature, and refuses it.

use super::Reply;
use crate::text::Tokenizer;
use crate::{Constraint, Error, Result};

pub(crate) struct Grammars;

pub(crate) enum Guide {}

impl Grammars {
    pub fn new(_: Tokenizer, _: usize, _: &[u32], _: &[u32]) -> Self {
        Self
    }

    pub fn guide(&self, constraint: &Constraint, reply: Option<Reply>) -> Result<Option<Guide>> {
        if super::is_needed(constraint, reply) {
            return Err(Error::Unsupported(
                "constraints and enforced tool calls need the `grammar` feature".into(),
            ));
        }
        Ok(None)
    }
}

impl Guide {
    pub fn fork(&self) -> Self {
        match *self {}
    }

    pub fn restrict(&self, _: &mut [f32], _: bool) {
        match *self {}
    }

    pub fn advance(&mut self, _: u32) -> Result<()> {
        match *self {}
    }

    pub fn is_finished(&self) -> bool {
        match *self {}
    }
}
