//! GBNF, the notation of llama.cpp's grammars, translated to Lark.
//!
//! The notations look alike but match differently. GBNF matches character by character, while llguidance first cuts
//! the text into lexemes, each as long as it can be. Written out as it stands, `[a-z]+ "s"` would match nothing, since
//! the first lexeme would take the `s`. Two translations avoid that, and each matches exactly what the GBNF does:
//!
//! - A grammar with no recursion is a regular expression, and becomes a single lexeme.
//! - In any other grammar, each lexeme is a single character.

mod parse;

use std::collections::HashMap;
use std::fmt::Write;
use std::ops::RangeInclusive;

use super::cost;
use super::lark::quoted;

const ROOT: &str = "root";

/// The body of a rule, or a part of one.
enum Expression<'a> {
    Literal(String),
    Class {
        is_negated: bool,
        ranges: Vec<RangeInclusive<char>>,
    },
    AnyCharacter,
    Rule(&'a str),
    Sequence(Vec<Self>),
    Alternatives(Vec<Self>),
    /// `max` is `None` if there is no limit.
    Repeat {
        item: Box<Self>,
        min: u32,
        max: Option<u32>,
    },
}

type Rules<'a> = HashMap<&'a str, Expression<'a>>;

/// Lark that matches the same texts as `source`.
pub(super) fn to_lark(source: &str) -> Result<String, String> {
    cost::check_size(source.len())?;
    let rules = parse::rules(source)?;
    if !rules.contains_key(ROOT) {
        return Err(format!("GBNF needs a rule named `{ROOT}`, as in `{ROOT} ::= \"yes\" | \"no\"`"));
    }
    let mut used =
        UsedRules { rules: &rules, numbers: HashMap::new(), finished: HashMap::new(), is_recursive: false };
    used.visit_rule(ROOT)?;

    let mut names = Vec::from_iter(used.numbers.keys().copied());
    names.sort_by_key(|name| used.numbers[name]);
    let mut lark = format!("start: {}\n", used.lark_name(ROOT));
    for name in names {
        lark += &format!("{}: {}\n", used.lark_name(name), used.to_lark(&rules[name]));
    }
    Ok(lark)
}

/// The rules that the root leads to, found depth first.
struct UsedRules<'a> {
    rules: &'a Rules<'a>,
    /// Each rule's number in the Lark, since a name in GBNF may not be valid there.
    numbers: HashMap<&'a str, usize>,
    /// Whether all that each rule leads to has been visited.
    finished: HashMap<&'a str, bool>,
    is_recursive: bool,
}

impl<'a> UsedRules<'a> {
    fn visit_rule(&mut self, name: &'a str) -> Result<(), String> {
        if let Some(&is_finished) = self.finished.get(name) {
            self.is_recursive |= !is_finished;
            return Ok(());
        }
        let body = self.rules.get(name).ok_or_else(|| format!("the rule `{name:.100}` is not defined"))?;
        self.numbers.insert(name, self.numbers.len());
        self.finished.insert(name, false);
        self.visit(body)?;
        self.finished.insert(name, true);
        Ok(())
    }

    fn visit(&mut self, expression: &'a Expression<'a>) -> Result<(), String> {
        match expression {
            Expression::Rule(name) => self.visit_rule(name),
            Expression::Sequence(items) | Expression::Alternatives(items) => {
                items.iter().try_for_each(|item| self.visit(item))
            }
            Expression::Repeat { item, .. } => self.visit(item),
            Expression::Literal(_) | Expression::Class { .. } | Expression::AnyCharacter => Ok(()),
        }
    }

    /// In Lark, a name in capitals is a terminal, and all that it refers to is part of the same lexeme.
    fn lark_name(&self, name: &str) -> String {
        let prefix = if self.is_recursive { "rule" } else { "RULE" };
        format!("{prefix}_{}", self.numbers[name])
    }

    fn to_lark(&self, expression: &Expression) -> String {
        let join = |items: &[Expression], separator: &str| {
            Vec::from_iter(items.iter().map(|item| self.to_lark(item))).join(separator)
        };
        match expression {
            Expression::Literal(text) if self.is_recursive && !text.is_empty() => {
                Vec::from_iter(text.chars().map(|character| quoted(&character.to_string()))).join(" ")
            }
            Expression::Literal(text) => quoted(text),
            Expression::Class { is_negated, ranges } => class_regex(*is_negated, ranges),
            Expression::AnyCharacter => "/(?s:.)/".into(),
            Expression::Rule(name) => self.lark_name(name),
            Expression::Sequence(items) if items.is_empty() => quoted(""),
            Expression::Sequence(items) => join(items, " "),
            Expression::Alternatives(items) => format!("({})", join(items, " | ")),
            Expression::Repeat { item, min, max } => {
                let item = self.to_lark(item);
                match (min, max) {
                    (_, Some(0)) => quoted(""),
                    (0, Some(1)) => format!("({item})?"),
                    (0, None) => format!("({item})*"),
                    (1, None) => format!("({item})+"),
                    (_, None) => format!("({item}){{{min},}}"),
                    (_, Some(max)) => format!("({item}){{{min},{max}}}"),
                }
            }
        }
    }
}

/// Every character is written by its number, so that none has a meaning of its own in the regular expression.
fn class_regex(is_negated: bool, ranges: &[RangeInclusive<char>]) -> String {
    let mut regex = String::from(if is_negated { "/[^" } else { "/[" });
    for range in ranges {
        let _ = write!(regex, r"\x{{{:X}}}", u32::from(*range.start()));
        if range.end() != range.start() {
            let _ = write!(regex, r"-\x{{{:X}}}", u32::from(*range.end()));
        }
    }
    regex + "]/"
}
