//! The request for a diffusion model.

use super::check_range;
use super::progress::ProgressCallback;
use crate::Result;

/// A description of the images to make.
#[derive(Clone, Debug)]
#[must_use]
pub struct ImageRequest {
    #[doc(hidden)]
    pub prompt: String,
    #[doc(hidden)]
    pub width: usize,
    #[doc(hidden)]
    pub height: usize,
    #[doc(hidden)]
    pub count: usize,
    #[doc(hidden)]
    pub seed: Option<u64>,
    #[doc(hidden)]
    pub steps: Option<usize>,
    #[doc(hidden)]
    pub guidance_scale: Option<f32>,
    #[doc(hidden)]
    pub progress: ProgressCallback,
}

impl ImageRequest {
    /// Asks for one image, 1,024 pixels square.
    pub fn new(prompt: impl ToString) -> Self {
        Self {
            prompt: prompt.to_string(),
            width: 1024,
            height: 1024,
            count: 1,
            seed: None,
            steps: None,
            guidance_scale: None,
            progress: ProgressCallback::default(),
        }
    }

    /// Sets the size in pixels. For FLUX each side must be a multiple of 16, up to 2,048.
    pub fn with_size(self, width: u32, height: u32) -> Self {
        Self { width: width as usize, height: height as usize, ..self }
    }

    /// Makes up to 10 images. Their seeds are consecutive.
    pub fn with_count(self, count: usize) -> Self {
        Self { count, ..self }
    }

    /// Fixes the noise that the first image starts from.
    pub fn with_seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Sets the number of denoising steps, from 1 to 200. The default is 4 for FLUX schnell and 28 for dev.
    pub fn with_steps(self, steps: usize) -> Self {
        Self { steps: Some(steps), ..self }
    }

    /// Sets how closely FLUX dev keeps to the prompt, from 0 to 30. The default is 3.5, and schnell takes only 0.
    pub fn with_guidance(self, scale: f32) -> Self {
        Self { guidance_scale: Some(scale), ..self }
    }

    /// Calls `report` on the model's thread after each step, with the steps so far and those of all the images.
    pub fn with_progress(self, report: impl Fn(usize, usize) + Send + Sync + 'static) -> Self {
        Self { progress: ProgressCallback::new(report), ..self }
    }

    #[doc(hidden)]
    pub fn validate(&self) -> Result<()> {
        check_range("n", Some(self.count), 1..=10)?;
        check_range("steps", self.steps, 1..=200)?;
        check_range("guidance_scale", self.guidance_scale, 0.0..=30.0)
    }
}

impl<Text: Into<String>> From<Text> for ImageRequest {
    fn from(prompt: Text) -> Self {
        Self::new(prompt.into())
    }
}
