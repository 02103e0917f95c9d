//! Checks a chat for the faults that do not depend on the model.

use std::collections::HashSet;

use hanzo_engine_core::request::is_valid_tool_name;
use hanzo_engine_core::{Error, Result, TextMessages, Tool, ToolChoice};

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
    validate_tools(chat)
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
