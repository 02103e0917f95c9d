//! The matmul for decoding on integer dot products, which multiply four bytes by four in one instruction.
//!
//! The weights' codes are never dequantized. An earlier kernel quantizes the activations to bytes, with a scale
//! for each *run* of 16 columns, which is what one lane has of a chunk.

use cubecl::prelude::*;
use cubecl::server::Handle;
use hanzo_engine_cpu::{Activation, DType};

use super::format::{BYTE_ZERO, CHUNK, Format};
use super::matmul::InputActivation;
use super::portable::{TEAMS, store_sums};
use super::rounding::{RoundedInputs, input_value};
use super::task::Task;
use super::unpack::{MatmulShape, codes_of, factors_of, load};
use crate::Gpu;
use crate::floats::Words;
use crate::launch::{arg, cubes, units, words};
use crate::ptx::LANES;

type Pair = Vector<f32, Const<2>>;

const RUN: usize = 16;
const UNITS: usize = 64;

/// Whether a type's weights are integers times a scale.
pub(super) fn supports(format: Format) -> bool {
    format.scale_words > 0 && format.dtype != DType::F8E4M3
}

impl Gpu {
    /// Applies any activation, and quantizes the result. Each run has two `scales`: its scale, and its sum.
    pub(super) fn quantize_inputs(
        &self,
        x: &Handle,
        input_activation: InputActivation,
        columns: usize,
    ) -> RoundedInputs {
        let runs = words(x) / columns * columns.next_multiple_of(CHUNK) / RUN;
        let values = self.empty(runs * RUN / 4);
        let scales = self.empty(2 * runs);
        let (activation, factors) = input_activation.unzip();
        // SAFETY: `launch_matmul`, the only caller, showed that `x` and any factors are whole rows of
        // `columns`, and the kernel reads no column beyond those. `values` and `scales` have room for `runs`
        // runs, and only units below `runs` run, each writing its own.
        unsafe {
            quantize_inputs::launch_unchecked(
                &self.client,
                cubes(runs.div_ceil(UNITS)),
                units(UNITS),
                arg(x),
                arg(factors.flatten().unwrap_or(x)),
                arg(&values),
                arg(&scales),
                runs,
                columns,
                activation,
                factors.flatten().is_some(),
            )
        };
        RoundedInputs { values, scales }
    }
}

/// A unit quantizes one run. The bytes of a word are its columns 0, 2, 1 and 3, as [`quad_of`] has them.
#[cube(launch_unchecked)]
fn quantize_inputs(
    x: &[f32],
    factors: &[f32],
    out: &mut [Words],
    scales: &mut [Pair],
    runs: usize,
    columns: usize,
    #[comptime] activation: Option<Activation>,
    #[comptime] is_gated: bool,
) {
    let run = CUBE_POS * UNITS + UNIT_POS as usize;
    if run < runs {
        let runs_per_token = columns.div_ceil(CHUNK) * (CHUNK / RUN);
        let mut values = Array::<f32>::new(RUN);
        // Magnitudes are compared by their bits, so that a NaN wins and reaches the output through the scale.
        let mut largest = 0u32;
        #[unroll]
        for index in 0..RUN {
            let column = run % runs_per_token * RUN + index;
            values[index] =
                input_value(x, factors, run / runs_per_token, column, columns, activation, is_gated);
            largest = max(largest, u32::reinterpret(values[index]) & 0x7fff_ffff_u32);
        }
        let scale = f32::reinterpret(largest) / 127.0;
        let inverse = 1.0 / max(scale, 1e-35);
        let mut packed = Words::new(0u32);
        let mut sum = 0i32;
        #[unroll]
        for quad in 0..4usize {
            let mut word = 0u32;
            #[unroll]
            for byte in 0..4usize {
                let level =
                    i32::cast_from((values[comptime![4 * quad + [0, 2, 1, 3][byte]]] * inverse).round());
                sum += level;
                word |= (u32::reinterpret(level) & 255) << comptime![8 * byte as u32];
            }
            packed.insert(quad, word);
        }
        out[run] = packed;
        scales[run] = pair(scale, scale * f32::cast_from(sum));
    }
}

#[cube]
fn pair(first: f32, second: f32) -> Pair {
    let mut pair = Pair::new(first);
    pair.insert(1usize, second);
    pair
}

/// Four codes of row `g + 8 × half` as signed bytes: columns 0, 2, 1 and 3 of the lane's quad number `quad`.
#[cube]
fn quad_of(
    registers: &Array<u32>,
    #[comptime] quad: usize,
    #[comptime] half: usize,
    #[comptime] format: Format,
) -> i32 {
    let codes = if comptime![format.bits == 4 && format.codebook.is_none()] {
        (registers[quad] >> comptime![4 * half as u32]) & 0x0f0f_0f0f_u32
    } else {
        codes_of(registers, 0usize, comptime![4 * quad + half], format)
            | (codes_of(registers, 0usize, comptime![4 * quad + 2 + half], format) << 8)
    };
    i32::reinterpret(if comptime![format.zero == BYTE_ZERO] { codes ^ 0x8080_8080_u32 } else { codes })
}

/// A cube streams one tile past `batch` tokens, and its teams take the chunks in turn.
#[cube(launch_unchecked)]
pub(super) fn integer_dot_matmul(
    codes: &[Words],
    extras: &[u32],
    biases: &[f32],
    x: &[Words],
    scales: &[Pair],
    jobs: &[u32],
    out: &mut [f32],
    shape: MatmulShape,
    #[comptime] format: Format,
    #[comptime] batch: usize,
) {
    let task = Task::new(jobs, shape, 1usize, batch);
    let tile = task.weights_tile(shape, 0usize);
    let lane = UNIT_POS as usize % LANES;
    let mut sums = Array::<f32>::new(2 * batch);
    let mut first_chunks = Array::<usize>::new(batch);
    #[unroll]
    for token in 0..batch {
        sums[2 * token] = 0.0;
        sums[2 * token + 1] = 0.0;
        first_chunks[token] = 0;
        if task.chunks > 0 {
            first_chunks[token] = task.input_row(jobs, shape, token) * shape.chunks;
        }
    }
    for chunk in range_stepped(UNIT_POS as usize / LANES, task.chunks, TEAMS) {
        let mut registers = Array::<u32>::new(comptime![format.registers()]);
        load(codes, extras, shape.chunks, tile, chunk, lane, &mut registers, 0usize, format);
        let mut quads = Array::<i32>::new(8usize);
        let mut factors = Array::<Pair>::new(2usize);
        #[unroll]
        for half in 0..2usize {
            #[unroll]
            for quad in 0..4usize {
                quads[4 * half + quad] = quad_of(&registers, quad, half, format);
            }
            let (scale, minimum) = factors_of(&registers, lane, half, format);
            // `quad_of` has already taken a zero point of `BYTE_ZERO` off.
            factors[half] = pair(scale, minimum - scale * comptime![(format.zero % BYTE_ZERO) as f32]);
        }
        #[unroll]
        for token in 0..batch {
            let run = (first_chunks[token] + chunk) * (CHUNK / RUN) + lane % 4;
            let inputs = x[run];
            let scale_and_sum = scales[run];
            #[unroll]
            for half in 0..2usize {
                let mut dot = 0i32;
                #[unroll]
                for quad in 0..4usize {
                    dot = dp4a(quads[4 * half + quad], i32::reinterpret(inputs.extract(quad)), dot);
                }
                let terms = factors[half] * scale_and_sum;
                sums[2 * token + half] += terms.extract(0usize) * f32::cast_from(dot) + terms.extract(1usize);
            }
        }
    }
    store_sums(biases, jobs, out, shape, task, &sums, batch);
}
