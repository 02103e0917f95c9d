//! Running estimates of how often guesses are right and what they cost. They affect speed, and never output.

use std::time::Duration;

/// A recent share of successes.
#[derive(Clone, Copy)]
pub(super) struct Rate(f64);

impl Rate {
    pub fn new(prior: f64) -> Self {
        Self(prior)
    }

    pub fn observe(&mut self, success: bool) {
        self.0 = blend(Some(self.0), f64::from(u8::from(success)));
    }

    pub fn get(self) -> f64 {
        self.0
    }
}

/// In seconds.
#[derive(Default)]
pub(super) struct Costs {
    ignored: bool,
    /// Of a decoding step, and the tokens that one yields.
    step: Option<(f64, f64)>,
    /// Of a step with one token.
    lone_token: Option<f64>,
    /// Of each further token in a step.
    extra_token: Option<f64>,
    /// Of one token of the draft model's, for one sequence.
    draft_token: Option<f64>,
}

impl Costs {
    /// Until steps of several sizes have been seen, a further token is taken to cost this share of a step.
    const FIRST_GUESS: f64 = 0.125;

    pub fn new(ignored: bool) -> Self {
        Self { ignored, ..Self::default() }
    }

    /// `computed` tokens took `time` in the model, and `whole` with their drafting.
    pub fn record_step(&mut self, computed: usize, yielded: usize, time: Duration, whole: Duration) {
        let time = time.as_secs_f64();
        let (old_time, old_yield) = self.step.unzip();
        self.step = Some((blend(old_time, whole.as_secs_f64()), blend(old_yield, yielded as f64)));
        match self.lone_token {
            _ if computed == 1 => self.lone_token = Some(blend(self.lone_token, time)),
            Some(lone) => {
                // A stall must not put speculation out of reach, since only speculating would correct it.
                let extra = ((time - lone) / (computed - 1) as f64).clamp(0.0, lone / 2.0);
                self.extra_token = Some(blend(self.extra_token.or(Some(lone * Self::FIRST_GUESS)), extra));
            }
            None => {
                self.extra_token =
                    Some(blend(self.extra_token, time / (computed as f64 + Self::FIRST_GUESS.recip())))
            }
        }
    }

    pub fn record_draft(&mut self, sequences: usize, time: Duration) {
        self.draft_token = Some(blend(self.draft_token, time.as_secs_f64() / sequences as f64));
    }

    /// The least chance of being accepted at which a guess pays for its place in a step.
    pub fn break_even(&self, with_draft_model: bool) -> f64 {
        /// Guesses that barely pay only add to the variance.
        const MARGIN: f64 = 0.1;
        if self.ignored {
            return 0.0;
        }
        let Some((time, yielded)) = self.step else { return f64::INFINITY };
        let extra = self.extra_token.unwrap_or(time * Self::FIRST_GUESS);
        let drafting = self.draft_token.filter(|_| with_draft_model).unwrap_or(0.0);
        MARGIN + (extra + drafting) / (time / yielded)
    }
}

fn blend(old: Option<f64>, new: f64) -> f64 {
    old.map_or(new, |old| old + (new - old) / 10.0)
}
