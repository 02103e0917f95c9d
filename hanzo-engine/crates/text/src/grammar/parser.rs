//! llguidance's parser, with the memory of its lexer kept within limits.
//!
//! A lexer is a lazily built DFA. Each token bitmask adds the states that any token of the vocabulary would lead to,
//! and llguidance never frees one. Most grammars soon stop adding states. But a string with a `maxLength` adds
//! dozens for each character, and a regular expression such as `.*[aeiou].{30}` adds thousands for each token.
//!
//! Nearly all of those states are never visited again. So once a lexer has collected enough of them, it is replaced
//! by a copy of the unused one, and the output so far is replayed into that. A request fails only if what is left
//! after that is over a limit in `memory`.
//!
//! The limits are checked after each bitmask. Until then only llguidance's own fuel and limit on states apply.

use std::fmt::Display;
use std::panic::AssertUnwindSafe;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use hanzo_engine_core::Result;
use llguidance::TokenParser;
use llguidance::earley::{BiasComputer, ParserRecognizer};
use llguidance::panic_utils::catch_unwind;
use llguidance::toktrie::{SimpleVob, TokTrie};

use super::compiler::{RuleOrigin, check_bitmask_work, grammar_error};
use super::memory::{MemoryLease, RequestMemory};

/// How far a lexer may grow beyond what it needs before it is replaced.
const MAX_SLACK_BYTES: usize = 4 << 20;
/// The same, once the request or the process is over its limit.
const MAX_SLACK_BYTES_AT_LIMIT: usize = 128 << 10;

/// A position in one compiled grammar. It must not be used again after an error.
///
/// Clones advance on their own, but share one lexer.
#[derive(Clone)]
pub(super) struct BoundedParser {
    parser: TokenParser,
    lexer: Arc<Lexer>,
    shared: Arc<SharedGrammar>,
    /// Everything that the parser has accepted, for replaying.
    history: Vec<Input>,
    /// Whether this parser has computed a bitmask with its present lexer.
    is_warm: bool,
}

/// One step of a parser's input.
#[derive(Clone)]
pub(super) enum Input {
    Token(u32),
    /// Text that is not a token, for a parser that is given no tokens at all.
    Bytes(Box<[u8]>),
}

/// What the clones of a parser have in common.
struct SharedGrammar {
    /// The lexer as it was compiled. It is only ever copied.
    unused_lexer: Lexer,
    /// The latest copy, to which each clone moves at its next bitmask.
    current_lexer: Mutex<Arc<Lexer>>,
    origin: RuleOrigin,
    memory: RequestMemory,
}

/// One of llguidance's lexers, which can be reached only through a parser that uses it.
struct Lexer {
    /// A parser at the start of the grammar. Its clones share this lexer.
    start: TokenParser,
    lease: MemoryLease,
    /// The bytes that a replacement would need too: the states along each output, and those of one bitmask.
    needed_bytes: AtomicUsize,
}

impl BoundedParser {
    pub fn new(mut parser: TokenParser, origin: RuleOrigin, memory: &RequestMemory) -> Result<Self> {
        parser.start_without_prompt();
        let lexer = Arc::new(Lexer::new(parser.deep_clone(), memory));
        let shared = SharedGrammar {
            unused_lexer: Lexer::new(parser, memory),
            current_lexer: Mutex::new(Arc::clone(&lexer)),
            origin,
            memory: memory.clone(),
        };
        memory.check_limits()?;
        Ok(Self {
            parser: lexer.start.clone(),
            lexer,
            shared: Arc::new(shared),
            history: Vec::new(),
            is_warm: false,
        })
    }

    pub fn request_memory(&self) -> &RequestMemory {
        &self.shared.memory
    }

    pub fn accept(&mut self, input: Input) -> Result<()> {
        apply(&mut self.parser, &input)?;
        if matches!(input, Input::Token(_)) {
            quietly(|| self.parser.check_stop())?;
        }
        self.history.push(input);
        Ok(())
    }

    /// Brings a new parser to the position of `other`, which may have another grammar.
    pub fn catch_up_with(&mut self, other: &Self) -> Result<()> {
        self.history.clone_from(&other.history);
        self.replay()?;
        quietly(|| self.parser.check_stop())?;
        Ok(())
    }

    /// The tokens that may come next. Once the grammar is complete, that is only its end token.
    pub fn compute_bitmask(&mut self) -> Result<SimpleVob> {
        if self.parser.stopped() {
            return Ok(self.parser.token_env.tok_trie().eos_token_set());
        }
        let origin = self.shared.origin;
        self.within_limits(|parser| {
            let bitmask = quietly(|| parser.compute_mask())?;
            if origin != RuleOrigin::Generated {
                check_bitmask_work(parser.last_step_stats())?;
            }
            Ok(bitmask)
        })
    }

    /// The tokens that `computer` allows, which decides for itself how a token's bytes reach the parser.
    pub fn compute_bitmask_with(&mut self, computer: &dyn BiasComputer) -> Result<SimpleVob> {
        self.within_limits(|TokenParser { parser, .. }| {
            // The parser's cached bitmask knows nothing of the computer's own state, so it may be stale.
            parser.invalidate_bias_cache();
            let stats_before = parser.stats().clone();
            let bitmask = quietly(|| {
                let bitmask = parser.compute_bias(computer, &[]);
                parser.get_error().map_or(Ok(bitmask), |error| Err(error.message()))
            })?;
            check_bitmask_work(&parser.stats().delta(&stats_before))?;
            Ok(bitmask)
        })
    }

    /// Runs `compute`, and charges for what the lexer grows by. If the lexer has then to be replaced, it runs
    /// `compute` once more with the new one, to learn how much of it is needed.
    fn within_limits(
        &mut self,
        compute: impl Fn(&mut TokenParser) -> Result<SimpleVob>,
    ) -> Result<SimpleVob> {
        self.move_to_current_lexer()?;
        let bitmask = compute(&mut self.parser)?;
        let growth = self.lexer.update_lease();
        if growth == 0 {
            self.is_warm = true;
            return Ok(bitmask);
        }
        let within_limits = self.shared.memory.check_limits();
        if !self.is_warm {
            self.is_warm = true;
            self.lexer.needed_bytes.fetch_add(growth, Ordering::Relaxed);
            return within_limits.map(|()| bitmask);
        }
        let max_slack = if within_limits.is_ok() { MAX_SLACK_BYTES } else { MAX_SLACK_BYTES_AT_LIMIT };
        if !self.lexer.has_more_slack_than(max_slack) {
            return within_limits.map(|()| bitmask);
        }
        self.shared.replace_lexer(&self.lexer);
        // The parser is not warm after moving, so this call does not recurse again.
        self.within_limits(compute)
    }

    fn move_to_current_lexer(&mut self) -> Result<()> {
        let current = Arc::clone(&self.shared.current_lexer());
        if Arc::ptr_eq(&current, &self.lexer) {
            return Ok(());
        }
        self.parser = current.start.clone();
        self.lexer = current;
        self.is_warm = false;
        self.replay()
    }

    fn replay(&mut self) -> Result<()> {
        let vocabulary = Arc::clone(&self.parser.token_env);
        for input in &self.history {
            // The lexer's fuel is refilled only by computing a bitmask, and a long replay would use it up.
            self.parser.parser.compute_bias(&NoTokens(vocabulary.tok_trie()), &[]);
            self.parser.invalidate_bias_cache();
            apply(&mut self.parser, input)?;
        }
        Ok(())
    }
}

impl SharedGrammar {
    fn current_lexer(&self) -> MutexGuard<'_, Arc<Lexer>> {
        self.current_lexer.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes an unused lexer the current one, unless another clone has already replaced `old`.
    fn replace_lexer(&self, old: &Arc<Lexer>) {
        let mut current = self.current_lexer();
        if Arc::ptr_eq(&current, old) {
            *current = Arc::new(Lexer::new(self.unused_lexer.start.deep_clone(), &self.memory));
        }
    }
}

impl Lexer {
    fn new(start: TokenParser, memory: &RequestMemory) -> Self {
        let lexer = Self { start, lease: MemoryLease::new(memory), needed_bytes: AtomicUsize::new(0) };
        lexer.needed_bytes.store(lexer.update_lease(), Ordering::Relaxed);
        lexer
    }

    /// Charges for the lexer's present size, and returns how much that has grown.
    fn update_lease(&self) -> usize {
        let stats = self.start.parser.lexer_stats();
        // llguidance's estimate leaves out the overhead of its hash tables, and each state's bit for every lexeme.
        let overhead = stats.num_bytes / 4 + stats.num_states * stats.num_regexps.div_ceil(8);
        self.lease.grow_to(stats.num_bytes + overhead)
    }

    /// The slack allowed grows with the needed bytes, so that the longer a replay takes, the rarer it is.
    fn has_more_slack_than(&self, max_slack: usize) -> bool {
        let needed = self.needed_bytes.load(Ordering::Relaxed);
        self.lease.bytes() > needed + needed / 4 + max_slack
    }
}

/// Computes an empty bitmask, without visiting any state.
struct NoTokens<'a>(&'a TokTrie);

impl BiasComputer for NoTokens<'_> {
    fn compute_bias(&self, _: &mut ParserRecognizer<'_>, _: &[u8]) -> SimpleVob {
        self.0.alloc_token_set()
    }

    fn trie(&self) -> &TokTrie {
        self.0
    }
}

fn apply(parser: &mut TokenParser, input: &Input) -> Result<()> {
    let backtracked = quietly(|| match input {
        Input::Token(token) => parser.consume_token(*token),
        Input::Bytes(bytes) => {
            // The id matters only to a grammar that names tokens, so it is that of the last extra token.
            let unnamed_id = parser.token_env.tok_trie().vocab_size() as u32 - 1;
            parser.parser.apply_token(bytes, unnamed_id)
        }
    })?;
    if backtracked > 0 {
        return Err(grammar_error("it cannot have a `stop`, which would take back text"));
    }
    Ok(())
}

/// Calls into llguidance. Its errors and panics become errors of the grammar, and its panic hook prints nothing.
fn quietly<T, E: Display>(call: impl FnOnce() -> Result<T, E>) -> Result<T> {
    let outcome = catch_unwind(AssertUnwindSafe(|| Ok(call())));
    outcome.map_err(grammar_error)?.map_err(grammar_error)
}
