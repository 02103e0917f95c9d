//! The causal convolution and the recurrent scan.

use hanzo_engine_cpu::{EntryStorage, Recurrence, RecurrenceInputs, StateSlots};
use hanzo_engine_types::StateSegment;

use super::{bits, cpus, noise};

const TOKENS: usize = 70;

/// Checks that `run` gives the expected values, and the same bits however the tokens are cut into segments
/// and the state moves between slots. `run` takes the slots, the segments and the index of their first token.
fn check(
    expected: &[f64],
    state_len: usize,
    run: impl Fn(&mut StateSlots, &[StateSegment], usize) -> Vec<f32>,
) {
    let in_segments = |len: usize| {
        let mut slots = StateSlots::new(state_len);
        slots.grow(3).unwrap();
        let slot = |index: usize| (index / 2 % 3) as u32;
        let segment = |index: usize| StateSegment {
            len: len.min(TOKENS - index * len),
            from: index.checked_sub(1).map(slot),
            to: slot(index),
        };
        let segments = Vec::from_iter((0..TOKENS.div_ceil(len)).map(segment));
        // The first call leaves other values in a slot, which a new sequence must not see.
        run(&mut slots, &[StateSegment { len: 5, from: None, to: 0 }], 9);
        Vec::from_iter(
            segments
                .chunks(3)
                .enumerate()
                .flat_map(|(call, segments)| run(&mut slots, segments, 3 * call * len)),
        )
    };
    let whole = in_segments(TOKENS);
    assert_eq!(whole.len(), expected.len());
    assert!(
        whole.iter().zip(expected).all(|(&actual, expected)| (f64::from(actual) - expected).abs() < 2e-5)
    );
    assert!([1, 2, 13].into_iter().all(|len| bits(&in_segments(len)) == bits(&whole)));
}

/// The rows of `all` for the segments' tokens, of which the first is `first`.
fn rows<'a>(all: &'a [f32], segments: &[StateSegment], first: usize) -> &'a [f32] {
    let width = all.len() / TOKENS;
    &all[first * width..][..segments.iter().map(|segment| segment.len).sum::<usize>() * width]
}

#[test]
fn a_convolution_matches_the_naive_form() {
    let x = noise(1, TOKENS * 300);
    let taps = noise(2, 5 * 300);
    let output = |at: usize| {
        let seen = (0..4)
            .filter_map(|back| Some(x[at.checked_sub(back * 300)?] * taps[(3 - back) * 300 + at % 300]));
        f64::from(taps[4 * 300 + at % 300]) + seen.map(f64::from).sum::<f64>()
    };
    for cpu in cpus(2) {
        check(&Vec::from_iter((0..x.len()).map(output)), 3 * 300, |slots, segments, first| {
            cpu.causal_conv1d(slots, segments, rows(&x, segments, first), &taps)
        });
    }
}

#[test]
fn a_recurrence_matches_the_naive_form() {
    for (is_delta, is_tiled) in [(true, false), (true, true), (false, false)] {
        let shape = Recurrence { heads: 6, key_heads: 2, key_dim: 9, value_dim: 70, is_tiled };
        let [queries, keys] =
            [3, 4].map(|seed| Vec::from_iter(noise(seed, TOKENS * 18).iter().map(|value| value / 4.0)));
        let values = noise(5, TOKENS * 420);
        let time_steps = noise(6, TOKENS * 6);
        let betas = noise(7, TOKENS * 6);
        let head_params = Vec::from_iter(
            noise(8, 6).into_iter().flat_map(|value| [-value.abs() - 0.1, value, 1.0 - value]),
        );
        let mut expected = vec![0.0; values.len()];
        for (head, column) in (0..420).map(|at| (at / 70, at % 70)) {
            let [rate, bias, skip] = [0, 1, 2].map(|at| f64::from(head_params[3 * head + at]));
            let mut state = [0.0; 9];
            for token in 0..TOKENS {
                let head_index = token * 6 + head;
                let first = token * 18 + 9 * if is_tiled { head % 2 } else { head / 3 };
                let read = |state: &[f64; 9], with: &[f32]| {
                    (0..9).map(|i| state[i] * f64::from(with[first + i])).sum::<f64>()
                };
                let step = (f64::from(time_steps[head_index]) + bias).exp().ln_1p();
                let value = f64::from(values[head_index * 70 + column]);
                state = state.map(|cell| cell * (rate * step).exp());
                let update = if is_delta {
                    (value - read(&state, &keys)) / (1.0 + f64::from(-betas[head_index]).exp())
                } else {
                    step * value
                };
                for (cell, &key) in state.iter_mut().zip(&keys[first..]) {
                    *cell += f64::from(key) * update;
                }
                expected[head_index * 70 + column] = read(&state, &queries) + skip * value;
            }
        }
        for cpu in cpus(2) {
            check(&expected, shape.state_len(), |slots, segments, first| {
                let update = RecurrenceInputs {
                    qkv: [&queries, &keys, &values],
                    time_steps: &time_steps,
                    betas: is_delta.then_some(&betas),
                    head_params: &time_steps,
                };
                cpu.recurrent_scan(
                    slots,
                    segments,
                    shape,
                    RecurrenceInputs {
                        head_params: &head_params,
                        ..update.map(|all| rows(all, segments, first))
                    },
                )
            });
        }
    }
}
