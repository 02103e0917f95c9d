//! AVX2 with FMA and F16C.

use std::arch::asm;
use std::arch::x86_64::*;

use bytemuck::cast;
use half::f16;

use super::{LANES, Simd, Words};

/// Proof that the processor has AVX2, FMA and F16C.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Avx2(());

impl Avx2 {
    pub(super) fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        present.then_some(Self(()))
    }
}

/// Defines methods whose only unsafety is that they need the instruction set.
macro_rules! operations {
    ($(fn $name:ident($($arg:ident: $type:ty),*) -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($arg: $type),*) -> $result {
            // SAFETY: `self` comes only from `detect`, which saw the instructions. None dereferences a pointer.
            unsafe { $body }
        }
    )*};
}

/// Hides a sum from the optimizer, which would otherwise regroup a chain of integer additions so that
/// all its products are live at once and spill.
#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn in_order(mut sum: __m256i) -> __m256i {
    // SAFETY: the template is only a comment.
    unsafe { asm!("/* {0} */", inout(ymm_reg) sum, options(pure, nomem, nostack, preserves_flags)) };
    sum
}

/// Byte shuffles that repeat the low or the high half of each lane.
static REPEAT_HALF: [[u32; 4]; 2] = [
    [0x0100_0100, 0x0504_0504, 0x0908_0908, 0x0d0c_0d0c],
    [0x0302_0302, 0x0706_0706, 0x0b0a_0b0a, 0x0f0e_0f0e],
];

impl Simd for Avx2 {
    type Float = __m256;
    type Int = __m256i;

    #[inline(always)]
    fn enable<R>(self, body: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "avx2,fma,f16c")]
        fn call<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `self` comes only from `detect`, which saw these features.
        unsafe { call(body) }
    }

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> __m256 {
        cast(*values)
    }

    #[inline(always)]
    fn store(self, v: __m256) -> [f32; LANES] {
        cast(v)
    }

    #[inline(always)]
    fn load_int(self, words: &Words) -> __m256i {
        cast(*words)
    }

    #[inline(always)]
    fn store_int(self, v: __m256i) -> Words {
        cast(v)
    }

    operations! {
        fn prefetch(address: *const u8) -> () { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
        fn splat(value: f32) -> __m256 { _mm256_set1_ps(value) }
        fn load_f16(values: &[f16; LANES]) -> __m256 { _mm256_cvtph_ps(cast(*values)) }
        fn store_f16(v: __m256) -> [f16; LANES] { cast(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(v)) }
        fn add(a: __m256, b: __m256) -> __m256 { _mm256_add_ps(a, b) }
        fn sub(a: __m256, b: __m256) -> __m256 { _mm256_sub_ps(a, b) }
        fn mul(a: __m256, b: __m256) -> __m256 { _mm256_mul_ps(a, b) }
        fn div(a: __m256, b: __m256) -> __m256 { _mm256_div_ps(a, b) }
        fn mul_add(a: __m256, b: __m256, c: __m256) -> __m256 { _mm256_fmadd_ps(a, b, c) }
        fn max(a: __m256, b: __m256) -> __m256 { _mm256_max_ps(a, b) }
        fn min(a: __m256, b: __m256) -> __m256 { _mm256_min_ps(a, b) }
        fn round(v: __m256) -> __m256i { _mm256_cvtps_epi32(v) }
        fn convert(v: __m256i) -> __m256 { _mm256_cvtepi32_ps(v) }
        fn reinterpret(bits: __m256i) -> __m256 { _mm256_castsi256_ps(bits) }

        fn splat_int(word: u32) -> __m256i { _mm256_set1_epi32(word as i32) }
        fn and(a: __m256i, b: __m256i) -> __m256i { _mm256_and_si256(a, b) }
        fn or(a: __m256i, b: __m256i) -> __m256i { _mm256_or_si256(a, b) }
        fn shift_left(v: __m256i, bits: usize) -> __m256i { _mm256_sll_epi32(v, _mm_cvtsi32_si128(bits as i32)) }
        fn shift_right(v: __m256i, bits: usize) -> __m256i { _mm256_srl_epi32(v, _mm_cvtsi32_si128(bits as i32)) }
        fn add_int(a: __m256i, b: __m256i) -> __m256i { in_order(_mm256_add_epi32(a, b)) }
        fn add_halves(a: __m256i, b: __m256i) -> __m256i { in_order(_mm256_add_epi16(a, b)) }
        fn dot_bytes(unsigned: __m256i, signed: __m256i) -> __m256i { _mm256_maddubs_epi16(unsigned, signed) }
        fn dot_halves(a: __m256i, b: __m256i) -> __m256i { _mm256_madd_epi16(a, b) }
        fn widen(bytes: &[i8; 16]) -> __m256i { _mm256_cvtepi8_epi16(cast(*bytes)) }

        fn extend_byte(v: __m256i, which: usize) -> __m256i {
            _mm256_srai_epi16::<8>(if which == 0 { _mm256_slli_epi16::<8>(v) } else { v })
        }

        fn repeat_half(v: __m256i, which: usize) -> __m256i {
            _mm256_shuffle_epi8(v, _mm256_broadcastsi128_si256(cast(REPEAT_HALF[which])))
        }

        fn narrow(v: [__m256i; 4]) -> __m256i {
            let bytes = _mm256_packs_epi16(_mm256_packs_epi32(v[0], v[1]), _mm256_packs_epi32(v[2], v[3]));
            _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7))
        }
    }
}
