//! Reads a value that is written as JSON, as a Python literal, or like those with bare keys and tags for quotes.

use serde_json::Value;

use super::markup::Halt;
use super::surrogates::replace_lone_surrogates;

const MAX_DEPTH: usize = 100;

/// Reads the value that `text` starts with, and returns its JSON and the text after it.
///
/// A string between two of `raw_quote` has no escapes.
pub(super) fn read<'a>(text: &'a str, raw_quote: Option<&str>) -> Result<(String, &'a str), Halt> {
    let mut reader = LiteralReader { rest: text, json: String::new(), raw_quote };
    reader.read_value(0)?;
    Ok((reader.json, reader.rest))
}

/// The JSON of `text`, if all of that is one value.
pub(super) fn to_json(text: &str, raw_quote: Option<&str>) -> Option<String> {
    // The space shows that a last word or number has ended.
    let text = format!("{text} ");
    let (json, rest) = read(&text, raw_quote).ok()?;
    rest.trim().is_empty().then_some(json)
}

struct LiteralReader<'a, 'q> {
    rest: &'a str,
    json: String,
    raw_quote: Option<&'q str>,
}

impl<'a> LiteralReader<'a, '_> {
    fn read_value(&mut self, depth: usize) -> Result<(), Halt> {
        if let Some(text) = self.take_string()? {
            self.json += &Value::from(text).to_string();
            return Ok(());
        }
        match self.peek()? {
            '[' | '{' if depth == MAX_DEPTH => Err(Halt::Mismatch),
            '[' => self.read_container('[', ']', depth),
            '{' => self.read_container('{', '}', depth),
            _ => self.read_word(),
        }
    }

    fn read_container(&mut self, open: char, close: char, depth: usize) -> Result<(), Halt> {
        self.take(open)?;
        self.json.push(open);
        let mut separator = "";
        while self.peek()? != close {
            self.json += separator;
            separator = ", ";
            if open == '{' {
                self.read_key()?;
            }
            self.read_value(depth + 1)?;
            if self.peek()? != close {
                self.take(',')?;
            }
        }
        self.json.push(close);
        self.take(close)
    }

    fn read_key(&mut self) -> Result<(), Halt> {
        let key = match self.take_string()? {
            Some(key) => key,
            None => self.take_while(|character| !":,{}[]\n".contains(character))?.trim_end().into(),
        };
        self.json += &format!("{}: ", Value::from(key));
        self.take(':')
    }

    fn read_word(&mut self) -> Result<(), Halt> {
        let word =
            self.take_while(|character| character.is_ascii_alphanumeric() || "+-.".contains(character))?;
        self.json += match word {
            "true" | "True" => "true",
            "false" | "False" => "false",
            "null" | "None" => "null",
            _ if serde_json::from_str::<serde_json::Number>(word).is_ok() => word,
            _ => return Err(Halt::Mismatch),
        };
        Ok(())
    }

    /// Takes a string, if one comes next.
    fn take_string(&mut self) -> Result<Option<String>, Halt> {
        let first = self.peek()?;
        if let Some(quote) = self.raw_quote {
            if let Some(inside) = self.rest.strip_prefix(quote) {
                let (text, rest) = inside.split_once(quote).ok_or(Halt::NeedsMoreText)?;
                self.rest = rest;
                return Ok(Some(text.into()));
            }
            if quote.starts_with(self.rest) {
                return Err(Halt::NeedsMoreText);
            }
        }
        if first != '"' && first != '\'' {
            return Ok(None);
        }
        let inside = &self.rest[1..];
        let mut is_escaped = false;
        let is_end = |character| {
            let is_end = character == first && !is_escaped;
            is_escaped = character == '\\' && !is_escaped;
            is_end
        };
        let len = inside.find(is_end).ok_or(Halt::NeedsMoreText)?;
        self.rest = &inside[len + 1..];
        Ok(Some(unescape(&inside[..len])))
    }

    /// Skips white space, and returns the next character.
    fn peek(&mut self) -> Result<char, Halt> {
        self.rest = self.rest.trim_start();
        self.rest.chars().next().ok_or(Halt::NeedsMoreText)
    }

    fn take(&mut self, character: char) -> Result<(), Halt> {
        self.peek()?;
        self.rest = self.rest.strip_prefix(character).ok_or(Halt::Mismatch)?;
        Ok(())
    }

    fn take_while(&mut self, belongs: fn(char) -> bool) -> Result<&'a str, Halt> {
        let len = self.rest.find(|character| !belongs(character)).ok_or(Halt::NeedsMoreText)?;
        let (taken, rest) = self.rest.split_at(len);
        self.rest = rest;
        Ok(taken)
    }
}

/// Resolves the escapes of JSON and of Python. As in Python, a backslash that starts none stands for itself.
fn unescape(escaped: &str) -> String {
    let escaped = replace_lone_surrogates(escaped);
    let mut code_units = Vec::new();
    let mut rest = escaped.as_ref();
    while let Some((before, after)) = rest.split_once('\\') {
        code_units.extend(before.encode_utf16());
        let (code, len) = escape_code(after).unwrap_or((u32::from('\\'), 0));
        match char::from_u32(code) {
            Some(character) => code_units.extend_from_slice(character.encode_utf16(&mut [0; 2])),
            // Half of a surrogate pair.
            None => code_units.push(u16::try_from(code).unwrap_or(0xfffd)),
        }
        rest = &after[len..];
    }
    code_units.extend(rest.encode_utf16());
    String::from_utf16_lossy(&code_units)
}

/// The code that an escape stands for, and the escape's length. `text` follows its backslash.
fn escape_code(text: &str) -> Option<(u32, usize)> {
    let hex = |digits: usize| Some((u32::from_str_radix(text.get(1..=digits)?, 16).ok()?, digits + 1));
    let character = match text.chars().next()? {
        'x' => return hex(2),
        'u' => return hex(4),
        'U' => return hex(8),
        'b' => '\u{8}',
        'f' => '\u{c}',
        'n' => '\n',
        'r' => '\r',
        't' => '\t',
        same @ ('\\' | '/' | '"' | '\'') => same,
        _ => return None,
    };
    Some((character.into(), 1))
}

/// Resolves the entities that templates write for the characters of XML's markup.
pub(super) fn resolve_entities(text: &str) -> String {
    let quotes = [("&#34;", "\""), ("&quot;", "\""), ("&#39;", "'"), ("&apos;", "'")];
    // The ampersand comes last, so that it starts no other entity.
    let entities = quotes.into_iter().chain([("&lt;", "<"), ("&gt;", ">"), ("&amp;", "&")]);
    entities.fold(text.into(), |text, (entity, character)| text.replace(entity, character))
}

/// The length of the JSON value that `text` starts with, or `None` if it has not ended.
///
/// The value is not validated, since a client is given the arguments as the model wrote them.
pub(super) fn json_len(text: &str) -> Option<usize> {
    if !text.starts_with(['{', '[', '"']) {
        return text.find([',', '}', ']']);
    }
    let mut depth = 0_usize;
    let mut is_in_string = false;
    let mut is_escaped = false;
    for (index, byte) in text.bytes().enumerate() {
        match byte {
            _ if is_escaped => is_escaped = false,
            b'\\' if is_in_string => is_escaped = true,
            b'"' => is_in_string = !is_in_string,
            b'{' | b'[' if !is_in_string => depth += 1,
            b'}' | b']' if !is_in_string => depth -= 1,
            _ => {}
        }
        if depth == 0 && !is_in_string {
            return Some(index + 1);
        }
    }
    None
}
