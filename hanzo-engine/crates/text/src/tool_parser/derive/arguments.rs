//! Derives how the arguments inside a call are written.

use serde_json::{Value, json};

use super::calls::{CallProbe, sample};
use super::diff::{common_prefix_len, common_suffix_len, split_end};
use super::probe::{FLAG_KEY, LIST_KEY, NOTE_KEY, NUMBER_KEY, OBJECT_KEY, TEXT_KEY};
use crate::tool_parser::literal::{self, json_len};
use crate::tool_parser::markup::{self, KEY, TYPE, atoms};
use crate::tool_parser::syntax::{Arguments, Delimiters, LiteralStyle, Notation, PairSpelling};

pub(super) const TEXT: &str = "probe_value";
/// A string with the characters that formats escape or guard.
pub(super) const HARD_TEXT: &str = "a \"b\" 'c' <d> & \\n\né";
const NUMBER: u32 = 7_654_321;

/// How arguments are written, and the text of the [`sample`] arguments.
pub(super) fn derive(calls: &CallProbe) -> Option<(Arguments, String)> {
    let reply = calls.reply(&[sample()])?;
    if let Some(json) = sample_json(&reply) {
        return Some((Arguments::Json, json.into()));
    }
    let (frame, string, separator) = Frame::find(calls, &reply)?;
    let string_of = |text: &str| frame.pair(TEXT_KEY, text.into());
    let sample_text = string_of(TEXT)?.replace(KEY, TEXT_KEY);

    let value = frame.value_delimiters()?;
    let hard_pair = string_of(HARD_TEXT)?;
    let resolved = literal::resolve_entities(&hard_pair);
    let (raw_string, guarded_string) = match resolved.split_once(HARD_TEXT) {
        Some((open, close)) => {
            let guarded = Some(Delimiters::new(open, close)).filter(|guarded| *guarded != string);
            (Some(string), guarded)
        }
        None => (None, None),
    };
    let has_entities = raw_string.is_some() && resolved != hard_pair;
    let lists = frame.notation(&value, LIST_KEY, json!([sample()]))?;
    let objects = frame.notation(&value, OBJECT_KEY, sample())?;
    let pairs = PairSpelling { raw_string, guarded_string, has_entities, value, separator, lists, objects };
    Some((Arguments::Pairs(Box::new(pairs)), sample_text))
}

/// Whether the template sorts arguments, and whether it sorts the members of objects inside them.
pub(super) fn sorts_keys(calls: &CallProbe) -> [bool; 2] {
    [two_strings(), json!({OBJECT_KEY: two_strings()})].map(|arguments| {
        let reply = calls.reply(&[arguments]).unwrap_or_default();
        reply.find(NOTE_KEY) < reply.find(TEXT_KEY)
    })
}

fn two_strings() -> Value {
    json!({TEXT_KEY: TEXT, NOTE_KEY: TEXT})
}

/// The JSON of the sample arguments in `reply`, however it is laid out. It may be inside a JSON string.
fn sample_json(reply: &str) -> Option<&str> {
    let brace = reply[..reply.find(TEXT_KEY)?].rfind('{')?;
    let is_sample = |json: &str| serde_json::from_str::<Value>(json).is_ok_and(|value| value == sample());
    let json_at = |start: usize| Some(&reply[start..start + json_len(&reply[start..])?]);
    if let Some(json) = json_at(brace).filter(|json| is_sample(json)) {
        return Some(json);
    }
    let quoted = json_at(reply[..brace].strip_suffix('"')?.len())?;
    is_sample(&serde_json::from_str::<String>(quoted).ok()?).then_some(quoted)
}

/// The text of a reply on both sides of its call's only argument.
struct Frame<'a> {
    calls: &'a CallProbe<'a>,
    before: String,
    after: String,
}

impl<'a> Frame<'a> {
    /// Compares a `reply` that has one string with one that has two. It also returns the delimiters of a string, and
    /// the separator.
    fn find(calls: &'a CallProbe<'a>, reply: &str) -> Option<(Self, Delimiters, String)> {
        let with_key_slots =
            |text: &str| text.replace(NOTE_KEY, TEXT_KEY).replace(TEXT_KEY, &KEY.to_string());
        let one = with_key_slots(reply);
        let (before_value, after_value) = one.split_once(TEXT)?;
        let two = with_key_slots(&calls.reply(&[two_strings()])?);
        let between_values = two.split(TEXT).nth(1)?;

        // The text between the values closes the first, separates them, and opens the second.
        let shared = &after_value[..common_prefix_len(between_values, after_value)];
        let close = through_last_closing_tag(shared);
        let to_next_value = &between_values[close.len()..];
        let (before, open) = split_end(before_value, common_suffix_len(before_value, to_next_value));
        let separator = split_end(to_next_value, open.len()).0;

        let frame = Self { calls, before: before.into(), after: after_value[close.len()..].into() };
        open.contains(KEY).then(|| (frame, Delimiters::new(open, close), separator.into()))
    }

    /// The text of one argument, with a slot for its key.
    fn pair(&self, key: &str, value: Value) -> Option<String> {
        let reply = self.calls.reply(&[json!({key: value})])?;
        let pair = reply.strip_prefix(&self.before)?.strip_suffix(&self.after)?;
        Some(pair.replace(key, &KEY.to_string()))
    }

    /// The delimiters of a value that is not a string.
    fn value_delimiters(&self) -> Option<Delimiters> {
        let number = self.pair(NUMBER_KEY, NUMBER.into())?;
        let (open, close) = number.split_once(&NUMBER.to_string())?;
        let flag = self.pair(FLAG_KEY, true.into())?;
        // A word in which the markup of a number and of a boolean differ names the type.
        let (shared, rest) = open.split_at(common_prefix_len(open, &flag));
        let open = match atoms(rest).next() {
            Some(type_name) => format!("{shared}{TYPE}{}", &rest[type_name.len()..]),
            None => open.into(),
        };
        Some(Delimiters::new(&open, close))
    }

    /// How an argument is written whose `value` is the sample object, or a list of it.
    fn notation(&self, delimiters: &Delimiters, key: &str, value: Value) -> Option<Notation> {
        let pair = literal::resolve_entities(&self.pair(key, value.clone())?.replace(KEY, key));
        let text = markup::read(&delimiters.open, &pair).ok()?.rest;
        let text = text.strip_suffix(&delimiters.for_key(key).close)?.trim();
        if serde_json::from_str::<Value>(text).is_ok_and(|parsed| parsed == value) {
            return Some(Notation::Json);
        }
        if let Some(style) = literal_style(text)
            && literal::to_json(text, Some(&style.quote)).is_some()
        {
            return Some(Notation::Literal(style));
        }
        let item = markup::read(&delimiters.open, text).ok()?.key;
        Some(Notation::Tags { item: if value.is_array() { item.into() } else { String::new() } })
    }
}

/// `markup` up to the end of its last closing tag. What follows that is only the start of some other tag.
fn through_last_closing_tag(markup: &str) -> &str {
    let end = markup.rfind("</").and_then(|start| Some(start + markup[start..].find('>')? + 1));
    match end {
        Some(end) => &markup[..end],
        None if markup.trim().is_empty() => markup,
        None => markup.trim_end(),
    }
}

/// The style of the sample object in `text`, if that is like `{KEY: QUOTE TEXT QUOTE}`.
fn literal_style(text: &str) -> Option<LiteralStyle> {
    let (before_value, after_value) = text.split_once(TEXT)?;
    let (quote, _) = after_value.split_once('}').filter(|(quote, _)| !quote.is_empty())?;
    let (before_key, after_key) = before_value.strip_suffix(quote)?.split_once(TEXT_KEY)?;
    let (_, space) = after_key.rsplit_once(':')?;
    Some(LiteralStyle { quote: quote.into(), quotes_keys: before_key.ends_with(quote), space: space.into() })
}
