//! Which keywords of JSON Schema constrain a value, and which of those can be enforced.

use serde_json::{Value, json};

/// Keywords whose values hold no schema, and which llguidance enforces.
const PLAIN: [&str; 14] = [
    "type",
    "required",
    "minProperties",
    "maxProperties",
    "minItems",
    "maxItems",
    "minLength",
    "maxLength",
    "format",
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "multipleOf",
];

/// The other keywords that llguidance enforces. Their values need rewriting or checking first.
const STRUCTURED: [&str; 12] = [
    "properties",
    "patternProperties",
    "additionalProperties",
    "items",
    "prefixItems",
    "allOf",
    "anyOf",
    "oneOf",
    "$ref",
    "const",
    "enum",
    "pattern",
];

/// The keywords, of any draft, that rule values out and that no grammar here enforces.
pub(super) const UNENFORCEABLE: [&str; 17] = [
    "not",
    "if",
    "uniqueItems",
    "contains",
    "minContains",
    "maxContains",
    "propertyNames",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "unevaluatedItems",
    "unevaluatedProperties",
    "$dynamicRef",
    "$recursiveRef",
    "divisibleBy",
    "disallow",
    "extends",
];

/// Whether `keyword` rules any value out, by itself or with the keywords beside it.
pub fn constrains(keyword: &str, value: &Value) -> bool {
    match keyword {
        "uniqueItems" => *value != false,
        // Zod writes this for every record.
        "propertyNames" if *value == json!({"type": "string"}) => false,
        "propertyNames" | "unevaluatedItems" | "unevaluatedProperties" => {
            *value != true && *value != json!({})
        }
        _ => PLAIN.iter().chain(&STRUCTURED).chain(&UNENFORCEABLE).any(|known| *known == keyword),
    }
}
