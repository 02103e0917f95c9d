//! Hands requests to the engine.

use flume::Receiver;
use hanzo_engine_core::error::catch_panic;
use hanzo_engine_core::{Error, Result, budget, cancel, preprocess};
use hanzo_engine_runtime::engine::{GenerationChunk, Job};

use super::stream::{Kind, Stream};
use crate::agent_loop::AgentLoop;
use crate::input_processor::ProcessedRequest;
use crate::{CompletionRequest, Model, RequestBuilder};

/// A valid request.
pub(super) struct Admitted {
    jobs: Vec<Job>,
    choices: usize,
    prompt: Vec<u32>,
    pieces: Receiver<Result<GenerationChunk>>,
}

impl Model {
    /// The valid requests go in at once, so that they share their first step.
    pub(super) async fn submit<R: Send + 'static>(
        &self,
        requests: Vec<R>,
        kind: Kind,
        admit: fn(&Self, R) -> Result<Admitted>,
    ) -> Vec<Result<Stream>> {
        let (model, count) = (self.clone(), requests.len());
        if !self.kind().generates() {
            return (0..count).map(|_| Err(self.kind().cannot("generate text"))).collect();
        }
        let admit_one = move |request| {
            cancel::check().and_then(|()| catch_panic(Error::Internal, || admit(&model, request)))
        };
        let admit_all = move || Vec::from_iter(requests.into_iter().map(admit_one));
        let admitted =
            preprocess(move || if count > 1 { budget::as_one_batch(admit_all) } else { admit_all() }).await;
        let admitted = admitted.unwrap_or_else(|error| (0..count).map(|_| Err(error.clone())).collect());
        let mut all = Vec::new();
        let mut stream_of = |Admitted { jobs, choices, prompt, pieces }| {
            all.extend(jobs);
            Stream::new(kind, prompt, choices, pieces, self.clone())
        };
        let streams = admitted.into_iter().map(|admitted| admitted.map(&mut stream_of)).collect();
        self.llm_engine().into_iter().for_each(|stepper| stepper.engine.submit(std::mem::take(&mut all)));
        streams
    }

    pub(super) fn admit_chat(&self, request: RequestBuilder) -> Result<Admitted> {
        let Some(rounds) = AgentLoop::new(self, &request)? else {
            return self.admit(self.llm_engine()?.input_processor.chat(request)?);
        };
        let first = self.admit(self.llm_engine()?.input_processor.chat(rounds.request().clone())?)?;
        match rounds.searches_first() {
            true => Ok(Admitted { jobs: Vec::new(), pieces: rounds.start(None)?, ..first }),
            false => Ok(Admitted { pieces: rounds.start(Some(first.pieces))?, ..first }),
        }
    }

    pub(super) fn admit_completion(&self, request: CompletionRequest) -> Result<Admitted> {
        self.admit(self.llm_engine()?.input_processor.completion(request)?)
    }

    /// Starts a chat as it is, and runs none of its calls.
    pub(crate) fn begin_round(&self, request: RequestBuilder) -> Result<Receiver<Result<GenerationChunk>>> {
        let model = self.clone();
        let admit = move || model.admit(model.llm_engine()?.input_processor.chat(request)?);
        let Admitted { jobs, pieces, .. } = pollster::block_on(preprocess(admit))??;
        self.llm_engine()?.engine.submit(jobs);
        Ok(pieces)
    }

    pub(super) fn admit(&self, mut prepared: ProcessedRequest) -> Result<Admitted> {
        let (sender, pieces) = flume::unbounded();
        let jobs = prepared.generations(self.adapters_for(&prepared)?, &sender);
        Ok(Admitted { choices: jobs.len(), jobs, prompt: prepared.prompt, pieces })
    }
}
