//! Messages, as Ollama's clients write them.

use std::collections::VecDeque;

use hanzo_engine_core::{Image, Message, TextMessageRole, ToolCallResponse};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::common::set_optional;

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "a message with `role` and `content`")]
pub(super) struct InputMessage {
    role: String,
    content: Option<String>,
    thinking: Option<String>,
    /// Files in base64.
    images: Option<Vec<String>>,
    tool_calls: Option<Vec<InputToolCall>>,
    /// For a tool's result, the tool.
    tool_name: Option<String>,
    tool_call_id: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "a call with a `function`")]
struct InputToolCall {
    id: Option<String>,
    function: InputFunction,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object with `name` and `arguments`")]
struct InputFunction {
    name: String,
    arguments: Option<Map<String, Value>>,
}

/// Most clients send no ids, which templates need. So each call gets one, and a result takes that of the earliest
/// unanswered call to its tool.
pub(super) fn to_messages(inputs: Vec<InputMessage>) -> Vec<Message> {
    let mut messages = Vec::new();
    let mut unanswered = VecDeque::<ToolCallResponse>::new();
    let mut num_calls = 0;
    for input in inputs {
        let role = TextMessageRole::Custom(input.role.to_lowercase());
        let mut message = with_images(role, input.content.as_deref(), input.images);
        message = set_optional(message, input.thinking, Message::with_reasoning);

        for InputToolCall { id, function } in input.tool_calls.into_iter().flatten() {
            let id = id.unwrap_or_else(|| format!("call_{num_calls}"));
            let arguments = Value::Object(function.arguments.unwrap_or_default());
            message.tool_calls.push(ToolCallResponse::new(id, function.name, arguments));
            num_calls += 1;
        }
        if message.role == "assistant" {
            unanswered = message.tool_calls.clone().into();
        } else if message.role == "tool" {
            let is_answered = |call: &ToolCallResponse| {
                input.tool_call_id.as_ref().is_none_or(|id| *id == call.id)
                    && input.tool_name.as_ref().is_none_or(|name| *name == call.function.name)
            };
            let call = unanswered.iter().position(is_answered).and_then(|index| unanswered.remove(index));
            message.tool_call_id = input.tool_call_id.or(call.map(|call| call.id));
            message.name = input.tool_name;
        }
        messages.push(message);
    }
    messages
}

/// A message of images in base64, and then text.
pub(super) fn with_images(role: TextMessageRole, text: Option<&str>, images: Option<Vec<String>>) -> Message {
    let mut message = Message::new(role, "");
    for data in images.into_iter().flatten() {
        let scheme = if data.starts_with("data:") { "" } else { "data:;base64," };
        message = message.add_image(Image::from_public_url(format!("{scheme}{data}")));
    }
    message.add_text(text.unwrap_or_default())
}
