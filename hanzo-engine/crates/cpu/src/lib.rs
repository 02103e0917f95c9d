//! The CPU kernels of hanzo-engine: slices in and out, with SIMD chosen at run time.
//!
//! Every kernel gives each output one fixed order of floating-point additions. Its bits therefore do
//! not depend on the number of threads, or on which other tokens are in the call.
//!
//! This crate is internal to hanzo-engine and has no stable API. Shapes are the caller's to check: a
//! mismatch is a panic.

#![expect(clippy::needless_range_loop, reason = "kernels index several arrays by constants")]

mod activation;
mod attention;
mod buffer;
mod dtype;
mod float;
mod matrix;
mod pool;
mod quant;
mod recurrent;
mod rowwise;
mod simd;
#[cfg(test)]
mod tests;

pub use activation::Activation;
pub use attention::{AttentionParams, CacheType, PagedKvCache, PagedLatentCache};
pub use buffer::EntryStorage;
pub use dtype::{BlockCoding, DType};
pub use matrix::{MappedBytes, Matrix, MatrixSource, RowScratch};
pub use quant::{Codebook, QuantBlock, widen_e4m3};
pub use recurrent::{Recurrence, RecurrenceInputs, StateSlots};
pub use simd::Isa;

/// Without optimization the kernels are too slow to use.
pub const IS_OPTIMIZED: bool = !matches!(env!("OPT_LEVEL").as_bytes(), b"0");

/// An instruction set and the threads that run it. The kernels are its methods.
pub struct Cpu {
    isa: Isa,
    pool: pool::Pool,
}

impl Cpu {
    /// Starts `threads - 1` workers; the thread that calls a kernel is the last one.
    pub fn new(isa: Isa, threads: usize) -> std::io::Result<Self> {
        Ok(Self { isa, pool: pool::Pool::new(threads)? })
    }
}

#[cfg(target_endian = "big")]
compile_error!("the kernels read little-endian weights in place");
