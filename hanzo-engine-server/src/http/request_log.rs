//! The line that each request for a model leaves in the log. It has counts and times, and never any of the text.

use std::fmt::Display;
use std::time::Instant;

use hanzo_engine::Usage;

/// A request that a model is working on. If it is dropped before it has said how it went, it is logged as unfinished.
pub(super) struct RequestLog {
    model_name: String,
    started_at: Instant,
    is_written: bool,
}

impl RequestLog {
    pub fn start(model_name: String) -> Self {
        Self { model_name, started_at: Instant::now(), is_written: false }
    }

    /// Logs a prompt whose answers have ended. A request may have several.
    pub fn generated(&mut self, usage: &Usage) {
        let Usage { prompt_tokens, cached_tokens, completion_tokens, time_to_first_token, .. } = usage;
        let rate =
            usage.decode_tokens_per_second().map_or(String::new(), |rate| format!(" at {rate:.1} tokens/s"));
        self.write(format_args!(
            "{prompt_tokens} prompt tokens ({cached_tokens} cached), first token after {time_to_first_token:.1?}, \
             {completion_tokens} generated{rate}"
        ));
    }

    /// Logs a request that reads its input and generates nothing.
    pub fn read(self, prompt_tokens: usize) {
        self.done(format_args!("{prompt_tokens} prompt tokens"));
    }

    /// Logs what was done and how long it took, unless the request has been logged already.
    pub fn done(mut self, work: impl Display) {
        if !self.is_written {
            let elapsed = self.started_at.elapsed();
            self.write(format_args!("{work} in {elapsed:.1?}"));
        }
    }

    fn write(&mut self, outcome: impl Display) {
        tracing::info!("{}: {outcome}", self.model_name);
        self.is_written = true;
    }
}

impl Drop for RequestLog {
    fn drop(&mut self) {
        if !self.is_written {
            let elapsed = self.started_at.elapsed();
            self.write(format_args!("failed or was cancelled after {elapsed:.1?}"));
        }
    }
}
