//! Hands requests to the engine.

use flume::Receiver;

use super::Model;
use super::prepare::Prepared;
use super::rounds::Rounds;
use super::stream::{Kind, Stream};
use crate::engine::{Job, Piece};
use crate::error::contain;
use crate::{CompletionRequest, Error, RequestBuilder, Result, budget, cancel, preprocess};

/// A valid request.
pub(super) struct Admitted {
    jobs: Vec<Job>,
    choices: usize,
    prompt: Vec<u32>,
    pieces: Receiver<Result<Piece>>,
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
        let admit_one =
            move |request| cancel::check().and_then(|()| contain(Error::Internal, || admit(&model, request)));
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
        self.stepper().into_iter().for_each(|stepper| stepper.engine.submit(std::mem::take(&mut all)));
        streams
    }

    pub(super) fn admit_chat(&self, request: RequestBuilder) -> Result<Admitted> {
        let Some(rounds) = Rounds::new(self, &request)? else {
            return self.admit(self.stepper()?.preparer.chat(request)?);
        };
        let first = self.admit(self.stepper()?.preparer.chat(rounds.request().clone())?)?;
        match rounds.searches_first() {
            true => Ok(Admitted { jobs: Vec::new(), pieces: rounds.start(None)?, ..first }),
            false => Ok(Admitted { pieces: rounds.start(Some(first.pieces))?, ..first }),
        }
    }

    pub(super) fn admit_completion(&self, request: CompletionRequest) -> Result<Admitted> {
        self.admit(self.stepper()?.preparer.completion(request)?)
    }

    /// Starts a chat as it is, and runs none of its calls.
    pub(super) fn begin_round(&self, request: RequestBuilder) -> Result<Receiver<Result<Piece>>> {
        let model = self.clone();
        let admit = move || model.admit(model.stepper()?.preparer.chat(request)?);
        let Admitted { jobs, pieces, .. } = pollster::block_on(preprocess(admit))??;
        self.stepper()?.engine.submit(jobs);
        Ok(pieces)
    }

    pub(super) fn admit(&self, mut prepared: Prepared) -> Result<Admitted> {
        let (sender, pieces) = flume::unbounded();
        let jobs = prepared.generations(self.adapters_for(&prepared)?, &sender);
        Ok(Admitted { choices: jobs.len(), jobs, prompt: prepared.prompt, pieces })
    }
}
