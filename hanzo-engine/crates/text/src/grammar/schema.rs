//! Readies JSON schemas for llguidance.
//!
//! A schema is written anew with only the keywords that constrain a value, and with all that it refers to under
//! `$defs`. What is checked is then exactly what is compiled, whichever draft the client wrote.

use std::collections::{HashMap, HashSet};

use llguidance::derivre::{RegexAst, RegexBuilder};
use llguidance::regex_to_lark;
use serde_json::{Map, Value, json};

use super::cost::{Budget, Measure};
use super::shape::{EXCLUSIVE, StringRule};
use super::{cost, shape};

/// Enough for any layout of JSON, but never so much that a model can pad its way to the token limit.
const WHITESPACE: &str = r"( |\n[ \t]{0,20})";
const MAX_REFERENCES: usize = 1000;
/// llguidance holds numbers as floats.
const MAX_EXACT_INTEGER: u64 = 1 << 53;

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

/// The keywords, of any draft, that rule values out and that no grammar here enforces.
const UNENFORCEABLE: [&str; 17] = [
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

/// What becomes of a keyword that cannot be enforced.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Strictness {
    /// It is an error.
    Strict,
    /// It is left out.
    Lenient,
}

/// A schema whose cost is known to be within bounds.
pub(super) struct Schema {
    json: Value,
    /// The client's own `x-guidance`.
    options: Option<Value>,
    strictness: Strictness,
    /// The strings that it allows.
    pub strings: Vec<StringRule>,
}

impl Schema {
    pub fn new(schema: &Value, strictness: Strictness, budget: &mut Budget) -> Result<Self, String> {
        if !schema.is_object() && *schema != true {
            return Err("a JSON schema must be an object".into());
        }
        cost::check_size(schema.to_string().len())?;
        Self::within(schema, schema, strictness, budget)
    }

    /// `schema` is a part of `document`, and may refer to its other parts.
    pub fn within(
        document: &Value,
        schema: &Value,
        strictness: Strictness,
        budget: &mut Budget,
    ) -> Result<Self, String> {
        let mut rewriter = Rewriter {
            document,
            strictness,
            budget,
            names: HashMap::new(),
            definitions: Map::new(),
            identified: None,
        };
        let mut json = match rewriter.rewrite(schema, document)? {
            Value::Object(keywords) => Value::Object(keywords),
            other => json!({"allOf": [other]}),
        };
        check_cycles(&rewriter.definitions)?;
        json["$defs"] = rewriter.definitions.into();
        let strings = shape::check(&json, strictness, budget)?;

        let options = document.get("x-guidance").filter(|options| options.is_object()).cloned();
        let separators = options.iter().flat_map(Value::as_object).flat_map(Map::values);
        for pattern in separators.filter_map(Value::as_str) {
            Measure::of_regex(pattern, "", budget)?;
        }
        Ok(Self { json, options, strictness, strings })
    }

    pub fn into_json(mut self) -> Value {
        let is_lenient = self.strictness == Strictness::Lenient;
        self.options.get_or_insert_with(|| json!({"whitespace_pattern": WHITESPACE, "lenient": is_lenient}));
        self.into_json_with_free_whitespace()
    }

    /// Leaves white space to llguidance's default, as `%json` in Lark does.
    pub fn into_json_with_free_whitespace(mut self) -> Value {
        if let Some(options) = self.options {
            self.json["x-guidance"] = options;
        }
        self.json
    }
}

/// The schema of any JSON object, laid out as the others are.
pub(super) fn any_object() -> Value {
    json!({"type": "object", "x-guidance": {"whitespace_pattern": WHITESPACE}})
}

/// Whether `keyword` rules any value out, by itself or with the keywords beside it.
pub(super) fn constrains(keyword: &str, value: &Value) -> bool {
    const WITH_SCHEMAS: [&str; 12] = [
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
    match keyword {
        "uniqueItems" => *value != false,
        // Zod writes this for every record.
        "propertyNames" if *value == json!({"type": "string"}) => false,
        "propertyNames" | "unevaluatedItems" | "unevaluatedProperties" => {
            *value != true && *value != json!({})
        }
        _ => PLAIN.iter().chain(&WITH_SCHEMAS).chain(&UNENFORCEABLE).any(|known| *known == keyword),
    }
}

/// A JSON Schema `pattern` as llguidance reads it: it may match anywhere, and `\d` and `\w` are ASCII.
pub(super) fn search_regex(pattern: &str) -> RegexAst {
    RegexAst::SearchRegex(regex_to_lark(pattern, "dw"))
}

struct Rewriter<'a, 'b> {
    document: &'a Value,
    strictness: Strictness,
    budget: &'b mut Budget,
    /// The name under `$defs` of each schema that is referred to, by its address.
    names: HashMap<*const Value, String>,
    definitions: Map<String, Value>,
    /// The schemas that have an `$id` or an `$anchor`, once a reference has needed them.
    identified: Option<Vec<(String, &'a Value)>>,
}

impl<'a> Rewriter<'a, '_> {
    /// `resource` is the schema from which a reference's JSON pointer starts.
    fn rewrite(&mut self, schema: &'a Value, resource: &'a Value) -> Result<Value, String> {
        let keywords = match schema {
            Value::Object(keywords) => keywords,
            Value::Bool(_) => return Ok(schema.clone()),
            _ => return Err(format!("`{:.60}` is not a schema", schema.to_string())),
        };
        let starts_resource = schema["$id"].as_str().is_some_and(|id| !id.starts_with('#'));
        let resource = if starts_resource { schema } else { resource };
        let mut rewritten = Map::new();
        for (keyword, value) in keywords.iter().filter(|(keyword, value)| constrains(keyword, value)) {
            self.budget.spend(1)?;
            let value = match keyword.as_str() {
                "properties" | "patternProperties" => self.rewrite_map(keyword, value, resource)?,
                // A tuple, as drafts before 2020 write it.
                "items" if value.is_array() => {
                    rewritten.insert("prefixItems".into(), self.rewrite_list(keyword, value, resource)?);
                    self.rewrite(keywords.get("additionalItems").unwrap_or(&Value::Bool(true)), resource)?
                }
                "items" | "additionalProperties" => self.rewrite(value, resource)?,
                "prefixItems" | "anyOf" => self.rewrite_list(keyword, value, resource)?,
                "allOf" | "oneOf" => {
                    let mut list = self.rewrite_list(keyword, value, resource)?;
                    if keyword == "oneOf" {
                        list = json!([{"anyOf": list, "$comment": EXCLUSIVE}]);
                    }
                    let all_of = rewritten.entry("allOf").or_insert_with(|| json!([]));
                    if let (Value::Array(all_of), Value::Array(more)) = (all_of, list) {
                        all_of.extend(more);
                    }
                    continue;
                }
                "$ref" => self.hoist(value, resource)?.into(),
                _ => match self.check_enforceable(keyword, value) {
                    Ok(()) => value.clone(),
                    Err(_) if self.strictness == Strictness::Lenient => continue,
                    Err(reason) => return Err(reason),
                },
            };
            rewritten.insert(keyword.clone(), value);
        }
        Ok(rewritten.into())
    }

    fn rewrite_list(&mut self, keyword: &str, list: &'a Value, resource: &'a Value) -> Result<Value, String> {
        let schemas = list.as_array().ok_or_else(|| format!("`{keyword}` must be a list"))?;
        schemas.iter().map(|schema| self.rewrite(schema, resource)).collect()
    }

    fn rewrite_map(&mut self, keyword: &str, map: &'a Value, resource: &'a Value) -> Result<Value, String> {
        let schemas = map.as_object().ok_or_else(|| format!("`{keyword}` must be an object"))?;
        schemas.iter().map(|(name, schema)| Ok((name.clone(), self.rewrite(schema, resource)?))).collect()
    }

    fn check_enforceable(&mut self, keyword: &str, value: &Value) -> Result<(), String> {
        match (keyword, value) {
            ("pattern", Value::String(pattern)) => {
                Measure::of_regex(&regex_to_lark(pattern, "dw"), "", self.budget)?;
                let compiled = RegexBuilder::new().mk(&search_regex(pattern));
                compiled.map(drop).map_err(|error| format!("a `pattern` cannot be enforced: {error:.300}"))
            }
            ("const" | "enum", _) if has_inexact_integer(value) => {
                Err(format!("`{keyword}` cannot be enforced for an integer beyond 2^53"))
            }
            _ if UNENFORCEABLE.contains(&keyword) => {
                Err(format!("the keyword `{keyword}` cannot be enforced"))
            }
            _ => Ok(()),
        }
    }

    /// Puts the target of a reference under `$defs`, and returns the reference to it there.
    fn hoist(&mut self, reference: &Value, resource: &'a Value) -> Result<String, String> {
        let reference = reference.as_str().ok_or("`$ref` must be a string")?;
        let (target, resource) = self
            .resolve(reference, resource)
            .ok_or_else(|| format!("the `$ref` to `{reference:.200}` names no part of this schema"))?;
        let address = std::ptr::from_ref(target);
        if !self.names.contains_key(&address) {
            if self.names.len() == MAX_REFERENCES {
                return Err(format!("`$ref` names more than {MAX_REFERENCES} definitions"));
            }
            // The client's own name, where it can be kept, makes errors readable.
            let last_step = reference.rsplit(['/', '#']).next().unwrap_or_default();
            let mut name: String = last_step
                .chars()
                .filter(|&letter| letter.is_ascii_alphanumeric() || letter == '_')
                .take(64)
                .collect();
            if name.is_empty() || self.definitions.contains_key(&name) {
                name += &format!("-{}", self.names.len());
            }
            self.names.insert(address, name.clone());
            self.definitions.insert(name.clone(), Value::Null);
            let definition = self.rewrite(target, resource)?;
            self.definitions.insert(name, definition);
        }
        Ok(format!("#/$defs/{}", self.names[&address]))
    }

    /// The target of a reference, and the resource that it is in. Nothing is ever fetched.
    fn resolve(&mut self, reference: &str, resource: &'a Value) -> Option<(&'a Value, &'a Value)> {
        let (uri, fragment) = reference.split_once('#').unwrap_or((reference, ""));
        let resource = if uri.is_empty() { resource } else { self.identified_as(uri)? };
        let target = if fragment.is_empty() || fragment.starts_with('/') {
            resource.pointer(&percent_decoded(fragment)?)?
        } else {
            self.identified_as(&format!("#{fragment}"))?
        };
        Some((target, resource))
    }

    /// The one schema with this `$id`, or with this `#anchor`. Either may be relative to the other.
    fn identified_as(&mut self, name: &str) -> Option<&'a Value> {
        let identified = self.identified.get_or_insert_with(|| {
            let mut identified = Vec::new();
            collect_identified(self.document, &mut identified);
            identified
        });
        self.budget.spend(identified.len()).ok()?;
        let ends_path = |long: &str, short: &str| {
            long.strip_suffix(short.trim_start_matches(['.', '/'])).is_some_and(|base| base.ends_with('/'))
        };
        let mut matching =
            identified.iter().filter(|(id, _)| id == name || ends_path(id, name) || ends_path(name, id));
        let (_, schema) = matching.next()?;
        matching.next().is_none().then_some(*schema)
    }
}

fn collect_identified<'a>(value: &'a Value, identified: &mut Vec<(String, &'a Value)>) {
    if let Some(id) = value["$id"].as_str().or(value["id"].as_str()) {
        identified.push((id.trim_end_matches('#').into(), value));
    }
    if let Some(anchor) = value["$anchor"].as_str() {
        identified.push((format!("#{anchor}"), value));
    }
    for child in children(value) {
        collect_identified(child, identified);
    }
}

fn children(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_object().into_iter().flat_map(Map::values).chain(value.as_array().into_iter().flatten())
}

fn has_inexact_integer(value: &Value) -> bool {
    let magnitude = value.as_u64().or(value.as_i64().map(i64::unsigned_abs));
    magnitude.is_some_and(|magnitude| magnitude > MAX_EXACT_INTEGER)
        || children(value).any(has_inexact_integer)
}

fn percent_decoded(text: &str) -> Option<String> {
    let mut pieces = text.split('%');
    let mut bytes = pieces.next()?.as_bytes().to_vec();
    for piece in pieces {
        let (digits, rest) = piece.split_at_checked(2)?;
        bytes.push(u8::from_str_radix(digits, 16).ok()?);
        bytes.extend(rest.bytes());
    }
    String::from_utf8(bytes).ok()
}

/// Refuses a cycle of references with no way out, which could only generate until the token limit.
fn check_cycles(definitions: &Map<String, Value>) -> Result<(), String> {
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
    let list = |key: &str| schema[key].as_array().map_or(&[][..], Vec::as_slice);
    let is_required = |name: &String| list("required").iter().any(|required| required == name);
    let has_other_type = list("type").iter().any(|name| name != "object" && name != "array");
    let parts_end = || {
        let mut properties = schema["properties"].as_object().into_iter().flatten();
        properties.all(|(name, property)| ends(property) || !is_required(name))
            && (schema["minItems"].as_u64().unwrap_or(0) == 0 || schema.get("items").is_none_or(ends))
    };
    schema["$ref"].as_str().is_none_or(|path| !endless.contains(path.trim_start_matches("#/$defs/")))
        && list("allOf").iter().all(ends)
        && (list("anyOf").is_empty() || list("anyOf").iter().any(ends))
        && (has_other_type || parts_end())
}
