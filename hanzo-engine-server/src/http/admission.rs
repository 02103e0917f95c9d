//! Bounds the work that the server has taken on, and the memory that its requests take.

use std::sync::Arc;

use axum::http::StatusCode;
use hanzo_engine::openai::ApiError;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::HttpError;

/// For all the bodies that are being read, parsed or run. The largest body that is allowed needs all of it.
const MEMORY_BYTES: usize = 320 << 20;
/// Transcriptions, speech and images are slow, and queue apart so that they never turn a chat away.
const JOB_PLACES: usize = 64;
/// A job holds its input for as long as it waits, so it takes a further place for each so many bytes of its body's
/// share of memory. That is 2 MiB of an upload.
const MEMORY_PER_JOB_PLACE: usize = super::body::COPIES_OF_BODY * (2 << 20);

pub(super) struct Admission {
    answers: Arc<Semaphore>,
    max_answers: usize,
    memory: Arc<Semaphore>,
    jobs: Arc<Semaphore>,
}

impl Admission {
    pub fn new(max_answers: usize) -> Self {
        let max_answers = max_answers.min(u32::MAX as usize >> 3);
        let semaphore = |permits| Arc::new(Semaphore::new(permits));
        Self {
            answers: semaphore(max_answers),
            max_answers,
            memory: semaphore(MEMORY_BYTES),
            jobs: semaphore(JOB_PLACES),
        }
    }

    /// The answers and jobs that are running or waiting.
    pub fn in_flight(&self) -> usize {
        self.max_answers - self.answers.available_permits() + JOB_PLACES - self.jobs.available_permits()
    }

    /// The bytes of memory that requests have been given.
    pub fn memory_in_use(&self) -> usize {
        MEMORY_BYTES - self.memory.available_permits()
    }

    pub fn admit_answers(&self, count: usize) -> Result<OwnedSemaphorePermit, HttpError> {
        if count > self.max_answers {
            let limit = format!("this server takes at most {} answers at once", self.max_answers);
            return Err(ApiError::invalid("n", limit).into());
        }
        take(&self.answers, count)
    }

    /// Takes over from the body's share of memory.
    pub fn admit_job(&self, share: OwnedSemaphorePermit) -> Result<OwnedSemaphorePermit, HttpError> {
        take(&self.jobs, 1 + share.num_permits() / MEMORY_PER_JOB_PLACE)
    }

    /// A request's share of memory, which has a permit for each byte, and none yet.
    pub fn empty_share(&self) -> Result<OwnedSemaphorePermit, HttpError> {
        take(&self.memory, 0)
    }

    /// Adds `bytes` to a request's share of memory.
    pub fn grow_share(&self, share: &mut OwnedSemaphorePermit, bytes: usize) -> Result<(), HttpError> {
        if bytes > MEMORY_BYTES - share.num_permits() {
            let reason =
                format!("the request would take over {} MiB of memory; split it", MEMORY_BYTES >> 20);
            return Err(HttpError::new(StatusCode::PAYLOAD_TOO_LARGE, reason));
        }
        share.merge(take(&self.memory, bytes)?);
        Ok(())
    }

    /// Adds the expected size of a response to a share. A huge one gets all the memory, and so runs alone.
    pub fn reserve_for_response(
        &self,
        share: &mut OwnedSemaphorePermit,
        bytes: usize,
    ) -> Result<(), HttpError> {
        self.grow_share(share, bytes.min(MEMORY_BYTES - share.num_permits()))
    }
}

fn take(semaphore: &Arc<Semaphore>, count: usize) -> Result<OwnedSemaphorePermit, HttpError> {
    let busy =
        |_| HttpError::new(StatusCode::TOO_MANY_REQUESTS, "the server's queue is full; try again shortly");
    Arc::clone(semaphore).try_acquire_many_owned(count as u32).map_err(busy)
}
