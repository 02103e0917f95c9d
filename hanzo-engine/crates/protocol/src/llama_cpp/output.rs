//! Writes a completion as llama.cpp's server does: whole, or in chunks of which the last has the counts and times.

use std::time::Instant;

use futures_util::{StreamExt, stream};
use hanzo_engine_core::{FinishReason, Usage};
use hanzo_engine_frontend::{Response, Stream};
use serde_json::{Map, Value, json};

use super::LineLimits;
use crate::common::reply::stream_error;
use crate::common::{ApiError, Event, Reply};

pub(super) struct InfillWriter {
    model_name: String,
    limits: LineLimits,
    response_fields: Vec<String>,
    /// The text that has not been sent.
    content: String,
    started_at: Instant,
    /// Kept here too, since the engine gives none for a completion that a line limit ends.
    usage: Usage,
}

impl InfillWriter {
    pub fn new(model_name: &str, limits: LineLimits, response_fields: Vec<String>) -> Self {
        Self {
            model_name: model_name.into(),
            limits,
            response_fields,
            content: String::new(),
            started_at: Instant::now(),
            usage: Usage::default(),
        }
    }

    pub fn into_reply(mut self, chunks: Stream, is_streamed: bool) -> Reply {
        self.usage.prompt_tokens = chunks.prompt_token_ids().len();
        // The state is `None` after the last events. That drops the chunks, which cancels what is left of the request.
        let batches = stream::unfold(Some((self, chunks)), move |state| async move {
            let (mut writer, mut chunks) = state?;
            Some(match writer.add(chunks.next().await?) {
                Err(error) => (vec![Err(error)], None),
                Ok(Some(stop_type)) => {
                    (vec![Ok(Event::Finished(writer.usage)), Ok(writer.last(stop_type))], None)
                }
                Ok(None) if is_streamed => (vec![Ok(writer.chunk())], Some((writer, chunks))),
                Ok(None) => (Vec::new(), Some((writer, chunks))),
            })
        });
        Reply::new(is_streamed, batches.flat_map(stream::iter).fuse().boxed())
    }

    /// Returns llama.cpp's `stop_type` if the completion ends with this item.
    fn add(&mut self, item: Response) -> Result<Option<&'static str>, ApiError> {
        let Response::CompletionChunk(chunk) = item else { return Err(stream_error(item).into()) };
        let choice = &chunk.choices[0];
        if self.usage.completion_tokens == 0 {
            self.usage.time_to_first_token = self.started_at.elapsed();
        }
        self.usage.completion_tokens += choice.token_ids.len();
        self.usage.decode_time = self.started_at.elapsed() - self.usage.time_to_first_token;
        self.usage = chunk.usage.unwrap_or(self.usage);

        let (text, is_at_limit) = self.limits.push(&choice.text, self.usage.decode_time);
        self.content += &text;
        Ok(match choice.finish_reason {
            _ if is_at_limit => Some("limit"),
            Some(FinishReason::Length) => Some("limit"),
            Some(_) => Some("eos"),
            None => None,
        })
    }

    fn chunk(&mut self) -> Event {
        let content = std::mem::take(&mut self.content);
        Event::Json(json!({"index": 0, "content": content, "stop": false}).to_string())
    }

    fn last(mut self, stop_type: &str) -> Event {
        let Usage {
            prompt_tokens, cached_tokens, completion_tokens, time_to_first_token, decode_time, ..
        } = self.usage;
        let computed_tokens = prompt_tokens - cached_tokens;
        let prompt_seconds = time_to_first_token.as_secs_f64();
        let response = json!({
            "index": 0,
            "content": self.content + &self.limits.finish(),
            "stop": true,
            "stop_type": stop_type,
            "model": self.model_name,
            "tokens_predicted": completion_tokens,
            "tokens_evaluated": prompt_tokens,
            "tokens_cached": cached_tokens,
            "timings": {
                "cache_n": cached_tokens,
                "prompt_n": computed_tokens,
                "prompt_ms": 1000.0 * prompt_seconds,
                "prompt_per_second": computed_tokens as f64 / prompt_seconds,
                "predicted_n": completion_tokens,
                "predicted_ms": 1000.0 * decode_time.as_secs_f64(),
                "predicted_per_second": self.usage.decode_tokens_per_second().unwrap_or(0.0),
            },
        });
        if self.response_fields.is_empty() {
            return Event::Json(response.to_string());
        }
        let mut selected = Map::new();
        for path in self.response_fields {
            if let Some(value) = response.pointer(&format!("/{path}")) {
                selected.insert(path, value.clone());
            }
        }
        Event::Json(Value::Object(selected).to_string())
    }
}
