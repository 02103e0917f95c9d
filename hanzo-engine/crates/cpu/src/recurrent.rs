//! Layers that keep a state of fixed size: a causal convolution, and the recurrence of Gated DeltaNet and
//! Mamba-2.
//!
//! States live in numbered slots. A batch is a list of [`StateSegment`]s, each of which reads a slot, runs
//! some tokens and writes a slot. Threads divide the channels, never the tokens, and each takes its channels
//! through all the segments in order. A segment can therefore start from a slot that an earlier one wrote.
//!
//! There is no chunked form for prefill. Prompts go through the same loop as single tokens, so the two agree
//! to the bit.

use std::io;

use hanzo_engine_types::StateSegment;

use crate::Cpu;
use crate::buffer::{Buffer, EntryStorage, SharedSlice};
use crate::rowwise::VALUES_PER_TASK;
use crate::simd::{LANES, Simd, dispatch};

/// The number of columns of a head's state that one task has. They stay in the L1 cache throughout a segment.
const STRIP: usize = VECTORS * LANES;
const VECTORS: usize = 4;

/// The recurrent state slots of one layer.
pub struct StateSlots {
    len: usize,
    buffers: Vec<Buffer>,
}

/// The shape of a gated linear recurrence.
///
/// Each head's state is a matrix `M` of `key_dim × value_dim`. For each token, with
/// `step = softplus(time_step + bias)`:
///
/// 1. `M` is multiplied by `exp(rate × step)`.
/// 2. `key × updateᵀ` is added to `M`. See [`RecurrenceInputs::betas`] for `update`.
/// 3. The output is `Mᵀ × query + skip × value`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(missing_docs, reason = "the formula explains them")]
pub struct Recurrence {
    pub heads: usize,
    /// The number of heads of queries and keys. Each serves an equal number of the `heads`.
    pub key_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    /// Whether head `h` uses key head `h % key_heads`. Otherwise consecutive heads share a key head.
    pub is_tiled: bool,
}

/// The inputs of a [`Recurrence`], as buffers of type `T`.
#[derive(Clone, Copy)]
pub struct RecurrenceInputs<T> {
    /// The queries and the keys, each `[tokens, key_heads, key_dim]`, and the values,
    /// `[tokens, heads, value_dim]`.
    pub qkv: [T; 3],
    /// `[tokens, heads]`: Mamba's `dt`, before the bias and the softplus.
    pub time_steps: T,
    /// `[tokens, heads]`. With betas the update is the delta rule, `sigmoid(beta) × (value − Mᵀ × key)`.
    /// Without them it is Mamba-2's, `step × value`.
    pub betas: Option<T>,
    /// `[heads, 3]`: each head's rate, bias and skip, which are Mamba's `A`, `dt_bias` and `D`.
    pub head_params: T,
}

impl<T> RecurrenceInputs<T> {
    /// Converts each buffer.
    pub fn map<U>(self, convert: impl Fn(T) -> U) -> RecurrenceInputs<U> {
        let Self { qkv, time_steps, betas, head_params } = self;
        RecurrenceInputs {
            qkv: qkv.map(&convert),
            time_steps: convert(time_steps),
            betas: betas.map(&convert),
            head_params: convert(head_params),
        }
    }

    /// Borrows each buffer.
    pub fn as_ref(&self) -> RecurrenceInputs<&T> {
        let Self { qkv, time_steps, betas, head_params } = self;
        RecurrenceInputs { qkv: qkv.each_ref(), time_steps, betas: betas.as_ref(), head_params }
    }
}

impl Recurrence {
    /// The number of floats in a state slot, with the padding that the CPU kernel needs.
    pub fn state_len(&self) -> usize {
        self.heads * self.key_dim * self.value_dim.next_multiple_of(STRIP)
    }

    /// The head of queries and keys that `head` uses.
    pub fn key_head(&self, head: usize) -> usize {
        if self.is_tiled { head % self.key_heads } else { head / (self.heads / self.key_heads) }
    }
}

impl EntryStorage for StateSlots {
    fn entry_bytes(&self) -> usize {
        self.len * size_of::<f32>()
    }

    fn grow(&mut self, count: usize) -> io::Result<()> {
        while self.buffers.len() < count {
            self.buffers.push(Buffer::new(self.entry_bytes())?);
        }
        Ok(())
    }

    fn for_each_part(&mut self, slot: u32, mut visit: impl FnMut(&mut [u8])) {
        visit(self.buffers[slot as usize].as_mut_slice());
    }
}

impl StateSlots {
    /// Storage for slots of `len` floats, with no slots yet.
    pub fn new(len: usize) -> Self {
        Self { len, buffers: Vec::new() }
    }

    fn shared(&mut self) -> Vec<SharedSlice<'_, f32>> {
        self.buffers.iter_mut().map(|buffer| SharedSlice::new(buffer.as_mut_slice())).collect()
    }
}

/// Returns `start..start + len` of the slot that a segment writes, filled with the state that it starts from.
///
/// # Safety
///
/// During the call, no other reference to that range of any slot may be alive, on any thread. The same holds
/// for that range of the slot `segment.to` for as long as the result is alive.
#[expect(clippy::mut_from_ref)]
unsafe fn load_state<'a>(
    slots: &'a [SharedSlice<f32>],
    segment: &StateSegment,
    start: usize,
    len: usize,
) -> &'a mut [f32] {
    // SAFETY: the caller guarantees that no other reference to this range of any slot is alive. This function
    // takes it from `segment.to` once, and from `segment.from` only if that is another slot.
    let part = |slot: u32| unsafe { slots[slot as usize].part(start, len) };
    let state = part(segment.to);
    match segment.from {
        None => state.fill(0.0),
        Some(from) if from != segment.to => state.copy_from_slice(part(from)),
        Some(_) => {}
    }
    state
}

impl Cpu {
    /// A depthwise causal convolution of `x`, which is `[tokens, channels]`.
    ///
    /// `taps` is `[kernel size + 1, channels]`: the weights from the oldest token to the current one, and
    /// then the biases. A slot holds the last `kernel size − 1` rows of inputs.
    pub fn causal_conv1d(
        &self,
        slots: &mut StateSlots,
        segments: &[StateSegment],
        x: &[f32],
        taps: &[f32],
    ) -> Vec<f32> {
        let tokens: usize = segments.iter().map(|segment| segment.len).sum();
        let channels = x.len() / tokens;
        let mut output = vec![0.0; x.len()];
        let history_len = slots.len / channels;
        let states = slots.shared();
        let shared_output = SharedSlice::new(&mut output);
        assert_eq!(taps.len(), (history_len + 2) * channels);
        let channels_per_task = (VALUES_PER_TASK / tokens).next_multiple_of(LANES).max(16 * LANES);
        self.pool.run(channels.div_ceil(channels_per_task), &|task| {
            let first = task * channels_per_task;
            let mut token = 0;
            let width = channels_per_task.min(channels - first);
            for segment in segments {
                // SAFETY: this range is the channels `first..first + width` of one row of a slot. No other
                // task has these channels, each row is taken once for a segment, and the rows taken for the
                // previous segment were dropped at the end of its iteration.
                let past =
                    |row: usize| unsafe { load_state(&states, segment, row * channels + first, width) };
                let mut past = Vec::from_iter((0..history_len).map(past));
                let input = |row: usize| &x[(token + row) * channels + first..][..width];
                dispatch!(self.isa, |_s| for row in 0..segment.len {
                    // SAFETY: this range is the channels `first..first + width` of one token's output. No
                    // other task has these channels, and the part taken for the previous token is no longer
                    // alive.
                    let out = unsafe { shared_output.part((token + row) * channels + first, width) };
                    out.copy_from_slice(&taps[(history_len + 1) * channels + first..][..width]);
                    for tap in 0..=history_len {
                        let inputs = if row + tap < history_len {
                            &*past[row + tap]
                        } else {
                            input(row + tap - history_len)
                        };
                        for ((out, x), weight) in
                            out.iter_mut().zip(inputs).zip(&taps[tap * channels + first..])
                        {
                            *out += x * weight;
                        }
                    }
                });
                // Shifts the segment's last inputs into the state.
                for row in 0..history_len {
                    match past.get_disjoint_mut([row, row + segment.len]) {
                        Ok([older, newer]) => older.copy_from_slice(newer),
                        Err(_) => past[row].copy_from_slice(input(row + segment.len - history_len)),
                    }
                }
                token += segment.len;
            }
        });
        output
    }

    /// Runs the recurrence over each segment's tokens, and returns their outputs as
    /// `[tokens, heads, value_dim]`.
    ///
    /// A slot is `[heads][strips][key_dim][STRIP]`, so that the strip of each task is contiguous.
    pub fn recurrent_scan(
        &self,
        slots: &mut StateSlots,
        segments: &[StateSegment],
        shape: Recurrence,
        inputs: RecurrenceInputs<&[f32]>,
    ) -> Vec<f32> {
        let Recurrence { heads, key_heads, key_dim, value_dim, .. } = shape;
        let [queries, keys, values] = inputs.qkv;
        let strips = value_dim.div_ceil(STRIP);
        let mut output = vec![0.0; values.len()];
        let states = slots.shared();
        let shared_output = SharedSlice::new(&mut output);
        self.pool.run(heads * strips, &|task| {
            let head = task / strips;
            let first = task % strips * STRIP;
            let mut token = 0;
            let width = STRIP.min(value_dim - first);
            let [rate, bias, skip] = inputs.head_params.as_chunks().0[head];
            for segment in segments {
                // SAFETY: in every slot, this range is the strip numbered `task`, and the pool runs each task
                // once. The state taken for the previous segment is no longer alive.
                let state = unsafe { load_state(&states, segment, task * key_dim * STRIP, key_dim * STRIP) };
                dispatch!(self.isa, |s| for token in token..token + segment.len {
                    let (head_index, key_start) =
                        (token * heads + head, (token * key_heads + shape.key_head(head)) * key_dim);
                    let (step, mut value) = (softplus(inputs.time_steps[head_index] + bias), [0.0; STRIP]);
                    value[..width].copy_from_slice(&values[head_index * value_dim + first..][..width]);
                    let beta = inputs.betas.map(|betas| 1.0 / (1.0 + (-betas[head_index]).exp()));
                    let factors = Factors { decay: (rate * step).exp(), step, beta, skip };
                    advance(
                        s,
                        bytemuck::cast_slice_mut(state),
                        [&queries[key_start..][..key_dim], &keys[key_start..][..key_dim]],
                        &mut value,
                        factors,
                    );
                    // SAFETY: this range is the columns `first..first + width` of one head of one token's
                    // output. Only this task has that head and those columns, and the part is dropped at the
                    // end of the statement.
                    unsafe { shared_output.part(head_index * value_dim + first, width) }
                        .copy_from_slice(&value[..width]);
                });
                token += segment.len;
            }
        });
        output
    }
}

fn softplus(x: f32) -> f32 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}

/// One token's scalars for one head.
struct Factors {
    decay: f32,
    step: f32,
    beta: Option<f32>,
    skip: f32,
}

/// Advances one strip of a head's state by one token, and replaces the token's values with its outputs.
#[inline(always)]
fn advance<S: Simd>(
    s: S,
    state: &mut [[[f32; LANES]; VECTORS]],
    [query, key]: [&[f32]; 2],
    values: &mut [f32; STRIP],
    factors: Factors,
) {
    let (values, decay) = (values.as_chunks_mut().0, s.splat(factors.decay));
    let [mut updates, mut outputs] = [[s.splat(0.0); VECTORS]; 2];
    if factors.beta.is_some() {
        for (row, &key) in state.iter().zip(key) {
            for at in 0..VECTORS {
                updates[at] = s.mul_add(s.load(&row[at]), s.splat(key), updates[at]);
            }
        }
    }
    for at in 0..VECTORS {
        let residual = s.sub(s.load(&values[at]), s.mul(updates[at], decay));
        updates[at] = s.mul(residual, s.splat(factors.beta.unwrap_or(factors.step)));
        outputs[at] = s.mul(s.load(&values[at]), s.splat(factors.skip));
    }
    for ((row, &key), &query) in state.iter_mut().zip(key).zip(query) {
        for at in 0..VECTORS {
            let cells = s.mul_add(s.load(&row[at]), decay, s.mul(s.splat(key), updates[at]));
            outputs[at] = s.mul_add(cells, s.splat(query), outputs[at]);
            row[at] = s.store(cells);
        }
    }
    for at in 0..VECTORS {
        values[at] = s.store(outputs[at]);
    }
}
