//! AVX-512 with VNNI, which multiplies four pairs of bytes and adds them to a lane in one instruction.

use std::arch::asm;
use std::arch::x86_64::*;

use bytemuck::cast;
use half::f16;

use super::avx2::{Avx2, REPEAT_HALF};
use super::{LANES, Quarter, Simd, THIRDS, operations};

/// Proof that the processor has AVX-512 F, BW, DQ, VL and VNNI, and perhaps BF16.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Avx512 {
    bf16: bool,
}

impl Avx512 {
    pub(super) fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni");
        <Avx2>::detect().filter(|_| present).map(|_| Self { bf16: false })
    }

    pub(super) fn with_bf16(self) -> Option<Self> {
        is_x86_feature_detected!("avx512bf16").then_some(Self { bf16: true })
    }
}

/// Keeps the steps of several sums interleaved as they were written. The compiler would otherwise finish
/// one sum before it starts the next, and each step would wait for the one before.
#[inline]
#[target_feature(enable = "avx512f")]
fn in_order(mut sum: __m512i) -> __m512i {
    // SAFETY: the template is only a comment, so it runs no instruction, touches no memory and leaves the
    // register as it was.
    unsafe { asm!("/* {0} */", inout(zmm_reg) sum, options(nomem, nostack, preserves_flags)) };
    sum
}

/// `vdpbf16ps`, as assembly. The intrinsic would need its own target feature, and so a second compilation of
/// every kernel for this one instruction.
///
/// # Safety
///
/// The processor must have AVX-512 F and AVX-512 BF16.
#[inline]
#[target_feature(enable = "avx512f")]
unsafe fn add_dot_bf16(mut sum: __m512, a: __m512, b: __m512) -> __m512 {
    // SAFETY: the caller guarantees that the processor has the instruction. It reads these three registers,
    // writes `sum`, and touches no memory, stack or flags.
    unsafe {
        asm!("vdpbf16ps {}, {}, {}", inout(zmm_reg) sum, in(zmm_reg) a, in(zmm_reg) b, options(nomem, nostack, preserves_flags));
    }
    sum
}

impl Simd for Avx512 {
    type Float = __m512;
    type Int = __m512i;
    const REGISTERS: usize = 32;
    const HAS_INT8_DOT: bool = true;

    #[inline(always)]
    fn enable<R>(self, body: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
        fn call<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `call` needs only the target features that it enables. An `Avx512` is made only by
        // `detect`, which found all of them on this processor, or by `with_bf16` from such a value.
        unsafe { call(body) }
    }

    #[inline(always)]
    fn has_bf16_dot(self) -> bool {
        self.bf16
    }

    /// # Safety
    ///
    /// `self.has_bf16_dot()` must be true.
    #[inline(always)]
    unsafe fn add_dot_bf16(self, sum: __m512, a: __m512, b: __m512) -> __m512 {
        // SAFETY: `self` proves AVX-512 F. The caller guarantees that `self.bf16` is true, and only
        // `with_bf16` sets that, after finding AVX-512 BF16 on this processor.
        unsafe { add_dot_bf16(sum, a, b) }
    }

    operations! {
        fn prefetch(address: *const u8) -> () { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
        fn splat(value: f32) -> __m512 { _mm512_set1_ps(value) }
        fn load_f16(values: &[f16; LANES]) -> __m512 { _mm512_cvtph_ps(cast(*values)) }
        fn store_f16(v: __m512) -> [f16; LANES] { cast(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(v)) }
        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn sub(a: __m512, b: __m512) -> __m512 { _mm512_sub_ps(a, b) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn div(a: __m512, b: __m512) -> __m512 { _mm512_div_ps(a, b) }
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        fn max(a: __m512, b: __m512) -> __m512 { _mm512_max_ps(a, b) }
        fn min(a: __m512, b: __m512) -> __m512 { _mm512_min_ps(a, b) }
        fn round(v: __m512) -> __m512i { _mm512_cvtps_epi32(v) }
        fn convert(v: __m512i) -> __m512 { _mm512_cvtepi32_ps(v) }

        fn splat_int(word: u32) -> __m512i { _mm512_set1_epi32(word as i32) }
        fn and(a: __m512i, b: __m512i) -> __m512i { _mm512_and_si512(a, b) }
        fn xor(a: __m512i, b: __m512i) -> __m512i { _mm512_xor_si512(a, b) }
        fn shift_left(v: __m512i, bits: usize) -> __m512i { _mm512_sll_epi32(v, _mm_cvtsi32_si128(bits as i32)) }
        fn shift_right(v: __m512i, bits: usize) -> __m512i { _mm512_srl_epi32(v, _mm_cvtsi32_si128(bits as i32)) }
        fn shift_right_signed(v: __m512i, bits: usize) -> __m512i { _mm512_sra_epi32(v, _mm_cvtsi32_si128(bits as i32)) }
        fn add_int(a: __m512i, b: __m512i) -> __m512i { in_order(_mm512_add_epi32(a, b)) }
        fn mul_int(a: __m512i, b: __m512i) -> __m512i { _mm512_mullo_epi32(a, b) }
        fn dot_bytes(unsigned: __m512i, signed: __m512i) -> __m512i { in_order(_mm512_dpbusd_epi32(_mm512_setzero_si512(), unsigned, signed)) }
        fn add_dot_bytes(sum: __m512i, unsigned: __m512i, signed: __m512i) -> __m512i { in_order(_mm512_dpbusd_epi32(sum, unsigned, signed)) }
        fn dot_halves(a: __m512i, b: __m512i) -> __m512i { _mm512_madd_epi16(a, b) }
        fn add_dot_halves(sum: __m512i, a: __m512i, b: __m512i) -> __m512i { _mm512_dpwssd_epi32(sum, a, b) }
        fn widen(bytes: &[i8; 2 * LANES]) -> __m512i { _mm512_cvtepi8_epi16(cast(*bytes)) }
        fn narrow(a: __m512i, b: __m512i) -> [i8; 2 * LANES] { cast([_mm512_cvtepi32_epi8(a), _mm512_cvtepi32_epi8(b)]) }

        fn look_up(table: [u8; 16], v: __m512i) -> __m512i { _mm512_shuffle_epi8(_mm512_broadcast_i32x4(cast(table)), v) }
        fn triple_bytes(v: __m512i) -> __m512i { _mm512_add_epi8(_mm512_add_epi8(v, v), v) }

        fn low_halves(v: __m512i) -> [u32; LANES / 2] { cast(_mm512_cvtepi32_epi16(v)) }
        fn zip(a: __m512i, b: __m512i) -> [__m512i; 2] { [_mm512_unpacklo_epi32(a, b), _mm512_unpackhi_epi32(a, b)] }

        fn join(quarters: [Quarter; 4]) -> __m512i {
            let low = _mm512_inserti32x4::<1>(_mm512_castsi128_si512(cast(quarters[0])), cast(quarters[1]));
            _mm512_inserti32x4::<3>(_mm512_inserti32x4::<2>(low, cast(quarters[2])), cast(quarters[3]))
        }

        fn thirds(v: __m512i) -> __m512i {
            let upper = _mm512_maskz_mov_epi8(_mm512_cmpgt_epi8_mask(v, _mm512_set1_epi8(THIRDS[0])), _mm512_set1_epi8(1));
            _mm512_mask_mov_epi8(upper, _mm512_cmpgt_epi8_mask(v, _mm512_set1_epi8(THIRDS[1])), _mm512_set1_epi8(2))
        }

        fn extend_byte(v: __m512i, which: usize) -> __m512i {
            _mm512_srai_epi16::<8>(if which == 0 { _mm512_slli_epi16::<8>(v) } else { v })
        }

        fn repeat_half(v: __m512i, which: usize) -> __m512i {
            _mm512_shuffle_epi8(v, _mm512_broadcast_i32x4(cast(REPEAT_HALF[which])))
        }
    }
}
