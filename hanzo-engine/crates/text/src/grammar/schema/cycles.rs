//! Refuses a cycle of references with no way out, which could only generate until the token limit.

use std::collections::HashSet;

use serde_json::Value;

use super::items_of;

/// Checks the `$defs` of a rewritten schema. Every definition starts as endless, and is cleared once it has a value
/// that needs no endless definition.
pub(super) fn check(schema: &Value) -> Result<(), String> {
    let Some(definitions) = schema["$defs"].as_object() else { return Ok(()) };
    let mut endless: HashSet<&str> = definitions.keys().map(String::as_str).collect();
    loop {
        let before = endless.len();
        // Definitions are listed before those that they refer to, so one pass backwards settles most of them.
        for (name, definition) in definitions.iter().rev() {
            if endless.contains(name.as_str()) && can_end(definition, &endless) {
                endless.remove(name.as_str());
            }
        }
        if endless.len() == before {
            break;
        }
    }
    match endless.iter().min() {
        Some(name) => Err(format!("the `$ref` to `#/$defs/{name}` leads to a cycle with no way out")),
        None => Ok(()),
    }
}

/// Whether some value of `schema` needs none of the `endless` definitions.
fn can_end(schema: &Value, endless: &HashSet<&str>) -> bool {
    let ends = |schema: &Value| can_end(schema, endless);
    if let Some(reference) = schema["$ref"].as_str()
        && endless.contains(reference.trim_start_matches("#/$defs/"))
    {
        return false;
    }
    if !items_of(&schema["allOf"]).iter().all(ends) {
        return false;
    }
    let branches = items_of(&schema["anyOf"]);
    if !branches.is_empty() && !branches.iter().any(ends) {
        return false;
    }
    let may_be_scalar = items_of(&schema["type"]).iter().any(|name| name != "object" && name != "array");
    if may_be_scalar {
        return true;
    }

    let is_required = |name: &String| items_of(&schema["required"]).iter().any(|required| required == name);
    let mut properties = schema["properties"].as_object().into_iter().flatten();
    let may_be_empty = schema["minItems"].as_u64().unwrap_or(0) == 0;
    properties.all(|(name, property)| ends(property) || !is_required(name))
        && (may_be_empty || schema.get("items").is_none_or(ends))
}
