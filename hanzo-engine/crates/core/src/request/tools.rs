//! Tools that a model may call, and constraints on what it may say.

use serde_json::{Value, json};

/// Bounds in a schema are floats, which hold every integer of fifteen digits.
#[cfg(feature = "grammar")]
const MAX_EXACT_INTEGER: i64 = 999_999_999_999_999;

/// A function that the model may ask the caller to run.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Tool {
    #[doc(hidden)]
    pub name: String,
    #[doc(hidden)]
    pub description: Option<String>,
    #[doc(hidden)]
    pub parameters: Option<Value>,
    #[doc(hidden)]
    pub strict: bool,
    /// For a tool that takes free text: the regex or Lark grammar that its one string argument,
    /// [`Tool::TEXT_ARGUMENT`], must match.
    #[doc(hidden)]
    pub input_grammar: Option<Constraint>,
}

impl Tool {
    /// The name of the one argument of a tool that takes free text.
    #[doc(hidden)]
    pub const TEXT_ARGUMENT: &str = "input";

    /// A function with no description and no parameters yet.
    ///
    /// Its name is up to 128 letters, digits, `_`, `-`, `.` and `:`.
    pub fn new(name: impl ToString) -> Self {
        Self {
            name: name.to_string(),
            description: None,
            parameters: None,
            strict: false,
            input_grammar: None,
        }
    }

    /// Tells the model what the function is for.
    pub fn with_description(self, description: impl ToString) -> Self {
        Self { description: Some(description.to_string()), ..self }
    }

    /// Gives the JSON schema of the object that holds the arguments.
    pub fn with_parameters(self, schema: Value) -> Self {
        Self { parameters: Some(schema), ..self }
    }

    /// Holds the arguments to the schema even when the model is free not to call a tool.
    pub fn with_strict(self, strict: bool) -> Self {
        Self { strict, ..self }
    }

    /// Makes it take one text, as the string argument `input`, like OpenAI's custom tools.
    ///
    /// A regular expression, or a grammar in Lark or GBNF, is enforced, and its source is the description of `input`.
    /// [`Constraint::None`] allows any text.
    pub fn with_text_input(self, grammar: Constraint) -> Self {
        let mut input = json!({"type": "string"});
        if let Constraint::Regex(source) | Constraint::Lark(source) | Constraint::Gbnf(source) = &grammar {
            input["description"] = source.as_str().into();
        }
        let name = Self::TEXT_ARGUMENT;
        let parameters = json!({"type": "object", "properties": {name: input}, "required": [name]});
        let input_grammar = (grammar != Constraint::None).then_some(grammar);
        Self { parameters: Some(parameters), input_grammar, ..self }
    }

    /// The tool as chat templates expect it, which is OpenAI's JSON.
    #[doc(hidden)]
    pub fn to_json(&self) -> Value {
        let parameters =
            self.parameters.clone().unwrap_or_else(|| json!({"type": "object", "properties": {}}));
        let description = self.description.as_deref().unwrap_or_default();
        json!({"type": "function", "function": {"name": self.name, "description": description, "parameters": parameters}})
    }

    /// The schema of one parameter, or null.
    #[doc(hidden)]
    pub fn parameter_schema(&self, name: &str) -> &Value {
        self.parameters.as_ref().map_or(&Value::Null, |schema| &schema["properties"][name])
    }
}

pub fn is_valid_tool_name(name: &str) -> bool {
    (1..=128).contains(&name.len()) && name.chars().all(|c| c.is_ascii_alphanumeric() || "_-.:".contains(c))
}

/// Whether the model must call a tool.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ToolChoice {
    /// The model decides.
    #[default]
    Auto,
    /// The model is not shown the tools.
    None,
    /// The model must call at least one. A grammar enforces that.
    Required,
    /// The model must call this tool, once. A grammar enforces that.
    Named(String),
}

/// A form that the output must have. Reasoning that comes before the answer stays free.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Constraint {
    /// Any text.
    #[default]
    None,
    /// A regular expression, in the syntax of the `regex` crate, that matches the whole output.
    Regex(String),
    /// A grammar in llguidance's variant of Lark.
    Lark(String),
    /// A grammar in llama.cpp's GBNF, which starts at its rule `root`.
    Gbnf(String),
    /// JSON that this schema accepts.
    JsonSchema(Value),
    /// llguidance's own list of grammars: `{"grammars": [..]}`.
    Llguidance(Value),
}

#[cfg(feature = "grammar")]
impl Constraint {
    /// JSON that deserializes to a `T`.
    pub fn json_schema_of<T: schemars::JsonSchema>() -> Self {
        use schemars::transform::RecursiveTransform;

        let settings = schemars::generate::SchemaSettings::default()
            .with_transform(RecursiveTransform(replace_number_format))
            .with_transform(RecursiveTransform(forbid_unknown_keys));
        Self::JsonSchema(settings.into_generator().into_root_schema_for::<T>().to_value())
    }
}

/// schemars gives a number's Rust type as a `format`, such as `uint32`, which JSON Schema does not define. This
/// removes the format, and gives an integer the bounds of its type.
#[cfg(feature = "grammar")]
fn replace_number_format(schema: &mut schemars::Schema) {
    let (minimum, maximum) = match schema.get("format").and_then(Value::as_str) {
        Some("int32") => (i32::MIN.into(), i32::MAX.into()),
        Some("uint32") => (0, u32::MAX.into()),
        Some(format) if format.contains("int") => (-MAX_EXACT_INTEGER, MAX_EXACT_INTEGER),
        Some("float" | "double") => {
            schema.remove("format");
            return;
        }
        _ => return,
    };
    schema.remove("format");
    schema.ensure_object().entry("minimum").or_insert(minimum.into());
    schema.ensure_object().entry("maximum").or_insert(maximum.into());
}

/// Keeps the model from writing keys that deserializing would throw away. A schema that is combined with others is
/// left open, since those may add keys.
#[cfg(feature = "grammar")]
fn forbid_unknown_keys(schema: &mut schemars::Schema) {
    let is_combined = ["oneOf", "anyOf", "allOf", "$ref"].iter().any(|key| schema.get(*key).is_some());
    if schema.get("properties").is_some() && !is_combined {
        schema.ensure_object().entry("additionalProperties").or_insert(false.into());
    }
}

/// How long a reasoning model should think.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReasoningEffort {
    /// Briefly.
    Low,
    /// As usual.
    Medium,
    /// At length.
    High,
}
