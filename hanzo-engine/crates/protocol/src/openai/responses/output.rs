//! A response's items and events.

use hanzo_engine_core::{FinishReason, Tool, ToolCallResponse, ToolRun};
use hanzo_engine_text::tool_parser::replace_lone_surrogates;
use serde_json::{Value, json};

use super::{Offer, ResponseStore};
use crate::openai::blocks::{Block, Dialect, Ending, merged};
use crate::openai::chat_response::UrlCitation;
use crate::openai::reply::unix_time;
use crate::openai::{ApiError, CONTEXT_LENGTH_EXCEEDED, new_id};

/// Stands for the server of a tool that is a callback.
const OWN_LABEL: &str = "engine";

pub(super) struct Output {
    /// The response's id without its prefix. Its items' ids have it too.
    stem: String,
    /// Without its items.
    response: Value,
    items: Vec<Value>,
    /// The id of the item that is open.
    item_id: Value,
    sent: usize,
    offer: Offer,
    /// Where it is stored, after these input items.
    keeping: Option<(ResponseStore, Vec<Value>)>,
}

impl Output {
    pub fn new(echo: Value, offer: Offer, keeping: Option<(ResponseStore, Vec<Value>)>) -> Self {
        let stem = new_id();
        let own = json!({
            "id": format!("resp_{stem}"),
            "object": "response",
            "created_at": unix_time(),
            "status": "in_progress",
            "error": null,
            "incomplete_details": null,
            "output": [],
            "usage": null,
        });
        Self {
            stem,
            response: merged(own, echo),
            items: Vec::new(),
            item_id: Value::Null,
            sent: 0,
            offer,
            keeping,
        }
    }

    fn event(&mut self, name: &str, fields: Value) -> Value {
        self.sent += 1;
        merged(json!({"type": format!("response.{name}"), "sequence_number": self.sent - 1}), fields)
    }

    fn item_event(&mut self, name: &str, fields: Value) -> Value {
        self.event(name, merged(json!({"item_id": self.item_id, "output_index": self.items.len()}), fields))
    }

    fn part_event(&mut self, name: &str, fields: Value) -> Value {
        self.item_event(name, merged(json!({"content_index": 0}), fields))
    }

    fn is_custom(&self, call: &ToolCallResponse) -> bool {
        self.offer.shown_as(&call.function.name).is_some_and(|function| function.is_custom)
    }

    fn item(&self, block: &Block, status: &str) -> Value {
        let (prefix, fields) = match block {
            Block::Reasoning(text) => (
                "rs",
                json!({"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": text}]}),
            ),
            Block::Text(text, citations) => {
                let cited = citations.iter().map(|citation| json!(UrlCitation::from(citation.clone())));
                let annotations =
                    Value::from_iter(cited.map(|fields| merged(json!({"type": "url_citation"}), fields)));
                let part =
                    json!({"type": "output_text", "text": text, "annotations": annotations, "logprobs": []});
                ("msg", json!({"type": "message", "role": "assistant", "content": [part]}))
            }
            Block::Call(call) => self.call_item(call),
            Block::Run(run) => run_item(run),
        };
        merged(
            json!({"id": format!("{prefix}_{}_{}", self.stem, self.items.len()), "status": status}),
            fields,
        )
    }

    fn call_item(&self, call: &ToolCallResponse) -> (&'static str, Value) {
        let (function, arguments) = (self.offer.shown_as(&call.function.name), &call.function.arguments);
        let mut item = json!({"call_id": call.id, "name": function.map_or(&call.function.name, |function| &function.name)});
        if let Some(namespace) = function.and_then(|function| function.namespace.clone()) {
            item["namespace"] = namespace.into();
        }
        match self.is_custom(call) {
            true => (
                "ctc",
                merged(
                    item,
                    json!({"type": "custom_tool_call", "input": argument(call, Tool::TEXT_ARGUMENT)}),
                ),
            ),
            false => ("fc", merged(item, json!({"type": "function_call", "arguments": arguments}))),
        }
    }

    fn conclude(&mut self, status: &str, fields: Value) -> (Vec<Value>, Value) {
        let response =
            merged(merged(self.response.take(), json!({"status": status, "output": self.items})), fields);
        (vec![self.event(status, json!({"response": response}))], response)
    }
}

impl Dialect for Output {
    fn begin(&mut self) -> Vec<Value> {
        ["created", "in_progress"].map(|name| self.event(name, json!({"response": self.response}))).into()
    }

    fn open(&mut self, block: &Block) -> Vec<Value> {
        let mut item = self.item(block, "in_progress");
        let part = item.get_mut("content").and_then(Value::as_array_mut).and_then(Vec::pop);
        self.item_id = item["id"].clone();
        let added = self.event("output_item.added", json!({"output_index": self.items.len(), "item": item}));
        [added]
            .into_iter()
            .chain(part.map(|part| self.part_event("content_part.added", json!({"part": part}))))
            .collect()
    }

    fn grow(&mut self, block: &Block, piece: &str) -> Vec<Value> {
        vec![match block {
            Block::Reasoning(_) => self.part_event("reasoning_text.delta", json!({"delta": piece})),
            Block::Text(..) => self.part_event("output_text.delta", json!({"delta": piece, "logprobs": []})),
            Block::Call(call) if !self.is_custom(call) => {
                self.item_event("function_call_arguments.delta", json!({"delta": piece}))
            }
            // A custom tool's input has to be taken out of its JSON first.
            Block::Call(_) | Block::Run(_) => return Vec::new(),
        }]
    }

    fn close(&mut self, block: Block, is_cut_short: bool) -> Vec<Value> {
        let (item, mut events) =
            (self.item(&block, if is_cut_short { "incomplete" } else { "completed" }), Vec::new());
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
            Block::Call(call) if self.is_custom(call) => vec![
                self.item_event("custom_tool_call_input.delta", json!({"delta": item["input"]})),
                self.item_event("custom_tool_call_input.done", json!({"input": item["input"]})),
            ],
            Block::Call(_) => {
                let fields = json!({"name": item["name"], "arguments": item["arguments"]});
                vec![self.item_event("function_call_arguments.done", fields)]
            }
            Block::Run(run) if run.sources.is_some() => {
                vec![self.item_event("web_search_call.completed", json!({}))]
            }
            Block::Run(run) if run.is_error => vec![self.item_event("mcp_call.failed", json!({}))],
            Block::Run(_) => vec![self.item_event("mcp_call.completed", json!({}))],
        });
        events.extend(part.is_object().then(|| self.part_event("content_part.done", json!({"part": part}))));
        events.push(self.event("output_item.done", json!({"output_index": self.items.len(), "item": item})));
        self.items.push(item);
        events
    }

    fn heartbeat(&mut self, open: Option<&Block>) -> Vec<Value> {
        match open {
            Some(Block::Call(call)) if self.is_custom(call) => {
                vec![self.item_event("custom_tool_call_input.delta", json!({"delta": ""}))]
            }
            // A client may replace its copy of the response with that of `in_progress`, which has no open item.
            Some(block) => self.grow(block, ""),
            None => {
                let response = merged(self.response.clone(), json!({"output": self.items}));
                vec![self.event("in_progress", json!({"response": response}))]
            }
        }
    }

    fn end(&mut self, Ending { reason, usage, reasoning_tokens, .. }: &Ending) -> (Vec<Value>, String) {
        let usage = json!({
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
            "total_tokens": usage.total_tokens,
        });
        let (events, response) = match reason {
            FinishReason::Length => self.conclude(
                "incomplete",
                json!({"usage": usage, "incomplete_details": {"reason": "max_output_tokens"}}),
            ),
            _ => self.conclude("completed", json!({"usage": usage, "completed_at": unix_time()})),
        };
        if let Some((store, input)) = self.keeping.take() {
            store.insert(format!("resp_{}", self.stem), response.to_string(), input, &self.items);
        }
        (events, response.to_string())
    }

    fn fail(&mut self, error: &ApiError) -> Vec<Value> {
        let code = match error.code() {
            Some(CONTEXT_LENGTH_EXCEEDED) => CONTEXT_LENGTH_EXCEEDED,
            _ if error.status() < 500 => "invalid_prompt",
            _ => "server_error",
        };
        self.conclude("failed", json!({"error": {"code": code, "message": error.to_string()}})).0
    }
}

fn run_item(ToolRun { call, output, is_error, server, sources, .. }: &ToolRun) -> (&'static str, Value) {
    let (prefix, item) = match sources {
        Some(sources) => {
            let sources =
                Value::from_iter(sources.iter().map(|source| json!({"type": "url", "url": source.url})));
            let action = json!({"type": "search", "query": argument(call, "query"), "sources": sources});
            ("ws", json!({"type": "web_search_call", "action": action}))
        }
        None => {
            let (function, label) = (&call.function, server.as_deref().unwrap_or(OWN_LABEL));
            let item = json!({"type": "mcp_call", "server_label": label, "name": function.name});
            ("mcp", merged(item, json!({"arguments": function.arguments, "output": output})))
        }
    };
    (prefix, if *is_error { merged(item, json!({"status": "failed"})) } else { item })
}

/// One argument that is a string, or else all that the model wrote.
fn argument(call: &ToolCallResponse, name: &str) -> String {
    let arguments: Value =
        serde_json::from_str(&replace_lone_surrogates(&call.function.arguments)).unwrap_or_default();
    arguments[name].as_str().unwrap_or(&call.function.arguments).into()
}
