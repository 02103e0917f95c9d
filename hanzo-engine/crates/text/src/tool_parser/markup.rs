//! *Markup* is the text that a model writes around its reasoning, calls and arguments.
//!
//! It is kept as a string, in which a few private-use characters are *slots* for what varies, such as a tool's name.
//! It is compared and matched in *atoms*: a tag, a word, a number or one other character.

/// The slot for a tool's name.
pub const NAME: char = '\u{e000}';
/// The slot for an argument's name.
pub const KEY: char = '\u{e001}';
/// The slot for a call's id.
pub const ID: char = '\u{e002}';
/// The slot for a call's number.
pub const INDEX: char = '\u{e003}';
/// The slot for the name of a value's type.
pub const TYPE: char = '\u{e004}';
pub const SLOTS: [char; 5] = [NAME, KEY, ID, INDEX, TYPE];

const MAX_TAG_BYTES: usize = 64;
const MAX_SLOT_BYTES: usize = 256;

/// Why reading stopped.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Halt {
    NeedsMoreText,
    Mismatch,
}

/// What filled the slots of some markup, and the text after it.
#[derive(Clone, Copy, Default)]
pub(super) struct Found<'a> {
    pub name: &'a str,
    pub key: &'a str,
    pub rest: &'a str,
}

pub(super) fn atoms(mut text: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let (atom, rest) = text.split_at(atom_len(text)?);
        text = rest;
        Some(atom)
    })
}

fn atom_len(text: &str) -> Option<usize> {
    let first = text.chars().next()?;
    let run_end = |start: usize, belongs: fn(char) -> bool| {
        text[start..].find(|character| !belongs(character)).map_or(text.len(), |len| start + len)
    };
    Some(match first {
        // A tag with attributes or slots is cut after its name.
        '<' => {
            let end = run_end(1, |c| !c.is_whitespace() && !"<>=".contains(c) && !SLOTS.contains(&c));
            if end < MAX_TAG_BYTES && text[end..].starts_with('>') { end + 1 } else { end }
        }
        '[' => {
            let end = run_end(1, |c| c.is_ascii_uppercase() || "/_".contains(c));
            if end > 1 && text[end..].starts_with(']') { end + 1 } else { 1 }
        }
        _ if first.is_ascii_digit() => run_end(0, |c| c.is_ascii_digit()),
        _ if first.is_alphabetic() => run_end(0, |c| c.is_alphabetic() || c == '_'),
        _ => first.len_utf8(),
    })
}

/// Whether an atom is like `<tool_call>`, `<function` or `[TOOL_CALLS]`, which prose does not have by chance.
pub(super) fn is_tag(atom: &str) -> bool {
    atom.len() > 2 && atom.starts_with(['<', '['])
}

pub(super) fn has_tag(markup: &str) -> bool {
    atoms(markup).any(is_tag)
}

/// The suffixes of `markup` that start with a tag, the longest first.
pub(super) fn tag_suffixes(markup: &str) -> impl Iterator<Item = &str> {
    let mut rest = markup;
    atoms(markup).filter_map(move |atom| {
        let suffix = rest;
        rest = &rest[atom.len()..];
        is_tag(atom).then_some(suffix)
    })
}

#[cfg(feature = "grammar")]
pub fn leading_space(text: &str) -> &str {
    &text[..text.len() - text.trim_start().len()]
}

pub(super) fn trailing_space(text: &str) -> &str {
    &text[text.trim_end().len()..]
}

/// `markup` without its id and the label before that, if it can do without them.
///
/// Templates show the ids of earlier calls, but many models leave it to the server to make them up.
#[cfg(feature = "grammar")]
pub fn without_id(markup: &str) -> Option<String> {
    let (before, after) = markup.split_once(ID)?;
    if let Some(after) = after.strip_prefix('"') {
        return Some([&before[..before.rfind(',')?], after].concat());
    }
    let label = atoms(before).last().filter(|atom| is_tag(atom))?;
    let before = before.strip_suffix(label).filter(|before| before.contains(NAME))?;
    Some([before, after].concat())
}

/// Reads `markup` from the start of `text`. Any white space, or none, may stand before each atom.
pub(super) fn read<'a>(markup: &str, text: &'a str) -> Result<Found<'a>, Halt> {
    let mut found = Found { rest: text, ..Found::default() };
    let mut unread = markup.trim();
    let mut is_first = true;
    while let Some(first) = unread.chars().next() {
        let text = found.rest.trim_start();
        if text.is_empty() {
            return Err(Halt::NeedsMoreText);
        }
        let is_slot = SLOTS.contains(&first);
        if !is_slot && !text.starts_with(first) {
            return Err(Halt::Mismatch);
        }
        let (atom, following) = unread.split_at(atom_len(unread).unwrap_or_default());
        let len = if is_slot {
            slot_len(first, is_first, following, text)?
        } else if text.starts_with(atom) {
            atom.len()
        } else {
            return Err(if atom.starts_with(text) { Halt::NeedsMoreText } else { Halt::Mismatch });
        };
        match first {
            NAME => found.name = &text[..len],
            KEY => found.key = text[..len].trim_end(),
            _ => {}
        }
        found.rest = &text[len..];
        unread = following.trim_start();
        is_first = false;
    }
    Ok(found)
}

/// How much of `text` fills a slot, which has the markup `following` after it.
fn slot_len(slot: char, is_first: bool, following: &str, text: &str) -> Result<usize, Halt> {
    let next = following.chars().next().unwrap_or(' ');
    let belongs = |character: char| match slot {
        INDEX => character.is_ascii_digit(),
        // A key that no markup announces must not swallow the punctuation around it.
        KEY if is_first && (character.is_whitespace() || ",(){}[]'".contains(character)) => false,
        KEY => character != next && !"<>\"\n".contains(character),
        _ => character.is_ascii_alphanumeric() || "_-.:".contains(character),
    };
    let window = &text[..text.floor_char_boundary(MAX_SLOT_BYTES)];
    let Some(mut len) = window.find(|character| !belongs(character)) else {
        return Err(if window.len() == text.len() { Halt::NeedsMoreText } else { Halt::Mismatch });
    };
    // The run also holds the start of the following markup, as in `NAME:INDEX`.
    if belongs(next) {
        len = text[..len].rfind(next).ok_or(Halt::Mismatch)?;
    }
    if len == 0 || text.starts_with('/') { Err(Halt::Mismatch) } else { Ok(len) }
}

/// The first outcome that is not a mismatch. One that needs more text is waited for, so that the choice is the same
/// however the text is cut.
pub(super) fn first_match<T>(outcomes: impl IntoIterator<Item = Result<T, Halt>>) -> Result<T, Halt> {
    let mut outcomes = outcomes.into_iter();
    outcomes.find(|outcome| !matches!(outcome, Err(Halt::Mismatch))).unwrap_or(Err(Halt::Mismatch))
}
