//! Finding a model's files, reading names and bytes from them, and writing new ones.

#![expect(missing_docs, reason = "internal names need a comment only where it adds something")]

pub mod adapter;
mod ambiguity;
mod archive;
mod checkpoint;
mod expert_lora;
pub mod file;
mod fold;
mod folder;
pub mod gguf;
mod hub;
mod identity;
pub mod imatrix;
mod mapped;
mod mlx;
mod numbers;
mod output;
pub mod prequantized;
mod projectors;
mod pytorch;
mod repository;
mod safetensors;
mod tensor;
pub mod uqff;

pub use archive::DiskCache;
pub use checkpoint::{Checkpoint, ModelLocator};
pub use expert_lora::ExpertShape;
pub use fold::InputTransform;
pub use folder::ModelFolder;
pub use gguf::read_gguf_metadata;
#[cfg(feature = "hub")]
pub use hub::account;
pub use hub::{CachedModel, HubCache, Settings as HubSettings, TokenSource, with_cache_fallback};
pub use identity::ModelFingerprint;
pub use mapped::WeightFileWatcher;
pub use output::{AtomicFile, StagingDir};
pub use projectors::ProjectorFiles;
pub use tensor::{MappedTensor, StoredTensor, Tensors, par_fill_rows};
