//! Moving averages of how often draft tokens are accepted, and of what they cost. They affect speed, and never output.

use std::time::Duration;

use super::StepTimes;

/// Until steps of several sizes have been timed, each further token is assumed to cost this share of a step.
const ASSUMED_EXTRA_TOKEN_SHARE: f64 = 0.125;
/// Added to the break-even probability, since draft tokens that barely pay only add to the variance.
const SAFETY_MARGIN: f64 = 0.1;

/// The recent share of draft tokens that were accepted.
#[derive(Clone, Copy)]
pub(super) struct AcceptanceRate(f64);

impl AcceptanceRate {
    pub fn new(prior: f64) -> Self {
        Self(prior)
    }

    pub fn observe(&mut self, is_accepted: bool) {
        self.0 = moving_average(Some(self.0), f64::from(is_accepted));
    }

    pub fn get(self) -> f64 {
        self.0
    }
}

/// What decoding costs on this machine. Each average is `None` until it has been measured.
#[derive(Default)]
pub(super) struct CostModel {
    ignore_cost: bool,
    /// A whole decoding step, with its drafting.
    step_seconds: Option<f64>,
    /// How many tokens a decoding step generates.
    tokens_per_step: Option<f64>,
    /// A step of the target model with one token.
    single_token_seconds: Option<f64>,
    /// Each further token in a step of the target model.
    extra_token_seconds: Option<f64>,
    /// One token of the draft model, for one sequence.
    draft_token_seconds: Option<f64>,
}

impl CostModel {
    pub fn new(ignore_cost: bool) -> Self {
        Self { ignore_cost, ..Self::default() }
    }

    /// Records a step that computed no prompt.
    pub fn record_decode_step(&mut self, step: StepTimes) {
        let StepTimes { num_tokens: num_computed, step_seconds: seconds, .. } = step;
        let num_generated = num_computed - step.num_draft_tokens + step.num_accepted_tokens;
        self.step_seconds = Some(moving_average(self.step_seconds, step.drafting_seconds + seconds));
        self.tokens_per_step = Some(moving_average(self.tokens_per_step, num_generated as f64));

        if num_computed == 1 {
            self.single_token_seconds = Some(moving_average(self.single_token_seconds, seconds));
        } else if let Some(single) = self.single_token_seconds {
            // A stall must not put speculation out of reach, since only speculating would correct the estimate.
            let extra = ((seconds - single) / (num_computed - 1) as f64).clamp(0.0, single / 2.0);
            let previous = self.extra_token_seconds.unwrap_or(single * ASSUMED_EXTRA_TOKEN_SHARE);
            self.extra_token_seconds = Some(moving_average(Some(previous), extra));
        } else {
            let extra = seconds / (num_computed as f64 + ASSUMED_EXTRA_TOKEN_SHARE.recip());
            self.extra_token_seconds = Some(moving_average(self.extra_token_seconds, extra));
        }
    }

    pub fn record_draft_step(&mut self, num_sequences: usize, time: Duration) {
        let seconds = time.as_secs_f64() / num_sequences as f64;
        // As above, a stall must not put the drafter out of reach.
        let seconds = seconds.min(2.0 * self.draft_token_seconds.unwrap_or(seconds));
        self.draft_token_seconds = Some(moving_average(self.draft_token_seconds, seconds));
    }

    /// The least probability of acceptance at which a token that is already at hand pays for its verification.
    pub fn break_even_to_verify(&self) -> f64 {
        self.break_even(0.0)
    }

    /// The least probability of acceptance at which a token pays for both the draft model and its verification.
    pub fn break_even_to_draft(&self) -> f64 {
        self.break_even(self.draft_token_seconds.unwrap_or(0.0))
    }

    /// What one more draft token adds to a step of the target model.
    pub fn verify_seconds(&self) -> f64 {
        self.extra_token_seconds.unwrap_or(self.step_seconds.unwrap_or(0.0) * ASSUMED_EXTRA_TOKEN_SHARE)
    }

    /// A draft token's cost, over the time that an accepted token saves.
    fn break_even(&self, drafting_seconds: f64) -> f64 {
        if self.ignore_cost {
            return 0.0;
        }
        let (Some(step_seconds), Some(tokens_per_step)) = (self.step_seconds, self.tokens_per_step) else {
            return f64::INFINITY;
        };
        SAFETY_MARGIN + (self.verify_seconds() + drafting_seconds) / (step_seconds / tokens_per_step)
    }
}

/// An exponential moving average, in which the new sample has a weight of a tenth.
fn moving_average(average: Option<f64>, sample: f64) -> f64 {
    average.map_or(sample, |average| average + (sample - average) / 10.0)
}
