//! Messages and tools, as OpenAI's clients write them.

use hanzo_engine_core::{AudioInput, Message, TextMessageRole, Tool, ToolCallResponse, ToolChoice};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use super::{ApiError, MediaAccess, set};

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
    /// The form of a call from before `tool_calls`.
    #[schemars(skip)]
    function_call: Option<EarlierFunction>,
    /// How Mistral and DeepSeek ask for a message to be continued.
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
    pub fn to_message(&self, index: usize, access: &MediaAccess) -> Result<Message, ApiError> {
        let invalid = |field: &str, reason: &str| {
            ApiError::invalid(&format!("messages[{index}].content{field}"), reason)
        };
        if self.prefix == Some(true) {
            let error =
                ApiError::invalid(&format!("messages[{index}].prefix"), "use `continue_final_message`");
            return Err(error.with_code("unsupported_parameter"));
        }
        let role = match self.role {
            Role::System => TextMessageRole::System,
            Role::Developer => TextMessageRole::Custom("developer".into()),
            Role::User => TextMessageRole::User,
            Role::Assistant => TextMessageRole::Assistant,
            Role::Tool => TextMessageRole::Tool,
        };
        let calls = self.tool_calls.iter().flatten().map(|call| (call.id.as_deref(), &call.function));
        let calls = calls.chain(self.function_call.iter().map(|function| (None, function)));
        let calls = calls.map(|(id, function)| {
            let arguments = match &function.arguments {
                Value::String(text) => text.clone(),
                Value::Null => "{}".into(),
                value => value.to_string(),
            };
            ToolCallResponse::new(id.unwrap_or_default(), &function.name, arguments)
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
    access: &MediaAccess,
) -> Result<Message, (String, String)> {
    for (at, part) in parts.iter().enumerate() {
        let fault = |field: &str, reason: &str| (format!("[{at}].{field}"), reason.to_owned());
        let missing = |field: &str| fault(field, "it is required");
        message = match part.r#type.as_str() {
            "text" | "refusal" => {
                let follows_text = at > 0 && matches!(&*parts[at - 1].r#type, "text" | "refusal");
                let text = part.text.as_ref().ok_or_else(|| missing("text"))?;
                message.add_text(if follows_text { "\n" } else { "" }).add_text(text)
            }
            field @ "image_url" => {
                let (Url::Bare(url) | Url::Object { url }) =
                    part.image_url.as_ref().ok_or_else(|| missing(field))?;
                message.add_image(access.image(url).map_err(|reason| fault(field, reason))?)
            }
            field @ "audio_url" => {
                let (Url::Bare(url) | Url::Object { url }) =
                    part.audio_url.as_ref().ok_or_else(|| missing(field))?;
                message.add_audio(access.audio(url).map_err(|reason| fault(field, reason))?)
            }
            field @ "input_audio" => {
                let InputAudio { data } = part.input_audio.as_ref().ok_or_else(|| missing(field))?;
                let scheme = if data.starts_with("data:") { "" } else { "data:;base64," };
                message.add_audio(AudioInput::from_public_url(format!("{scheme}{data}")))
            }
            other => {
                let kinds = "`text`, `image_url`, `input_audio` or `audio_url`";
                return Err(fault("type", &format!("it must be {kinds}, not `{other:.50}`")));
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
