//! Sixteen-lane vectors. Kernels are written once against [`Simd`] and compiled for each instruction set.
//!
//! A vector is one AVX-512 register, two AVX2 registers, four NEON registers or a plain array, so every
//! instruction set reads the same weight layout. A value of a type that implements `Simd` is a token which
//! proves that the processor has the instructions. That is what makes the operations safe to call. Kernels
//! name it `s`.
//!
//! [`select!`] turns a run-time [`Isa`] into such a token, [`enable!`] evaluates code in a function that has
//! the token's target features, and [`dispatch!`] does both.
//!
//! Everything between `enable!` and a vector operation must be `#[inline(always)]`, or it is compiled without
//! the target features. That is why kernels use index loops rather than closures.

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

/// The largest value in the first third of the range of an `i8`, and in the second third.
const THIRDS: [i8; 2] = [-43, 42];

/// The contents of an integer vector.
pub(crate) type Words = [u32; LANES];
/// Four neighbouring lanes of an integer vector.
pub(crate) type Quarter = [u32; LANES / 4];

/// An instruction set that this processor is known to have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Isa(pub(crate) IsaKind);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum IsaKind {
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
    /// The instruction sets that this processor can run, from slowest to fastest.
    pub fn available() -> Vec<Self> {
        let levels = [
            Some(IsaKind::Portable),
            #[cfg(target_arch = "x86_64")]
            avx2::Avx2::detect().map(IsaKind::Avx2),
            #[cfg(target_arch = "x86_64")]
            avx2::Avx2::detect().map(IsaKind::AvxVnni),
            #[cfg(target_arch = "x86_64")]
            avx512::Avx512::detect().map(IsaKind::Avx512),
            #[cfg(target_arch = "aarch64")]
            neon::Neon::detect().map(IsaKind::Neon),
            #[cfg(target_arch = "aarch64")]
            neon::Neon::detect().and_then(neon::Neon::with_i8mm).map(IsaKind::Neon),
        ];
        levels.into_iter().flatten().map(Self).collect()
    }

    /// The fastest instruction set that this processor can run.
    pub fn best() -> Self {
        Self::available().pop().unwrap_or(Self(IsaKind::Portable))
    }

    /// This instruction set plus the BF16 dot product, or `None` if the processor lacks it.
    ///
    /// It is not part of [`best`](Self::best), because BF16 matmuls then round their activations to BF16.
    pub fn with_bf16_dot(self) -> Option<Self> {
        #[cfg(target_arch = "x86_64")]
        if let IsaKind::Avx512(s) = self.0 {
            return s.with_bf16().map(|s| Self(IsaKind::Avx512(s)));
        }
        None
    }

    /// A short lowercase name, such as `avx2`.
    pub fn name(self) -> &'static str {
        match self.0 {
            IsaKind::Portable => "portable",
            #[cfg(target_arch = "x86_64")]
            IsaKind::Avx2(_) => "avx2",
            #[cfg(target_arch = "x86_64")]
            IsaKind::AvxVnni(_) => "avxvnni",
            #[cfg(target_arch = "x86_64")]
            IsaKind::Avx512(s) if s.has_bf16_dot() => "avx512bf16",
            #[cfg(target_arch = "x86_64")]
            IsaKind::Avx512(_) => "avx512",
            #[cfg(target_arch = "aarch64")]
            IsaKind::Neon(s) if s.has_int8_matmul() => "i8mm",
            #[cfg(target_arch = "aarch64")]
            IsaKind::Neon(_) => "neon",
        }
    }
}

/// Evaluates the body with `$s` bound to the instruction set's [`Simd`] token. The body must reach vector
/// operations through [`enable!`].
macro_rules! select {
    ($isa:expr, |$s:ident| $body:expr) => {
        match $isa.0 {
            $crate::simd::IsaKind::Portable => {
                let $s = $crate::simd::portable::Portable;
                $body
            }
            #[cfg(target_arch = "x86_64")]
            $crate::simd::IsaKind::Avx2($s) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::simd::IsaKind::AvxVnni($s) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::simd::IsaKind::Avx512($s) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::simd::IsaKind::Neon($s) => $body,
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

/// Defines `Simd` methods whose bodies are unsafe only because they need the instruction set.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! operations {
    ($(fn $name:ident($($arg:ident: $type:ty),*) -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($arg: $type),*) -> $result {
            // SAFETY: the body is sound on any processor that has the implementing type's instructions: it
            // works on values in registers, and its only use of a pointer is a prefetch, which cannot fault.
            // `self` proves that this processor has them, since only the type's `detect` makes a first value
            // of it.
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
/// A `Float` is sixteen `f32`. An `Int` is sixteen 32-bit lanes, each of which can also be read as two 16-bit
/// *halves* or four bytes.
pub(crate) trait Simd: Copy + Sync {
    type Float: Pod;
    type Int: Pod;
    /// How many vectors fit in the registers.
    const REGISTERS: usize;
    /// Whether the processor has an int8 dot product (VNNI, or Arm's `sdot`), with which
    /// [`dot_bytes`](Self::dot_bytes) sums a lane's four products into 32 bits. Without it each half sums its
    /// own two products, as `pmaddubsw` does, and that sum must fit in 16 bits.
    const HAS_INT8_DOT: bool;
    /// Whether `dot_bytes` reads its first operand as signed too. Codes below 128 are the same either way.
    const SIGNED_CODES: bool = false;
    /// Whether [`has_int8_matmul`](Self::has_int8_matmul) can be true. If not, the code for it is not compiled.
    const MAY_HAVE_INT8_MATMUL: bool = false;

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
    /// The larger of each pair of lanes, or `b`'s if either is NaN.
    fn max(self, a: Self::Float, b: Self::Float) -> Self::Float;
    /// The smaller of each pair of lanes, or `b`'s if either is NaN.
    fn min(self, a: Self::Float, b: Self::Float) -> Self::Float;
    /// Rounds to the nearest integer, ties to even. The result is unspecified beyond 2^22.
    fn round(self, v: Self::Float) -> Self::Int;
    /// Converts signed integers to floats.
    fn convert(self, v: Self::Int) -> Self::Float;

    fn splat_int(self, word: u32) -> Self::Int;
    fn and(self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn xor(self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn shift_left(self, v: Self::Int, bits: usize) -> Self::Int;
    fn shift_right(self, v: Self::Int, bits: usize) -> Self::Int;
    fn shift_right_signed(self, v: Self::Int, bits: usize) -> Self::Int;
    fn add_int(self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn mul_int(self, a: Self::Int, b: Self::Int) -> Self::Int;
    /// Multiplies bytes, and sums neighbouring products as [`HAS_INT8_DOT`](Self::HAS_INT8_DOT) describes.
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
    /// Sign-extends bytes to halves.
    fn widen(self, bytes: &[i8; 2 * LANES]) -> Self::Int;
    /// Truncates the lanes of two vectors to bytes. Each must be in the range of an `i8`.
    fn narrow(self, first: Self::Int, second: Self::Int) -> [i8; 2 * LANES];

    /// Returns the same reference. Where registers are few, it hides that from the optimizer, so that the
    /// value is loaded again rather than kept in a register.
    #[inline(always)]
    fn reload<T>(self, value: &T) -> &T {
        value
    }

    /// Whether [`add_dot_bf16`](Self::add_dot_bf16) may be called.
    #[inline(always)]
    fn has_bf16_dot(self) -> bool {
        false
    }

    /// Adds to each lane of `sum` the dot product of the pairs of BF16 that `a` and `b` hold in that lane.
    ///
    /// # Safety
    ///
    /// [`has_bf16_dot`](Self::has_bf16_dot) must return true for `self`.
    unsafe fn add_dot_bf16(self, _sum: Self::Float, _a: Self::Float, _b: Self::Float) -> Self::Float {
        unreachable!()
    }

    /// Whether [`add_matmul_bytes`](Self::add_matmul_bytes) may be called.
    #[inline(always)]
    fn has_int8_matmul(self) -> bool {
        false
    }

    /// Interleaves two vectors of bytes as `add_matmul_bytes` takes them.
    fn zip_lanes(self, _: [Self::Int; 2]) -> [Self::Int; 2] {
        unreachable!()
    }

    /// Four [`add_dot_bytes`](Self::add_dot_bytes) at once: each of two tokens has a word for each of the two
    /// `zipped` vectors. The two tokens' sums are interleaved, until [`unzip_sums`](Self::unzip_sums).
    ///
    /// # Safety
    ///
    /// [`has_int8_matmul`](Self::has_int8_matmul) must return true for `self`.
    unsafe fn add_matmul_bytes(
        self,
        _sums: [Self::Int; 2],
        _zipped: [Self::Int; 2],
        _tokens: [[u32; 2]; 2],
    ) -> [Self::Int; 2] {
        unreachable!()
    }

    /// Turns the sums of `add_matmul_bytes` into a vector for each token.
    fn unzip_sums(self, _: [Self::Int; 2]) -> [Self::Int; 2] {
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

    /// Makes a vector of its quarters, without passing them through memory.
    #[inline(always)]
    fn join(self, quarters: [Quarter; 4]) -> Self::Int {
        cast(quarters)
    }

    /// The low half of each lane, two to a word.
    #[inline(always)]
    fn low_halves(self, v: Self::Int) -> [u32; LANES / 2] {
        cast(self.store_int(v).map(|word| word as u16))
    }

    /// Alternates the lanes of `a` and `b` within each quarter: the first two of each, and then the last two.
    #[inline(always)]
    fn zip(self, a: Self::Int, b: Self::Int) -> [Self::Int; 2] {
        let [a, b]: [[Quarter; 4]; 2] = cast([a, b]);
        let mut zipped = [a; 2];
        for at in 0..4 {
            zipped[0][at] = [a[at][0], b[at][0], a[at][1], b[at][1]];
            zipped[1][at] = [a[at][2], b[at][2], a[at][3], b[at][3]];
        }
        cast(zipped)
    }

    /// The sum of the lanes, added in the same order on every instruction set.
    #[inline(always)]
    fn sum(self, v: Self::Float) -> f32 {
        fold_in_half(self.store(v), |a, b| a + b)
    }

    /// The largest lane.
    #[inline(always)]
    fn largest(self, v: Self::Float) -> f32 {
        fold_in_half(self.store(v), |a, b| if a > b { a } else { b })
    }

    /// `e^x`, within a few units in the last place. Exactly zero below -88, and capped at `e^88`.
    #[inline(always)]
    fn exp(self, x: Self::Float) -> Self::Float {
        // `e^x = 2^power × e^rest`, with a Taylor series for `e^rest`. ln 2 is split in two parts, the first
        // short enough that multiplying it by the power is exact.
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

/// Reduces the lanes as a tree, combining the upper half with the lower until one lane is left.
#[inline(always)]
fn fold_in_half(mut lanes: [f32; LANES], combine: impl Fn(f32, f32) -> f32) -> f32 {
    // As a loop over the widths, this compiles to scalar code with a branch for each lane.
    unroll!(level < 4 => {
        let before = lanes;
        for lane in 0..LANES {
            lanes[lane] = combine(before[lane], before[lane ^ (8 >> level)]);
        }
    });
    lanes[0]
}
