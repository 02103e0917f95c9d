//! Rewrites the blocks of ggml's IQ formats and of NVFP4 as codebook formats, as they are read.
//!
//! An IQ block stores indices of points in a lattice, which ggml calls a grid, and each point gives four or
//! eight weights. Writing out each weight's own code takes more memory, but lets the integer matmul run these
//! formats with no kernel of their own.

use half::f16;

use super::{Iq4Xs, QuantBlock, extract_bits, widen_e4m3};
use crate::DType;

/// ggml's lattices, one after another. A point is 16 bits: eight magnitudes of two bits, or four of four
/// bits.
static LATTICES: &[u8; 2 * 4608] = include_bytes!("lattices.bin");

#[derive(Clone, Copy)]
struct Lattice {
    /// The index of its first point in [`LATTICES`].
    start: usize,
    /// The number of weights in a point.
    point_len: usize,
    /// The bit of a transcoded code that holds its sign.
    sign_bit: usize,
}

const IQ2_XXS: Lattice = Lattice { start: 0, point_len: 8, sign_bit: 2 };
const IQ2_XS: Lattice = Lattice { start: 256, point_len: 8, sign_bit: 2 };
const IQ2_S: Lattice = Lattice { start: 768, point_len: 8, sign_bit: 2 };
const IQ3_XXS: Lattice = Lattice { start: 1792, point_len: 4, sign_bit: 3 };
const IQ3_S: Lattice = Lattice { start: 2048, point_len: 4, sign_bit: 3 };
const IQ1: Lattice = Lattice { start: 2560, point_len: 8, sign_bit: 2 };

type Transcoder = fn(&[u8], &mut QuantBlock);

impl DType {
    /// For a transcoded type, the size of a stored block and the function that reads one.
    pub(crate) fn transcoder(self) -> Option<(usize, Transcoder)> {
        Some(match self {
            Self::IQ1_S => (50, iq1_s),
            Self::IQ1_M => (56, iq1_m),
            Self::IQ2_XXS => (66, iq2_xxs),
            Self::IQ2_XS => (74, iq2_xs),
            Self::IQ2_S => (82, iq2_s),
            Self::IQ3_XXS => (98, iq3_xxs),
            Self::IQ3_S => (110, iq3_s),
            Self::IQ4_XS => (136, iq4_xs),
            Self::NVFP4 => (36, nvfp4),
            _ => return None,
        })
    }
}

/// Field number `index` of some little-endian fields of `bits` bits.
#[inline(always)]
fn field(bytes: &[u8], bits: usize, index: usize) -> usize {
    let (first, last) = (index * bits / 8, ((index + 1) * bits - 1) / 8);
    (bytes[first..=last].iter().rfold(0, |word, &byte| word << 8 | usize::from(byte)) >> (index * bits % 8))
        & ((1 << bits) - 1)
}

/// Adds an eighth sign bit to seven, such that the number of negative weights is even.
fn with_parity(signs: usize) -> usize {
    signs | (signs.count_ones() as usize % 2) << 7
}

/// Fills a block from lattice points. `scale_bits` is the block's F16 scale, `group_scale` gives each group's
/// stored scale, and `point` gives each point's index and sign bits.
#[inline(always)]
fn fill(
    block: &mut QuantBlock,
    scale_bits: usize,
    Lattice { start, point_len, sign_bit }: Lattice,
    group_scale: impl Fn(usize) -> usize,
    point: impl Fn(usize) -> (usize, usize),
) {
    block.scale = f16::from_bits(scale_bits as u16);
    block.group_scales = std::array::from_fn(|group| 2 * group_scale(group) as i8 + 1);
    for (at, codes) in block.codes.chunks_exact_mut(point_len).enumerate() {
        let (index, signs) = point(at);
        let (magnitudes, width) = (field(LATTICES, 16, start + index), 16 / point_len);
        for (weight, code) in codes.iter_mut().enumerate() {
            *code = (magnitudes >> (weight * width) & ((1 << width) - 1) | (signs >> weight & 1) << sign_bit)
                as u8;
        }
    }
}

fn iq2_xxs(bytes: &[u8], block: &mut QuantBlock) {
    let run = |run: usize| &bytes[2 + 8 * run..];
    let point = |at: usize| (run(at / 4)[at % 4].into(), with_parity(field(&run(at / 4)[4..], 7, at % 4)));
    fill(block, field(bytes, 16, 0), IQ2_XXS, |group| field(run(group / 2), 4, 15), point);
}

fn iq2_xs(bytes: &[u8], block: &mut QuantBlock) {
    let point = |at| (field(&bytes[2..], 16, at) % 512, with_parity(field(&bytes[2..], 16, at) / 512));
    fill(block, field(bytes, 16, 0), IQ2_XS, |group| field(&bytes[66..], 4, group), point);
}

fn iq2_s(bytes: &[u8], block: &mut QuantBlock) {
    let point =
        |at: usize| (usize::from(bytes[2 + at]) | field(&bytes[66..], 2, at) << 8, bytes[34 + at].into());
    fill(block, field(bytes, 16, 0), IQ2_S, |group| field(&bytes[74..], 4, group), point);
}

fn iq3_xxs(bytes: &[u8], block: &mut QuantBlock) {
    let run = |run: usize| &bytes[66 + 4 * run..];
    let point =
        |at: usize| (bytes[2 + at].into(), with_parity(field(run(at / 8), 7, at / 2 % 4)) >> (at % 2 * 4));
    fill(block, field(bytes, 16, 0), IQ3_XXS, |group| field(run(group / 2), 4, 7), point);
}

fn iq3_s(bytes: &[u8], block: &mut QuantBlock) {
    let point = |at: usize| {
        (usize::from(bytes[2 + at]) | field(&bytes[66..], 1, at) << 8, field(&bytes[74..], 4, at))
    };
    fill(block, field(bytes, 16, 0), IQ3_S, |group| field(&bytes[106..], 4, group / 2), point);
}

/// In IQ1_S and IQ1_M, the sign bit is that of the delta of 1/8 that is added to all of a point's weights.
fn iq1_s(bytes: &[u8], block: &mut QuantBlock) {
    let run = |run: usize| &bytes[34 + 2 * run..];
    let point = |at: usize| {
        (usize::from(bytes[2 + at]) | field(run(at / 4), 3, at % 4) << 8, 255 * field(run(at / 4), 1, 15))
    };
    fill(block, field(bytes, 16, 0), IQ1, |group| field(run(group / 2), 3, 4), point);
}

fn iq1_m(bytes: &[u8], block: &mut QuantBlock) {
    let high = |at| field(&bytes[32..], 4, at);
    let scales = &bytes[48..];
    let scale = (0..4).map(|word| field(scales, 4, 4 * word + 3) << (4 * word)).sum();
    let point = |at: usize| (usize::from(bytes[at]) | (high(at) % 8) << 8, 255 * (high(at) / 8));
    fill(block, scale, IQ1, |group| field(&scales[group / 4 * 2..], 3, group % 4), point);
}

fn iq4_xs(bytes: &[u8], block: &mut QuantBlock) {
    block.read::<Iq4Xs>(bytes);
}

fn nvfp4_scale(byte: u8) -> f32 {
    if byte == 0x7f {
        0.0
    } else if byte == 0xff {
        480.0
    } else {
        widen_e4m3(byte & 0x7f)
    }
}

/// The four FP8 scales become integer multiples of one power of two, which rounds any scale that is under an
/// eighth of the largest.
fn nvfp4(bytes: &[u8], block: &mut QuantBlock) {
    let scales = [0, 1, 2, 3].map(|group| nvfp4_scale(bytes[group]));
    let last_place = |scale: f32| f32::from_bits(scale.max(1.0 / 64.0).to_bits() & 0x7f80_0000) / 8.0;
    let places = scales.map(last_place);
    let step = places.into_iter().fold(f32::MAX, f32::min).max(places.into_iter().fold(0.0, f32::max) / 8.0);
    block.scale = f16::from_f32(step);
    block.group_scales[..4].copy_from_slice(&scales.map(|scale| (scale / step).round() as i8));
    extract_bits(&bytes[4..], 4, 8, &mut block.codes[..64], 0);
}

/// Dequantizes NVFP4 exactly, without the rounding of its scales that transcoding does.
pub(crate) fn decode_nvfp4(bytes: &[u8], values: &mut [f32]) {
    let mut codes = [0; 64];
    let codebook = DType::NVFP4.codebook();
    for (bytes, values) in bytes.chunks_exact(36).zip(values.chunks_exact_mut(64)) {
        extract_bits(&bytes[4..], 4, 8, &mut codes, 0);
        for (at, value) in values.iter_mut().enumerate() {
            *value = nvfp4_scale(bytes[at / 16]) * codebook.value(codes[at]);
        }
    }
}
