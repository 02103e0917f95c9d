//! Runs llguidance's compiler for one vocabulary, with our limits on the parsers that it makes.

use std::sync::Arc;

use hanzo_engine_core::error::catch_panic;
use hanzo_engine_core::{Error, Result, cancel};
use llguidance::api::{GrammarInit, TopLevelGrammar};
use llguidance::earley::ParserStats;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Logger, ParserFactory, TokenParser};

/// The Earley items in one row of a generated grammar. An object takes four for each optional property.
pub(super) const MAX_ITEMS_IN_ROW: usize = 8192;
const MAX_ITEMS_IN_BITMASK: usize = 32 * MAX_ITEMS_IN_ROW;
/// A client's Lark keeps llguidance's lower default limits, because unlike a schema it can be ambiguous.
const MAX_LARK_ITEMS_IN_ROW: usize = 2000;
const MAX_LARK_ITEMS_IN_BITMASK: usize = 50_000;
/// Enough for a row of ten items at each character of a vocabulary of 260,000 tokens.
const MAX_GBNF_ITEMS_IN_BITMASK: usize = 8 << 20;
/// The steps that one token bitmask of a client's Lark may take, as [`check_bitmask_work`] estimates them.
const MAX_LARK_BITMASK_WORK: usize = 1 << 32;
/// The states of one lexer. This bounds what a single token bitmask can add, before `parser` checks its memory.
const MAX_LEXER_STATES: usize = 100_000;
/// llguidance numbers its symbols in 16 bits.
const MAX_SYMBOLS: usize = 65_000;
/// Optimizing a grammar removes up to half of its symbols.
const MAX_UNOPTIMIZED_SYMBOLS: usize = 2 * MAX_SYMBOLS;
/// llguidance's compiler recurses once for each link in a chain of rules. This stack holds the longest chain that
/// fits in the largest grammar, and takes no memory until it is used.
const STACK_BYTES: usize = 512 << 20;

/// Who wrote the rules of a grammar, which decides its limits.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum RuleOrigin {
    /// All are generated, from JSON schemas, regular expressions and tool-call formats.
    Generated,
    /// Some are a client's own Lark.
    ClientLark,
    /// Some are translated from a client's GBNF. They can be ambiguous too, and take items for every character.
    ClientGbnf,
}

/// Two tokens that only grammars see. Their ids follow the model's.
#[derive(Clone, Copy)]
pub(super) struct ExtraTokens {
    /// The end of the grammar. A model's own end token will not do, since it may have several or none.
    pub end: u32,
    /// The start of a tool's text input. The matcher accepts it without asking the model.
    pub input_start: u32,
}

pub(super) struct Compiler {
    factory: ParserFactory,
    pub extra_tokens: ExtraTokens,
}

impl Compiler {
    /// `vocabulary` has the bytes of each of the model's tokens.
    pub fn new(mut vocabulary: Vec<Vec<u8>>) -> Result<Self> {
        let first_extra = vocabulary.len() as u32;
        let extra_tokens = ExtraTokens { end: first_extra, input_start: first_extra + 1 };
        vocabulary.extend([b"\xff<end of grammar>".to_vec(), b"\xff<start of input>".to_vec()]);
        let trie = TokTrie::from(&TokRxInfo::new(vocabulary.len() as u32, extra_tokens.end), &vocabulary);
        let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory =
            ParserFactory::new_simple(&environment).map_err(|error| Error::Internal(error.to_string()))?;
        let limits = factory.quiet().limits_mut();
        limits.verbose_errors = false;
        limits.max_lexer_states = MAX_LEXER_STATES;
        limits.max_grammar_size = MAX_UNOPTIMIZED_SYMBOLS;
        Ok(Self { factory, extra_tokens })
    }

    pub fn trie(&self) -> &TokTrie {
        self.factory.tok_env().tok_trie()
    }

    /// The number of tokens, without the extra ones.
    pub fn model_vocab_size(&self) -> usize {
        self.extra_tokens.end as usize
    }

    /// Does the first half of compiling, which finds nearly all that can be wrong with a grammar.
    pub fn build(&self, grammar: TopLevelGrammar) -> Result<GrammarInit, String> {
        // Only the serialized form carries `max_tokens`.
        let serialized = grammar.max_tokens.is_some().then(|| grammar.clone());
        let (rules, lexer) = GrammarInit::Serialized(grammar)
            .to_internal(Some(Arc::clone(self.factory.tok_env())), self.factory.limits().clone())
            .map_err(short_message)?;
        if rules.num_symbols() > MAX_SYMBOLS && rules.optimize().num_symbols() > MAX_SYMBOLS {
            return Err(format!("it compiles to more than {MAX_SYMBOLS} symbols"));
        }
        Ok(serialized.map_or(GrammarInit::Internal(rules, lexer), GrammarInit::Serialized))
    }

    /// Compiles a grammar into a parser at its start.
    pub fn token_parser(&self, grammar: TopLevelGrammar, origin: RuleOrigin) -> Result<TokenParser, String> {
        let mut limits = self.factory.limits().clone();
        (limits.max_items_in_row, limits.step_max_items) = match origin {
            RuleOrigin::Generated => (MAX_ITEMS_IN_ROW, MAX_ITEMS_IN_BITMASK),
            RuleOrigin::ClientLark => (MAX_LARK_ITEMS_IN_ROW, MAX_LARK_ITEMS_IN_BITMASK),
            RuleOrigin::ClientGbnf => (MAX_LARK_ITEMS_IN_ROW, MAX_GBNF_ITEMS_IN_BITMASK),
        };
        let silent = Logger::new(0, 0);
        self.factory
            .create_parser_from_init_ext(self.build(grammar)?, silent, Default::default(), limits)
            .map_err(short_message)
    }
}

/// Runs `work` on a thread whose stack is deep enough for compiling, and waits for it.
pub(super) fn on_deep_stack<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    cancel::check()?;
    let caller = cancel::current_caller();
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new()
            .name("hanzo-grammar".into())
            .stack_size(STACK_BYTES)
            .spawn_scoped(scope, || cancel::on_behalf_of(caller, || catch_panic(Error::Internal, work)))
            .map_err(|error| Error::OutOfMemory(format!("cannot start a thread: {error}")))?;
        thread.join().unwrap_or_else(|_| Err(Error::Internal("the grammar compiler stopped".into())))
    })
}

/// Fails once the token bitmasks of a client's Lark have become too costly. `stats` are those of the last bitmask.
///
/// llguidance limits the Earley items of a bitmask. But in an ambiguous grammar each item can take steps in the
/// square of its row's length, and rows grow with the output.
pub(super) fn check_bitmask_work(stats: &ParserStats) -> Result<()> {
    let row_len = stats.all_items / stats.rows.max(1);
    if stats.all_items.saturating_mul(row_len * row_len) > MAX_LARK_BITMASK_WORK {
        return Err(grammar_error(format!(
            "it is too costly to follow, with {row_len} ways to go on at once; make it unambiguous and \
             left-recursive, and make long lists of words terminals"
        )));
    }
    Ok(())
}

/// An error that blames the request's grammar.
pub(super) fn grammar_error(error: impl std::fmt::Display) -> Error {
    Error::argument("grammar", short_message(error))
}

/// The text of an error, without the backtrace or the parser state that llguidance may append.
fn short_message(error: impl std::fmt::Display) -> String {
    let text = error.to_string();
    let end = ["<backtrace>", "<state>", "<non-verbose"].iter().filter_map(|tag| text.find(tag)).min();
    format!("{:.600}", text[..end.unwrap_or(text.len())].trim())
}
