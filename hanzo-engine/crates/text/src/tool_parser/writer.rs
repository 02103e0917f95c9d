//! Writes calls in a model's format, for templates that cannot: earlier calls, and an example of one.

use serde_json::{Map, Value};

use super::argument_types::type_name;
use super::markup::{ID, INDEX, KEY, NAME, SLOTS, TYPE};
use super::surrogates::replace_lone_surrogates;
use super::syntax::{Arguments, Notation, PairSpelling, ToolCallFormat};

impl ToolCallFormat {
    /// Writes one turn's calls, each given as a name and the JSON of its arguments.
    ///
    /// Each stretch of markup is passed through `wrap`, and the names and values are not.
    pub(crate) fn write_calls(&self, calls: &[(&str, &str)], wrap: &dyn Fn(&str) -> String) -> String {
        let spelling = &self.spelling;
        let mut writer = CallWriter { text: String::new(), wrap, name: "", index: 0 };
        writer.write_markup(&spelling.before_calls, "", "");
        for (index, &(name, arguments)) in calls.iter().enumerate() {
            writer.name = name;
            writer.index = index;
            if index > 0 {
                writer.write_markup(spelling.between_calls.as_deref().unwrap_or("\n"), "", "");
            }
            writer.write_markup(&spelling.head, "", "");
            match (&spelling.arguments, serde_json::from_str(&replace_lone_surrogates(arguments))) {
                (Arguments::Pairs(pairs), Ok(members)) => writer.write_pairs(pairs, &members),
                _ => writer.text += arguments,
            }
            writer.write_markup(&spelling.tail, "", "");
        }
        writer.write_markup(&spelling.after_calls, "", "");
        writer.text
    }

    /// A call with placeholders for its name and its one argument.
    pub fn example(&self) -> String {
        self.write_calls(&[("NAME", r#"{"KEY": "VALUE"}"#)], &str::to_owned).trim().into()
    }
}

struct CallWriter<'a> {
    text: String,
    wrap: &'a dyn Fn(&str) -> String,
    /// The name and the number of the call that is being written.
    name: &'a str,
    index: usize,
}

impl CallWriter<'_> {
    fn write_markup(&mut self, markup: &str, key: &str, type_name: &str) {
        for piece in markup.split_inclusive(SLOTS) {
            self.text += &(self.wrap)(piece.trim_end_matches(SLOTS));
            match piece.chars().next_back() {
                Some(NAME) => self.text += self.name,
                Some(KEY) => self.text += key,
                Some(TYPE) => self.text += type_name,
                Some(ID) => self.text += &format!("call{:05}", self.index),
                Some(INDEX) => self.text += &self.index.to_string(),
                _ => {}
            }
        }
    }

    fn write_pairs(&mut self, pairs: &PairSpelling, members: &Map<String, Value>) {
        for (index, (key, value)) in members.iter().enumerate() {
            if index > 0 {
                self.write_markup(&pairs.separator, "", "");
            }
            let raw = pairs.raw_string.as_ref().zip(value.as_str());
            let delimiters = raw.map_or(&pairs.value, |(delimiters, _)| delimiters);
            let type_name = type_name(value);
            self.write_markup(&delimiters.open, key, type_name);
            self.text += &match (raw, &pairs.lists) {
                (Some((_, text)), _) => text.into(),
                (None, Notation::Literal(style)) if style.has_escapes() => python_literal(value),
                // The parser takes JSON in the place of any notation.
                (None, _) => value.to_string(),
            };
            self.write_markup(&delimiters.close, key, type_name);
        }
    }
}

fn python_literal(value: &Value) -> String {
    match value {
        Value::Null => "None".into(),
        Value::Bool(true) => "True".into(),
        Value::Bool(false) => "False".into(),
        Value::Array(items) => {
            format!("[{}]", items.iter().map(python_literal).collect::<Vec<_>>().join(", "))
        }
        Value::Object(members) => {
            let write =
                |(key, value): (&String, _)| format!("{}: {}", Value::from(&**key), python_literal(value));
            format!("{{{}}}", members.iter().map(write).collect::<Vec<_>>().join(", "))
        }
        Value::Number(_) | Value::String(_) => value.to_string(),
    }
}
