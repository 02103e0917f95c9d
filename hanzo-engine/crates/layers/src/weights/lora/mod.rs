//! Adapters: changes to a model's linear layers that are merged into them, or kept apart and chosen by each request.

mod delta;
mod gate;
mod merge;
mod sites;
mod switch;
mod tiled_heads;
mod xlora;

pub use gate::AnyMoeGate;
use hanzo_engine_core::Error;
use hanzo_engine_formats::Tensors;
use hanzo_engine_formats::adapter::LoraWeights;
pub use merge::merge_lora;
pub use sites::{Adapter, AdapterTargets};
pub use switch::ActiveAdapter;
pub(super) use switch::Hook;
pub use tiled_heads::TiledHeads;
pub use xlora::XLoraClassifier;

fn unfit(reason: impl std::fmt::Display) -> Error {
    Error::argument("adapter", reason)
}

fn wrong_shape(name: &str, found: &[usize], wanted: &[usize]) -> Error {
    unfit(format!(
        "it was made for another model: its `{name}` has shape {found:?}, and this model's has {wanted:?}"
    ))
}

/// An adapter whose tensors have the model's names.
pub enum AdapterFiles {
    Lora(LoraWeights),
    FineTune(Tensors),
}
