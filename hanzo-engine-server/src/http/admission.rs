//! Bounds the work that the server has taken on.

use std::sync::Arc;

use axum::http::StatusCode;
use hanzo_engine::openai::ApiError;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::Refusal;

/// Parsing and tokenizing take many times a body's size, so only so many bytes are in hand at once.
const BODY_BYTES_IN_HAND: usize = 2 * super::body::MAX_BYTES;
/// Transcriptions, speech and images are slow, and queue apart so that they never turn a chat away.
const JOB_PLACES: usize = 64;
/// A recording is held for as long as its job, which takes a further place for each so many bytes.
const BYTES_PER_PLACE: usize = 8 << 20;

pub(super) struct Admission {
    answers: Arc<Semaphore>,
    max_answers: usize,
    body_bytes: Arc<Semaphore>,
    jobs: Arc<Semaphore>,
}

impl Admission {
    pub fn new(max_answers: usize) -> Self {
        let max_answers = max_answers.min(u32::MAX as usize >> 3);
        let semaphore = |permits| Arc::new(Semaphore::new(permits));
        Self {
            answers: semaphore(max_answers),
            max_answers,
            body_bytes: semaphore(BODY_BYTES_IN_HAND),
            jobs: semaphore(JOB_PLACES),
        }
    }

    /// The answers and jobs that are running or waiting.
    pub fn in_flight(&self) -> usize {
        self.max_answers - self.answers.available_permits() + JOB_PLACES - self.jobs.available_permits()
    }

    pub fn admit_answers(&self, count: usize) -> Result<OwnedSemaphorePermit, Refusal> {
        if count > self.max_answers {
            let limit = format!("this server takes at most {} answers at once", self.max_answers);
            return Err(ApiError::invalid("n", limit).into());
        }
        take(&self.answers, count)
    }

    /// Takes over from the body's share of memory.
    pub fn admit_job(&self, body: OwnedSemaphorePermit) -> Result<OwnedSemaphorePermit, Refusal> {
        take(&self.jobs, 1 + body.num_permits() / BYTES_PER_PLACE)
    }

    pub fn admit_bytes(&self, count: usize) -> Result<OwnedSemaphorePermit, Refusal> {
        take(&self.body_bytes, count)
    }
}

fn take(semaphore: &Arc<Semaphore>, count: usize) -> Result<OwnedSemaphorePermit, Refusal> {
    let busy =
        |_| Refusal::new(StatusCode::TOO_MANY_REQUESTS, "the server's queue is full; try again shortly");
    Arc::clone(semaphore).try_acquire_many_owned(count as u32).map_err(busy)
}
