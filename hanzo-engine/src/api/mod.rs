//! The public entry points.

mod blocking;
mod builder;
mod model;
mod stream;

pub use blocking::{BlockingModel, BlockingStream};
pub use builder::{GgufModelBuilder, TextModelBuilder};
pub use model::Model;
pub use stream::Stream;
