//! The model architectures of hanzo-engine. An internal crate with no stable API.
//!
//! Each architecture is a file that checks a config and builds a model from the shared layers, and a line in
//! [`registry::REGISTRY`]. No other crate names one: the loader asks the registry, and acts on what the entry states.

#![expect(missing_docs, reason = "internal names need a comment only where it adds something")]

pub mod adapters;
#[cfg(feature = "audio")]
pub mod audio;
pub mod checkpoint;
pub mod config;
#[cfg(feature = "diffusion")]
pub mod diffusion;
pub mod gguf;
pub mod multimodal;
mod names;
pub mod pipeline;
pub mod pooling;
pub mod registry;
pub mod settings;
mod text;
pub mod vision;

pub use text::{Assemble, Capabilities, Task, TextArchitecture};
