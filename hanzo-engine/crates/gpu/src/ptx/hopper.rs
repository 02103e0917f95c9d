//! Hopper's asynchronous instructions: `wgmma`, which a group of four warps runs, and bulk copies to shared
//! memory.
//!
//! The sums of a running `wgmma` must not be moved, so they are in named registers that the compiler does not
//! manage.

use cubecl::prelude::*;

use super::loaded;
use crate::floats::{Floats, Words};

/// Declares the sums for `octets` octets of tokens, as zeros. A kernel does this once, outside any loop or
/// branch.
#[cube]
pub(crate) fn declare_sums(#[comptime] octets: usize) {
    let count = comptime![4 * octets];
    gpu_asm!(".reg .f32 sum<{count}>;");
    #[unroll]
    for index in 0..count {
        zero_sum(index);
    }
}

#[cube]
fn zero_sum(#[comptime] index: usize) {
    gpu_asm!("mov.f32 sum{index}, 0f00000000;");
}

/// One octet's sums, laid out as those of `mma`.
#[cube]
pub(crate) fn sums_of(#[comptime] octet: usize) -> Floats {
    let mut sums = Floats::new(0.0);
    #[unroll]
    for index in 0..4usize {
        let register = comptime![4 * octet + index];
        let sum: f32;
        gpu_asm!("mov.f32 {d}, sum{register};", d = out(_) sum, options(nomem));
        sums.insert(index, sum);
    }
    sums
}

/// Starts to add the product of each warp's 16×16 fragment of weights and some activations in shared memory.
///
/// From `address` on, each octet has two 8×8 blocks of activations, one after the other, and the next octet's
/// are `stride` bytes later.
#[cube]
pub(crate) fn wgmma_start(
    weights: Words,
    address: u32,
    #[comptime] stride: usize,
    #[comptime] octets: usize,
    #[comptime] is_bf16: bool,
) {
    let (kind, tokens) = (comptime![if is_bf16 { "bf16" } else { "f16" }], comptime![8 * octets]);
    let sums = comptime![Vec::from_iter((0..4 * octets).map(|index| format!("sum{index}"))).join(", ")];
    // A descriptor has the address, the distance between the blocks, and the stride, all in units of 16
    // bytes.
    let descriptor = u64::cast_from(address >> 4) | comptime![8_u64 << 16 | (stride as u64 / 16) << 32];
    gpu_asm!(
        "wgmma.mma_async.sync.aligned.m64n{tokens}k16.f32.{kind}.{kind} {{{sums}}}, {a}, {b}, 1, 1, 1, 0;",
        a = in(_) loaded::<Words>(weights), b = in(_) descriptor,
    );
}

/// Copies a register at this very point, given a `zero` that the compiler cannot foresee. The compiler would
/// put off a plain copy until the `wgmma`s had started, and then run those one at a time.
#[cube]
pub(crate) fn copied(word: u32, zero: u32) -> u32 {
    let out: u32;
    gpu_asm!(
        "or.b32 {d}, {a}, {b};",
        a = in(_) loaded::<u32>(word), b = in(_) loaded::<u32>(zero), d = out(_) out, options(nomem),
    );
    out
}

/// Must come between writing the weights' registers and the `wgmma`s that read them.
#[cube]
pub(crate) fn wgmma_fence() {
    gpu_asm!("wgmma.fence.sync.aligned;");
}

/// Closes a group of `wgmma`s.
#[cube]
pub(crate) fn wgmma_commit() {
    gpu_asm!("wgmma.commit_group.sync.aligned;");
}

/// Waits until at most the last `pending` groups of `wgmma`s are still running.
#[cube]
pub(crate) fn wgmma_wait(#[comptime] pending: usize) {
    gpu_asm!("wgmma.wait_group.sync.aligned {pending};");
}

/// Converts a generic pointer to an address in shared memory.
#[cube]
pub(crate) fn shared_address(start: *const Words) -> u32 {
    let out: u64;
    gpu_asm!("cvta.to.shared.u64 {d}, {p};", p = mem_inout(_) start, d = out(_) out, options(explicit_mem));
    u32::cast_from(out)
}

/// Initializes the eight bytes at `barrier` as an `mbarrier` that announces one copy at a time.
#[cube]
pub(crate) fn prepare_barrier(barrier: u32) {
    gpu_asm!("mbarrier.init.shared::cta.b64 [{b}], 1;", b = in(_) loaded::<u32>(barrier));
}

/// Makes newly initialized barriers visible to bulk copies.
#[cube]
pub(crate) fn publish_barriers() {
    gpu_asm!("fence.proxy.async.shared::cta;");
}

/// Starts a bulk copy from global to shared memory, which `barrier` announces when it is complete.
#[cube]
pub(crate) fn start_copy(from: *const Words, to: u32, barrier: u32, #[comptime] bytes: usize) {
    gpu_asm!(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [{b}], {bytes};",
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [{to}], [{from}], {bytes}, [{b}];",
        from = mem_in(_) from, to = in(_) loaded::<u32>(to), b = in(_) loaded::<u32>(barrier), options(explicit_mem),
    );
}

/// Waits for the copy that `barrier` announces in this round, counted from zero.
#[cube]
pub(crate) fn await_copy(barrier: u32, round: u32) {
    let parity = round % 2;
    gpu_asm!(
        "{{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [{b}], {p}; @!done bra again; }}",
        b = in(_) loaded::<u32>(barrier), p = in(_) parity,
    );
}
