//! A model's place in a cluster, and the tensors that go between ranks.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use burn::tensor::Tensor;
use hanzo_engine_core::Result;

use crate::Backend;
use crate::ahead::Prefetcher;
use crate::distributed::{ProcessGroup, Split};

pub struct Rank {
    pub group: Arc<ProcessGroup>,
    pub split: Split,
    /// Those that it has all of, or a part of.
    pub layers: Range<usize>,
    /// The numbers of all the ranks' CUDA devices, if NCCL is to make the sums.
    pub nccl_devices: Option<Range<usize>>,
    /// How many blocks could not be divided, so that every rank has them whole.
    pub replicated_blocks: AtomicUsize,
    pub prefetcher: Prefetcher,
}

impl Rank {
    pub fn is_leader(&self) -> bool {
        self.group.rank == 0
    }

    /// Every rank's `x`, side by side.
    pub fn all_gather(&self, x: Tensor<2>, backend: &dyn Backend) -> Result<Tensor<2>> {
        let [rows, _] = x.dims();
        let parts = self.group.all_gather_floats(&backend.download(x)?)?;
        let mut joined = Vec::with_capacity(parts.iter().map(Vec::len).sum());
        for row in 0..rows {
            parts
                .iter()
                .for_each(|part| joined.extend(&part[row * (part.len() / rows)..][..part.len() / rows]));
        }
        let width = joined.len() / rows;
        Ok(backend.upload(joined, width))
    }

    /// Whether each rank has a part of the embeddings and the head. With NCCL, logits had better stay on one device.
    pub fn shards_vocabulary(&self) -> bool {
        self.split == Split::Tensor && self.nccl_devices.is_none()
    }

    /// The sum of every rank's `x`.
    pub fn all_reduce(&self, x: Tensor<2>, next_block: usize, backend: &dyn Backend) -> Result<Tensor<2>> {
        #[cfg(feature = "nccl")]
        if let Some(devices) = self.nccl_devices.clone() {
            use burn::tensor::distributed::{ReduceOperation, all_reduce};
            // NCCL would wait for ever for a rank that has failed.
            self.group.all_gather(&())?;
            let devices = devices.map(burn::tensor::Device::cuda).collect();
            return Ok(all_reduce(x, ReduceOperation::Sum, devices).resolve());
        }
        let [_, width] = x.dims();
        Ok(backend.upload(
            self.group.all_reduce(backend.download(x)?, self.prefetcher.prefetch_chunks(next_block))?,
            width,
        ))
    }
}
