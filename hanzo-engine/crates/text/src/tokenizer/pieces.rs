//! The bytes that each token stands for.

use std::collections::HashMap;
use std::sync::LazyLock;

/// How a vocabulary writes its tokens.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Spelling {
    /// GPT-2's: each byte is one printable character.
    ByteLevel,
    /// `▁` for a space, and `<0x0A>` for a byte.
    SentencePiece,
    /// BERT's: a token starts a word unless it starts with `##`.
    WordPiece,
}

/// An id far beyond the number of tokens is damage, and would size the table.
const MAX_UNUSED_IDS: usize = 1 << 20;

pub(super) struct Pieces {
    bytes: Vec<u8>,
    /// Where each token's bytes start, and then where the last ends.
    offsets: Vec<usize>,
    control: Vec<bool>,
}

impl Pieces {
    pub fn new(library: &tokenizers::Tokenizer, spelling: Spelling) -> Result<Self, String> {
        let (count, len) = {
            let vocabulary = library.get_vocab(true);
            (vocabulary.len(), vocabulary.into_values().max().map_or(0, |id| id as usize + 1))
        };
        if len == 0 || len > count + MAX_UNUSED_IDS {
            return Err(format!("it has {count} tokens, with ids up to {len}"));
        }
        let added = library.get_added_vocabulary().get_added_tokens_decoder();
        let alphabet = byte_alphabet();
        let mut pieces = Self { bytes: Vec::new(), offsets: vec![0], control: Vec::with_capacity(len) };
        for id in 0..len as u32 {
            let added = added.get(&id);
            let token = added
                .map(|token| token.content.clone())
                .or_else(|| library.id_to_token(id))
                .unwrap_or_default();
            let spelled = match spelling {
                Spelling::WordPiece => {
                    Some(token.strip_prefix("##").map_or_else(|| format!(" {token}"), String::from).into())
                }
                Spelling::ByteLevel if added.is_some() => None,
                Spelling::ByteLevel => {
                    token.chars().map(|character| alphabet.get(&character).copied()).collect()
                }
                Spelling::SentencePiece if added.is_some_and(|token| token.special) => None,
                Spelling::SentencePiece => {
                    Some(hex_byte(&token).map_or_else(|| token.replace('▁', " ").into(), |byte| vec![byte]))
                }
            };
            pieces.bytes.extend(spelled.unwrap_or_else(|| token.into_bytes()));
            pieces.offsets.push(pieces.bytes.len());
            pieces.control.push(added.is_some_and(|token| token.special));
        }
        Ok(pieces)
    }

    pub fn len(&self) -> usize {
        self.control.len()
    }

    pub fn bytes(&self, token: u32) -> &[u8] {
        match self.offsets.get(token as usize..) {
            Some(&[start, end, ..]) => &self.bytes[start..end],
            _ => &[],
        }
    }

    pub fn is_control(&self, token: u32) -> bool {
        self.control.get(token as usize) == Some(&true)
    }
}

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

/// Printable Latin-1 bytes stand for themselves, and the others take the characters from U+0100 on.
fn byte_alphabet() -> HashMap<char, u8> {
    let printable = |byte: &u8| matches!(byte, 33..=126 | 161..=172 | 174..=255);
    let others = ('\u{100}'..).zip((0..=255).filter(|byte| !printable(byte)));
    (0..=255).filter(printable).map(|byte| (char::from(byte), byte)).chain(others).collect()
}
