//! Whether a model can answer, as its own thread has seen.

use std::sync::{Mutex, MutexGuard, PoisonError};

use hanzo_engine_core::{Error, Result};

/// Fewer failures in a row than this may be the fault of the requests, in a model that has answered before.
const FAILURES_IN_A_ROW: usize = 3;

#[derive(Default)]
pub(super) struct Health(Mutex<Record>);

#[derive(Default)]
struct Record {
    has_answered: bool,
    failures_in_a_row: usize,
    /// Why it cannot answer. The next success clears it.
    fault: Option<Error>,
}

impl Health {
    pub fn check(&self) -> Result<()> {
        self.record().fault.clone().map_or(Ok(()), Err)
    }

    /// Notes a step or a job that gave sound numbers.
    pub fn succeeded(&self) {
        *self.record() = Record { has_answered: true, failures_in_a_row: 0, fault: None };
    }

    /// Notes a step or a job that failed, or that gave only NaN.
    pub fn failed(&self, error: &Error) {
        let mut record = self.record();
        record.failures_in_a_row += 1;
        if !record.has_answered || record.failures_in_a_row >= FAILURES_IN_A_ROW {
            record.fault = Some(error.clone());
        }
    }

    /// Notes that the model will never answer again.
    pub fn stopped(&self, error: &Error) {
        self.record().fault = Some(error.clone());
    }

    fn record(&self) -> MutexGuard<'_, Record> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
