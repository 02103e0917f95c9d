//! The depthwise causal convolution that comes before a recurrence.
//!
//! Only a segment's first few tokens see the inputs that a slot holds. So for a prompt, one kernel first
//! convolves all the tokens at once as if they were one sequence. Another then redoes those first tokens, and
//! updates the slots.

use cubecl::prelude::*;
use cubecl::server::Handle;

use super::segments::{Segment, chain_end};
use super::{DeviceSegments, StateSlots};
use crate::launch::{arg, cubes, units, words};
use crate::{Gpu, bounds};

const UNITS: usize = 128;

impl Gpu {
    /// A depthwise causal convolution of `x`, which is `[tokens, channels]`.
    ///
    /// `taps` is `[kernel size + 1, channels]`: the weights from the oldest token to the current one, and
    /// then the biases. A slot holds the last `kernel size − 1` rows of inputs.
    pub fn causal_conv1d(
        &self,
        slots: &StateSlots,
        segments: &DeviceSegments,
        x: &Handle,
        taps: &Handle,
    ) -> Handle {
        let layout = segments.host_table().layout();
        let table = segments.buffer_for(slots);
        let [channels, history_len] = bounds::causal_conv1d(slots.len, layout.tokens, words(x), words(taps));
        let out = self.empty(words(x));
        // SAFETY: `bounds::causal_conv1d` showed that `x`, and so `out`, has a row of `channels` for each of
        // the segments' tokens, and that the taps are `history_len + 2` such rows and a slot is `history_len`.
        // `buffer_for` showed that every slot that a segment names exists. The first kernel runs only for
        // values that have `history_len` rows before them, and the second only for segments that exist.
        unsafe {
            if layout.longest > history_len {
                convolve_all::launch_unchecked(
                    &self.client,
                    cubes(words(x).div_ceil(UNITS)),
                    units(UNITS),
                    arg(x),
                    arg(taps),
                    arg(&out),
                    words(x),
                    channels,
                    history_len,
                );
            }
            causal_conv1d::launch_unchecked(
                &self.client,
                cubes((layout.segments * channels).div_ceil(UNITS)),
                units(UNITS),
                arg(x),
                arg(taps),
                arg(table),
                slots.arg(),
                arg(&out),
                layout.segments,
                channels,
                history_len,
            );
        }
        out
    }
}

/// A unit computes one output from the rows before it.
#[cube(launch_unchecked)]
fn convolve_all(
    x: &[f32],
    taps: &[f32],
    out: &mut [f32],
    len: usize,
    channels: usize,
    #[comptime] history_len: usize,
) {
    let index = CUBE_POS * UNITS + UNIT_POS as usize;
    if index >= history_len * channels && index < len {
        let channel = index % channels;
        let mut sum =
            taps[(history_len + 1) * channels + channel] + x[index] * taps[history_len * channels + channel];
        #[unroll]
        for tap in 0..history_len {
            sum += x[index - comptime![history_len - tap] * channels] * taps[tap * channels + channel];
        }
        out[index] = sum;
    }
}

/// A unit takes one channel through one chain, and computes the first `history_len` outputs of each segment.
#[cube(launch_unchecked)]
fn causal_conv1d(
    x: &[f32],
    taps: &[f32],
    table: &[u32],
    slots: &mut [f32],
    out: &mut [f32],
    count: usize,
    channels: usize,
    #[comptime] history_len: usize,
) {
    let thread = CUBE_POS * UNITS + UNIT_POS as usize;
    let (first, channel) = (thread / channels, thread % channels);
    for index in first..chain_end(table, first, count) {
        let segment = Segment::new(table, index, history_len * channels);
        let mut past = Array::<f32>::new(history_len);
        #[unroll]
        for tap in 0..history_len {
            past[tap] = segment.initial(slots, tap * channels + channel);
        }
        for token in 0..min(segment.len, history_len) {
            let at = (segment.first_token + token) * channels + channel;
            let mut sum =
                taps[(history_len + 1) * channels + channel] + x[at] * taps[history_len * channels + channel];
            #[unroll]
            for tap in 0..history_len {
                sum += past[tap] * taps[tap * channels + channel];
                past[tap] = if comptime![tap + 1 < history_len] { past[tap + 1] } else { x[at] };
            }
            out[at] = sum;
        }
        #[unroll]
        for tap in 0..history_len {
            if segment.len > history_len {
                past[tap] = x[(segment.first_token + segment.len - history_len + tap) * channels + channel];
            }
            slots[segment.to + tap * channels + channel] = past[tap];
        }
    }
}
