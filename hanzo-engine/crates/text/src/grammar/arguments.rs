//! Writes the Lark for the arguments of one tool call, in the model's own format.
//!
//! Most formats write the arguments as one JSON object, which llguidance constrains directly. The others put each
//! argument between tags and leave strings unquoted, so their rules are written here, property by property.
//!
//! Each function returns the body of a rule, and adds the rules that it refers to to a [`LarkWriter`].

use hanzo_engine_core::Tool;
use llguidance::regex_to_lark;
use serde_json::{Value, json};

use super::compiler::ExtraTokens;
use super::cost::Budget;
use super::lark::{ANY_TEXT, LarkWriter, quoted};
use super::schema::{Schema, Strictness, StringRule};
use super::tool_input::JSON_STRING_REST;
use super::{cost, schema};
use crate::tool_parser::{ArgumentTags, CallBody, allowed_types};

/// The limit on the Lark for one tool's tagged arguments.
const MAX_ARGUMENTS_BYTES: usize = 1 << 20;
/// The keywords that can bring in properties from other schemas.
const COMBINATORS: [&str; 4] = ["$ref", "allOf", "anyOf", "oneOf"];

/// Any well-formed arguments.
pub(super) fn any(body: &CallBody, lark: &mut LarkWriter) -> String {
    match body {
        CallBody::Tagged(tags) => {
            format!("({} {} {})*", quoted(tags.key_start), lark.until(tags.value_end), quoted(tags.newline))
        }
        _ => lark.json(&schema::any_object()),
    }
}

/// The one argument of a tool that takes text. The `input_start` token marks where the tool's own grammar starts.
pub(super) fn text_input(body: &CallBody, extra_tokens: ExtraTokens, lark: &mut LarkWriter) -> String {
    let name = Tool::TEXT_ARGUMENT;
    let input_start = format!("<[{}]>", extra_tokens.input_start);
    match body {
        CallBody::Tagged(tags) => {
            let key = quoted(&before_value(name, true, tags));
            format!("{key} {input_start} {} {}", lark.until(tags.value_end), quoted(tags.newline))
        }
        _ => format!(r#"/\{{[ \n]{{0,8}}"{name}": ?"/ {input_start} {JSON_STRING_REST} /[ \n]{{0,8}}\}}/"#),
    }
}

/// The arguments that the tool's schema accepts.
pub(super) fn matching_schema(
    tool: &Tool,
    body: &CallBody,
    lark: &mut LarkWriter,
    budget: &mut Budget,
) -> Result<String, String> {
    let strictness = if tool.strict { Strictness::Strict } else { Strictness::Lenient };
    let mut schema = tool.parameters.clone().unwrap_or_else(|| json!({"properties": {}}));
    schema["type"] = json!("object");
    if let CallBody::Tagged(tags) = body {
        return TaggedArguments { tool, schema: &schema, tags, strictness, lark, budget }.write();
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

fn required_names(schema: &Value) -> impl Iterator<Item = &str> {
    schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str)
}

/// Whether every name in `required` is also in `properties`.
fn lists_all_required(schema: &Value) -> bool {
    required_names(schema).all(|name| schema["properties"].get(name).is_some())
}

/// The text from the start of a tagged argument up to its value.
fn before_value(name: &str, is_string: bool, tags: &ArgumentTags) -> String {
    let value_start = if is_string { tags.string_start } else { tags.json_start };
    [tags.key_start, name, tags.key_end, value_start, tags.padding()].concat()
}

/// Writes the rules for a format that puts each argument between tags.
struct TaggedArguments<'a> {
    tool: &'a Tool,
    /// The schema of all the arguments.
    schema: &'a Value,
    tags: &'a ArgumentTags,
    strictness: Strictness,
    lark: &'a mut LarkWriter,
    budget: &'a mut Budget,
}

impl TaggedArguments<'_> {
    fn write(&mut self) -> Result<String, String> {
        let schema = self.schema;
        cost::check_size(schema.to_string().len())?;
        self.check_top_level_keywords()?;
        let Some(properties) = schema["properties"].as_object() else {
            if schema["additionalProperties"] == false || self.strictness == Strictness::Strict {
                return Ok(String::new());
            }
            return Err(unenforceable("additionalProperties"));
        };
        if properties.len() > cost::MAX_OPTIONAL {
            return Err(format!("an object has more than {} `properties`", cost::MAX_OPTIONAL));
        }

        let mut sequence = String::new();
        for (name, parameter) in properties {
            let is_string = allowed_types(self.tool, parameter).contains(&"string");
            let key = quoted(&before_value(name, is_string, self.tags));
            let value = self.write_value(parameter, is_string)?;
            let quantifier = if required_names(schema).any(|required| required == name) { "" } else { "?" };
            sequence += &format!("({key} {value} {}){quantifier} ", quoted(self.tags.newline));
            // The source can outgrow the schema, since each value copies the definitions that it refers to.
            if self.lark.source.len() > MAX_ARGUMENTS_BYTES {
                return Err(format!("its grammar is over the limit of {} MiB", MAX_ARGUMENTS_BYTES >> 20));
            }
        }
        Ok(sequence)
    }

    /// Refuses the keywords on the arguments as a whole that a sequence of tags cannot enforce.
    fn check_top_level_keywords(&self) -> Result<(), String> {
        for (keyword, value) in self.schema.as_object().into_iter().flatten() {
            let is_enforced = match keyword.as_str() {
                "type" | "properties" | "additionalProperties" => true,
                "required" => lists_all_required(self.schema),
                _ => false,
            };
            if is_enforced || !schema::constrains(keyword, value) {
                continue;
            }
            // Even a lenient schema cannot drop these, since the model could then not give their properties.
            let brings_properties = COMBINATORS.contains(&keyword.as_str()) || keyword == "required";
            if brings_properties || self.strictness == Strictness::Strict {
                return Err(unenforceable(keyword));
            }
        }
        Ok(())
    }

    /// Lark for one value and its closing tag.
    fn write_value(&mut self, parameter: &Value, is_string: bool) -> Result<String, String> {
        let schema = Schema::within(self.schema, parameter, self.strictness, self.budget)?;
        let end = [self.tags.padding(), self.tags.value_end].concat();
        if !is_string {
            return Ok(format!("{} {}", self.lark.json(&schema.into_json()), quoted(&end)));
        }
        if schema.string_rules.is_empty() {
            return Err("a string parameter can have no value".into());
        }
        let mut alternatives = Vec::new();
        for rule in &schema.string_rules {
            alternatives.push(self.write_string(rule, &end)?);
        }
        Ok(format!("({})", alternatives.join(" | ")))
    }

    /// Lark for an unquoted string that meets `rule`, followed by `end`.
    fn write_string(&mut self, rule: &StringRule, end: &str) -> Result<String, String> {
        if let Some(literal) = rule.literals.first() {
            return Ok(quoted(&format!("{literal}{end}")));
        }
        if !rule.formats.is_empty() && self.strictness == Strictness::Strict {
            return Err(unenforceable("format"));
        }
        let mut conditions: Vec<_> =
            rule.patterns.iter().map(|pattern| unanchored_terminal(pattern)).collect();
        match (rule.min_length, rule.max_length) {
            (0, usize::MAX) => {}
            (min, usize::MAX) => conditions.push(format!("/(?s:.{{{min},}})/")),
            (min, max) => conditions.push(format!("/(?s:.{{{min},{max}}})/")),
        }
        if conditions.is_empty() {
            return Ok(self.lark.until(self.tags.value_end));
        }
        // The tool parser ends a value at its first closing tag, so the value must not hold one.
        conditions.push(format!("~({ANY_TEXT} {} {ANY_TEXT})", quoted(self.tags.value_end)));
        Ok(self.lark.lazy_rule(&format!("({}) {}", conditions.join(" & "), quoted(end))))
    }
}

fn unenforceable(keyword: &str) -> String {
    format!("`{keyword}` cannot be enforced there, since this model writes each argument between tags")
}

/// A Lark terminal for every text in which `pattern` matches somewhere, which is what JSON Schema means by it.
fn unanchored_terminal(pattern: &str) -> String {
    let pattern = regex_to_lark(pattern, "dw");
    let branches: Vec<_> = top_level_branches(&pattern).into_iter().map(pad_branch).collect();
    format!("/{}/", branches.join("|"))
}

/// Allows any text on each side of a branch that is not anchored there.
fn pad_branch(branch: &str) -> String {
    const ANYTHING: &str = "(?s:.*)";
    let (before, branch) = match branch.strip_prefix('^') {
        Some(rest) => ("", rest),
        None => (ANYTHING, branch),
    };
    let backslashes = branch.trim_end_matches('$').bytes().rev().take_while(|&byte| byte == b'\\').count();
    let (branch, after) = match branch.strip_suffix('$') {
        Some(rest) if backslashes % 2 == 0 => (rest, ""),
        _ => (branch, ANYTHING),
    };
    format!("{before}(?:{branch}){after}")
}

/// Splits a regular expression at each `|` that is not escaped, in a class or in a group.
fn top_level_branches(pattern: &str) -> Vec<&str> {
    let mut group_depth = 0;
    let mut is_in_class = false;
    let mut is_escaped = false;
    let is_top_level_bar = |character| {
        match character {
            _ if is_escaped => is_escaped = false,
            '\\' => is_escaped = true,
            '[' | ']' => is_in_class = character == '[',
            _ if is_in_class => {}
            '(' => group_depth += 1,
            ')' => group_depth -= 1,
            _ => return character == '|' && group_depth == 0,
        }
        false
    };
    pattern.split(is_top_level_bar).collect()
}
