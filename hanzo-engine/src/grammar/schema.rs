//! Readies JSON schemas for llguidance.

use std::collections::{HashMap, HashSet};

use serde_json::{Value, json};

use crate::Tool;

/// Enough for any layout of JSON, but never so much that a model can pad its way to the token limit.
const WHITESPACE: &str = r"( |\n[ \t]{0,20})";
const MAX_BYTES: usize = 256 << 10;
/// Compiling a row of optional parts takes time and memory in the square of their number.
const MAX_OPTIONAL: usize = 1000;
const MAX_REFERENCES: usize = 1000;

/// For a schema, and for any other grammar.
pub(super) fn check_size(text: &str) -> Result<(), String> {
    if text.len() > MAX_BYTES {
        return Err(format!("it is over the limit of {} KiB", MAX_BYTES >> 10));
    }
    if ["?", "*", "{0", "|)", "(|"].iter().map(|mark| text.matches(mark).count()).sum::<usize>()
        > MAX_OPTIONAL
    {
        return Err(format!("it has more than {MAX_OPTIONAL} optional parts, such as `?` and `*`"));
    }
    Ok(())
}

fn most_properties(schema: &Value) -> usize {
    let own = schema["properties"].as_object().map_or(0, |properties| properties.len());
    let fields = schema.as_object().into_iter().flat_map(|fields| fields.values());
    fields.chain(schema.as_array().into_iter().flatten()).map(most_properties).fold(own, usize::max)
}

/// A lenient schema may use keywords that cannot be enforced, which are then ignored.
pub(super) fn prepared(schema: &Value, lenient: bool) -> Result<Value, String> {
    let mut schema = match schema {
        Value::Bool(true) => json!({}),
        Value::Object(_) => schema.clone(),
        _ => return Err("a JSON schema must be an object".into()),
    };
    check_size(&schema.to_string())?;
    if most_properties(&schema) > MAX_OPTIONAL {
        return Err(format!("an object has more than {MAX_OPTIONAL} `properties`"));
    }
    check_references(&schema)?;
    if !schema["x-guidance"].is_object() {
        schema["x-guidance"] =
            json!({"whitespace_pattern": WHITESPACE, "coerce_one_of": true, "lenient": lenient});
    }
    Ok(schema)
}

pub(super) fn of_arguments(tool: &Tool) -> Result<Value, String> {
    let mut schema = tool.parameters.clone().unwrap_or_else(|| json!({"properties": {}}));
    schema["type"] = json!("object");
    // JSON Schema allows unlisted keys by default, but a function has no use for them.
    if schema["properties"].is_object() && schema["additionalProperties"].is_null() {
        let listed =
            |name: &Value| name.as_str().is_some_and(|name| schema["properties"].get(name).is_some());
        if schema["required"].as_array().is_none_or(|names| names.iter().all(listed)) {
            schema["additionalProperties"] = json!(false);
        }
    }
    prepared(&schema, !tool.strict).map_err(|reason| format!("in the tool `{}`: {reason}", tool.name))
}

/// The schema of one argument, with the definitions that it may refer to.
pub(super) fn of_parameter(arguments: &Value, name: &str) -> Value {
    let mut schema = json!({"allOf": [arguments["properties"][name]]});
    for key in ["$defs", "definitions", "x-guidance"] {
        if let Some(shared) = arguments.get(key) {
            schema[key] = shared.clone();
        }
    }
    schema
}

/// Refuses a cycle of references with no way out, which could only generate until the token limit.
fn check_references(root: &Value) -> Result<(), String> {
    let mut targets = HashMap::new();
    collect_references(root, root, &mut targets);
    if targets.len() > MAX_REFERENCES {
        return Err(format!("`$ref` names more than {MAX_REFERENCES} definitions"));
    }
    let mut endless: HashSet<&str> = targets.keys().copied().collect();
    loop {
        let ending: Vec<_> =
            endless.iter().copied().filter(|path| can_end(targets[path], &endless)).collect();
        if ending.is_empty() {
            break;
        }
        ending.iter().for_each(|path| _ = endless.remove(path));
    }
    endless
        .iter()
        .min()
        .map_or(Ok(()), |path| Err(format!("the `$ref` to `{path}` leads to a cycle with no way out")))
}

fn collect_references<'a>(root: &'a Value, schema: &'a Value, targets: &mut HashMap<&'a str, &'a Value>) {
    match schema {
        Value::Array(items) => items.iter().for_each(|item| collect_references(root, item, targets)),
        Value::Object(fields) => {
            targets.extend(
                schema["$ref"].as_str().and_then(|path| Some((path, root.pointer(path.strip_prefix('#')?)?))),
            );
            fields.values().for_each(|field| collect_references(root, field, targets));
        }
        _ => {}
    }
}

/// Whether some value of `schema` needs none of the `endless` definitions.
fn can_end(schema: &Value, endless: &HashSet<&str>) -> bool {
    let ends = |schema: &Value| can_end(schema, endless);
    let list = |key: &str| schema[key].as_array().map_or(&[][..], Vec::as_slice);
    let required = || list("required").iter().filter_map(|name| schema["properties"].get(name.as_str()?));
    let has_other_type = list("type").iter().any(|name| name != "object" && name != "array");
    let parts_end = || {
        required().all(ends)
            && (schema["minItems"].as_u64().unwrap_or(0) == 0 || schema.get("items").is_none_or(ends))
    };
    schema["$ref"].as_str().is_none_or(|path| !endless.contains(path))
        && list("allOf").iter().all(ends)
        && ["anyOf", "oneOf"].iter().all(|key| list(key).is_empty() || list(key).iter().any(ends))
        && (has_other_type || parts_end())
}
