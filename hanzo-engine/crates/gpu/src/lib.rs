//! The GPU kernels of hanzo-engine: buffers in and out, written once in CubeCL for CUDA, Vulkan and Metal.
//!
//! Each operation is a method of [`Gpu`], which allocates the output and launches a `#[cube]` kernel without
//! waiting for it. Activations are row-major F32, with a row for each token. Every kernel has a portable form
//! that needs only 32-bit arithmetic and shared memory. Matmul and paged attention also have *fast* forms,
//! on tensor cores or on integer dot products. Those read the same data, and the `self_check` module tries each
//! on the user's device before it is used.
//!
//! CubeCL has its own words for CUDA's, and a few more recur here:
//!
//! | Here | Means |
//! |---|---|
//! | unit, `UNIT_POS` | A thread, and `threadIdx` |
//! | cube, `CUBE_POS` | A thread block, and `blockIdx` |
//! | plane, lane | A warp, and a thread's index in it |
//! | `#[comptime]` | A template parameter: the kernel is compiled for each value |
//! | word | 32 bits, the unit of buffer lengths and indices |
//! | spare | A unit or cube that exists only because a launch is rounded up |
//!
//! Kernels index without checks. Before each launch, the `bounds` module checks on the host every length and
//! index that the kernel relies on, and panics if one is wrong.
//!
//! This crate is internal to hanzo-engine and has no stable API.

// A kernel takes each buffer as an argument, and has no iterators.
#![allow(clippy::too_many_arguments, clippy::needless_range_loop)]

mod activation;
mod attention;
mod bounds;
mod cooperative;
mod cuda_graph;
mod device;
mod driver;
mod failures;
mod floats;
mod hadamard;
mod hyper_connection;
mod launch;
mod matrix;
mod memory;
mod ptx;
mod recurrent;
mod routing;
mod rowwise;
mod sampling;
mod self_check;
mod stream;
mod weighted_sum;

pub use attention::{
    AttentionLayout, AttentionMetadata, DeviceAttentionMetadata, DeviceRowLists, PagedAttentionArgs,
    PagedKvCache, PagedLatentCache, RowListLayout, RowListTable,
};
pub use cubecl::client::Graph;
pub use cubecl::server::Handle;
pub use device::{Adapter, Error, Gpu, KernelChoice};
#[cfg(feature = "nccl")]
pub use driver::nccl_version;
pub use matrix::{ExpertMatrices, InputActivation, LinearSource, Matrices};
pub use recurrent::{DeviceSegments, SegmentLayout, SegmentTable, StateSlots};
pub use routing::router_parameters;
pub use rowwise::{Norm, RopeInput};
pub use sampling::{SamplingInputs, SamplingLayout};
pub use self_check::Verdict;
pub use stream::with_stream;
