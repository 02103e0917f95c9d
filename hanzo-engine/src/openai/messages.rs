//! Messages and tools, as OpenAI's clients write them.

use crate::{Message, TextMessageRole, Tool, ToolCallResponse, ToolChoice};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use super::set;
use super::{ApiError, ImageAccess};

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "a message with `role` and `content`")]
pub(super) struct ChatMessage {
    role: Role,
    /// Only an assistant's message may leave it out.
    content: Option<Content>,
    name: Option<String>,
    reasoning_content: Option<String>,
    /// Another name for `reasoning_content`.
    reasoning: Option<String>,
    tool_calls: Option<Vec<EarlierCall>>,
    tool_call_id: Option<String>,
}

#[derive(Clone, Copy, Deserialize, JsonSchema, PartialEq)]
#[serde(rename_all = "snake_case")]
enum Role {
    System,
    Developer,
    User,
    Assistant,
    #[serde(alias = "function")]
    Tool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "it must be a string, or a list of parts that each have a `type`")]
enum Content {
    Text(String),
    Parts(Vec<Part>),
}

#[derive(Deserialize, JsonSchema)]
struct Part {
    /// `text`, `image_url` or `refusal`.
    r#type: String,
    #[serde(alias = "refusal")]
    text: Option<String>,
    image_url: Option<ImageUrl>,
}

/// A `data:` URI or an HTTP URL.
#[derive(Deserialize, JsonSchema)]
#[serde(untagged)]
enum ImageUrl {
    Bare(String),
    Object { url: String },
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "a call with `id` and `function`")]
struct EarlierCall {
    id: Option<String>,
    function: EarlierFunction,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object with `name` and `arguments`")]
struct EarlierFunction {
    name: String,
    /// JSON text, or the object itself.
    #[serde(default)]
    arguments: Value,
}

impl ChatMessage {
    /// `index` is its place in the request, for errors.
    pub fn to_message(&self, index: usize, access: &ImageAccess) -> Result<Message, ApiError> {
        let invalid = |field: &str, reason: &str| {
            ApiError::invalid(&format!("messages[{index}].content{field}"), reason)
        };
        let role = match self.role {
            Role::System => TextMessageRole::System,
            Role::Developer => TextMessageRole::Custom("developer".into()),
            Role::User => TextMessageRole::User,
            Role::Assistant => TextMessageRole::Assistant,
            Role::Tool => TextMessageRole::Tool,
        };
        let calls = self.tool_calls.iter().flatten().map(|EarlierCall { id, function }| {
            let arguments = match &function.arguments {
                Value::String(text) => text.clone(),
                Value::Null => "{}".into(),
                value => value.to_string(),
            };
            ToolCallResponse::new(id.as_deref().unwrap_or_default(), &function.name, arguments)
        });
        let mut message = Message::new(role, "").with_tool_calls(calls.collect());
        message = match &self.content {
            Some(Content::Text(text)) => message.add_text(text),
            Some(Content::Parts(parts)) => {
                add_parts(message, parts, access).map_err(|(field, reason)| invalid(&field, &reason))?
            }
            None if matches!(self.role, Role::Assistant | Role::Tool) => message,
            None => return Err(invalid("", "it is required")),
        };
        message = set(message, self.name.as_ref(), Message::with_name);
        message = set(
            message,
            self.reasoning_content.as_ref().or(self.reasoning.as_ref()),
            Message::with_reasoning,
        );
        Ok(set(message, self.tool_call_id.as_ref(), Message::with_tool_call_id))
    }
}

/// Neighbouring texts get a line each. An error has the field at fault, and the reason.
fn add_parts(
    mut message: Message,
    parts: &[Part],
    access: &ImageAccess,
) -> Result<Message, (String, String)> {
    for (at, part) in parts.iter().enumerate() {
        let fault = |field: &str, reason: &str| (format!("[{at}].{field}"), reason.to_owned());
        message = match (part.r#type.as_str(), &part.text, &part.image_url) {
            ("text" | "refusal", Some(text), _) if at > 0 && parts[at - 1].r#type != "image_url" => {
                message.add_text("\n").add_text(text)
            }
            ("text" | "refusal", Some(text), _) => message.add_text(text),
            ("text" | "refusal", None, _) => return Err(fault("text", "it is required")),
            ("image_url", _, Some(ImageUrl::Bare(url) | ImageUrl::Object { url })) => {
                message.add_image(access.image(url).map_err(|reason| fault("image_url", reason))?)
            }
            ("image_url", _, None) => return Err(fault("image_url", "it is required")),
            (other, ..) => {
                return Err(fault("type", &format!("it must be `text` or `image_url`, not `{other:.50}`")));
            }
        };
    }
    Ok(message)
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "a tool with `type` and `function`")]
pub(super) struct ChatTool {
    #[expect(dead_code, reason = "reading it is the check")]
    r#type: Option<ToolType>,
    function: Function,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum ToolType {
    Function,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "a function with a `name`")]
struct Function {
    name: String,
    description: Option<String>,
    /// A JSON schema.
    parameters: Option<Value>,
    /// Hold the arguments to the schema even when `tool_choice` is `auto`.
    strict: Option<bool>,
}

impl ChatTool {
    pub fn to_tool(&self) -> Tool {
        let Function { name, description, parameters, strict } = &self.function;
        let tool = set(Tool::new(name), description.as_ref(), Tool::with_description);
        set(tool, parameters.clone(), Tool::with_parameters).with_strict(*strict == Some(true))
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(
    untagged,
    expecting = r#"it must be "auto", "none", "required" or {"type": "function", "function": {"name": ...}}"#
)]
pub(super) enum ChatToolChoice {
    Mode(Mode),
    Named { function: FunctionName },
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(super) enum Mode {
    Auto,
    None,
    Required,
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct FunctionName {
    name: String,
}

impl ChatToolChoice {
    pub fn to_choice(&self) -> ToolChoice {
        match self {
            Self::Mode(Mode::Auto) => ToolChoice::Auto,
            Self::Mode(Mode::None) => ToolChoice::None,
            Self::Mode(Mode::Required) => ToolChoice::Required,
            Self::Named { function } => ToolChoice::Named(function.name.clone()),
        }
    }
}
