//! Writes the rules of a Lark grammar.

use serde_json::Value;

/// A terminal that matches any text.
pub const ANY_TEXT: &str = "/(?s:.*)/";

pub struct LarkWriter {
    pub source: String,
    /// Starts each generated name, so that the sources of several writers can be joined.
    name_prefix: String,
    rule_count: usize,
}

impl LarkWriter {
    pub fn new(name_prefix: impl ToString) -> Self {
        Self { source: String::new(), name_prefix: name_prefix.to_string(), rule_count: 0 }
    }

    /// Adds a rule under the given name.
    pub fn define(&mut self, name: &str, body: &str) {
        let body = if body.trim().is_empty() { "\"\"" } else { body };
        self.source += &format!("{name}: {body}\n");
    }

    /// Adds a rule, and returns its generated name.
    pub fn rule(&mut self, body: &str) -> String {
        let name = self.next_name();
        self.define(&name, body);
        name
    }

    /// Adds a rule that ends at its first match, and returns its name.
    pub fn lazy_rule(&mut self, body: &str) -> String {
        let name = self.next_name();
        self.define(&format!("{name}[lazy]"), body);
        name
    }

    /// Adds a rule for any text up to and including the first `end`, and returns its name.
    pub fn until(&mut self, end: &str) -> String {
        self.lazy_rule(&format!("{ANY_TEXT} {}", quoted(end)))
    }

    /// Adds a rule for the JSON that `schema` accepts, and returns its name.
    pub fn json(&mut self, schema: &Value) -> String {
        self.rule(&format!("%json {schema}"))
    }

    fn next_name(&mut self) -> String {
        self.rule_count += 1;
        format!("{}_{}", self.name_prefix, self.rule_count)
    }
}

/// A Lark literal for `text`, or nothing if it is empty.
pub fn quoted(text: &str) -> String {
    if text.is_empty() { String::new() } else { Value::from(text).to_string() }
}
