//! Converts a request's tools to plain functions, which is all that chat templates know, and names their calls back.
//!
//! A `namespace` is flattened into the functions that it holds. A `custom` tool, which takes free text, becomes a
//! function with one string argument.

use std::collections::HashMap;

use hanzo_engine_agent::{SEARCH_TOOL, WebSearchOptions};
use hanzo_engine_core::{Constraint, Tool, ToolChoice};
use hanzo_engine_frontend::RequestBuilder;
use serde::Deserialize;
use serde_json::Value;

use crate::common::{ApiError, deserialize_at, required, set_optional};
use crate::openai::search::SearchFields;

/// The tools of one request.
#[derive(Default)]
pub(super) struct ToolSet {
    functions: Vec<Function>,
    choice: ToolChoice,
    pub web_search: Option<WebSearchOptions>,
}

/// A function under the client's name for it, with the tool that the model is shown.
pub(super) struct Function {
    pub namespace: Option<String>,
    pub name: String,
    /// Whether it takes free text, which the model gives as the argument `input`.
    pub is_custom: bool,
    tool: Tool,
}

/// The union of the fields of all types of tool. Each type requires some of them.
#[derive(Deserialize)]
#[serde(expecting = "a tool with a `type`")]
struct ToolDefinition {
    r#type: String,
    name: Option<String>,
    description: Option<String>,
    parameters: Option<Value>,
    strict: Option<bool>,
    #[serde(default)]
    format: Value,
    tools: Option<Vec<Value>>,
}

impl ToolSet {
    pub fn new(definitions: &[Value], tool_choice: Option<&Value>) -> Result<Self, ApiError> {
        let mut tools = Self::default();
        tools.add_definitions(definitions, "tools", None)?;
        tools.qualify_ambiguous_names();
        if let Some(choice) = tool_choice {
            tools.set_choice(choice)?;
        }
        Ok(tools)
    }

    /// Gives `chat` the functions and the choice.
    pub fn apply(&self, chat: RequestBuilder) -> RequestBuilder {
        let tools = self.functions.iter().map(|function| function.tool.clone());
        chat.set_tools(tools.collect()).set_tool_choice(self.choice.clone())
    }

    /// The name by which the model knows the client's function. One that is not in the set keeps its name.
    pub fn name_for_model<'a>(&'a self, namespace: Option<&str>, name: &'a str) -> &'a str {
        let mut functions = self.functions.iter();
        let function =
            functions.find(|function| function.namespace.as_deref() == namespace && function.name == name);
        function.map_or(name, |function| &function.tool.name)
    }

    /// The function that the model means by `name`.
    pub fn called_function(&self, name: &str) -> Option<&Function> {
        self.functions.iter().find(|function| function.tool.name == name)
    }

    fn add_definitions(
        &mut self,
        definitions: &[Value],
        list_path: &str,
        namespace: Option<&str>,
    ) -> Result<(), ApiError> {
        for (index, json) in definitions.iter().enumerate() {
            let path = format!("{list_path}[{index}]");
            let definition: ToolDefinition = deserialize_at(&path, json.clone())?;
            match &*definition.r#type {
                "function" | "custom" => self.functions.push(definition.into_function(namespace, &path)?),
                "namespace" => {
                    let name = required(definition.name, &path, "name")?;
                    let members = definition.tools.unwrap_or_default();
                    self.add_definitions(&members, &format!("{path}.tools"), Some(&name))?;
                }
                kind if kind.starts_with(SEARCH_TOOL) => {
                    let fields: SearchFields = deserialize_at(&path, json.clone())?;
                    self.web_search = Some(fields.to_options());
                }
                "mcp" => {
                    let advice =
                        "a request cannot name an MCP server; the operator does, with --mcp-client-config";
                    return Err(ApiError::unsupported(&path, advice));
                }
                "file_search" | "code_interpreter" | "computer" | "computer_use_preview" => {
                    let advice = "the engine does not have this hosted tool; offer a `function` in its place";
                    return Err(ApiError::unsupported(&path, advice));
                }
                // Agents send the other hosted tools to every server, and work without them.
                kind => tracing::debug!(target: "hanzo_engine", "a hosted tool was left out: {kind:.50}"),
            }
        }
        Ok(())
    }

    /// Shows the model `NAMESPACE.NAME` where two functions share a name. Small models do better with short names, so
    /// the others stay bare.
    fn qualify_ambiguous_names(&mut self) {
        let mut name_counts = HashMap::<String, usize>::new();
        for function in &self.functions {
            *name_counts.entry(function.name.clone()).or_default() += 1;
        }
        for function in &mut self.functions {
            if let Some(namespace) = &function.namespace
                && name_counts[&function.name] > 1
            {
                function.tool.name = format!("{namespace}.{}", function.name);
            }
        }
    }

    /// Reads `tool_choice`, which is a word or an object with a `type`.
    fn set_choice(&mut self, choice: &Value) -> Result<(), ApiError> {
        let kind = choice.as_str().or(choice["type"].as_str()).unwrap_or_default();
        self.choice = match (kind, choice["name"].as_str()) {
            ("auto", _) => ToolChoice::Auto,
            ("none", _) => ToolChoice::None,
            ("required", _) => ToolChoice::Required,
            ("function" | "custom", Some(name)) => {
                ToolChoice::Named(self.name_for_model(choice["namespace"].as_str(), name).into())
            }
            _ if kind.starts_with(SEARCH_TOOL) => ToolChoice::Named(SEARCH_TOOL.into()),
            ("allowed_tools", _) if choice["mode"].is_string() => {
                self.keep_only(choice["tools"].as_array().map(Vec::as_slice).unwrap_or_default());
                return self.set_choice(&choice["mode"]);
            }
            _ => {
                let reason = r#"it must be "auto", "none", "required" or {"type": "function", "name": ...}"#;
                return Err(ApiError::invalid("tool_choice", reason));
            }
        };
        Ok(())
    }

    fn keep_only(&mut self, allowed: &[Value]) {
        self.functions.retain(|function| allowed.iter().any(|tool| tool["name"] == *function.name));
        let is_search =
            |tool: &Value| tool["type"].as_str().is_some_and(|kind| kind.starts_with(SEARCH_TOOL));
        if !allowed.iter().any(is_search) {
            self.web_search = None;
        }
    }
}

impl ToolDefinition {
    fn into_function(self, namespace: Option<&str>, path: &str) -> Result<Function, ApiError> {
        let name = required(self.name, path, "name")?;
        let is_custom = self.r#type == "custom";
        let mut tool = set_optional(Tool::new(&name), self.description, Tool::with_description);
        if is_custom {
            tool = tool.with_text_input(input_grammar(&self.format, path)?);
        } else {
            tool = set_optional(tool, self.parameters, Tool::with_parameters);
            tool = tool.with_strict(self.strict == Some(true));
        }
        Ok(Function { namespace: namespace.map(String::from), name, is_custom, tool })
    }
}

/// Reads the `format` of the custom tool at `path`.
fn input_grammar(format: &Value, path: &str) -> Result<Constraint, ApiError> {
    if format.is_null() || format["type"] == "text" {
        return Ok(Constraint::None);
    }
    let definition = required(format["definition"].as_str(), path, "format.definition")?;
    match format["syntax"].as_str() {
        Some("lark") => Ok(Constraint::Lark(definition.into())),
        Some("regex") => Ok(Constraint::Regex(definition.into())),
        _ => Err(ApiError::invalid(&format!("{path}.format.syntax"), "it must be `lark` or `regex`")),
    }
}
