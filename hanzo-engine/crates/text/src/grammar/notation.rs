//! Writes the Lark for a value in a format's own notation, such as Python's literals.
//!
//! The tool parser takes JSON in the place of any notation. So a part of a schema that is too involved to follow here
//! is left to llguidance's JSON compiler, and is still enforced.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::arguments::{lists_all_required, required_names};
use super::lark::{LarkWriter, Member, quoted};
use super::raw_string;
use super::schema::{self, Strictness, StringRule};
use crate::tool_parser::{Delimiters, LiteralStyle, Notation, PairSpelling};

/// A terminal for a key that no schema names.
pub(super) const ANY_KEY: &str = r#"/[^\s<>"'=:,(){}\[\]\/]{1,64}/"#;
const ESCAPED_STRING: &str = r#"/'([^'\\\n]|\\.)*'|"([^"\\\n]|\\.)*"/"#;
const NUMBER: &str = r"/-?(0|[1-9][0-9]{0,19})(\.[0-9]{1,20})?([eE][+-]?[0-9]{1,2})?/";
/// Templates show earlier calls through Python's `str` as often as through JSON, and models copy them.
const TRUE: &str = r#""true" | "True""#;
const FALSE: &str = r#""false" | "False""#;
const NULL: &str = r#""null" | "None""#;

/// The largest bound on a list's length that is counted here.
const MAX_COUNTED_ITEMS: u64 = 1000;
const NO_MARKUP: Delimiters = Delimiters { open: String::new(), close: String::new() };

/// The keywords of a root schema that constrain nothing themselves.
const ROOT_KEYWORDS: [&str; 2] = ["$defs", "x-guidance"];
/// The keywords that are followed here beside a `type`.
const FOLLOWED: [&str; 16] = [
    "type",
    "properties",
    "required",
    "additionalProperties",
    "items",
    "minItems",
    "maxItems",
    "pattern",
    "format",
    "minLength",
    "maxLength",
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "multipleOf",
];

pub(super) struct ValueWriter<'a> {
    pairs: &'a PairSpelling,
    notation: &'a Notation,
    /// The rewritten schema, which has the definitions and llguidance's options.
    root: &'a Value,
    strictness: Strictness,
    lark: &'a mut LarkWriter,
    /// The rule for each reference, with the markup that closes its value.
    references: HashMap<(String, String), String>,
    any_rule: Option<String>,
}

impl<'a> ValueWriter<'a> {
    pub fn new(
        pairs: &'a PairSpelling,
        notation: &'a Notation,
        root: &'a Value,
        strictness: Strictness,
        lark: &'a mut LarkWriter,
    ) -> Self {
        Self { pairs, notation, root, strictness, lark, references: HashMap::new(), any_rule: None }
    }

    /// Lark for a value that `schema` accepts, and then the closing markup of `around`.
    pub fn write(&mut self, schema: &Value, around: &Delimiters) -> Result<String, String> {
        self.lark.check_size()?;
        let close = quoted(&around.close);
        let keywords = schema.as_object().into_iter().flatten().map(|(keyword, _)| keyword.as_str());
        let keywords: Vec<_> = keywords.filter(|keyword| !ROOT_KEYWORDS.contains(keyword)).collect();
        let is_json = *self.notation == Notation::Json;

        let alternatives = match keywords[..] {
            [] if *schema != false && self.has_tags() => return Ok(self.lark.until(around.closing_text())),
            [] if *schema != false => return Ok(format!("{} {close}", self.any())),
            ["$ref"] if !is_json => return self.write_reference(schema, around),
            ["anyOf"] if !is_json => self.write_each(&schema["anyOf"], around)?,
            ["allOf"] if !is_json && schema["allOf"][1].is_null() => {
                self.write_each(&schema["allOf"], around)?
            }
            ["enum" | "const"] | ["type", "enum" | "const"] | ["enum" | "const", "type"] if !is_json => {
                let constants = schema["enum"].as_array().into_iter().flatten().chain(schema.get("const"));
                constants.map(|constant| self.write_constant(constant, around)).collect()
            }
            _ if keywords.contains(&"type") && keywords.iter().all(|keyword| FOLLOWED.contains(keyword)) => {
                let types =
                    schema["type"].as_array().map_or(std::slice::from_ref(&schema["type"]), Vec::as_slice);
                let typed = types.iter().map(|name| self.write_typed(name, schema, around));
                typed.collect::<Result<_, _>>()?
            }
            _ => Vec::new(),
        };
        if alternatives.is_empty() {
            return Ok(format!("{} {close}", self.write_json(schema)));
        }
        Ok(self.lark.rule(&alternatives.join(" | ")))
    }

    /// The name of a rule for any value.
    pub fn any(&mut self) -> String {
        let Notation::Literal(style) = self.notation else {
            let json = self.write_json(&json!({}));
            return self.lark.rule(&format!("{json} | \"True\" | \"False\" | \"None\""));
        };
        if let Some(name) = &self.any_rule {
            return name.clone();
        }
        let name = self.lark.next_name();
        self.any_rule = Some(name.clone());
        let string = self.any_string(style);
        let list = format!("\"[\" ({name} ({} {name})*)? \"]\"", comma(style));
        let object = self.any_members(style, &name);
        self.lark.define(&name, &[&string, &list, &object, NUMBER, TRUE, FALSE, NULL].join(" | "));
        name
    }

    fn has_tags(&self) -> bool {
        matches!(self.notation, Notation::Tags { .. })
    }

    fn write_each(&mut self, schemas: &Value, around: &Delimiters) -> Result<Vec<String>, String> {
        schemas.as_array().into_iter().flatten().map(|schema| self.write(schema, around)).collect()
    }

    fn write_reference(&mut self, schema: &Value, around: &Delimiters) -> Result<String, String> {
        let reference = schema["$ref"].as_str().unwrap_or_default();
        let key = (reference.to_owned(), around.close.clone());
        if let Some(name) = self.references.get(&key) {
            return Ok(name.clone());
        }
        let name = self.lark.next_name();
        self.references.insert(key, name.clone());
        let target = self.root.pointer(reference.trim_start_matches('#')).ok_or("a `$ref` has no target")?;
        let body = self.write(target, around)?;
        self.lark.define(&name, &body);
        Ok(name)
    }

    fn write_json(&mut self, schema: &Value) -> String {
        let mut schema = if schema.is_object() { schema.clone() } else { json!({"allOf": [schema]}) };
        if schema.to_string().contains("\"$ref\"") {
            schema["$defs"] = self.root["$defs"].clone();
        }
        schema["x-guidance"] = self.root.get("x-guidance").cloned().unwrap_or_else(schema::default_options);
        self.lark.json(&schema)
    }

    fn write_constant(&self, constant: &Value, around: &Delimiters) -> String {
        let json = quoted(&constant.to_string());
        let value = match (constant, self.notation) {
            (Value::Null, _) => NULL.into(),
            (Value::Bool(true), _) => TRUE.into(),
            (Value::Bool(false), _) => FALSE.into(),
            (Value::String(text), Notation::Tags { .. }) => {
                return quoted(&format!("{text}{}", around.close));
            }
            (Value::String(text), Notation::Literal(style)) => write_string_constant(text, style),
            _ => json,
        };
        format!("({value}) {}", quoted(&around.close))
    }

    /// Lark for the values of one type that `schema` accepts.
    fn write_typed(&mut self, name: &Value, schema: &Value, around: &Delimiters) -> Result<String, String> {
        let rule = StringRule::of_keywords(schema);
        let has_listed_members = schema["properties"].as_object().is_some_and(|map| !map.is_empty());
        let is_open = !schema["additionalProperties"].is_null() && schema["additionalProperties"] != false;
        let value = match (name.as_str().unwrap_or_default(), self.notation) {
            ("null", Notation::Tags { .. }) => format!("({NULL})?"),
            ("null", _) => format!("({NULL})"),
            ("boolean", _) => format!("({TRUE} | {FALSE})"),
            ("string", Notation::Tags { .. }) => {
                return raw_string::write(&rule, around, self.strictness, self.lark);
            }
            ("string", Notation::Literal(style)) if rule.is_free() => self.any_string(style),
            ("string", Notation::Literal(style)) if !style.has_escapes() && rule.formats.is_empty() => {
                let quotes = Delimiters { open: style.quote.clone(), close: style.quote.clone() };
                format!(
                    "{} {}",
                    quoted(&style.quote),
                    raw_string::write(&rule, &quotes, self.strictness, self.lark)?
                )
            }
            ("array", Notation::Literal(_) | Notation::Tags { .. }) => self.write_list(schema)?,
            ("object", Notation::Literal(_) | Notation::Tags { .. })
                if has_listed_members && !is_open && lists_all_required(schema) =>
            {
                self.write_object(schema)?
            }
            ("object", Notation::Literal(style))
                if !has_listed_members
                    && required_names(schema).next().is_none()
                    && schema["additionalProperties"] != false =>
            {
                let value = self.write(&schema["additionalProperties"], &NO_MARKUP)?;
                self.any_members(style, &value)
            }
            _ => {
                let mut narrowed = schema.clone();
                narrowed["type"] = name.clone();
                self.write_json(&narrowed)
            }
        };
        Ok(format!("{value} {}", quoted(&around.close)))
    }

    fn write_list(&mut self, schema: &Value) -> Result<String, String> {
        let (brackets, around, separator) = match self.notation {
            Notation::Literal(style) => (["[", "]"], NO_MARKUP, format!(",{}", style.space)),
            _ => {
                let Notation::Tags { item } = &self.pairs.lists else { return Ok(self.write_json(schema)) };
                (["", ""], self.pairs.value.for_key(item), String::new())
            }
        };
        let item = Member {
            forms: vec![(around.open.clone(), self.write(&schema["items"], &around)?)],
            is_required: true,
        };
        let (first, next) = (item.after(""), item.after(&separator));
        let min = schema["minItems"].as_u64().unwrap_or(0);
        let more = match schema["maxItems"].as_u64() {
            Some(max) if max < min.max(1) || max > MAX_COUNTED_ITEMS => return Ok(self.write_json(schema)),
            _ if min > MAX_COUNTED_ITEMS => return Ok(self.write_json(schema)),
            Some(1) => String::new(),
            Some(max) => format!("{next}{{{},{}}}", min.saturating_sub(1), max - 1),
            None if min > 1 => format!("{next}{{{},}}", min - 1),
            None => format!("{next}*"),
        };
        let quantifier = if min == 0 { "?" } else { "" };
        Ok(format!("{} ({first} {more}){quantifier} {}", quoted(brackets[0]), quoted(brackets[1])))
    }

    fn write_object(&mut self, schema: &Value) -> Result<String, String> {
        let mut members = Vec::new();
        for (key, property) in schema["properties"].as_object().into_iter().flatten() {
            let around = match self.notation {
                Notation::Literal(style) => Delimiters { open: key_text(key, style), close: String::new() },
                _ => self.pairs.value.for_key(key),
            };
            let value = self.write(property, &around)?;
            let is_required = required_names(schema).any(|required| required == key);
            members.push(Member { forms: vec![(around.open, value)], is_required });
        }
        Ok(match self.notation {
            Notation::Literal(style) => {
                format!("\"{{\" {} \"}}\"", self.lark.members(&members, &format!(",{}", style.space)))
            }
            _ => self.lark.members(&members, ""),
        })
    }

    fn any_string(&mut self, style: &LiteralStyle) -> String {
        if style.has_escapes() {
            return ESCAPED_STRING.into();
        }
        format!("{} {}", quoted(&style.quote), self.lark.until(&style.quote))
    }

    /// An object with any keys, each of which has a `value`.
    fn any_members(&mut self, style: &LiteralStyle, value: &str) -> String {
        let key = if style.quotes_keys { self.any_string(style) } else { ANY_KEY.into() };
        let member = self.lark.rule(&format!("{key} {} {value}", quoted(&format!(":{}", style.space))));
        format!("\"{{\" ({member} ({} {member})*)? \"}}\"", comma(style))
    }
}

fn comma(style: &LiteralStyle) -> String {
    quoted(&format!(",{}", style.space))
}

/// `text` between the style's quotes, if it needs no escapes there.
fn plainly_quoted(text: &str, style: &LiteralStyle) -> Option<String> {
    let needs_escapes = text.contains(&style.quote) || (style.has_escapes() && text.contains(['\\', '\n']));
    (!needs_escapes).then(|| format!("{0}{text}{0}", style.quote))
}

fn write_string_constant(text: &str, style: &LiteralStyle) -> String {
    let json = quoted(&Value::from(text).to_string());
    match plainly_quoted(text, style) {
        Some(plain) if style.has_escapes() => format!("{} | {json}", quoted(&plain)),
        Some(plain) => quoted(&plain),
        None => json,
    }
}

/// A member up to its value.
fn key_text(key: &str, style: &LiteralStyle) -> String {
    let is_bare = !style.quotes_keys && !key.contains([':', ',', '{', '}', '[', ']', '"', '\'', '\n']);
    let plain = if is_bare { Some(key.into()) } else { plainly_quoted(key, style) };
    format!("{}:{}", plain.unwrap_or_else(|| Value::from(key).to_string()), style.space)
}
