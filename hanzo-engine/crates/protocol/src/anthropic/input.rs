//! A request's messages, as a chat.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hanzo_engine_core::{Image, TextMessageRole, ToolCallResponse};
use hanzo_engine_frontend::RequestBuilder;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use crate::openai::history::History;
use crate::openai::{ApiError, MediaAccess, read, required};

/// Claude Code begins its system prompt with such a block, and changes it each time, so that no prefix would be reused.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "a message with `role` and `content`")]
pub(super) struct Turn {
    role: Speaker,
    content: Content,
}

#[derive(Deserialize, JsonSchema, PartialEq)]
#[serde(rename_all = "snake_case")]
enum Speaker {
    #[serde(alias = "developer")]
    System,
    User,
    Assistant,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "it must be a string or a list of blocks")]
#[schemars(rename = "Blocks")]
pub(super) enum Content {
    Text(String),
    /// Of the types `text`, `image`, `document` (as text), `thinking`, `tool_use` and `tool_result`.
    Blocks(Vec<Value>),
}

/// The fields of every type of block.
#[derive(Deserialize)]
#[serde(expecting = "a block with a `type`")]
struct Block {
    r#type: String,
    text: Option<String>,
    thinking: Option<String>,
    #[serde(default)]
    source: Value,
    id: Option<String>,
    name: Option<String>,
    input: Option<Value>,
    tool_use_id: Option<String>,
    #[serde(default)]
    content: Value,
    is_error: Option<bool>,
    title: Option<String>,
    context: Option<String>,
    #[serde(default)]
    citations: Value,
}

pub(super) fn to_chat(
    system: Option<&Content>,
    turns: &[Turn],
    access: &MediaAccess,
) -> Result<RequestBuilder, ApiError> {
    let Some(last) = turns.last() else {
        return Err(ApiError::invalid("messages", "there must be at least one"));
    };
    let mut reader = Reader { history: History::default(), access };
    system.map(|content| reader.add(content, &TextMessageRole::System, "system")).transpose()?;
    for (index, Turn { role, content }) in turns.iter().enumerate() {
        let role = match role {
            Speaker::System => TextMessageRole::System,
            Speaker::User => TextMessageRole::User,
            Speaker::Assistant => TextMessageRole::Assistant,
        };
        reader.add(content, &role, &format!("messages[{index}].content"))?;
    }
    let chat = reader.history.into_chat();
    // An assistant's message that ends with the result of one of the engine's tools has no text to continue.
    let ends_with_assistant = chat.input.messages.last().is_some_and(|message| message.role == "assistant");
    Ok(chat.continue_final_message(last.role == Speaker::Assistant && ends_with_assistant))
}

struct Reader<'a> {
    history: History,
    access: &'a MediaAccess,
}

impl Reader<'_> {
    fn add(&mut self, content: &Content, role: &TextMessageRole, place: &str) -> Result<(), ApiError> {
        match content {
            Content::Text(text) => self.add_text(text, role),
            Content::Blocks(blocks) => {
                for (index, block) in blocks.iter().enumerate() {
                    let place = format!("{place}[{index}]");
                    self.add_block(read(&place, block)?, role, &place)?;
                }
            }
        }
        Ok(())
    }

    fn add_text(&mut self, text: &str, role: &TextMessageRole) {
        let text = match *role == TextMessageRole::System && text.starts_with(BILLING_HEADER) {
            true => text.split_once('\n').map_or("", |(_, rest)| rest),
            false => text,
        };
        if !text.is_empty() || *role != TextMessageRole::System {
            self.history.continue_as(role);
            self.history.add_text(text);
        }
    }

    fn add_block(&mut self, block: Block, role: &TextMessageRole, place: &str) -> Result<(), ApiError> {
        match &*block.r#type {
            "text" => self.add_text(&required(block.text, place, "text")?, role),
            "document" if block.citations["enabled"] == true => {
                let error = ApiError::invalid(
                    &format!("{place}.citations"),
                    "documents are not cited; ask for quotes",
                );
                return Err(error.with_code("unsupported_parameter"));
            }
            "document" if block.source["type"] == "text" => {
                for heading in [&block.title, &block.context].into_iter().flatten() {
                    self.add_text(heading, role);
                }
                self.add_text(required(block.source["data"].as_str(), place, "source.data")?, role);
            }
            "image" => {
                let image = self.image(&block.source);
                self.history.continue_as(role);
                self.history.add_image(
                    image.map_err(|reason| ApiError::invalid(&format!("{place}.source"), reason))?,
                );
            }
            "thinking" => self.history.add_reasoning(&required(block.thinking, place, "thinking")?),
            "redacted_thinking" => {}
            "tool_use" | "server_tool_use" | "mcp_tool_use" => {
                let (id, name) = (required(block.id, place, "id")?, required(block.name, place, "name")?);
                self.history.add_call(ToolCallResponse::new(
                    id,
                    name,
                    required(block.input, place, "input")?,
                ));
            }
            "tool_result" | "mcp_tool_result" => {
                self.history.begin_result(&required(block.tool_use_id, place, "tool_use_id")?);
                if block.is_error == Some(true) && block.r#type == "tool_result" {
                    self.history.add_text("Error:");
                }
                let place = format!("{place}.content");
                if let Some(content) = read(&place, &block.content)? {
                    self.add(&content, &TextMessageRole::Tool, &place)?;
                }
            }
            "web_search_tool_result" => {
                self.history.begin_result(&required(block.tool_use_id, place, "tool_use_id")?);
                let sealed = block.content[0]["encrypted_content"].as_str().unwrap_or_default();
                let quotes =
                    BASE64_STANDARD.decode(sealed).ok().and_then(|bytes| String::from_utf8(bytes).ok());
                self.history.add_text(&quotes.unwrap_or_default());
            }
            "document" => {
                return Err(ApiError::invalid(&format!("{place}.source"), "a document must be plain text"));
            }
            other => {
                return Err(ApiError::invalid(
                    &format!("{place}.type"),
                    format!("`{other:.50}` blocks are not supported"),
                ));
            }
        }
        Ok(())
    }

    fn image(&self, source: &Value) -> Result<Image, &'static str> {
        match (source["type"].as_str(), source["data"].as_str(), source["url"].as_str()) {
            (Some("base64"), Some(data), _) => self.access.image(&format!("data:;base64,{data}")),
            (Some("url"), _, Some(url)) => self.access.image(url),
            _ => Err("it must be of the type `base64`, with `data`, or of the type `url`"),
        }
    }
}
