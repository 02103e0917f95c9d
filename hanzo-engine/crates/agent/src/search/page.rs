//! A fetched page as plain text.

use encoding_rs::{Encoding, UTF_8};
use hanzo_engine_media::fetch::Download;
use html5gum::{DefaultEmitter, Token, Tokenizer};

/// Of a longer page, the start is read.
const MAX_BYTES: usize = 4 << 20;
/// HTML has its encoding stated within this many.
const PREAMBLE_BYTES: usize = 1024;
const HIDDEN: &str =
    "aside button footer iframe nav noscript script select style svg template textarea title";
const INLINE: &str =
    "a abbr b bdi cite code data dfn em font i kbd mark q s samp small span strong sub sup time u var";

/// `None` if it is not text.
pub(super) fn text_of(Download { bytes, content_type }: &Download) -> Option<String> {
    let (bytes, content_type) = (&bytes[..bytes.len().min(MAX_BYTES)], content_type.to_ascii_lowercase());
    let preamble = String::from_utf8_lossy(&bytes[..bytes.len().min(PREAMBLE_BYTES)]).to_ascii_lowercase();
    let encoding = encoding_in(&content_type).or_else(|| encoding_in(&preamble)).unwrap_or(UTF_8);
    match content_type.split(';').next().unwrap_or_default().trim() {
        "" | "text/html" | "application/xhtml+xml" => Some(visible_text(&encoding.decode(bytes).0)),
        kind => kind.starts_with("text/").then(|| encoding.decode(bytes).0.into()),
    }
}

fn encoding_in(text: &str) -> Option<&'static Encoding> {
    let rest = text.split_once("charset=")?.1.trim_start_matches(['"', '\'']);
    Encoding::for_label(rest.split(['"', '\'', ';', ' ', '/', '>']).next()?.as_bytes())
}

/// Each block gets a line. Scripts, menus and the like are left out.
pub(super) fn visible_text(html: &str) -> String {
    let is_among = |names: &str, name: &[u8]| names.split(' ').any(|own| own.as_bytes() == name);
    let (mut text, mut hidden_depth, mut emitter) = (String::new(), 0_usize, DefaultEmitter::default());
    emitter.naively_switch_states(true);
    for Ok(token) in Tokenizer::new_with_emitter(html, emitter) {
        let (name, change) = match token {
            Token::StartTag(tag) => (tag.name, isize::from(!tag.self_closing)),
            Token::EndTag(tag) => (tag.name, -1),
            Token::String(run) if hidden_depth == 0 => {
                text += &String::from_utf8_lossy(&run).replace(['\n', '\r'], " ");
                continue;
            }
            _ => continue,
        };
        if is_among(HIDDEN, &name) {
            hidden_depth = hidden_depth.saturating_add_signed(change);
        } else if !is_among(INLINE, &name) {
            text.push(if is_among("td th", &name) { ' ' } else { '\n' });
        }
    }
    let lines = text.lines().map(|line| Vec::from_iter(line.split_whitespace()).join(" "));
    Vec::from_iter(lines.filter(|line| !line.is_empty())).join("\n")
}
