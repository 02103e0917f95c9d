//! Converts a request's `tools` and `tool_choice` to the library's.

use hanzo_engine_agent::{SEARCH_TOOL, WebSearchOptions};
use hanzo_engine_core::{Tool, ToolChoice};
use hanzo_engine_frontend::RequestBuilder;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use crate::common::{ApiError, required, set_optional};

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "a tool with a `name`")]
pub(super) struct ToolDefinition {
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
pub(super) struct ToolUseChoice {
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

/// Gives `chat` the client's tools, web search if one of them asks for it, and the choice among them.
pub(super) fn apply(
    mut chat: RequestBuilder,
    definitions: &[ToolDefinition],
    choice: Option<&ToolUseChoice>,
) -> Result<RequestBuilder, ApiError> {
    let mut tools = Vec::new();
    for (index, definition) in definitions.iter().enumerate() {
        let path = format!("tools[{index}]");
        match definition.r#type.as_deref().unwrap_or("custom") {
            "custom" => tools.push(definition.to_tool(&path)?),
            kind if kind.starts_with(SEARCH_TOOL) => {
                chat = chat.with_web_search_options(definition.to_search_options())
            }
            kind => {
                let reason = format!(
                    "`{kind:.50}` is one of Anthropic's own tools; describe it with an `input_schema`"
                );
                return Err(ApiError::invalid(&format!("{path}.type"), reason));
            }
        }
    }
    let chat = chat.set_tools(tools);
    let Some(choice) = choice else { return Ok(chat) };
    let tool_choice = match choice.r#type {
        Mode::Auto => ToolChoice::Auto,
        Mode::Any => ToolChoice::Required,
        Mode::Tool => ToolChoice::Named(required(choice.name.clone(), "tool_choice", "name")?),
        Mode::None => ToolChoice::None,
    };
    let allows_parallel_calls = choice.disable_parallel_tool_use != Some(true);
    Ok(chat.set_tool_choice(tool_choice).set_parallel_tool_calls(allows_parallel_calls))
}

impl ToolDefinition {
    fn to_tool(&self, path: &str) -> Result<Tool, ApiError> {
        let name = required(self.name.as_ref(), path, "name")?;
        let mut schema = self.input_schema.clone();
        if let (Some(Value::Object(schema)), Some(examples)) = (&mut schema, &self.input_examples) {
            schema.insert("examples".into(), examples.clone().into());
        }
        let mut tool = Tool::new(name).with_strict(self.strict == Some(true));
        tool = set_optional(tool, self.description.as_ref(), Tool::with_description);
        Ok(set_optional(tool, schema, Tool::with_parameters))
    }

    fn to_search_options(&self) -> WebSearchOptions {
        set_optional(WebSearchOptions::new(), self.max_uses, WebSearchOptions::with_max_searches)
            .with_allowed_domains(self.allowed_domains.clone().unwrap_or_default())
            .with_blocked_domains(self.blocked_domains.clone().unwrap_or_default())
    }
}
