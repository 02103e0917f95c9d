//! The Lark rules for the arguments of one tool, in the format that the model writes.

use hanzo_engine_core::Tool;
use llguidance::regex_to_lark;
use serde_json::{Value, json};

use super::compiler::ExtraTokens;
use super::cost::Budget;
use super::input::JSON_STRING_REST;
use super::rules::{ANY_TEXT, Lark, quoted};
use super::schema::{Schema, Strictness};
use super::shape::StringRule;
use super::{cost, schema};
use crate::tool_parser::{ArgumentTags, CallBody, allowed_types};

const MAX_ARGUMENTS_BYTES: usize = 1 << 20;
const COMBINATORS: [&str; 4] = ["$ref", "allOf", "anyOf", "oneOf"];

/// Any arguments at all, as long as they are well formed.
pub(super) fn any(body: &CallBody, lark: &mut Lark) -> String {
    match body {
        CallBody::Tagged(tags) => {
            format!("({} {} {})*", quoted(tags.key), lark.until(tags.value_end), quoted(tags.newline))
        }
        _ => lark.json(&schema::any_object()),
    }
}

/// The one argument of a tool that takes text. Its own grammar is applied from the `input_start` token on.
pub(super) fn text(body: &CallBody, extra: ExtraTokens, lark: &mut Lark) -> String {
    let (name, start) = (Tool::TEXT_ARGUMENT, extra.input_start);
    match body {
        CallBody::Tagged(tags) => {
            let key = quoted(&key_of(name, true, tags));
            format!("{key} <[{start}]> {} {}", lark.until(tags.value_end), quoted(tags.newline))
        }
        _ => format!(r#"/\{{[ \n]{{0,8}}"{name}": ?"/ <[{start}]> {JSON_STRING_REST} /[ \n]{{0,8}}\}}/"#),
    }
}

/// Arguments that the tool's schema accepts.
pub(super) fn of_schema(
    tool: &Tool,
    body: &CallBody,
    lark: &mut Lark,
    budget: &mut Budget,
) -> Result<String, String> {
    let strictness = if tool.strict { Strictness::Strict } else { Strictness::Lenient };
    let mut schema = tool.parameters.clone().unwrap_or_else(|| json!({"properties": {}}));
    schema["type"] = json!("object");
    if let CallBody::Tagged(tags) = body {
        return Tagged { tool, document: &schema, tags, strictness, lark, budget }.arguments();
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

fn required(schema: &Value) -> impl Iterator<Item = &str> {
    schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str)
}

fn lists_all_required(schema: &Value) -> bool {
    required(schema).all(|name| schema["properties"].get(name).is_some())
}

pub(super) fn padding(tags: &ArgumentTags) -> &'static str {
    if tags.padded { tags.newline } else { "" }
}

/// All that comes before a value.
fn key_of(name: &str, is_string: bool, tags: &ArgumentTags) -> String {
    [tags.key, name, tags.key_end, tags.value[usize::from(!is_string)], padding(tags)].concat()
}

/// Writes the rules for a format that puts each argument between tags, and strings bare.
struct Tagged<'a> {
    tool: &'a Tool,
    document: &'a Value,
    tags: &'a ArgumentTags,
    strictness: Strictness,
    lark: &'a mut Lark,
    budget: &'a mut Budget,
}

impl Tagged<'_> {
    fn arguments(&mut self) -> Result<String, String> {
        let schema = self.document;
        cost::check_size(schema.to_string().len())?;
        let is_enforced = |keyword: &str| match keyword {
            "type" | "properties" | "additionalProperties" => true,
            "required" => lists_all_required(schema),
            _ => false,
        };
        for (keyword, value) in schema.as_object().into_iter().flatten() {
            if schema::constrains(keyword, value) && !is_enforced(keyword) {
                // Without the properties that these bring, the tool could not be called properly at all.
                let brings_properties = COMBINATORS.contains(&keyword.as_str()) || keyword == "required";
                if brings_properties || self.strictness == Strictness::Strict {
                    return Err(self.unenforceable(keyword));
                }
            }
        }
        let Some(properties) = schema["properties"].as_object() else {
            let is_closed = schema["additionalProperties"] == false || self.strictness == Strictness::Strict;
            return if is_closed {
                Ok(String::new())
            } else {
                Err(self.unenforceable("additionalProperties"))
            };
        };
        if properties.len() > cost::MAX_OPTIONAL {
            return Err(format!("an object has more than {} `properties`", cost::MAX_OPTIONAL));
        }

        let mut sequence = String::new();
        for (name, parameter) in properties {
            let is_string = allowed_types(self.tool, parameter, 0).contains(&"string");
            let key = quoted(&key_of(name, is_string, self.tags));
            let value = self.value(parameter, is_string)?;
            let mark = if required(schema).any(|required| required == name) { "" } else { "?" };
            sequence += &format!("({key} {value} {}){mark} ", quoted(self.tags.newline));
            // Each value has its own copy of the definitions that it refers to.
            if self.lark.source.len() > MAX_ARGUMENTS_BYTES {
                return Err(format!("its grammar is over the limit of {} MiB", MAX_ARGUMENTS_BYTES >> 20));
            }
        }
        Ok(sequence)
    }

    /// A value and its closing tag.
    fn value(&mut self, parameter: &Value, is_string: bool) -> Result<String, String> {
        let schema = Schema::within(self.document, parameter, self.strictness, self.budget)?;
        let end = format!("{}{}", padding(self.tags), self.tags.value_end);
        if !is_string {
            return Ok(format!("{} {}", self.lark.json(&schema.into_json()), quoted(&end)));
        }
        if schema.strings.is_empty() {
            return Err("a string parameter can have no value".into());
        }
        let choices: Result<Vec<_>, _> = schema.strings.iter().map(|rule| self.string(rule, &end)).collect();
        Ok(format!("({})", choices?.join(" | ")))
    }

    fn string(&mut self, rule: &StringRule, end: &str) -> Result<String, String> {
        if let Some(literal) = rule.literals.first() {
            return Ok(quoted(&format!("{literal}{end}")));
        }
        if !rule.formats.is_empty() && self.strictness == Strictness::Strict {
            return Err(self.unenforceable("format"));
        }
        let mut operands: Vec<_> = rule.patterns.iter().map(|pattern| whole_match(pattern)).collect();
        match (rule.min_length, rule.max_length) {
            (0, usize::MAX) => {}
            (min, usize::MAX) => operands.push(format!("/(?s:.{{{min},}})/")),
            (min, max) => operands.push(format!("/(?s:.{{{min},{max}}})/")),
        }
        if operands.is_empty() {
            return Ok(self.lark.until(self.tags.value_end));
        }
        // The value is read up to its first closing tag, so it must not hold one.
        operands.push(format!("~({ANY_TEXT} {} {ANY_TEXT})", quoted(self.tags.value_end)));
        Ok(self.lark.rule("[lazy]", &format!("({}) {}", operands.join(" & "), quoted(end))))
    }

    fn unenforceable(&self, keyword: &str) -> String {
        format!("`{keyword}` cannot be enforced there, since this model writes each argument between tags")
    }
}

/// A Lark terminal for the whole of each text in which `pattern` matches somewhere.
fn whole_match(pattern: &str) -> String {
    let pattern = regex_to_lark(pattern, "dw");
    let widen = |branch: &str| {
        let escapes = branch.trim_end_matches('$').bytes().rev().take_while(|&byte| byte == b'\\').count();
        let before = branch.strip_prefix('^').map_or("(?s:.*)", |_| "");
        let branch = branch.strip_prefix('^').unwrap_or(branch);
        match branch.strip_suffix('$').filter(|_| escapes % 2 == 0) {
            Some(branch) => format!("{before}(?:{branch})"),
            None => format!("{before}(?:{branch})(?s:.*)"),
        }
    };
    let (mut groups, mut is_in_class, mut is_escaped) = (0, false, false);
    let is_top_level_bar = |character| {
        match character {
            _ if is_escaped => is_escaped = false,
            '\\' => is_escaped = true,
            '[' | ']' => is_in_class = character == '[',
            _ if is_in_class => {}
            '(' => groups += 1,
            ')' => groups -= 1,
            _ => return character == '|' && groups == 0,
        }
        false
    };
    format!("/{}/", pattern.split(is_top_level_bar).map(widen).collect::<Vec<_>>().join("|"))
}
