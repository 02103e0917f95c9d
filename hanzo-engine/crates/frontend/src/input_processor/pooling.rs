//! The input processor of an embedder or a classifier: checks and tokenizes texts, and pairs of texts.

use std::borrow::Cow;

use hanzo_engine_core::batch::PromptMetadata;
use hanzo_engine_core::request::{PoolingInput, PoolingInputs};
use hanzo_engine_core::{Error, RerankRequest, Result, cancel};
use hanzo_engine_models::pooling::PoolerConfig;
use hanzo_engine_text::{PairPrompt, Tokenizer};

use crate::input_processor::GENEROUS_TOKEN_BYTES;

/// Fewer inputs than this are not worth a thread.
const INPUTS_PER_THREAD: usize = 64;

pub(crate) struct PoolingProcessor {
    pub pooler: PoolerConfig,
    pub tokenizer: Tokenizer,
    pub vocab_size: usize,
    pub max_input_tokens: usize,
    pub is_bidirectional: bool,
    pub threads: usize,
}

/// One input, ready for the engine.
pub(crate) struct EncodedInput {
    pub tokens: Vec<u32>,
    pub metadata: PromptMetadata,
    /// How many of the first tokens are left out of the pooling.
    pub skipped: usize,
    pub was_truncated: bool,
}

/// A text's tokens, or enough of them to show that it is too long.
pub(crate) struct TextTokens<'a> {
    text: &'a str,
    tokens: Vec<u32>,
    /// Whether `tokens` stand for all of `text`.
    is_whole: bool,
}

impl PoolingProcessor {
    pub fn encode(&self, inputs: &PoolingInputs) -> Result<Vec<EncodedInput>> {
        let prompt = self.prompt(inputs.prompt_name.as_deref())?;
        let skipped = if self.pooler.skips_prompt && !prompt.is_empty() {
            self.tokenizer.special_token_template().start.len() + self.tokenize(prompt, false)?.tokens.len()
        } else {
            0
        };
        self.in_parallel(&inputs.items, |index, input| match input {
            PoolingInput::Tokens(_) if inputs.prompt_name.is_some() => {
                Err(Error::argument("prompt_name", "it cannot be put before token ids"))
            }
            PoolingInput::Tokens(tokens) => self.check_token_ids(index, tokens, inputs.truncate),
            PoolingInput::Text(text) => {
                let prompted = format!("{prompt}{text}");
                let tokens = self.tokenize(&prompted, inputs.parse_control_tokens)?;
                let encoded = self.add_special_tokens(index, &tokens, None, inputs.truncate)?;
                Ok(EncodedInput { skipped: skipped.min(encoded.tokens.len() - 1), ..encoded })
            }
            PoolingInput::Pair(first, second) => self.join_pair(
                index,
                &self.tokenize(first, false)?,
                &self.tokenize(second, false)?,
                inputs.truncate,
            ),
        })
    }

    /// Encodes the query with each document.
    pub fn encode_pairs(&self, request: &RerankRequest) -> Result<Vec<EncodedInput>> {
        let document_limit = request.max_tokens_per_doc.unwrap_or(usize::MAX);
        if document_limit == 0 {
            return Err(Error::argument("max_tokens_per_doc", "it must be at least 1"));
        }
        let query = self.tokenize(&request.query, false)?;
        self.in_parallel(&request.documents, |index, document| {
            let mut document = self.tokenize(document, false)?;
            let was_truncated = document.tokens.len() > document_limit;
            document.tokens.truncate(document_limit);
            document.is_whole &= !was_truncated;
            let pair = self.join_pair(index, &query, &document, request.truncate)?;
            Ok(EncodedInput { was_truncated: was_truncated || pair.was_truncated, ..pair })
        })
    }

    /// Encodes the items in order, on several threads if there are many.
    fn in_parallel<T: Sync>(
        &self,
        items: &[T],
        encode: impl Fn(usize, &T) -> Result<EncodedInput> + Sync,
    ) -> Result<Vec<EncodedInput>> {
        let inputs_per_thread = items.len().div_ceil(self.threads).max(INPUTS_PER_THREAD);
        let encode_from = |first: usize| {
            (first..)
                .zip(items[first..].iter().take(inputs_per_thread))
                .map(|(index, item)| cancel::check().and_then(|()| encode(index, item)))
                .collect::<Result<Vec<_>>>()
        };
        std::thread::scope(|scope| {
            let threads: Vec<_> = (inputs_per_thread..items.len())
                .step_by(inputs_per_thread)
                .map(|first| {
                    let caller = cancel::current_caller();
                    scope.spawn(move || cancel::on_behalf_of(caller, || encode_from(first)))
                })
                .collect();
            let mut all = encode_from(0)?;
            for thread in threads {
                all.extend(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?);
            }
            Ok(all)
        })
    }

    /// The text that goes before each input, from the model's sentence-transformers config.
    fn prompt(&self, name: Option<&str>) -> Result<&str> {
        let PoolerConfig { prompts, default_prompt, .. } = &self.pooler;
        let names: &[&str] = match name {
            None => &[],
            Some("query") => &["query"],
            Some("document") => &["document", "passage", "corpus"],
            Some(name) if prompts.contains_key(name) => &[name],
            Some(name) => {
                let others = prompts.keys().filter(|name| !["query", "document"].contains(&name.as_str()));
                let others: String = others.map(|name| format!(", {name}")).collect();
                return Err(Error::argument(
                    "prompt_name",
                    format!("`{name:.100}` is not one of query, document{others}"),
                ));
            }
        };
        Ok(names
            .iter()
            .copied()
            .chain(default_prompt.as_deref())
            .find_map(|name| prompts.get(name))
            .map_or("", String::as_str))
    }

    /// Tokenizes a text with no special tokens. Of a huge one, only the start is tokenized if that is too long already.
    fn tokenize<'a>(&self, text: &'a str, parse_control_tokens: bool) -> Result<TextTokens<'a>> {
        let encode = |text: &str| {
            let text = if self.pooler.lowercases { text.to_lowercase().into() } else { Cow::from(text) };
            let tokens = if parse_control_tokens {
                self.tokenizer.encode(&text, false)
            } else {
                self.tokenizer.encode_plain(&text)
            };
            tokens.map_err(|error| match error {
                Error::InvalidArgument { reason, .. } => Error::argument("input", reason),
                error => error,
            })
        };
        let len = self.max_input_tokens.saturating_mul(2 * GENEROUS_TOKEN_BYTES).max(1 << 14);
        if text.len() / 2 > len {
            let tokens = encode(&text[..text.floor_char_boundary(len)])?;
            // The margin keeps the cut far from the tokens that are used.
            if tokens.len() > 2 * self.max_input_tokens {
                return Ok(TextTokens { text, tokens, is_whole: false });
            }
        }
        Ok(TextTokens { text, tokens: encode(text)?, is_whole: true })
    }

    fn join_pair(
        &self,
        index: usize,
        first: &TextTokens,
        second: &TextTokens,
        truncate: bool,
    ) -> Result<EncodedInput> {
        match &self.pooler.pair_prompt {
            Some(prompt) => self.fill_prompt(index, prompt, [first, second], truncate),
            None => self.add_special_tokens(index, first, Some(second), truncate),
        }
    }

    /// Writes a pair into the model's prompt. If that is too long, the texts are cut, and never the prompt.
    fn fill_prompt(
        &self,
        index: usize,
        prompt: &PairPrompt,
        pair: [&TextTokens; 2],
        truncate: bool,
    ) -> Result<EncodedInput> {
        let lens = pair.map(|text| text.tokens.len());
        let total = lens[0] + lens[1];
        // Tokens merge where a text meets the prompt, so only encoding the whole shows whether it fits.
        let mut room = total.min(self.max_input_tokens);
        loop {
            let [query_len, document_len] = longest_first(lens, room);
            let query = self.start_of(pair[0], query_len)?;
            let document = self.start_of(pair[1], document_len)?;
            let tokens = prompt.encode(&self.tokenizer, &query, &document)?;
            let excess = tokens.len().saturating_sub(self.max_input_tokens);
            let was_truncated = room < total;
            if excess == 0 && (truncate || !was_truncated) {
                return self.finish(index, tokens, None, was_truncated);
            }
            if !truncate || excess >= room {
                let counted_all = !was_truncated && pair.iter().all(|text| text.is_whole);
                return Err(Error::input_too_long(index, tokens.len(), counted_all, self.max_input_tokens));
            }
            room -= excess;
        }
    }

    /// The part of a text that its first `len` tokens spell.
    fn start_of<'a>(&self, text: &TextTokens<'a>, len: usize) -> Result<Cow<'a, str>> {
        if text.is_whole && len == text.tokens.len() {
            return Ok(text.text.into());
        }
        let start = self.tokenizer.decode(&text.tokens[..len], false)?;
        // The last token may end inside a character.
        Ok(start.trim_end_matches(char::REPLACEMENT_CHARACTER).to_owned().into())
    }

    /// Puts the special tokens around a text or a pair.
    fn add_special_tokens(
        &self,
        index: usize,
        first: &TextTokens,
        second: Option<&TextTokens>,
        truncate: bool,
    ) -> Result<EncodedInput> {
        let template = self.tokenizer.special_token_template();
        let (between, rest): (&[u32], &[u32]) =
            second.map_or((&[], &[]), |second| (&template.between, &second.tokens));
        let special = template.start.len() + between.len() + template.end.len();
        let len = special + first.tokens.len() + rest.len();
        if len > self.max_input_tokens && (!truncate || special >= self.max_input_tokens) {
            let counted_all = first.is_whole && second.is_none_or(|second| second.is_whole);
            return Err(Error::input_too_long(index, len, counted_all, self.max_input_tokens));
        }
        let [first_len, rest_len] =
            longest_first([first.tokens.len(), rest.len()], self.max_input_tokens - special);
        let tokens =
            [&template.start, &first.tokens[..first_len], between, &rest[..rest_len], &template.end].concat();
        let second_text = second
            .filter(|_| template.uses_token_type_ids)
            .map(|_| template.start.len() + first_len + between.len());
        self.finish(index, tokens, second_text, len > self.max_input_tokens)
    }

    fn check_token_ids(&self, index: usize, tokens: &[u32], truncate: bool) -> Result<EncodedInput> {
        let (end, max_input_tokens) = (&self.tokenizer.special_token_template().end, self.max_input_tokens);
        self.refuse_unknown(index, tokens)?;
        if tokens.len() <= max_input_tokens {
            return self.finish(index, tokens.to_vec(), None, false);
        }
        if !truncate {
            return Err(Error::input_too_long(index, tokens.len(), true, max_input_tokens));
        }
        let end = if tokens.ends_with(end) && end.len() < max_input_tokens { &end[..] } else { &[] };
        self.finish(index, [&tokens[..max_input_tokens - end.len()], end].concat(), None, true)
    }

    fn refuse_unknown(&self, index: usize, tokens: &[u32]) -> Result<()> {
        let Some(token) = tokens.iter().find(|&&token| token as usize >= self.vocab_size) else {
            return Ok(());
        };
        Err(Error::argument(
            "input",
            format!(
                "input {index} has the token {token}, and the model's ids are below {}. Ids from another tokenizer mean \
             nothing to it, so send text; in LangChain, set `check_embedding_ctx_length=False`",
                self.vocab_size
            ),
        ))
    }

    fn finish(
        &self,
        index: usize,
        tokens: Vec<u32>,
        second_text: Option<usize>,
        was_truncated: bool,
    ) -> Result<EncodedInput> {
        if tokens.is_empty() {
            return Err(Error::argument("input", format!("input {index} is empty")));
        }
        self.refuse_unknown(index, &tokens)?;
        let bidirectional_spans = Vec::from_iter(self.is_bidirectional.then_some(0..tokens.len()));
        Ok(EncodedInput {
            tokens,
            metadata: PromptMetadata {
                bidirectional_spans,
                second_text_start: second_text,
                ..PromptMetadata::default()
            },
            skipped: 0,
            was_truncated,
        })
    }
}

/// How much of two texts fits in `room`. The longer gives way first, as in transformers.
fn longest_first([first, second]: [usize; 2], room: usize) -> [usize; 2] {
    let shorter = first.min(second).min(room / 2);
    let longer = first.max(second).min(room - shorter);
    if first > second { [longer, shorter] } else { [shorter, longer] }
}
