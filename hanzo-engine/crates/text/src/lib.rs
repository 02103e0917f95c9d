//! Between text and tokens: the tokenizer, chat templates, and text as it is generated.

#![expect(missing_docs, reason = "internal names need a comment only where it adds something")]

mod chat;
pub mod chat_template;
pub mod checkpoint;
mod detokenizer;
pub mod grammar;
pub mod tokenizer;
pub mod tool_parser;

pub use chat::markers::{PlaceholderExpansions, PlaceholderFormat};
pub use chat::{ChatRenderer, markers, validate as validate_chat};
pub use detokenizer::Detokenizer;
pub use tokenizer::Tokenizer;
