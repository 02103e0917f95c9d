//! The causal convolution, and the recurrence of Gated DeltaNet and Mamba-2.
//!
//! A unit takes one channel through all of a batch's segments in order, with that channel's state in
//! registers. A segment can therefore start from a slot that an earlier one wrote. The formulas are with
//! [`Recurrence`].

use cubecl::prelude::*;
use cubecl::server::Handle;
use hanzo_engine_cpu::{Recurrence, RecurrenceInputs};
use hanzo_engine_types::StateSegment;

use crate::activation::sigmoid;
use crate::launch::{arg, cubes, units, words};
use crate::{Error, Gpu, bounds};

const UNITS: usize = 64;
/// The words of an uploaded segment: its length, `from + 1` or zero if it has no `from`, and `to`.
const SEGMENT_WORDS: usize = 3;

/// The recurrent state slots of one layer, in one buffer.
pub struct StateSlots {
    len: usize,
    buffer: Option<Handle>,
}

impl StateSlots {
    /// Storage for slots of `len` floats, with no slots yet.
    pub fn new(len: usize) -> Self {
        Self { len, buffer: None }
    }

    /// The size of one slot.
    pub fn slot_bytes(&self) -> usize {
        self.len * size_of::<f32>()
    }

    /// The slots, one after another. There is no buffer until the storage has been grown.
    pub fn buffer(&self) -> Option<&Handle> {
        self.buffer.as_ref()
    }

    /// The number of slots that the buffer holds.
    pub fn count(&self) -> usize {
        self.buffer.as_ref().map_or(0, |buffer| words(buffer) / self.len)
    }

    fn arg(&self) -> BufferArg {
        arg(self.buffer.as_ref().expect("the slots have been grown"))
    }
}

impl Gpu {
    /// Moves the slots to a buffer that holds `count` of them.
    pub fn grow_slots(&self, slots: &mut StateSlots, count: usize) -> Result<(), Error> {
        self.grow_buffer(&mut slots.buffer, count.saturating_mul(slots.len))
    }

    fn upload_segments(&self, segments: &[StateSegment]) -> Handle {
        let encode = |&StateSegment { len, from, to }| -> [u32; SEGMENT_WORDS] {
            [len as u32, from.map_or(0, |from| from + 1), to]
        };
        self.upload(Vec::from_iter(segments.iter().flat_map(encode)))
    }

    /// A depthwise causal convolution of `x`, which is `[tokens, channels]`.
    ///
    /// `taps` is `[kernel size + 1, channels]`: the weights from the oldest token to the current one, and
    /// then the biases. A slot holds the last `kernel size − 1` rows of inputs.
    pub fn causal_conv1d(
        &self,
        slots: &StateSlots,
        segments: &[StateSegment],
        x: &Handle,
        taps: &Handle,
    ) -> Handle {
        let [channels, history_len] =
            bounds::causal_conv1d(slots.count(), slots.len, segments, words(x), words(taps));
        let table = self.upload_segments(segments);
        let out = self.empty(words(x));
        let cubes = cubes(channels.div_ceil(UNITS));
        // SAFETY: `bounds::causal_conv1d` showed that `x`, and so `out`, has a row of `channels` for each of
        // the segments' tokens, that the taps are `history_len + 2` such rows and a slot is `history_len`,
        // and that every slot that a segment names exists. A segment with no `from` reads slot 0, which
        // exists since its `to` does. `table` holds those segments, and only units below `channels` run.
        unsafe {
            causal_conv1d::launch_unchecked(
                &self.client,
                cubes,
                units(UNITS),
                arg(x),
                arg(taps),
                arg(&table),
                slots.arg(),
                arg(&out),
                segments.len(),
                channels,
                history_len,
            )
        };
        out
    }

    /// Runs the recurrence over each segment's tokens, and returns their outputs as
    /// `[tokens, heads, value_dim]`.
    pub fn recurrent_scan(
        &self,
        slots: &StateSlots,
        segments: &[StateSegment],
        shape: Recurrence,
        inputs: RecurrenceInputs<&Handle>,
    ) -> Handle {
        bounds::recurrent_scan(slots.count(), slots.len, segments, shape, inputs.map(words));
        let table = self.upload_segments(segments);
        let out = self.empty(words(inputs.qkv[2]));
        let cubes = cubes((shape.heads * shape.value_dim).div_ceil(UNITS));
        let is_delta = inputs.betas.is_some();
        let [queries, keys, values] = inputs.qkv.map(arg);
        let betas = arg(inputs.betas.unwrap_or(inputs.time_steps));
        let [time_steps, head_params, table] = [inputs.time_steps, inputs.head_params, &table].map(arg);
        // SAFETY: `bounds::recurrent_scan` showed that each input has a row of the width that `shape` gives
        // it for each of the segments' tokens, that there are three parameters for each head, that each head
        // has a key head, that a slot holds a state of `shape`, and that every slot that a segment names
        // exists. A segment with no `from` reads slot 0, which exists since its `to` does. `out` is as long
        // as the values, `table` holds those segments, and only units that have a channel run.
        unsafe {
            recurrent_scan::launch_unchecked(
                &self.client,
                cubes,
                units(UNITS),
                queries,
                keys,
                values,
                time_steps,
                betas,
                head_params,
                table,
                slots.arg(),
                arg(&out),
                segments.len(),
                slots.len,
                shape,
                is_delta,
            )
        };
        out
    }
}

/// Where a unit's part of the state is in a slot: at `first`, and every `stride` floats after it.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
struct StateView {
    slot_len: usize,
    first: usize,
    stride: usize,
}

#[cube]
impl StateView {
    /// Reads the state that a segment starts from, which is zeros if it has no `from`.
    fn load(
        &self,
        slots: &mut [f32],
        segments: &[u32],
        segment: usize,
        #[comptime] cells: usize,
    ) -> Array<f32> {
        let (from, mut state) = (segments[segment * SEGMENT_WORDS + 1] as usize, Array::<f32>::new(cells));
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

    /// Writes the state that a segment ends with.
    fn store(
        &self,
        slots: &mut [f32],
        segments: &[u32],
        segment: usize,
        state: &Array<f32>,
        #[comptime] cells: usize,
    ) {
        #[unroll]
        for cell in 0..cells {
            slots[segments[segment * SEGMENT_WORDS + 2] as usize * self.slot_len
                + self.first
                + cell * self.stride] = state[cell];
        }
    }
}

#[cube(launch_unchecked)]
fn causal_conv1d(
    x: &[f32],
    taps: &[f32],
    segments: &[u32],
    slots: &mut [f32],
    out: &mut [f32],
    count: usize,
    channels: usize,
    #[comptime] history_len: usize,
) {
    let channel = CUBE_POS * UNITS + UNIT_POS as usize;
    if channel < channels {
        let (view, mut at) =
            (StateView { slot_len: history_len * channels, first: channel, stride: channels }, channel);
        for segment in 0..count {
            let mut past = view.load(slots, segments, segment, history_len);
            for _ in 0..segments[segment * SEGMENT_WORDS] {
                let mut sum = taps[(history_len + 1) * channels + channel]
                    + x[at] * taps[history_len * channels + channel];
                #[unroll]
                for tap in 0..history_len {
                    sum += past[tap] * taps[tap * channels + channel];
                    past[tap] = if comptime![tap + 1 < history_len] { past[tap + 1] } else { x[at] };
                }
                out[at] = sum;
                at += channels;
            }
            view.store(slots, segments, segment, &past, history_len);
        }
    }
}

/// A channel is one column of one head's state matrix. A slot is `[key_dim][channels]`.
#[cube(launch_unchecked)]
fn recurrent_scan(
    queries: &[f32],
    keys: &[f32],
    values: &[f32],
    time_steps: &[f32],
    betas: &[f32],
    head_params: &[f32],
    segments: &[u32],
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
        let view = StateView { slot_len, first: channel, stride: channels.runtime() };
        for segment in 0..count {
            let mut state = view.load(slots, segments, segment, shape.key_dim);
            for _ in 0..segments[segment * SEGMENT_WORDS] {
                let (head_index, key_start) =
                    (token * shape.heads + head, (token * shape.key_heads + key_head) * shape.key_dim);
                let (step, value) = (
                    softplus(time_steps[head_index] + head_params[3 * head + 1]),
                    values[token * channels + channel],
                );
                let (decay, mut update) = (max(head_params[3 * head] * step, -80.0).exp(), step * value);
                if is_delta {
                    let mut recalled = 0.0f32;
                    #[unroll]
                    for cell in 0..shape.key_dim {
                        recalled += state[cell] * keys[key_start + cell];
                    }
                    update = sigmoid(betas[head_index]) * (value - decay * recalled);
                }
                let mut sum = head_params[3 * head + 2] * value;
                #[unroll]
                for cell in 0..shape.key_dim {
                    state[cell] = state[cell] * decay + keys[key_start + cell] * update;
                    sum += state[cell] * queries[key_start + cell];
                }
                out[token * channels + channel] = sum;
                token += 1;
            }
            view.store(slots, segments, segment, &state, shape.key_dim);
        }
    }
}

/// `ln(1 + exp(x))`. A logarithm near one would lose the digits of a small result, so a series is used there.
#[cube]
fn softplus(x: f32) -> f32 {
    let small = max(-x.abs(), -80.0).exp();
    max(x, 0.0) + select(small < 0.01, small * (1.0 - small * (0.5 - small / 3.0)), (1.0 + small).ln())
}
