//! Finding a model's files, reading names and bytes from them, and writing new ones.

pub(crate) mod adapter;
mod ambiguity;
mod archive;
mod checkpoint;
mod expert_lora;
pub(crate) mod file;
mod fold;
mod folder;
pub(crate) mod gguf;
mod hub;
mod identity;
pub(crate) mod imatrix;
mod mapped;
mod mlx;
mod numbers;
mod output;
pub(crate) mod prequantized;
mod projectors;
mod pytorch;
mod repository;
mod safetensors;
mod tensor;
pub(crate) mod uqff;

pub(crate) use archive::Archive;
pub(crate) use checkpoint::{Checkpoint, Locator};
pub(crate) use expert_lora::ExpertShape;
pub(crate) use fold::Fold;
pub(crate) use folder::Folder;
pub use gguf::read_gguf_metadata;
#[cfg(feature = "hub")]
pub(crate) use hub::account;
pub use hub::{CachedModel, HubCache, TokenSource};
pub(crate) use hub::{Settings as HubSettings, with_cache_fallback};
pub(crate) use identity::Identity;
pub(crate) use mapped::MappedFiles;
pub(crate) use output::{Output, Staging};
pub(crate) use projectors::Projectors;
pub(crate) use tensor::{Contents, StoredTensor, Tensors, fill_rows};
