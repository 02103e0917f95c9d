//! Between text and tokens: the tokenizer, chat templates, and text as it is generated.

mod chat;
pub(crate) mod reply;
mod stream;
pub(crate) mod template;
pub(crate) mod tokenizer;

pub(crate) use chat::{ChatFormat, Expansions, validate as validate_chat};
pub(crate) use stream::TextStream;
pub use tokenizer::Tokenizer;
