//! The thread that owns a model: the engine loop, the model runner and speculative decoding. An internal crate with no
//! stable API.

#![expect(missing_docs, reason = "internal names need a comment only where it adds something")]

pub mod engine;
pub mod model_runner;
mod spec_decode;

pub use model_runner::{ModelRunner, MultimodalEncoders, SpeculativeConfig};
