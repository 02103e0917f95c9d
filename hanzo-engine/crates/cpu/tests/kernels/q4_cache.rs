//! The 4-bit KV cache. Its bytes are decoded here as its module describes them, which also pins the layout
//! that saved contexts have.

use hanzo_engine_cpu::{CacheType, Cpu, EntryStorage, PagedKvCache};
use hanzo_engine_types::{AttentionSpan, KV_BLOCK_SIZE};

use super::attention::{Case, PLAIN};
use super::{bits, cpus, noise};

/// The mean squared error of the best uniform quantizer with 16 levels for a unit Gaussian, from Max,
/// "Quantizing for minimum distortion" (1960).
const MAX_ERROR: f64 = 0.01154;

/// Multiplies by the transpose of the rotation's matrix, and drops the padding.
fn rotated_back(mut head: Vec<f64>, head_dim: usize) -> Vec<f32> {
    let size = 1 << head.len().ilog2();
    let starts = if size == head.len() { vec![0] } else { vec![head.len() - size, 0] };
    for start in starts {
        let before = head[start..][..size].to_vec();
        for row in 0..size {
            let entry = |column: usize| if (row & column).count_ones() & 1 == 0 { 1.0 } else { -1.0 };
            let sign = if ((row * row) as u32).wrapping_mul(0x9e37_79b9) >> 31 == 0 { 1.0 } else { -1.0 };
            let sum: f64 = (0..size).map(|column| entry(column) * before[column]).sum();
            head[start + row] = sign * sum / (size as f64).sqrt();
        }
    }
    head[..head_dim].iter().map(|&value| value as f32).collect()
}

/// The key and the value in a slot of one head's part of a block.
fn decode(part: &[u8], head_dim: usize, slot: usize) -> [Vec<f32>; 2] {
    let width = head_dim.next_multiple_of(16);
    let rows = part.len() / 64;
    let word = |row: usize, lane: usize| u32::from_ne_bytes(part.as_chunks().0[16 * row + lane]);
    let level = |word: u32, index: usize| f64::from((word << (28 - 4 * index)) as i32) / f64::from(1 << 28);
    let float = |bits: u32| f64::from(f32::from_bits(bits));
    let key_scale = float(word(rows - 2, slot) << 16);
    let gain = float(word(rows - 2, slot) & 0xffff_0000);
    let key = (0..width).map(|i| {
        gain * f64::from(part[width / 4 * 64 + i] as i8) + key_scale * level(word(i / 8, slot), i % 8)
    });
    let value_scale = float(word(rows - 1, slot));
    let value =
        (0..width).map(|i| value_scale * level(word(width / 8 + i / 16 * 2 + slot / 8, i % 16), slot % 8));
    [rotated_back(key.collect(), head_dim), rotated_back(value.collect(), head_dim)]
}

/// What a cache holds after these keys and values are written to it.
fn round_trip(cpu: &Cpu, kv_heads: usize, head_dim: usize, keys: &[f32], values: &[f32]) -> [Vec<f32>; 2] {
    let len = keys.len() / (kv_heads * head_dim);
    let block_table = Vec::from_iter(0..len.div_ceil(KV_BLOCK_SIZE) as u32);
    let mut cache = PagedKvCache::new(CacheType::Q4, kv_heads, head_dim);
    cache.grow(block_table.len()).unwrap();
    let span = AttentionSpan { start: 0, len, lookahead: 0, block_table: &block_table };
    cpu.write_kv_cache(&mut cache, &[span], keys, values);
    let mut held = [Vec::new(), Vec::new()];
    for position in 0..len {
        cache.for_each_part(block_table[position / KV_BLOCK_SIZE], |part| {
            for (held, head) in held.iter_mut().zip(decode(part, head_dim, position % KV_BLOCK_SIZE)) {
                held.extend(head);
            }
        });
    }
    held
}

fn mean_squared_error(actual: &[f32], expected: &[f32]) -> f64 {
    actual.iter().zip(expected).map(|(a, b)| f64::from(a - b).powi(2)).sum::<f64>() / actual.len() as f64
}

#[test]
fn attention_matches_the_naive_form_on_what_is_stored_with_the_same_bits_for_any_chunking() {
    for heads in [
        Case { group: 2, has_sinks: true, soft_cap: Some(1.5), ..PLAIN },
        Case { kv_heads: 1, group: 7, head_dim: 20, ..PLAIN },
        Case { kv_heads: 3, head_dim: 80, window: Some(37), ..PLAIN },
        Case { kv_heads: 1, group: 2, head_dim: 192, window: Some(5), ..PLAIN },
        Case { kv_heads: 1, group: 3, head_dim: 6, window: Some(20), lookahead: 19, ..PLAIN },
    ] {
        let [queries, keys, values] = heads.inputs(CacheType::Q4);
        for (cpu, one_thread) in cpus(2).zip(cpus(1)) {
            let [keys, values] = round_trip(&cpu, heads.kv_heads, heads.head_dim, &keys, &values);
            let expected = heads.naive([queries.clone(), keys, values]);
            let whole = heads.run(&cpu, CacheType::Q4, usize::MAX);
            assert_eq!(whole.len(), expected.len());
            assert!(
                whole
                    .iter()
                    .zip(expected)
                    .all(|(&actual, expected)| (f64::from(actual) - expected).abs() < 5e-5)
            );
            for (cpu, chunk) in [(&one_thread, 1), (&cpu, 13)].into_iter().filter(|_| heads.lookahead == 0) {
                assert!(bits(&heads.run(cpu, CacheType::Q4, chunk)) == bits(&whole), "chunks of {chunk}");
            }
        }
    }
}

#[test]
fn the_error_is_that_of_the_best_uniform_quantizer_even_with_outliers() {
    const TOKENS: usize = 128;
    for head_dim in [64, 80, 96, 128, 192, 256] {
        // The noise has a variance of one. Every key has the same large offset, as those of Qwen 2 have.
        let mut keys = noise(1, TOKENS * head_dim);
        for key in keys.chunks_mut(head_dim) {
            key[3] += 60.0;
            key[head_dim - 1] -= 25.0;
        }
        // Each value has one dimension that doubles its energy.
        let mut values = noise(2, TOKENS * head_dim);
        for (token, value) in values.chunks_mut(head_dim).enumerate() {
            value[7 * token % head_dim] = (head_dim as f32).sqrt();
        }
        for cpu in cpus(1) {
            let [held_keys, held_values] = round_trip(&cpu, 1, head_dim, &keys, &values);
            // A key's difference from its block's anchor has the noise of both.
            for error in [mean_squared_error(&held_keys, &keys), mean_squared_error(&held_values, &values)] {
                assert!(error < 2.0 * MAX_ERROR, "{error} with heads of {head_dim}");
            }
        }
    }
}

#[test]
fn zeros_stay_zeros_and_nan_is_not_hidden() {
    for cpu in cpus(1) {
        let zeros = [0.0; 3 * 64];
        assert_eq!(round_trip(&cpu, 1, 64, &zeros, &zeros), [zeros; 2]);
        let mut heads = noise(3, 2 * 64);
        heads[70] = f32::NAN;
        for held in round_trip(&cpu, 1, 64, &heads, &heads) {
            assert!(held[..64].iter().all(|value| value.is_finite()) && held[70].is_nan());
        }
    }
}

#[test]
fn a_number_takes_under_five_bits() {
    for (head_dim, expected) in [(64, 4.75), (128, 4.5), (256, 4.375)] {
        let bits = 8 * PagedKvCache::new(CacheType::Q4, 1, head_dim).entry_bytes();
        assert_eq!(bits as f64 / (2 * KV_BLOCK_SIZE * head_dim) as f64, expected);
    }
}
