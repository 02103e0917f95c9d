//! How well a model predicts a text, and how far its predictions are from another model's.

use std::sync::Arc;

use hanzo_engine_core::background::in_background;
use hanzo_engine_core::request::PromptLogitsObserver;
use hanzo_engine_core::{Error, Result, preprocess};
use serde::Serialize;

use crate::{CompletionRequest, Model};

/// A text to score as llama-perplexity does: it is cut into chunks, and the second half of each is predicted.
#[derive(Clone, Debug)]
#[must_use]
pub struct PerplexityRequest {
    text: String,
    chunk_tokens: usize,
    max_chunks: usize,
    base: Option<Model>,
}

/// What [`Model::perplexity`] measured.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Perplexity {
    /// The exponential of the mean negative log-likelihood.
    pub perplexity: f64,
    /// Its standard error.
    pub standard_error: f64,
    /// How many tokens were predicted.
    pub tokens: usize,
    /// The comparison with a base model, if there was one.
    pub divergence: Option<Divergence>,
}

/// How a model's predictions differ from a base model's.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Divergence {
    /// The base model's own perplexity.
    pub base_perplexity: f64,
    /// The mean Kullback-Leibler divergence from the base model, in nats.
    pub kl_divergence: f64,
    /// The share of places at which both have the same likeliest token.
    pub same_top_token: f64,
}

impl PerplexityRequest {
    /// Control tokens in the text are read as plain text.
    pub fn new(text: impl ToString) -> Self {
        Self { text: text.to_string(), chunk_tokens: 512, max_chunks: usize::MAX, base: None }
    }

    /// Sets the length of a chunk. The default is 512.
    pub fn with_chunk_tokens(self, chunk_tokens: usize) -> Self {
        Self { chunk_tokens, ..self }
    }

    /// Scores only the first chunks.
    pub fn with_max_chunks(self, max_chunks: usize) -> Self {
        Self { max_chunks, ..self }
    }

    /// Compares with a model that has the same vocabulary, such as the same one unquantized.
    pub fn with_base(self, base: &Model) -> Self {
        Self { base: Some(base.clone()), ..self }
    }
}

impl Model {
    /// Scores a text, which must fill at least one chunk.
    pub async fn perplexity(&self, request: PerplexityRequest) -> Result<Perplexity> {
        let PerplexityRequest { text, chunk_tokens: len, max_chunks, base } = request;
        let context = base.iter().chain([self]).map(Model::context_length).min().unwrap_or(0);
        if !(4..context).contains(&len) || max_chunks == 0 {
            return Err(Error::argument(
                "chunk_tokens",
                format!("there must be a chunk, of 4 to {} tokens", context - 1),
            ));
        }
        let tokenizer = self.tokenizer().clone();
        let tokens = preprocess(move || -> Result<_> {
            let mut tokens = tokenizer
                .encode_plain(&text[..text.floor_char_boundary(max_chunks.saturating_mul(64 * len))])?;
            tokenizer.ensure_bos(&mut tokens);
            Ok(tokens)
        });
        let tokens = tokens.await??;
        if tokens.len() < len {
            return Err(Error::argument(
                "text",
                format!(
                    "it has {} tokens, and a chunk is {len}; give more text or shorter chunks",
                    tokens.len()
                ),
            ));
        }
        let mut totals = Totals::default();
        for chunk in tokens.chunks_exact(len).take(max_chunks) {
            let mut chunk = chunk.to_vec();
            // As in llama-perplexity, each chunk begins with the start token, if the model has one.
            chunk[0] = self.tokenizer().special_token_template().start.first().copied().unwrap_or(chunk[0]);
            let base_rows = match &base {
                Some(base) => base.second_half(&chunk).await?,
                None => Vec::new(),
            };
            let rows = self.second_half(&chunk).await?;
            totals = in_background(move || totals.add(&chunk[len / 2 + 1..], rows, base_rows)).await?;
        }
        let mean = |total: f64| total / totals.count as f64;
        let perplexity = mean(totals.loss).exp();
        let variance = mean(totals.squared_loss) - mean(totals.loss).powi(2);
        Ok(Perplexity {
            perplexity,
            standard_error: perplexity * (variance.max(0.0) / (totals.count - 1).max(1) as f64).sqrt(),
            tokens: totals.count,
            divergence: base.map(|_| Divergence {
                base_perplexity: mean(totals.base_loss).exp(),
                kl_divergence: mean(totals.divergence),
                same_top_token: mean(totals.agreements),
            }),
        })
    }

    /// The logits that predict the chunk's second half.
    async fn second_half(&self, chunk: &[u32]) -> Result<Vec<Vec<f32>>> {
        let first = chunk.len() / 2;
        let (sender, rows) = flume::unbounded();
        let mut request =
            CompletionRequest::from_tokens(chunk).return_prompt_logprobs(true).set_sampler_max_len(0);
        request.sampling.prompt_logits_observer =
            Some(PromptLogitsObserver(Arc::new(move |position, logits| {
                if position >= first {
                    let _ = sender.send(logits.to_vec());
                }
            })));
        self.send_completion_request(request).await?;
        Ok(rows.drain().collect())
    }
}

/// Sums over the tokens that have been predicted.
#[derive(Default)]
struct Totals {
    count: usize,
    loss: f64,
    squared_loss: f64,
    base_loss: f64,
    divergence: f64,
    agreements: f64,
}

impl Totals {
    /// Adds the logits that predict `tokens`, and those of any base model.
    fn add(mut self, tokens: &[u32], rows: Vec<Vec<f32>>, base_rows: Vec<Vec<f32>>) -> Result<Self> {
        let mut base_rows = base_rows.into_iter();
        for (&token, logits) in tokens.iter().zip(rows) {
            let (best, logprobs) = log_softmax(logits);
            let loss = -f64::from(logprobs[token as usize]);
            self.count += 1;
            self.loss += loss;
            self.squared_loss += loss * loss;

            let Some((base_best, base_logprobs)) = base_rows.next().map(log_softmax) else { continue };
            if base_logprobs.len() != logprobs.len() {
                return Err(Error::argument(
                    "base",
                    format!("it has {} tokens, and the model has {}", base_logprobs.len(), logprobs.len()),
                ));
            }
            self.base_loss -= f64::from(base_logprobs[token as usize]);
            let terms =
                base_logprobs.iter().zip(&logprobs).map(|(base, own)| f64::from(base.exp() * (base - own)));
            self.divergence += terms.sum::<f64>();
            self.agreements += f64::from(best == base_best);
        }
        Ok(self)
    }
}

/// The likeliest token, and the logprob of every token.
fn log_softmax(mut logits: Vec<f32>) -> (usize, Vec<f32>) {
    let (best, most) =
        logits.iter().copied().enumerate().max_by(|a, b| a.1.total_cmp(&b.1)).unwrap_or_default();
    let total = logits.iter().map(|logit| f64::from((logit - most).exp())).sum::<f64>().ln() as f32;
    logits.iter_mut().for_each(|logit| *logit = *logit - most - total);
    (best, logits)
}
