//! Whether a model can answer, judged from its recent steps or jobs. The server's `/health` reports this.

use std::sync::{Mutex, MutexGuard, PoisonError};

use hanzo_engine_core::{Error, Result};

/// A model that has answered before is unhealthy after this many failures in a row. Fewer may be the requests' fault.
const MAX_CONSECUTIVE_FAILURES: usize = 3;

#[derive(Default)]
pub(super) struct Health(Mutex<State>);

#[derive(Default)]
struct State {
    has_answered: bool,
    consecutive_failures: usize,
    /// Why the model cannot answer. The next success clears it.
    fault: Option<Error>,
}

impl Health {
    pub fn check(&self) -> Result<()> {
        match &self.lock().fault {
            Some(error) => Err(error.clone()),
            None => Ok(()),
        }
    }

    /// Records a step or a job that gave valid numbers.
    pub fn succeeded(&self) {
        *self.lock() = State { has_answered: true, consecutive_failures: 0, fault: None };
    }

    /// Records a step or a job that failed, or that gave only NaN.
    pub fn failed(&self, error: &Error) {
        let mut state = self.lock();
        state.consecutive_failures += 1;
        if !state.has_answered || state.consecutive_failures >= MAX_CONSECUTIVE_FAILURES {
            state.fault = Some(error.clone());
        }
    }

    /// Records that the model will never answer again.
    pub fn stopped(&self, error: &Error) {
        self.lock().fault = Some(error.clone());
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
