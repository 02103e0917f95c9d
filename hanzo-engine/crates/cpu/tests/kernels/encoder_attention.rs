//! Attention with no KV cache: over whole sequences, with relative positions, and within a short window.

use hanzo_engine_cpu::{Cpu, EncoderAttentionParams, Isa, LocalAttentionParams, RelativeBias};

use super::{bits, cpus, noise};

const HEADS: usize = 2;

struct Case {
    lens: &'static [usize],
    kv_heads: usize,
    head_dim: usize,
    qkv: [Vec<f32>; 3],
    distance_scores: Option<Vec<f32>>,
    distance_keys: Option<Vec<f32>>,
}

impl Case {
    fn new(lens: &'static [usize], kv_heads: usize, head_dim: usize) -> Self {
        let head_values = lens.iter().sum::<usize>() * head_dim;
        let qkv =
            [(1, HEADS), (2, kv_heads), (3, kv_heads)].map(|(seed, heads)| noise(seed, heads * head_values));
        Self { lens, kv_heads, head_dim, qkv, distance_scores: None, distance_keys: None }
    }

    /// The row of the tables for a distance of zero. They reach further than they must.
    fn zero_distance(&self) -> usize {
        self.lens.iter().max().unwrap() + 2
    }

    fn with_distance_scores(self) -> Self {
        Self { distance_scores: Some(noise(4, (2 * self.zero_distance() + 1) * HEADS)), ..self }
    }

    fn with_distance_keys(self) -> Self {
        let keys = noise(5, (2 * self.zero_distance() + 1) * HEADS * self.head_dim);
        Self { distance_keys: Some(keys), ..self.with_distance_scores() }
    }

    fn run(&self, cpu: &Cpu, may_round: bool) -> Vec<f32> {
        self.run_on(cpu, may_round, self.qkv.each_ref().map(Vec::as_slice), self.lens)
    }

    fn run_on(&self, cpu: &Cpu, may_round: bool, qkv: [&[f32]; 3], lens: &[usize]) -> Vec<f32> {
        let params =
            EncoderAttentionParams { may_round, ..EncoderAttentionParams::for_head_dim(self.head_dim) };
        let keys = self.distance_keys.as_deref();
        let bias = self.distance_scores.as_deref().map(|scores| RelativeBias { scores, keys });
        cpu.encoder_attention(qkv, lens, params, bias)
    }

    fn naive(&self) -> Vec<f64> {
        let [queries, keys, values] = &self.qkv;
        let head_dim = self.head_dim;
        let scale = (head_dim as f64).sqrt().recip();
        let zero_distance = self.zero_distance();
        let mut output = Vec::new();
        let mut start = 0;
        for len in self.lens {
            let tokens = start..start + len;
            for (token, head) in tokens.clone().flat_map(|token| (0..HEADS).map(move |head| (token, head))) {
                let query = &queries[(token * HEADS + head) * head_dim..][..head_dim];
                let kv_start =
                    |other: usize| (other * self.kv_heads + head * self.kv_heads / HEADS) * head_dim;
                let score = |other: usize| {
                    let distance = (zero_distance + other - token) * HEADS + head;
                    let mut score = scale * dot(query, &keys[kv_start(other)..]);
                    if let Some(scores) = &self.distance_scores {
                        score += f64::from(scores[distance]);
                    }
                    if let Some(keys) = &self.distance_keys {
                        score += scale * dot(query, &keys[distance * head_dim..]);
                    }
                    score
                };
                let scored =
                    tokens.clone().map(|other| (score(other), &values[kv_start(other)..][..head_dim]));
                output.extend(softmax_average(&Vec::from_iter(scored)));
            }
            start += len;
        }
        output
    }

    fn assert_matches_the_naive_form(&self) {
        let expected = self.naive();
        for cpu in cpus(2) {
            assert_close(&self.run(&cpu, false), &expected, 2e-5);
            assert_close(&self.run(&cpu, true), &expected, 2e-3);
        }
    }
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

/// The rows, weighted by the softmax of their scores.
fn softmax_average(scored: &[(f64, &[f32])]) -> Vec<f64> {
    let total: f64 = scored.iter().map(|(score, _)| score.exp()).sum();
    let mut average = vec![0.0; scored[0].1.len()];
    for (score, row) in scored {
        let weight = score.exp() / total;
        for column in 0..row.len() {
            average[column] += weight * f64::from(row[column]);
        }
    }
    average
}

fn assert_close(actual: &[f32], expected: &[f64], bound: f64) {
    assert_eq!(actual.len(), expected.len());
    for (index, (&actual, expected)) in actual.iter().zip(expected).enumerate() {
        assert!((f64::from(actual) - expected).abs() < bound, "value {index} is {actual}, not {expected}");
    }
}

#[test]
fn encoder_attention_matches_the_naive_form() {
    Case::new(&[1, 103, 0, 16, 2], 1, 72).assert_matches_the_naive_form();
    Case::new(&[531], 2, 5).assert_matches_the_naive_form();
}

#[test]
fn relative_positions_match_the_naive_form() {
    Case::new(&[1, 37, 2, 100], 2, 32).with_distance_scores().assert_matches_the_naive_form();
    Case::new(&[1, 33, 541], 2, 6).with_distance_keys().assert_matches_the_naive_form();
}

#[test]
fn rounded_sums_do_not_overflow_when_every_term_is_the_same() {
    let mut case = Case::new(&[512], 1, 4);
    for (matrix, value) in case.qkv.iter_mut().zip([2.0, -2.0, 3.0]) {
        matrix.fill(value);
    }
    for cpu in cpus(1) {
        assert_close(&case.run(&cpu, true), &vec![3.0; case.qkv[0].len()], 2e-3);
    }
}

#[test]
fn a_sequence_has_the_same_bits_alone_and_on_any_threads() {
    let case = Case::new(&[120, 45], 2, 20).with_distance_keys();
    let second = 120 * HEADS * case.head_dim;
    let [one_thread, three_threads] = [1, 3].map(|threads| Cpu::new(Isa::best(), threads).unwrap());
    for may_round in [false, true] {
        let alone = case.run_on(&one_thread, may_round, case.qkv.each_ref().map(|all| &all[second..]), &[45]);
        assert_eq!(bits(&alone), bits(&case.run(&three_threads, may_round)[second..]));
    }
}

#[test]
fn local_attention_matches_the_naive_form() {
    const HEAD_DIM: usize = 21;
    const WIDTH: usize = HEADS * HEAD_DIM;
    const LEN: usize = 30;
    let [queries, keys, values] = [1, 2, 3].map(|seed| noise(seed, LEN * WIDTH));
    for window in [1, 13, 18] {
        let distance_keys = noise(4, window * WIDTH);
        let mut expected = Vec::new();
        for (position, head) in (0..LEN).flat_map(|position| (0..HEADS).map(move |head| (position, head))) {
            let columns = |row: usize| row * WIDTH + head * HEAD_DIM..row * WIDTH + (head + 1) * HEAD_DIM;
            let query = &queries[columns(position)];
            let scored = (0..window.min(position + 1)).map(|distance| {
                let other = columns(position - distance);
                let score = dot(query, &keys[other.clone()]) + dot(query, &distance_keys[columns(distance)]);
                (5.0 * (score / 5.0).tanh(), &values[other])
            });
            expected.extend(softmax_average(&Vec::from_iter(scored)));
        }
        for cpu in cpus(2) {
            let params = LocalAttentionParams { heads: HEADS, soft_cap: 5.0 };
            let actual = cpu.local_attention([&queries, &keys, &values], &distance_keys, WIDTH, params);
            assert_close(&actual, &expected, 2e-5);
        }
    }
}
