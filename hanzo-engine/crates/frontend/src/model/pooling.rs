//! Embedding, reranking and classifying.

use std::sync::Arc;

use hanzo_engine_core::{
    ClassificationRequest, EmbeddingRequest, Error, ModelKind, RerankRequest, Result, preprocess,
};
use hanzo_engine_models::pooling::ScoreActivation;
use hanzo_engine_runtime::engine::{Job, PoolingTask};

use crate::input_processor::{Encoded, PoolingProcessor};
use crate::{
    ClassificationResponse, EmbeddingResponse, InputUsage, LabelScore, Model, Ranking, RerankResponse,
};

/// A request has at most twice this many inputs in the queue, so that a large one lets other callers in.
const WINDOW: usize = 64;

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
        let (reader, EmbeddingRequest { inputs, dimensions, normalize, .. }) =
            (self.reader(ModelKind::Embedding, "embed")?, request);
        let outputs = reader.reading.outputs;
        if dimensions.is_some_and(|dimensions| !(1..=outputs).contains(&dimensions)) {
            return Err(Error::argument(
                "dimensions",
                format!("for this model it must be between 1 and {outputs}"),
            ));
        }
        let (mut embeddings, usage) = self.read(reader, move |reader| reader.encode(&inputs)).await?;
        for embedding in &mut embeddings {
            embedding.truncate(dimensions.unwrap_or(outputs));
            if normalize.unwrap_or(reader.reading.normalizes || dimensions.is_some()) {
                let length = embedding.iter().map(|value| value * value).sum::<f32>().sqrt().max(1e-12);
                embedding.iter_mut().for_each(|value| *value /= length);
            }
        }
        Ok(EmbeddingResponse { embeddings, usage })
    }

    /// The length of an embedding model's vectors.
    pub fn embedding_dimensions(&self) -> Option<usize> {
        self.reader(ModelKind::Embedding, "embed").ok().map(|reader| reader.reading.outputs)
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
        let reader = self.reader(ModelKind::Classification, "rerank")?;
        let top_n = request.top_n;
        if let labels @ 2.. = reader.reading.labels.len() {
            let remedy =
                format!("it has {labels} labels, and reranking needs one score; classify the pairs instead");
            return Err(Error::wrong_kind(ModelKind::Classification, remedy));
        }
        let (outputs, usage) = self.read(reader, move |reader| reader.encode_pairs(&request)).await?;
        // A sigmoid rounds the best documents to the same score, so they are ordered before it.
        let mut order: Vec<_> = outputs.into_iter().enumerate().collect();
        order.sort_by(|(_, a), (_, b)| b[0].total_cmp(&a[0]));
        let best = order.into_iter().take(top_n.unwrap_or(usize::MAX));
        let results =
            best.map(|(index, output)| Ranking { index, score: scores(reader.reading.scoring, output)[0] });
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
        let reader = self.reader(ModelKind::Classification, "classify")?;
        let (outputs, usage) = self.read(reader, move |reader| reader.encode(&request.0)).await?;
        let results = outputs.into_iter().map(|output| {
            let labelled = reader.reading.labels.iter().cloned().zip(scores(reader.reading.scoring, output));
            let mut labelled: Vec<_> = labelled.map(|(label, score)| LabelScore { label, score }).collect();
            labelled.sort_by(|a, b| b.score.total_cmp(&a.score));
            labelled
        });
        Ok(ClassificationResponse { results: results.collect(), usage })
    }

    fn reader(&self, kind: ModelKind, task: &str) -> Result<&Arc<PoolingProcessor>> {
        self.llm_engine()
            .ok()
            .and_then(|stepper| stepper.pooling.as_ref())
            .filter(|_| self.kind() == kind)
            .ok_or_else(|| self.kind().cannot(task))
    }

    /// The model's output for each input. Nothing runs unless all of them are good.
    async fn read(
        &self,
        reader: &Arc<PoolingProcessor>,
        encode: impl FnOnce(&PoolingProcessor) -> Result<Vec<Encoded>> + Send + 'static,
    ) -> Result<(Vec<Vec<f32>>, InputUsage)> {
        let shared = Arc::clone(reader);
        let inputs = preprocess(move || encode(&shared)).await??;
        let usage = InputUsage {
            prompt_tokens: inputs.iter().map(|input| input.tokens.len()).sum(),
            truncated_inputs: inputs.iter().filter(|input| input.was_cut).count(),
        };
        let (mut outputs, (sender, results)) = (vec![Vec::new(); inputs.len()], flume::unbounded());
        // The last job takes the sender with it, so that the receiver would see the engine stop.
        let senders = std::iter::repeat_n(sender, inputs.len());
        let mut jobs = inputs.into_iter().zip(senders).enumerate().map(
            |(index, (Encoded { tokens, metadata: outline, skipped, .. }, sender))| {
                let summary =
                    PoolingTask::new(index, skipped..tokens.len(), &reader.reading.poolings, sender);
                Job::Pooling(tokens, outline, summary)
            },
        );
        for done in 0..outputs.len() {
            if done.is_multiple_of(WINDOW) {
                self.llm_engine()?
                    .engine
                    .submit(jobs.by_ref().take(if done == 0 { 2 * WINDOW } else { WINDOW }).collect());
            }
            let (index, output) =
                results.recv_async().await.map_err(|_| Error::Internal("the engine stopped".into()))?;
            outputs[index] = output?;
        }
        if outputs.iter().flatten().any(|value| !value.is_finite()) {
            return Err(Error::InvalidModel("its output is not a number".into()));
        }
        Ok((outputs, usage))
    }
}

fn scores(scoring: ScoreActivation, mut outputs: Vec<f32>) -> Vec<f32> {
    match scoring {
        ScoreActivation::Raw => {}
        ScoreActivation::Sigmoid => {
            outputs.iter_mut().for_each(|value| *value = 1.0 / (1.0 + (-*value).exp()))
        }
        ScoreActivation::Softmax => {
            let most = outputs.iter().copied().fold(f32::MIN, f32::max);
            let total: f32 = outputs.iter().map(|value| (value - most).exp()).sum();
            outputs.iter_mut().for_each(|value| *value = (*value - most).exp() / total);
        }
    }
    outputs
}
