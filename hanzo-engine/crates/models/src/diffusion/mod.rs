//! Models that generate images by denoising.

pub(crate) mod flux;
