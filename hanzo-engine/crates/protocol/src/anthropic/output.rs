//! Writes the assistant's message as Anthropic's content blocks, and the events that stream them.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hanzo_engine_core::{Citation, FinishReason, ToolCallResponse, ToolRun};
use hanzo_engine_text::tool_parser::replace_lone_surrogates;
use serde_json::{Map, Value, json};

use super::error_json;
use crate::common::blocks::{Block, BlockEncoder, Finish};
use crate::common::reply::new_id;
use crate::common::{ApiError, merged};

pub(super) struct MessageEncoder {
    /// The message as `message_start` has it, with no content yet.
    message: Value,
    /// The content blocks that are complete.
    blocks: Vec<Value>,
}

impl MessageEncoder {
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

    fn start_event(&self, block: &Value) -> Value {
        json!({"type": "content_block_start", "index": self.blocks.len(), "content_block": block})
    }

    fn delta_event(&self, delta: Value) -> Value {
        json!({"type": "content_block_delta", "index": self.blocks.len(), "delta": delta})
    }

    /// Adds the finished `block` to the message, and returns the event that closes it.
    fn stop_event(&mut self, block: Value) -> Value {
        self.blocks.push(block);
        json!({"type": "content_block_stop", "index": self.blocks.len() - 1})
    }
}

impl BlockEncoder for MessageEncoder {
    fn begin(&mut self) -> Vec<Value> {
        vec![json!({"type": "message_start", "message": self.message})]
    }

    fn open_block(&mut self, block: &Block) -> Vec<Value> {
        vec![self.start_event(&content_block(block))]
    }

    fn append(&mut self, block: &Block, piece: &str) -> Vec<Value> {
        vec![self.delta_event(match block {
            Block::Reasoning(_) => json!({"type": "thinking_delta", "thinking": piece}),
            Block::Text(..) => json!({"type": "text_delta", "text": piece}),
            Block::ToolCall(_) | Block::ToolRun(_) => {
                json!({"type": "input_json_delta", "partial_json": piece})
            }
        })]
    }

    fn close_block(&mut self, block: Block, _is_truncated: bool) -> Vec<Value> {
        let mut events = Vec::new();
        if let Block::Text(_, citations) = &block {
            for citation in citations {
                events.push(
                    self.delta_event(json!({"type": "citations_delta", "citation": citation_json(citation)})),
                );
            }
        }
        events.push(self.stop_event(content_block(&block)));
        // A call that the engine ran is two blocks in this API: the use, and then its result.
        if let Block::ToolRun(run) = block {
            let result = tool_result_block(&run);
            events.extend([self.start_event(&result), self.stop_event(result)]);
        }
        events
    }

    fn heartbeat(&mut self, _: Option<&Block>) -> Vec<Value> {
        vec![json!({"type": "ping"})]
    }

    fn finish(&mut self, Finish { reason, stop_sequence, usage, .. }: &Finish) -> (Vec<Value>, String) {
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
        let message = merged(self.message.take(), delta);
        let message = merged(message, json!({"content": self.blocks, "usage": usage}));
        (events, message.to_string())
    }

    fn fail(&mut self, error: &ApiError) -> Vec<Value> {
        vec![error_json(error)]
    }
}

fn content_block(block: &Block) -> Value {
    match block {
        Block::Reasoning(text) => json!({"type": "thinking", "thinking": text, "signature": ""}),
        Block::Text(text, citations) if citations.is_empty() => json!({"type": "text", "text": text}),
        Block::Text(text, citations) => {
            let citations: Value = citations.iter().map(citation_json).collect();
            json!({"type": "text", "text": text, "citations": citations})
        }
        Block::ToolCall(call) => tool_use_block("tool_use", call),
        Block::ToolRun(run) if run.sources.is_some() => tool_use_block("server_tool_use", &run.call),
        Block::ToolRun(run) => merged(
            tool_use_block("mcp_tool_use", &run.call),
            json!({"server_name": run.server.as_deref().unwrap_or("engine")}),
        ),
    }
}

/// A block of the type `kind` for a call. Arguments that are not a whole JSON object give an empty `input`.
fn tool_use_block(kind: &str, call: &ToolCallResponse) -> Value {
    let arguments = replace_lone_surrogates(&call.function.arguments);
    let input: Map<String, Value> = serde_json::from_str(&arguments).unwrap_or_default();
    json!({"type": kind, "id": call.id, "name": call.function.name, "input": input})
}

fn tool_result_block(ToolRun { call, output, is_error, sources, .. }: &ToolRun) -> Value {
    let Some(sources) = sources else {
        let content = json!([{"type": "text", "text": output}]);
        return json!({"type": "mcp_tool_result", "tool_use_id": call.id, "is_error": is_error, "content": content});
    };
    let content = if *is_error {
        json!({"type": "web_search_tool_result_error", "error_code": "unavailable"})
    } else {
        // Clients send `encrypted_content` back as it is, so the first result's carries all that the model was shown.
        let mut encoded_output = BASE64_STANDARD.encode(output);
        let results = sources.iter().map(|source| {
            let content = std::mem::take(&mut encoded_output);
            json!({"type": "web_search_result", "url": source.url, "title": source.title, "encrypted_content": content})
        });
        results.collect()
    };
    json!({"type": "web_search_tool_result", "tool_use_id": call.id, "content": content})
}

fn citation_json(Citation { source, .. }: &Citation) -> Value {
    json!({
        "type": "web_search_result_location",
        "url": source.url,
        "title": source.title,
        "cited_text": "",
        "encrypted_index": "",
    })
}
