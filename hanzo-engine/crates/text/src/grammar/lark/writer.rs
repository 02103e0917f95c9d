//! Writes the rules of a Lark grammar.

use serde_json::Value;

use crate::grammar::notation::ANY_KEY;
use crate::tool_parser::markup::{ID, INDEX, KEY, SLOTS, TYPE};

/// The limit on the Lark for one tool's arguments.
const MAX_SOURCE_BYTES: usize = 1 << 20;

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

    /// Lark for `members` in their order, with `separator` between those that are there.
    pub fn members(&mut self, members: &[Member], separator: &str) -> String {
        let optional =
            |member: &Member, lark: String| if member.is_required { lark } else { format!("{lark}?") };
        if separator.is_empty() {
            return members.iter().map(|member| optional(member, member.after("")) + " ").collect();
        }
        // These are the members from one on: as the first of all, and after some other.
        let mut as_first = String::new();
        let mut as_later = String::new();
        for member in members.iter().rev() {
            let present = format!("{} {as_later}", member.after(""));
            as_first = match (member.is_required, as_first.is_empty()) {
                (true, _) => self.rule(&present),
                (false, true) => self.rule(&format!("({present})?")),
                (false, false) => self.rule(&format!("{present} | {as_first}")),
            };
            as_later = self.rule(&format!("{} {as_later}", optional(member, member.after(separator))));
        }
        as_first
    }

    /// The source can outgrow a schema, since each value copies the definitions that it refers to.
    pub fn check_size(&self) -> Result<(), String> {
        if self.source.len() > MAX_SOURCE_BYTES {
            return Err(format!("its grammar is over the limit of {} MiB", MAX_SOURCE_BYTES >> 20));
        }
        Ok(())
    }

    /// A name for a rule that is yet to be defined.
    pub fn next_name(&mut self) -> String {
        self.rule_count += 1;
        format!("{}_{}", self.name_prefix, self.rule_count)
    }
}

/// An argument of a call, or a part of an object or a list.
pub struct Member {
    /// The ways to write it: the markup up to its value, and Lark for the rest.
    pub forms: Vec<(String, String)>,
    pub is_required: bool,
}

impl Member {
    /// Lark for `separator` and then the member.
    ///
    /// The separator and the markup are one lexeme. llguidance's lexer never backs up, so a separator on its own
    /// would be lost in a longer lexeme that starts like it, as `\n` is in `\n</function>`.
    pub fn after(&self, separator: &str) -> String {
        let write =
            |(open, rest): &(String, String)| format!("{} {rest}", spelt(&format!("{separator}{open}")));
        format!("({})", self.forms.iter().map(write).collect::<Vec<_>>().join(" | "))
    }
}

/// Lark for markup, with a terminal for each slot.
pub fn spelt(markup: &str) -> String {
    let mut lark = String::new();
    for piece in markup.split_inclusive(SLOTS) {
        lark += &quoted(piece.trim_end_matches(SLOTS));
        lark += &match piece.chars().next_back() {
            Some(KEY) => format!(" {ANY_KEY} "),
            Some(ID) => " /[A-Za-z0-9_-]{1,40}/ ".into(),
            Some(INDEX) => " /[0-9]{1,4}/ ".into(),
            Some(TYPE) => " /number|integer|float|boolean|bool|int|array|list|object|dict|null/ ".into(),
            _ => String::new(),
        };
    }
    lark
}

/// A Lark literal for `text`, or nothing if it is empty.
pub fn quoted(text: &str) -> String {
    if text.is_empty() { String::new() } else { Value::from(text).to_string() }
}
