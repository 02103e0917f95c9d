//! Lists of cache rows that are on a GPU.

use std::sync::Arc;

use hanzo_engine_gpu::DeviceRowLists;
use hanzo_engine_types::LatentReads;

use super::GpuBackend;
use crate::RowLists;

#[derive(Clone)]
pub struct GpuRowLists {
    lists: DeviceRowLists,
    backend: GpuBackend,
}

impl GpuRowLists {
    pub(crate) fn max_len(&self) -> usize {
        self.lists.layout().max_len
    }

    pub(crate) fn download(&self) -> LatentReads {
        let lists = self.backend.gpu().download_row_lists(&self.lists);
        lists.unwrap_or_else(|error| panic!("the GPU has failed: {}", error.0))
    }
}

impl GpuBackend {
    /// Wraps lists that are on this GPU.
    pub(super) fn row_lists(&self, lists: DeviceRowLists) -> RowLists {
        RowLists::OnGpu(GpuRowLists { lists, backend: self.clone() })
    }

    /// Returns the lists on this GPU, copying them here if they are on the host or on another device.
    pub(super) fn device_row_lists(&self, lists: &RowLists) -> DeviceRowLists {
        match lists {
            RowLists::OnGpu(own) if Arc::ptr_eq(&own.backend.0, &self.0) => own.lists.clone(),
            _ => self.gpu().upload_row_lists(&lists.to_host()),
        }
    }
}
