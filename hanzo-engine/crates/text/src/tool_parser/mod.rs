//! The reasoning parser and tool parser: sorts a model's output into reasoning, content and tool calls.
//!
//! One parser serves every model. It follows a [`ChatSyntax`], which `derive` works out from the model's chat
//! template. `formats` has the few formats that no template reveals.
//!
//! `output` is the state machine over a whole reply. `call` reads one call, with `pairs` for arguments that are not
//! one JSON object, and `literal` for the values in those. `writer` goes the other way.
//!
//! Output is parsed as it streams, and the result never depends on how it was cut into tokens.

mod argument_types;
mod call;
mod derive;
mod formats;
mod landmarks;
mod literal;
pub(crate) mod markup;
mod output;
mod pairs;
mod surrogates;
mod syntax;
mod writer;

use std::hash::{BuildHasher, RandomState};

pub use derive::Vocabulary;
pub(crate) use derive::{assumed_syntax, derive_syntax};
pub(crate) use formats::FALLBACK;
pub use output::OutputParser;
pub use surrogates::replace_lone_surrogates;
pub use syntax::{ChatSyntax, Origin, ReasoningTags, ToolCallFormat};
#[cfg(feature = "grammar")]
pub(crate) use {
    argument_types::allowed_types,
    formats::HARMONY_END,
    syntax::{Arguments, Delimiters, LiteralStyle, Notation, PairSpelling},
};

/// A random id for a tool call, in OpenAI's form.
pub fn new_call_id() -> String {
    format!("call_{:016x}", RandomState::new().hash_one(0))
}
