//! Between text and tokens: the tokenizer, chat templates, and text as it is generated.

mod chat;
pub(crate) mod reply;
mod stream;
pub(crate) mod template;
pub(crate) mod tokenizer;

#[cfg(feature = "audio")]
pub(crate) use chat::markers;
pub(crate) use chat::{
    ChatFormat,
    markers::{Expansions, Markup},
    validate as validate_chat,
};
pub(crate) use stream::TextStream;
pub use tokenizer::Tokenizer;
