//! Where a tensor is in a file, whatever the file's format.

use std::collections::BTreeMap;
use std::sync::Arc;

use hanzo_engine_kernels::DType;
use memmap2::Mmap;

use super::file::{CUT_SHORT, ModelFile};
use crate::{Error, Result};

pub(crate) type Tensors = BTreeMap<String, StoredTensor>;

#[derive(Clone, Debug)]
pub(crate) struct StoredTensor {
    /// Its name in the file.
    pub name: String,
    /// Outermost dimension first.
    pub shape: Vec<usize>,
    /// The name of the type if it is not one of ours. That is an error only if the tensor is needed.
    pub dtype: Result<DType, String>,
    /// For each row as the model wants it, its position in the file.
    pub row_order: Option<Vec<usize>>,
    file: Arc<ModelFile>,
    offset: u64,
}

impl StoredTensor {
    /// Checks that the shape is sane and that the data lies inside the file.
    pub(super) fn new(
        file: &Arc<ModelFile>,
        name: String,
        shape: Vec<usize>,
        dtype: Result<DType, String>,
        offset: u64,
    ) -> Result<Self> {
        let invalid = |reason: &str| Error::file(&file.path, format!("the tensor `{name}` {reason}"));
        let elements =
            shape.iter().try_fold(size_of::<f64>(), |product, &len| product.checked_mul(len.max(1)));
        if elements.is_none() {
            return Err(invalid(&format!("has the impossible shape {shape:?}; the file is damaged")));
        }
        if let Ok(dtype) = dtype
            && !shape.last().unwrap_or(&1).is_multiple_of(dtype.block_len())
        {
            return Err(invalid(&format!("has rows that are not whole {dtype} blocks; the file is damaged")));
        }
        let len = dtype.as_ref().map_or(0, |dtype| dtype.bytes_for(shape.iter().product()));
        if offset.saturating_add(len as u64) > file.len {
            return Err(invalid(&format!("ends after the last of {} bytes: {CUT_SHORT}", file.len)));
        }
        Ok(Self { name, shape, dtype, row_order: None, file: Arc::clone(file), offset })
    }

    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn supported_dtype(&self) -> Result<DType> {
        self.dtype.clone().map_err(|name| Error::UnsupportedTensorType { tensor: self.name.clone(), name })
    }

    pub fn map(&self) -> Result<Mmap> {
        self.file.map(self.offset, self.supported_dtype()?.bytes_for(self.elements()))
    }
}
