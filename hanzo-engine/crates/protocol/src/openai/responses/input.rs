//! The items of a request's input, as a chat.

use hanzo_engine_core::{TextMessageRole, Tool, ToolCallResponse};
use hanzo_engine_frontend::RequestBuilder;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Offer, ResponseStore};
use crate::openai::history::History;
use crate::openai::{ApiError, MediaAccess, read, required};

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "it must be a string or a list of items")]
pub(super) enum Input {
    Text(String),
    /// Messages, reasoning, calls, their outputs, and references to stored items.
    Items(Vec<Value>),
}

/// The fields of every type of item.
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

impl Input {
    /// The memory that the stored items which it refers to would take.
    pub fn referenced_memory(&self, store: &ResponseStore) -> usize {
        let Self::Items(items) = self else { return 0 };
        items.iter().filter_map(referenced_id).map_while(|id| store.item_memory(id)).sum()
    }

    /// With the stored items in the place of references to them.
    pub fn into_items(input: Option<Self>, store: &ResponseStore) -> Result<Vec<Value>, ApiError> {
        let resolve = |(index, item): (usize, Value)| {
            let Some(id) = referenced_id(&item) else { return Ok(item) };
            let reason = "no stored response has that item; send the item itself";
            store.item(id).ok_or_else(|| ApiError::invalid(&format!("input[{index}].id"), reason))
        };
        match input {
            None => Ok(Vec::new()),
            Some(Self::Text(text)) => Ok(vec![json!({"role": "user", "content": text})]),
            Some(Self::Items(items)) => items.into_iter().enumerate().map(resolve).collect(),
        }
    }
}

/// The id in an item that is only a reference to a stored one.
fn referenced_id(item: &Value) -> Option<&str> {
    let is_bare = item["type"].is_null() && item["role"].is_null();
    item["id"].as_str().filter(|_| is_bare || item["type"] == "item_reference")
}

/// The first `inherited` of the items are from an earlier response.
pub(super) fn to_chat(
    instructions: Option<&str>,
    items: &[Value],
    inherited: usize,
    offer: &Offer,
    access: &MediaAccess,
) -> Result<RequestBuilder, ApiError> {
    if items.is_empty() {
        return Err(ApiError::invalid("input", "it is required"));
    }
    let mut reader = Reader { history: History::default(), offer, access };
    if let Some(text) = instructions.filter(|text| !text.is_empty()) {
        reader.history.begin(&TextMessageRole::System);
        reader.history.add_text(text);
    }
    for (index, item) in items.iter().enumerate() {
        let place =
            index.checked_sub(inherited).map_or("previous_response_id".into(), |own| format!("input[{own}]"));
        reader.add(item, &place)?;
    }
    Ok(reader.history.into_chat())
}

struct Reader<'a> {
    history: History,
    offer: &'a Offer,
    access: &'a MediaAccess,
}

impl Reader<'_> {
    fn add(&mut self, json: &Value, place: &str) -> Result<(), ApiError> {
        let item: Item = read(place, json)?;
        match item.r#type.as_deref().unwrap_or("message") {
            "message" => {
                match required(item.role, place, "role")? {
                    Role::System => self.history.begin(&TextMessageRole::System),
                    Role::Developer => self.history.begin(&TextMessageRole::Custom("developer".into())),
                    Role::User => self.history.begin(&TextMessageRole::User),
                    Role::Assistant => self.history.continue_as(&TextMessageRole::Assistant),
                }
                self.add_content(required(item.content, place, "content")?, &format!("{place}.content"))?;
            }
            "reasoning" => {
                let parts = match item.content {
                    Some(Content::Parts(parts)) if !parts.is_empty() => parts,
                    _ => item.summary.unwrap_or_default(),
                };
                parts.iter().flat_map(|part| &part.text).for_each(|text| self.history.add_reasoning(text));
            }
            kind @ ("function_call" | "custom_tool_call") => {
                let name = required(item.name, place, "name")?;
                let arguments = match kind {
                    "function_call" => item.arguments.unwrap_or_else(|| "{}".into()),
                    _ => json!({Tool::TEXT_ARGUMENT: required(item.input, place, "input")?}).to_string(),
                };
                let shown = self.offer.shown_name(item.namespace.as_deref(), &name);
                self.history.add_call(ToolCallResponse::new(
                    required(item.call_id, place, "call_id")?,
                    shown,
                    arguments,
                ));
            }
            "function_call_output" | "custom_tool_call_output" => {
                self.history.begin_result(&required(item.call_id, place, "call_id")?);
                self.add_content(required(item.output, place, "output")?, &format!("{place}.output"))?;
            }
            "mcp_call" => {
                let (id, name) = (required(item.id, place, "id")?, required(item.name, place, "name")?);
                self.history.add_call(ToolCallResponse::new(&id, name, item.arguments.unwrap_or_default()));
                self.history.begin_result(&id);
                item.output.map(|output| self.add_content(output, &format!("{place}.output"))).transpose()?;
            }
            // It does not have the pages that were read.
            "web_search_call" => {}
            other => {
                return Err(ApiError::invalid(
                    &format!("{place}.type"),
                    format!("`{other:.50}` items are not supported"),
                ));
            }
        }
        Ok(())
    }

    fn add_content(&mut self, content: Content, place: &str) -> Result<(), ApiError> {
        let parts = match content {
            Content::Text(text) => vec![Part { r#type: "text".into(), text: Some(text), image_url: None }],
            Content::Parts(parts) => parts,
        };
        for (index, part) in parts.into_iter().enumerate() {
            let place = format!("{place}[{index}]");
            match &*part.r#type {
                "input_text" | "output_text" | "text" | "refusal" => {
                    self.history.add_text(&required(part.text, &place, "text")?);
                }
                "input_image" => {
                    let image = self.access.image(&required(part.image_url, &place, "image_url")?);
                    self.history.add_image(
                        image.map_err(|reason| ApiError::invalid(&format!("{place}.image_url"), reason))?,
                    );
                }
                other => {
                    let reason =
                        format!("it must be `input_text`, `output_text` or `input_image`, not `{other:.50}`");
                    return Err(ApiError::invalid(&format!("{place}.type"), reason));
                }
            }
        }
        Ok(())
    }
}
