//! Everything between text and token ids.
//!
//! A request passes through these parts in order:
//!
//! 1. [`ChatRenderer`] turns a chat into a prompt, with the model's Jinja [`chat_template`].
//! 2. The [`Tokenizer`] turns that into token ids.
//! 3. While tokens are sampled, a [`grammar`] may mask the logits.
//! 4. The [`Detokenizer`] turns each new token into text, and watches for stop strings.
//! 5. The [`tool_parser`] sorts that text into reasoning, content and tool calls.
//!
//! [`checkpoint`] loads all of them from a model's files. Nothing here touches a tensor.

#![expect(missing_docs, reason = "internal names need a comment only where it adds something")]

mod chat;
pub mod chat_template;
pub mod checkpoint;
mod detokenizer;
pub mod grammar;
mod infill;
mod pair_prompt;
pub mod tokenizer;
pub mod tool_parser;

pub use chat::placeholders::{PlaceholderExpansions, PlaceholderFormat};
pub use chat::{ChatRenderer, is_oversized as is_oversized_chat, placeholders, validate as validate_chat};
pub use detokenizer::Detokenizer;
pub use infill::{Infill, InfillFormat};
pub use pair_prompt::PairPrompt;
pub use tokenizer::Tokenizer;
