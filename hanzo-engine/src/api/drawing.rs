//! Making images.

use super::{BlockingModel, Model};
use crate::models::flux::Flux;
use crate::{GeneratedImage, ImageRequest, ModelKind, Result};

impl Model {
    /// Makes the images of a prompt or an [`ImageRequest`]. Dropping the future stops it within a layer.
    pub async fn generate_image(&self, request: impl Into<ImageRequest>) -> Result<Vec<GeneratedImage>> {
        let (studio, request) = (self.studio(ModelKind::Diffusion, "make images")?, request.into());
        request.validate()?;
        studio.run(move |flux: &Flux, backend, still_wanted| flux.draw(&request, backend, still_wanted)).await
    }
}

impl BlockingModel {
    /// See [`Model::generate_image`].
    pub fn generate_image(&self, request: impl Into<ImageRequest>) -> Result<Vec<GeneratedImage>> {
        pollster::block_on(Model::generate_image(self, request))
    }
}
