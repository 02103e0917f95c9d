//! A message's blocks and events.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hanzo_engine_core::{Citation, FinishReason, ToolCallResponse, ToolRun};
use hanzo_engine_text::tool_parser::replace_lone_surrogates;
use serde_json::{Map, Value, json};

use super::error_json;
use crate::openai::blocks::{Block, Dialect, Ending, merged};
use crate::openai::{ApiError, new_id};

pub(super) struct Output {
    /// As it begins.
    message: Value,
    blocks: Vec<Value>,
}

impl Output {
    pub fn new(model: &str, prompt_tokens: usize) -> Self {
        let message = json!({
            "id": format!("msg_{}", new_id()),
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": [],
            "stop_reason": null,
            "stop_sequence": null,
            "usage": {"input_tokens": prompt_tokens, "output_tokens": 0},
        });
        Self { message, blocks: Vec::new() }
    }

    fn start(&self, block: &Value) -> Value {
        json!({"type": "content_block_start", "index": self.blocks.len(), "content_block": block})
    }

    fn delta(&self, delta: Value) -> Value {
        json!({"type": "content_block_delta", "index": self.blocks.len(), "delta": delta})
    }

    fn stop(&mut self, block: Value) -> Value {
        self.blocks.push(block);
        json!({"type": "content_block_stop", "index": self.blocks.len() - 1})
    }
}

impl Dialect for Output {
    fn begin(&mut self) -> Vec<Value> {
        vec![json!({"type": "message_start", "message": self.message})]
    }

    fn open(&mut self, block: &Block) -> Vec<Value> {
        vec![self.start(&block_of(block))]
    }

    fn grow(&mut self, block: &Block, piece: &str) -> Vec<Value> {
        vec![self.delta(match block {
            Block::Reasoning(_) => json!({"type": "thinking_delta", "thinking": piece}),
            Block::Text(..) => json!({"type": "text_delta", "text": piece}),
            Block::Call(_) | Block::Run(_) => json!({"type": "input_json_delta", "partial_json": piece}),
        })]
    }

    fn close(&mut self, block: Block, _: bool) -> Vec<Value> {
        let whole = block_of(&block);
        let citations = whole["citations"].as_array().into_iter().flatten();
        let mut events = Vec::from_iter(
            citations.map(|citation| self.delta(json!({"type": "citations_delta", "citation": citation}))),
        );
        events.push(self.stop(whole));
        if let Block::Run(run) = block {
            let result = result_of(&run);
            events.extend([self.start(&result), self.stop(result)]);
        }
        events
    }

    fn heartbeat(&mut self, _: Option<&Block>) -> Vec<Value> {
        vec![json!({"type": "ping"})]
    }

    fn end(&mut self, Ending { reason, stop_sequence, usage, .. }: &Ending) -> (Vec<Value>, String) {
        let reason = match reason {
            FinishReason::Length => "max_tokens",
            FinishReason::ToolCalls => "tool_use",
            FinishReason::Stop if stop_sequence.is_some() => "stop_sequence",
            _ => "end_turn",
        };
        let delta = json!({"stop_reason": reason, "stop_sequence": stop_sequence});
        let usage = json!({
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
        });
        let events = vec![
            json!({"type": "message_delta", "delta": delta, "usage": usage}),
            json!({"type": "message_stop"}),
        ];
        let whole =
            merged(merged(self.message.take(), delta), json!({"content": self.blocks, "usage": usage}));
        (events, whole.to_string())
    }

    fn fail(&mut self, error: &ApiError) -> Vec<Value> {
        vec![error_json(error)]
    }
}

fn block_of(block: &Block) -> Value {
    match block {
        Block::Reasoning(text) => json!({"type": "thinking", "thinking": text, "signature": ""}),
        Block::Text(text, citations) if citations.is_empty() => json!({"type": "text", "text": text}),
        Block::Text(text, citations) => {
            json!({"type": "text", "text": text, "citations": Value::from_iter(citations.iter().map(citation_of))})
        }
        Block::Call(call) => use_of("tool_use", call),
        Block::Run(run) if run.sources.is_some() => use_of("server_tool_use", &run.call),
        Block::Run(run) => merged(
            use_of("mcp_tool_use", &run.call),
            json!({"server_name": run.server.as_deref().unwrap_or("engine")}),
        ),
    }
}

/// Arguments that are not a whole object give an empty input.
fn use_of(kind: &str, call: &ToolCallResponse) -> Value {
    let arguments = replace_lone_surrogates(&call.function.arguments);
    let input: Map<String, Value> = serde_json::from_str(&arguments).unwrap_or_default();
    json!({"type": kind, "id": call.id, "name": call.function.name, "input": input})
}

fn result_of(ToolRun { call, output, is_error, sources, .. }: &ToolRun) -> Value {
    let Some(sources) = sources else {
        let content = json!([{"type": "text", "text": output}]);
        return json!({"type": "mcp_tool_result", "tool_use_id": call.id, "is_error": is_error, "content": content});
    };
    // Clients send this field back as it is, so the first page's carries all that the model was shown.
    let mut quotes = BASE64_STANDARD.encode(output);
    let pages = sources.iter().map(|source| {
        let sealed = std::mem::take(&mut quotes);
        json!({"type": "web_search_result", "url": source.url, "title": source.title, "encrypted_content": sealed})
    });
    let content = match is_error {
        true => json!({"type": "web_search_tool_result_error", "error_code": "unavailable"}),
        false => pages.collect(),
    };
    json!({"type": "web_search_tool_result", "tool_use_id": call.id, "content": content})
}

fn citation_of(Citation { source, .. }: &Citation) -> Value {
    let place = json!({"type": "web_search_result_location", "url": source.url, "title": source.title});
    merged(place, json!({"cited_text": "", "encrypted_index": ""}))
}
