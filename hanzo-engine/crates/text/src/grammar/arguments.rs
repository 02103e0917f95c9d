//! Writes the Lark for the arguments of one tool call, in the model's own format.
//!
//! Many formats write the arguments as one JSON object, which llguidance constrains directly. `pairs` has the others.
//!
//! Each function returns the body of a rule, and adds the rules that it refers to to a [`LarkWriter`].

use hanzo_engine_core::Tool;
use serde_json::{Value, json};

use super::compiler::ExtraTokens;
use super::cost::Budget;
use super::lark::LarkWriter;
use super::pairs::{self, PairWriter};
use super::schema::{self, Schema, Strictness};
use super::tool_input::JSON_STRING_REST;
use crate::tool_parser::{Arguments, ToolCallFormat};

/// The keywords that can bring in properties from other schemas.
pub(super) const COMBINATORS: [&str; 4] = ["$ref", "allOf", "anyOf", "oneOf"];

/// Any well-formed arguments.
pub(super) fn any(format: &ToolCallFormat, lark: &mut LarkWriter) -> String {
    match &format.spelling.arguments {
        Arguments::Pairs(pairs) => pairs::any(pairs, lark),
        Arguments::Json => lark.json(&schema::any_object()),
    }
}

/// The one argument of a tool that takes text. The `input_start` token marks where the tool's own grammar starts.
pub(super) fn text_input(
    format: &ToolCallFormat,
    extra_tokens: ExtraTokens,
    lark: &mut LarkWriter,
) -> String {
    let name = Tool::TEXT_ARGUMENT;
    let input_start = format!("<[{}]>", extra_tokens.input_start);
    match &format.spelling.arguments {
        Arguments::Pairs(pairs) => pairs::text_input(pairs, &input_start, lark),
        Arguments::Json => {
            format!(r#"/\{{[ \n]{{0,16}}"{name}": ?"/ {input_start} {JSON_STRING_REST} /[ \n]{{0,16}}\}}/"#)
        }
    }
}

/// The arguments that the tool's schema accepts.
pub(super) fn matching_schema(
    tool: &Tool,
    format: &ToolCallFormat,
    lark: &mut LarkWriter,
    budget: &mut Budget,
) -> Result<String, String> {
    let strictness = if tool.strict { Strictness::Strict } else { Strictness::Lenient };
    let mut schema = tool.parameters.clone().unwrap_or_else(|| json!({"properties": {}}));
    schema["type"] = json!("object");
    if format.spelling.sorts_members {
        schema.sort_all_objects();
    } else if format.spelling.sorts_arguments
        && let Some(Value::Object(properties)) = schema.get_mut("properties")
    {
        properties.sort_keys();
    }
    if let Arguments::Pairs(pairs) = &format.spelling.arguments {
        return PairWriter { tool, schema: &schema, pairs, strictness, lark, budget }.write();
    }
    // JSON Schema allows unlisted keys by default, but a function has no use for them.
    if schema["properties"].is_object()
        && schema["additionalProperties"].is_null()
        && lists_all_required(&schema)
        && COMBINATORS.iter().all(|keyword| schema[keyword].is_null())
    {
        schema["additionalProperties"] = json!(false);
    }
    Ok(lark.json(&Schema::new(&schema, strictness, budget)?.into_json()))
}

pub(super) fn required_names(schema: &Value) -> impl Iterator<Item = &str> {
    schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str)
}

/// Whether every name in `required` is also in `properties`.
pub(super) fn lists_all_required(schema: &Value) -> bool {
    required_names(schema).all(|name| schema["properties"].get(name).is_some())
}
