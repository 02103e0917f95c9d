//! Jinja2's *safe* strings, which escape whatever is added to them with `+`, even where nothing else is escaped.
//!
//! A template that uses them has trained its model on the escaped text. minijinja's `+` knows nothing of them and
//! cannot be replaced, so such a sum is rewritten as a call of a filter.

use minijinja::{Environment, Value};

const SUM_FILTER: &str = "sum_of_safe_strings";
/// The words that bind less tightly than `+`. An expression with one of them is more than a sum.
const LOOSER_WORDS: [&str; 5] = ["if", "and", "or", "not", "in"];

pub(super) fn install(environment: &mut Environment) {
    environment.add_filter(SUM_FILTER, sum);
    for name in ["escape", "e"] {
        environment.add_filter(name, |value: &Value| Value::from_safe_string(escaped(value)));
    }
}

fn sum(terms: Vec<Value>) -> Value {
    if terms.iter().any(Value::is_safe) {
        return Value::from_safe_string(terms.iter().map(escaped).collect());
    }
    terms.iter().map(Value::to_string).collect::<String>().into()
}

/// Escapes as MarkupSafe does.
fn escaped(value: &Value) -> String {
    if value.is_safe() {
        return value.to_string();
    }
    let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('\'', "&#39;"), ('"', "&#34;")];
    entities.iter().fold(value.to_string(), |text, &(character, entity)| text.replace(character, entity))
}

/// Rewrites each `{{ a|safe + b }}` in a template's source.
pub(super) fn rewrite_sums(source: &str) -> String {
    let mut rewritten = String::new();
    let mut rest = source;
    while let Some(start) = rest.find("{{") {
        let (before, expression) = rest.split_at(start + 2 + usize::from(rest[start + 2..].starts_with('-')));
        rewritten += before;
        rest = expression;
        if let Some((terms, len)) = terms_of_sum(expression)
            && terms.len() > 1
            && terms
                .iter()
                .any(|term| term.rsplit_once('|').is_some_and(|(_, filter)| filter.trim() == "safe"))
        {
            rewritten += &format!(" [{}] | {SUM_FILTER} ", terms.join(","));
            rest = &expression[len..];
        }
    }
    rewritten + rest
}

/// The terms and the length of the expression that `text` starts with, if that is only a sum.
fn terms_of_sum(text: &str) -> Option<(Vec<&str>, usize)> {
    let mut terms = Vec::new();
    let mut term_start = 0;
    let mut depth = 0_usize;
    let mut quote = None;
    let mut is_escaped = false;
    for (index, character) in text.char_indices() {
        let rest = &text[index..];
        match character {
            _ if is_escaped => is_escaped = false,
            '\\' => is_escaped = true,
            _ if quote.is_some() => quote = quote.filter(|&quote| quote != character),
            '\'' | '"' => quote = Some(character),
            _ if depth == 0 && (rest.starts_with("}}") || rest.starts_with("-}}")) => {
                terms.push(&text[term_start..index]);
                return Some((terms, index));
            }
            '(' | '[' | '{' => depth += 1,
            ')' | ']' | '}' => depth = depth.checked_sub(1)?,
            _ if depth > 0 => {}
            '+' => {
                terms.push(&text[term_start..index]);
                term_start = index + 1;
            }
            '-' | '=' | '<' | '>' | ',' => return None,
            _ if character.is_whitespace() && LOOSER_WORDS.contains(&rest.split_whitespace().next()?) => {
                return None;
            }
            _ => {}
        }
    }
    None
}
