//! Messages and tools, as OpenAI's clients write them.

use hanzo_engine_core::{AudioInput, Message, TextMessageRole, Tool, ToolCallResponse, ToolChoice};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use crate::common::{ApiError, MediaAccess, required, set_optional};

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
    tool_calls: Option<Vec<MessageToolCall>>,
    tool_call_id: Option<String>,
    /// OpenAI's deprecated form of `tool_calls`, with one call and no id.
    #[schemars(skip)]
    function_call: Option<MessageFunctionCall>,
    /// How Mistral's and DeepSeek's clients ask for a message to be continued. It is read only to be refused.
    #[schemars(skip)]
    prefix: Option<bool>,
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
    /// `text`, `image_url`, `input_audio`, `audio_url` or `refusal`.
    r#type: String,
    #[serde(alias = "refusal")]
    text: Option<String>,
    image_url: Option<Url>,
    input_audio: Option<InputAudio>,
    audio_url: Option<Url>,
}

/// Its `format` is not needed, since a file shows its own.
#[derive(Deserialize, JsonSchema)]
struct InputAudio {
    /// A file in base64.
    data: String,
}

/// A `data:` URI or an HTTP URL.
#[derive(Deserialize, JsonSchema)]
#[serde(untagged)]
enum Url {
    Bare(String),
    Object { url: String },
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "a call with `id` and `function`")]
struct MessageToolCall {
    id: Option<String>,
    function: MessageFunctionCall,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object with `name` and `arguments`")]
struct MessageFunctionCall {
    name: String,
    /// JSON text, or the object itself.
    #[serde(default)]
    arguments: Value,
}

impl ChatMessage {
    /// `index` is the message's position in the request, for errors.
    pub fn to_message(&self, index: usize, access: &MediaAccess) -> Result<Message, ApiError> {
        let path = format!("messages[{index}]");
        if self.prefix == Some(true) {
            return Err(ApiError::unsupported(&format!("{path}.prefix"), "use `continue_final_message`"));
        }
        let role = match self.role {
            Role::System => TextMessageRole::System,
            Role::Developer => TextMessageRole::Custom("developer".into()),
            Role::User => TextMessageRole::User,
            Role::Assistant => TextMessageRole::Assistant,
            Role::Tool => TextMessageRole::Tool,
        };
        let mut message = Message::new(role, "").with_tool_calls(self.to_tool_calls());
        match &self.content {
            Some(Content::Text(text)) => message = message.add_text(text),
            Some(Content::Parts(parts)) => message = add_parts(message, parts, &path, access)?,
            None if matches!(self.role, Role::Assistant | Role::Tool) => {}
            None => return Err(ApiError::invalid(&format!("{path}.content"), "it is required")),
        }
        let reasoning = self.reasoning_content.as_ref().or(self.reasoning.as_ref());
        message = set_optional(message, reasoning, Message::with_reasoning);
        message = set_optional(message, self.name.as_ref(), Message::with_name);
        Ok(set_optional(message, self.tool_call_id.as_ref(), Message::with_tool_call_id))
    }

    fn to_tool_calls(&self) -> Vec<ToolCallResponse> {
        let mut calls = Vec::new();
        for call in self.tool_calls.iter().flatten() {
            calls.push(call.function.to_tool_call(call.id.as_deref().unwrap_or_default()));
        }
        if let Some(function) = &self.function_call {
            calls.push(function.to_tool_call(""));
        }
        calls
    }
}

impl MessageFunctionCall {
    fn to_tool_call(&self, id: &str) -> ToolCallResponse {
        let arguments = match &self.arguments {
            Value::String(json) => json.clone(),
            Value::Null => "{}".into(),
            value => value.to_string(),
        };
        ToolCallResponse::new(id, &self.name, arguments)
    }
}

impl Url {
    fn as_str(&self) -> &str {
        let (Self::Bare(url) | Self::Object { url }) = self;
        url
    }
}

/// Appends the content parts of the message at `message_path`. A text that follows a text starts a new line.
fn add_parts(
    mut message: Message,
    parts: &[Part],
    message_path: &str,
    access: &MediaAccess,
) -> Result<Message, ApiError> {
    let mut follows_text = false;
    for (index, part) in parts.iter().enumerate() {
        let path = format!("{message_path}.content[{index}]");
        let invalid = |field: &str, reason: &str| ApiError::invalid(&format!("{path}.{field}"), reason);
        let is_text = matches!(&*part.r#type, "text" | "refusal");
        message = match &*part.r#type {
            _ if is_text => {
                let text = required(part.text.as_ref(), &path, "text")?;
                message.add_text(if follows_text { "\n" } else { "" }).add_text(text)
            }
            "image_url" => {
                let url = required(part.image_url.as_ref(), &path, "image_url")?;
                let image = access.image(url.as_str()).map_err(|reason| invalid("image_url", reason))?;
                message.add_image(image)
            }
            "audio_url" => {
                let url = required(part.audio_url.as_ref(), &path, "audio_url")?;
                let audio = access.audio(url.as_str()).map_err(|reason| invalid("audio_url", reason))?;
                message.add_audio(audio)
            }
            "input_audio" => {
                let InputAudio { data } = required(part.input_audio.as_ref(), &path, "input_audio")?;
                let scheme = if data.starts_with("data:") { "" } else { "data:;base64," };
                message.add_audio(AudioInput::from_public_url(format!("{scheme}{data}")))
            }
            other => {
                let kinds = "`text`, `image_url`, `input_audio` or `audio_url`";
                return Err(invalid("type", &format!("it must be {kinds}, not `{other:.50}`")));
            }
        };
        follows_text = is_text;
    }
    Ok(message)
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "a tool with `type` and `function`")]
pub(crate) struct ChatTool {
    #[expect(dead_code, reason = "deserializing it refuses the other types of tool")]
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
        let mut tool = Tool::new(name).with_strict(*strict == Some(true));
        tool = set_optional(tool, description.as_ref(), Tool::with_description);
        set_optional(tool, parameters.clone(), Tool::with_parameters)
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(
    untagged,
    expecting = r#"it must be "auto", "none", "required" or {"type": "function", "function": {"name": ...}}"#
)]
pub(super) enum ChatToolChoice {
    Mode(ToolChoiceMode),
    Named { function: FunctionName },
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(super) enum ToolChoiceMode {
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
            Self::Mode(ToolChoiceMode::Auto) => ToolChoice::Auto,
            Self::Mode(ToolChoiceMode::None) => ToolChoice::None,
            Self::Mode(ToolChoiceMode::Required) => ToolChoice::Required,
            Self::Named { function } => ToolChoice::Named(function.name.clone()),
        }
    }
}
