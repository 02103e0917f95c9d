//! Writes a response's output items, and the events that stream them.
//!
//! Each block is one item. Text and reasoning items hold one content part, which has events of its own. An item's id is
//! `PREFIX_RESPONSE_INDEX`, so the store can find it from the id alone.

use hanzo_engine_core::{Citation, FinishReason, Tool, ToolCallResponse, ToolRun};
use hanzo_engine_text::tool_parser::replace_lone_surrogates;
use serde_json::{Value, json};

use super::{ResponseStore, ToolSet};
use crate::common::blocks::{Block, BlockEncoder, Finish};
use crate::common::reply::{new_id, unix_time};
use crate::common::{ApiError, CONTEXT_LENGTH_EXCEEDED, merged};
use crate::openai::chat_response::UrlCitation;

/// The `server_label` of a tool that is a callback, and so has no MCP server.
const CALLBACK_SERVER_LABEL: &str = "engine";

/// What is needed to store a response once it is complete.
pub(super) struct PendingEntry {
    pub store: ResponseStore,
    pub input_items: Vec<Value>,
}

pub(super) struct ResponseEncoder {
    /// The response's id without `resp_`. Its items' ids have it too.
    id_digits: String,
    /// The response object, without its output items.
    response: Value,
    /// The output items that are complete.
    items: Vec<Value>,
    open_item_id: Value,
    next_sequence_number: usize,
    tools: ToolSet,
    /// `None` if the request said not to store the response.
    pending_entry: Option<PendingEntry>,
}

impl ResponseEncoder {
    pub fn new(echoed_fields: Value, tools: ToolSet, pending_entry: Option<PendingEntry>) -> Self {
        let id_digits = new_id();
        let response = json!({
            "id": format!("resp_{id_digits}"),
            "object": "response",
            "created_at": unix_time(),
            "status": "in_progress",
            "error": null,
            "incomplete_details": null,
            "output": [],
            "usage": null,
        });
        Self {
            id_digits,
            response: merged(response, echoed_fields),
            items: Vec::new(),
            open_item_id: Value::Null,
            next_sequence_number: 0,
            tools,
            pending_entry,
        }
    }

    /// The next event, of the type `response.NAME`.
    fn event(&mut self, name: &str, fields: Value) -> Value {
        let header =
            json!({"type": format!("response.{name}"), "sequence_number": self.next_sequence_number});
        self.next_sequence_number += 1;
        merged(header, fields)
    }

    /// An event about the open item.
    fn item_event(&mut self, name: &str, fields: Value) -> Value {
        let item = json!({"item_id": self.open_item_id, "output_index": self.items.len()});
        self.event(name, merged(item, fields))
    }

    /// An event about the open item's one content part.
    fn part_event(&mut self, name: &str, fields: Value) -> Value {
        self.item_event(name, merged(json!({"content_index": 0}), fields))
    }

    fn is_custom(&self, call: &ToolCallResponse) -> bool {
        self.tools.called_function(&call.function.name).is_some_and(|function| function.is_custom)
    }

    /// The output item for a block, as far as the block has come.
    fn item(&self, block: &Block, status: &str) -> Value {
        let (id_prefix, fields) = match block {
            Block::Reasoning(text) => {
                let part = json!({"type": "reasoning_text", "text": text});
                ("rs", json!({"type": "reasoning", "summary": [], "content": [part]}))
            }
            Block::Text(text, citations) => {
                let annotations: Value = citations.iter().map(annotation).collect();
                let part =
                    json!({"type": "output_text", "text": text, "annotations": annotations, "logprobs": []});
                ("msg", json!({"type": "message", "role": "assistant", "content": [part]}))
            }
            Block::ToolCall(call) if self.is_custom(call) => {
                let input = string_argument(call, Tool::TEXT_ARGUMENT);
                ("ctc", merged(self.call_identity(call), json!({"type": "custom_tool_call", "input": input})))
            }
            Block::ToolCall(call) => {
                let fields = json!({"type": "function_call", "arguments": call.function.arguments});
                ("fc", merged(self.call_identity(call), fields))
            }
            Block::ToolRun(run) => tool_run_item(run),
        };
        let id = format!("{id_prefix}_{}_{}", self.id_digits, self.items.len());
        merged(json!({"id": id, "status": status}), fields)
    }

    /// A call's id, and its function under the client's name and namespace.
    fn call_identity(&self, call: &ToolCallResponse) -> Value {
        let mut fields = json!({"call_id": call.id, "name": call.function.name});
        if let Some(function) = self.tools.called_function(&call.function.name) {
            fields["name"] = function.name.as_str().into();
            if let Some(namespace) = &function.namespace {
                fields["namespace"] = namespace.as_str().into();
            }
        }
        fields
    }

    /// Ends the response with this status and these further fields. Returns the last event and the whole response.
    fn conclude(&mut self, status: &str, fields: Value) -> (Value, Value) {
        let response = merged(self.response.take(), json!({"status": status, "output": self.items}));
        let response = merged(response, fields);
        (self.event(status, json!({"response": response})), response)
    }
}

impl BlockEncoder for ResponseEncoder {
    fn begin(&mut self) -> Vec<Value> {
        ["created", "in_progress"].map(|name| self.event(name, json!({"response": self.response}))).into()
    }

    fn open_block(&mut self, block: &Block) -> Vec<Value> {
        let mut item = self.item(block, "in_progress");
        // The item is announced with no content, and its part in an event of its own.
        let part = item.get_mut("content").and_then(Value::as_array_mut).and_then(Vec::pop);
        self.open_item_id = item["id"].clone();
        let added = self.event("output_item.added", json!({"output_index": self.items.len(), "item": item}));
        let mut events = vec![added];
        if let Some(part) = part {
            events.push(self.part_event("content_part.added", json!({"part": part})));
        }
        events
    }

    fn append(&mut self, block: &Block, piece: &str) -> Vec<Value> {
        vec![match block {
            Block::Reasoning(_) => self.part_event("reasoning_text.delta", json!({"delta": piece})),
            Block::Text(..) => self.part_event("output_text.delta", json!({"delta": piece, "logprobs": []})),
            Block::ToolCall(call) if !self.is_custom(call) => {
                self.item_event("function_call_arguments.delta", json!({"delta": piece}))
            }
            // A custom tool's input is sent when its block closes, since it must be taken out of its JSON first.
            Block::ToolCall(_) | Block::ToolRun(_) => return Vec::new(),
        }]
    }

    fn close_block(&mut self, block: Block, is_truncated: bool) -> Vec<Value> {
        let item = self.item(&block, if is_truncated { "incomplete" } else { "completed" });
        let mut events = Vec::new();
        let part = &item["content"][0];
        for (index, annotation) in part["annotations"].as_array().into_iter().flatten().enumerate() {
            let fields = json!({"annotation_index": index, "annotation": annotation});
            events.push(self.part_event("output_text.annotation.added", fields));
        }
        events.extend(match &block {
            Block::Reasoning(text) => vec![self.part_event("reasoning_text.done", json!({"text": text}))],
            Block::Text(text, _) => {
                vec![self.part_event("output_text.done", json!({"text": text, "logprobs": []}))]
            }
            Block::ToolCall(call) if self.is_custom(call) => vec![
                self.item_event("custom_tool_call_input.delta", json!({"delta": item["input"]})),
                self.item_event("custom_tool_call_input.done", json!({"input": item["input"]})),
            ],
            Block::ToolCall(_) => {
                let fields = json!({"name": item["name"], "arguments": item["arguments"]});
                vec![self.item_event("function_call_arguments.done", fields)]
            }
            Block::ToolRun(run) if run.sources.is_some() => {
                vec![self.item_event("web_search_call.completed", json!({}))]
            }
            Block::ToolRun(run) if run.is_error => vec![self.item_event("mcp_call.failed", json!({}))],
            Block::ToolRun(_) => vec![self.item_event("mcp_call.completed", json!({}))],
        });
        if part.is_object() {
            events.push(self.part_event("content_part.done", json!({"part": part})));
        }
        events.push(self.event("output_item.done", json!({"output_index": self.items.len(), "item": item})));
        self.items.push(item);
        events
    }

    fn heartbeat(&mut self, open_block: Option<&Block>) -> Vec<Value> {
        match open_block {
            Some(Block::ToolCall(call)) if self.is_custom(call) => {
                vec![self.item_event("custom_tool_call_input.delta", json!({"delta": ""}))]
            }
            // An empty delta is safer than `in_progress` here: a client may replace its copy of the response with
            // the one in that event, which lacks the open item.
            Some(block) => self.append(block, ""),
            None => {
                let response = merged(self.response.clone(), json!({"output": self.items}));
                vec![self.event("in_progress", json!({"response": response}))]
            }
        }
    }

    fn finish(&mut self, Finish { reason, usage, reasoning_tokens, .. }: &Finish) -> (Vec<Value>, String) {
        let usage = json!({
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
            "total_tokens": usage.total_tokens,
        });
        let (event, response) = match reason {
            FinishReason::Length => self.conclude(
                "incomplete",
                json!({"usage": usage, "incomplete_details": {"reason": "max_output_tokens"}}),
            ),
            _ => self.conclude("completed", json!({"usage": usage, "completed_at": unix_time()})),
        };
        let response = response.to_string();
        if let Some(PendingEntry { store, input_items }) = self.pending_entry.take() {
            store.insert(format!("resp_{}", self.id_digits), response.clone(), input_items, &self.items);
        }
        (vec![event], response)
    }

    fn fail(&mut self, error: &ApiError) -> Vec<Value> {
        let code = match error.code() {
            Some(CONTEXT_LENGTH_EXCEEDED) => CONTEXT_LENGTH_EXCEEDED,
            _ if error.status() < 500 => "invalid_prompt",
            _ => "server_error",
        };
        let error = json!({"code": code, "message": error.to_string()});
        let (event, _) = self.conclude("failed", json!({"error": error}));
        vec![event]
    }
}

fn annotation(citation: &Citation) -> Value {
    merged(json!({"type": "url_citation"}), json!(UrlCitation::from(citation.clone())))
}

/// The id prefix and the fields of the item for a call that the engine ran: a web search, or else an MCP call.
fn tool_run_item(run: &ToolRun) -> (&'static str, Value) {
    let (id_prefix, mut item) = if let Some(sources) = &run.sources {
        let sources: Value = sources.iter().map(|source| json!({"type": "url", "url": source.url})).collect();
        let action =
            json!({"type": "search", "query": string_argument(&run.call, "query"), "sources": sources});
        ("ws", json!({"type": "web_search_call", "action": action}))
    } else {
        let item = json!({
            "type": "mcp_call",
            "server_label": run.server.as_deref().unwrap_or(CALLBACK_SERVER_LABEL),
            "name": run.call.function.name,
            "arguments": run.call.function.arguments,
            "output": run.output,
        });
        ("mcp", item)
    };
    if run.is_error {
        item["status"] = "failed".into();
    }
    (id_prefix, item)
}

/// One string argument of a call. If the model's JSON does not have it, this is all that the model wrote.
fn string_argument(call: &ToolCallResponse, name: &str) -> String {
    let json = replace_lone_surrogates(&call.function.arguments);
    let arguments: Value = serde_json::from_str(&json).unwrap_or_default();
    arguments[name].as_str().unwrap_or(&call.function.arguments).into()
}
