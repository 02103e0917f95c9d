//! The kernels of compressed attention, and of the residual streams around it.

use hanzo_engine_cpu::{CacheType, Cpu, EntryStorage, PagedLatentCache, TrailingRope};
use hanzo_engine_types::{KV_BLOCK_SIZE, LatentReads};

use super::{bits, cpus, noise};

const ROWS: usize = 600;
const WIDTH: usize = 42;

fn cache_of(cpu: &Cpu, values: &[f32]) -> PagedLatentCache {
    let mut cache = PagedLatentCache::new(CacheType::F32, WIDTH);
    cache.grow(ROWS.div_ceil(KV_BLOCK_SIZE)).unwrap();
    cpu.write_latents(&mut cache, &Vec::from_iter(0..ROWS as u32), values);
    cache
}

fn reads(tokens: &[std::ops::Range<usize>]) -> LatentReads {
    LatentReads { rows: (0..ROWS as u32).collect(), tokens: tokens.to_vec() }
}

#[track_caller]
fn assert_near(actual: &[f32], expected: &[f64]) {
    assert_eq!(actual.len(), expected.len());
    for (&actual, expected) in actual.iter().zip(expected) {
        assert!((f64::from(actual) - expected).abs() < 5e-5, "{actual} is not {expected}");
    }
}

#[test]
fn an_attention_that_is_extended_twice_is_one_softmax_with_its_sinks() {
    const HEADS: usize = 19;
    let steps = [[0..1, 3..40, 100..228], [7..7, 40..600, 300..301]];
    let rows = noise(1, ROWS * WIDTH);
    let queries = noise(2, 3 * HEADS * WIDTH);
    let sinks = noise(3, 3 * HEADS);

    let mut expected = Vec::new();
    for (index, query) in queries.chunks(WIDTH).enumerate() {
        let mut total = f64::from(sinks[index]).exp();
        let mut sums = [0.0; WIDTH];
        for row in steps.iter().flat_map(|step| step[index / HEADS].clone()) {
            let row = &rows[row * WIDTH..][..WIDTH];
            let weight = (0.2 * query.iter().zip(row).map(|(a, b)| f64::from(a * b)).sum::<f64>()).exp();
            total += weight;
            for (sum, &value) in sums.iter_mut().zip(row) {
                *sum += weight * f64::from(value);
            }
        }
        expected.extend(sums.map(|sum| sum / total));
    }

    for cpu in cpus(2) {
        let cache = cache_of(&cpu, &rows);
        let run = |first: usize, count: usize| {
            let queries = &queries[first * HEADS * WIDTH..][..count * HEADS * WIDTH];
            let mut output = vec![0.0; queries.len()];
            let mut log_sums = sinks[first * HEADS..][..count * HEADS].to_vec();
            for step in &steps {
                let reads = reads(&step[first..][..count]);
                cpu.extend_attention(&cache, &reads, queries, 0.2, &mut output, &mut log_sums);
            }
            output
        };
        let whole = run(0, 3);
        assert_near(&whole, &expected);
        assert!(bits(&[run(0, 1), run(1, 2)].concat()) == bits(&whole));
    }
}

#[test]
fn pooling_weights_each_column_by_the_softmax_of_its_gates() {
    let groups = [0..4, 2..10, 100..228];
    let rows = noise(4, ROWS * WIDTH);
    let mut expected = Vec::new();
    for group in &groups {
        for column in 0..WIDTH / 2 {
            let weight = |row: usize| f64::from(rows[row * WIDTH + WIDTH / 2 + column]).exp();
            let sum: f64 = group.clone().map(|row| weight(row) * f64::from(rows[row * WIDTH + column])).sum();
            expected.push(sum / group.clone().map(weight).sum::<f64>());
        }
    }
    for cpu in cpus(2) {
        assert_near(&cpu.pool_latents(&cache_of(&cpu, &rows), &reads(&groups)), &expected);
    }
}

#[test]
fn a_trailing_rope_turns_the_last_neighbours_of_each_head() {
    let rope = TrailingRope { head_dim: 3, norm_epsilon: None, is_inverse: false };
    let quarter_turn = [0.0, 1.0];
    for cpu in cpus(2) {
        let mut heads = [1.0, 2.0, 2.0, 4.0, 0.0, 3.0];
        cpu.trailing_rope(&mut heads, 6, &quarter_turn, rope);
        assert_eq!(heads, [1.0, -2.0, 2.0, 4.0, -3.0, 0.0]);
        // With this epsilon, the first head is divided by two.
        let back = TrailingRope { norm_epsilon: Some(1.0), is_inverse: true, ..rope };
        cpu.trailing_rope(&mut heads[..3], 3, &quarter_turn, back);
        assert_eq!(heads[..3], [0.5, 1.0, 1.0]);
    }
}

#[test]
fn each_new_stream_is_a_weighted_sum_of_the_old_ones_and_the_added_row() {
    let streams = [1.0, 2.0, 3.0, 4.0];
    for cpu in cpus(2) {
        let mixed = cpu.mix_streams(&streams, &[100.0, 200.0], &[1.0, 10.0, 0.0, 0.5, 0.0, 2.0]);
        assert_eq!(mixed, [31.0, 42.0, 200.5, 401.0]);
    }
}
