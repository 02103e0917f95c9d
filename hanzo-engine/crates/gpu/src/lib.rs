//! The GPU kernels of hanzo-engine: buffers in and out, written once in CubeCL for CUDA, Vulkan and Metal.
//!
//! Each kernel has a portable form that needs only 32-bit arithmetic and shared memory. Products and
//! attention have a second form for NVIDIA's matrix units, over the same data.
//!
//! Kernels index without checks. Each launch first checks on the host, in `bounds`, every length and index that its
//! kernel relies on, and panics if one is wrong.
//!
//! This crate is internal to hanzo-engine and has no stable API.

mod attention;
mod best;
mod bounds;
mod device;
mod floats;
mod matrix;
mod mixing;
mod ptx;
mod recurrent;
mod rowwise;

pub use attention::{
    AttentionLayout, AttentionMetadata, DeviceAttentionMetadata, PagedAttentionArgs, PagedKvCache,
    PagedLatentCache,
};
pub use best::read_top_k;
pub use cubecl::client::Graph;
pub use cubecl::server::Handle;
pub use device::{Adapter, Error, Gpu, with_stream};
pub use matrix::{ExpertMatrices, InputActivation, LinearSource, Matrices};
pub use recurrent::StateSlots;
pub use rowwise::{Norm, RopeInput};
