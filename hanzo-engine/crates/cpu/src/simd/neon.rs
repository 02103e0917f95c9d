//! NEON with the dot-product extension, and optionally the int8 matrix multiplication of i8mm. A vector is four registers.

use std::arch::aarch64::*;
use std::arch::asm;

use bytemuck::cast;
use half::f16;

use super::{LANES, Simd, THIRDS, operations};

/// Proof that the processor has the dot-product extension, and perhaps i8mm.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Neon {
    i8mm: bool,
}

impl Neon {
    pub(super) fn detect() -> Option<Self> {
        std::arch::is_aarch64_feature_detected!("dotprod").then_some(Self { i8mm: false })
    }

    pub(super) fn with_i8mm(self) -> Option<Self> {
        std::arch::is_aarch64_feature_detected!("i8mm").then_some(Self { i8mm: true })
    }
}

type Floats = [float32x4_t; 4];
type Ints = [int32x4_t; 4];

/// Evaluates the body for each register of the vectors in turn.
macro_rules! each {
    ($($v:ident),+ => $body:expr) => {[
        { $(let $v = $v[0];)+ $body },
        { $(let $v = $v[1];)+ $body },
        { $(let $v = $v[2];)+ $body },
        { $(let $v = $v[3];)+ $body },
    ]};
}

/// `sdot`: adds the dot product of each lane's four signed bytes to `sum`. The assembly is not marked `pure`,
/// so that the steps of several sums stay interleaved as they were written.
#[inline]
#[target_feature(enable = "dotprod")]
fn add_dot(mut sum: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
    // SAFETY: this function enables `dotprod`, so its caller has shown that the processor has `sdot`. The
    // instruction reads these three registers, writes `sum`, and touches no memory, stack or flags.
    unsafe {
        asm!("sdot {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sum, in(vreg) a, in(vreg) b, options(nomem, nostack, preserves_flags));
    }
    sum
}

/// `smmla`: `a` and `b` are each two rows of eight signed bytes, and the four dot products of a row of `a` with
/// a row of `b` are added to `sum`. The assembler is told of i8mm here, since a target feature would need a second
/// compilation of every kernel.
///
/// # Safety
///
/// The processor must have i8mm.
#[inline(always)]
unsafe fn add_matmul(mut sum: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
    // SAFETY: the caller guarantees that the processor has the instruction. It reads these three registers,
    // writes `sum`, and touches no memory, stack or flags.
    unsafe {
        asm!(
            ".arch_extension i8mm",
            "smmla {:v}.4s, {:v}.16b, {:v}.16b",
            inout(vreg) sum,
            in(vreg) a,
            in(vreg) b,
            options(nomem, nostack, preserves_flags),
        );
    }
    sum
}

#[inline(always)]
fn widen_f16(halves: uint16x4_t) -> float32x4_t {
    let floats;
    // SAFETY: this conversion is part of NEON, which every AArch64 target has. It reads one register, writes
    // another, and touches no memory or stack.
    unsafe {
        asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) floats, in(vreg) halves, options(pure, nomem, nostack))
    };
    floats
}

#[inline(always)]
fn narrow_f16(floats: float32x4_t) -> uint16x4_t {
    let halves;
    // SAFETY: this conversion is part of NEON, which every AArch64 target has. It reads one register, writes
    // another, and touches no memory or stack.
    unsafe {
        asm!("fcvtn {:v}.4h, {:v}.4s", lateout(vreg) halves, in(vreg) floats, options(pure, nomem, nostack))
    };
    halves
}

impl Simd for Neon {
    type Float = Floats;
    type Int = Ints;
    const REGISTERS: usize = 8;
    const HAS_INT8_DOT: bool = true;
    const SIGNED_CODES: bool = true;
    const MAY_HAVE_INT8_MATMUL: bool = true;

    #[inline(always)]
    fn enable<R>(self, body: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "dotprod")]
        fn call<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `call` needs only `dotprod`. A `Neon` is made only by `detect`, which found that feature on
        // this processor.
        unsafe { call(body) }
    }

    #[inline(always)]
    fn has_int8_matmul(self) -> bool {
        self.i8mm
    }

    /// # Safety
    ///
    /// `self.has_int8_matmul()` must be true.
    #[inline(always)]
    unsafe fn add_matmul_bytes(self, sums: [Ints; 2], zipped: [Ints; 2], tokens: [[u32; 2]; 2]) -> [Ints; 2] {
        let tokens = cast(tokens);
        let [first_sums, second_sums] = sums;
        let [first, second] = zipped;
        // SAFETY: the caller guarantees that `self.i8mm` is true, and only `with_i8mm` sets that, after finding
        // i8mm on this processor.
        unsafe {
            [
                each!(first_sums, first => add_matmul(first_sums, tokens, first)),
                each!(second_sums, second => add_matmul(second_sums, tokens, second)),
            ]
        }
    }

    operations! {
        // Of each four lanes, the first result has the first two and the second result the others.
        fn zip_lanes(vectors: [Ints; 2]) -> [Ints; 2] {
            let [a, b] = vectors;
            [each!(a, b => vzip1q_s32(a, b)), each!(a, b => vzip2q_s32(a, b))]
        }

        fn unzip_sums(sums: [Ints; 2]) -> [Ints; 2] {
            let [a, b]: [[int64x2_t; 4]; 2] = cast(sums);
            cast([each!(a, b => vzip1q_s64(a, b)), each!(a, b => vzip2q_s64(a, b))])
        }

        fn prefetch(address: *const u8) -> () { asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags)) }
        fn splat(value: f32) -> Floats { [vdupq_n_f32(value); 4] }
        fn add(a: Floats, b: Floats) -> Floats { each!(a, b => vaddq_f32(a, b)) }
        fn sub(a: Floats, b: Floats) -> Floats { each!(a, b => vsubq_f32(a, b)) }
        fn mul(a: Floats, b: Floats) -> Floats { each!(a, b => vmulq_f32(a, b)) }
        fn div(a: Floats, b: Floats) -> Floats { each!(a, b => vdivq_f32(a, b)) }
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats { each!(a, b, c => vfmaq_f32(c, a, b)) }
        fn max(a: Floats, b: Floats) -> Floats { each!(a, b => vbslq_f32(vcgtq_f32(a, b), a, b)) }
        fn min(a: Floats, b: Floats) -> Floats { each!(a, b => vbslq_f32(vcltq_f32(a, b), a, b)) }
        fn round(v: Floats) -> Ints { each!(v => vcvtnq_s32_f32(v)) }
        fn convert(v: Ints) -> Floats { each!(v => vcvtq_f32_s32(v)) }

        fn splat_int(word: u32) -> Ints { [vdupq_n_s32(word as i32); 4] }
        fn and(a: Ints, b: Ints) -> Ints { each!(a, b => vandq_s32(a, b)) }
        fn xor(a: Ints, b: Ints) -> Ints { each!(a, b => veorq_s32(a, b)) }
        fn shift_left(v: Ints, bits: usize) -> Ints { each!(v => vshlq_s32(v, vdupq_n_s32(bits as i32))) }
        fn shift_right(v: Ints, bits: usize) -> Ints { each!(v => cast(vshlq_u32(cast(v), vdupq_n_s32(-(bits as i32))))) }
        fn shift_right_signed(v: Ints, bits: usize) -> Ints { each!(v => vshlq_s32(v, vdupq_n_s32(-(bits as i32)))) }
        fn add_int(a: Ints, b: Ints) -> Ints { each!(a, b => vaddq_s32(a, b)) }
        fn mul_int(a: Ints, b: Ints) -> Ints { each!(a, b => vmulq_s32(a, b)) }
        fn dot_bytes(codes: Ints, signed: Ints) -> Ints { each!(codes, signed => add_dot(vdupq_n_s32(0), codes, signed)) }
        fn add_dot_bytes(sum: Ints, codes: Ints, signed: Ints) -> Ints { each!(sum, codes, signed => add_dot(sum, codes, signed)) }

        fn dot_halves(a: Ints, b: Ints) -> Ints {
            let (a, b): ([int16x8_t; 4], [int16x8_t; 4]) = (cast(a), cast(b));
            each!(a, b => vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b)))
        }

        fn widen(bytes: &[i8; 2 * LANES]) -> Ints {
            let bytes: [int8x8_t; 4] = cast(*bytes);
            cast(each!(bytes => vmovl_s8(bytes)))
        }

        fn look_up(table: [u8; 16], v: Ints) -> Ints { each!(v => cast(vqtbl1q_u8(cast(table), cast(v)))) }
        fn triple_bytes(v: Ints) -> Ints { each!(v => cast(vmulq_u8(cast(v), vdupq_n_u8(3)))) }

        fn low_halves(v: Ints) -> [u32; LANES / 2] { cast(each!(v => vmovn_s32(v))) }
        fn zip(a: Ints, b: Ints) -> [Ints; 2] { [each!(a, b => vzip1q_s32(a, b)), each!(a, b => vzip2q_s32(a, b))] }

        fn thirds(v: Ints) -> Ints {
            let (low, high) = (vdupq_n_s8(THIRDS[0]), vdupq_n_s8(THIRDS[1]));
            each!(v => cast(vsubq_u8(vshrq_n_u8::<7>(vcgtq_s8(cast(v), low)), vcgtq_s8(cast(v), high))))
        }

        fn extend_byte(v: Ints, which: usize) -> Ints {
            cast(each!(v => vshrq_n_s16::<8>(if which == 0 { vshlq_n_s16::<8>(cast(v)) } else { cast(v) })))
        }

        fn repeat_half(v: Ints, which: usize) -> Ints {
            cast(each!(v => if which == 0 { vtrn1q_s16(cast(v), cast(v)) } else { vtrn2q_s16(cast(v), cast(v)) }))
        }

        fn narrow(a: Ints, b: Ints) -> [i8; 2 * LANES] {
            let pairs: [[int16x8_t; 2]; 4] = cast([a, b]);
            cast(each!(pairs => vmovn_s16(vuzp1q_s16(pairs[0], pairs[1]))))
        }
    }

    #[inline(always)]
    fn load_f16(self, values: &[f16; LANES]) -> Floats {
        let values: [uint16x4_t; 4] = cast(*values);
        each!(values => widen_f16(values))
    }

    #[inline(always)]
    fn store_f16(self, v: Floats) -> [f16; LANES] {
        cast(each!(v => narrow_f16(v)))
    }

    #[inline(always)]
    fn add_dot_halves(self, sum: Ints, a: Ints, b: Ints) -> Ints {
        self.add_int(sum, self.dot_halves(a, b))
    }
}
