//! Tests of the library as a whole. Expected values are made by the scripts in `tests/reference`.

mod adapters;
mod agents;
mod anymoe;
mod architectures;
#[cfg(all(feature = "audio", feature = "vision"))]
mod audio_input;
mod bad_files;
mod clusters;
mod configs;
mod deepseek_v4;
mod disk_prefix_cache;
mod draft_heads;
mod experts;
mod gemma4;
#[cfg(all(feature = "audio", feature = "diffusion", feature = "mcp"))]
mod generated;
mod generation;
mod gguf;
#[cfg(feature = "gpu")]
mod gpus;
#[cfg(feature = "grammar")]
mod grammars;
mod hadamard;
mod host;
#[cfg(feature = "hub")]
mod hub;
mod hybrids;
#[cfg(feature = "vision")]
mod image_budget;
#[cfg(feature = "diffusion")]
mod image_generation;
#[cfg(all(feature = "vision", feature = "hub"))]
mod image_urls;
#[cfg(feature = "vision")]
mod images;
mod infill;
#[cfg(feature = "vision")]
mod kimi;
mod labels;
mod lfm_and_nemotron;
mod message_json;
mod mixtures;
#[cfg(feature = "vision")]
mod native_resolution;
mod on_demand;
mod placement;
mod pooling;
mod prequantized;
#[cfg(feature = "openai")]
mod protocols;
mod quantization;
mod qwen4;
mod real_model;
mod repacking;
mod requests;
mod sampling;
#[cfg(feature = "search")]
mod search;
mod speculation;
#[cfg(feature = "audio")]
mod speech_synthesis;
mod support;
mod templates;
mod thinking_budget;
mod tokenizers;
mod tool_parser;
mod tools;
#[cfg(feature = "audio")]
mod transcription;
mod uqff;
#[cfg(feature = "vision")]
mod vision;
