//! Layers that keep a state of fixed size: a causal convolution, and the recurrence of Gated DeltaNet and Mamba-2.
//!
//! Prompts go through the same loop as single tokens, so the two agree to the bit.

use std::io;

use hanzo_engine_types::StateSegment;

use crate::Cpu;
use crate::buffer::{Buffer, EntryStorage, SharedSlice};
use crate::rowwise::VALUES_PER_TASK;
use crate::simd::{LANES, Simd, dispatch};

/// The columns of a head's state that go through a leg together, and stay in the first-level cache meanwhile.
const STRIP: usize = VECTORS * LANES;
const VECTORS: usize = 4;

/// Numbered states of one size.
pub struct StateSlots {
    len: usize,
    buffers: Vec<Buffer>,
}

/// Each head has a matrix `M` of `key_dim × value_dim`. With a step of `softplus(steps + bias)`, a token
/// multiplies `M` by `exp(rate × step)`, adds `key × updateᵀ` to it, and gives `Mᵀ × query + skip × value`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(missing_docs, reason = "the formula explains them")]
pub struct Recurrence {
    pub heads: usize,
    /// Each query and key serves an equal number of heads.
    pub key_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    /// Whether those heads are spread out, rather than neighbours.
    pub is_tiled: bool,
}

/// The inputs of a recurrence, which have a row for each token.
#[derive(Clone, Copy)]
pub struct RecurrenceInputs<T> {
    /// The queries, keys and values.
    pub qkv: [T; 3],
    /// One for each head.
    pub time_steps: T,
    /// With these the update is `sigmoid(strength) × (value − Mᵀ × key)`, and without them `step × value`.
    pub betas: Option<T>,
    /// This has a row for each head instead: its rate, bias and skip.
    pub head_params: T,
}

impl<T> RecurrenceInputs<T> {
    /// The same inputs in another form.
    pub fn map<U>(self, convert: impl Fn(T) -> U) -> RecurrenceInputs<U> {
        let Self { qkv, time_steps: steps, betas: strengths, head_params: constants } = self;
        RecurrenceInputs {
            qkv: qkv.map(&convert),
            time_steps: convert(steps),
            betas: strengths.map(&convert),
            head_params: convert(constants),
        }
    }

    /// Borrows each.
    pub fn as_ref(&self) -> RecurrenceInputs<&T> {
        let Self { qkv, time_steps: steps, betas: strengths, head_params: constants } = self;
        RecurrenceInputs {
            qkv: qkv.each_ref(),
            time_steps: steps,
            betas: strengths.as_ref(),
            head_params: constants,
        }
    }
}

impl Recurrence {
    /// The floats that a slot needs.
    pub fn state_len(&self) -> usize {
        self.heads * self.key_dim * self.value_dim.next_multiple_of(STRIP)
    }

    /// Which query and key a head has.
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
    /// No slots yet, of `len` floats each.
    pub fn new(len: usize) -> Self {
        Self { len, buffers: Vec::new() }
    }

    fn shared(&mut self) -> Vec<SharedSlice<'_, f32>> {
        self.buffers.iter_mut().map(|buffer| SharedSlice::new(buffer.as_mut_slice())).collect()
    }
}

/// Part of the slot that the leg ends in, holding the state that it starts from.
///
/// # Safety
/// No other thread may use this part of any slot, and the caller must have dropped what it was given before.
#[expect(clippy::mut_from_ref)]
unsafe fn begin<'a>(
    slots: &'a [SharedSlice<f32>],
    leg: &StateSegment,
    start: usize,
    len: usize,
) -> &'a mut [f32] {
    // SAFETY: the caller has this part of each slot to itself, and no slot is taken twice.
    let part = |slot: u32| unsafe { slots[slot as usize].part(start, len) };
    let state = part(leg.to);
    match leg.from {
        None => state.fill(0.0),
        Some(from) if from != leg.to => state.copy_from_slice(part(from)),
        Some(_) => {}
    }
    state
}

impl Cpu {
    /// Convolves each channel of `x` with its own past. `taps` has a row for each token that is seen, the oldest
    /// first, and then the biases. A slot has a row less than there are such tokens.
    pub fn causal_conv1d(
        &self,
        slots: &mut StateSlots,
        legs: &[StateSegment],
        x: &[f32],
        taps: &[f32],
    ) -> Vec<f32> {
        let tokens: usize = legs.iter().map(|leg| leg.len).sum();
        let (channels, mut output) = (x.len() / tokens, vec![0.0; x.len()]);
        let (kept, states, shared) = (slots.len / channels, slots.shared(), SharedSlice::new(&mut output));
        assert_eq!(taps.len(), (kept + 2) * channels);
        let share = (VALUES_PER_TASK / tokens).next_multiple_of(LANES).max(16 * LANES);
        self.pool.run(channels.div_ceil(share), &|task| {
            let (first, mut token) = (task * share, 0);
            let width = share.min(channels - first);
            for leg in legs {
                // SAFETY: these channels belong to this task.
                let past = |row: usize| unsafe { begin(&states, leg, row * channels + first, width) };
                let mut past = Vec::from_iter((0..kept).map(past));
                let input = |row: usize| &x[(token + row) * channels + first..][..width];
                dispatch!(self.isa, |_s| for row in 0..leg.len {
                    // SAFETY: so do they in the output.
                    let out = unsafe { shared.part((token + row) * channels + first, width) };
                    out.copy_from_slice(&taps[(kept + 1) * channels + first..][..width]);
                    for tap in 0..=kept {
                        let seen = if row + tap < kept { &*past[row + tap] } else { input(row + tap - kept) };
                        for ((out, x), weight) in
                            out.iter_mut().zip(seen).zip(&taps[tap * channels + first..])
                        {
                            *out += x * weight;
                        }
                    }
                });
                for row in 0..kept {
                    match past.get_disjoint_mut([row, row + leg.len]) {
                        Ok([older, newer]) => older.copy_from_slice(newer),
                        Err(_) => past[row].copy_from_slice(input(row + leg.len - kept)),
                    }
                }
                token += leg.len;
            }
        });
        output
    }

    /// Takes each leg's state through its tokens, and gives their outputs.
    pub fn recurrent_scan(
        &self,
        slots: &mut StateSlots,
        legs: &[StateSegment],
        shape: Recurrence,
        update: RecurrenceInputs<&[f32]>,
    ) -> Vec<f32> {
        let (Recurrence { heads, key_heads, key_dim, value_dim, .. }, [queries, keys, values]) =
            (shape, update.qkv);
        let (strips, mut output) = (value_dim.div_ceil(STRIP), vec![0.0; values.len()]);
        let (states, shared) = (slots.shared(), SharedSlice::new(&mut output));
        self.pool.run(heads * strips, &|task| {
            let (head, first, mut token) = (task / strips, task % strips * STRIP, 0);
            let (width, [rate, bias, skip]) =
                (STRIP.min(value_dim - first), update.head_params.as_chunks().0[head]);
            for leg in legs {
                // SAFETY: this strip of this head belongs to this task.
                let state = unsafe { begin(&states, leg, task * key_dim * STRIP, key_dim * STRIP) };
                dispatch!(self.isa, |s| for token in token..token + leg.len {
                    let (own, key) =
                        (token * heads + head, (token * key_heads + shape.key_head(head)) * key_dim);
                    let (step, mut value) = (softplus(update.time_steps[own] + bias), [0.0; STRIP]);
                    value[..width].copy_from_slice(&values[own * value_dim + first..][..width]);
                    let strength = update.betas.map(|strengths| 1.0 / (1.0 + (-strengths[own]).exp()));
                    let factors = Factors { decay: (rate * step).exp(), step, strength, skip };
                    advance(
                        s,
                        bytemuck::cast_slice_mut(state),
                        [&queries[key..][..key_dim], &keys[key..][..key_dim]],
                        &mut value,
                        factors,
                    );
                    // SAFETY: so does it in the output.
                    unsafe { shared.part(own * value_dim + first, width) }.copy_from_slice(&value[..width]);
                });
                token += leg.len;
            }
        });
        output
    }
}

fn softplus(x: f32) -> f32 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}

struct Factors {
    decay: f32,
    step: f32,
    strength: Option<f32>,
    skip: f32,
}

/// One token, whose values are replaced by its outputs.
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
    if factors.strength.is_some() {
        for (row, &key) in state.iter().zip(key) {
            for at in 0..VECTORS {
                updates[at] = s.mul_add(s.load(&row[at]), s.splat(key), updates[at]);
            }
        }
    }
    for at in 0..VECTORS {
        let missing = s.sub(s.load(&values[at]), s.mul(updates[at], decay));
        updates[at] = s.mul(missing, s.splat(factors.strength.unwrap_or(factors.step)));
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
