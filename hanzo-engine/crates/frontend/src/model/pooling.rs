//! Embedding, reranking and classifying.

use std::sync::Arc;

use hanzo_engine_core::{
    ClassificationRequest, EmbeddingRequest, Error, ModelKind, RerankRequest, Result, preprocess,
};
use hanzo_engine_models::pooling::ScoreActivation;
use hanzo_engine_runtime::engine::{Job, PoolingTask};

use super::engine_stopped;
use crate::input_processor::{EncodedInput, PoolingProcessor};
use crate::{
    ClassificationResponse, EmbeddingResponse, InputUsage, LabelScore, Model, Ranking, RerankResponse,
};

/// A request has at most twice this many inputs in the queue, so that a large one lets other callers in.
const SUBMITTED_AT_ONCE: usize = 64;

impl Model {
    /// Embeds one text.
    pub async fn generate_embedding(&self, text: impl ToString) -> Result<Vec<f32>> {
        Ok(self.generate_embeddings(EmbeddingRequest::builder().add_prompt(text)).await?.swap_remove(0))
    }

    /// Returns a vector for each input, in order.
    pub async fn generate_embeddings(&self, request: EmbeddingRequest) -> Result<Vec<Vec<f32>>> {
        Ok(self.send_embedding_request(request).await?.embeddings)
    }

    /// Like [`generate_embeddings`](Self::generate_embeddings), with token counts.
    pub async fn send_embedding_request(&self, request: EmbeddingRequest) -> Result<EmbeddingResponse> {
        let processor = self.pooling_processor(ModelKind::Embedding, "embed")?;
        let EmbeddingRequest { inputs, dimensions, normalize, .. } = request;
        let outputs = processor.pooler.output_size;
        if dimensions.is_some_and(|dimensions| !(1..=outputs).contains(&dimensions)) {
            return Err(Error::argument(
                "dimensions",
                format!("for this model it must be between 1 and {outputs}"),
            ));
        }
        let (mut embeddings, usage) =
            self.run_pooling(processor, move |processor| processor.encode(&inputs)).await?;
        for embedding in &mut embeddings {
            embedding.truncate(dimensions.unwrap_or(outputs));
            if normalize.unwrap_or(processor.pooler.normalizes || dimensions.is_some()) {
                let length = embedding.iter().map(|value| value * value).sum::<f32>().sqrt().max(1e-12);
                embedding.iter_mut().for_each(|value| *value /= length);
            }
        }
        Ok(EmbeddingResponse { embeddings, usage })
    }

    /// The length of an embedding model's vectors.
    pub fn embedding_dimensions(&self) -> Option<usize> {
        self.pooling_processor(ModelKind::Embedding, "embed")
            .ok()
            .map(|processor| processor.pooler.output_size)
    }

    /// Scores documents against a query with a cross-encoder, and returns the best first.
    pub async fn rerank(
        &self,
        query: impl ToString,
        documents: impl IntoIterator<Item = impl ToString>,
    ) -> Result<Vec<Ranking>> {
        Ok(self.send_rerank_request(RerankRequest::new(query, documents)).await?.results)
    }

    /// Like [`rerank`](Self::rerank), with options and token counts.
    pub async fn send_rerank_request(&self, request: RerankRequest) -> Result<RerankResponse> {
        let processor = self.pooling_processor(ModelKind::Classification, "rerank")?;
        let top_n = request.top_n;
        if let labels @ 2.. = processor.pooler.labels.len()
            && !processor.pooler.answers_yes_or_no()
        {
            let remedy =
                format!("it has {labels} labels, and reranking needs one score; classify the pairs instead");
            return Err(Error::wrong_kind(ModelKind::Classification, remedy));
        }
        let (outputs, usage) =
            self.run_pooling(processor, move |processor| processor.encode_pairs(&request)).await?;
        // A sigmoid rounds the best documents to the same score, so they are ordered before it.
        let mut order: Vec<_> = outputs.iter().map(|logits| log_odds(logits)).enumerate().collect();
        order.sort_by(|(_, a), (_, b)| b.total_cmp(a));
        let best = order.into_iter().take(top_n.unwrap_or(usize::MAX));
        let is_raw = matches!(processor.pooler.score_activation, ScoreActivation::Raw);
        let results =
            best.map(|(index, logit)| Ranking { index, score: if is_raw { logit } else { sigmoid(logit) } });
        Ok(RerankResponse { results: results.collect(), usage })
    }

    /// Scores a text against all of a classifier's labels, and returns the likeliest first.
    pub async fn classify(&self, text: impl ToString) -> Result<Vec<LabelScore>> {
        Ok(self
            .send_classification_request(ClassificationRequest::new().add_text(text))
            .await?
            .results
            .swap_remove(0))
    }

    /// Like [`classify`](Self::classify), for many texts or pairs of texts.
    pub async fn send_classification_request(
        &self,
        request: ClassificationRequest,
    ) -> Result<ClassificationResponse> {
        let processor = self.pooling_processor(ModelKind::Classification, "classify")?;
        let (outputs, usage) =
            self.run_pooling(processor, move |processor| processor.encode(&request.0)).await?;
        let results = outputs.into_iter().map(|output| {
            let labelled = processor
                .pooler
                .labels
                .iter()
                .cloned()
                .zip(apply_activation(processor.pooler.score_activation, output));
            let mut labelled: Vec<_> = labelled.map(|(label, score)| LabelScore { label, score }).collect();
            labelled.sort_by(|a, b| b.score.total_cmp(&a.score));
            labelled
        });
        Ok(ClassificationResponse { results: results.collect(), usage })
    }

    /// The input processor, if the model is of this `kind`. Otherwise the error says that it cannot do `task`.
    fn pooling_processor(&self, kind: ModelKind, task: &str) -> Result<&Arc<PoolingProcessor>> {
        self.llm_engine()
            .ok()
            .and_then(|llm| llm.pooling.as_ref())
            .filter(|_| self.kind() == kind)
            .ok_or_else(|| self.kind().cannot(task))
    }

    /// The model's output for each input. Nothing runs unless all of them are good.
    async fn run_pooling(
        &self,
        processor: &Arc<PoolingProcessor>,
        encode: impl FnOnce(&PoolingProcessor) -> Result<Vec<EncodedInput>> + Send + 'static,
    ) -> Result<(Vec<Vec<f32>>, InputUsage)> {
        let shared = Arc::clone(processor);
        let inputs = preprocess(move || encode(&shared)).await??;
        let usage = InputUsage {
            prompt_tokens: inputs.iter().map(|input| input.tokens.len()).sum(),
            truncated_inputs: inputs.iter().filter(|input| input.was_truncated).count(),
        };
        let engine = &self.llm_engine()?.engine;
        let mut outputs = vec![Vec::new(); inputs.len()];
        let (sender, results) = flume::unbounded();
        // The last job takes the sender with it, so that the receiver would see the engine stop.
        let senders = std::iter::repeat_n(sender, inputs.len());
        let mut jobs = inputs.into_iter().zip(senders).enumerate().map(|(index, (input, sender))| {
            let pooled_positions = input.skipped..input.tokens.len();
            let task = PoolingTask::new(index, pooled_positions, &processor.pooler.poolings, sender);
            Job::Pooling(input.tokens, input.metadata, task)
        });
        for finished in 0..outputs.len() {
            if finished.is_multiple_of(SUBMITTED_AT_ONCE) {
                let count = if finished == 0 { 2 * SUBMITTED_AT_ONCE } else { SUBMITTED_AT_ONCE };
                engine.submit(jobs.by_ref().take(count).collect());
            }
            let (index, output) = results.recv_async().await.map_err(|_| engine_stopped())?;
            outputs[index] = output?;
        }
        if outputs.iter().flatten().any(|value| !value.is_finite()) {
            return Err(Error::InvalidModel("its output is not a number".into()));
        }
        Ok((outputs, usage))
    }
}

/// A reranker has one logit, or one for yes and then one for no.
fn log_odds(logits: &[f32]) -> f32 {
    logits[0] - logits.get(1).unwrap_or(&0.0)
}

fn sigmoid(logit: f32) -> f32 {
    1.0 / (1.0 + (-logit).exp())
}

/// Turns a classifier's logits into scores.
fn apply_activation(activation: ScoreActivation, mut outputs: Vec<f32>) -> Vec<f32> {
    match activation {
        ScoreActivation::Raw => {}
        ScoreActivation::Sigmoid => outputs.iter_mut().for_each(|value| *value = sigmoid(*value)),
        ScoreActivation::Softmax => {
            let most = outputs.iter().copied().fold(f32::MIN, f32::max);
            let total: f32 = outputs.iter().map(|value| (value - most).exp()).sum();
            outputs.iter_mut().for_each(|value| *value = (*value - most).exp() / total);
        }
    }
    outputs
}
