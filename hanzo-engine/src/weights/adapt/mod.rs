//! Adapters: changes to a model's linear layers that are merged into them, or kept apart and chosen by each request.

mod delta;
mod gate;
mod merge;
mod sites;
mod switch;
mod tiled_heads;
mod xlora;

pub use gate::AnyMoeGate;
pub(crate) use merge::merge;
pub(crate) use sites::{Adapter, Sites};
pub(super) use switch::Hook;
pub(crate) use switch::Use;
pub(crate) use tiled_heads::TiledHeads;
pub(crate) use xlora::Mixer;

use crate::Error;

fn unfit(reason: impl std::fmt::Display) -> Error {
    Error::argument("adapter", reason)
}

fn wrong_shape(name: &str, found: &[usize], wanted: &[usize]) -> Error {
    unfit(format!(
        "it was made for another model: its `{name}` has shape {found:?}, and this model's has {wanted:?}"
    ))
}
