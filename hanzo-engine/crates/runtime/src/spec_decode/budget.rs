//! The time that speculation may lose. The [estimates](super::estimates) guess what will pay, and this holds when they are wrong.
//!
//! It is an account, kept by the engine's clock. Each step earns [`ALLOWANCE`] of the time that it would have taken with
//! no speculation, and all that its accepted draft tokens saved. It pays for its drafting and its verifying. Nothing
//! speculative starts while the account is in debt, so no step but the latest can have overdrawn it, and always
//!
//! ```text
//! time ≤ (1 + ALLOWANCE) × time without speculation + the cost of one step's speculation
//! ```
//!
//! The time without speculation is measured too, on *plain* steps: those that only decode, with no draft tokens. No token
//! is drafted unless plain steps of the same sequences have been timed lately.

use hanzo_engine_core::batch::SequenceId;

/// It is under 3%, to leave room for the one step that may overdraw the account.
const ALLOWANCE: f64 = 0.025;
/// The account holds at most this many plain steps, so that old gains cannot pay for a long run of losses.
const MAX_BALANCE_STEPS: f64 = 8.0;
/// After this many other steps, a plain one is timed again.
const REMEASURE_AFTER_STEPS: usize = 64;

pub struct TimeBudget {
    is_unlimited: bool,
    /// In seconds, as are the next two.
    balance: f64,
    max_balance: f64,
    /// What the step that is being prepared has spent, or is expected to.
    reserved: f64,
    /// The sequences that are decoding.
    decoding: Vec<SequenceId>,
    /// The seconds of their last two plain steps. A stall is unlikely to have hit both.
    plain_steps: [Option<f64>; 2],
    steps_since_plain: usize,
}

/// What a step did, and how long it took.
#[derive(Clone, Copy, Default)]
pub struct StepTimes {
    /// All the tokens that the model computed.
    pub num_tokens: usize,
    pub num_draft_tokens: usize,
    pub num_accepted_tokens: usize,
    /// Whether it computed no prompt.
    pub is_decode_only: bool,
    /// The time before the step, in prompt lookup and in any drafter.
    pub drafting_seconds: f64,
    /// The step itself, with its sampling.
    pub step_seconds: f64,
    /// The part of `step_seconds` that went to a prompt's hidden states, which only a draft head needed.
    pub prompt_states_seconds: f64,
}

/// What speculation did to the time of a step.
pub struct StepAccount {
    pub cost_seconds: f64,
    pub saved_seconds: f64,
}

impl TimeBudget {
    /// An unlimited budget keeps the account, and refuses nothing.
    pub fn new(is_unlimited: bool) -> Self {
        Self {
            is_unlimited,
            balance: 0.0,
            max_balance: f64::INFINITY,
            reserved: 0.0,
            decoding: Vec::new(),
            plain_steps: [None; 2],
            steps_since_plain: 0,
        }
    }

    /// Starts a step in which the sequences `decoding` may get draft tokens.
    pub fn start_step(&mut self, decoding: Vec<SequenceId>) {
        if decoding != self.decoding {
            self.decoding = decoding;
            self.plain_steps = [None; 2];
        }
        self.reserved = 0.0;
    }

    /// Whether work that leads to no draft token in this step may start.
    pub fn has_credit(&self) -> bool {
        self.is_unlimited || self.balance >= 0.0
    }

    /// Whether this step may spend `seconds` more on draft tokens. A full account affords any one thing, so that
    /// an estimate that is too high gets corrected.
    pub fn can_afford(&self, seconds: f64) -> bool {
        let is_measured =
            self.plain_step_seconds().is_some() && self.steps_since_plain < REMEASURE_AFTER_STEPS;
        self.is_unlimited
            || is_measured && self.balance >= self.reserved + seconds.min(self.max_balance / 2.0)
    }

    /// Sets `seconds` aside until the step ends, and its real cost is known.
    pub fn reserve(&mut self, seconds: f64) {
        self.reserved += seconds;
    }

    pub fn finish_step(&mut self, step: StepTimes) -> StepAccount {
        if step.is_decode_only && step.num_draft_tokens == 0 {
            self.plain_steps = [self.plain_steps[1], Some(step.step_seconds)];
            self.steps_since_plain = 0;
        } else {
            self.steps_since_plain += 1;
        }
        if let Some(seconds) = self.plain_step_seconds() {
            self.max_balance = MAX_BALANCE_STEPS * seconds;
        }

        // A plain step cannot take longer than one that has its tokens and more.
        let plain = self.plain_step_seconds().map_or(step.step_seconds, |plain| plain.min(step.step_seconds));
        let num_draft_tokens = step.num_draft_tokens as f64;
        let verifying = if step.is_decode_only {
            // Whatever exceeds a whole step for each draft token is a stall, and not their doing.
            (step.step_seconds - plain).min(num_draft_tokens * plain)
        } else {
            step.step_seconds * num_draft_tokens / step.num_tokens as f64
        };
        let cost_seconds = step.drafting_seconds + verifying + step.prompt_states_seconds;
        let saved_seconds = plain * step.num_accepted_tokens as f64 / self.decoding.len().max(1) as f64;

        let without_speculation = step.drafting_seconds + step.step_seconds - cost_seconds + saved_seconds;
        self.balance += ALLOWANCE * without_speculation + saved_seconds - cost_seconds;
        self.balance = self.balance.min(self.max_balance);
        StepAccount { cost_seconds, saved_seconds }
    }

    fn plain_step_seconds(&self) -> Option<f64> {
        Some(self.plain_steps[0]?.min(self.plain_steps[1]?))
    }
}
