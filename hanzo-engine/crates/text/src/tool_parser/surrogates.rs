//! Repairs JSON that has half of a UTF-16 surrogate pair, as JavaScript writes after cutting a string inside an emoji.

use std::borrow::Cow;

/// The length of `\uXXXX`.
const ESCAPE_LEN: usize = 6;

/// Replaces each escape of an unpaired surrogate, which no Rust string can hold, with that of U+FFFD.
pub fn replace_lone_surrogates(json: &str) -> Cow<'_, str> {
    let code_unit_at = |start: usize| {
        let digits = json.get(start..start + ESCAPE_LEN)?.strip_prefix("\\u")?;
        u16::from_str_radix(digits, 16).ok()
    };
    let mut repaired = Cow::Borrowed(json);
    let mut position = 0;
    while let Some(offset) = json[position..].find('\\') {
        let start = position + offset;
        position = match code_unit_at(start) {
            Some(0xD800..=0xDBFF) if matches!(code_unit_at(start + ESCAPE_LEN), Some(0xDC00..=0xDFFF)) => {
                start + 2 * ESCAPE_LEN
            }
            Some(0xD800..=0xDFFF) => {
                repaired.to_mut().replace_range(start..start + ESCAPE_LEN, "\\ufffd");
                start + ESCAPE_LEN
            }
            // The second backslash of `\\` starts no escape.
            _ if json[start..].starts_with("\\\\") => start + 2,
            _ => start + 1,
        };
    }
    repaired
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_unpaired_surrogates_are_replaced() {
        for (json, text) in [
            (r#""a\ud83d""#, "a\u{fffd}"),
            (r#""\uDE00b""#, "\u{fffd}b"),
            (r#""\ud83d\ud83d\ude00\ude00""#, "\u{fffd}😀\u{fffd}"),
            (r#""\ud83d\n\u00e9é""#, "\u{fffd}\néé"),
            (r#""\\ud83d \\\ud83d""#, "\\ud83d \\\u{fffd}"),
        ] {
            assert_eq!(serde_json::from_str::<String>(&replace_lone_surrogates(json)).unwrap(), text);
        }
        for cut_short in ["\\", "\\é", "\\ud8", "\\ud8éé"] {
            assert_eq!(replace_lone_surrogates(cut_short), cut_short);
        }
    }
}
