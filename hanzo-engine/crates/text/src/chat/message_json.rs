//! Messages as the JSON that chat templates read.

use hanzo_engine_core::request::Attachment;
use hanzo_engine_core::{Message, Tool, ToolCallResponse};
use serde_json::{Value, json};

use crate::tool_parser::replace_lone_surrogates;

/// How a template wants the arguments of earlier tool calls.
#[derive(Clone, Copy)]
pub(super) enum ArgumentsForm {
    Object,
    /// A string of JSON, as in OpenAI's API.
    Text,
}

pub(super) fn to_json(message: &Message, form: ArgumentsForm, needs_content_parts: bool) -> Value {
    let content = if needs_content_parts || !message.attachments.is_empty() {
        content_parts(message)
    } else {
        json!(message.text)
    };
    let mut json = json!({"role": message.role, "content": content});
    if let Some(name) = &message.name {
        json["name"] = json!(name);
    }
    if let Some(id) = &message.tool_call_id {
        json["tool_call_id"] = json!(id);
    }
    if let Some(reasoning) = &message.reasoning {
        json["reasoning_content"] = json!(reasoning);
        json["reasoning"] = json!(reasoning);
        // Harmony's template has its own name for reasoning, and refuses it beside both text and calls.
        if message.text.is_empty() || message.tool_calls.is_empty() {
            json["thinking"] = json!(reasoning);
        }
    }
    if !message.tool_calls.is_empty() {
        json["tool_calls"] = message.tool_calls.iter().map(|call| call_json(call, form)).collect();
    }
    json
}

/// A tool's name, description and parameters.
pub(super) fn function_json(tool: &Tool) -> Value {
    tool.to_json()["function"].take()
}

/// A message's text and attachments in order, as multimodal models' templates take them.
fn content_parts(message: &Message) -> Value {
    let text_part = |text: &str| json!({"type": "text", "text": text});
    let mut parts = Vec::new();
    let mut text_start = 0;
    for &(offset, ref attachment) in &message.attachments {
        if offset > text_start {
            parts.push(text_part(&message.text[text_start..offset]));
        }
        parts.push(json!({"type": Attachment::MODALITY_NAMES[attachment.modality_index()]}));
        text_start = offset;
    }
    if text_start < message.text.len() || parts.is_empty() {
        parts.push(text_part(&message.text[text_start..]));
    }
    parts.into()
}

fn call_json(call: &ToolCallResponse, form: ArgumentsForm) -> Value {
    let arguments = match form {
        ArgumentsForm::Object => arguments_object(&call.function.arguments),
        ArgumentsForm::Text => json!(call.function.arguments),
    };
    json!({"id": call.id, "type": "function", "function": {"name": call.function.name, "arguments": arguments}})
}

/// Arguments that are not a JSON object become the one text input of a custom tool.
fn arguments_object(arguments: &str) -> Value {
    match serde_json::from_str(&replace_lone_surrogates(arguments)) {
        Ok(object @ Value::Object(_)) => object,
        _ if arguments.trim().is_empty() => json!({}),
        _ => json!({"input": arguments}),
    }
}
