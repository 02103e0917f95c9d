//! Finding a model's files, and reading names and bytes from them.

mod checkpoint;
pub(crate) mod file;
pub(crate) mod gguf;
mod hub;
mod projectors;
mod repository;
mod safetensors;
mod tensor;

pub(crate) use checkpoint::{Checkpoint, Folder, Locator};
pub(crate) use gguf::Fold;
pub use gguf::read_gguf_metadata;
pub(crate) use hub::Settings as HubSettings;
#[cfg(feature = "hub")]
pub(crate) use hub::account;
pub use hub::{CachedModel, HubCache, TokenSource};
pub(crate) use projectors::Projectors;
pub(crate) use tensor::{StoredTensor, Tensors};
