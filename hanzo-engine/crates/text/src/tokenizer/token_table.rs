//! The bytes that each token stands for, in one flat table, so that decoding is a look-up.

use std::collections::HashMap;
use std::sync::LazyLock;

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
        let len = id_count(library)?;
        let added_tokens = library.get_added_vocabulary().get_added_tokens_decoder();
        let alphabet = byte_alphabet();
        let mut table = Self { bytes: Vec::new(), offsets: vec![0], is_control: Vec::with_capacity(len) };
        for id in 0..len as u32 {
            let added = added_tokens.get(&id);
            let is_control = added.is_some_and(|token| token.special);
            let text = match added {
                Some(token) => token.content.clone(),
                None => library.id_to_token(id).unwrap_or_default(),
            };
            table.bytes.extend(match spelling {
                TokenSpelling::WordPiece => word_piece_bytes(&text),
                TokenSpelling::ByteLevel if added.is_none() => byte_level_bytes(&text, &alphabet),
                TokenSpelling::SentencePiece if !is_control => sentencepiece_bytes(&text),
                _ => text.into_bytes(),
            });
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

/// One more than the highest id.
fn id_count(library: &tokenizers::Tokenizer) -> Result<usize, String> {
    let vocabulary = library.get_vocab(true);
    let token_count = vocabulary.len();
    let id_count = vocabulary.into_values().max().map_or(0, |id| id as usize + 1);
    if id_count == 0 || id_count > token_count + MAX_UNUSED_IDS {
        return Err(format!("it has {token_count} tokens, with ids up to {id_count}"));
    }
    Ok(id_count)
}

fn word_piece_bytes(token: &str) -> Vec<u8> {
    match token.strip_prefix("##") {
        Some(continuation) => continuation.into(),
        None => format!(" {token}").into(),
    }
}

/// A token with a character outside the alphabet stands for its own text.
fn byte_level_bytes(token: &str, alphabet: &HashMap<char, u8>) -> Vec<u8> {
    let bytes: Option<Vec<u8>> = token.chars().map(|character| alphabet.get(&character).copied()).collect();
    bytes.unwrap_or_else(|| token.into())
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
    static LETTERS: LazyLock<[char; 256]> = LazyLock::new(|| {
        let mut letters = ['\0'; 256];
        for (letter, byte) in byte_alphabet() {
            letters[usize::from(byte)] = letter;
        }
        letters
    });
    bytes.iter().map(|&byte| LETTERS[usize::from(byte)]).collect()
}

/// GPT-2's alphabet. Printable Latin-1 bytes stand for themselves, and the others take the characters from U+0100 on.
fn byte_alphabet() -> HashMap<char, u8> {
    let printable = |byte: &u8| matches!(byte, 33..=126 | 161..=172 | 174..=255);
    let others = ('\u{100}'..).zip((0..=255).filter(|byte| !printable(byte)));
    (0..=255).filter(printable).map(|byte| (char::from(byte), byte)).chain(others).collect()
}
