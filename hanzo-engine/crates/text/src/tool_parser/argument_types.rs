//! Gives types to tagged arguments. They are bare text, so only the tool's schema can tell `12` from `"12"`.

use hanzo_engine_core::Tool;
use serde_json::Value;

/// How far references and combinators are followed, and how many branches at each level.
const MAX_DEPTH: usize = 3;
const MAX_BRANCHES: usize = 16;

/// The JSON types that the schema of one of `tool`'s parameters allows. It is empty if the schema does not say.
pub(crate) fn allowed_types<'a>(tool: &'a Tool, schema: &'a Value) -> Vec<&'a str> {
    types_at_depth(tool, schema, 0)
}

fn types_at_depth<'a>(tool: &'a Tool, schema: &'a Value, depth: usize) -> Vec<&'a str> {
    let mut types = match &schema["type"] {
        Value::Array(names) => names.iter().filter_map(Value::as_str).collect(),
        Value::String(name) => vec![name.as_str()],
        _ => Vec::new(),
    };
    if types.is_empty() && depth < MAX_DEPTH {
        let constants = schema["enum"].as_array().into_iter().flatten().chain(schema.get("const"));
        types.extend(constants.map(type_name));
        let branches = ["anyOf", "oneOf", "allOf"].iter().filter_map(|key| schema[key].as_array()).flatten();
        for branch in branches.take(MAX_BRANCHES).chain(reference_target(tool, schema)) {
            types.extend(types_at_depth(tool, branch, depth + 1));
        }
    }
    types.dedup();
    types
}

fn reference_target<'a>(tool: &'a Tool, schema: &Value) -> Option<&'a Value> {
    let pointer = schema["$ref"].as_str()?.strip_prefix('#')?;
    tool.parameters.as_ref()?.pointer(pointer)
}

fn type_name(value: &Value) -> &str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

/// The JSON for the text of a tagged value: the value that it spells if `types` allows that, or else a string.
pub(super) fn text_to_json(text: &str, types: &[&str]) -> String {
    // Templates show the model its earlier calls through Python's `str`, and it copies them.
    let json = match text.trim() {
        "True" => "true",
        "False" => "false",
        "None" => "null",
        other => other,
    };
    let is_allowed = |value: Value| match type_name(&value) {
        // Strings are written bare, so any quotes are part of the text.
        "string" => false,
        "number" if types.contains(&"integer") => true,
        name => types.is_empty() || types.contains(&name),
    };
    if serde_json::from_str(json).is_ok_and(is_allowed) { json.into() } else { Value::from(text).to_string() }
}
