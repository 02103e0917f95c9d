//! What the parser looks for, worked out once from a format's spelling.
//!
//! Models stray from what they were trained on: they leave out an outer tag, or reorder the keys of a JSON object.
//! So there are more landmarks than the spelling has parts.

use serde_json::{Map, Value};

use super::literal::json_len;
use super::markup::{INDEX, NAME, SLOTS, atoms, has_tag, is_tag, tag_suffixes};
use super::syntax::{Arguments, CallSpelling};

#[derive(Debug)]
pub(super) struct Landmarks {
    /// The ways in which a call starts, in the order in which they are tried.
    pub openers: Vec<Opener>,
    pub envelope: Option<Envelope>,
    /// Whether no tag announces a call. Prose can then look like one, so only a known tool's name makes it a call.
    pub is_bare: bool,
    /// What shows that a call has no more pairs of arguments.
    pub call_ends: Vec<String>,
    /// The markup that is dropped after a call's arguments.
    pub closers: Vec<String>,
}

#[derive(Debug)]
pub(super) struct Opener {
    /// The markup up to the arguments, or up to the brace of the envelope.
    pub markup: String,
    /// It also opens a call at any later kind of place.
    pub place: Place,
    /// Whether this is all of a call that has no arguments.
    pub is_whole_call: bool,
}

/// Where in a reply a call may start.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(super) enum Place {
    InText,
    /// At the start of the reply, or just after its reasoning.
    AtStart,
    AfterCall,
}

/// A JSON object that has both the name and the arguments.
#[derive(Debug)]
pub(super) struct Envelope {
    pub name_key: String,
    pub arguments_key: String,
    pub keys: Vec<String>,
    /// The markup of the call before the object, and after it.
    pub before: String,
    pub after: String,
}

impl Envelope {
    pub fn find(spelling: &CallSpelling) -> Option<Self> {
        if !matches!(spelling.arguments, Arguments::Json) {
            return None;
        }
        let call = format!("{}{{}}{}", spelling.head, spelling.tail);
        // A number's slot is not valid JSON. Its stand-in has the same length, so offsets hold for both texts.
        let json = call.replace(INDEX, "0  ");
        spelling.head.rmatch_indices('{').find_map(|(start, _)| {
            let end = start + json_len(&json[start..])?;
            let fields: Map<String, Value> = serde_json::from_str(&json[start..end]).ok()?;
            let key_of = |wanted: Value| Some(fields.iter().find(|(_, value)| **value == wanted)?.0.clone());
            Some(Self {
                name_key: key_of(NAME.to_string().into())?,
                arguments_key: key_of(Map::new().into())?,
                keys: fields.keys().cloned().collect(),
                before: call[..start].into(),
                after: call[end..].into(),
            })
        })
    }
}

impl Landmarks {
    pub fn new(spelling: &CallSpelling) -> Self {
        let envelope = Envelope::find(spelling);
        let head = envelope.as_ref().map_or(&spelling.head, |envelope| &envelope.before);
        let tail = envelope.as_ref().map_or(&spelling.tail, |envelope| &envelope.after);

        let mut openers = openers_of(spelling, head, envelope.is_some());
        if let Some(empty_call) = spelling.empty_call.as_ref().filter(|_| envelope.is_none()) {
            let whole_calls = openers_of(spelling, empty_call, false).into_iter();
            openers.extend(whole_calls.map(|opener| Opener { is_whole_call: true, ..opener }));
        }
        Self {
            openers,
            is_bare: !has_tag(&spelling.before_calls) && !has_tag(head),
            call_ends: call_ends(spelling),
            closers: closers(spelling, tail),
            envelope,
        }
    }

    pub fn open_only_with(&mut self, markup: String) {
        self.openers = vec![Opener { markup, place: Place::InText, is_whole_call: false }];
    }
}

fn openers_of(spelling: &CallSpelling, head: &str, has_envelope: bool) -> Vec<Opener> {
    let opener = |markup: &str, place| Opener { markup: markup.trim().into(), place, is_whole_call: false };
    let mut opening = format!("{}{head}", spelling.before_calls).trim().to_owned();
    // The reader of an envelope takes a list's bracket if there is one.
    if has_envelope && has_tag(&opening) && opening.ends_with('[') {
        opening.pop();
    }
    let place = if opening.starts_with(SLOTS) { Place::AtStart } else { Place::InText };
    let mut openers = vec![opener(&opening, place)];

    // With nothing before the first call, what stands between calls also parts a call from the text before it.
    if let Some(between) = &spelling.between_calls
        && spelling.before_calls.trim().is_empty()
        && !between.trim().is_empty()
    {
        openers.push(opener(&format!("{between}{head}"), Place::InText));
    }
    for suffix in tag_suffixes(&opening) {
        if suffix != opening && (has_envelope || suffix.contains(NAME)) {
            openers.push(opener(suffix, Place::InText));
        }
    }
    openers.push(opener(head, Place::AfterCall));
    openers
}

fn call_ends(spelling: &CallSpelling) -> Vec<String> {
    let tail = &spelling.tail;
    if has_tag(tail) {
        return [tail.as_str()].into_iter().chain(tag_suffixes(tail)).map(String::from).collect();
    }
    // A tail such as `)` is common in strings, so it counts only with what follows it.
    let next_call = spelling.between_calls.iter().map(|between| format!("{tail}{between}{}", spelling.head));
    let ends = next_call.chain([format!("{tail}{}", spelling.after_calls)]);
    ends.filter(|end| !end.trim().is_empty()).collect()
}

fn closers(spelling: &CallSpelling, tail: &str) -> Vec<String> {
    let parts = [tail, &spelling.after_calls, spelling.between_calls.as_deref().unwrap_or_default()];
    let mut closers = parts.to_vec();
    closers.extend(parts.into_iter().flat_map(tag_suffixes));
    closers.extend(parts.into_iter().flat_map(atoms).filter(|atom| is_tag(atom) && atom.ends_with('>')));
    // The punctuation that may stand between calls, or close a list of them.
    closers.extend([",", ";", "]", "`"]);
    closers.into_iter().filter(|closer| !closer.trim().is_empty()).map(String::from).collect()
}
