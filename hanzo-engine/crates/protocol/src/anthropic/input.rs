//! Converts a request's system prompt and messages, with their content blocks, to a chat.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hanzo_engine_core::{Image, TextMessageRole, ToolCallResponse};
use hanzo_engine_frontend::RequestBuilder;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use crate::common::history::History;
use crate::common::{ApiError, MediaAccess, deserialize_at, required};

/// Claude Code begins its system prompt with such a line, and changes it in each request. The line is dropped, or the
/// prefix cache would never hit.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "a message with `role` and `content`")]
pub(super) struct InputMessage {
    role: Role,
    content: Content,
    /// With `next_user_message`, a system message is shown to the model only until the user's next one.
    clear_at: Option<String>,
}

#[derive(Deserialize, JsonSchema, PartialEq)]
#[schemars(rename = "MessagesRole")]
#[serde(rename_all = "snake_case")]
enum Role {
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

/// The union of the fields of all types of block. Each type requires some of them.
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
    messages: &[InputMessage],
    access: &MediaAccess,
) -> Result<RequestBuilder, ApiError> {
    let Some(last) = messages.last() else {
        return Err(ApiError::invalid("messages", "there must be at least one"));
    };
    let mut builder = ChatBuilder { history: History::default(), access };
    if let Some(content) = system {
        builder.add_content(content, &TextMessageRole::System, "system")?;
    }
    let last_user_index = messages.iter().rposition(|message| message.role == Role::User).unwrap_or(0);
    for (index, message) in messages.iter().enumerate() {
        let is_cleared = message.clear_at.as_deref() == Some("next_user_message") && index < last_user_index;
        let role = match message.role {
            Role::System if is_cleared => continue,
            Role::System => TextMessageRole::System,
            Role::User => TextMessageRole::User,
            Role::Assistant => TextMessageRole::Assistant,
        };
        builder.add_content(&message.content, &role, &format!("messages[{index}].content"))?;
    }
    let chat = builder.history.into_chat();
    // An assistant's message that ends with the result of one of the engine's tools has no text to continue.
    let ends_with_assistant = chat.input.messages.last().is_some_and(|message| message.role == "assistant");
    Ok(chat.continue_final_message(last.role == Role::Assistant && ends_with_assistant))
}

struct ChatBuilder<'a> {
    history: History,
    access: &'a MediaAccess,
}

impl ChatBuilder<'_> {
    fn add_content(&mut self, content: &Content, role: &TextMessageRole, path: &str) -> Result<(), ApiError> {
        match content {
            Content::Text(text) => self.add_text(text, role),
            Content::Blocks(blocks) => {
                for (index, block) in blocks.iter().enumerate() {
                    let path = format!("{path}[{index}]");
                    self.add_block(deserialize_at(&path, block.clone())?, role, &path)?;
                }
            }
        }
        Ok(())
    }

    fn add_text(&mut self, mut text: &str, role: &TextMessageRole) {
        if *role == TextMessageRole::System {
            if text.starts_with(BILLING_HEADER) {
                text = text.split_once('\n').map_or("", |(_, rest)| rest);
            }
            if text.is_empty() {
                return;
            }
        }
        self.history.continue_message(role);
        self.history.add_text(text);
    }

    fn add_block(&mut self, block: Block, role: &TextMessageRole, path: &str) -> Result<(), ApiError> {
        match &*block.r#type {
            "text" => self.add_text(&required(block.text, path, "text")?, role),
            "document" => self.add_document(&block, role, path)?,
            "image" => {
                let invalid_source = |reason| ApiError::invalid(&format!("{path}.source"), reason);
                let image = self.image(&block.source).map_err(invalid_source)?;
                self.history.continue_message(role);
                self.history.add_image(image);
            }
            "thinking" => self.history.add_reasoning(&required(block.thinking, path, "thinking")?),
            "redacted_thinking" => {}
            "tool_use" | "server_tool_use" | "mcp_tool_use" => {
                let id = required(block.id, path, "id")?;
                let name = required(block.name, path, "name")?;
                let input = required(block.input, path, "input")?;
                self.history.add_tool_call(ToolCallResponse::new(id, name, input));
            }
            "tool_result" | "mcp_tool_result" => {
                self.history.begin_tool_result(&required(block.tool_use_id, path, "tool_use_id")?);
                if block.is_error == Some(true) && block.r#type == "tool_result" {
                    self.history.add_text("Error:");
                }
                let path = format!("{path}.content");
                if let Some(content) = deserialize_at(&path, block.content)? {
                    self.add_content(&content, &TextMessageRole::Tool, &path)?;
                }
            }
            "web_search_tool_result" => {
                self.history.begin_tool_result(&required(block.tool_use_id, path, "tool_use_id")?);
                self.history.add_text(&search_output(&block.content).unwrap_or_default());
            }
            other => {
                let reason = format!("`{other:.50}` blocks are not supported");
                return Err(ApiError::invalid(&format!("{path}.type"), reason));
            }
        }
        Ok(())
    }

    /// Adds a document of plain text, after its title and its context.
    fn add_document(&mut self, block: &Block, role: &TextMessageRole, path: &str) -> Result<(), ApiError> {
        if block.citations["enabled"] == true {
            return Err(ApiError::unsupported(
                &format!("{path}.citations"),
                "documents are not cited; ask for quotes",
            ));
        }
        if block.source["type"] != "text" {
            return Err(ApiError::invalid(&format!("{path}.source"), "a document must be plain text"));
        }
        for heading in [&block.title, &block.context].into_iter().flatten() {
            self.add_text(heading, role);
        }
        self.add_text(required(block.source["data"].as_str(), path, "source.data")?, role);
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

/// What the model was shown of an earlier web search. The response put that, in base64, in the first result's
/// `encrypted_content`, which clients send back as it is.
fn search_output(results: &Value) -> Option<String> {
    let encoded = results[0]["encrypted_content"].as_str()?;
    String::from_utf8(BASE64_STANDARD.decode(encoded).ok()?).ok()
}
