//! One quantization block with its fields unpacked, and how it is read from and written to a file's bytes.

use half::f16;

use super::{BlockFormat, Codebook, Codes, GroupScales, MAX_BLOCK, MAX_GROUPS};
use crate::DType;

/// A block of any format, with a byte for each code.
///
/// A weight is `scale × group_scale × (level − zero) − min_scale × group_min`. Formats with short blocks use
/// the start of each array.
#[derive(Clone)]
#[expect(missing_docs, reason = "the formula explains them")]
pub struct QuantBlock {
    pub scale: f16,
    /// MXFP4's scale, which is `2^(exponent − 128)` and may be beyond the range of an F16.
    pub(crate) exponent: u8,
    pub min_scale: f16,
    pub group_scales: [i8; MAX_GROUPS],
    pub group_mins: [i8; MAX_GROUPS],
    pub codes: [u8; MAX_BLOCK],
}

impl Default for QuantBlock {
    fn default() -> Self {
        Self::new()
    }
}

impl QuantBlock {
    pub(crate) fn new() -> Self {
        Self {
            scale: f16::ZERO,
            exponent: 0,
            min_scale: f16::ZERO,
            group_scales: [1; MAX_GROUPS],
            group_mins: [-1; MAX_GROUPS],
            codes: [0; MAX_BLOCK],
        }
    }

    /// Reads a stored block of `dtype`, transcoding it to `Q` if it is not stored that way.
    #[inline(always)]
    pub(crate) fn read_as<Q: BlockFormat>(&mut self, dtype: DType, bytes: &[u8]) {
        match dtype.transcoder().filter(|_| Q::SCHEME.has_codebook()) {
            Some((_, transcode)) => transcode(bytes, self),
            None => self.read::<Q>(bytes),
        }
    }

    /// Reads a block that is stored as `Q`'s scheme says.
    #[inline(always)]
    pub(crate) fn read<Q: BlockFormat>(&mut self, bytes: &[u8]) {
        let q = Q::SCHEME;
        let bytes = &bytes[..q.bytes];
        match q.codes {
            Codes::Fp4 => self.exponent = bytes[q.scale_at],
            _ => self.scale = f16::from_le_bytes([bytes[q.scale_at], bytes[q.scale_at + 1]]),
        }
        if let Some(at) = q.min_scale_at {
            self.min_scale = f16::from_le_bytes([bytes[at], bytes[at + 1]]);
        }
        let (codes, low) = (&mut self.codes[..q.block], q.planes[0]);
        match q.codes {
            Codes::Digits(parts) => extract_digits(bytes, parts, codes),
            _ => extract_bits(&bytes[low.at..], low.bits, low.span, codes, 0),
        }
        if let Some(high) = q.planes.get(1) {
            extract_bits(&bytes[high.at..], high.bits, high.span, codes, low.bits);
        }

        let scales: &mut [u8; MAX_GROUPS] = bytemuck::cast_mut(&mut self.group_scales);
        let mins: &mut [u8; MAX_GROUPS] = bytemuck::cast_mut(&mut self.group_mins);
        match q.group_scales {
            GroupScales::None => {}
            GroupScales::Bytes { at } => scales[..q.groups()].copy_from_slice(&bytes[at..][..q.groups()]),
            GroupScales::Nibbles { at } => {
                for (group, byte) in bytes[at..at + MAX_GROUPS].iter().enumerate() {
                    (scales[group], mins[group]) = (byte & 15, byte >> 4);
                }
            }
            GroupScales::SixBit { at } => {
                extract_bits(&bytes[at..], 4, 8, scales, 0);
                extract_bits(&bytes[at + 8..], 2, 4, scales, 4);
                *scales = scales.map(|scale| scale.wrapping_sub(32));
            }
            GroupScales::SixBitPairs { at } => {
                let mut shared = [0; MAX_GROUPS / 2];
                extract_bits(&bytes[at + 2..], 4, 1, &mut shared, 0);
                extract_bits(&bytes[at..], 2, 1, &mut shared, 4);
                *scales = std::array::from_fn(|group| shared[group / 2].wrapping_sub(32));
            }
            GroupScales::SixBitWithMins { at } => {
                for i in 0..4 {
                    let (scale, min, nibbles) = (bytes[at + i], bytes[at + 4 + i], bytes[at + 8 + i]);
                    (scales[i], mins[i]) = (scale & 63, min & 63);
                    scales[i + 4] = (nibbles & 15) | (scale >> 6 << 4);
                    mins[i + 4] = (nibbles >> 4) | (min >> 6 << 4);
                }
            }
        }
    }

    #[inline(always)]
    pub(crate) fn write<Q: BlockFormat>(&self, bytes: &mut [u8]) {
        let q = Q::SCHEME;
        match q.codes {
            Codes::Fp4 => bytes[q.scale_at] = self.exponent,
            _ => bytes[q.scale_at..][..2].copy_from_slice(&self.scale.to_le_bytes()),
        }
        if let Some(at) = q.min_scale_at {
            bytes[at..][..2].copy_from_slice(&self.min_scale.to_le_bytes());
        }
        let (codes, low) = (&self.codes[..q.block], q.planes[0]);
        match q.codes {
            Codes::Digits(parts) => insert_digits(codes, parts, bytes),
            _ => insert_bits(codes, 0, &mut bytes[low.at..], low.bits, low.span),
        }
        if let Some(high) = q.planes.get(1) {
            insert_bits(codes, low.bits, &mut bytes[high.at..], high.bits, high.span);
        }

        let scales: [u8; MAX_GROUPS] = bytemuck::cast(self.group_scales);
        let mins: [u8; MAX_GROUPS] = bytemuck::cast(self.group_mins);
        match q.group_scales {
            GroupScales::None => {}
            GroupScales::Bytes { at } => bytes[at..][..q.groups()].copy_from_slice(&scales[..q.groups()]),
            GroupScales::Nibbles { at } => {
                for group in 0..MAX_GROUPS {
                    bytes[at + group] = scales[group] | (mins[group] << 4);
                }
            }
            GroupScales::SixBit { at } => {
                let scales = scales.map(|scale| scale.wrapping_add(32));
                insert_bits(&scales, 0, &mut bytes[at..], 4, 8);
                insert_bits(&scales, 4, &mut bytes[at + 8..], 2, 4);
            }
            GroupScales::SixBitPairs { .. } => unreachable!("no quantizer writes IQ4_XS"),
            GroupScales::SixBitWithMins { at } => {
                for i in 0..4 {
                    bytes[at + i] = scales[i] | (scales[i + 4] >> 4 << 6);
                    bytes[at + 4 + i] = mins[i] | (mins[i + 4] >> 4 << 6);
                    bytes[at + 8 + i] = (scales[i + 4] & 15) | (mins[i + 4] << 4);
                }
            }
        }
    }

    /// The block's scale, with no rounding.
    pub(crate) fn step<Q: BlockFormat>(&self) -> f32 {
        match (Q::SCHEME.codes, u32::from(self.exponent)) {
            (Codes::Fp4, subnormal @ 0..2) => f32::from_bits(1 << (21 + subnormal)),
            (Codes::Fp4, exponent) => f32::from_bits((exponent - 1) << 23),
            _ => self.scale.to_f32(),
        }
    }

    /// Replaces the codes of the sign and FP4 formats with their levels, and their scale with an F16, so that
    /// a reader needs no special case for them.
    pub(crate) fn simplify<Q: BlockFormat>(&mut self) {
        if matches!(Q::SCHEME.codes, Codes::Signs | Codes::Fp4) {
            self.scale = f16::from_f32(self.step::<Q>());
            for code in &mut self.codes[..Q::SCHEME.block] {
                *code = Q::SCHEME.level(*code);
            }
        }
    }

    /// Dequantizes the block.
    pub(crate) fn expand<Q: BlockFormat>(&self, codebook: Codebook, values: &mut [f32]) {
        let q = Q::SCHEME;
        let groups = values.chunks_exact_mut(q.group).zip(self.codes.chunks_exact(q.group));
        for (group, (values, codes)) in groups.enumerate() {
            let step = self.step::<Q>() * f32::from(self.group_scales[group]);
            let min = self.min_scale.to_f32() * f32::from(self.group_mins[group]);
            for (value, &code) in values.iter_mut().zip(codes) {
                let scaled = step
                    * if q.has_codebook() {
                        codebook.value(code)
                    } else if q.has_float_codes() {
                        super::fp8::level(code)
                    } else {
                        f32::from(q.level(code).wrapping_sub(q.zero) as i8)
                    };
                *value = if q.has_min() { scaled - min } else { scaled };
            }
        }
    }
}

/// Reads `byte / 256` as a fraction in base 3, and returns its digit number `place` after the point.
#[inline(always)]
pub(crate) fn digit_of(byte: u8, place: usize) -> u8 {
    ((u16::from(byte.wrapping_mul([1, 3, 9, 27, 81][place])) * 3) >> 8) as u8
}

/// The byte from which [`digit_of`] reads these five digits.
#[inline(always)]
fn digits_to_byte(digits: [u8; 5]) -> u8 {
    (digits.iter().fold(0, |number, &digit| 3 * number + u32::from(digit.min(2))) << 8).div_ceil(243) as u8
}

/// Reads codes that are stored in base 3. Neighbouring codes are in neighbouring bytes, at the same place.
#[inline(always)]
fn extract_digits(mut bytes: &[u8], parts: &[(usize, usize)], mut codes: &mut [u8]) {
    for &(len, places) in parts {
        for place in 0..places {
            for at in 0..len {
                codes[place * len + at] = digit_of(bytes[at], place);
            }
        }
        (bytes, codes) = (&bytes[len..], &mut codes[len * places..]);
    }
}

fn insert_digits(mut codes: &[u8], parts: &[(usize, usize)], mut bytes: &mut [u8]) {
    for &(len, places) in parts {
        for at in 0..len {
            let digit = |place| if place < places { codes[place * len + at] } else { 0 };
            bytes[at] = digits_to_byte(std::array::from_fn(digit));
        }
        (bytes, codes) = (&mut bytes[len..], &codes[len * places..]);
    }
}

/// Reads a [`Plane`](super::Plane) into the bits of `codes` from `shift` up, keeping those below.
#[inline(always)]
pub(crate) fn extract_bits(plane: &[u8], bits: usize, span: usize, codes: &mut [u8], shift: usize) {
    let (fields, mask) = (8 / bits, u8::MAX >> (8 - bits));
    if (bits, span, shift) == (2, 1, 0) {
        // The compiler vectorizes this form, and not the general one.
        for (quad, &byte) in codes.as_chunks_mut().0.iter_mut().zip(plane) {
            let halves = u32::from(byte) | u32::from(byte) << 12;
            *quad = ((halves | halves << 6) & 0x0303_0303).to_le_bytes();
        }
        return;
    }
    for chunk in 0..codes.len() / (span * fields) {
        let bytes = &plane[chunk * span..][..span];
        for field in 0..fields {
            let codes = &mut codes[(chunk * fields + field) * span..][..span];
            for i in 0..span {
                let below = if shift == 0 { 0 } else { codes[i] };
                codes[i] = below | ((bytes[i] >> (field * bits) & mask) << shift);
            }
        }
    }
}

/// Writes the bits of `codes` from `shift` up as a [`Plane`](super::Plane).
#[inline(always)]
fn insert_bits(codes: &[u8], shift: usize, plane: &mut [u8], bits: usize, span: usize) {
    // Works on four bytes at a time where the span allows, since the compiler does not vectorize short spans
    // of single bytes.
    let width = if span.is_multiple_of(4) { 4 } else { 1 };
    let (fields, mask) = (8 / bits, u32::from_le_bytes([u8::MAX >> (8 - bits); 4]));
    for chunk in 0..codes.len() / (span * fields) {
        for at in (0..span / width).map(|index| index * width) {
            let mut word = 0;
            for field in 0..fields {
                let mut bytes = [0; 4];
                bytes[..width].copy_from_slice(&codes[(chunk * fields + field) * span + at..][..width]);
                word |= (u32::from_le_bytes(bytes) >> shift & mask) << (field * bits);
            }
            plane[chunk * span + at..][..width].copy_from_slice(&word.to_le_bytes()[..width]);
        }
    }
}
