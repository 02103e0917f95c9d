//! A model's place in a cluster, and the tensors that go between ranks.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use burn::tensor::Tensor;

use super::Backend;
use super::ahead::Openers;
use crate::cluster::Group;
use crate::{Result, Split};

pub(crate) struct Rank {
    pub group: Arc<Group>,
    pub split: Split,
    /// Those that it has all of, or a part of.
    pub layers: Range<usize>,
    /// The numbers of all the ranks' CUDA devices, if NCCL is to make the sums.
    pub nccl_devices: Option<Range<usize>>,
    /// How many blocks could not be divided, so that every rank has them whole.
    pub whole_blocks: AtomicUsize,
    pub openers: Openers,
}

impl Rank {
    pub fn is_leader(&self) -> bool {
        self.group.rank == 0
    }

    /// Every rank's `x`, side by side.
    pub fn join(&self, x: Tensor<2>, backend: &dyn Backend) -> Result<Tensor<2>> {
        let [rows, _] = x.dims();
        let parts = self.group.gather_floats(&backend.download(x)?)?;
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
    pub fn divides_vocabulary(&self) -> bool {
        self.split == Split::Tensor && self.nccl_devices.is_none()
    }

    /// The sum of every rank's `x`.
    pub fn sum(&self, x: Tensor<2>, next_block: usize, backend: &dyn Backend) -> Result<Tensor<2>> {
        #[cfg(feature = "nccl")]
        if let Some(devices) = self.nccl_devices.clone() {
            use burn::tensor::distributed::{ReduceOperation, all_reduce};
            // NCCL would wait for ever for a rank that has failed.
            self.group.gather(&())?;
            let devices = devices.map(burn::tensor::Device::cuda).collect();
            return Ok(all_reduce(x, ReduceOperation::Sum, devices).resolve());
        }
        let [_, width] = x.dims();
        Ok(backend.upload(self.group.sum(backend.download(x)?, self.openers.reader(next_block))?, width))
    }
}
