//! The bytes that each token stands for, in one flat table, so that decoding is a look-up.

use std::sync::LazyLock;

use tokenizers::Model as _;

/// How a vocabulary writes its tokens.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum TokenSpelling {
    /// GPT-2's: each byte is one printable character.
    ByteLevel,
    /// `▁` for a space, and `<0x0A>` for a byte.
    SentencePiece,
    /// BERT's: a token starts a word unless it starts with `##`.
    WordPiece,
}

/// How many ids may have no token. An id far beyond the number of tokens is damage, and would size the table.
const MAX_UNUSED_IDS: usize = 1 << 20;

pub(super) struct TokenTable {
    bytes: Vec<u8>,
    /// Where each token's bytes start, and then where the last ends.
    offsets: Vec<usize>,
    is_control: Vec<bool>,
}

impl TokenTable {
    pub fn new(library: &tokenizers::Tokenizer, spelling: TokenSpelling) -> Result<Self, String> {
        let texts = texts_by_id(library)?;
        let len = texts.len();
        let added_tokens = library.get_added_vocabulary().get_added_tokens_decoder();
        let alphabet = byte_alphabet();
        let mut table = Self { bytes: Vec::new(), offsets: vec![0], is_control: Vec::with_capacity(len) };
        for (id, text) in (0..).zip(texts) {
            let added = added_tokens.get(&id);
            let is_control = added.is_some_and(|token| token.special);
            match spelling {
                TokenSpelling::WordPiece => table.bytes.extend(word_piece_bytes(&text)),
                TokenSpelling::ByteLevel if added.is_none() => {
                    push_byte_level(&text, &alphabet, &mut table.bytes)
                }
                TokenSpelling::SentencePiece if !is_control => table.bytes.extend(sentencepiece_bytes(&text)),
                _ => table.bytes.extend(text.as_bytes()),
            }
            table.offsets.push(table.bytes.len());
            table.is_control.push(is_control);
        }
        Ok(table)
    }

    pub fn len(&self) -> usize {
        self.is_control.len()
    }

    pub fn bytes(&self, token: u32) -> &[u8] {
        match self.offsets.get(token as usize..) {
            Some(&[start, end, ..]) => &self.bytes[start..end],
            _ => &[],
        }
    }

    pub fn is_control(&self, token: u32) -> bool {
        self.is_control.get(token as usize) == Some(&true)
    }
}

/// The text of each id up to the highest. It is empty for an unused id.
fn texts_by_id(library: &tokenizers::Tokenizer) -> Result<Vec<String>, String> {
    let model = library.get_model();
    let added_tokens = library.get_added_vocabulary().get_added_tokens_decoder();
    let mut texts: Vec<_> =
        (0..model.get_vocab_size() as u32).map_while(|id| model.id_to_token(id)).collect();
    // Only a vocabulary with gaps is searched for its highest id, since the library copies all of it for that.
    let has_gaps = texts.len() < model.get_vocab_size();
    let later_ids = has_gaps.then(|| model.get_vocab().into_values()).into_iter().flatten();
    let ends = later_ids.chain(added_tokens.keys().copied()).map(|id| id as usize + 1);
    let id_count = ends.fold(texts.len(), usize::max);
    let token_count = model.get_vocab_size() + added_tokens.len();
    if id_count == 0 || id_count > token_count + MAX_UNUSED_IDS {
        return Err(format!("it has {token_count} tokens, with ids up to {id_count}"));
    }
    texts.extend((texts.len()..id_count).map(|id| model.id_to_token(id as u32).unwrap_or_default()));
    for (&id, token) in added_tokens {
        texts[id as usize].clone_from(&token.content);
    }
    Ok(texts)
}

fn word_piece_bytes(token: &str) -> Vec<u8> {
    match token.strip_prefix("##") {
        Some(continuation) => continuation.into(),
        None => format!(" {token}").into(),
    }
}

/// A token with a character outside the alphabet stands for its own text.
fn push_byte_level(token: &str, alphabet: &[Option<u8>], bytes: &mut Vec<u8>) {
    let start = bytes.len();
    for character in token.chars() {
        let Some(&Some(byte)) = alphabet.get(character as usize) else {
            bytes.truncate(start);
            return bytes.extend(token.as_bytes());
        };
        bytes.push(byte);
    }
}

fn sentencepiece_bytes(token: &str) -> Vec<u8> {
    match hex_byte(token) {
        Some(byte) => vec![byte],
        None => token.replace('▁', " ").into(),
    }
}

/// The value of a byte-fallback token, such as `<0x0A>`.
fn hex_byte(token: &str) -> Option<u8> {
    let digits = token.strip_prefix("<0x")?.strip_suffix('>')?;
    u8::from_str_radix(digits, 16).ok().filter(|_| digits.len() == 2)
}

/// Bytes as a byte-level vocabulary writes them.
pub(super) fn spell_bytes(bytes: &[u8]) -> String {
    bytes.iter().map(|&byte| LETTERS[usize::from(byte)]).collect()
}

/// GPT-2's alphabet. Printable Latin-1 bytes stand for themselves, and the others take the characters from U+0100 on.
static LETTERS: LazyLock<[char; 256]> = LazyLock::new(|| {
    let mut letters = std::array::from_fn(|byte| char::from(byte as u8));
    let unprintable = (0..256).filter(|byte| !matches!(byte, 33..=126 | 161..=172 | 174..=255));
    for (byte, letter) in unprintable.zip('\u{100}'..) {
        letters[byte] = letter;
    }
    letters
});

/// The byte that each of [`LETTERS`] stands for, by the letter's code point.
fn byte_alphabet() -> [Option<u8>; 512] {
    let mut alphabet = [None; 512];
    for (byte, &letter) in (0..=255).zip(&*LETTERS) {
        alphabet[letter as usize] = Some(byte);
    }
    alphabet
}
