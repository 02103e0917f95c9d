//! The recurrence over a prompt, a chunk of 16 tokens at a time, so that a chunk's tokens are computed at once.
//!
//! Token `i` decays the state and adds `kᵢ uᵢᵀ` to it. With `S` the state before the chunk, `dᵢ` the decay from
//! there through token `i`, and `dᵢⱼ` the decay after token `j` through token `i`:
//!
//! ```text
//! uᵢ = stepᵢ vᵢ                                       in Mamba-2
//! uᵢ = βᵢ (vᵢ − dᵢ Sᵀkᵢ − Σ dᵢⱼ (kᵢ·kⱼ) uⱼ), j < i    in the delta rule
//! oᵢ = D vᵢ + dᵢ Sᵀqᵢ + Σ dᵢⱼ (qᵢ·kⱼ) uⱼ,     j ≤ i
//! ```
//!
//! Only the sum in the delta rule is sequential, and it has at most 15 terms. The state's columns never mix, so
//! a cube takes 16 of one head's, and keeps them in shared memory.

use cubecl::prelude::*;
use hanzo_engine_cpu::Recurrence;

use super::scan::{element, key_head_of, step_and_log_decay};
use super::segments::{Segment, chain_end};
use crate::activation::sigmoid;
use crate::floats::{Floats, total};

/// The tokens of a chunk, and the columns of a cube.
const SIDE: usize = 16;
pub(super) const UNITS: usize = SIDE * SIDE;
/// A batch whose segments are all shorter than this is taken one token at a time.
pub(super) const MIN_TOKENS: usize = SIDE / 2;

pub(super) fn cubes_per_chain(shape: Recurrence) -> usize {
    shape.heads * shape.value_dim.div_ceil(SIDE)
}

/// The vectors from one key, query or column of the state to the next in shared memory. An odd number puts
/// neighbours in different banks.
fn stride_of(shape: Recurrence) -> usize {
    shape.key_dim.div_ceil(4) | 1
}

/// The shared memory that the kernel needs.
pub(super) fn shared_bytes(shape: Recurrence) -> usize {
    3 * SIDE * stride_of(shape) * 16 + (3 * UNITS + 2 * SIDE + 1) * 4
}

/// Unit `16 i + j` has token `i`. It pairs that with column `j` of the state, and with token `j`.
#[cube(launch_unchecked)]
pub(super) fn chunked_scan(
    queries: &[f32],
    keys: &[f32],
    values: &[f32],
    time_steps: &[f32],
    betas: &[f32],
    head_params: &[f32],
    table: &[u32],
    slots: &mut [f32],
    out: &mut [f32],
    count: usize,
    slot_len: usize,
    #[comptime] shape: Recurrence,
    #[comptime] is_delta: bool,
) {
    let unit = UNIT_POS as usize;
    let (i, j) = (unit / SIDE, unit % SIDE);
    let channels = comptime![shape.heads * shape.value_dim];
    let cubes_per_head = comptime![shape.value_dim.div_ceil(SIDE)];
    let first = CUBE_POS / comptime![cubes_per_chain(shape)];
    let head = CUBE_POS / cubes_per_head % shape.heads;
    let column = CUBE_POS % cubes_per_head * SIDE + j;
    let has_column = column < shape.value_dim;
    let channel = head * shape.value_dim + min(column, shape.value_dim - 1);
    let vectors = comptime![shape.key_dim.div_ceil(4)];
    let stride = comptime![stride_of(shape)];

    let mut state = Shared::<[Floats]>::new_slice(comptime![SIDE * stride]);
    let mut chunk_keys = Shared::<[Floats]>::new_slice(comptime![SIDE * stride]);
    let mut chunk_queries = Shared::<[Floats]>::new_slice(comptime![SIDE * stride]);
    let mut log_decays = Shared::<[f32]>::new_slice(SIDE);
    // The decay from the start of the chunk to its end, and then from after each token to its end.
    let mut final_decays = Shared::<[f32]>::new_slice(SIDE + 1);
    // The factors of `uⱼ` in `uᵢ` and in `oᵢ`.
    let mut update_factors = Shared::<[f32]>::new_slice(UNITS);
    let mut output_factors = Shared::<[f32]>::new_slice(UNITS);
    let mut updates = Shared::<[f32]>::new_slice(UNITS);

    for index in first..chain_end(table, first, count) {
        let segment = Segment::new(table, index, slot_len);
        // A unit reads and writes the same cells of a slot in every segment, so those need no barrier.
        for vector in range_stepped(i, vectors, SIDE) {
            let mut cells = Floats::new(0.0);
            #[unroll]
            for part in 0..4usize {
                if has_column && 4 * vector + part < shape.key_dim {
                    cells.insert(part, segment.initial(slots, (4 * vector + part) * channels + channel));
                }
            }
            state[j * stride + vector] = cells;
        }

        for start in range_stepped(0usize, segment.len, SIDE) {
            // A token past the segment's end has no update and no decay.
            let has_token = start + i < segment.len;
            let token = segment.first_token + min(start + i, segment.len - 1);
            let key_start = (token * shape.key_heads + key_head_of(head, shape)) * shape.key_dim;
            for vector in range_stepped(j, vectors, SIDE) {
                chunk_keys[i * stride + vector] = vector_of(keys, key_start, vector, shape.key_dim);
                chunk_queries[i * stride + vector] = vector_of(queries, key_start, vector, shape.key_dim);
            }
            let (step, log_decay) =
                step_and_log_decay(time_steps[token * shape.heads + head], head_params, head);
            if j == 0 {
                log_decays[i] = select(has_token, log_decay, 0.0);
            }
            sync_cube();

            let mut key_state = Floats::new(0.0);
            let mut query_state = Floats::new(0.0);
            let mut key_key = Floats::new(0.0);
            let mut query_key = Floats::new(0.0);
            for vector in 0..vectors {
                let (cells, other_key) = (state[j * stride + vector], chunk_keys[j * stride + vector]);
                let query = chunk_queries[i * stride + vector];
                query_state += query * cells;
                query_key += query * other_key;
                if is_delta {
                    let key = chunk_keys[i * stride + vector];
                    key_state += key * cells;
                    key_key += key * other_key;
                }
            }
            let decay = decay_over(&log_decays, 0usize, i + 1);
            let pair_decay = decay_over(&log_decays, j + 1, i + 1);
            let value = values[token * channels + channel];
            let mut update = step * value;
            if is_delta {
                let beta = select(has_token, sigmoid(betas[token * shape.heads + head]), 0.0);
                update = beta * (value - decay * total(key_state));
                update_factors[unit] = beta * pair_decay * total(key_key);
            }
            updates[unit] = select(has_token, update, 0.0);
            output_factors[unit] = pair_decay * total(query_key);
            if i == SIDE - 1 {
                final_decays[j + 1] = pair_decay;
            }
            if unit == UNITS - 1 {
                final_decays[0] = decay;
            }
            sync_cube();
            if is_delta {
                // Each token's update is final once those of all the earlier tokens have been taken off it.
                for earlier in 0..min(segment.len - start, SIDE) - 1 {
                    if i > earlier {
                        updates[unit] -= update_factors[i * SIDE + earlier] * updates[earlier * SIDE + j];
                    }
                    sync_cube();
                }
            }

            if has_token && has_column {
                let mut sum = head_params[3 * head + 2] * value + decay * total(query_state);
                for earlier in 0..i + 1 {
                    sum += output_factors[i * SIDE + earlier] * updates[earlier * SIDE + j];
                }
                out[token * channels + channel] = sum;
            }
            for vector in range_stepped(i, vectors, SIDE) {
                let mut cells = state[j * stride + vector] * Floats::new(final_decays[0]);
                for other in 0..SIDE {
                    let factor = final_decays[other + 1] * updates[other * SIDE + j];
                    cells += chunk_keys[other * stride + vector] * Floats::new(factor);
                }
                state[j * stride + vector] = cells;
            }
            sync_cube();
        }

        for vector in range_stepped(i, vectors, SIDE) {
            let cells = state[j * stride + vector];
            #[unroll]
            for part in 0..4usize {
                if has_column && 4 * vector + part < shape.key_dim {
                    slots[segment.to + (4 * vector + part) * channels + channel] = cells.extract(part);
                }
            }
        }
    }
}

/// Four values of the key or query at `start`, with zeros beyond its `dim`.
#[cube]
fn vector_of(x: &[f32], start: usize, vector: usize, #[comptime] dim: usize) -> Floats {
    let mut values = Floats::new(0.0);
    #[unroll]
    for part in 0..4usize {
        values.insert(part, element(x, start, 4 * vector + part, dim));
    }
    values
}

/// The decay of the chunk's tokens `from..to` together. A difference of running sums would lose its digits
/// after a token that decays much.
#[cube]
fn decay_over(log_decays: &[f32], from: usize, to: usize) -> f32 {
    let mut sum = 0.0f32;
    for token in from..to {
        sum += log_decays[token];
    }
    max(sum, -80.0).exp()
}
