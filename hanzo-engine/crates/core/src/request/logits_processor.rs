//! Callbacks that are given the logits of a request.

use std::sync::Arc;

/// A hook that changes the logits before each token is sampled. Closures of the same shape implement it.
///
/// It runs after penalties and biases and before temperature, on the engine's thread: it should be
/// quick, and must not wait for the same model.
pub trait LogitsProcessor: Send + Sync {
    /// Changes `logits`, which has an entry for each token id. `tokens` is the prompt and the output so far.
    ///
    /// # Errors
    /// An error, or a panic, fails this request and no other.
    fn apply(
        &self,
        logits: &mut [f32],
        tokens: &[u32],
    ) -> Result<(), Box<dyn std::error::Error + Send + Sync>>;
}

impl<F> LogitsProcessor for F
where
    F: Fn(&mut [f32], &[u32]) -> Result<(), Box<dyn std::error::Error + Send + Sync>> + Send + Sync,
{
    fn apply(
        &self,
        logits: &mut [f32],
        tokens: &[u32],
    ) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
        self(logits, tokens)
    }
}

impl std::fmt::Debug for dyn LogitsProcessor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("LogitsProcessor")
    }
}

type ObserverFn = dyn Fn(usize, &[f32]) + Send + Sync;

/// A callback for a prompt that is being scored. It gets each position, and the logits for the token after it.
#[derive(Clone)]
pub struct PromptLogitsObserver(pub Arc<ObserverFn>);

impl std::fmt::Debug for PromptLogitsObserver {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("PromptLogitsObserver")
    }
}
