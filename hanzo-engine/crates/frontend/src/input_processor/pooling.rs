//! From the inputs of an embedder or a classifier to tokens. All that can be wrong with them is found here.

use std::borrow::Cow;

use hanzo_engine_core::batch::PromptMetadata;
use hanzo_engine_core::request::{PoolingInput, PoolingInputs};
use hanzo_engine_core::{Error, RerankRequest, Result, cancel};
use hanzo_engine_models::pooling::PoolerConfig;
use hanzo_engine_text::Tokenizer;

use crate::input_processor::GENEROUS_TOKEN_BYTES;

/// Fewer inputs than this are not worth a thread.
const INPUTS_PER_THREAD: usize = 64;

pub(crate) struct PoolingProcessor {
    pub reading: PoolerConfig,
    pub tokenizer: Tokenizer,
    pub vocab_size: usize,
    pub limit: usize,
    pub is_bidirectional: bool,
    pub threads: usize,
}

pub(crate) struct Encoded {
    pub tokens: Vec<u32>,
    pub metadata: PromptMetadata,
    /// How many of the first tokens are left out of the pooling.
    pub skipped: usize,
    pub was_cut: bool,
}

/// A text's tokens, or enough of them to show that it is too long.
pub(crate) struct Words {
    tokens: Vec<u32>,
    is_whole: bool,
}

impl PoolingProcessor {
    pub fn encode(&self, inputs: &PoolingInputs) -> Result<Vec<Encoded>> {
        let prompt = self.prompt(inputs.prompt_name.as_deref())?;
        let skipped = match self.reading.skips_prompt && !prompt.is_empty() {
            true => {
                self.tokenizer.special_token_template().start.len() + self.words(prompt, false)?.tokens.len()
            }
            false => 0,
        };
        self.in_parallel(&inputs.items, |index, input| match input {
            PoolingInput::Tokens(_) if inputs.prompt_name.is_some() => {
                Err(Error::argument("prompt_name", "it cannot be put before token ids"))
            }
            PoolingInput::Tokens(tokens) => self.given_tokens(index, tokens, inputs.truncate),
            PoolingInput::Text(text) => {
                let words = self.words(&format!("{prompt}{text}"), inputs.parse_control_tokens)?;
                let encoded = self.framed(index, &words, None, inputs.truncate)?;
                Ok(Encoded { skipped: skipped.min(encoded.tokens.len() - 1), ..encoded })
            }
            PoolingInput::Pair(first, second) => self.framed(
                index,
                &self.words(first, false)?,
                Some(&self.words(second, false)?),
                inputs.truncate,
            ),
        })
    }

    /// Encodes the query with each document.
    pub fn encode_pairs(&self, request: &RerankRequest) -> Result<Vec<Encoded>> {
        let document_limit = request.max_tokens_per_doc.unwrap_or(usize::MAX);
        if document_limit == 0 {
            return Err(Error::argument("max_tokens_per_doc", "it must be at least 1"));
        }
        let query = self.words(&request.query, false)?;
        self.in_parallel(&request.documents, |index, document| {
            let mut document = self.words(document, false)?;
            let was_cut = document.tokens.len() > document_limit;
            document.tokens.truncate(document_limit);
            let pair = self.framed(index, &query, Some(&document), request.truncate)?;
            Ok(Encoded { was_cut: was_cut || pair.was_cut, ..pair })
        })
    }

    fn in_parallel<T: Sync>(
        &self,
        items: &[T],
        encode: impl Fn(usize, &T) -> Result<Encoded> + Sync,
    ) -> Result<Vec<Encoded>> {
        let share = items.len().div_ceil(self.threads).max(INPUTS_PER_THREAD);
        let encode_from = |first: usize| {
            (first..)
                .zip(items[first..].iter().take(share))
                .map(|(index, item)| cancel::check().and_then(|()| encode(index, item)))
                .collect::<Result<Vec<_>>>()
        };
        std::thread::scope(|scope| {
            let helpers: Vec<_> = (share..items.len())
                .step_by(share)
                .map(|first| {
                    let caller = cancel::current_caller();
                    scope.spawn(move || cancel::on_behalf_of(caller, || encode_from(first)))
                })
                .collect();
            let mut all = encode_from(0)?;
            for helper in helpers {
                all.extend(helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?);
            }
            Ok(all)
        })
    }

    fn prompt(&self, name: Option<&str>) -> Result<&str> {
        let PoolerConfig { prompts, default_prompt, .. } = &self.reading;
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

    /// Tokenizing a huge text is slow, so its start is tried first.
    fn words(&self, text: &str, parse_control_tokens: bool) -> Result<Words> {
        let encode = |text: &str| {
            let text = if self.reading.lowercases { text.to_lowercase().into() } else { Cow::from(text) };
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
        let len = self.limit.saturating_mul(2 * GENEROUS_TOKEN_BYTES).max(1 << 14);
        if text.len() / 2 > len {
            let tokens = encode(&text[..text.floor_char_boundary(len)])?;
            // The margin keeps the cut far from the tokens that are used.
            if tokens.len() > 2 * self.limit {
                return Ok(Words { tokens, is_whole: false });
            }
        }
        Ok(Words { tokens: encode(text)?, is_whole: true })
    }

    /// Puts the special tokens around a text or a pair.
    fn framed(&self, index: usize, first: &Words, second: Option<&Words>, truncate: bool) -> Result<Encoded> {
        let frame = self.tokenizer.special_token_template();
        let (between, rest): (&[u32], &[u32]) =
            second.map_or((&[], &[]), |second| (&frame.between, &second.tokens));
        let special = frame.start.len() + between.len() + frame.end.len();
        let len = special + first.tokens.len() + rest.len();
        if len > self.limit && (!truncate || special >= self.limit) {
            let counted_all = first.is_whole && second.is_none_or(|second| second.is_whole);
            return Err(Error::input_too_long(index, len, counted_all, self.limit));
        }
        let [first_len, rest_len] = longest_first([first.tokens.len(), rest.len()], self.limit - special);
        let tokens =
            [&frame.start, &first.tokens[..first_len], between, &rest[..rest_len], &frame.end].concat();
        let second_text = second
            .filter(|_| frame.uses_token_type_ids)
            .map(|_| frame.start.len() + first_len + between.len());
        self.finish(index, tokens, second_text, len > self.limit)
    }

    fn given_tokens(&self, index: usize, tokens: &[u32], truncate: bool) -> Result<Encoded> {
        let (end, limit) = (&self.tokenizer.special_token_template().end, self.limit);
        self.refuse_unknown(index, tokens)?;
        if tokens.len() <= limit {
            return self.finish(index, tokens.to_vec(), None, false);
        }
        if !truncate {
            return Err(Error::input_too_long(index, tokens.len(), true, limit));
        }
        let end = if tokens.ends_with(end) && end.len() < limit { &end[..] } else { &[] };
        self.finish(index, [&tokens[..limit - end.len()], end].concat(), None, true)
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
        was_cut: bool,
    ) -> Result<Encoded> {
        if tokens.is_empty() {
            return Err(Error::argument("input", format!("input {index} is empty")));
        }
        self.refuse_unknown(index, &tokens)?;
        let together = Vec::from_iter(self.is_bidirectional.then_some(0..tokens.len()));
        Ok(Encoded {
            tokens,
            metadata: PromptMetadata {
                bidirectional_spans: together,
                second_text_start: second_text,
                ..PromptMetadata::default()
            },
            skipped: 0,
            was_cut,
        })
    }
}

/// How much of two texts fits in `room`. The longer gives way first, as in transformers.
fn longest_first([first, second]: [usize; 2], room: usize) -> [usize; 2] {
    let shorter = first.min(second).min(room / 2);
    let longer = first.max(second).min(room - shorter);
    if first > second { [longer, shorter] } else { [shorter, longer] }
}
