//! One rank's part of a distributed model, and the collectives on its tensors.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use burn::tensor::Tensor;
use hanzo_engine_core::Result;

use super::prefetch::Prefetcher;
use super::{ProcessGroup, Split};
use crate::Backend;

pub struct Rank {
    pub group: Arc<ProcessGroup>,
    pub split: Split,
    /// The decoder layers that this rank runs: all of them under tensor parallelism, or else its pipeline stage.
    pub layers: Range<usize>,
    /// The CUDA device numbers of all ranks, if all-reduce goes through NCCL.
    pub nccl_devices: Option<Range<usize>>,
    /// Counts the attention and feed-forward blocks that could not be sharded, and that every rank computes in full.
    pub replicated_blocks: AtomicUsize,
    pub prefetcher: Prefetcher,
}

impl Rank {
    pub fn is_leader(&self) -> bool {
        self.group.rank == 0
    }

    /// Whether every rank has a shard of every layer, as opposed to a pipeline stage of whole layers.
    pub fn is_tensor_parallel(&self) -> bool {
        self.split == Split::Tensor
    }

    /// Whether the embeddings and the LM head are sharded too. With NCCL they are not, so logits stay on one device.
    pub fn shards_vocabulary(&self) -> bool {
        self.is_tensor_parallel() && self.nccl_devices.is_none()
    }

    /// Concatenates every rank's `x` along the columns, in rank order.
    pub fn all_gather(&self, x: Tensor<2>, backend: &dyn Backend) -> Result<Tensor<2>> {
        let [rows, _] = x.dims();
        let shards = self.group.all_gather_floats(&backend.download(x)?)?;
        let mut gathered = Vec::with_capacity(shards.iter().map(Vec::len).sum());
        for row in 0..rows {
            for shard in &shards {
                let shard_width = shard.len() / rows;
                gathered.extend(&shard[row * shard_width..][..shard_width]);
            }
        }
        let width = gathered.len() / rows;
        Ok(backend.upload(gathered, width))
    }

    /// Sums `x` over all ranks. While it waits for the others, a CPU prefetches the weights of `next_block`.
    pub fn all_reduce(&self, x: Tensor<2>, next_block: usize, backend: &dyn Backend) -> Result<Tensor<2>> {
        #[cfg(feature = "nccl")]
        if let Some(devices) = self.nccl_devices.clone() {
            use burn::tensor::distributed::{ReduceOperation, all_reduce};
            // NCCL would wait for ever for a rank that has failed, so first pass a barrier that notices failures.
            self.group.all_gather(&())?;
            let devices = devices.map(burn::tensor::Device::cuda).collect();
            return Ok(all_reduce(x, ReduceOperation::Sum, devices).resolve());
        }
        let [_, width] = x.dims();
        let values = backend.download(x)?;
        let sum = self.group.all_reduce(values, self.prefetcher.prefetch_chunks(next_block))?;
        Ok(backend.upload(sum, width))
    }
}
