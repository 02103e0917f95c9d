//! The PTX instructions that the tensor core kernels are made of. A *pair* is two 16-bit floats in a word.

pub(crate) mod hopper;

use cubecl::intrinsic;
use cubecl::prelude::*;

use crate::floats::{Floats, Words};

/// The number of units in a warp.
pub(crate) const LANES: usize = 32;

/// Reads a variable's value. An instruction that was given the variable itself would get its address.
#[cube]
fn loaded<T: CubePrimitive>(variable: T) -> T {
    intrinsic!(|scope| variable.read_value(scope).into())
}

/// `mma.m16n8k16`: adds the product of a warp's 16×16 fragment `a` and 16×8 fragment `b` to its 16×8 sums.
///
/// Lane `4g + t` holds, in `a`, pairs of row `g`, of row `g + 8`, and of each again; in `first` and `second`,
/// the two matching pairs of column `g` of `b`; and in `sums`, columns `2t` and `2t + 1` of row `g`, then of
/// row `g + 8`.
#[cube]
pub(crate) fn mma(a: Words, first: u32, second: u32, sums: Floats, #[comptime] is_bf16: bool) -> Floats {
    let kind = comptime![if is_bf16 { "bf16" } else { "f16" }];
    let mut b = Vector::<u32, Const<2>>::new(first);
    b.insert(1usize, second);
    let out: Floats;
    gpu_asm!(
        "mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {d}, {a}, {b}, {c};",
        a = in(_) loaded::<Words>(a), b = in(_) loaded::<Vector<u32, Const<2>>>(b), c = in(_) loaded::<Floats>(sums), d = out(_) out, options(nomem),
    );
    out
}

/// Rounds two floats to a pair of BF16, or of F16 with saturation.
#[cube]
pub(crate) fn pair_of(low: f32, high: f32, #[comptime] is_bf16: bool) -> u32 {
    let kind = comptime![if is_bf16 { "bf16x2" } else { "satfinite.f16x2" }];
    let out: u32;
    gpu_asm!("cvt.rn.{kind}.f32 {d}, {b}, {a};", a = in(_) loaded::<f32>(low), b = in(_) loaded::<f32>(high), d = out(_) out, options(pure, nomem));
    out
}

/// `a × b + c` on pairs of F16.
#[cube]
pub(crate) fn pair_fma(a: u32, b: u32, c: u32) -> u32 {
    let out: u32;
    // These instructions take no constants, which `c` may be.
    gpu_asm!(
        "{{ .reg .b32 c; mov.b32 c, {c}; fma.rn.f16x2 {d}, {a}, {b}, c; }}",
        a = in(_) loaded::<u32>(a), b = in(_) loaded::<u32>(b), c = in(_) loaded::<u32>(c), d = out(_) out, options(pure, nomem),
    );
    out
}

/// Converts two small integers to a pair of F16, and subtracts `zero`. Setting the bits `0x6400` above an
/// integer gives the F16 of that integer plus 1,024, so no conversion instruction is needed.
#[cube]
pub(crate) fn pair_of_integers(integers: u32, #[comptime] zero: u32) -> u32 {
    let biased = integers | 0x6400_6400_u32;
    let bias = comptime![(0x6400 + zero) * 0x1_0001];
    let out: u32;
    gpu_asm!(
        "{{ .reg .b32 b; mov.b32 b, {bias}; sub.f16x2 {d}, {a}, b; }}",
        a = in(_) biased, d = out(_) out, options(pure, nomem),
    );
    out
}

/// Each hex digit of `order` picks one of the eight bytes of `a` and `b`.
#[cube]
pub(crate) fn permute(a: u32, b: u32, #[comptime] order: u32) -> u32 {
    let out: u32;
    gpu_asm!("prmt.b32 {d}, {a}, {b}, {order};", a = in(_) loaded::<u32>(a), b = in(_) loaded::<u32>(b), d = out(_) out, options(pure, nomem));
    out
}

/// Joins the low halves of two words if `half` is 0, or their high halves if it is 1.
#[cube]
pub(crate) fn halves(a: u32, b: u32, #[comptime] half: usize) -> u32 {
    permute(a, b, comptime![[0x5410_u32, 0x7632][half]])
}

/// `e^x`, to about 22 bits.
#[cube]
pub(crate) fn quick_exp(x: f32) -> f32 {
    let power = x * std::f32::consts::LOG2_E;
    let out: f32;
    gpu_asm!("ex2.approx.ftz.f32 {d}, {a};", a = in(_) power, d = out(_) out, options(pure, nomem));
    out
}

/// Closes a group of asynchronous copies.
#[cube]
pub(crate) fn commit_copies() {
    gpu_asm!("cp.async.commit_group;");
}

/// Waits until at most the last `pending` groups of copies are unfinished.
#[cube]
pub(crate) fn await_copies(#[comptime] pending: usize) {
    gpu_asm!("cp.async.wait_group {pending};");
}
