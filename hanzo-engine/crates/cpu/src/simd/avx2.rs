//! AVX2 with FMA and F16C, and optionally the int8 dot product of AVX-VNNI. A vector is two registers.

use std::arch::asm;
use std::arch::x86_64::*;

use bytemuck::cast;
use half::f16;

use super::{LANES, Quarter, Simd, THIRDS, operations};

/// Proof that the processor has AVX2, FMA and F16C, and with `VNNI` AVX-VNNI too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Avx2<const VNNI: bool = false>(());

impl<const VNNI: bool> Avx2<VNNI> {
    pub(super) fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c")
            && (!VNNI || is_x86_feature_detected!("avxvnni"));
        present.then_some(Self(()))
    }
}

type Floats = [__m256; 2];
type Ints = [__m256i; 2];

/// Evaluates the body for the first register of each vector, and then for the second.
macro_rules! both {
    ($($v:ident),+ => $body:expr) => {
        [{ $(let $v = $v[0];)+ $body }, { $(let $v = $v[1];)+ $body }]
    };
}

/// Hides a sum from the optimizer, which would otherwise regroup a chain of integer additions so that
/// all its products are live at once and spill.
#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn in_order(mut sum: __m256i) -> __m256i {
    // SAFETY: the template is only a comment, so it runs no instruction, touches no memory and leaves the
    // register as it was.
    unsafe { asm!("/* {0} */", inout(ymm_reg) sum, options(nomem, nostack, preserves_flags)) };
    sum
}

/// Byte shuffles that repeat the low or the high half of each lane.
pub(super) static REPEAT_HALF: [[u32; 4]; 2] = [
    [0x0100_0100, 0x0504_0504, 0x0908_0908, 0x0d0c_0d0c],
    [0x0302_0302, 0x0706_0706, 0x0b0a_0b0a, 0x0f0e_0f0e],
];

impl<const VNNI: bool> Simd for Avx2<VNNI> {
    type Float = Floats;
    type Int = Ints;
    const REGISTERS: usize = 8;
    const HAS_INT8_DOT: bool = VNNI;

    #[inline(always)]
    fn enable<R>(self, body: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "avx2,fma,f16c")]
        fn call<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        #[inline(never)]
        #[target_feature(enable = "avx2,fma,f16c,avxvnni")]
        fn call_with_vnni<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: each function needs only the target features that it enables. An `Avx2<VNNI>` is made only
        // by `detect`, which found AVX2, FMA and F16C on this processor, and AVX-VNNI too if `VNNI` is true.
        unsafe { if VNNI { call_with_vnni(body) } else { call(body) } }
    }

    #[inline(always)]
    fn reload<T>(self, value: &T) -> &T {
        let mut address = std::ptr::from_ref(value);
        // SAFETY: the template is only a comment, so `address` still points to `value`, and the result has
        // the lifetime of that borrow.
        unsafe {
            asm!("/* {0} */", inout(reg) address, options(readonly, nostack, preserves_flags));
            &*address
        }
    }

    operations! {
        fn prefetch(address: *const u8) -> () { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
        fn splat(value: f32) -> Floats { [_mm256_set1_ps(value); 2] }
        fn store_f16(v: Floats) -> [f16; LANES] { cast(both!(v => _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(v))) }
        fn add(a: Floats, b: Floats) -> Floats { both!(a, b => _mm256_add_ps(a, b)) }
        fn sub(a: Floats, b: Floats) -> Floats { both!(a, b => _mm256_sub_ps(a, b)) }
        fn mul(a: Floats, b: Floats) -> Floats { both!(a, b => _mm256_mul_ps(a, b)) }
        fn div(a: Floats, b: Floats) -> Floats { both!(a, b => _mm256_div_ps(a, b)) }
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats { both!(a, b, c => _mm256_fmadd_ps(a, b, c)) }
        fn max(a: Floats, b: Floats) -> Floats { both!(a, b => _mm256_max_ps(a, b)) }
        fn min(a: Floats, b: Floats) -> Floats { both!(a, b => _mm256_min_ps(a, b)) }
        fn round(v: Floats) -> Ints { both!(v => _mm256_cvtps_epi32(v)) }
        fn convert(v: Ints) -> Floats { both!(v => _mm256_cvtepi32_ps(v)) }

        fn load_f16(values: &[f16; LANES]) -> Floats {
            let values: [__m128i; 2] = cast(*values);
            both!(values => _mm256_cvtph_ps(values))
        }

        fn splat_int(word: u32) -> Ints { [_mm256_set1_epi32(word as i32); 2] }
        fn and(a: Ints, b: Ints) -> Ints { both!(a, b => _mm256_and_si256(a, b)) }
        fn xor(a: Ints, b: Ints) -> Ints { both!(a, b => _mm256_xor_si256(a, b)) }
        fn shift_left(v: Ints, bits: usize) -> Ints { both!(v => _mm256_sll_epi32(v, _mm_cvtsi32_si128(bits as i32))) }
        fn shift_right(v: Ints, bits: usize) -> Ints { both!(v => _mm256_srl_epi32(v, _mm_cvtsi32_si128(bits as i32))) }
        fn shift_right_signed(v: Ints, bits: usize) -> Ints { both!(v => _mm256_sra_epi32(v, _mm_cvtsi32_si128(bits as i32))) }
        fn add_int(a: Ints, b: Ints) -> Ints { both!(a, b => in_order(_mm256_add_epi32(a, b))) }
        fn mul_int(a: Ints, b: Ints) -> Ints { both!(a, b => _mm256_mullo_epi32(a, b)) }
        fn dot_halves(a: Ints, b: Ints) -> Ints { both!(a, b => _mm256_madd_epi16(a, b)) }

        fn dot_bytes(unsigned: Ints, signed: Ints) -> Ints {
            both!(unsigned, signed => match VNNI {
                true => in_order(_mm256_dpbusd_avx_epi32(_mm256_setzero_si256(), unsigned, signed)),
                false => _mm256_maddubs_epi16(unsigned, signed),
            })
        }

        fn add_dot_bytes(sum: Ints, unsigned: Ints, signed: Ints) -> Ints {
            both!(sum, unsigned, signed => in_order(match VNNI {
                true => _mm256_dpbusd_avx_epi32(sum, unsigned, signed),
                false => _mm256_add_epi16(sum, _mm256_maddubs_epi16(unsigned, signed)),
            }))
        }

        fn add_dot_halves(sum: Ints, a: Ints, b: Ints) -> Ints {
            both!(sum, a, b => in_order(match VNNI {
                true => _mm256_dpwssd_avx_epi32(sum, a, b),
                false => _mm256_add_epi32(sum, _mm256_madd_epi16(a, b)),
            }))
        }

        fn widen(bytes: &[i8; 2 * LANES]) -> Ints {
            let bytes: [__m128i; 2] = cast(*bytes);
            both!(bytes => _mm256_cvtepi8_epi16(bytes))
        }

        fn look_up(table: [u8; 16], v: Ints) -> Ints { both!(v => _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(cast(table)), v)) }
        fn triple_bytes(v: Ints) -> Ints { both!(v => _mm256_add_epi8(_mm256_add_epi8(v, v), v)) }

        fn zip(a: Ints, b: Ints) -> [Ints; 2] { [both!(a, b => _mm256_unpacklo_epi32(a, b)), both!(a, b => _mm256_unpackhi_epi32(a, b))] }

        fn low_halves(v: Ints) -> [u32; LANES / 2] {
            let [first, second] = both!(v => _mm256_and_si256(v, _mm256_set1_epi32(0xffff)));
            cast(_mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packus_epi32(first, second)))
        }

        fn join(quarters: [Quarter; 4]) -> Ints {
            let pairs: [[__m128i; 2]; 2] = cast(quarters);
            both!(pairs => _mm256_set_m128i(pairs[1], pairs[0]))
        }

        fn thirds(v: Ints) -> Ints {
            let (low, high) = (_mm256_set1_epi8(THIRDS[0]), _mm256_set1_epi8(THIRDS[1]));
            both!(v => _mm256_abs_epi8(_mm256_add_epi8(_mm256_cmpgt_epi8(v, low), _mm256_cmpgt_epi8(v, high))))
        }

        fn extend_byte(v: Ints, which: usize) -> Ints {
            both!(v => _mm256_srai_epi16::<8>(if which == 0 { _mm256_slli_epi16::<8>(v) } else { v }))
        }

        fn repeat_half(v: Ints, which: usize) -> Ints {
            both!(v => _mm256_shuffle_epi8(v, _mm256_broadcastsi128_si256(cast(REPEAT_HALF[which]))))
        }

        fn narrow(a: Ints, b: Ints) -> [i8; 2 * LANES] {
            let bytes = _mm256_packs_epi16(_mm256_packs_epi32(a[0], a[1]), _mm256_packs_epi32(b[0], b[1]));
            cast(_mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)))
        }
    }
}
