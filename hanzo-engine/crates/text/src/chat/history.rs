//! Rewrites a chat's messages into what a template can take.

use std::collections::HashMap;

use hanzo_engine_core::request::Attachment;
use hanzo_engine_core::{Message, TextMessageRole, TextMessages, Tool, ToolCallResponse};
use serde_json::{Value, json};

use super::{ChatRenderer, ToolListing};
use crate::tool_parser::{KIMI, replace_lone_surrogates};

/// The Hermes format's tags for a tool's result, where a template has no turn for one.
const RESULT_TAGS: [&str; 2] = ["<tool_response>\n", "\n</tool_response>"];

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
pub(super) fn adapt_messages(format: &ChatRenderer, chat: &TextMessages) -> Vec<Message> {
    let (mut messages, calls) = (Vec::<Message>::new(), format.syntax.tool_calls);
    let mut names = HashMap::new();
    let mut kimi_ids = KimiIds::default();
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
        if *calls == KIMI {
            kimi_ids.rename(&mut message);
        }
        if !format.shows_calls && !message.tool_calls.is_empty() {
            let made = std::mem::take(&mut message.tool_calls);
            let made = made.iter().map(|call| (&*call.function.name, &*call.function.arguments));
            join(&mut message.text, "\n", &format.stand_ins.write_calls(made));
        }
        if !format.shows_results && message.role == "tool" {
            let mut result = Message::new(TextMessageRole::User, RESULT_TAGS[0]);
            merge(&mut result, "", &message);
            message = result.add_text(RESULT_TAGS[1]);
            if let Some(previous) = messages.last_mut().filter(|_| chat.messages[index - 1].role == "tool") {
                merge(previous, "\n", &message);
                continue;
            }
        }
        if !calls.allows_parallel_calls() && message.tool_calls.len() > 1 {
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
    if format.tool_listing != ToolListing::Variable && !chat.offered_tools().is_empty() {
        if !messages[0].is_instruction() {
            messages.insert(0, Message::new(TextMessageRole::System, ""));
        }
        if format.tool_listing == ToolListing::Described {
            join(&mut messages[0].text, "\n\n", &describe(chat.offered_tools(), format));
        }
    }
    if let Some(last) = messages.last_mut().filter(|_| chat.continue_final_message) {
        last.text += &format.stand_ins.end_of_message();
    }
    messages
}

/// The tools as one text, which is how a template takes them in a field of the system message.
pub(super) fn tools_field(tools: &[Tool]) -> String {
    Value::from_iter(tools.iter().map(|tool| tool.to_json()["function"].take())).to_string()
}

/// What stands in for the part of a template that lists the tools, and says how to call them.
fn describe(tools: &[Tool], format: &ChatRenderer) -> String {
    let list: Vec<_> = tools.iter().map(|tool| tool.to_json()["function"].to_string()).collect();
    // Small models copy a made-up name from the example, so it shows a real one.
    let first = tools[0].to_json();
    let names =
        first["function"]["parameters"]["properties"].as_object().into_iter().flat_map(|all| all.keys());
    let arguments: Vec<_> = names.take(2).map(|name| format!("{}: ...", json!(name))).collect();
    let example =
        format.stand_ins.write_calls([(&*tools[0].name, &*format!("{{{}}}", arguments.join(", ")))]);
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
    format!(
        "{:09x}",
        id.bytes().fold(0, |hash, byte| hanzo_engine_core::random::splitmix64(hash ^ u64::from(byte))) >> 28
    )
}

/// Kimi writes a call's id in the place of its name, and copies the form of the ids that it is shown. So OpenAI's
/// kind, which the engine gives too, becomes the kind that it was trained on: `functions.NAME:NUMBER`.
#[derive(Default)]
struct KimiIds {
    renamed: HashMap<String, String>,
    calls: usize,
}

impl KimiIds {
    fn rename(&mut self, message: &mut Message) {
        for call in &mut message.tool_calls {
            if call.id.starts_with("call_") {
                let id = format!("functions.{}:{}", call.function.name, self.calls);
                self.renamed.insert(std::mem::replace(&mut call.id, id.clone()), id);
            }
            self.calls += 1;
        }
        if let Some(id) = message.tool_call_id.as_ref().and_then(|id| self.renamed.get(id)) {
            message.tool_call_id = Some(id.clone());
        }
    }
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
        parts.push(json!({"type": Attachment::MODALITY_NAMES[attachment.modality_index()]}));
        done = at;
    }
    parts.extend((done < message.text.len() || parts.is_empty()).then(|| text(&message.text[done..])));
    parts.into()
}

pub(super) fn to_json(messages: &[Message], arguments: Arguments, always_parts: bool) -> Value {
    let call = |ToolCallResponse { id, function, .. }: &ToolCallResponse| {
        let arguments = match (arguments, serde_json::from_str(&replace_lone_surrogates(&function.arguments)))
        {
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
