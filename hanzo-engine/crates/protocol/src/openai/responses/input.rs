//! Converts the items of a request's `input` to a chat.

use hanzo_engine_core::{Message, TextMessageRole, Tool, ToolCallResponse};
use hanzo_engine_frontend::RequestBuilder;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{ResponseStore, ToolSet};
use crate::common::history::History;
use crate::common::{ApiError, MediaAccess, deserialize_at, required};

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "it must be a string or a list of items")]
pub(super) enum ResponsesInput {
    Text(String),
    /// Messages, reasoning, calls, their outputs, and references to stored items.
    Items(Vec<Value>),
}

/// The union of the fields of all types of item. Each type requires some of them.
#[derive(Deserialize)]
#[serde(expecting = "an item with a `type` or a `role`")]
struct Item {
    r#type: Option<String>,
    id: Option<String>,
    role: Option<Role>,
    content: Option<Content>,
    summary: Option<Vec<Part>>,
    call_id: Option<String>,
    namespace: Option<String>,
    name: Option<String>,
    arguments: Option<String>,
    input: Option<String>,
    output: Option<Content>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Role {
    System,
    Developer,
    User,
    Assistant,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "it must be a string, or a list of parts that each have a `type`")]
enum Content {
    Text(String),
    Parts(Vec<Part>),
}

#[derive(Deserialize)]
struct Part {
    r#type: String,
    #[serde(alias = "refusal")]
    text: Option<String>,
    image_url: Option<String>,
}

impl ResponsesInput {
    /// The memory that the stored items which it refers to would take. A missing one fails the request, so ends the sum.
    pub fn referenced_memory(&self, store: &ResponseStore) -> usize {
        let Self::Items(items) = self else { return 0 };
        items.iter().filter_map(referenced_id).map_while(|id| store.item_memory(id)).sum()
    }

    /// The input as a list of items, with each reference replaced by the stored item that it names.
    pub fn into_items(self, store: &ResponseStore) -> Result<Vec<Value>, ApiError> {
        let mut items = match self {
            Self::Text(text) => return Ok(vec![json!({"role": "user", "content": text})]),
            Self::Items(items) => items,
        };
        for (index, item) in items.iter_mut().enumerate() {
            let Some(id) = referenced_id(item) else { continue };
            let reason = "no stored response has that item; send the item itself";
            *item = store.item(id).ok_or_else(|| ApiError::invalid(&format!("input[{index}].id"), reason))?;
        }
        Ok(items)
    }
}

/// The id in an item that is only a reference to a stored one.
fn referenced_id(item: &Value) -> Option<&str> {
    let is_bare = item["type"].is_null() && item["role"].is_null();
    if is_bare || item["type"] == "item_reference" { item["id"].as_str() } else { None }
}

/// Drops the reasoning from before the last user message, as `reasoning.context` asks with `current_turn`.
pub(super) fn drop_earlier_reasoning(messages: &mut [Message]) {
    let turn_start = messages.iter().rposition(|message| message.role == "user").unwrap_or(0);
    for message in &mut messages[..turn_start] {
        message.reasoning = None;
    }
}

/// Builds the chat. The first `num_inherited` items are from the previous response, and their errors name that field.
pub(super) fn to_chat(
    instructions: Option<&str>,
    items: &[Value],
    num_inherited: usize,
    tools: &ToolSet,
    access: &MediaAccess,
) -> Result<RequestBuilder, ApiError> {
    if items.is_empty() {
        return Err(ApiError::invalid("input", "it is required"));
    }
    let mut builder = ChatBuilder { history: History::default(), tools, access };
    if let Some(text) = instructions.filter(|text| !text.is_empty()) {
        builder.history.begin_message(&TextMessageRole::System);
        builder.history.add_text(text);
    }
    for (index, item) in items.iter().enumerate() {
        let path = match index.checked_sub(num_inherited) {
            Some(input_index) => format!("input[{input_index}]"),
            None => "previous_response_id".into(),
        };
        builder.add_item(deserialize_at(&path, item.clone())?, &path)?;
    }
    Ok(builder.history.into_chat())
}

struct ChatBuilder<'a> {
    history: History,
    tools: &'a ToolSet,
    access: &'a MediaAccess,
}

impl ChatBuilder<'_> {
    fn add_item(&mut self, item: Item, path: &str) -> Result<(), ApiError> {
        match item.r#type.as_deref().unwrap_or("message") {
            "message" => {
                match required(item.role, path, "role")? {
                    Role::System => self.history.begin_message(&TextMessageRole::System),
                    Role::Developer => {
                        self.history.begin_message(&TextMessageRole::Custom("developer".into()))
                    }
                    Role::User => self.history.begin_message(&TextMessageRole::User),
                    Role::Assistant => self.history.continue_message(&TextMessageRole::Assistant),
                }
                self.add_content(required(item.content, path, "content")?, &format!("{path}.content"))?;
            }
            "reasoning" => {
                let parts = match item.content {
                    Some(Content::Parts(parts)) if !parts.is_empty() => parts,
                    _ => item.summary.unwrap_or_default(),
                };
                for text in parts.iter().filter_map(|part| part.text.as_deref()) {
                    self.history.add_reasoning(text);
                }
            }
            kind @ ("function_call" | "custom_tool_call") => {
                let name = required(item.name, path, "name")?;
                let arguments = match kind {
                    "function_call" => item.arguments.unwrap_or_else(|| "{}".into()),
                    _ => json!({Tool::TEXT_ARGUMENT: required(item.input, path, "input")?}).to_string(),
                };
                let call_id = required(item.call_id, path, "call_id")?;
                let name = self.tools.name_for_model(item.namespace.as_deref(), &name);
                self.history.add_tool_call(ToolCallResponse::new(call_id, name, arguments));
            }
            "function_call_output" | "custom_tool_call_output" => {
                self.history.begin_tool_result(&required(item.call_id, path, "call_id")?);
                self.add_content(required(item.output, path, "output")?, &format!("{path}.output"))?;
            }
            "mcp_call" => {
                let id = required(item.id, path, "id")?;
                let name = required(item.name, path, "name")?;
                self.history.add_tool_call(ToolCallResponse::new(
                    &id,
                    name,
                    item.arguments.unwrap_or_default(),
                ));
                self.history.begin_tool_result(&id);
                if let Some(output) = item.output {
                    self.add_content(output, &format!("{path}.output"))?;
                }
            }
            // This item lacks the pages that the search found, so there is nothing to show the model.
            "web_search_call" => {}
            other => {
                return Err(ApiError::invalid(
                    &format!("{path}.type"),
                    format!("`{other:.50}` items are not supported"),
                ));
            }
        }
        Ok(())
    }

    fn add_content(&mut self, content: Content, path: &str) -> Result<(), ApiError> {
        let parts = match content {
            Content::Text(text) => vec![Part { r#type: "text".into(), text: Some(text), image_url: None }],
            Content::Parts(parts) => parts,
        };
        for (index, part) in parts.into_iter().enumerate() {
            let path = format!("{path}[{index}]");
            match &*part.r#type {
                "input_text" | "output_text" | "text" | "refusal" => {
                    self.history.add_text(&required(part.text, &path, "text")?);
                }
                "input_image" => {
                    let url = required(part.image_url, &path, "image_url")?;
                    let invalid_url = |reason| ApiError::invalid(&format!("{path}.image_url"), reason);
                    self.history.add_image(self.access.image(&url).map_err(invalid_url)?);
                }
                other => {
                    let reason =
                        format!("it must be `input_text`, `output_text` or `input_image`, not `{other:.50}`");
                    return Err(ApiError::invalid(&format!("{path}.type"), reason));
                }
            }
        }
        Ok(())
    }
}
