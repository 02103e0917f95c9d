//! The GPU self-test's checks of the operations that use a KV cache or a recurrent state.

use std::ops::Range;

use hanzo_engine_core::Result;
use hanzo_engine_cpu::{AttentionParams, CacheType, Recurrence, RecurrenceInputs, TrailingRope};
use hanzo_engine_types::{AttentionSpan, LatentReads, StateSegment};

use super::{Checker, F16_BOUND, F32_BOUND, noise, strided, vector};
use crate::{PartialAttention, RowLists, Sinkhorn, Sparsity};

const CACHE_TYPES: [CacheType; 3] = [CacheType::F32, CacheType::F16, CacheType::F8E4M3];
const BLOCKS: usize = 60;

/// Random values that FP8 holds exactly, so that the reference's F32 cache is the oracle for every cache type.
fn exact_in_fp8(seed: usize, len: usize) -> Vec<f32> {
    // Round to FP8's smallest step, 2⁻⁹, and then keep three bits of mantissa.
    let to_fp8 = |value: f32| f32::from_bits(((value * 512.0).round() / 512.0).to_bits() & 0xfff0_0000);
    noise(seed, len).into_iter().map(to_fp8).collect()
}

/// Block numbers in reverse, so that a kernel which ignores the block table fails.
fn reversed_blocks() -> Vec<u32> {
    (0..BLOCKS as u32).rev().collect()
}

/// The first `count` cache rows in reverse, with a list for each of `ranges` of them.
fn reversed_rows(count: u32, ranges: impl IntoIterator<Item = Range<usize>>) -> RowLists {
    LatentReads { rows: (0..count).rev().collect(), tokens: ranges.into_iter().collect() }.into()
}

/// The same rows, each in a list by itself.
fn single_rows(count: u32) -> RowLists {
    reversed_rows(count, (0..count as usize).map(|index| index..index + 1))
}

fn span(start: usize, len: usize, lookahead: usize, block_table: &[u32]) -> AttentionSpan<'_> {
    AttentionSpan { start, len, lookahead, block_table }
}

impl Checker<'_> {
    pub(super) fn check_paged_attention(&mut self) -> Result<()> {
        let blocks = reversed_blocks();
        // The block tables of three sequences.
        let [long, medium, short] = [0, 50, 55].map(|first| &blocks[first..]);
        let batches = [
            vec![span(0, 37, usize::MAX, short)],
            vec![span(0, 700, 0, long), span(37, 1, 0, short), span(0, 50, 9, medium)],
            vec![span(700, 1, 0, long)],
            vec![span(701, 3, 0, long), span(38, 1, 0, short)],
        ];
        let shapes = [(2, 4, 128, None), (3, 1, 72, Some(45)), (1, 7, 256, None)];
        for cache_type in CACHE_TYPES {
            let rounds_to_f16 = self.has_tensor_cores && cache_type != CacheType::F32;
            let bound = if rounds_to_f16 { 2.0 * F16_BOUND } else { F32_BOUND };
            for (kv_heads, group_size, head_dim, window) in shapes {
                let heads = kv_heads * group_size;
                let kv_width = kv_heads * head_dim;
                // The case with a sliding window also tests soft-capping and attention sinks.
                let params = AttentionParams {
                    scale: 2.0 / (head_dim as f32).sqrt(),
                    window,
                    soft_cap: window.map(|_| 1.5),
                };
                let name =
                    format!("attention in {cache_type:?}, {kv_heads}x{group_size} heads of {head_dim}");
                self.compare(name, bound, |backend| {
                    let mut cache = backend.new_kv_cache(cache_type, kv_heads, head_dim);
                    let mut outputs = Vec::new();
                    for (step, spans) in batches.iter().enumerate() {
                        // The second step reallocates the cache, which must keep what the first wrote.
                        let block_count = if step == 0 { BLOCKS } else { 2 * BLOCKS };
                        cache.grow(block_count, block_count)?;
                        let tokens = spans.iter().map(|span| span.len).sum();
                        let queries = strided(backend, 3 * step, tokens, heads * head_dim);
                        let [keys, values] = [3 * step + 1, 3 * step + 2]
                            .map(|seed| backend.upload(exact_in_fp8(seed, tokens * kv_width), kv_width));
                        let sinks = window.map(|_| vector(backend, 9, heads));
                        outputs.push(cache.write_and_attend(spans, [queries, keys, values], params, sinks));
                    }
                    Ok(outputs)
                })?;
            }
        }
        Ok(())
    }

    /// Checks the separate write and read that cross-attention and KV sharing use.
    pub(super) fn check_attention_without_write(&mut self) -> Result<()> {
        const HEADS: usize = 3;
        const HEAD_DIM: usize = 72;
        let blocks = reversed_blocks();
        self.compare("attention to what was written earlier".into(), F32_BOUND, |backend| {
            let mut cache = backend.new_kv_cache(CacheType::F32, HEADS, HEAD_DIM);
            cache.grow(BLOCKS, BLOCKS)?;
            let keys_and_values = [1, 2].map(|seed| strided(backend, seed, 70, HEADS * HEAD_DIM));
            cache.write(&[span(0, 70, 0, &blocks)], keys_and_values);
            let attend = |span: AttentionSpan| {
                let queries = strided(backend, 3, span.len, HEADS * HEAD_DIM);
                cache.paged_attention(&[span], queries, AttentionParams::for_head_dim(HEAD_DIM), None)
            };
            let spans = [span(69, 1, 0, &blocks), span(50, 20, 0, &blocks), span(0, 70, usize::MAX, &blocks)];
            Ok(spans.map(attend).into())
        })
    }

    pub(super) fn check_latent_attention(&mut self) -> Result<()> {
        const HEADS: usize = 3;
        const WIDTH: usize = 90;
        let reads = reversed_rows(150, [0..1, 5..70, 0..150]);
        for cache_type in CACHE_TYPES {
            self.compare(format!("latent attention in {cache_type:?}"), F32_BOUND, |backend| {
                let mut cache = backend.new_latent_cache(cache_type, WIDTH);
                cache.grow(10, 10)?;
                cache.write(&single_rows(150), backend.upload(exact_in_fp8(2, 150 * WIDTH), WIDTH));
                // Reallocating must keep what was written.
                cache.grow(20, 20)?;
                // Only the last row of a list is written, and none if it is empty.
                cache.write(
                    &reversed_rows(150, [3..9, 20..20]),
                    backend.upload(exact_in_fp8(6, 2 * WIDTH), WIDTH),
                );
                let sparse = vec![cache.attend(&reads, strided(backend, 1, 3 * HEADS, WIDTH), 70, 0.2)];
                let dense =
                    [span(0, 21, 0, &[12, 10]), span(140, 1, 0, &[3, 1, 4, 0, 5, 8, 2, 6, 7])].map(|span| {
                        let queries = strided(backend, 4, span.len * HEADS, WIDTH);
                        let latents = backend.upload(exact_in_fp8(5, span.len * WIDTH), WIDTH);
                        cache.write_and_attend(&[span], [queries, latents], 70, 0.2)
                    });
                Ok([sparse, dense.into()].concat())
            })?;
        }
        Ok(())
    }

    pub(super) fn check_sparse_selection(&mut self) -> Result<()> {
        const HEADS: usize = 2;
        const WIDTH: usize = 6;
        const ROWS: usize = 1200;
        let ranges = [0..1, 7..7, 5..70, 0..ROWS, 100..1103];
        let lists = reversed_rows(ROWS as u32, ranges.clone());
        // Small integers, whose scores are exact on every backend, and often tie.
        let integers = |seed, len| noise(seed, len).into_iter().map(|value| (2.0 * value).round()).collect();
        for (top_k, group_size) in [(1, 1), (64, 1), (700, 1), (16, 4), (90, 7)] {
            self.compare(format!("the best {top_k} groups of {group_size} cached rows"), 0.0, |backend| {
                let mut cache = backend.new_latent_cache(CacheType::F16, WIDTH);
                cache.grow(80, 80)?;
                cache.write(&single_rows(ROWS as u32), backend.upload(integers(1, ROWS * WIDTH), WIDTH));
                let queries = backend.upload(integers(2, ranges.len() * HEADS * WIDTH), WIDTH);
                let weights = backend.upload(integers(3, ranges.len() * HEADS), HEADS);
                let kept = cache.select(&lists, queries, weights, Sparsity { top_k, group_size });
                let kept = kept.to_host();
                let mut lens_and_rows = Vec::new();
                for range in &kept.tokens {
                    lens_and_rows.push(range.len() as f32);
                    // A wrong kernel may give a range that is outside the rows.
                    let rows = kept.rows.get(range.clone()).unwrap_or_default();
                    lens_and_rows.extend(rows.iter().map(|&row| row as f32));
                }
                Ok(vec![backend.upload(lens_and_rows, 1)])
            })?;
        }
        Ok(())
    }

    /// Checks the operations of compressed attention, and of the residual streams around it.
    pub(super) fn check_compressed_attention(&mut self) -> Result<()> {
        const HEADS: usize = 3;
        const WIDTH: usize = 90;
        let ranges = [0..1, 5..5, 5..70, 0..150];
        let tokens = ranges.len();
        let reads = reversed_rows(150, ranges);
        let groups = reversed_rows(150, [0..4, 0..8, 20..148]);
        for cache_type in CACHE_TYPES {
            self.compare(format!("compressed attention in {cache_type:?}"), F32_BOUND, |backend| {
                let mut cache = backend.new_latent_cache(cache_type, WIDTH);
                cache.grow(10, 10)?;
                cache.write(&single_rows(150), backend.upload(exact_in_fp8(2, 150 * WIDTH), WIDTH));
                let [queries, output] = [1, 3].map(|seed| strided(backend, seed, tokens * HEADS, WIDTH));
                let so_far = PartialAttention { output, log_sums: strided(backend, 4, tokens * HEADS, 1) };
                let PartialAttention { output, log_sums } =
                    cache.extend_attention(&reads, queries, 0.2, so_far);
                let mut outputs = vec![output, log_sums];
                if cache_type == CacheType::F32 {
                    outputs.push(cache.pool(&groups));
                }
                Ok(outputs)
            })?;
        }
        self.compare("trailing rotations and mixed streams".into(), F32_BOUND, |backend| {
            let x = strided(backend, 1, tokens, HEADS * WIDTH);
            let rope = TrailingRope { head_dim: WIDTH, norm_epsilon: Some(0.01), is_inverse: true };
            let rotated = backend.trailing_rope(x.clone(), strided(backend, 2, tokens, 20), rope);
            let sinkhorn = Sinkhorn { streams: HEADS, iterations: 3, epsilon: 0.01 };
            let weights =
                backend.stream_weights(strided(backend, 3, tokens, (2 + HEADS) * HEADS), sinkhorn)?;
            let mixed = backend.mix_streams(x, strided(backend, 4, tokens, WIDTH), weights.mixing);
            Ok(vec![rotated, weights.read, mixed])
        })
    }

    pub(super) fn check_recurrences(&mut self) -> Result<()> {
        let segment = |len, from, to| StateSegment { len, from, to };
        // Each batch's segments, and the number of slots that they need.
        let batches = [
            ([segment(9, None, 1), segment(2, Some(1), 0), segment(1, None, 2)], 3),
            ([segment(1, Some(0), 0), segment(37, Some(1), 4), segment(1, Some(2), 3)], 5),
            ([segment(1, Some(4), 4), segment(2, Some(3), 1), segment(1, Some(1), 3)], 5),
        ];
        // Each rule with heads that do not fill the kernels' tiles, and with those of published models.
        for (is_delta_rule, key_dim, value_dim) in
            [(true, 70, 20), (true, 128, 128), (false, 70, 20), (false, 128, 64)]
        {
            let rule = if is_delta_rule { "Gated DeltaNet" } else { "Mamba-2" };
            let name = format!("{rule} with heads of {key_dim}x{value_dim}");
            let shape = Recurrence { heads: 6, key_heads: 2, key_dim, value_dim, is_tiled: is_delta_rule };
            let key_width = shape.key_heads * shape.key_dim;
            let value_width = shape.heads * shape.value_dim;
            self.compare(name, F32_BOUND, |backend| {
                let mut conv_states = backend.new_state_slots(3 * value_width);
                let mut states = backend.new_state_slots(shape.state_len());
                let rate_bias_skip = |value: f32| [-value.abs(), 3.0 * value, 1.0 - value];
                let head_params =
                    backend.upload(noise(1, shape.heads).into_iter().flat_map(rate_bias_skip).collect(), 3);
                let mut outputs = Vec::new();
                for &(ref segments, slot_count) in &batches {
                    conv_states.grow(slot_count, slot_count)?;
                    states.grow(slot_count, slot_count)?;
                    let tokens = segments.iter().map(|segment| segment.len).sum();
                    let input = |seed: usize, width| strided(backend, tokens + seed, tokens, width);
                    let taps = strided(backend, 2, 5, value_width);
                    let values = conv_states.causal_conv1d(segments, input(0, value_width), taps);
                    let inputs = RecurrenceInputs {
                        qkv: [input(10, key_width), input(20, key_width) * 0.1, values],
                        time_steps: input(40, shape.heads),
                        betas: is_delta_rule.then(|| input(30, shape.heads)),
                        head_params: head_params.clone(),
                    };
                    outputs.push(states.scan(segments, shape, inputs));
                }
                Ok(outputs)
            })?;
        }
        Ok(())
    }
}
