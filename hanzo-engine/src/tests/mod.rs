//! Tests of the library as a whole. Expected values are made by the scripts in `tests/reference`.

mod adapters;
mod agents;
mod anymoe;
mod architectures;
mod bad_files;
mod clusters;
mod configs;
#[cfg(feature = "diffusion")]
mod drawing;
mod experts;
mod folding;
#[cfg(all(feature = "audio", feature = "diffusion", feature = "mcp"))]
mod generated;
mod generation;
mod gguf;
#[cfg(feature = "gpu")]
mod gpus;
#[cfg(feature = "grammar")]
mod grammars;
#[cfg(all(feature = "audio", feature = "vision"))]
mod hearing;
mod host;
#[cfg(feature = "hub")]
mod hub;
mod hybrids;
#[cfg(feature = "vision")]
mod image_budget;
#[cfg(all(feature = "vision", feature = "hub"))]
mod image_urls;
#[cfg(feature = "vision")]
mod images;
mod placement;
mod prequantized;
#[cfg(feature = "openai")]
mod protocols;
mod quantizing;
mod readers;
mod real_model;
mod replies;
mod requests;
mod sampling;
mod saved;
#[cfg(feature = "search")]
mod search;
#[cfg(feature = "audio")]
mod speaking;
mod speculation;
mod support;
mod templates;
mod tokenizers;
mod tools;
#[cfg(feature = "audio")]
mod transcribing;
mod uqff;
#[cfg(feature = "vision")]
mod vision;
