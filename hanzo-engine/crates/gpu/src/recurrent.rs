//! The causal convolution, and the recurrence of Gated DeltaNet and Mamba-2. A unit takes one channel through all the legs.

use cubecl::prelude::*;
use cubecl::server::Handle;
use hanzo_engine_cpu::{Recurrence, RecurrenceInputs};
use hanzo_engine_types::StateSegment;

use crate::device::{arg, cubes, units, words};
use crate::rowwise::sigmoid;
use crate::{Error, Gpu, bounds};

const UNITS: usize = 64;
/// Its length, one more than the slot that it starts from or else zero, and the slot that it ends in.
const LEG_WORDS: usize = 3;

/// Numbered states of one size.
pub struct StateSlots {
    len: usize,
    buffer: Option<Handle>,
}

impl StateSlots {
    /// No slots yet, of `len` floats each.
    pub fn new(len: usize) -> Self {
        Self { len, buffer: None }
    }

    /// The memory of a slot.
    pub fn slot_bytes(&self) -> usize {
        self.len * size_of::<f32>()
    }

    /// Its entries, one after another. There is none until it has grown.
    pub fn buffer(&self) -> Option<&Handle> {
        self.buffer.as_ref()
    }

    /// How many it has room for now.
    pub fn count(&self) -> usize {
        self.buffer.as_ref().map_or(0, |buffer| words(buffer) / self.len)
    }

    fn arg(&self) -> BufferArg {
        arg(self.buffer.as_ref().expect("the slots have been grown"))
    }
}

impl Gpu {
    /// Moves the slots to a buffer of `count`.
    pub fn grow_slots(&self, slots: &mut StateSlots, count: usize) -> Result<(), Error> {
        self.extend(&mut slots.buffer, count.saturating_mul(slots.len))
    }

    fn upload_legs(&self, legs: &[StateSegment]) -> Handle {
        self.upload(Vec::from_iter(
            legs.iter().flat_map(|leg| [leg.len as u32, leg.from.map_or(0, |from| from + 1), leg.to]),
        ))
    }

    /// Convolves each channel of `x` with its own past. `taps` has a row for each token that is seen, the oldest
    /// first, and then the biases.
    pub fn causal_conv1d(
        &self,
        slots: &StateSlots,
        legs: &[StateSegment],
        x: &Handle,
        taps: &Handle,
    ) -> Handle {
        let [channels, kept] = bounds::convolution(slots.count(), slots.len, legs, words(x), words(taps));
        let table = self.upload_legs(legs);
        let out = self.empty(words(x));
        let cubes = cubes(channels.div_ceil(UNITS));
        // SAFETY: `bounds::convolution` showed that `x`, and so `out`, has a row of `channels` for each of
        // the legs' tokens, that the taps are `kept + 2` such rows and a slot is `kept`, and that every slot
        // that a leg names exists. A leg with no start reads slot 0, which exists since its end does. `table`
        // holds those legs, and only units below `channels` run.
        unsafe {
            convolve::launch_unchecked(
                &self.client,
                cubes,
                units(UNITS),
                arg(x),
                arg(taps),
                arg(&table),
                slots.arg(),
                arg(&out),
                legs.len(),
                channels,
                kept,
            )
        };
        out
    }

    /// Takes each leg's state through its tokens, and gives their outputs.
    pub fn recurrent_scan(
        &self,
        slots: &StateSlots,
        legs: &[StateSegment],
        shape: Recurrence,
        update: RecurrenceInputs<&Handle>,
    ) -> Handle {
        bounds::recurrence(slots.count(), slots.len, legs, shape, update.map(words));
        let (table, out) = (self.upload_legs(legs), self.empty(words(update.qkv[2])));
        let (cubes, is_delta) =
            (cubes((shape.heads * shape.value_dim).div_ceil(UNITS)), update.betas.is_some());
        let ([queries, keys, values], strengths) =
            (update.qkv.map(arg), arg(update.betas.unwrap_or(update.time_steps)));
        let [steps, constants, table] = [update.time_steps, update.head_params, &table].map(arg);
        // SAFETY: `bounds::recurrence` showed that each input has a row of the width that `shape` gives it
        // for each of the legs' tokens, that there are three constants for each head, that each head has a
        // key head, that a slot holds a state of `shape`, and that every slot that a leg names exists. A leg
        // with no start reads slot 0, which exists since its end does. `out` is as long as the values,
        // `table` holds those legs, and only units that have a channel run.
        unsafe {
            recur::launch_unchecked(
                &self.client,
                cubes,
                units(UNITS),
                queries,
                keys,
                values,
                steps,
                strengths,
                constants,
                table,
                slots.arg(),
                arg(&out),
                legs.len(),
                slots.len,
                shape,
                is_delta,
            )
        };
        out
    }
}

/// Where a unit's `cells` values are in each slot.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
struct Place {
    slot_len: usize,
    first: usize,
    stride: usize,
}

#[cube]
impl Place {
    fn load(&self, slots: &mut [f32], legs: &[u32], leg: usize, #[comptime] cells: usize) -> Array<f32> {
        let (from, mut state) = (legs[leg * LEG_WORDS + 1] as usize, Array::<f32>::new(cells));
        #[unroll]
        for cell in 0..cells {
            state[cell] = select(
                from > 0,
                slots[(max(from, 1) - 1) * self.slot_len + self.first + cell * self.stride],
                0.0,
            );
        }
        state
    }

    fn store(
        &self,
        slots: &mut [f32],
        legs: &[u32],
        leg: usize,
        state: &Array<f32>,
        #[comptime] cells: usize,
    ) {
        #[unroll]
        for cell in 0..cells {
            slots[legs[leg * LEG_WORDS + 2] as usize * self.slot_len + self.first + cell * self.stride] =
                state[cell];
        }
    }
}

#[cube(launch_unchecked)]
fn convolve(
    x: &[f32],
    taps: &[f32],
    legs: &[u32],
    slots: &mut [f32],
    out: &mut [f32],
    count: usize,
    channels: usize,
    #[comptime] kept: usize,
) {
    let channel = CUBE_POS * UNITS + UNIT_POS as usize;
    if channel < channels {
        let (place, mut at) =
            (Place { slot_len: kept * channels, first: channel, stride: channels }, channel);
        for leg in 0..count {
            let mut past = place.load(slots, legs, leg, kept);
            for _ in 0..legs[leg * LEG_WORDS] {
                let mut sum = taps[(kept + 1) * channels + channel] + x[at] * taps[kept * channels + channel];
                #[unroll]
                for tap in 0..kept {
                    sum += past[tap] * taps[tap * channels + channel];
                    past[tap] = if comptime![tap + 1 < kept] { past[tap + 1] } else { x[at] };
                }
                out[at] = sum;
                at += channels;
            }
            place.store(slots, legs, leg, &past, kept);
        }
    }
}

#[cube(launch_unchecked)]
fn recur(
    queries: &[f32],
    keys: &[f32],
    values: &[f32],
    steps: &[f32],
    strengths: &[f32],
    constants: &[f32],
    legs: &[u32],
    slots: &mut [f32],
    out: &mut [f32],
    count: usize,
    slot_len: usize,
    #[comptime] shape: Recurrence,
    #[comptime] is_delta: bool,
) {
    let (channel, channels) =
        (CUBE_POS * UNITS + UNIT_POS as usize, comptime![shape.heads * shape.value_dim]);
    if channel < channels {
        let (head, mut token) = (channel / shape.value_dim, 0usize);
        let key_head = if comptime![shape.is_tiled] {
            head % shape.key_heads
        } else {
            head / comptime![shape.heads / shape.key_heads]
        };
        let place = Place { slot_len, first: channel, stride: channels.runtime() };
        for leg in 0..count {
            let mut state = place.load(slots, legs, leg, shape.key_dim);
            for _ in 0..legs[leg * LEG_WORDS] {
                let (own, key) =
                    (token * shape.heads + head, (token * shape.key_heads + key_head) * shape.key_dim);
                let (step, value) =
                    (softplus(steps[own] + constants[3 * head + 1]), values[token * channels + channel]);
                let (decay, mut update) = (max(constants[3 * head] * step, -80.0).exp(), step * value);
                if is_delta {
                    let mut known = 0.0f32;
                    #[unroll]
                    for cell in 0..shape.key_dim {
                        known += state[cell] * keys[key + cell];
                    }
                    update = sigmoid(strengths[own]) * (value - decay * known);
                }
                let mut sum = constants[3 * head + 2] * value;
                #[unroll]
                for cell in 0..shape.key_dim {
                    state[cell] = state[cell] * decay + keys[key + cell] * update;
                    sum += state[cell] * queries[key + cell];
                }
                out[token * channels + channel] = sum;
                token += 1;
            }
            place.store(slots, legs, leg, &state, shape.key_dim);
        }
    }
}

/// A logarithm near one loses the digits of a small step, so there it is a series.
#[cube]
fn softplus(x: f32) -> f32 {
    let small = max(-x.abs(), -80.0).exp();
    max(x, 0.0) + select(small < 0.01, small * (1.0 - small * (0.5 - small / 3.0)), (1.0 + small).ln())
}
