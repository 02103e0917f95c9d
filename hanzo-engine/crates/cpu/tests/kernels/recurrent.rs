//! The convolution and the recurrence.

use hanzo_engine_cpu::{EntryStorage, Recurrence, RecurrenceInputs, StateSlots};
use hanzo_engine_types::StateSegment;

use super::{bits, cpus, noise};

const TOKENS: usize = 70;

/// Holds `run` to the expected values, and to the same bits however the tokens are cut and the state is moved.
fn check(
    expected: &[f64],
    state_len: usize,
    run: impl Fn(&mut StateSlots, &[StateSegment], usize) -> Vec<f32>,
) {
    let in_legs = |len: usize| {
        let mut slots = StateSlots::new(state_len);
        slots.grow(3).unwrap();
        let slot = |index: usize| (index / 2 % 3) as u32;
        let leg = |index: usize| StateSegment {
            len: len.min(TOKENS - index * len),
            from: index.checked_sub(1).map(slot),
            to: slot(index),
        };
        let legs = Vec::from_iter((0..TOKENS.div_ceil(len)).map(leg));
        // The first call leaves other values in a slot, which a new sequence must not see.
        run(&mut slots, &[StateSegment { len: 5, from: None, to: 0 }], 9);
        Vec::from_iter(
            legs.chunks(3).enumerate().flat_map(|(call, legs)| run(&mut slots, legs, 3 * call * len)),
        )
    };
    let whole = in_legs(TOKENS);
    assert_eq!(whole.len(), expected.len());
    assert!(
        whole.iter().zip(expected).all(|(&actual, expected)| (f64::from(actual) - expected).abs() < 2e-5)
    );
    assert!([1, 2, 13].into_iter().all(|len| bits(&in_legs(len)) == bits(&whole)));
}

fn rows<'a>(all: &'a [f32], legs: &[StateSegment], first: usize) -> &'a [f32] {
    let width = all.len() / TOKENS;
    &all[first * width..][..legs.iter().map(|leg| leg.len).sum::<usize>() * width]
}

#[test]
fn a_convolution_matches_the_naive_form() {
    let (x, taps) = (noise(1, TOKENS * 300), noise(2, 5 * 300));
    let output = |at: usize| {
        let seen = (0..4)
            .filter_map(|back| Some(x[at.checked_sub(back * 300)?] * taps[(3 - back) * 300 + at % 300]));
        f64::from(taps[4 * 300 + at % 300]) + seen.map(f64::from).sum::<f64>()
    };
    for cpu in cpus(2) {
        check(&Vec::from_iter((0..x.len()).map(output)), 3 * 300, |slots, legs, first| {
            cpu.causal_conv1d(slots, legs, rows(&x, legs, first), &taps)
        });
    }
}

#[test]
fn a_recurrence_matches_the_naive_form() {
    for (is_delta, is_tiled) in [(true, false), (true, true), (false, false)] {
        let shape = Recurrence { heads: 6, key_heads: 2, key_dim: 9, value_dim: 70, is_tiled };
        let [queries, keys] =
            [3, 4].map(|seed| Vec::from_iter(noise(seed, TOKENS * 18).iter().map(|value| value / 4.0)));
        let (values, steps, strengths) = (noise(5, TOKENS * 420), noise(6, TOKENS * 6), noise(7, TOKENS * 6));
        let constants = Vec::from_iter(
            noise(8, 6).into_iter().flat_map(|value| [-value.abs() - 0.1, value, 1.0 - value]),
        );
        let mut expected = vec![0.0; values.len()];
        for (head, column) in (0..420).map(|at| (at / 70, at % 70)) {
            let ([rate, bias, skip], mut state) =
                ([0, 1, 2].map(|at| f64::from(constants[3 * head + at])), [0.0; 9]);
            for token in 0..TOKENS {
                let (own, first) =
                    (token * 6 + head, token * 18 + 9 * if is_tiled { head % 2 } else { head / 3 });
                let read = |state: &[f64; 9], with: &[f32]| {
                    (0..9).map(|i| state[i] * f64::from(with[first + i])).sum::<f64>()
                };
                let (step, value) =
                    ((f64::from(steps[own]) + bias).exp().ln_1p(), f64::from(values[own * 70 + column]));
                state = state.map(|cell| cell * (rate * step).exp());
                let update = match is_delta {
                    true => (value - read(&state, &keys)) / (1.0 + f64::from(-strengths[own]).exp()),
                    false => step * value,
                };
                (0..9).for_each(|i| state[i] += f64::from(keys[first + i]) * update);
                expected[own * 70 + column] = read(&state, &queries) + skip * value;
            }
        }
        for cpu in cpus(2) {
            check(&expected, shape.state_len(), |slots, legs, first| {
                let update = RecurrenceInputs {
                    qkv: [&queries, &keys, &values],
                    time_steps: &steps,
                    betas: is_delta.then_some(&strengths),
                    head_params: &steps,
                };
                cpu.recurrent_scan(
                    slots,
                    legs,
                    shape,
                    RecurrenceInputs { head_params: &constants, ..update.map(|all| rows(all, legs, first)) },
                )
            });
        }
    }
}
