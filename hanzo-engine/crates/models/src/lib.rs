//! The model architectures of hanzo-engine. An internal crate with no stable API.
//!
//! An architecture is one file, under `text/`, `vision/`, `audio/` or `diffusion/`, and an entry in [`registry::REGISTRY`].
//! No other crate names one: the loader asks the registry, and acts on what the entry states.
//!
//! A text model loads in four steps:
//!
//! 1. [`checkpoint`] presents the files as transformers would see them, whatever their format: a config and named
//!    tensors. [`gguf`] does that for GGUF files, so no model has a quantized twin.
//! 2. [`settings`] refuses a config that has a key which could change the result and which nothing reads.
//! 3. The entry's [`configure`](TextArchitecture::configure) checks the config, before any weights are fetched, and returns an
//!    [`Assemble`].
//! 4. That function asks for weights by name and builds the model from the layers of `hanzo-engine-layers`. Quantization,
//!    sharding and adapters attach to the weights, so a model file knows of none of them.
//!
//! To add a decoder, start from `text/llama.rs`. `decoder/mod.rs` says what decoders share, and how one can differ.

#![expect(missing_docs, reason = "internal names need a comment only where it adds something")]

pub mod adapters;
mod architecture;
#[cfg(feature = "audio")]
pub mod audio;
pub mod checkpoint;
pub mod config;
mod decoder;
#[cfg(feature = "diffusion")]
pub mod diffusion;
mod encoder;
pub mod gguf;
pub mod multimodal;
mod names;
pub mod pipeline;
pub mod pooling;
pub mod registry;
mod reranker;
pub mod settings;
pub mod vision;

pub use architecture::{Assemble, Capabilities, Task, TextArchitecture};
use registry::text;
