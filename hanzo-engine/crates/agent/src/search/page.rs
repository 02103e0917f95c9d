//! Reduces a fetched page to plain text.

use encoding_rs::{Encoding, UTF_8};
use hanzo_engine_media::fetch::Download;
use html5gum::{DefaultEmitter, Token, Tokenizer};

/// Only this much of a page is read.
const MAX_BYTES: usize = 4 << 20;
/// An HTML page that states its encoding must do so within this many bytes.
const PREAMBLE_BYTES: usize = 1024;
/// The elements whose text is not part of a page's content.
const HIDDEN_ELEMENTS: &str =
    "aside button footer iframe nav noscript script select style svg template textarea title";
/// The elements that do not break a line.
const INLINE_ELEMENTS: &str =
    "a abbr b bdi cite code data dfn em font i kbd mark q s samp small span strong sub sup time u var";
const TABLE_CELLS: &str = "td th";

/// The text of a page, or `None` if it is neither HTML nor text.
pub(super) fn to_text(download: &Download) -> Option<String> {
    let bytes = &download.bytes[..download.bytes.len().min(MAX_BYTES)];
    let content_type = download.content_type.to_ascii_lowercase();
    let preamble = String::from_utf8_lossy(&bytes[..bytes.len().min(PREAMBLE_BYTES)]).to_ascii_lowercase();
    let encoding = declared_encoding(&content_type).or_else(|| declared_encoding(&preamble)).unwrap_or(UTF_8);

    let media_type = content_type.split(';').next().unwrap_or_default().trim();
    let is_html = matches!(media_type, "" | "text/html" | "application/xhtml+xml");
    if !is_html && !media_type.starts_with("text/") {
        return None;
    }
    let (text, ..) = encoding.decode(bytes);
    Some(if is_html { visible_text(&text) } else { text.into_owned() })
}

/// The encoding that the first `charset=` in `text` names.
fn declared_encoding(text: &str) -> Option<&'static Encoding> {
    let (_, rest) = text.split_once("charset=")?;
    let label = rest.trim_start_matches(['"', '\'']).split(['"', '\'', ';', ' ', '/', '>']).next()?;
    Encoding::for_label(label.as_bytes())
}

/// The text of `html`, with a line for each block element. Scripts, menus and the like are left out.
pub(super) fn visible_text(html: &str) -> String {
    let mut emitter = DefaultEmitter::default();
    // Without this, the contents of `<script>` and `<style>` would be read as markup.
    emitter.naively_switch_states(true);

    let mut text = String::new();
    let mut hidden_depth = 0_usize;
    for Ok(token) in Tokenizer::new_with_emitter(html, emitter) {
        let (element, depth_change) = match token {
            Token::StartTag(tag) => (tag.name, isize::from(!tag.self_closing)),
            Token::EndTag(tag) => (tag.name, -1),
            Token::String(run) if hidden_depth == 0 => {
                text += &String::from_utf8_lossy(&run).replace(['\n', '\r'], " ");
                continue;
            }
            _ => continue,
        };
        let is_one_of = |names: &str| names.split(' ').any(|name| name.as_bytes() == element.as_slice());
        if is_one_of(HIDDEN_ELEMENTS) {
            hidden_depth = hidden_depth.saturating_add_signed(depth_change);
        } else if is_one_of(TABLE_CELLS) {
            text.push(' ');
        } else if !is_one_of(INLINE_ELEMENTS) {
            text.push('\n');
        }
    }
    let lines: Vec<_> = text.lines().map(collapse_whitespace).filter(|line| !line.is_empty()).collect();
    lines.join("\n")
}

/// Trims `text`, and turns each run of white space in it into one space.
pub(super) fn collapse_whitespace(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}
