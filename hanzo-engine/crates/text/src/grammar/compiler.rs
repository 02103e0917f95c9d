//! Runs llguidance's compiler, within limits, for one vocabulary.

use std::sync::Arc;

use hanzo_engine_core::error::catch_panic;
use hanzo_engine_core::{Error, Result, cancel};
use llguidance::api::{GrammarInit, TopLevelGrammar};
use llguidance::earley::ParserStats;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{ParserFactory, TokenParser};

/// An object takes four Earley items for each of its optional properties.
pub(super) const MAX_ITEMS_IN_ROW: usize = 8192;
const MAX_ITEMS_IN_MASK: usize = 32 * MAX_ITEMS_IN_ROW;
/// llguidance's own limits, which a client's Lark keeps: unlike a schema, it can be ambiguous.
const MAX_LARK_ITEMS_IN_ROW: usize = 2000;
const MAX_LARK_ITEMS_IN_MASK: usize = 50_000;
/// The steps that one mask of a client's Lark may take, by the estimate of [`check_mask_work`].
const MAX_LARK_MASK_WORK: usize = 1 << 32;
/// llguidance numbers its symbols in 16 bits.
const MAX_SYMBOLS: usize = 65_000;
/// Optimizing a grammar removes up to half of its symbols.
const MAX_UNOPTIMIZED_SYMBOLS: usize = 2 * MAX_SYMBOLS;
/// llguidance's compiler recurses once for each rule that a chain of rules names. This is enough for the
/// longest chain that fits in the largest grammar, and takes no memory until it is used.
const STACK_BYTES: usize = 512 << 20;

/// Who wrote the rules of a grammar.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Rules {
    /// They come from schemas, regular expressions and formats of calls.
    Generated,
    /// Some are a client's Lark.
    Lark,
}

/// The two tokens that grammars see after the model's own.
#[derive(Clone, Copy)]
pub(super) struct ExtraTokens {
    /// A model may have several end tokens or none, so the grammar gets one of its own.
    pub end: u32,
    /// Marks where the input of a tool with a grammar starts. The guide takes it without asking the model.
    pub input_start: u32,
}

impl ExtraTokens {
    pub fn after(vocab_size: usize) -> Self {
        Self { end: vocab_size as u32, input_start: vocab_size as u32 + 1 }
    }
}

pub(super) struct Compiler {
    factory: ParserFactory,
    pub extra: ExtraTokens,
}

impl Compiler {
    /// `words` has the bytes of each of the model's tokens.
    pub fn new(mut words: Vec<Vec<u8>>) -> Result<Self> {
        let extra = ExtraTokens::after(words.len());
        words.extend([b"\xff<end of grammar>".to_vec(), b"\xff<start of input>".to_vec()]);
        let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, extra.end), &words);
        let vocabulary: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory =
            ParserFactory::new_simple(&vocabulary).map_err(|error| Error::Internal(error.to_string()))?;
        let limits = factory.quiet().limits_mut();
        limits.verbose_errors = false;
        limits.max_grammar_size = MAX_UNOPTIMIZED_SYMBOLS;
        Ok(Self { factory, extra })
    }

    pub fn trie(&self) -> &TokTrie {
        self.factory.tok_env().tok_trie()
    }

    /// The first half of compiling, which finds nearly all that can be wrong with a grammar.
    pub fn build(&self, grammar: TopLevelGrammar) -> Result<GrammarInit, String> {
        // Only the serialized form carries a limit on tokens.
        let limited = grammar.max_tokens.is_some().then(|| grammar.clone());
        let (rules, lexer) = GrammarInit::Serialized(grammar)
            .to_internal(Some(Arc::clone(self.factory.tok_env())), self.factory.limits().clone())
            .map_err(reason)?;
        if rules.num_symbols() > MAX_SYMBOLS && rules.optimize().num_symbols() > MAX_SYMBOLS {
            return Err(format!("it compiles to more than {MAX_SYMBOLS} symbols"));
        }
        Ok(limited.map_or(GrammarInit::Internal(rules, lexer), GrammarInit::Serialized))
    }

    pub fn parser(&self, grammar: TopLevelGrammar, rules: Rules) -> Result<TokenParser, String> {
        let mut limits = self.factory.limits().clone();
        (limits.max_items_in_row, limits.step_max_items) = match rules {
            Rules::Generated => (MAX_ITEMS_IN_ROW, MAX_ITEMS_IN_MASK),
            Rules::Lark => (MAX_LARK_ITEMS_IN_ROW, MAX_LARK_ITEMS_IN_MASK),
        };
        let quiet = llguidance::Logger::new(0, 0);
        self.factory
            .create_parser_from_init_ext(self.build(grammar)?, quiet, Default::default(), limits)
            .map_err(reason)
    }
}

/// Runs `work` on a stack that is deep enough for compiling.
pub(super) fn on_deep_stack<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    cancel::check()?;
    let caller = cancel::current_caller();
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().name("hanzo-grammar".into()).stack_size(STACK_BYTES);
        let thread = thread
            .spawn_scoped(scope, || cancel::on_behalf_of(caller, || catch_panic(Error::Internal, work)))
            .map_err(|error| Error::OutOfMemory(format!("cannot start a thread: {error}")))?;
        thread.join().unwrap_or_else(|_| Err(Error::Internal("the grammar compiler stopped".into())))
    })
}

/// Fails once the masks of a client's Lark have become too costly. `stats` are those of the last mask.
///
/// llguidance limits the items of a mask, but in an ambiguous grammar each item can take steps in the square of its
/// row's length, and rows grow with the output.
pub(super) fn check_mask_work(stats: &ParserStats) -> Result<(), String> {
    let row = stats.all_items / stats.rows.max(1);
    if stats.all_items.saturating_mul(row * row) > MAX_LARK_MASK_WORK {
        return Err(format!(
            "it is too costly to follow, with {row} ways to go on at once; make it unambiguous and \
             left-recursive, and make long lists of words terminals"
        ));
    }
    Ok(())
}

/// An error of llguidance's, without the backtrace or the parser's state that it may come with.
pub(super) fn reason(error: impl std::fmt::Display) -> String {
    let text = error.to_string();
    let end = ["<backtrace>", "<state>", "<non-verbose"].iter().filter_map(|tag| text.find(tag)).min();
    format!("{:.600}", text[..end.unwrap_or(text.len())].trim())
}
