//! Sixteen-lane vectors. Kernels are written once against [`Simd`] and compiled for each instruction set.
//!
//! Everything between [`dispatch!`] and a vector operation must be `#[inline(always)]`, or it is
//! compiled without the instruction set. That is why kernels use index loops and no closures.

#[cfg(target_arch = "x86_64")]
pub(crate) mod avx2;
#[cfg(target_arch = "x86_64")]
pub(crate) mod avx512;
#[cfg(target_arch = "aarch64")]
pub(crate) mod neon;
pub(crate) mod portable;

use bytemuck::{Pod, cast};
use half::f16;

pub(crate) const LANES: usize = 16;

/// The last signed byte of the first third of them, and of the second.
const THIRDS: [i8; 2] = [-43, 42];

/// The contents of an integer vector.
pub(crate) type Words = [u32; LANES];

/// An instruction set that this processor is known to have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Isa(pub(crate) Level);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Level {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2),
    #[cfg(target_arch = "x86_64")]
    AvxVnni(avx2::Avx2<true>),
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512),
    #[cfg(target_arch = "aarch64")]
    Neon(neon::Neon),
}

impl Isa {
    /// The sets that this processor can run. The last is the default.
    pub fn available() -> Vec<Self> {
        let levels = [
            Some(Level::Portable),
            #[cfg(target_arch = "x86_64")]
            avx2::Avx2::detect().map(Level::Avx2),
            #[cfg(target_arch = "x86_64")]
            avx2::Avx2::detect().map(Level::AvxVnni),
            #[cfg(target_arch = "x86_64")]
            avx512::Avx512::detect().map(Level::Avx512),
            #[cfg(target_arch = "aarch64")]
            neon::Neon::detect().map(Level::Neon),
        ];
        levels.into_iter().flatten().map(Self).collect()
    }

    /// The fastest set that this processor can run.
    pub fn best() -> Self {
        Self::available().pop().unwrap_or(Self(Level::Portable))
    }

    /// The same set with the processor's BF16 products, if it has them. Those round their inputs to BF16.
    pub fn with_bf16_dot(self) -> Option<Self> {
        #[cfg(target_arch = "x86_64")]
        if let Level::Avx512(s) = self.0 {
            return s.with_bf16().map(|s| Self(Level::Avx512(s)));
        }
        None
    }

    /// A short lowercase name.
    pub fn name(self) -> &'static str {
        match self.0 {
            Level::Portable => "portable",
            #[cfg(target_arch = "x86_64")]
            Level::Avx2(_) => "avx2",
            #[cfg(target_arch = "x86_64")]
            Level::AvxVnni(_) => "avxvnni",
            #[cfg(target_arch = "x86_64")]
            Level::Avx512(s) if s.dots_bf16() => "avx512bf16",
            #[cfg(target_arch = "x86_64")]
            Level::Avx512(_) => "avx512",
            #[cfg(target_arch = "aarch64")]
            Level::Neon(_) => "neon",
        }
    }
}

/// Evaluates the body with `$s` bound to the instruction set's [`Simd`] value, which it must enable.
macro_rules! select {
    ($isa:expr, |$s:ident| $body:expr) => {
        match $isa.0 {
            $crate::simd::Level::Portable => {
                let $s = $crate::simd::portable::Portable;
                $body
            }
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Level::Avx2($s) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Level::AvxVnni($s) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Level::Avx512($s) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::simd::Level::Neon($s) => $body,
        }
    };
}
pub(crate) use select;

/// Evaluates the body in a function of its own, compiled for the instruction set of `$s`.
macro_rules! enable {
    ($s:expr, $body:expr) => {
        $crate::simd::Simd::enable(
            $s,
            #[inline(always)]
            || $body,
        )
    };
}
pub(crate) use enable;

/// Selects an instruction set and enables it.
macro_rules! dispatch {
    ($isa:expr, |$s:ident| $body:expr) => {
        $crate::simd::select!($isa, |$s| $crate::simd::enable!($s, $body))
    };
}
pub(crate) use dispatch;

/// Defines methods whose only unsafety is that they need the instruction set.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! operations {
    ($(fn $name:ident($($arg:ident: $type:ty),*) -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($arg: $type),*) -> $result {
            // SAFETY: `self` comes only from `detect`, which saw the instructions. None dereferences a pointer.
            unsafe { $body }
        }
    )*};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use operations;

/// Repeats the body for `$i` in `0..$count` (at most 8), so that `$i` is a constant in each copy.
macro_rules! unroll {
    ($i:ident < $count:expr => $body:block) => {
        $crate::simd::unroll!(@each $i, $count, $body, 0 1 2 3 4 5 6 7)
    };
    (@each $i:ident, $count:expr, $body:block, $($n:literal)*) => {$(
        if const { $n < $count } {
            let $i: usize = $n;
            $body
        }
    )*};
}
pub(crate) use unroll;

/// Vector operations. A value of an implementing type proves that the processor has them.
///
/// An `Int` is sixteen 32-bit lanes, each of which can also be read as two halves or four bytes.
pub(crate) trait Simd: Copy + Sync {
    type Float: Pod;
    type Int: Pod;
    /// How many vectors fit in the registers.
    const REGISTERS: usize;
    /// Whether [`dot_bytes`](Self::dot_bytes) sums a lane's four products into 32 bits. Otherwise each
    /// half sums its two, which must fit in 16.
    const DOTS_QUADS: bool;
    /// Whether `dot_bytes` reads its first operand as signed too. Codes below 128 are the same either way.
    const SIGNED_CODES: bool = false;

    /// Calls `body` from a function that is compiled for this instruction set.
    fn enable<R>(self, body: impl FnOnce() -> R) -> R;
    /// Hints that the cache line at `address` will be read. Any address is allowed.
    fn prefetch(self, address: *const u8);

    fn splat(self, value: f32) -> Self::Float;
    fn load_f16(self, values: &[f16; LANES]) -> Self::Float;
    fn store_f16(self, v: Self::Float) -> [f16; LANES];
    fn add(self, a: Self::Float, b: Self::Float) -> Self::Float;
    fn sub(self, a: Self::Float, b: Self::Float) -> Self::Float;
    fn mul(self, a: Self::Float, b: Self::Float) -> Self::Float;
    fn div(self, a: Self::Float, b: Self::Float) -> Self::Float;
    /// `a * b + c`.
    fn mul_add(self, a: Self::Float, b: Self::Float, c: Self::Float) -> Self::Float;
    /// Gives `b` if either is NaN.
    fn max(self, a: Self::Float, b: Self::Float) -> Self::Float;
    /// Gives `b` if either is NaN.
    fn min(self, a: Self::Float, b: Self::Float) -> Self::Float;
    /// To the nearest integer, ties to even. Unspecified beyond 2^22.
    fn round(self, v: Self::Float) -> Self::Int;
    fn convert(self, v: Self::Int) -> Self::Float;

    fn splat_int(self, word: u32) -> Self::Int;
    fn and(self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn xor(self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn shift_left(self, v: Self::Int, bits: usize) -> Self::Int;
    fn shift_right(self, v: Self::Int, bits: usize) -> Self::Int;
    fn shift_right_signed(self, v: Self::Int, bits: usize) -> Self::Int;
    fn add_int(self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn mul_int(self, a: Self::Int, b: Self::Int) -> Self::Int;
    /// Multiplies bytes, and sums neighbouring products as [`DOTS_QUADS`](Self::DOTS_QUADS) says.
    fn dot_bytes(self, unsigned: Self::Int, signed: Self::Int) -> Self::Int;
    /// Adds `dot_bytes` to sums of the same width, wrapping.
    fn add_dot_bytes(self, sum: Self::Int, unsigned: Self::Int, signed: Self::Int) -> Self::Int;
    /// Each lane is the dot product of its two pairs of signed halves.
    fn dot_halves(self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn add_dot_halves(self, sum: Self::Int, a: Self::Int, b: Self::Int) -> Self::Int;
    /// Sign-extends byte `which` (0 or 1) of each half over that half.
    fn extend_byte(self, v: Self::Int, which: usize) -> Self::Int;
    /// Copies half `which` (0 or 1) of each lane to both halves.
    fn repeat_half(self, v: Self::Int, which: usize) -> Self::Int;
    /// Replaces each byte, which is below 16, with that entry of the table.
    fn look_up(self, table: [u8; 16], v: Self::Int) -> Self::Int;
    /// Multiplies each byte by three, wrapping.
    fn triple_bytes(self, v: Self::Int) -> Self::Int;
    /// Which third of its range each signed byte is in: 0, 1 or 2.
    fn thirds(self, v: Self::Int) -> Self::Int;
    /// Signed bytes as halves.
    fn widen(self, bytes: &[i8; 2 * LANES]) -> Self::Int;
    /// Lanes, each in the range of an `i8`, as bytes.
    fn narrow(self, first: Self::Int, second: Self::Int) -> [i8; 2 * LANES];

    /// The same reference. Where registers are few, what it refers to is read again rather than kept in one.
    #[inline(always)]
    fn again<T>(self, value: &T) -> &T {
        value
    }

    /// Whether the processor multiplies pairs of BF16.
    #[inline(always)]
    fn dots_bf16(self) -> bool {
        false
    }

    /// Adds to each lane the dot product of the two pairs of BF16 that `a` and `b` hold there.
    ///
    /// # Safety
    /// [`dots_bf16`](Self::dots_bf16) must be true.
    unsafe fn add_dot_bf16(self, _sum: Self::Float, _a: Self::Float, _b: Self::Float) -> Self::Float {
        unreachable!()
    }

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> Self::Float {
        cast(*values)
    }

    #[inline(always)]
    fn store(self, v: Self::Float) -> [f32; LANES] {
        cast(v)
    }

    #[inline(always)]
    fn load_int(self, words: &Words) -> Self::Int {
        cast(*words)
    }

    #[inline(always)]
    fn store_int(self, v: Self::Int) -> Words {
        cast(v)
    }

    #[inline(always)]
    fn reinterpret(self, bits: Self::Int) -> Self::Float {
        cast(bits)
    }

    #[inline(always)]
    fn sum(self, v: Self::Float) -> f32 {
        fold_in_half(self.store(v), |a, b| a + b)
    }

    #[inline(always)]
    fn largest(self, v: Self::Float) -> f32 {
        fold_in_half(self.store(v), |a, b| if a > b { a } else { b })
    }

    /// `e^x`, within a few units in the last place. Exactly zero below -88, and capped at `e^88`.
    #[inline(always)]
    fn exp(self, x: Self::Float) -> Self::Float {
        // ln 2 in two parts, the first short enough that its products are exact.
        const LN_2: [f32; 2] = [355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32];
        let x = self.min(self.splat(88.0), self.max(self.splat(-88.0), x));
        let power = self.round(self.mul(x, self.splat(std::f32::consts::LOG2_E)));
        let whole = self.convert(power);
        let rest = self.mul_add(whole, self.splat(-LN_2[1]), self.mul_add(whole, self.splat(-LN_2[0]), x));
        let mut series = self.splat(1.0 / 720.0);
        for coefficient in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
            series = self.mul_add(series, rest, self.splat(coefficient));
        }
        self.mul(series, self.reinterpret(self.shift_left(self.add_int(power, self.splat_int(127)), 23)))
    }
}

#[inline(always)]
fn fold_in_half(mut lanes: [f32; LANES], combine: impl Fn(f32, f32) -> f32) -> f32 {
    for width in [8, 4, 2, 1] {
        for i in 0..width {
            lanes[i] = combine(lanes[i], lanes[i + width]);
        }
    }
    lanes[0]
}
