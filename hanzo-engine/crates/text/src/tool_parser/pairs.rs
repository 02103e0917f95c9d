//! Reads arguments that are written as pairs of a key and a value, and writes them out as one JSON object.

use hanzo_engine_core::Tool;
use serde_json::Value;

use super::argument_types::{allowed_types, allows, part_schema};
use super::literal;
use super::markup::{self, Halt, first_match, trailing_space};
use super::syntax::{Delimiters, Notation, PairSpelling};
use crate::detokenizer::strip_partial_marker;

const MAX_DEPTH: usize = 100;

pub(super) struct PairReader<'a> {
    pub pairs: &'a PairSpelling,
    pub call_ends: &'a [String],
    pub tool: Option<&'a Tool>,
    /// Whether the reply has ended, so that no more text will come.
    pub is_last: bool,
}

/// An argument, read up to its value.
struct Opened<'t> {
    key: &'t str,
    delimiters: Delimiters,
    kind: Kind,
    rest: &'t str,
}

/// What an argument's markup says of its value.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    RawString,
    Literal,
    Unknown,
}

impl PairReader<'_> {
    /// Checks that `text` starts with an argument, or with the end of the call.
    pub fn check_start(&self, text: &str) -> Result<(), Halt> {
        let ends_with_reply = self.is_last && self.call_ends.is_empty() && text.trim().is_empty();
        if ends_with_reply { Ok(()) } else { self.open_next(text, "").map(drop) }
    }

    /// Appends to `json` as much as is certain, and returns the text after the last argument.
    pub fn read_all<'t>(&self, mut text: &'t str, json: &mut String) -> Result<&'t str, Halt> {
        json.push('{');
        let mut separator = "";
        loop {
            let opened = match self.open_next(text, separator) {
                Ok(Some(opened)) => opened,
                Err(Halt::NeedsMoreText) if !self.is_last => return Err(Halt::NeedsMoreText),
                _ => break,
            };
            match self.read_value(&opened, json) {
                Ok(rest) => text = rest,
                Err(Halt::NeedsMoreText) => return Err(Halt::NeedsMoreText),
                Err(Halt::Mismatch) => break,
            }
            separator = &self.pairs.separator;
        }
        json.push('}');
        Ok(text)
    }

    /// Reads `separator` and the start of an argument. It returns `None` if the call ends instead.
    fn open_next<'t>(&self, text: &'t str, separator: &str) -> Result<Option<Opened<'t>>, Halt> {
        match first_match(self.call_ends.iter().map(|end| markup::read(end, text))) {
            Err(Halt::Mismatch) => {}
            outcome => return outcome.map(|_| None),
        }
        let text = markup::read(separator, text)?.rest;
        let pairs = self.pairs;
        let is_marked = pairs.marks_strings();
        let candidates = [
            (pairs.guarded_string.as_ref(), Kind::RawString),
            (pairs.raw_string.as_ref(), if is_marked { Kind::RawString } else { Kind::Unknown }),
            (is_marked.then_some(&pairs.value), Kind::Literal),
        ];
        first_match(candidates.into_iter().map(|(delimiters, kind)| {
            let delimiters = delimiters.ok_or(Halt::Mismatch)?;
            let found = markup::read(&delimiters.open, text)?;
            Ok(Some(Opened {
                key: found.key,
                delimiters: delimiters.for_key(found.key),
                kind,
                rest: found.rest,
            }))
        }))
    }

    /// Appends an argument to `json`, and returns the text after it.
    fn read_value<'t>(&self, opened: &Opened<'t>, json: &mut String) -> Result<&'t str, Halt> {
        let Opened { key, ref delimiters, kind, rest: text } = *opened;
        let mut append = |value: &str| {
            let separator = if json == "{" { "" } else { ", " };
            *json += &format!("{separator}{}: {value}", Value::from(key));
        };
        let is_literal = match kind {
            Kind::Literal => delimiters.close.trim().is_empty() || self.pairs.raw_string.is_none(),
            // Where nothing closes a string, a model may give it quotes.
            _ => delimiters.close.is_empty() && text.starts_with(['"', '\'']),
        };
        if is_literal {
            let (value, rest) = literal::read(text, self.raw_quote())?;
            let rest = markup::read(&delimiters.close, rest)?.rest;
            append(&value);
            return Ok(rest);
        }
        let schema = self.tool.map_or(&Value::Null, |tool| tool.parameter_schema(key));
        if let Some((value, rest)) = self.read_nested(text, delimiters, schema, 0)? {
            append(&value);
            return Ok(rest);
        }

        let types = self.types(schema);
        let closing = delimiters.closing_text();
        if let Some(len) = self.value_len(text, closing) {
            append(&self.text_to_json(strip_padding(&text[..len], delimiters), kind, &types));
            return Ok(&text[len + closing.len()..]);
        }
        // A value that can only be a string is streamed as it comes, without its closing quote.
        if is_string(kind, &types) && !self.pairs.has_entities {
            let certain = text.split_once(closing).map(|(before, _)| before);
            let certain = certain.unwrap_or_else(|| strip_partial_marker(text, &[closing]));
            if !trailing_space(&delimiters.open).starts_with(certain) {
                let quoted = Value::from(strip_padding(certain, delimiters)).to_string();
                append(&quoted[..quoted.len() - 1]);
            }
        }
        Err(Halt::NeedsMoreText)
    }

    /// The length of the value that `text` starts with, once that is certain.
    ///
    /// Templates do not escape a value's closing text, so that counts only before another argument or the call's end.
    fn value_len(&self, text: &str, closing: &str) -> Option<usize> {
        for (len, _) in text.match_indices(closing) {
            match self.open_next(&text[len + closing.len()..], &self.pairs.separator) {
                Err(Halt::Mismatch) => {}
                Err(Halt::NeedsMoreText) if !self.is_last => return None,
                _ => return Some(len),
            }
        }
        text.find(closing).filter(|_| self.is_last)
    }

    /// Reads a list or an object whose parts are tagged like arguments, if `text` starts with one.
    fn read_nested<'t>(
        &self,
        mut text: &'t str,
        delimiters: &Delimiters,
        schema: &Value,
        depth: usize,
    ) -> Result<Option<(String, &'t str)>, Halt> {
        let Notation::Tags { item } = &self.pairs.lists else { return Ok(None) };
        let types = self.types(schema);
        let may_nest = depth < MAX_DEPTH && (allows(&types, "array") || allows(&types, "object"));
        if !may_nest || markup::read(&self.pairs.value.open, text).err() == Some(Halt::Mismatch) {
            return Ok(None);
        }
        let mut members = Vec::new();
        let rest = loop {
            match markup::read(&delimiters.close, text) {
                Err(Halt::Mismatch) => {}
                outcome => break outcome?.rest,
            }
            let found = markup::read(&self.pairs.value.open, text)?;
            let inner = self.pairs.value.for_key(found.key);
            let schema = self.tool.map_or(&Value::Null, |tool| part_schema(tool, schema, found.key));
            let value;
            (value, text) = match self.read_nested(found.rest, &inner, schema, depth + 1)? {
                Some(nested) => nested,
                None => {
                    let (raw, rest) =
                        found.rest.split_once(inner.closing_text()).ok_or(Halt::NeedsMoreText)?;
                    (self.text_to_json(strip_padding(raw, &inner), Kind::Unknown, &self.types(schema)), rest)
                }
            };
            members.push((found.key, value));
        };
        let is_list = allows(&types, "array") && members.iter().all(|(key, _)| key == item);
        let write = |(key, value)| if is_list { value } else { format!("{}: {value}", Value::from(key)) };
        let parts = members.into_iter().map(write).collect::<Vec<_>>().join(", ");
        Ok(Some((if is_list { format!("[{parts}]") } else { format!("{{{parts}}}") }, rest)))
    }

    /// The JSON for the text of a value: the value that it spells if `types` allows that, or else a string.
    fn text_to_json(&self, text: &str, kind: Kind, types: &[&str]) -> String {
        let text = &if self.pairs.has_entities { literal::resolve_entities(text) } else { text.into() };
        let as_string = || Value::from(text.as_str()).to_string();
        if is_string(kind, types) {
            return as_string();
        }
        // Nested tags write nothing at all for an empty list, an empty object and null.
        if text.is_empty() && matches!(self.pairs.lists, Notation::Tags { .. }) && !allows(types, "string") {
            let empty_values = [("array", "[]"), ("object", "{}"), ("null", "null")];
            let empty = empty_values.into_iter().find(|(name, _)| types.contains(name));
            return empty.map_or_else(as_string, |(_, json)| json.into());
        }
        let is_allowed = |json: &String| match json.as_bytes()[0] {
            // Where strings are written bare, any quotes are part of the text.
            b'"' => kind == Kind::Literal,
            b'[' => allows(types, "array"),
            b'{' => allows(types, "object"),
            b't' | b'f' => allows(types, "boolean"),
            b'n' => allows(types, "null"),
            _ => allows(types, "number") || allows(types, "integer"),
        };
        literal::to_json(text, self.raw_quote()).filter(is_allowed).unwrap_or_else(as_string)
    }

    fn types<'s>(&'s self, schema: &'s Value) -> Vec<&'s str> {
        self.tool.map_or_else(Vec::new, |tool| allowed_types(tool, schema))
    }

    fn raw_quote(&self) -> Option<&str> {
        let style = self.pairs.literal_style().filter(|style| !style.has_escapes())?;
        Some(&style.quote)
    }
}

/// Whether a value is a string, whatever its text.
fn is_string(kind: Kind, types: &[&str]) -> bool {
    match kind {
        Kind::RawString => allows(types, "string"),
        Kind::Unknown => types == ["string"],
        Kind::Literal => false,
    }
}

fn strip_padding<'t>(text: &'t str, delimiters: &Delimiters) -> &'t str {
    let text = text.strip_prefix(trailing_space(&delimiters.open)).unwrap_or(text);
    text.strip_suffix(delimiters.closing_padding()).unwrap_or(text)
}
