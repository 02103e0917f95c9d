//! Tests of the library as a whole. Expected values are made by the scripts in `tests/reference`.

mod architectures;
mod bad_files;
mod configs;
mod generation;
mod gguf;
mod host;
#[cfg(feature = "hub")]
mod hub;
mod real_model;
mod sampling;
mod support;
mod templates;
mod tokenizers;

pub(crate) use support::Random;
