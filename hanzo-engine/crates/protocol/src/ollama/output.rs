//! Writes an answer in Ollama's shape: whole, or in chunks of which the last has the counts and times.

use std::time::{Duration, Instant, SystemTime};

use futures_util::{StreamExt, stream};
use hanzo_engine_core::{FinishReason, TokenLogprobs, ToolCallResponse, Usage};
use hanzo_engine_frontend::{Response, Stream};
use serde_json::{Map, Value, json};

use super::generation::convert_error;
use super::{Route, rfc3339};
use crate::common::reply::stream_error;
use crate::common::{ApiError, Event, Reply, merged};
use crate::openai::token_logprobs;

pub(super) struct Writer {
    route: Route,
    model_name: String,
    is_streamed: bool,
    load_duration: Duration,
    started_at: Instant,
    unsent: Piece,
    /// Clients expect each call whole, so the calls are held until the answer ends.
    tool_calls: Vec<ToolCallResponse>,
    /// The tokens of the prompt and the answer, if the response is to have them.
    context: Option<Vec<u32>>,
}

/// Some of an answer.
#[derive(Default)]
struct Piece {
    content: String,
    thinking: String,
    tool_calls: Vec<Value>,
    logprobs: Vec<TokenLogprobs>,
}

impl Writer {
    pub fn new(route: Route, model_name: &str, load_duration: Duration, is_streamed: bool) -> Self {
        Self {
            route,
            model_name: model_name.into(),
            is_streamed,
            load_duration,
            started_at: Instant::now(),
            unsent: Piece::default(),
            tool_calls: Vec::new(),
            context: None,
        }
    }

    /// Has the last document give `context`, from which a later request can go on.
    pub fn return_context(&mut self, prompt: &[u32]) {
        self.context = Some(prompt.into());
    }

    pub fn into_reply(mut self, chunks: Stream) -> Reply {
        let is_streamed = self.is_streamed;
        let batches = chunks.map(move |item| match self.write(item) {
            Ok(events) => events.into_iter().map(Ok).collect(),
            Err(error) => vec![Err(error)],
        });
        Reply::new(is_streamed, batches.flat_map(stream::iter).boxed())
    }

    fn write(&mut self, item: Response) -> Result<Vec<Event>, ApiError> {
        let end = self.add(item)?;
        if let Some((reason, _)) = end {
            self.unsent.tool_calls = finished_calls(&self.tool_calls, reason)?;
        }
        let mut events = Vec::new();
        if self.is_streamed && !self.unsent.is_empty() {
            events.push(Event::Json(self.take_document().to_string()));
        }
        if let Some((reason, usage)) = end {
            events.push(Event::Finished(usage));
            events.push(Event::Json(merged(self.take_document(), self.summary(reason, &usage)).to_string()));
        }
        Ok(events)
    }

    /// Adds an item to what is unsent. If it is the last, returns how the answer ended.
    fn add(&mut self, item: Response) -> Result<Option<(FinishReason, Usage)>, ApiError> {
        self.unsent.content += item.text().map_err(convert_error)?;
        let (token_ids, logprobs, end) = match item {
            Response::Chunk(mut chunk) => {
                let choice = chunk.choices.remove(0);
                self.unsent.thinking.extend(choice.delta.reasoning_content);
                for call in choice.delta.tool_calls {
                    call.append_to(&mut self.tool_calls);
                }
                (choice.token_ids, choice.logprobs, choice.finish_reason.zip(chunk.usage))
            }
            Response::CompletionChunk(mut chunk) => {
                let choice = chunk.choices.remove(0);
                (choice.token_ids, choice.logprobs, choice.finish_reason.zip(chunk.usage))
            }
            other => return Err(stream_error(other).into()),
        };
        self.unsent.logprobs.extend(logprobs.into_iter().flatten());
        if let Some(context) = &mut self.context {
            context.extend(token_ids);
        }
        Ok(end)
    }

    fn take_document(&mut self) -> Value {
        std::mem::take(&mut self.unsent).into_document(self.route, &self.model_name)
    }

    /// The fields that only the last document has. Times are in nanoseconds.
    fn summary(&mut self, reason: FinishReason, usage: &Usage) -> Value {
        let nanoseconds = |duration: Duration| duration.as_nanos() as u64;
        let mut summary = json!({
            "done": true,
            "done_reason": if reason == FinishReason::Length { "length" } else { "stop" },
            "total_duration": nanoseconds(self.load_duration + self.started_at.elapsed()),
            "load_duration": nanoseconds(self.load_duration),
            "prompt_eval_count": usage.prompt_tokens,
            "prompt_eval_duration": nanoseconds(usage.time_to_first_token),
            "eval_count": usage.completion_tokens,
            "eval_duration": nanoseconds(usage.decode_time),
        });
        if let Some(context) = self.context.take() {
            summary["context"] = context.into();
        }
        summary
    }
}

impl Piece {
    fn is_empty(&self) -> bool {
        self.content.is_empty()
            && self.thinking.is_empty()
            && self.tool_calls.is_empty()
            && self.logprobs.is_empty()
    }

    fn into_document(self, route: Route, model_name: &str) -> Value {
        let mut text = match route {
            Route::Chat => json!({"role": "assistant", "content": self.content}),
            Route::Generate => json!({"response": self.content}),
        };
        if !self.thinking.is_empty() {
            text["thinking"] = self.thinking.into();
        }
        if !self.tool_calls.is_empty() {
            text["tool_calls"] = self.tool_calls.into();
        }
        let mut document = json!({"model": model_name, "created_at": rfc3339(SystemTime::now())});
        document = merged(document, if route == Route::Chat { json!({"message": text}) } else { text });
        if !self.logprobs.is_empty() {
            document["logprobs"] = json!(token_logprobs(self.logprobs));
        }
        merged(document, json!({"done": false}))
    }
}

/// The calls, with their arguments as objects. One that the token limit cut off is left out, as `done_reason` explains.
fn finished_calls(calls: &[ToolCallResponse], reason: FinishReason) -> Result<Vec<Value>, ApiError> {
    let mut finished = Vec::new();
    for (index, ToolCallResponse { id, function, .. }) in calls.iter().enumerate() {
        match serde_json::from_str::<Map<String, Value>>(&function.arguments) {
            Ok(arguments) => finished
                .push(json!({"id": id, "function": {"index": index, "name": function.name, "arguments": arguments}})),
            Err(_) if reason == FinishReason::Length => {}
            Err(error) => {
                let (name, arguments) = (&function.name, &function.arguments);
                let message = format!("the model's arguments for `{name}` are not JSON ({error}): {arguments}");
                return Err(ApiError::new(502u16, message));
            }
        }
    }
    Ok(finished)
}

pub(super) fn empty_response(route: Route, model_name: &str, done_reason: &str) -> Value {
    merged(
        Piece::default().into_document(route, model_name),
        json!({"done": true, "done_reason": done_reason}),
    )
}
