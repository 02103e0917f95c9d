//! The launch of a recurrence, and the kernel that takes it one token at a time.
//!
//! A *channel* is one column of one head's state matrix. A slot is `[key_dim][channels]`.

use cubecl::prelude::*;
use cubecl::server::Handle;
use hanzo_engine_cpu::{Recurrence, RecurrenceInputs};

use super::segments::{Segment, chain_end};
use super::{DeviceSegments, StateSlots, chunked_scan};
use crate::activation::{sigmoid, softplus};
use crate::launch::{arg, cubes, units, words};
use crate::{Gpu, bounds};

/// The channels of a cube.
const CHANNELS: usize = 16;
/// The units that share a channel, so that its state fits in their registers.
const SLICES: usize = 8;
const UNITS: usize = CHANNELS * SLICES;

impl Gpu {
    /// Runs the recurrence over each segment's tokens, and returns their outputs as
    /// `[tokens, heads, value_dim]`.
    pub fn recurrent_scan(
        &self,
        slots: &StateSlots,
        segments: &DeviceSegments,
        shape: Recurrence,
        inputs: RecurrenceInputs<&Handle>,
    ) -> Handle {
        let layout = segments.host_table().layout();
        let table = segments.buffer_for(slots);
        bounds::recurrent_scan(slots.len, layout.tokens, shape, inputs.map(words));
        let out = self.empty(words(inputs.qkv[2]));
        let is_delta = inputs.betas.is_some();
        let [queries, keys, values] = inputs.qkv.map(arg);
        let betas = arg(inputs.betas.unwrap_or(inputs.time_steps));
        let [time_steps, head_params, table] = [inputs.time_steps, inputs.head_params, table].map(arg);
        // Takes the kernel, and its numbers of cubes and of units.
        macro_rules! launch {
            ($kernel:path, $cubes:expr, $units:expr) => {
                // SAFETY: `bounds::recurrent_scan` showed that each input has a row of the width that `shape`
                // gives it for each of the segments' tokens, that there are three parameters for each head,
                // that each head has a key head, and that a slot holds a state of `shape`. `buffer_for` showed
                // that every slot that a segment names exists. `out` is as long as the values. The kernels run
                // only for segments that exist, and clamp or skip each token, column and row of the state.
                unsafe {
                    $kernel(
                        &self.client, cubes($cubes), units($units), queries, keys, values, time_steps, betas,
                        head_params, table, slots.arg(), arg(&out), layout.segments, slots.len, shape, is_delta,
                    )
                }
            };
        }
        let has_prompt = layout.longest >= chunked_scan::MIN_TOKENS;
        let fits = chunked_scan::shared_bytes(shape) <= self.max_shared_bytes()
            && chunked_scan::UNITS <= self.max_units();
        if has_prompt && fits {
            let count = layout.segments * chunked_scan::cubes_per_chain(shape);
            launch!(chunked_scan::chunked_scan::launch_unchecked, count, chunked_scan::UNITS);
        } else {
            let count = layout.segments * (shape.heads * shape.value_dim).div_ceil(CHANNELS);
            launch!(recurrent_scan::launch_unchecked, count, UNITS);
        }
        out
    }
}

/// The key head that a value head reads.
#[cube]
pub(super) fn key_head_of(head: usize, #[comptime] shape: Recurrence) -> usize {
    if comptime![shape.is_tiled] {
        head % shape.key_heads
    } else {
        head / comptime![shape.heads / shape.key_heads]
    }
}

/// A token's time step, and the logarithm of the decay that it causes.
#[cube]
pub(super) fn step_and_log_decay(raw_step: f32, head_params: &[f32], head: usize) -> (f32, f32) {
    let step = softplus(raw_step + head_params[3 * head + 1]);
    (step, max(head_params[3 * head] * step, -80.0))
}

/// A cube takes 16 channels through one chain. A unit keeps every eighth row of one channel in its registers.
#[cube(launch_unchecked)]
fn recurrent_scan(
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
    let channels = comptime![shape.heads * shape.value_dim];
    let cubes_per_chain = comptime![channels.div_ceil(CHANNELS)];
    let first = CUBE_POS / cubes_per_chain;
    let slice = UNIT_POS as usize / CHANNELS;
    let own_channel = CUBE_POS % cubes_per_chain * CHANNELS + UNIT_POS as usize % CHANNELS;
    let channel = min(own_channel, channels - 1);
    let head = channel / shape.value_dim;
    let cells = comptime![shape.key_dim.div_ceil(SLICES)];
    let mut partial = Shared::<[f32]>::new_slice(UNITS);
    for index in first..chain_end(table, first, count) {
        let segment = Segment::new(table, index, slot_len);
        // The cells of a spare unit, and those beyond the last row, stay zero.
        let mut state = Array::<f32>::new(cells);
        #[unroll]
        for cell in 0..cells {
            let row = cell * SLICES + slice;
            state[cell] = 0.0;
            if row < shape.key_dim && own_channel < channels {
                state[cell] = segment.initial(slots, row * channels + channel);
            }
        }
        for token in segment.first_token..segment.first_token + segment.len {
            let key_start = (token * shape.key_heads + key_head_of(head, shape)) * shape.key_dim;
            let (step, log_decay) =
                step_and_log_decay(time_steps[token * shape.heads + head], head_params, head);
            let decay = log_decay.exp();
            let value = values[token * channels + channel];
            let mut update = step * value;
            if is_delta {
                let mut recalled = 0.0f32;
                #[unroll]
                for cell in 0..cells {
                    recalled += state[cell] * element(keys, key_start, cell * SLICES + slice, shape.key_dim);
                }
                let beta = sigmoid(betas[token * shape.heads + head]);
                update = beta * (value - decay * sum_over_slices(&mut partial, recalled));
            }
            let mut sum = 0.0f32;
            #[unroll]
            for cell in 0..cells {
                let row = cell * SLICES + slice;
                state[cell] = state[cell] * decay + element(keys, key_start, row, shape.key_dim) * update;
                sum += state[cell] * element(queries, key_start, row, shape.key_dim);
            }
            let output = head_params[3 * head + 2] * value + sum_over_slices(&mut partial, sum);
            if slice == 0 && own_channel < channels {
                out[token * channels + channel] = output;
            }
        }
        #[unroll]
        for cell in 0..cells {
            let row = cell * SLICES + slice;
            if row < shape.key_dim && own_channel < channels {
                slots[segment.to + row * channels + channel] = state[cell];
            }
        }
    }
}

/// Element `at` of the key or query at `start`, which is zero beyond its `dim`.
#[cube]
pub(super) fn element(x: &[f32], start: usize, at: usize, #[comptime] dim: usize) -> f32 {
    select(at < dim, x[start + min(at, dim - 1)], 0.0)
}

/// Adds up `value` over the units that share a channel. Every unit of the cube must call it.
#[cube]
fn sum_over_slices(partial: &mut [f32], value: f32) -> f32 {
    partial[UNIT_POS as usize] = value;
    sync_cube();
    let mut sum = 0.0f32;
    #[unroll]
    for slice in 0..SLICES {
        sum += partial[slice * CHANNELS + UNIT_POS as usize % CHANNELS];
    }
    sync_cube();
    sum
}
