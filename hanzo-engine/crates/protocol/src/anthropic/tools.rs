//! A request's tools.

use hanzo_engine_agent::{SEARCH_TOOL, WebSearchOptions};
use hanzo_engine_core::{Tool, ToolChoice};
use hanzo_engine_frontend::RequestBuilder;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use crate::openai::{ApiError, required, set};

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "a tool with a `name`")]
#[schemars(rename = "ToolDefinition")]
pub(super) struct Definition {
    /// `custom`, which is the default, or a version of `web_search`.
    r#type: Option<String>,
    name: Option<String>,
    description: Option<String>,
    input_schema: Option<Value>,
    /// The model is shown them as the schema's `examples`.
    input_examples: Option<Vec<Value>>,
    /// Hold the input to the schema even when the model is free not to call a tool.
    strict: Option<bool>,
    max_uses: Option<usize>,
    allowed_domains: Option<Vec<String>>,
    blocked_domains: Option<Vec<String>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object with a `type`")]
#[schemars(rename = "ToolUseChoice")]
pub(super) struct Choice {
    r#type: Mode,
    name: Option<String>,
    disable_parallel_tool_use: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(inline)]
enum Mode {
    Auto,
    Any,
    Tool,
    None,
}

pub(super) fn apply(
    mut chat: RequestBuilder,
    definitions: &[Definition],
    choice: Option<&Choice>,
) -> Result<RequestBuilder, ApiError> {
    let mut tools = Vec::new();
    for (index, definition) in definitions.iter().enumerate() {
        let place = format!("tools[{index}]");
        match definition.r#type.as_deref().unwrap_or("custom") {
            "custom" => tools.push(definition.to_tool(&place)?),
            kind if kind.starts_with(SEARCH_TOOL) => {
                chat = chat.with_web_search_options(definition.to_search())
            }
            kind => {
                let reason = format!(
                    "`{kind:.50}` is one of Anthropic's own tools; describe it with an `input_schema`"
                );
                return Err(ApiError::invalid(&format!("{place}.type"), reason));
            }
        }
    }
    let chat = chat.set_tools(tools);
    let Some(choice) = choice else { return Ok(chat) };
    Ok(chat.set_parallel_tool_calls(choice.disable_parallel_tool_use != Some(true)).set_tool_choice(
        match choice.r#type {
            Mode::Auto => ToolChoice::Auto,
            Mode::Any => ToolChoice::Required,
            Mode::Tool => ToolChoice::Named(required(choice.name.clone(), "tool_choice", "name")?),
            Mode::None => ToolChoice::None,
        },
    ))
}

impl Definition {
    fn to_tool(&self, place: &str) -> Result<Tool, ApiError> {
        let tool =
            Tool::new(required(self.name.as_ref(), place, "name")?).with_strict(self.strict == Some(true));
        let mut schema = self.input_schema.clone();
        if let (Some(Value::Object(schema)), Some(examples)) = (&mut schema, &self.input_examples) {
            schema.insert("examples".into(), examples.clone().into());
        }
        Ok(set(set(tool, self.description.as_ref(), Tool::with_description), schema, Tool::with_parameters))
    }

    fn to_search(&self) -> WebSearchOptions {
        set(WebSearchOptions::new(), self.max_uses, WebSearchOptions::with_max_searches)
            .with_allowed_domains(self.allowed_domains.clone().unwrap_or_default())
            .with_blocked_domains(self.blocked_domains.clone().unwrap_or_default())
    }
}
