//! The public entry points.

mod adapters;
mod anymoe;
mod attachments;
mod background;
mod blocking;
mod builder;
mod cluster;
#[cfg(feature = "diffusion")]
mod drawing;
mod inputs;
mod model;
mod perplexity;
mod prepare;
mod reading;
mod registry;
mod rounds;
#[cfg(feature = "audio")]
mod speech;
mod stream;
mod submit;
mod system;
mod tools;
mod weights;

pub use anymoe::GateExamples;
pub(crate) use background::in_background;
pub use blocking::{BlockingModel, BlockingStream};
#[cfg(feature = "diffusion")]
pub use builder::DiffusionModelBuilder;
#[cfg(feature = "audio")]
pub use builder::SpeechModelBuilder;
pub use builder::{
    Builder, EmbeddingModelBuilder, GgufModelBuilder, ModelBuilder, TextModelBuilder, VisionModelBuilder,
    expects,
};
pub use model::Model;
pub use perplexity::{Divergence, Perplexity, PerplexityRequest};
pub use registry::ModelRegistry;
pub use stream::Stream;
#[cfg(feature = "hub")]
pub use system::HubAccount;
pub use system::SystemInfo;
