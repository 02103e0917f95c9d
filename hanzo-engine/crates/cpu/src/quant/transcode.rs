//! Reads the blocks of ggml's IQ family and of NVFP4 as codes in a table.
//!
//! An IQ block names points of a lattice. Writing out each weight's code takes more room, and lets the usual kernels run it.

use half::f16;

use super::{QuantBlock, extract_bits, widen_e4m3};
use crate::DType;

/// ggml's lattices, one after another. A point is 16 bits: eight sizes of two bits, or four of four.
static LATTICES: &[u8; 2 * 4608] = include_bytes!("lattices.bin");

/// Where a lattice starts, how many weights a point has, and which bit of a code is its sign.
#[derive(Clone, Copy)]
struct Lattice(usize, usize, usize);

const IQ2_XXS: Lattice = Lattice(0, 8, 2);
const IQ2_XS: Lattice = Lattice(256, 8, 2);
const IQ2_S: Lattice = Lattice(768, 8, 2);
const IQ3_XXS: Lattice = Lattice(1792, 4, 3);
const IQ3_S: Lattice = Lattice(2048, 4, 3);
const IQ1: Lattice = Lattice(2560, 8, 2);

type Transcoder = fn(&[u8], &mut QuantBlock);

impl DType {
    /// The size of a stored block, and what reads it.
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

/// Seven signs, and an eighth that makes the negative ones even.
fn with_parity(signs: usize) -> usize {
    signs | (signs.count_ones() as usize % 2) << 7
}

/// `scale` gives each group's stored scale, and `point` each point's index and signs.
#[inline(always)]
fn fill(
    block: &mut QuantBlock,
    bits: usize,
    Lattice(start, len, sign_bit): Lattice,
    scale: impl Fn(usize) -> usize,
    point: impl Fn(usize) -> (usize, usize),
) {
    block.scale = f16::from_bits(bits as u16);
    block.group_scales = std::array::from_fn(|group| 2 * scale(group) as i8 + 1);
    for (at, codes) in block.codes.chunks_exact_mut(len).enumerate() {
        let (index, signs) = point(at);
        let (sizes, width) = (field(LATTICES, 16, start + index), 16 / len);
        for (own, code) in codes.iter_mut().enumerate() {
            *code = (sizes >> (own * width) & ((1 << width) - 1) | (signs >> own & 1) << sign_bit) as u8;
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

/// In the one-bit formats a sign is that of the eighth that is added to all of a point's weights.
fn iq1_s(bytes: &[u8], block: &mut QuantBlock) {
    let run = |run: usize| &bytes[34 + 2 * run..];
    let point = |at: usize| {
        (usize::from(bytes[2 + at]) | field(run(at / 4), 3, at % 4) << 8, 255 * field(run(at / 4), 1, 15))
    };
    fill(block, field(bytes, 16, 0), IQ1, |group| field(run(group / 2), 3, 4), point);
}

fn iq1_m(bytes: &[u8], block: &mut QuantBlock) {
    let (high, scales) = (|at| field(&bytes[32..], 4, at), &bytes[48..]);
    let scale = (0..4).map(|word| field(scales, 4, 4 * word + 3) << (4 * word)).sum();
    let point = |at: usize| (usize::from(bytes[at]) | (high(at) % 8) << 8, 255 * (high(at) / 8));
    fill(block, scale, IQ1, |group| field(&scales[group / 4 * 2..], 3, group % 4), point);
}

fn iq4_xs(bytes: &[u8], block: &mut QuantBlock) {
    block.scale = f16::from_bits(field(bytes, 16, 0) as u16);
    block.group_scales = std::array::from_fn(|group| {
        (field(&bytes[4..], 4, group / 2) | field(&bytes[2..], 2, group / 2) << 4) as i8 - 32
    });
    extract_bits(&bytes[8..], 4, 16, &mut block.codes, 0);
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

/// The four scales become multiples of one power of two, which rounds any that is under an eighth of the largest.
fn nvfp4(bytes: &[u8], block: &mut QuantBlock) {
    let scales = [0, 1, 2, 3].map(|group| nvfp4_scale(bytes[group]));
    let last_place = |scale: f32| f32::from_bits(scale.max(1.0 / 64.0).to_bits() & 0x7f80_0000) / 8.0;
    let places = scales.map(last_place);
    let step = places.into_iter().fold(f32::MAX, f32::min).max(places.into_iter().fold(0.0, f32::max) / 8.0);
    block.scale = f16::from_f32(step);
    block.group_scales[..4].copy_from_slice(&scales.map(|scale| (scale / step).round() as i8));
    extract_bits(&bytes[4..], 4, 8, &mut block.codes[..64], 0);
}

/// With no rounding.
pub(crate) fn decode_nvfp4(bytes: &[u8], values: &mut [f32]) {
    let (mut codes, table) = ([0; 64], DType::NVFP4.codebook());
    for (bytes, values) in bytes.chunks_exact(36).zip(values.chunks_exact_mut(64)) {
        extract_bits(&bytes[4..], 4, 8, &mut codes, 0);
        for (at, value) in values.iter_mut().enumerate() {
            *value = nvfp4_scale(bytes[at / 16]) * table.value(codes[at]);
        }
    }
}
