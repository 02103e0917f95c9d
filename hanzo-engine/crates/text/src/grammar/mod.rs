//! Constrained decoding.

#[cfg(not(feature = "grammar"))]
mod absent;
#[cfg(feature = "grammar")]
mod arguments;
#[cfg(feature = "grammar")]
mod compiler;
#[cfg(feature = "grammar")]
mod compose;
#[cfg(feature = "grammar")]
mod cost;
#[cfg(feature = "grammar")]
mod guide;
#[cfg(feature = "grammar")]
mod input;
#[cfg(feature = "grammar")]
mod lark;
#[cfg(feature = "grammar")]
mod rules;
#[cfg(feature = "grammar")]
mod schema;
#[cfg(feature = "grammar")]
mod shape;

#[cfg(not(feature = "grammar"))]
pub use absent::{GrammarFactory, GrammarMatcher};
#[cfg(feature = "grammar")]
pub use guide::{GrammarFactory, GrammarMatcher};
use hanzo_engine_core::{Constraint, TextMessages};

use crate::tool_parser::{ChatSyntax, ReasoningTags};

/// What is known of the reply to a chat before it starts.
#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "grammar"), expect(dead_code))]
pub struct ChatContext<'a> {
    pub chat: &'a TextMessages,
    pub syntax: ChatSyntax,
    /// The tags of any reasoning that is to come, and whether the prompt has opened it.
    pub reasoning: Option<(ReasoningTags, bool)>,
}

fn is_needed(constraint: &Constraint, reply: Option<ChatContext>) -> bool {
    let enforces_calls = |chat: &TextMessages| {
        enforces_schemas(chat) || chat.offered_tools().iter().any(|tool| tool.input_grammar.is_some())
    };
    *constraint != Constraint::None || reply.is_some_and(|reply| enforces_calls(reply.chat))
}

/// Whether the arguments of calls are held to the tools' schemas.
fn enforces_schemas(chat: &TextMessages) -> bool {
    chat.requires_tool_call() || chat.offered_tools().iter().any(|tool| tool.strict)
}
