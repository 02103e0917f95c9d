//! The same calls for code that is not async.

use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use hanzo_engine_core::{ClassificationRequest, EmbeddingRequest, RerankRequest, Result};
use hanzo_engine_layers::weights::lora::AnyMoeGate;
use pollster::block_on;

use crate::{
    ChatCompletionResponse, ClassificationResponse, CompletionRequest, CompletionResponse, EmbeddingResponse,
    GateExamples, LabelScore, Model, Perplexity, PerplexityRequest, Ranking, RequestBuilder, RerankResponse,
    Response, Stream,
};

/// A [`Model`] whose calls block the thread. They never panic inside an async runtime, though they stall it.
///
/// It dereferences to the model, for the calls that never wait.
#[derive(Clone, Debug)]
pub struct BlockingModel(Model);

/// The pieces of an answer, as an iterator. Dropping it cancels the request.
#[derive(Debug)]
#[must_use = "dropping a stream cancels its request"]
pub struct BlockingStream(Stream);

impl BlockingModel {
    /// See [`Model::chat`].
    pub fn chat(&self, message: impl ToString) -> Result<String> {
        block_on(self.0.chat(message))
    }

    /// See [`Model::send_chat_request`].
    pub fn send_chat_request(&self, request: impl Into<RequestBuilder>) -> Result<ChatCompletionResponse> {
        block_on(self.0.send_chat_request(request))
    }

    /// See [`Model::stream_chat_request`].
    pub fn stream_chat_request(&self, request: impl Into<RequestBuilder>) -> Result<BlockingStream> {
        block_on(self.0.stream_chat_request(request)).map(BlockingStream)
    }

    /// See [`Model::generate_structured`].
    #[cfg(feature = "grammar")]
    pub fn generate_structured<T>(&self, request: impl Into<RequestBuilder>) -> Result<T>
    where
        T: serde::de::DeserializeOwned + schemars::JsonSchema,
    {
        block_on(self.0.generate_structured(request))
    }

    /// See [`Model::send_chat_batch`].
    pub fn send_chat_batch(
        &self,
        requests: impl IntoIterator<Item = impl Into<RequestBuilder>>,
    ) -> Vec<Result<ChatCompletionResponse>> {
        block_on(self.0.send_chat_batch(requests))
    }

    /// See [`Model::send_completion_request`].
    pub fn send_completion_request(
        &self,
        request: impl Into<CompletionRequest>,
    ) -> Result<CompletionResponse> {
        block_on(self.0.send_completion_request(request))
    }

    /// See [`Model::stream_completion_request`].
    pub fn stream_completion_request(&self, request: impl Into<CompletionRequest>) -> Result<BlockingStream> {
        block_on(self.0.stream_completion_request(request)).map(BlockingStream)
    }

    /// See [`Model::send_completion_batch`].
    pub fn send_completion_batch(
        &self,
        requests: impl IntoIterator<Item = impl Into<CompletionRequest>>,
    ) -> Vec<Result<CompletionResponse>> {
        block_on(self.0.send_completion_batch(requests))
    }

    /// See [`Model::generate_embedding`].
    pub fn generate_embedding(&self, text: impl ToString) -> Result<Vec<f32>> {
        block_on(self.0.generate_embedding(text))
    }

    /// See [`Model::generate_embeddings`].
    pub fn generate_embeddings(&self, request: EmbeddingRequest) -> Result<Vec<Vec<f32>>> {
        block_on(self.0.generate_embeddings(request))
    }

    /// See [`Model::send_embedding_request`].
    pub fn send_embedding_request(&self, request: EmbeddingRequest) -> Result<EmbeddingResponse> {
        block_on(self.0.send_embedding_request(request))
    }

    /// See [`Model::rerank`].
    pub fn rerank(
        &self,
        query: impl ToString,
        documents: impl IntoIterator<Item = impl ToString>,
    ) -> Result<Vec<Ranking>> {
        block_on(self.0.rerank(query, documents))
    }

    /// See [`Model::send_rerank_request`].
    pub fn send_rerank_request(&self, request: RerankRequest) -> Result<RerankResponse> {
        block_on(self.0.send_rerank_request(request))
    }

    /// See [`Model::load_adapter`].
    pub fn load_adapter(&self, name: impl ToString, source: impl ToString) -> Result<()> {
        block_on(self.0.load_adapter(name, source))
    }

    /// See [`Model::train_gate`].
    pub fn train_gate(&self, examples: GateExamples) -> Result<AnyMoeGate> {
        block_on(self.0.train_gate(examples))
    }

    /// See [`Model::route`].
    pub fn route(&self, prompt: &str) -> Result<String> {
        block_on(self.0.route(prompt))
    }

    /// See [`Model::perplexity`].
    pub fn perplexity(&self, request: PerplexityRequest) -> Result<Perplexity> {
        block_on(self.0.perplexity(request))
    }

    /// See [`Model::classify`].
    pub fn classify(&self, text: impl ToString) -> Result<Vec<LabelScore>> {
        block_on(self.0.classify(text))
    }

    /// See [`Model::send_classification_request`].
    pub fn send_classification_request(
        &self,
        request: ClassificationRequest,
    ) -> Result<ClassificationResponse> {
        block_on(self.0.send_classification_request(request))
    }
}

impl From<Model> for BlockingModel {
    fn from(model: Model) -> Self {
        Self(model)
    }
}

impl From<BlockingModel> for Model {
    fn from(model: BlockingModel) -> Self {
        model.0
    }
}

impl std::ops::Deref for BlockingModel {
    type Target = Model;

    fn deref(&self) -> &Model {
        &self.0
    }
}

impl BlockingStream {
    /// Like `next`, but gives `Poll::Pending` after `timeout`, so that the caller can look for a signal.
    pub fn next_timeout(&mut self, timeout: Duration) -> Poll<Option<Response>> {
        struct Unpark(std::thread::Thread);
        impl Wake for Unpark {
            fn wake(self: std::sync::Arc<Self>) {
                self.0.unpark();
            }
        }
        let (waker, started) =
            (Waker::from(std::sync::Arc::new(Unpark(std::thread::current()))), Instant::now());
        loop {
            let item = std::pin::pin!(self.0.next()).poll(&mut Context::from_waker(&waker));
            match timeout.checked_sub(started.elapsed()) {
                Some(left) if item.is_pending() => std::thread::park_timeout(left),
                _ => return item,
            }
        }
    }
}

impl Iterator for BlockingStream {
    type Item = Response;

    fn next(&mut self) -> Option<Response> {
        block_on(self.0.next())
    }
}
