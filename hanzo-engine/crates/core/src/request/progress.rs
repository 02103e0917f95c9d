//! Progress reports for speech and image generation, which return nothing until they end.

use std::sync::Arc;

/// An optional callback that gets the number of steps done, and the most steps that there can be.
#[derive(Clone, Default)]
pub struct ProgressCallback(Option<Arc<dyn Fn(usize, usize) + Send + Sync>>);

impl ProgressCallback {
    pub(super) fn new(callback: impl Fn(usize, usize) + Send + Sync + 'static) -> Self {
        Self(Some(Arc::new(callback)))
    }

    pub fn report(&self, done: usize, total: usize) {
        if let Some(callback) = &self.0 {
            callback(done, total);
        }
    }
}

impl std::fmt::Debug for ProgressCallback {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("ProgressCallback")
    }
}
