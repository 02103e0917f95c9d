//! Writes the Lark for arguments that are pairs of a key and a value, property by property.

use hanzo_engine_core::Tool;
use serde_json::Value;

use super::arguments::{COMBINATORS, lists_all_required, required_names};
use super::cost::{self, Budget};
use super::lark::{LarkWriter, Member, quoted, spelt};
use super::notation::{ANY_KEY, ValueWriter};
use super::raw_string::{self, unenforceable};
use super::schema::{self, Schema, Strictness};
use super::tool_input::JSON_STRING_REST;
use crate::tool_parser::markup::KEY;
use crate::tool_parser::{Delimiters, Notation, PairSpelling, allowed_types};

/// The delimiters of a raw string, if something closes it. Otherwise grammars have strings quoted.
fn closed_string(pairs: &PairSpelling) -> Option<&Delimiters> {
    pairs.raw_string.as_ref().filter(|string| !string.close.is_empty())
}

/// Any well-formed pairs.
pub(super) fn any(pairs: &PairSpelling, lark: &mut LarkWriter) -> String {
    let mut forms = Vec::new();
    if let Some(string) = closed_string(pairs) {
        forms.push((string.open.clone(), until_close(string, lark)));
    }
    if pairs.marks_strings() || closed_string(pairs).is_none() {
        let value = if closed_string(pairs).is_none() || pairs.value.close.trim().is_empty() {
            let value = ValueWriter::new(pairs, &pairs.lists, &Value::Null, Strictness::Lenient, lark).any();
            format!("{value} {}", spelt(&pairs.value.close))
        } else {
            until_close(&pairs.value, lark)
        };
        forms.push((pairs.value.open.clone(), value));
    }
    let pair = Member { forms, is_required: false };
    format!("({} {}*)?", pair.after(""), pair.after(&pairs.separator))
}

/// Any text and then the closing markup, which may repeat the key.
fn until_close(delimiters: &Delimiters, lark: &mut LarkWriter) -> String {
    match delimiters.closing_text().split_once(KEY) {
        Some((before, after)) => format!("{} {ANY_KEY} {}", lark.until(before), spelt(after)),
        None => lark.until(delimiters.closing_text()),
    }
}

/// The delimiters of a tool's text input, if that is written as it is. Otherwise it is a JSON string.
pub(super) fn raw_input(pairs: &PairSpelling) -> Option<Delimiters> {
    let string = closed_string(pairs).filter(|_| !takes_json_strings(pairs))?;
    Some(string.for_key(Tool::TEXT_ARGUMENT))
}

/// Whether a string may also be given in double quotes with escapes, as in Python. It can then hold a single quote.
fn takes_json_strings(pairs: &PairSpelling) -> bool {
    closed_string(pairs).is_none_or(|string| string.close == "'" && pairs.value.close.is_empty())
}

/// Writes the rules for the pairs that a tool's schema accepts.
pub(super) struct PairWriter<'a> {
    pub tool: &'a Tool,
    /// The schema of all the arguments.
    pub schema: &'a Value,
    pub pairs: &'a PairSpelling,
    pub strictness: Strictness,
    pub lark: &'a mut LarkWriter,
    pub budget: &'a mut Budget,
}

impl PairWriter<'_> {
    pub fn write(&mut self) -> Result<String, String> {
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

        let mut members = Vec::new();
        for (name, parameter) in properties {
            let is_required = required_names(schema).any(|required| required == name);
            members.push(Member { forms: self.write_forms(name, parameter)?, is_required });
            self.lark.check_size()?;
        }
        Ok(self.lark.members(&members, &self.pairs.separator))
    }

    /// Refuses the keywords on the arguments as a whole that a sequence of pairs cannot enforce.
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

    /// The ways to write one argument: as a raw string, and as any other value.
    fn write_forms(&mut self, name: &str, parameter: &Value) -> Result<Vec<(String, String)>, String> {
        let pairs = self.pairs;
        let types = allowed_types(self.tool, parameter);
        let schema = Schema::within(self.schema, parameter, self.strictness, self.budget)?;

        let mut forms = Vec::new();
        let may_be_string =
            (types.is_empty() || types.contains(&"string")) && !schema.string_rules.is_empty();
        let string = closed_string(pairs).filter(|_| may_be_string).map(|string| string.for_key(name));
        if let Some(string) = &string {
            let mut alternatives = Vec::new();
            for rule in &schema.string_rules {
                alternatives.push(raw_string::write(rule, string, self.strictness, self.lark)?);
            }
            forms.push((string.open.clone(), self.lark.rule(&alternatives.join(" | "))));
        }
        let has_other_form = pairs.marks_strings() && (types != ["string"] || takes_json_strings(pairs));
        if string.is_none() || has_other_form {
            let value = pairs.value.for_key(name);
            let notation = if types.contains(&"object") { &pairs.objects } else { &pairs.lists };
            // The other form of a raw string is JSON's.
            let notation = if types == ["string"] && closed_string(pairs).is_some() {
                &Notation::Json
            } else {
                notation
            };
            let json = schema.into_json();
            let rest =
                ValueWriter::new(pairs, notation, &json, self.strictness, self.lark).write(&json, &value)?;
            forms.push((value.open, self.lark.rule(&rest)));
        }
        Ok(forms)
    }
}

/// The one argument of a tool that takes text. `input_start` is the token at which the tool's own grammar starts.
pub(super) fn text_input(pairs: &PairSpelling, input_start: &str, lark: &mut LarkWriter) -> String {
    if let Some(string) = raw_input(pairs) {
        return format!("{} {input_start} {}", spelt(&string.open), lark.until(string.closing_text()));
    }
    let Delimiters { open, close } = pairs.value.for_key(Tool::TEXT_ARGUMENT);
    format!("{} {input_start} {JSON_STRING_REST} {}", spelt(&format!("{open}\"")), quoted(&close))
}
