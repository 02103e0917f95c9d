//! The bound on the time that speculation may lose, on a simulated clock.

use hanzo_engine_runtime::{StepTimes, TimeBudget};

use crate::support::Random;

/// The costs of a machine, in plain steps of one sequence.
#[derive(Clone, Copy, Debug)]
struct Machine {
    drafting: f64,
    verifying: f64,
    /// What the proposer believes one draft token to cost in all.
    believed: f64,
}

/// A proposer that never learns: it drafts up to `MAX_DRAFT_TOKENS` for each sequence, whenever the budget lets it.
struct Simulation {
    machine: Machine,
    budget: TimeBudget,
    random: Random,
    clock: f64,
    /// The time that the same tokens would have taken with no speculation.
    plain_clock: f64,
    /// The most that speculation has cost in one step.
    worst_step: f64,
    num_draft_tokens: usize,
    num_requests: u64,
}

const MAX_DRAFT_TOKENS: usize = 4;
const HEAD: Machine = Machine { drafting: 0.25, verifying: 0.15, believed: 0.4 };

impl Simulation {
    fn new(machine: Machine, is_unlimited: bool) -> Self {
        Self {
            machine,
            budget: TimeBudget::new(is_unlimited),
            random: Random::new("acceptance"),
            clock: 0.0,
            plain_clock: 0.0,
            worst_step: 0.0,
            num_draft_tokens: 0,
            num_requests: 0,
        }
    }

    /// A chunk of a prompt, whose states a draft head reads for a twentieth more.
    fn prefill(&mut self, plain_seconds: f64) {
        self.budget.start_step(Vec::new());
        let prompt_states_seconds = if self.budget.has_credit() { plain_seconds / 20.0 } else { 0.0 };
        let step_seconds = plain_seconds + prompt_states_seconds;
        self.finish(
            StepTimes { num_tokens: 144, step_seconds, prompt_states_seconds, ..StepTimes::default() },
            plain_seconds,
            0.0,
        );
    }

    /// Steps of new sequences, in which a draft token is right `percent` times in a hundred.
    fn decode(&mut self, num_steps: usize, num_sequences: usize, percent: usize, plain_seconds: f64) {
        let ids = Vec::from_iter((self.num_requests..).take(num_sequences));
        self.num_requests += num_sequences as u64;
        for index in 0..num_steps {
            // A step slows as the context grows.
            let plain_seconds = plain_seconds * (1.0 + index as f64 / 10_000.0);
            self.budget.start_step(ids.clone());
            let mut step = StepTimes { is_decode_only: true, ..StepTimes::default() };
            for _ in 0..num_sequences {
                let num_drafted = self.draft(plain_seconds);
                step.num_draft_tokens += num_drafted;
                step.num_accepted_tokens +=
                    (0..num_drafted).take_while(|_| self.random.below(100) < percent).count();
            }
            let scale = plain_seconds * step.num_draft_tokens as f64;
            step.num_tokens = num_sequences + step.num_draft_tokens;
            step.drafting_seconds = scale * self.machine.drafting;
            step.step_seconds = plain_seconds + scale * self.machine.verifying;
            self.finish(step, plain_seconds, step.num_accepted_tokens as f64 / num_sequences as f64);
        }
    }

    fn draft(&mut self, plain_seconds: f64) -> usize {
        let believed = self.machine.believed * plain_seconds;
        let mut num_drafted = 0;
        while num_drafted < MAX_DRAFT_TOKENS && self.budget.can_afford(believed) {
            self.budget.reserve(believed);
            num_drafted += 1;
        }
        num_drafted
    }

    fn finish(&mut self, step: StepTimes, plain_seconds: f64, steps_saved: f64) {
        self.budget.finish_step(step);
        let seconds = step.drafting_seconds + step.step_seconds;
        self.clock += seconds;
        self.plain_clock += plain_seconds * (1.0 + steps_saved);
        self.worst_step = self.worst_step.max(seconds - plain_seconds);
        self.num_draft_tokens += step.num_draft_tokens;
    }
}

#[test]
fn speculation_is_never_three_percent_slower_however_wrong_its_estimates() {
    let machines = [
        HEAD,
        Machine { believed: 0.0, ..HEAD },
        Machine { drafting: 0.0, verifying: 1.0, believed: 0.125 },
        Machine { drafting: 2.0, verifying: 0.5, believed: 0.1 },
    ];
    for machine in machines {
        for percent in [0, 10, 30, 60] {
            let mut simulation = Simulation::new(machine, false);
            for request in 0..200 {
                // Requests differ in length, in batch size and in the time of a step.
                let plain_seconds = [0.05, 0.01, 0.03][request % 3];
                for _ in 0..request % 4 {
                    simulation.prefill(20.0 * plain_seconds);
                }
                simulation.decode([3, 40, 300][request / 3 % 3], 1 + request % 2, percent, plain_seconds);
                let Simulation { clock, plain_clock, worst_step, .. } = simulation;
                assert!(
                    clock <= 1.025 * plain_clock + worst_step,
                    "{machine:?} at {percent}%, request {request}"
                );
            }
            assert!(simulation.num_draft_tokens > 100, "{machine:?} at {percent}%");
            assert!(simulation.clock < 1.03 * simulation.plain_clock, "{machine:?} at {percent}%");
        }
    }
    let mut unbounded = Simulation::new(HEAD, true);
    unbounded.decode(1000, 1, 0, 0.05);
    assert!(unbounded.clock > 2.0 * unbounded.plain_clock);
}

#[test]
fn speculation_that_pays_keeps_its_gain_and_cannot_spend_it_later() {
    let [mut bounded, unbounded] = [false, true].map(|is_unlimited| {
        let mut simulation = Simulation::new(HEAD, is_unlimited);
        simulation.decode(3000, 1, 90, 0.05);
        simulation
    });
    let speedup = |simulation: &Simulation| simulation.plain_clock / simulation.clock;
    assert!(speedup(&unbounded) > 1.5 && speedup(&bounded) > 0.97 * speedup(&unbounded));

    (bounded.clock, bounded.plain_clock) = (0.0, 0.0);
    bounded.decode(3000, 1, 0, 0.05);
    assert!(bounded.clock < 1.03 * bounded.plain_clock);
}
