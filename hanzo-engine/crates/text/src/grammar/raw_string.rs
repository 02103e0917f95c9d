//! Writes the Lark for a string that has no quotes or escapes, and ends at some closing markup.

use llguidance::regex_to_lark;

use super::lark::{ANY_TEXT, LarkWriter, quoted};
use super::schema::{Strictness, StringRule};
use crate::tool_parser::Delimiters;

/// Lark for a string that meets `rule`, and then the closing markup of `around`.
pub(super) fn write(
    rule: &StringRule,
    around: &Delimiters,
    strictness: Strictness,
    lark: &mut LarkWriter,
) -> Result<String, String> {
    if let Some(literal) = rule.literals.first() {
        return Ok(quoted(&format!("{literal}{}", around.close)));
    }
    if !rule.formats.is_empty() && strictness == Strictness::Strict {
        return Err(unenforceable("format"));
    }
    let mut conditions: Vec<_> = rule.patterns.iter().map(|pattern| unanchored_terminal(pattern)).collect();
    match (rule.min_length, rule.max_length) {
        (0, usize::MAX) => {}
        (min, usize::MAX) => conditions.push(format!("/(?s:.{{{min},}})/")),
        (min, max) => conditions.push(format!("/(?s:.{{{min},{max}}})/")),
    }
    if conditions.is_empty() {
        return Ok(lark.until(around.closing_text()));
    }
    // The tool parser may end a value at its first closing text, so the value must not hold that.
    conditions.push(format!("~({ANY_TEXT} {} {ANY_TEXT})", quoted(around.closing_text())));
    Ok(lark.lazy_rule(&format!("({}) {}", conditions.join(" & "), quoted(&around.close))))
}

pub(super) fn unenforceable(keyword: &str) -> String {
    format!("`{keyword}` cannot be enforced there, since this model does not write its arguments as JSON")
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
