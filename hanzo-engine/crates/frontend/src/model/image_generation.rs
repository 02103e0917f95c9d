//! Making images.

use hanzo_engine_core::{ImageRequest, ModelKind, Result};
use hanzo_engine_media::GeneratedImage;
use hanzo_engine_models::pipeline::Pipeline;

use crate::{BlockingModel, Model};

impl Model {
    /// Makes the images of a prompt or an [`ImageRequest`]. Dropping the future stops it within a layer.
    pub async fn generate_image(&self, request: impl Into<ImageRequest>) -> Result<Vec<GeneratedImage>> {
        const TASK: &str = "make images";
        let worker = self.pipeline(ModelKind::Diffusion, TASK)?;
        let request = request.into();
        request.validate()?;
        let kind = self.kind();
        let job = worker.run(move |pipeline, backend, check_cancelled| match pipeline {
            Pipeline::Image(generator) => generator.generate(&request, backend, check_cancelled),
            _ => Err(kind.cannot(TASK)),
        });
        job.await
    }
}

impl BlockingModel {
    /// See [`Model::generate_image`].
    pub fn generate_image(&self, request: impl Into<ImageRequest>) -> Result<Vec<GeneratedImage>> {
        pollster::block_on(Model::generate_image(self, request))
    }
}
