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
pub(crate) use absent::{Grammars, Guide};
#[cfg(feature = "grammar")]
pub(crate) use guide::{Grammars, Guide};

use crate::text::reply::{Dialect, Thinking};
use crate::{Constraint, TextMessages};

/// What is known of the reply to a chat before it starts.
#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "grammar"), expect(dead_code))]
pub(crate) struct Reply<'a> {
    pub chat: &'a TextMessages,
    pub dialect: Dialect,
    /// The tags of any reasoning that is to come, and whether the prompt has opened it.
    pub thinking: Option<(Thinking, bool)>,
}

fn is_needed(constraint: &Constraint, reply: Option<Reply>) -> bool {
    let enforces_calls = |chat: &TextMessages| {
        enforces_schemas(chat) || chat.offered_tools().iter().any(|tool| tool.input_grammar.is_some())
    };
    *constraint != Constraint::None || reply.is_some_and(|reply| enforces_calls(reply.chat))
}

/// Whether the arguments of calls are held to the tools' schemas.
fn enforces_schemas(chat: &TextMessages) -> bool {
    chat.must_call() || chat.offered_tools().iter().any(|tool| tool.strict)
}
