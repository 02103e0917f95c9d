//! Hands requests to the engine.

use flume::Receiver;
use hanzo_engine_core::error::catch_panic;
use hanzo_engine_core::{Error, Result, budget, cancel, preprocess};
use hanzo_engine_runtime::engine::{GenerationChunk, Job};

use super::stream::{Kind, Stream};
use crate::agent_loop::AgentLoop;
use crate::input_processor::ProcessedRequest;
use crate::{CompletionRequest, Model, RequestBuilder};

/// A request that has passed every check, with its jobs and the channel on which their output will come.
pub(super) struct Admitted {
    jobs: Vec<Job>,
    choices: usize,
    prompt: Vec<u32>,
    chunks: Receiver<Result<GenerationChunk>>,
}

impl Model {
    /// Processes requests with `admit` on the `preprocess` pool, and returns a stream or an error for each.
    ///
    /// The valid ones are submitted together, so that they share their first step.
    pub(super) async fn submit<R: Send + 'static>(
        &self,
        requests: Vec<R>,
        kind: Kind,
        admit: fn(&Self, R) -> Result<Admitted>,
    ) -> Vec<Result<Stream>> {
        let count = requests.len();
        let fail_all = |error: Error| (0..count).map(|_| Err(error.clone())).collect();
        let engine = match self.llm_engine() {
            Ok(llm) if self.kind().generates() => &llm.engine,
            _ => return fail_all(self.kind().cannot("generate text")),
        };
        let model = self.clone();
        let admit_one = move |request| {
            cancel::check()?;
            catch_panic(Error::Internal, || admit(&model, request))
        };
        let admit_all = move || requests.into_iter().map(admit_one).collect::<Vec<_>>();
        let outcomes =
            match preprocess(move || if count > 1 { budget::as_one_batch(admit_all) } else { admit_all() })
                .await
            {
                Ok(outcomes) => outcomes,
                Err(error) => return fail_all(error),
            };

        let mut all_jobs = Vec::new();
        let mut streams = Vec::new();
        for outcome in outcomes {
            streams.push(outcome.map(|Admitted { jobs, choices, prompt, chunks }| {
                all_jobs.extend(jobs);
                Stream::new(kind, prompt, choices, chunks, self.clone())
            }));
        }
        engine.submit(all_jobs);
        streams
    }

    /// If the engine has tools to run, an agent loop stands between its output and the caller.
    pub(super) fn admit_chat(&self, request: RequestBuilder) -> Result<Admitted> {
        let input_processor = &self.llm_engine()?.input_processor;
        let Some(agent) = AgentLoop::new(self, &request)? else {
            return self.admit(input_processor.chat(request)?);
        };
        let first_round = self.admit(input_processor.chat(agent.request().clone())?)?;
        if agent.searches_first() {
            // The round was processed only to check it. The loop submits its own, once it has the search results.
            return Ok(Admitted { jobs: Vec::new(), chunks: agent.start(None)?, ..first_round });
        }
        Ok(Admitted { chunks: agent.start(Some(first_round.chunks))?, ..first_round })
    }

    pub(super) fn admit_completion(&self, request: CompletionRequest) -> Result<Admitted> {
        self.admit(self.llm_engine()?.input_processor.completion(request)?)
    }

    /// Submits one round of an agent loop: a chat whose tool calls are passed on, and not run.
    pub(crate) fn begin_round(&self, request: RequestBuilder) -> Result<Receiver<Result<GenerationChunk>>> {
        let model = self.clone();
        let admit = move || model.admit(model.llm_engine()?.input_processor.chat(request)?);
        let Admitted { jobs, chunks, .. } = pollster::block_on(preprocess(admit))??;
        self.llm_engine()?.engine.submit(jobs);
        Ok(chunks)
    }

    pub(super) fn admit(&self, mut request: ProcessedRequest) -> Result<Admitted> {
        let (sender, chunks) = flume::unbounded();
        let jobs = request.generations(self.adapters_for(&request)?, &sender);
        Ok(Admitted { choices: jobs.len(), jobs, prompt: request.prompt, chunks })
    }
}
