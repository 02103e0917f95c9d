//! Eight-lane vectors. Kernels are written once against [`Simd`] and compiled for each instruction set.
//!
//! Everything between [`dispatch!`] and a vector operation must be `#[inline(always)]`, or it is
//! compiled without the instruction set. That is why kernels use index loops and no closures.

#[cfg(target_arch = "x86_64")]
pub(crate) mod avx2;
pub(crate) mod portable;

use half::f16;

pub(crate) const LANES: usize = 8;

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
}

impl Isa {
    /// The sets that this processor can run, slowest first.
    pub fn available() -> Vec<Self> {
        let levels = [
            Some(Level::Portable),
            #[cfg(target_arch = "x86_64")]
            avx2::Avx2::detect().map(Level::Avx2),
        ];
        levels.into_iter().flatten().map(Self).collect()
    }

    /// The fastest set that this processor can run.
    pub fn best() -> Self {
        Self::available().pop().unwrap_or(Self(Level::Portable))
    }

    /// A short lowercase name.
    pub fn name(self) -> &'static str {
        match self.0 {
            Level::Portable => "portable",
            #[cfg(target_arch = "x86_64")]
            Level::Avx2(_) => "avx2",
        }
    }
}

/// Evaluates the body with `$s` bound to the instruction set's [`Simd`] value.
macro_rules! dispatch {
    ($isa:expr, |$s:ident| $body:expr) => {
        match $isa.0 {
            $crate::simd::Level::Portable => {
                let $s = $crate::simd::portable::Portable;
                $crate::simd::Simd::enable($s, || $body)
            }
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Level::Avx2($s) => $crate::simd::Simd::enable(
                $s,
                #[inline(always)]
                || $body,
            ),
        }
    };
}
pub(crate) use dispatch;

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
/// An `Int` is eight 32-bit lanes, each of which can also be read as two halves or four bytes.
pub(crate) trait Simd: Copy {
    type Float: Copy;
    type Int: Copy;

    /// Calls `body` from a function that is compiled for this instruction set.
    fn enable<R>(self, body: impl FnOnce() -> R) -> R;
    /// Hints that the cache line at `address` will be read. Any address is allowed.
    fn prefetch(self, address: *const u8);

    fn splat(self, value: f32) -> Self::Float;
    fn load(self, values: &[f32; LANES]) -> Self::Float;
    fn store(self, v: Self::Float) -> [f32; LANES];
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
    fn reinterpret(self, bits: Self::Int) -> Self::Float;

    fn splat_int(self, word: u32) -> Self::Int;
    fn load_int(self, words: &Words) -> Self::Int;
    fn store_int(self, v: Self::Int) -> Words;
    fn and(self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn or(self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn shift_left(self, v: Self::Int, bits: usize) -> Self::Int;
    fn shift_right(self, v: Self::Int, bits: usize) -> Self::Int;
    fn add_int(self, a: Self::Int, b: Self::Int) -> Self::Int;
    /// Wrapping addition of halves.
    fn add_halves(self, a: Self::Int, b: Self::Int) -> Self::Int;
    /// Each half is the dot product of its two unsigned bytes and two signed ones. It must fit in 16 bits.
    fn dot_bytes(self, unsigned: Self::Int, signed: Self::Int) -> Self::Int;
    /// Each lane is the dot product of its two pairs of signed halves.
    fn dot_halves(self, a: Self::Int, b: Self::Int) -> Self::Int;
    /// Sign-extends byte `which` (0 or 1) of each half over that half.
    fn extend_byte(self, v: Self::Int, which: usize) -> Self::Int;
    /// Copies half `which` (0 or 1) of each lane to both halves.
    fn repeat_half(self, v: Self::Int, which: usize) -> Self::Int;
    /// Sixteen signed bytes as halves.
    fn widen(self, bytes: &[i8; 16]) -> Self::Int;
    /// Thirty-two lanes, each in the range of an `i8`, as bytes.
    fn narrow(self, v: [Self::Int; 4]) -> Self::Int;

    #[inline(always)]
    fn sum(self, v: Self::Float) -> f32 {
        let v = self.store(v);
        ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7]))
    }

    #[inline(always)]
    fn largest(self, v: Self::Float) -> f32 {
        let v = self.store(v);
        let max = |a: f32, b: f32| if a > b { a } else { b };
        max(max(max(v[0], v[4]), max(v[2], v[6])), max(max(v[1], v[5]), max(v[3], v[7])))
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
