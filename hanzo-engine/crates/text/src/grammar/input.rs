//! Holds the text input of a tool to its own grammar.
//!
//! The model writes that text inside a call: escaped in a JSON string, or before a closing tag. The grammar cannot
//! be rewritten to match, since llguidance's lexer never backs up: `/.*/` would take the backslash of `\n`, or
//! the closing tag. So the input has a parser of its own, which is fed the decoded bytes.

use std::sync::Arc;

use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use llguidance::earley::{BiasComputer, Parser, ParserRecognizer};
use llguidance::toktrie::{Recognizer, SimpleVob, TokTrie};

use super::compiler::{Compiler, Rules, check_mask_work, reason};

/// Stands for the end of the input. The parser takes it, as the start of a special token, just where the tool's
/// grammar may end.
const END: u8 = TokTrie::SPECIAL_TOKEN_MARKER;

/// The rest of a JSON string, with the escapes that [`Decoder::json_string`] knows.
pub(super) const JSON_STRING_REST: &str = r#"/([^"\\\x00-\x1F]|\\["\\\/bfnrt]|\\u00[01][0-9a-f])*"/"#;

/// An automaton from the bytes that the model writes to the bytes of the input.
pub(super) struct Decoder {
    /// The first has nothing pending, and the last follows the end of the input.
    states: Vec<State>,
}

struct State {
    /// For each byte that may come next.
    transitions: Vec<Option<Transition>>,
    /// What the pending bytes can still turn out to mean.
    meanings: Vec<Vec<u8>>,
}

struct Transition {
    decoded: Vec<u8>,
    next: usize,
}

impl Decoder {
    pub fn json_string() -> Self {
        let short = b"\"\\/bfnrt".iter().zip(b"\"\\/\x08\x0c\n\r\t");
        let mut spellings: Vec<_> = short.map(|(&letter, &byte)| (vec![b'\\', letter], byte)).collect();
        spellings.extend((0..b' ').map(|byte| (format!("\\u{byte:04x}").into_bytes(), byte)));
        spellings.push((b"\"".to_vec(), END));
        Self::new(&spellings, |byte| byte >= b' ' && byte != b'\\')
    }

    /// Bare text up to `closing_tag`. Any `padding` before the tag is no part of it.
    pub fn until(closing_tag: &str, padding: &str) -> Self {
        let ends = [format!("{padding}{closing_tag}"), closing_tag.into()];
        Self::new(&ends.map(|end| (end.into_bytes(), END)), |_| true)
    }

    /// Each of `spellings` means one byte. Any other byte means itself, if it `is_plain`.
    fn new(spellings: &[(Vec<u8>, u8)], is_plain: fn(u8) -> bool) -> Self {
        let mut pending: Vec<&[u8]> = spellings
            .iter()
            .flat_map(|(spelling, _)| (0..spelling.len()).map(|len| &spelling[..len]))
            .collect();
        pending.sort_unstable();
        pending.dedup();
        let closed = pending.len();

        let transition = |mut text: &[u8]| {
            let mut decoded = Vec::new();
            loop {
                if let Some(&(_, byte)) = spellings.iter().find(|(spelling, _)| spelling == text) {
                    decoded.push(byte);
                    return Some(Transition { decoded, next: if byte == END { closed } else { 0 } });
                }
                if let Ok(next) = pending.binary_search(&text) {
                    return Some(Transition { decoded, next });
                }
                decoded.push(*text.split_off_first().filter(|&&byte| byte != END && is_plain(byte))?);
            }
        };
        let state = |text: &&[u8]| {
            let completions = spellings.iter().filter(|(spelling, _)| spelling.starts_with(text));
            let as_text = text.iter().all(|&byte| is_plain(byte)).then(|| text.to_vec());
            State {
                transitions: (0..=u8::MAX).map(|byte| transition(&[text, &[byte][..]].concat())).collect(),
                meanings: as_text.into_iter().chain(completions.map(|&(_, byte)| vec![byte])).collect(),
            }
        };
        let mut states: Vec<_> = pending.iter().map(state).collect();
        // What follows the input is left to the grammar of the call.
        let transitions =
            (0..=u8::MAX).map(|_| Some(Transition { decoded: Vec::new(), next: closed })).collect();
        states.push(State { transitions, meanings: vec![Vec::new()] });
        Self { states }
    }

    fn transition(&self, state: usize, byte: u8) -> Option<&Transition> {
        self.states[state].transitions[usize::from(byte)].as_ref()
    }
}

/// A place in the input of one call.
#[derive(Clone)]
pub(super) struct InputMatcher {
    parser: Parser,
    decoder: Arc<Decoder>,
    state: usize,
}

impl InputMatcher {
    pub fn new(
        mut grammar: TopLevelGrammar,
        decoder: Arc<Decoder>,
        compiler: &Compiler,
    ) -> Result<Self, String> {
        let name = grammar.grammars[0].name.get_or_insert_with(|| "input".into());
        let lark_grammar = Some(format!("start: @{name} <[{}]>", compiler.extra.end));
        grammar.grammars.insert(0, GrammarWithLexer { lark_grammar, ..GrammarWithLexer::default() });
        Ok(Self { parser: compiler.parser(grammar, Rules::Lark)?.parser, decoder, state: 0 })
    }

    pub fn has_ended(&self) -> bool {
        self.state == self.decoder.states.len() - 1
    }

    pub fn advance(&mut self, bytes: &[u8], compiler: &Compiler) -> Result<(), String> {
        let mut decoded = Vec::new();
        for &byte in bytes {
            let transition =
                self.decoder.transition(self.state, byte).ok_or("a token is not part of the input")?;
            decoded.extend(&transition.decoded);
            self.state = transition.next;
        }
        if decoded.is_empty() || self.has_ended() {
            return Ok(());
        }
        // The id matters only to a grammar that names tokens, and decoded bytes are no token.
        match self.parser.apply_token(&decoded, compiler.extra.input_start).map_err(reason)? {
            0 => Ok(()),
            _ => Err("a tool's grammar cannot have a `stop`".into()),
        }
    }

    /// The tokens that keep the input within its grammar.
    pub fn mask(&mut self, compiler: &Compiler) -> Result<SimpleVob, String> {
        // The parser's cache knows nothing of the pending bytes.
        self.parser.invalidate_bias_cache();
        let before = self.parser.stats().clone();
        let walk = TrieWalk { trie: compiler.trie(), decoder: &self.decoder, state: self.state };
        let mask = self.parser.compute_bias(&walk, &[]);
        if let Some(error) = self.parser.get_error() {
            return Err(reason(error.message()));
        }
        check_mask_work(&self.parser.stats().delta(&before))?;
        Ok(mask)
    }
}

struct TrieWalk<'a> {
    trie: &'a TokTrie,
    decoder: &'a Decoder,
    state: usize,
}

impl BiasComputer for TrieWalk<'_> {
    fn compute_bias(&self, parser: &mut ParserRecognizer<'_>, start: &[u8]) -> SimpleVob {
        let mut allowed = self.trie.alloc_token_set();
        let mut decoding = Decoding { parser, decoder: self.decoder, stack: vec![(self.state, 0)] };
        self.trie.add_bias(&mut decoding, &mut allowed, start);
        allowed
    }

    fn trie(&self) -> &TokTrie {
        self.trie
    }
}

/// Tries the bytes of tokens on the parser, through the decoder.
struct Decoding<'a, R> {
    parser: &'a mut R,
    decoder: &'a Decoder,
    /// After each byte: the decoder's state, and how many bytes the parser has been given in all.
    stack: Vec<(usize, usize)>,
}

impl<R: Recognizer> Decoding<'_, R> {
    fn top(&self) -> (usize, usize) {
        self.stack[self.stack.len() - 1]
    }

    /// Gives the parser all of `bytes`, or none.
    fn try_push(&mut self, bytes: &[u8]) -> bool {
        let pushed = bytes.iter().take_while(|&&byte| self.parser.try_push_byte(byte)).count();
        if pushed < bytes.len() {
            self.parser.pop_bytes(pushed);
        }
        pushed == bytes.len()
    }

    fn accepts(&mut self, bytes: &[u8]) -> bool {
        let is_accepted = self.try_push(bytes);
        if is_accepted {
            self.parser.pop_bytes(bytes.len());
        }
        is_accepted
    }
}

impl<R: Recognizer> Recognizer for Decoding<'_, R> {
    fn try_push_byte(&mut self, byte: u8) -> bool {
        let decoder = self.decoder;
        let (state, pushed) = self.top();
        let Some(Transition { decoded, next }) = decoder.transition(state, byte) else { return false };
        if !self.try_push(decoded) {
            return false;
        }
        let can_go_on =
            *next == 0 || decoder.states[*next].meanings.iter().any(|meaning| self.accepts(meaning));
        if can_go_on {
            self.stack.push((*next, pushed + decoded.len()));
        } else {
            self.parser.pop_bytes(decoded.len());
        }
        can_go_on
    }

    fn pop_bytes(&mut self, count: usize) {
        let (_, before) = self.top();
        self.stack.truncate(self.stack.len() - count);
        let (_, after) = self.top();
        self.parser.pop_bytes(before - after);
    }

    fn collapse(&mut self) {}

    fn trie_started(&mut self, label: &str) {
        self.parser.trie_started(label);
    }

    fn trie_finished(&mut self) {
        self.parser.trie_finished();
    }
}
