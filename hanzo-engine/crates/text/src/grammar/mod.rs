//! Constrained decoding (structured output), on top of llguidance.
//!
//! A model has one [`GrammarFactory`]. For each request that needs it, the factory compiles a [`GrammarMatcher`].
//! The sampler applies the matcher's token bitmask to the logits, and the engine then gives it the sampled token.
//!
//! One grammar covers a whole reply: free reasoning, then a constrained answer or tool calls in the model's own
//! format. `compose` builds it, with `skeleton` for the markup, `arguments` for the tools' schemas and `tool_input`
//! for tools that take text. `gbnf` translates llama.cpp's notation.
//!
//! Grammars come from clients, so their cost is bounded twice. llguidance's compiler cannot be interrupted, so
//! `cost`, `lark` and `schema` estimate its work before it starts. Its lexers then grow during generation, which
//! `parser` keeps within the limits in `memory`.

#[cfg(feature = "grammar")]
mod arguments;
#[cfg(feature = "grammar")]
mod compiler;
#[cfg(feature = "grammar")]
mod compose;
#[cfg(feature = "grammar")]
mod cost;
#[cfg(not(feature = "grammar"))]
mod disabled;
#[cfg(feature = "grammar")]
mod factory;
#[cfg(feature = "grammar")]
mod gbnf;
#[cfg(feature = "grammar")]
mod lark;
#[cfg(feature = "grammar")]
mod matcher;
#[cfg(feature = "grammar")]
mod memory;
#[cfg(feature = "grammar")]
mod notation;
#[cfg(feature = "grammar")]
mod pairs;
#[cfg(feature = "grammar")]
mod parser;
#[cfg(feature = "grammar")]
mod raw_string;
#[cfg(feature = "grammar")]
mod schema;
#[cfg(feature = "grammar")]
mod skeleton;
#[cfg(feature = "grammar")]
mod tool_input;

#[cfg(not(feature = "grammar"))]
pub use disabled::{GrammarFactory, GrammarMatcher};
use hanzo_engine_core::{Constraint, TextMessages};
#[cfg(feature = "grammar")]
pub use {factory::GrammarFactory, matcher::GrammarMatcher};

use crate::tool_parser::OutputParser;

/// What the grammar of a chat's reply depends on, besides the request's constraint.
#[derive(Clone, Copy)]
pub struct ChatContext<'a> {
    pub chat: &'a TextMessages,
    /// The parser at the start of the reply. The grammar follows the same syntax, from the same state.
    pub parser: &'a OutputParser,
}

/// Whether a request has anything to enforce.
fn needs_grammar(constraint: &Constraint, context: Option<ChatContext>) -> bool {
    if *constraint != Constraint::None {
        return true;
    }
    let Some(ChatContext { chat, .. }) = context else { return false };
    enforces_tool_schemas(chat) || chat.offered_tools().iter().any(|tool| tool.input_grammar.is_some())
}

/// Whether the arguments of tool calls must match the tools' schemas.
fn enforces_tool_schemas(chat: &TextMessages) -> bool {
    chat.requires_tool_call() || chat.offered_tools().iter().any(|tool| tool.strict)
}
