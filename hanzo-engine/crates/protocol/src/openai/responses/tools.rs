//! A request's tools, all as functions.

use std::collections::HashMap;

use hanzo_engine_agent::{SEARCH_TOOL, WebSearchOptions};
use hanzo_engine_core::{Constraint, Tool, ToolChoice};
use hanzo_engine_frontend::RequestBuilder;
use serde::Deserialize;
use serde_json::Value;

use crate::openai::search::SearchFields;
use crate::openai::{ApiError, read, required, set};

/// The tools that the model is shown.
#[derive(Default)]
pub(super) struct Offer {
    functions: Vec<Function>,
    choice: ToolChoice,
    pub search: Option<WebSearchOptions>,
}

pub(super) struct Function {
    pub namespace: Option<String>,
    pub name: String,
    /// It takes free text, which the model gives as the argument `input`.
    pub is_custom: bool,
    shown: Tool,
}

/// The fields of every type of tool.
#[derive(Deserialize)]
#[serde(expecting = "a tool with a `type`")]
struct Entry {
    r#type: String,
    name: Option<String>,
    description: Option<String>,
    parameters: Option<Value>,
    strict: Option<bool>,
    #[serde(default)]
    format: Value,
    tools: Option<Vec<Value>>,
}

impl Offer {
    pub fn new(tools: &[Value], choice: Option<&Value>) -> Result<Self, ApiError> {
        let mut offer = Self::default();
        offer.add_all(tools, "tools", None)?;
        // A small model does better with short names, so a namespace is shown only where it must be.
        let mut uses = HashMap::<String, usize>::new();
        offer.functions.iter().for_each(|function| *uses.entry(function.name.clone()).or_default() += 1);
        for Function { namespace, name, shown, .. } in &mut offer.functions {
            if let Some(namespace) = namespace.as_ref().filter(|_| uses[name] > 1) {
                shown.name = format!("{namespace}.{name}");
            }
        }
        choice.map(|choice| offer.choose(choice)).transpose()?;
        Ok(offer)
    }

    pub fn apply(&self, chat: RequestBuilder) -> RequestBuilder {
        let tools = self.functions.iter().map(|function| function.shown.clone());
        chat.set_tools(tools.collect()).set_tool_choice(self.choice.clone())
    }

    pub fn shown_name<'a>(&'a self, namespace: Option<&str>, name: &'a str) -> &'a str {
        let is_it =
            |function: &&Function| function.namespace.as_deref() == namespace && function.name == name;
        self.functions.iter().find(is_it).map_or(name, |function| &function.shown.name)
    }

    pub fn shown_as(&self, name: &str) -> Option<&Function> {
        self.functions.iter().find(|function| function.shown.name == name)
    }

    fn add_all(&mut self, tools: &[Value], place: &str, namespace: Option<&str>) -> Result<(), ApiError> {
        for (index, json) in tools.iter().enumerate() {
            let place = format!("{place}[{index}]");
            let entry: Entry = read(&place, json)?;
            let name = required(entry.name.clone(), &place, "name");
            match &*entry.r#type {
                "function" | "custom" => self.functions.push(entry.into_function(namespace, name?, &place)?),
                "namespace" => {
                    self.add_all(&entry.tools.unwrap_or_default(), &format!("{place}.tools"), Some(&name?))?
                }
                kind if kind.starts_with(SEARCH_TOOL) => {
                    self.search = Some(read::<SearchFields>(&place, json)?.to_options());
                }
                "mcp" => {
                    let reason =
                        "a request cannot name an MCP server; the operator does, with --mcp-client-config";
                    return Err(ApiError::invalid(&place, reason).with_code("unsupported_parameter"));
                }
                "file_search" | "code_interpreter" | "computer" | "computer_use_preview" => {
                    let reason = "the engine does not have this hosted tool; offer a `function` in its place";
                    return Err(ApiError::invalid(&place, reason).with_code("unsupported_parameter"));
                }
                // Agents send the others whatever the server is, and work without them.
                kind => tracing::debug!(target: "hanzo_engine", "a hosted tool was left out: {kind:.50}"),
            }
        }
        Ok(())
    }

    fn choose(&mut self, choice: &Value) -> Result<(), ApiError> {
        self.choice = match (choice.as_str().or(choice["type"].as_str()), choice["name"].as_str()) {
            (Some("auto"), _) => ToolChoice::Auto,
            (Some("none"), _) => ToolChoice::None,
            (Some("required"), _) => ToolChoice::Required,
            (Some("function" | "custom"), Some(name)) => {
                ToolChoice::Named(self.shown_name(choice["namespace"].as_str(), name).into())
            }
            (Some(kind), _) if kind.starts_with(SEARCH_TOOL) => ToolChoice::Named(SEARCH_TOOL.into()),
            (Some("allowed_tools"), _) if choice["mode"].is_string() => {
                let allowed = choice["tools"].as_array().map_or(&[][..], Vec::as_slice);
                let is_search =
                    |tool: &Value| tool["type"].as_str().is_some_and(|kind| kind.starts_with(SEARCH_TOOL));
                self.functions.retain(|function| allowed.iter().any(|tool| tool["name"] == *function.name));
                self.search.take_if(|_| !allowed.iter().any(is_search));
                return self.choose(&choice["mode"]);
            }
            _ => {
                let reason = r#"it must be "auto", "none", "required" or {"type": "function", "name": ...}"#;
                return Err(ApiError::invalid("tool_choice", reason));
            }
        };
        Ok(())
    }
}

impl Entry {
    fn into_function(self, namespace: Option<&str>, name: String, place: &str) -> Result<Function, ApiError> {
        let is_custom = self.r#type == "custom";
        let tool = set(Tool::new(&name), self.description, Tool::with_description);
        let shown = if is_custom {
            tool.with_text_input(input_grammar(&self.format, place)?)
        } else {
            set(tool, self.parameters, Tool::with_parameters).with_strict(self.strict == Some(true))
        };
        Ok(Function { namespace: namespace.map(String::from), name, is_custom, shown })
    }
}

/// Reads the `format` of the custom tool at `place`.
fn input_grammar(format: &Value, place: &str) -> Result<Constraint, ApiError> {
    if format.is_null() || format["type"] == "text" {
        return Ok(Constraint::None);
    }
    let definition = required(format["definition"].as_str(), place, "format.definition")?;
    match format["syntax"].as_str() {
        Some("lark") => Ok(Constraint::Lark(definition.into())),
        Some("regex") => Ok(Constraint::Regex(definition.into())),
        _ => Err(ApiError::invalid(&format!("{place}.format.syntax"), "it must be `lark` or `regex`")),
    }
}
