//! Follows one sequence through its grammar, and masks its logits.

use std::sync::Arc;

use hanzo_engine_core::{Error, Result};
use llguidance::toktrie::SimpleVob;

use super::compiler::{Compiler, on_deep_stack};
use super::compose::{ReplyGrammar, tool_error};
use super::cost::MAX_WORK;
use super::parser::{BoundedParser, Input};
use super::tool_input::InputMatcher;

/// How much output is kept to find a tool's name in. It is more than the bytes from the opening of a call to its
/// first argument.
const RECENT_BYTES: usize = 512;
/// The work of the lazily compiled schemas that one parser holds at once.
const MAX_LOADED_WORK: usize = MAX_WORK / 4;

/// One sequence's position in its grammar, with the token bitmask for its next token.
#[derive(Clone)]
pub struct GrammarMatcher {
    parser: BoundedParser,
    /// A bit for each of the model's tokens, and then for the compiler's extra tokens.
    token_bitmask: SimpleVob,
    end_tokens: Arc<[u32]>,
    compiler: Arc<Compiler>,
    /// Present only if what is enforced depends on which tool the model names.
    tool_calls: Option<ToolCallTracker>,
}

/// When the tools' schemas are compiled.
#[derive(Clone)]
pub(super) enum SchemaLoading {
    /// The parser has held them all from the start.
    Eager,
    /// Each is compiled once the model names its tool. `loaded` indexes the tools whose schemas the parser holds.
    Lazy { loaded: Vec<usize> },
}

/// Watches the output for the names of tools.
#[derive(Clone)]
struct ToolCallTracker {
    grammar: Arc<ReplyGrammar>,
    schemas: SchemaLoading,
    /// The last [`RECENT_BYTES`] of the output.
    recent_bytes: Vec<u8>,
    /// Present while the model writes the text input of a tool that has a grammar for it.
    input: Option<InputMatcher>,
}

impl GrammarMatcher {
    pub(super) fn new(
        mut parser: BoundedParser,
        compiler: Arc<Compiler>,
        end_tokens: Arc<[u32]>,
    ) -> Result<Self> {
        let token_bitmask = parser.compute_bitmask()?;
        Ok(Self { parser, token_bitmask, end_tokens, compiler, tool_calls: None })
    }

    /// Adds a tracker of tool calls, if the reply's grammar needs one.
    pub(super) fn tracking_tool_calls(mut self, grammar: ReplyGrammar, schemas: SchemaLoading) -> Self {
        let has_input_grammars = grammar.tools.iter().any(|tool| tool.input.is_some());
        if has_input_grammars || matches!(schemas, SchemaLoading::Lazy { .. }) {
            self.tool_calls = Some(ToolCallTracker {
                grammar: Arc::new(grammar),
                schemas,
                recent_bytes: Vec::new(),

                input: None,
            });
        }
        self
    }

    /// A matcher for another choice of the same request. The two share the compiled grammar and its memory limit.
    pub fn fork(&self) -> Self {
        self.clone()
    }

    /// Sets the logits of the tokens that cannot come next to minus infinity.
    ///
    /// The model's end tokens are allowed only if `may_end` is set and the grammar can end here.
    pub fn apply_token_bitmask(&self, logits: &mut [f32], may_end: bool) {
        let bitmask = self.token_bitmask(logits.len(), may_end);
        for (logits, bits) in logits.chunks_mut(32).zip(bitmask) {
            for (bit, logit) in logits.iter_mut().enumerate() {
                *logit = if bits >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
            }
        }
    }

    /// What [`apply_token_bitmask`](Self::apply_token_bitmask) applies: a bit for each of `vocab_size` tokens, which is set
    /// if the token is allowed.
    pub fn token_bitmask(&self, vocab_size: usize, may_end: bool) -> Vec<u32> {
        let mut bitmask = self.token_bitmask.as_slice().to_vec();
        bitmask.resize(vocab_size.div_ceil(32), 0);
        if may_end && self.token_bitmask.is_allowed(self.compiler.extra_tokens.end) {
            for &token in self.end_tokens.iter() {
                bitmask[token as usize / 32] |= 1 << (token % 32);
            }
        }
        bitmask
    }

    /// Advances by a sampled token, and computes the bitmask for the next. That can take as long as many steps.
    pub fn accept_token(&mut self, token: u32) -> Result<()> {
        if self.end_tokens.contains(&token) {
            return Ok(());
        }
        self.parser.accept(Input::Token(token))?;
        if let Some(tracker) = &mut self.tool_calls {
            tracker.accept_token(token, &self.compiler)?;
            if let Some(parser) = tracker.load_named_schema(&self.compiler, &self.parser)? {
                self.parser = parser;
            }
        }
        self.update_bitmask()
    }

    /// Whether the grammar allows no more text.
    pub fn is_finished(&self) -> bool {
        let vocab_size = self.compiler.model_vocab_size();
        self.token_bitmask.first_bit_set().is_none_or(|first| first >= vocab_size)
    }

    fn update_bitmask(&mut self) -> Result<()> {
        self.token_bitmask = self.parser.compute_bitmask()?;
        let Some(tracker) = &mut self.tool_calls else { return Ok(()) };

        // Where a tool's text input starts, the grammar asks for a token that the model lacks. Supply it here.
        let input_start = self.compiler.extra_tokens.input_start;
        if self.token_bitmask.is_allowed(input_start)
            && let Some(tool) = tracker.grammar.last_named_tool(&tracker.recent_bytes)
            && let Some(input) = &tracker.grammar.tools[tool].input
        {
            tracker.input = Some(input.clone());

            self.parser.accept(Input::Token(input_start))?;
            self.token_bitmask = self.parser.compute_bitmask()?;
        }
        if let Some(input) = &mut tracker.input {
            self.token_bitmask.and(&input.compute_bitmask(&self.compiler)?);
        }
        Ok(())
    }
}

impl ToolCallTracker {
    fn accept_token(&mut self, token: u32, compiler: &Compiler) -> Result<()> {
        let bytes = compiler.trie().token(token);

        self.recent_bytes.extend(bytes);
        self.recent_bytes.drain(..self.recent_bytes.len().saturating_sub(RECENT_BYTES));
        if let Some(input) = &mut self.input {
            input.accept_bytes(bytes)?;
            if input.has_ended() {
                self.input = None;
            }
        }
        Ok(())
    }

    /// If the model has just named a tool whose schema is not loaded, returns a parser that has that schema and is
    /// at the position of `current`.
    fn load_named_schema(
        &mut self,
        compiler: &Compiler,
        current: &BoundedParser,
    ) -> Result<Option<BoundedParser>> {
        let SchemaLoading::Lazy { loaded } = &mut self.schemas else { return Ok(None) };
        let grammar = &self.grammar;
        let Some(named) = grammar.last_named_tool(&self.recent_bytes) else { return Ok(None) };
        if loaded.contains(&named) {
            return Ok(None);
        }
        let tool = &grammar.tools[named];

        // The schemas of earlier calls stay while there is room, since an argument can look like a new call.
        let loaded_work: usize = loaded.iter().map(|&index| grammar.tools[index].work).sum();
        if loaded_work + tool.work > MAX_LOADED_WORK {
            loaded.clear();
        }
        loaded.push(named);

        let parser = on_deep_stack(|| {
            let source = grammar.with_schemas(|index| loaded.contains(&index));
            let parser = compiler
                .token_parser(source, grammar.origin)
                .map_err(|reason| tool_error(&tool.name, &reason))?;
            let mut parser = BoundedParser::new(parser, grammar.origin, current.request_memory())?;
            parser.catch_up_with(current)?;
            Ok(parser)
        });
        match parser {
            Ok(parser) => Ok(Some(parser)),
            Err(error) if tool.is_strict || matches!(error, Error::OutOfMemory(_)) => Err(error),
            // A tool that is not strict is never refused for its schema, so it takes any arguments.
            Err(_) => Ok(None),
        }
    }
}

impl std::fmt::Debug for GrammarMatcher {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("GrammarMatcher")
            .field("allowed_tokens", &self.token_bitmask.num_set())
            .field("request_bytes", &self.parser.request_memory().bytes())
            .finish_non_exhaustive()
    }
}
