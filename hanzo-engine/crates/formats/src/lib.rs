//! Finds a model's files, reads tensors from them and writes new ones. An internal crate with no stable API.
//!
//! Opening a model takes three stages, none of which reads a weight:
//!
//! 1. A [`ModelLocator`] resolves the name that the user gave to a local folder or a Hub repository.
//! 2. It picks one model there and opens it as a [`Checkpoint`]: a [`ModelFolder`] (safetensors or PyTorch) or a
//!    [`gguf::Gguf`]. A [UQFF](uqff) file is presented as whichever of the two it was made from.
//! 3. The checkpoint's headers give [`Tensors`]. Each [`StoredTensor`] is a name, a shape, a type and a place in a
//!    file, and maps its bytes on demand. Layers that GPTQ, AWQ and others store in parts are
//!    [joined](prequantized) into one such tensor.
//!
//! Files are untrusted: every count and offset is checked before it is used, and an error names the file and the cause.

#![expect(missing_docs, reason = "internal names need a comment only where it adds something")]

pub mod adapter;
mod ambiguity;
mod atomic_file;
mod checkpoint;
mod disk_cache;
mod disk_table;
pub mod file;
mod fingerprint;
mod folder;
pub mod gguf;
mod hub;
pub mod imatrix;
mod input_transform;
mod integrity;
mod locator;
mod mlx;
mod model_file;
mod numeric;
pub mod prequantized;
mod projectors;
mod pytorch;
mod repository;
mod safetensors;
mod tensor;
pub mod uqff;
mod user_dirs;

pub use adapter::experts::ExpertShape;
pub use atomic_file::{AtomicFile, StagingDir};
pub use checkpoint::Checkpoint;
pub use disk_cache::DiskCache;
pub use disk_table::{DiskTable, is_in_disk_table};
pub use fingerprint::ModelFingerprint;
pub use folder::ModelFolder;
pub use gguf::read_gguf_metadata;
#[cfg(feature = "hub")]
pub use hub::account;
pub use hub::{
    CachedModel, CachedWeights, HubCache, Settings as HubSettings, TokenSource, with_cache_fallback,
};
pub use input_transform::InputTransform;
pub use integrity::WeightFileWatcher;
pub use locator::ModelLocator;
pub use projectors::ProjectorFiles;
pub use tensor::{MappedTensor, StoredTensor, Tensors, par_fill_rows};
