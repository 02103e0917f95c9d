//! Copies a schema of any draft into the one form that is checked and compiled.
//!
//! The copy has only the keywords that constrain a value. Each `$ref` in it points into its own `$defs`, and each
//! `oneOf` has become a marked `anyOf` inside `allOf`.

use std::collections::HashMap;

use llguidance::derivre::RegexBuilder;
use llguidance::regex_to_lark;
use percent_encoding::percent_decode_str;
use serde_json::{Map, Value, json};

use super::keywords::{UNENFORCEABLE, constrains};
use super::{ONE_OF_MARK, Strictness, items_of, search_regex};
use crate::grammar::cost::{Budget, Measure};

const MAX_REFERENCES: usize = 1000;
/// llguidance holds numbers as floats, which are exact only up to this.
const MAX_EXACT_INTEGER: u64 = 1 << 53;

/// Rewrites `schema`, whose references point into `document`. The result is always an object with `$defs`.
pub(super) fn rewrite(
    document: &Value,
    schema: &Value,
    strictness: Strictness,
    budget: &mut Budget,
) -> Result<Value, String> {
    let mut rewriter = Rewriter {
        document,
        strictness,
        budget,
        names: HashMap::new(),
        definitions: Map::new(),
        identified: None,
    };
    let mut json = rewriter.rewrite(schema, document)?;
    if !json.is_object() {
        json = json!({"allOf": [json]});
    }
    json["$defs"] = rewriter.definitions.into();
    Ok(json)
}

struct Rewriter<'a, 'b> {
    document: &'a Value,
    strictness: Strictness,
    budget: &'b mut Budget,
    /// The name under `$defs` of each schema that is referred to, by its address.
    names: HashMap<*const Value, String>,
    definitions: Map<String, Value>,
    /// Each `$id` and `#anchor` in the document, with its schema. It is built when a reference first needs it.
    identified: Option<Vec<(String, &'a Value)>>,
}

impl<'a> Rewriter<'a, '_> {
    /// `resource` is the nearest enclosing schema with an `$id`, from which JSON pointers start.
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
                        list = json!([{"anyOf": list, "$comment": ONE_OF_MARK}]);
                    }
                    let all_of = rewritten.entry("allOf").or_insert_with(|| json!([]));
                    if let (Value::Array(all_of), Value::Array(more)) = (all_of, list) {
                        all_of.extend(more);
                    }
                    continue;
                }
                "$ref" => self.hoist_reference(value, resource)?.into(),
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
    fn hoist_reference(&mut self, reference: &Value, resource: &'a Value) -> Result<String, String> {
        let reference = reference.as_str().ok_or("`$ref` must be a string")?;
        let (target, resource) = self
            .resolve(reference, resource)
            .ok_or_else(|| format!("the `$ref` to `{reference:.200}` names no part of this schema"))?;
        let address = std::ptr::from_ref(target);
        if !self.names.contains_key(&address) {
            if self.names.len() == MAX_REFERENCES {
                return Err(format!("`$ref` names more than {MAX_REFERENCES} definitions"));
            }
            let name = self.definition_name(reference);
            self.names.insert(address, name.clone());
            // This reserves the name and its place while the target's own references are hoisted.
            self.definitions.insert(name.clone(), Value::Null);
            let definition = self.rewrite(target, resource)?;
            self.definitions.insert(name, definition);
        }
        Ok(format!("#/$defs/{}", self.names[&address]))
    }

    /// An unused name under `$defs`. It keeps the client's own name if it can, so that errors are readable.
    fn definition_name(&self, reference: &str) -> String {
        let last_segment = reference.rsplit(['/', '#']).next().unwrap_or_default();
        let letters = last_segment.chars().filter(|&letter| letter.is_ascii_alphanumeric() || letter == '_');
        let mut name: String = letters.take(64).collect();
        if name.is_empty() || self.definitions.contains_key(&name) {
            name += &format!("-{}", self.names.len());
        }
        name
    }

    /// The target of a reference, and the resource that it is in. Nothing is ever fetched.
    fn resolve(&mut self, reference: &str, resource: &'a Value) -> Option<(&'a Value, &'a Value)> {
        let (uri, fragment) = reference.split_once('#').unwrap_or((reference, ""));
        let resource = if uri.is_empty() { resource } else { self.find_identified(uri)? };
        let target = if fragment.is_empty() || fragment.starts_with('/') {
            resource.pointer(&percent_decode_str(fragment).decode_utf8().ok()?)?
        } else {
            self.find_identified(&format!("#{fragment}"))?
        };
        Some((target, resource))
    }

    /// The only schema with this `$id` or `#anchor`. Of the reference and the `$id`, either may be a relative path.
    fn find_identified(&mut self, name: &str) -> Option<&'a Value> {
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
    value.as_object().into_iter().flat_map(Map::values).chain(items_of(value))
}

fn has_inexact_integer(value: &Value) -> bool {
    let magnitude = value.as_u64().or(value.as_i64().map(i64::unsigned_abs));
    magnitude.is_some_and(|magnitude| magnitude > MAX_EXACT_INTEGER)
        || children(value).any(has_inexact_integer)
}
