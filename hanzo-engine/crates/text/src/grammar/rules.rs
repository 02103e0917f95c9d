//! Writes the rules of a Lark grammar.

use serde_json::Value;

pub(super) const ANY_TEXT: &str = "/(?s:.*)/";

pub(super) struct Lark {
    pub source: String,
    /// Starts the name of each rule, so that the sources of several can be joined.
    prefix: String,
    rules: usize,
}

impl Lark {
    pub fn new(prefix: impl ToString) -> Self {
        Self { source: String::new(), prefix: prefix.to_string(), rules: 0 }
    }

    /// Adds a rule with a name of the caller's.
    pub fn define(&mut self, name: &str, body: &str) {
        let body = if body.trim().is_empty() { "\"\"" } else { body };
        self.source += &format!("{name}: {body}\n");
    }

    /// Adds a rule, and returns its name.
    pub fn rule(&mut self, options: &str, body: &str) -> String {
        self.rules += 1;
        let name = format!("{}_{}", self.prefix, self.rules);
        self.define(&format!("{name}{options}"), body);
        name
    }

    /// Any text, up to and with the first `end`.
    pub fn until(&mut self, end: &str) -> String {
        self.rule("[lazy]", &format!("{ANY_TEXT} {}", quoted(end)))
    }

    pub fn json(&mut self, schema: &Value) -> String {
        self.rule("", &format!("%json {schema}"))
    }
}

/// A Lark literal, or nothing for no text.
pub(super) fn quoted(text: &str) -> String {
    if text.is_empty() { String::new() } else { Value::from(text).to_string() }
}
