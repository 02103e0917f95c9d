//! Checks a chat for the faults that do not depend on the model.

use std::collections::HashSet;

use hanzo_engine_core::request::is_valid_tool_name;
use hanzo_engine_core::{Error, Result, TextMessages, Tool, ToolChoice};
use serde_json::Value;

use crate::tokenizer::MAX_TEXT_BYTES;

const MAX_ATTACHMENTS: usize = 128;
const MAX_TOOLS: usize = 1024;
/// The template variables that a request may not set.
const RESERVED_VARIABLES: [&str; 3] = ["messages", "tools", "add_generation_prompt"];

pub fn validate(chat: &TextMessages) -> Result<()> {
    if chat.messages.is_empty() {
        return Err(Error::argument("messages", "there must be at least one"));
    }
    if let Some(name) = RESERVED_VARIABLES.iter().find(|&&name| chat.template_variables.contains_key(name)) {
        return Err(Error::argument("chat_template_kwargs", format!("`{name}` is set by the engine")));
    }
    if chat.continue_final_message {
        validate_continuation(chat)?;
    }
    if chat.attachments().count() > MAX_ATTACHMENTS {
        return Err(Error::argument(
            "messages",
            format!("they can have at most {MAX_ATTACHMENTS} images and recordings"),
        ));
    }
    if is_oversized(chat) {
        let limit = MAX_TEXT_BYTES >> 20;
        return Err(Error::argument(
            "messages",
            format!("with their tools and variables, they have over {limit} MiB of text"),
        ));
    }
    validate_tools(chat)
}

/// Whether a chat has more text than can be tokenized. Rendering makes several copies, so this is found first.
pub fn is_oversized(chat: &TextMessages) -> bool {
    let mut bytes: usize = chat.template_variables.values().map(string_bytes).sum();
    for message in &chat.messages {
        let optional = [&message.name, &message.reasoning, &message.tool_call_id];
        bytes += message.role.len() + message.text.len();
        bytes += optional.into_iter().flatten().map(String::len).sum::<usize>();
        for call in &message.tool_calls {
            bytes += call.id.len() + call.function.name.len() + call.function.arguments.len();
        }
    }
    for tool in &chat.tools {
        bytes += tool.description.as_ref().map_or(0, String::len);
        bytes += tool.parameters.as_ref().map_or(0, string_bytes);
    }
    bytes > MAX_TEXT_BYTES
}

/// The length of all the strings in a JSON value, its keys included.
fn string_bytes(value: &Value) -> usize {
    match value {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(string_bytes).sum(),
        Value::Object(fields) => fields.iter().map(|(key, value)| key.len() + string_bytes(value)).sum(),
        _ => 0,
    }
}

fn validate_tools(chat: &TextMessages) -> Result<()> {
    if chat.tools.len() > MAX_TOOLS {
        return Err(Error::argument("tools", format!("there can be at most {MAX_TOOLS}")));
    }
    let mut names = HashSet::new();
    for Tool { name, parameters, .. } in &chat.tools {
        let fault = if !is_valid_tool_name(name) {
            "needs a name of up to 128 letters, digits, `_`, `-`, `.` and `:`"
        } else if !names.insert(name) {
            "is given twice"
        } else if parameters.as_ref().is_some_and(|schema| !schema.is_object()) {
            "has `parameters` that are not a JSON schema object"
        } else {
            continue;
        };
        return Err(Error::argument("tools", format!("the tool `{name:.200}` {fault}")));
    }
    match &chat.tool_choice {
        ToolChoice::Required if names.is_empty() => {
            Err(Error::argument("tool_choice", "there are no tools to call"))
        }
        ToolChoice::Named(name) if !names.contains(name) => {
            Err(Error::argument("tool_choice", format!("`{name:.200}` is not one of the tools")))
        }
        _ => Ok(()),
    }
}

fn validate_continuation(chat: &TextMessages) -> Result<()> {
    let fault = match chat.messages.last() {
        Some(last) if last.role != "assistant" => "only a last message of the assistant can be continued",
        Some(last) if !last.tool_calls.is_empty() => {
            "a message with tool calls cannot be continued; add their results"
        }
        _ if chat.requires_tool_call() => "a message cannot be continued when `tool_choice` forces a call",
        _ => return Ok(()),
    };
    Err(Error::argument("continue_final_message", fault))
}
