//! Admission control: bounds the work that the server has taken on, and the memory that its requests take.
//!
//! Each limit is a semaphore that is never waited on. A request that does not fit gets a 429 at once, and one that does
//! holds its permits until it is dropped.

use std::sync::Arc;

use axum::http::StatusCode;
use hanzo_engine::openai::ApiError;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::HttpError;

/// The memory for all the bodies that are being read, parsed or run. The largest body that is allowed needs all of it.
const MEMORY_BYTES: usize = 320 << 20;
/// Transcription, speech and image jobs are slow, so they have a queue of their own and never turn a chat away.
const JOB_SLOTS: usize = 64;
/// A job holds its input while it waits, so it takes one more slot for each this many bytes that its body reserved.
/// That is 2 MiB of an upload.
const MEMORY_PER_JOB_SLOT: usize = super::body::COPIES_OF_BODY * (2 << 20);
/// The most permits that tokio's semaphore takes on a 32-bit machine.
const MAX_PERMITS: usize = u32::MAX as usize >> 3;

pub(super) struct Admission {
    /// A permit for each sequence that is running or waiting. A request has a sequence for each of its choices.
    sequences: Arc<Semaphore>,
    max_sequences: usize,
    /// A permit for each byte.
    memory: Arc<Semaphore>,
    job_slots: Arc<Semaphore>,
}

impl Admission {
    pub fn new(max_sequences: usize) -> Self {
        let max_sequences = max_sequences.min(MAX_PERMITS);
        Self {
            sequences: Arc::new(Semaphore::new(max_sequences)),
            max_sequences,
            memory: Arc::new(Semaphore::new(MEMORY_BYTES)),
            job_slots: Arc::new(Semaphore::new(JOB_SLOTS)),
        }
    }

    /// The sequences and jobs that are running or waiting.
    pub fn in_flight(&self) -> usize {
        let sequences = self.max_sequences - self.sequences.available_permits();
        let jobs = JOB_SLOTS - self.job_slots.available_permits();
        sequences + jobs
    }

    /// The bytes of memory that requests have reserved.
    pub fn memory_in_use(&self) -> usize {
        MEMORY_BYTES - self.memory.available_permits()
    }

    pub fn admit_sequences(&self, count: usize) -> Result<OwnedSemaphorePermit, HttpError> {
        if count > self.max_sequences {
            let limit = format!("this server takes at most {} answers at once", self.max_sequences);
            return Err(ApiError::invalid("n", limit).into());
        }
        try_acquire(&self.sequences, count)
    }

    /// Exchanges the memory that a job's body reserved for slots in the jobs' queue.
    pub fn admit_job(&self, memory: MemoryReservation) -> Result<OwnedSemaphorePermit, HttpError> {
        try_acquire(&self.job_slots, 1 + memory.bytes() / MEMORY_PER_JOB_SLOT)
    }

    /// A reservation of no memory yet.
    pub fn new_reservation(&self) -> Result<MemoryReservation, HttpError> {
        try_acquire(&self.memory, 0).map(MemoryReservation)
    }
}

/// The part of the memory budget that one request holds.
pub(super) struct MemoryReservation(OwnedSemaphorePermit);

impl MemoryReservation {
    pub fn bytes(&self) -> usize {
        self.0.num_permits()
    }

    /// Fails with a 413 if the request could never fit, and with a 429 if it does not fit beside the others.
    pub fn grow(&mut self, bytes: usize) -> Result<(), HttpError> {
        if bytes > MEMORY_BYTES - self.bytes() {
            let reason =
                format!("the request would take over {} MiB of memory; split it", MEMORY_BYTES >> 20);
            return Err(HttpError::new(StatusCode::PAYLOAD_TOO_LARGE, reason));
        }
        let more = try_acquire(self.0.semaphore(), bytes)?;
        self.0.merge(more);
        Ok(())
    }

    /// Adds the expected size of the response. A huge one takes the whole budget, and so runs alone.
    pub fn grow_for_response(&mut self, bytes: usize) -> Result<(), HttpError> {
        self.grow(bytes.min(MEMORY_BYTES - self.bytes()))
    }
}

fn try_acquire(semaphore: &Arc<Semaphore>, count: usize) -> Result<OwnedSemaphorePermit, HttpError> {
    let permit = Arc::clone(semaphore).try_acquire_many_owned(count as u32);
    permit.map_err(|_| {
        HttpError::new(StatusCode::TOO_MANY_REQUESTS, "the server's queue is full; try again shortly")
    })
}
