//! The compute backends: the coarse operations that models are written in, and the devices that run them.
//!
//! A model never names a device. It calls the [`Backend`] trait, whose operations are coarse (a matmul, a norm,
//! paged attention) so that each is one kernel launch or one parallel loop. There are three implementations:
//!
//! | Module | Runs on | Used for |
//! |---|---|---|
//! | `cpu` | The SIMD kernels of `hanzo-engine-cpu` | Inference on a CPU |
//! | [`gpu`] | The CubeCL kernels of `hanzo-engine-gpu` | Inference with CUDA, Metal or Vulkan |
//! | `reference` | Burn's own tensor operations | The oracle that the other two are tested against |
//!
//! A new operation needs all three, and a case in `check`.
//!
//! Activations are F32 Burn tensors of shape `[tokens, width]`, with the tokens of all sequences packed together.
//! Weights ([`Matrices`], [`GroupedMatrices`]) and caches ([`KvCache`], [`LatentCache`], [`StateSlots`]) are
//! opaque, so that each backend can keep them in the layout that its kernels want.
//!
//! [`Backends`] says which backend runs each layer of a model. [`distributed`] connects the ranks of a model that
//! is spread over several processes or GPUs.

#![expect(missing_docs, reason = "internal names need a comment only where it adds something")]

mod cache;
mod check;
mod composed;
mod cpu;
mod cross_attention;
mod cuda_graph;
mod device_map;
pub mod distributed;
#[cfg_attr(not(feature = "gpu"), path = "no_gpu.rs")]
pub mod gpu;
mod hyper_connection;
mod info;
mod kernels;
mod logits;
mod matmul;
mod ops;
mod reference;
mod routing;
mod row_lists;

pub use cache::{CacheStore, KvCache, LatentCache, PartialAttention, StateSlots};
pub use check::check_kernels;
pub use cross_attention::{CrossAttentionKv, contiguous_block_table, non_causal_spans};
pub use cuda_graph::{CudaGraphRunner, DeviceTables, ForwardFn, GraphStep, HostTables, ValueRows};
pub use device_map::{Backends, with_device_stream};
pub use distributed::rank::Rank;
pub use hanzo_engine_cpu::PoolUsage;
pub use hyper_connection::{MAX_STREAMS, Sinkhorn, StreamWeights};
pub use info::{FastKernel, GpuInfo, GpuOptions, KernelCheck, OpenGpu};
pub use kernels::Kernels;
pub use logits::{BatchOutput, select_top_k};
pub use matmul::{ColumnOrder, GroupIds, GroupedMatrices, GroupedSource, LinearSource, Matrices};
pub use ops::{Backend, HeadNorms};
pub use routing::{LoadedRouter, Routes, top_k_indices};
pub use row_lists::{RowLists, Sparsity};
