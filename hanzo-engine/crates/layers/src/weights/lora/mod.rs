//! LoRA and other adapters, which change a model's linear layers without the model's code knowing.
//!
//! A LoRA adds `up × down` (PEFT's `lora_B × lora_A`, times a scale) to some weights. It can be used in two ways:
//!
//! - **Merged** ([`merge_lora`]): added to the weights as they are read. It then costs nothing to run, but is fixed.
//! - **Unmerged**: kept as a pair of small matrices, so that each request in a batch can choose its own adapters.
//!   While the model loads, its linear layers register with [`AdapterTargets`], which then loads any number of
//!   [`Adapter`]s. Before each forward pass the runner activates some, with a scaling for each token.
//!
//! Two methods choose among unmerged adapters automatically: X-LoRA ([`XLoraClassifier`]) mixes them for each token,
//! and AnyMoE ([`AnyMoeGate`]) picks one for each request.

mod anymoe;
mod apply;
mod delta;
mod merge;
mod targets;
mod tiled_heads;
mod xlora;

pub use anymoe::AnyMoeGate;
pub use apply::ActiveAdapter;
pub(super) use apply::AdapterHook;
use hanzo_engine_core::Error;
use hanzo_engine_formats::Tensors;
use hanzo_engine_formats::adapter::LoraWeights;
pub use merge::merge_lora;
pub use targets::{Adapter, AdapterTargets};
pub use tiled_heads::TiledHeads;
pub use xlora::XLoraClassifier;

/// An adapter as it was read from its files, with its tensors under the model's names.
pub enum AdapterFiles {
    Lora(LoraWeights),
    /// A whole fine-tuned model, of which only the feed-forward blocks are used.
    FineTune(Tensors),
}

fn adapter_error(reason: impl std::fmt::Display) -> Error {
    Error::argument("adapter", reason)
}

fn wrong_shape(name: &str, found: &[usize], expected: &[usize]) -> Error {
    adapter_error(format!(
        "it was made for another model: its `{name}` has shape {found:?}, and this model's has {expected:?}"
    ))
}

fn softmax(values: &mut [f32]) {
    let max = values.iter().copied().fold(f32::MIN, f32::max);
    for value in values.iter_mut() {
        *value = (*value - max).exp();
    }
    let total: f32 = values.iter().sum();
    for value in values {
        *value /= total;
    }
}
