//! Models that make images by denoising.

pub mod flux;
