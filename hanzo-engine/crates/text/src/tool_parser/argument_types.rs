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
        for branch in branches(tool, schema) {
            types.extend(types_at_depth(tool, branch, depth + 1));
        }
    }
    types.dedup();
    types
}

/// Whether a value may have the type `name`, given what [`allowed_types`] returned.
pub(super) fn allows(types: &[&str], name: &str) -> bool {
    types.is_empty() || types.contains(&name)
}

/// The schema of an object's member `key`, or of a list's items. It is null if `schema` does not say.
pub(super) fn part_schema<'a>(tool: &'a Tool, schema: &'a Value, key: &str) -> &'a Value {
    part_at_depth(tool, schema, key, 0).unwrap_or(&Value::Null)
}

fn part_at_depth<'a>(tool: &'a Tool, schema: &'a Value, key: &str, depth: usize) -> Option<&'a Value> {
    let parts = [&schema["properties"][key], &schema["items"], &schema["additionalProperties"]];
    let own = parts.into_iter().find(|part| part.is_object());
    if own.is_some() || depth == MAX_DEPTH {
        return own;
    }
    branches(tool, schema).find_map(|branch| part_at_depth(tool, branch, key, depth + 1))
}

/// The schemas that `schema` combines or refers to.
fn branches<'a>(tool: &'a Tool, schema: &'a Value) -> impl Iterator<Item = &'a Value> {
    let combined = ["anyOf", "oneOf", "allOf"].iter().filter_map(|key| schema[key].as_array()).flatten();
    combined.take(MAX_BRANCHES).chain(reference_target(tool, schema))
}

fn reference_target<'a>(tool: &'a Tool, schema: &Value) -> Option<&'a Value> {
    let pointer = schema["$ref"].as_str()?.strip_prefix('#')?;
    tool.parameters.as_ref()?.pointer(pointer)
}

pub(super) fn type_name(value: &Value) -> &str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}
