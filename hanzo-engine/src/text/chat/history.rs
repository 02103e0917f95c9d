//! Rewrites a chat's messages into what a template can take.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::ChatFormat;
use crate::request::Attachment;
use crate::{Message, TextMessageRole, TextMessages, Tool, ToolCallResponse};

/// Without this, small models answer a result by repeating their call.
const AFTER_RESULTS: &str = "Go on from there. If that answers my request, tell me in plain words.";

/// Where a template allows instructions.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum SystemTurns {
    AsGiven,
    OneLeading,
    None,
}

/// How a template wants the arguments of earlier calls.
#[derive(Clone, Copy)]
pub(super) enum Arguments {
    Parsed,
    Text,
}

/// The messages, with whatever the template knows nothing of written out as text.
pub(super) fn in_terms_of(format: &ChatFormat, chat: &TextMessages) -> Vec<Message> {
    let (mut messages, calls) = (Vec::<Message>::new(), format.dialect.calls);
    let mut names = HashMap::new();
    for (index, original) in chat.messages.iter().enumerate() {
        let mut message = original.clone();
        if message.role == "developer" && !format.knows_developer {
            message.role = "system".into();
        }
        names.extend(original.tool_calls.iter().map(|call| (&call.id, &call.function.name)));
        if let Some(&name) = original.tool_call_id.as_ref().and_then(|id| names.get(id)) {
            message.name.get_or_insert_with(|| name.clone());
        }
        if calls.opener == "[TOOL_CALLS]" {
            let ids = message.tool_calls.iter_mut().map(|call| &mut call.id).chain(&mut message.tool_call_id);
            ids.for_each(|id| *id = mistral_id(id));
        }
        if !format.shows_calls {
            for call in std::mem::take(&mut message.tool_calls) {
                join(&mut message.text, "\n", &calls.write(&call.function.name, &call.function.arguments));
            }
            if message.role == "tool" {
                let name = message.name.as_deref().unwrap_or("that you called");
                let mut told =
                    Message::new(TextMessageRole::User, format!("The function {name} returned:\n"));
                merge(&mut told, "", &message);
                if chat.messages.get(index + 1).is_none_or(|next| next.role != "tool") {
                    join(&mut told.text, "\n\n", AFTER_RESULTS);
                }
                message = told;
                if let Some(previous) =
                    messages.last_mut().filter(|_| chat.messages[index - 1].role == "tool")
                {
                    merge(previous, "\n\n", &message);
                    continue;
                }
            }
        }
        if !calls.allows_several() && message.tool_calls.len() > 1 {
            // Such a template shows one call a turn.
            let later = message.tool_calls.split_off(1);
            messages.push(message);
            messages.extend(
                later
                    .into_iter()
                    .map(|call| Message::new(TextMessageRole::Assistant, "").with_tool_calls(vec![call])),
            );
            continue;
        }
        messages.push(message);
    }
    if !format.lists_tools && !chat.offered_tools().is_empty() {
        if !messages[0].is_instruction() {
            messages.insert(0, Message::new(TextMessageRole::System, ""));
        }
        join(&mut messages[0].text, "\n\n", &describe(chat.offered_tools(), format));
    }
    messages
}

fn describe(tools: &[Tool], format: &ChatFormat) -> String {
    let list: Vec<_> = tools.iter().map(|tool| tool.to_json()["function"].to_string()).collect();
    // Small models copy a made-up name from the example, so it shows a real one.
    let first = tools[0].to_json();
    let names =
        first["function"]["parameters"]["properties"].as_object().into_iter().flat_map(|all| all.keys());
    let arguments: Vec<_> = names.take(2).map(|name| format!("{}: ...", json!(name))).collect();
    let example = format.dialect.calls.write(&tools[0].name, &format!("{{{}}}", arguments.join(", ")));
    format!(
        "These functions are yours to use:\n{}\n\nWhen one of them would help, call it exactly like this, and \
         wait for its result:\n{example}\nWhen none is needed, just answer.",
        list.join("\n")
    )
}

/// Mistral's templates refuse any id that is not nine letters and digits.
fn mistral_id(id: &str) -> String {
    if id.len() == 9 && id.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        return id.into();
    }
    format!("{:09x}", id.bytes().fold(0, |hash, byte| crate::sample::mix(hash ^ u64::from(byte))) >> 28)
}

fn join(text: &mut String, separator: &str, more: &str) {
    if !text.is_empty() && !more.is_empty() {
        *text += separator;
    }
    *text += more;
}

fn merge(message: &mut Message, separator: &str, more: &Message) {
    join(&mut message.text, separator, &more.text);
    let shift = message.text.len() - more.text.len();
    message.attachments.extend(more.attachments.iter().map(|(at, own)| (at + shift, own.clone())));
}

impl SystemTurns {
    /// Instructions that have no place become the user's words, and a role's neighbouring turns become one.
    pub fn arrange(self, messages: &[Message]) -> Vec<Message> {
        if self == Self::AsGiven {
            return messages.to_vec();
        }
        let leading = messages
            .iter()
            .take_while(|message| self == Self::OneLeading && message.is_instruction())
            .count();
        let mut arranged = Vec::<Message>::new();
        for (index, mut message) in messages.iter().cloned().enumerate() {
            if message.is_instruction() {
                message.role = if index < leading { "system" } else { "user" }.into();
            }
            match arranged.last_mut() {
                Some(previous)
                    if previous.role == message.role
                        && message.role != "tool"
                        && previous.tool_calls.is_empty() =>
                {
                    merge(previous, "\n\n", &message);
                    previous.tool_calls = message.tool_calls;
                }
                _ => arranged.push(message),
            }
        }
        arranged
    }
}

/// A message's text and attachments, in the form that vision models' templates take.
fn parts(message: &Message) -> Value {
    let text = |text: &str| json!({"type": "text", "text": text});
    let (mut parts, mut done) = (Vec::new(), 0);
    for &(at, ref attachment) in &message.attachments {
        parts.extend((at > done).then(|| text(&message.text[done..at])));
        parts.push(json!({"type": Attachment::NAMES[attachment.sense()]}));
        done = at;
    }
    parts.extend((done < message.text.len() || parts.is_empty()).then(|| text(&message.text[done..])));
    parts.into()
}

pub(super) fn to_json(messages: &[Message], arguments: Arguments, always_parts: bool) -> Value {
    let call = |ToolCallResponse { id, function }: &ToolCallResponse| {
        let arguments = match (arguments, serde_json::from_str(&function.arguments)) {
            (Arguments::Text, _) => json!(function.arguments),
            (_, Ok(object @ Value::Object(_))) => object,
            _ if function.arguments.trim().is_empty() => json!({}),
            _ => json!({"input": function.arguments}),
        };
        json!({"id": id, "type": "function", "function": {"name": function.name, "arguments": arguments}})
    };
    let message = |message: &Message| {
        let content = if always_parts || !message.attachments.is_empty() {
            parts(message)
        } else {
            json!(message.text)
        };
        let mut json = json!({"role": message.role, "content": content});
        // Harmony's template has its own name for reasoning, and refuses it beside both text and calls.
        let thinking =
            message.reasoning.clone().filter(|_| message.text.is_empty() || message.tool_calls.is_empty());
        let optional = [
            ("name", &message.name),
            ("tool_call_id", &message.tool_call_id),
            ("reasoning_content", &message.reasoning),
            ("thinking", &thinking),
        ];
        for (key, value) in optional.into_iter().filter(|(_, value)| value.is_some()) {
            json[key] = json!(value);
        }
        if !message.tool_calls.is_empty() {
            json["tool_calls"] = message.tool_calls.iter().map(call).collect();
        }
        json
    };
    messages.iter().map(message).collect()
}
