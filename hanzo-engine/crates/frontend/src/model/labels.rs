//! Classification with a model that generates: how likely it is to answer a chat with each of some labels.

use hanzo_engine_core::{Result, Usage};
use serde::Serialize;

use super::stream::Kind;
use crate::{BlockingModel, Model, RequestBuilder};

/// What [`Model::score_labels`] found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LabelsResponse {
    /// Every label, the likeliest first.
    pub labels: Vec<LabelProbability>,
    /// The labels' tokens are counted as generated ones.
    pub usage: Usage,
}

/// How likely an answer is to start with one label.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct LabelProbability {
    /// The label, as it was given.
    pub label: String,
    /// Its share among the labels, so that these add up to one.
    pub probability: f64,
    /// The sum of its tokens' logprobs. If these are all very low, the model would rather say something else.
    pub logprob: f64,
}

impl Model {
    /// The probability that the answer to a chat starts with each of up to 128 labels. They share the prompt's work.
    ///
    /// The chat should ask for one of the labels, spelt as they are here. The model does not reason first, and sampling
    /// options have no effect. If one label starts another, as `yes` starts `yes and no`, an answer counts for the longer.
    pub async fn score_labels(
        &self,
        chat: impl Into<RequestBuilder>,
        labels: impl IntoIterator<Item = impl ToString>,
    ) -> Result<LabelsResponse> {
        let labels: Vec<String> = labels.into_iter().map(|label| label.to_string()).collect();
        let admit = |model: &Self, (chat, labels): (RequestBuilder, Vec<String>)| {
            model.admit(model.llm_engine()?.input_processor.labels(chat, &labels)?)
        };
        let stream =
            self.submit(vec![(chat.into(), labels.clone())], Kind::Completion, admit).await.remove(0)?;
        let response = stream.into_completion_response().await?;

        let mut scored = Vec::new();
        for choice in &response.choices {
            let logprobs = choice.logprobs.iter().flatten().map(|entry| f64::from(entry.chosen.logprob));
            scored.push(ScoredTokens { tokens: &choice.token_ids, logprob: logprobs.sum() });
        }
        let mut results = Vec::new();
        for ((label, probability), each) in labels.into_iter().zip(shares(&scored)).zip(&scored) {
            results.push(LabelProbability { label, probability, logprob: each.logprob });
        }
        results.sort_by(|a, b| b.probability.total_cmp(&a.probability));
        Ok(LabelsResponse { labels: results, usage: response.usage })
    }
}

impl BlockingModel {
    /// See [`Model::score_labels`].
    pub fn score_labels(
        &self,
        chat: impl Into<RequestBuilder>,
        labels: impl IntoIterator<Item = impl ToString>,
    ) -> Result<LabelsResponse> {
        pollster::block_on(Model::score_labels(self, chat, labels))
    }
}

struct ScoredTokens<'a> {
    tokens: &'a [u32],
    logprob: f64,
}

/// Each label's share of the answers that start with any label. An answer belongs to the longest label that starts it.
fn shares(labels: &[ScoredTokens]) -> Vec<f64> {
    let best = labels.iter().map(|label| label.logprob).fold(f64::NEG_INFINITY, f64::max);
    let weight = |label: &ScoredTokens| (label.logprob - best).exp();
    let mut weights: Vec<f64> = labels.iter().map(weight).collect();
    for label in labels {
        let shorter = labels.iter().enumerate().filter(|(_, other)| {
            other.tokens.len() < label.tokens.len() && label.tokens.starts_with(other.tokens)
        });
        if let Some((longest, _)) = shorter.max_by_key(|(_, other)| other.tokens.len()) {
            weights[longest] = (weights[longest] - weight(label)).max(0.0);
        }
    }
    let total: f64 = weights.iter().sum();
    weights.into_iter().map(|weight| weight / total).collect()
}
