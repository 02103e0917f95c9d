//! The reasoning parser and tool parser: sorts a model's output into reasoning, content and tool calls.
//!
//! One parser serves every model. Each family's markup is a row in the table in `formats`, which is picked by what
//! the chat template holds. `output` is the state machine over a whole reply, and `call` reads one call.
//!
//! Output is parsed as it streams, and the result never depends on how it was cut into tokens.

mod argument_types;
mod call;
mod formats;
mod output;
mod surrogates;
mod syntax;

use std::hash::{BuildHasher, RandomState};

pub use formats::TOOL_CALL_FORMATS;
pub(crate) use formats::{HERMES, KIMI};
pub use output::OutputParser;
pub use surrogates::replace_lone_surrogates;
pub(crate) use syntax::CallBody;
pub use syntax::{ChatSyntax, ReasoningTags, ToolCallFormat};
#[cfg(feature = "grammar")]
pub(crate) use {argument_types::allowed_types, formats::HARMONY_END, syntax::ArgumentTags};

/// A random id for a tool call, in OpenAI's form.
pub fn new_call_id() -> String {
    format!("call_{:016x}", RandomState::new().hash_one(0))
}
