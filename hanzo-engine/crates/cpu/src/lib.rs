//! The CPU kernels of hanzo-engine: slices in and out, with SIMD chosen at run time.
//!
//! This crate is to the engine what ggml's CPU backend is to llama.cpp, without the graph: each kernel is a
//! method of [`Cpu`] that runs at once, on its thread pool. Activations are row-major `f32`, with a row for
//! each token.
//!
//! | Module | Holds |
//! |---|---|
//! | `dtype`, `quant` | The weight formats, and quantization to them |
//! | `matrix` | Weights repacked into panels; `matmul`, and `grouped_gemm` for experts |
//! | `attention` | The paged KV cache and `paged_attention`; latent (MLA) and compressed attention |
//! | `encoder_attention`, `local_attention` | Attention with no KV cache, over whole sequences or a short window |
//! | `channelwise` | Depthwise convolutions, the snake activation and residual sums |
//! | `recurrent` | The causal convolution, and the scan of Gated DeltaNet and Mamba-2 |
//! | `rowwise`, `trailing_rope`, `streams`, `activation`, `hadamard`, `permute`, `logits` | Norms, RoPE, activations and the other cheap operations |
//! | `simd`, `microkernel` | The vector trait that kernels are written against, and the float inner loop |
//! | `thread_pool`, `buffer` | Threads and memory |
//!
//! Every kernel is batch-invariant: it gives each output one fixed order of floating-point additions, so the
//! output's bits depend neither on the number of threads nor on the other tokens in the call.
//!
//! This crate is internal to hanzo-engine and has no stable API. The caller checks shapes; a mismatch is a
//! panic.

#![expect(clippy::needless_range_loop, reason = "kernels index several arrays by constants")]

mod activation;
mod attention;
mod buffer;
mod channelwise;
mod dtype;
mod encoder_attention;
mod hadamard;
mod local_attention;
mod logits;
mod matrix;
mod microkernel;
mod permute;
mod quant;
mod recurrent;
mod rowwise;
mod simd;
mod streams;
#[cfg(test)]
mod tests;
mod thread_pool;
mod trailing_rope;

pub use activation::Activation;
pub use attention::{AttentionParams, CacheType, PagedKvCache, PagedLatentCache};
pub use buffer::EntryStorage;
pub use dtype::{BlockCoding, DType};
pub use encoder_attention::{EncoderAttentionParams, RelativeBias};
pub use local_attention::LocalAttentionParams;
pub use matrix::{MappedBytes, Matrix, MatrixSource, Residency, RowScratch, memory_reserved_for_repacking};
pub use quant::{Codebook, QuantBlock, widen_e4m3};
pub use recurrent::{Recurrence, RecurrenceInputs, StateSlots};
pub use simd::Isa;
pub use thread_pool::PoolUsage;
pub use trailing_rope::TrailingRope;

/// Whether this crate was compiled with optimization. Without it the kernels are too slow to use.
pub const IS_OPTIMIZED: bool = !matches!(env!("OPT_LEVEL").as_bytes(), b"0");

/// An instruction set and the threads that run it. The kernels are its methods.
pub struct Cpu {
    isa: Isa,
    pool: thread_pool::ThreadPool,
    repack_queue: matrix::RepackQueue,
}

impl Cpu {
    /// Starts `threads - 1` worker threads. The thread that calls a kernel works too, which makes `threads`.
    pub fn new(isa: Isa, threads: usize) -> std::io::Result<Self> {
        Ok(Self { isa, pool: thread_pool::ThreadPool::new(threads)?, repack_queue: Default::default() })
    }

    /// How much of the kernels' work so far could be shared among threads.
    pub fn pool_usage(&self) -> PoolUsage {
        self.pool.usage()
    }
}

#[cfg(target_endian = "big")]
compile_error!("the kernels read little-endian weights in place");
