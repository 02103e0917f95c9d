//! Rewrites a chat's messages into the subset that its template supports.

use std::collections::HashMap;

use hanzo_engine_core::random::splitmix64;
use hanzo_engine_core::{Message, TextMessageRole, TextMessages, Tool};
use serde_json::json;

use super::ChatRenderer;
use super::message_json::function_json;
use super::probe::{CallIds, ToolListing};
use super::stand_in::StandIns;
use crate::tool_parser::{FALLBACK, ToolCallFormat};

/// The Hermes format's tags around a tool's result, for a template that has no turn for one.
const RESULT_START: &str = "<tool_response>\n";
const RESULT_END: &str = "\n</tool_response>";

/// The chat's messages, with whatever the template does not support written out as text.
pub(super) fn adapt_messages(renderer: &ChatRenderer, chat: &TextMessages) -> Vec<Message> {
    let support = &renderer.support;
    let format = renderer.syntax.tool_calls.as_ref().unwrap_or(&FALLBACK);
    let mut messages = chat.messages.clone();

    if !support.knows_developer_role {
        for message in messages.iter_mut().filter(|message| message.role == "developer") {
            message.role = "system".into();
        }
    }
    name_tool_results(&mut messages);
    match support.call_ids {
        CallIds::Any => {}
        CallIds::NineCharacters => use_mistral_call_ids(&mut messages),
        CallIds::NameAndNumber => use_kimi_call_ids(&mut messages),
    }
    if !support.shows_calls {
        write_calls_as_text(&mut messages, format, &renderer.stand_ins);
    }
    if !support.shows_results {
        messages = results_as_user_turns(messages);
    }
    if !format.allows_parallel_calls() {
        messages = one_call_per_turn(messages);
    }
    if support.needs_reasoning {
        for message in messages.iter_mut().filter(|message| message.role == "assistant") {
            message.reasoning.get_or_insert_default();
        }
    }

    let tools = chat.offered_tools();
    if support.tool_listing != ToolListing::Variable && !tools.is_empty() {
        if !messages[0].is_instruction() {
            messages.insert(0, Message::new(TextMessageRole::System, ""));
        }
        if support.tool_listing == ToolListing::SystemText {
            append_text(&mut messages[0].text, "\n\n", &describe_tools(tools, format, &renderer.stand_ins));
        }
    }
    if chat.continue_final_message
        && let Some(last) = messages.last_mut()
    {
        last.text += &renderer.stand_ins.end_of_message();
    }
    messages
}

/// Gives each result the name of its tool, which some templates show and most clients leave out.
fn name_tool_results(messages: &mut [Message]) {
    let mut names_by_id = HashMap::new();
    for message in messages {
        for call in &message.tool_calls {
            names_by_id.insert(call.id.clone(), call.function.name.clone());
        }
        if message.name.is_none()
            && let Some(id) = &message.tool_call_id
        {
            message.name = names_by_id.get(id).cloned();
        }
    }
}

/// Mistral's templates refuse any id that is not nine letters and digits, so other ids are hashed to that.
fn use_mistral_call_ids(messages: &mut [Message]) {
    for message in messages {
        for id in message.tool_calls.iter_mut().map(|call| &mut call.id).chain(&mut message.tool_call_id) {
            if id.len() != 9 || !id.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
                let hash = id.bytes().fold(0, |hash, byte| splitmix64(hash ^ u64::from(byte)));
                *id = format!("{:09x}", hash >> 28);
            }
        }
    }
}

/// Kimi writes a call's id in the place of its name, and copies the form of the ids that it is shown. So ids in
/// OpenAI's form, which the engine gives too, take the form that it was trained on: `functions.NAME:NUMBER`.
fn use_kimi_call_ids(messages: &mut [Message]) {
    let mut new_ids = HashMap::new();
    let mut call_number = 0;
    for message in messages {
        for call in &mut message.tool_calls {
            if call.id.starts_with("call_") {
                let new_id = format!("functions.{}:{call_number}", call.function.name);
                let old_id = std::mem::replace(&mut call.id, new_id.clone());
                new_ids.insert(old_id, new_id);
            }
            call_number += 1;
        }
        if let Some(id) = &mut message.tool_call_id
            && let Some(new_id) = new_ids.get(id)
        {
            id.clone_from(new_id);
        }
    }
}

fn write_calls_as_text(messages: &mut [Message], format: &ToolCallFormat, stand_ins: &StandIns) {
    for message in messages.iter_mut().filter(|message| !message.tool_calls.is_empty()) {
        let calls = std::mem::take(&mut message.tool_calls);
        let calls: Vec<_> =
            calls.iter().map(|call| (&*call.function.name, &*call.function.arguments)).collect();
        append_text(&mut message.text, "\n", &stand_ins.write_calls(format, &calls));
    }
}

/// Turns each run of tool results into one user turn.
fn results_as_user_turns(messages: Vec<Message>) -> Vec<Message> {
    let mut turns = Vec::new();
    let mut follows_result = false;
    for message in messages {
        if message.role != "tool" {
            follows_result = false;
            turns.push(message);
            continue;
        }
        let mut result = Message::new(TextMessageRole::User, RESULT_START);
        append_message(&mut result, "", &message);
        let result = result.add_text(RESULT_END);
        match turns.last_mut() {
            Some(previous) if follows_result => append_message(previous, "\n", &result),
            _ => turns.push(result),
        }
        follows_result = true;
    }
    turns
}

/// Gives each call after a turn's first a turn of its own.
fn one_call_per_turn(messages: Vec<Message>) -> Vec<Message> {
    let mut turns = Vec::new();
    for mut message in messages {
        let later_calls = message.tool_calls.split_off(message.tool_calls.len().min(1));
        turns.push(message);
        for call in later_calls {
            turns.push(Message::new(TextMessageRole::Assistant, "").with_tool_calls(vec![call]));
        }
    }
    turns
}

/// The text that gives a model its tools when its template cannot: their list, and the syntax of a call.
///
/// These are words that the user did not write, so they give no advice on whether or when to call a tool.
fn describe_tools(tools: &[Tool], format: &ToolCallFormat, stand_ins: &StandIns) -> String {
    let functions: Vec<_> = tools.iter().map(|tool| function_json(tool).to_string()).collect();

    // The example uses real names, since small models copy a made-up one.
    let first = function_json(&tools[0]);
    let parameter_names =
        first["parameters"]["properties"].as_object().into_iter().flat_map(|map| map.keys());
    // Arguments that are not JSON are spelt from JSON, so theirs must be valid.
    let value = if format.has_json_arguments() { "..." } else { r#""...""# };
    let arguments: Vec<_> = parameter_names.take(2).map(|name| format!("{}: {value}", json!(name))).collect();
    let arguments = format!("{{{}}}", arguments.join(", "));
    let example = stand_ins.write_calls(format, &[(tools[0].name.as_str(), arguments.as_str())]);

    format!(
        "You can call these functions:\n{}\n\nA call is written like this:\n{example}",
        functions.join("\n")
    )
}

/// Where a template allows system messages.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum SystemTurns {
    AsGiven,
    /// Only one, at the start.
    OneLeading,
    None,
}

impl SystemTurns {
    /// Turns the system messages that have no place into user messages, and merges neighbours of the same role,
    /// since such templates also demand that roles alternate.
    pub fn arrange(self, messages: &[Message]) -> Vec<Message> {
        let system_count = match self {
            Self::AsGiven => return messages.to_vec(),
            Self::OneLeading => messages.iter().take_while(|message| message.is_instruction()).count(),
            Self::None => 0,
        };
        let mut arranged = Vec::<Message>::new();
        for (index, mut message) in messages.iter().cloned().enumerate() {
            if message.is_instruction() {
                let role = if index < system_count { "system" } else { "user" };
                message.role = role.into();
            }
            if let Some(previous) = arranged.last_mut()
                && previous.role == message.role
                && message.role != "tool"
                && previous.tool_calls.is_empty()
            {
                append_message(previous, "\n\n", &message);
                previous.tool_calls = message.tool_calls;
            } else {
                arranged.push(message);
            }
        }
        arranged
    }
}

/// Appends `more`, with `separator` before it if both have text.
fn append_text(text: &mut String, separator: &str, more: &str) {
    if !text.is_empty() && !more.is_empty() {
        *text += separator;
    }
    *text += more;
}

/// Appends the text and the attachments of `more`.
fn append_message(message: &mut Message, separator: &str, more: &Message) {
    append_text(&mut message.text, separator, &more.text);
    let shift = message.text.len() - more.text.len();
    for (offset, attachment) in &more.attachments {
        message.attachments.push((offset + shift, attachment.clone()));
    }
}
