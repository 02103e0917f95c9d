//! Enforces the grammar of a tool that takes one text, as OpenAI's custom tools do.
//!
//! The model writes that text inside a call: escaped in a JSON string, or bare before a closing tag. The grammar
//! cannot be rewritten to match, since llguidance's lexer never backs up: `/.*/` would take the backslash of `\n`,
//! or the closing tag. So the input has a parser of its own, which is fed the unescaped bytes.

mod unescape;

use std::sync::Arc;

use hanzo_engine_core::Result;
use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use llguidance::earley::{BiasComputer, ParserRecognizer};
use llguidance::toktrie::{Recognizer, SimpleVob, TokTrie};
use unescape::Transition;
pub(super) use unescape::{JSON_STRING_REST, Unescaper};

use super::compiler::{Compiler, RuleOrigin, grammar_error};
use super::compose::tool_error;
use super::memory::RequestMemory;
use super::parser::{BoundedParser, Input};

/// A position in the text input of one call.
#[derive(Clone)]
pub(super) struct InputMatcher {
    parser: BoundedParser,
    unescaper: Arc<Unescaper>,
    unescaper_state: usize,
}

impl InputMatcher {
    pub fn new(
        tool_name: &str,
        mut grammar: TopLevelGrammar,
        unescaper: Arc<Unescaper>,
        compiler: &Compiler,
        memory: &RequestMemory,
    ) -> Result<Self> {
        // A special token follows the tool's grammar, so that the parser says where the input may end.
        let name = grammar.grammars[0].name.get_or_insert_with(|| "input".into());
        let lark_grammar = Some(format!("start: @{name} <[{}]>", compiler.extra_tokens.end));
        grammar.grammars.insert(0, GrammarWithLexer { lark_grammar, ..GrammarWithLexer::default() });

        let origin = RuleOrigin::ClientLark;
        let parser =
            compiler.token_parser(grammar, origin).map_err(|reason| tool_error(tool_name, &reason))?;
        let parser = BoundedParser::new(parser, origin, memory)?;
        Ok(Self { parser, unescaper, unescaper_state: Unescaper::START })
    }

    pub fn has_ended(&self) -> bool {
        self.unescaper.has_ended(self.unescaper_state)
    }

    /// Advances by the bytes of one token, as the model wrote them.
    pub fn accept_bytes(&mut self, bytes: &[u8]) -> Result<()> {
        let mut text = Vec::new();
        for &byte in bytes {
            let Some(transition) = self.unescaper.transition(self.unescaper_state, byte) else {
                return Err(grammar_error("a token is not part of the input"));
            };
            text.extend(&transition.output);
            self.unescaper_state = transition.next_state;
        }
        if text.is_empty() || self.has_ended() {
            return Ok(());
        }
        self.parser.accept(Input::Bytes(text.into()))
    }

    /// The tokens that keep the input within its grammar.
    pub fn compute_bitmask(&mut self, compiler: &Compiler) -> Result<SimpleVob> {
        let walk =
            TrieWalk { trie: compiler.trie(), unescaper: &self.unescaper, state: self.unescaper_state };
        self.parser.compute_bitmask_with(&walk)
    }
}

/// Computes a token bitmask by walking the vocabulary's trie with an [`UnescapingRecognizer`].
struct TrieWalk<'a> {
    trie: &'a TokTrie,
    unescaper: &'a Unescaper,
    state: usize,
}

impl BiasComputer for TrieWalk<'_> {
    fn compute_bias(&self, parser: &mut ParserRecognizer<'_>, start: &[u8]) -> SimpleVob {
        let stack = vec![Position { state: self.state, parser_bytes: 0 }];
        let mut recognizer = UnescapingRecognizer { parser, unescaper: self.unescaper, stack };
        let mut bitmask = self.trie.alloc_token_set();
        self.trie.add_bias(&mut recognizer, &mut bitmask, start);
        bitmask
    }

    fn trie(&self) -> &TokTrie {
        self.trie
    }
}

/// Tries the bytes of tokens on the parser, unescaping them on the way.
struct UnescapingRecognizer<'a, R> {
    parser: &'a mut R,
    unescaper: &'a Unescaper,
    /// The position at the start, and after each byte that has been pushed.
    stack: Vec<Position>,
}

#[derive(Clone, Copy)]
struct Position {
    /// The unescaper's state.
    state: usize,
    /// How many unescaped bytes the parser has been given since the start of the walk.
    parser_bytes: usize,
}

impl<R: Recognizer> UnescapingRecognizer<'_, R> {
    fn position(&self) -> Position {
        self.stack[self.stack.len() - 1]
    }

    /// Pushes all of `bytes` onto the parser, or none if it refuses one.
    fn try_push_all(&mut self, bytes: &[u8]) -> bool {
        for (pushed, &byte) in bytes.iter().enumerate() {
            if !self.parser.try_push_byte(byte) {
                self.parser.pop_bytes(pushed);
                return false;
            }
        }
        true
    }

    fn would_accept(&mut self, bytes: &[u8]) -> bool {
        let is_accepted = self.try_push_all(bytes);
        if is_accepted {
            self.parser.pop_bytes(bytes.len());
        }
        is_accepted
    }
}

impl<R: Recognizer> Recognizer for UnescapingRecognizer<'_, R> {
    fn try_push_byte(&mut self, byte: u8) -> bool {
        let unescaper = self.unescaper;
        let position = self.position();
        let Some(Transition { output, next_state }) = unescaper.transition(position.state, byte) else {
            return false;
        };
        if !self.try_push_all(output) {
            return false;
        }
        // A half-written escape is allowed only if the grammar accepts some way to finish it.
        let can_continue = *next_state == Unescaper::START
            || unescaper.possible_outputs(*next_state).iter().any(|bytes| self.would_accept(bytes));
        if can_continue {
            self.stack
                .push(Position { state: *next_state, parser_bytes: position.parser_bytes + output.len() });
        } else {
            self.parser.pop_bytes(output.len());
        }
        can_continue
    }

    fn pop_bytes(&mut self, count: usize) {
        let before = self.position();
        self.stack.truncate(self.stack.len() - count);
        self.parser.pop_bytes(before.parser_bytes - self.position().parser_bytes);
    }

    fn collapse(&mut self) {}

    fn trie_started(&mut self, label: &str) {
        self.parser.trie_started(label);
    }

    fn trie_finished(&mut self) {
        self.parser.trie_finished();
    }
}
