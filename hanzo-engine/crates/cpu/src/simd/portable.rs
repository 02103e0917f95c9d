//! The fallback for any processor: a vector is a plain array, left to the compiler's vectorizer.

use std::array::from_fn;

use bytemuck::cast;
use half::f16;

use super::{LANES, Simd, THIRDS, Words};

#[derive(Clone, Copy)]
pub(crate) struct Portable;

type Floats = [f32; LANES];
type Halves = [i16; 2 * LANES];
type Bytes = [i8; 4 * LANES];

/// Whether the target has a fused multiply-add. Without one, `f32::mul_add` is a slow library call.
const HAS_FMA: bool = cfg!(any(target_arch = "aarch64", target_feature = "fma"));

macro_rules! operations {
    ($(fn $name:ident($($arg:ident: $type:ty),*) -> $result:ty $body:block)*) => {$(
        #[inline]
        fn $name(self, $($arg: $type),*) -> $result $body
    )*};
}

impl Simd for Portable {
    type Float = Floats;
    type Int = Words;
    const REGISTERS: usize = 8;
    const HAS_INT8_DOT: bool = false;

    #[inline(never)]
    fn enable<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }

    operations! {
        fn prefetch(_address: *const u8) -> () {}
        fn splat(value: f32) -> Floats { [value; LANES] }
        fn load_f16(values: &[f16; LANES]) -> Floats { values.map(widen_f16) }
        fn store_f16(v: Floats) -> [f16; LANES] { v.map(f16::from_f32) }
        fn add(a: Floats, b: Floats) -> Floats { from_fn(|i| a[i] + b[i]) }
        fn sub(a: Floats, b: Floats) -> Floats { from_fn(|i| a[i] - b[i]) }
        fn mul(a: Floats, b: Floats) -> Floats { from_fn(|i| a[i] * b[i]) }
        fn div(a: Floats, b: Floats) -> Floats { from_fn(|i| a[i] / b[i]) }
        fn max(a: Floats, b: Floats) -> Floats { from_fn(|i| if a[i] > b[i] { a[i] } else { b[i] }) }
        fn min(a: Floats, b: Floats) -> Floats { from_fn(|i| if a[i] < b[i] { a[i] } else { b[i] }) }
        fn convert(v: Words) -> Floats { v.map(|word| word as i32 as f32) }

        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats {
            from_fn(|i| if HAS_FMA { a[i].mul_add(b[i], c[i]) } else { a[i] * b[i] + c[i] })
        }

        fn round(v: Floats) -> Words {
            // Floats this large have no fraction bits, so the addition does the rounding.
            const SHIFT: f32 = (3 << 22) as f32;
            v.map(|value| (value + SHIFT).to_bits().wrapping_sub(SHIFT.to_bits()))
        }

        fn splat_int(word: u32) -> Words { [word; LANES] }
        fn and(a: Words, b: Words) -> Words { from_fn(|i| a[i] & b[i]) }
        fn xor(a: Words, b: Words) -> Words { from_fn(|i| a[i] ^ b[i]) }
        fn shift_left(v: Words, bits: usize) -> Words { v.map(|word| word << bits) }
        fn shift_right(v: Words, bits: usize) -> Words { v.map(|word| word >> bits) }
        fn add_int(a: Words, b: Words) -> Words { from_fn(|i| a[i].wrapping_add(b[i])) }
        fn mul_int(a: Words, b: Words) -> Words { from_fn(|i| a[i].wrapping_mul(b[i])) }
        fn shift_right_signed(v: Words, bits: usize) -> Words { v.map(|word| (word as i32 >> bits) as u32) }
        fn add_dot_halves(sum: Words, a: Words, b: Words) -> Words { Self.add_int(sum, Self.dot_halves(a, b)) }
        fn widen(bytes: &[i8; 2 * LANES]) -> Words { cast(bytes.map(i16::from)) }
        fn narrow(a: Words, b: Words) -> [i8; 2 * LANES] { cast::<_, [u32; 2 * LANES]>([a, b]).map(|word| word as i8) }

        fn add_dot_bytes(sum: Words, unsigned: Words, signed: Words) -> Words {
            let (a, b): (Halves, Halves) = (cast(sum), cast(Self.dot_bytes(unsigned, signed)));
            cast::<Halves, _>(from_fn(|i| a[i].wrapping_add(b[i])))
        }

        fn dot_bytes(unsigned: Words, signed: Words) -> Words {
            let (a, b): ([u16; 2 * LANES], Halves) = (cast(unsigned), cast(signed));
            cast::<Halves, _>(from_fn(|i| (a[i] & 0xff) as i16 * (b[i] << 8 >> 8) + (a[i] >> 8) as i16 * (b[i] >> 8)))
        }

        fn dot_halves(a: Words, b: Words) -> Words {
            let (a, b): (Halves, Halves) = (cast(a), cast(b));
            let product = |i: usize| i32::from(a[i]) * i32::from(b[i]);
            from_fn(|i| (product(2 * i) + product(2 * i + 1)) as u32)
        }

        fn look_up(table: [u8; 16], v: Words) -> Words { cast(cast::<_, Bytes>(v).map(|byte| table[byte as usize % 16])) }
        fn triple_bytes(v: Words) -> Words { cast(cast::<_, Bytes>(v).map(|byte| byte.wrapping_mul(3))) }
        fn thirds(v: Words) -> Words { cast(cast::<_, Bytes>(v).map(|byte| u8::from(byte > THIRDS[0]) + u8::from(byte > THIRDS[1]))) }

        fn extend_byte(v: Words, which: usize) -> Words {
            cast(cast::<_, Halves>(v).map(|half| half << (8 - 8 * which) >> 8))
        }

        fn repeat_half(v: Words, which: usize) -> Words {
            v.map(|word| (word >> (16 * which) & 0xffff) * 0x1_0001)
        }
    }
}

/// Converts F16 to F32 without branches, so that it vectorizes.
#[inline]
fn widen_f16(value: f16) -> f32 {
    const REBIAS: f32 = f32::from_bits((127 + 112) << 23);
    let bits = u32::from(value.to_bits());
    let magnitude = f32::from_bits((bits & 0x7fff) << 13) * REBIAS;
    let not_finite = if bits & 0x7c00 == 0x7c00 { 0x7f80_0000 } else { 0 };
    f32::from_bits(magnitude.to_bits() | not_finite | (bits & 0x8000) << 16)
}
