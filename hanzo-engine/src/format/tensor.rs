//! Where a tensor is in a file, whatever the file's format.

use std::collections::BTreeMap;
use std::sync::Arc;

use hanzo_engine_kernels::{DType, Mapped};
use memmap2::{Mmap, MmapMut};

use super::Fold;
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
    /// For each row as the model wants it, its position in the file. In a stack, that is within each matrix.
    pub row_order: Option<Vec<usize>>,
    pub fold: Option<Arc<Fold>>,
    file: Arc<ModelFile>,
    offset: u64,
    view: View,
}

/// How the bytes that a tensor shows are made from those in its file.
#[derive(Clone, Debug)]
enum View {
    Direct,
    /// The last two dimensions are exchanged.
    Transposed,
    /// The file has each block's codes in order, and these scales apart.
    Mxfp4(Box<StoredTensor>),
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
        Ok(Self {
            name,
            shape,
            dtype,
            row_order: None,
            fold: None,
            file: Arc::clone(file),
            offset,
            view: View::Direct,
        })
    }

    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn supported_dtype(&self) -> Result<DType> {
        self.dtype.clone().map_err(|name| Error::UnsupportedTensorType { tensor: self.name.clone(), name })
    }

    /// The same floats with the last two dimensions exchanged.
    pub fn transposed(mut self) -> Self {
        if let [.., rows, columns] = &mut self.shape[..] {
            std::mem::swap(rows, columns);
            self.view = View::Transposed;
        }
        self
    }

    /// Joins MXFP4 codes and their scales, which transformers saves as two tensors of bytes.
    pub fn with_mxfp4_scales(mut self, scales: Self) -> Result<Self> {
        let are_bytes =
            [&self, &scales].iter().all(|tensor| tensor.dtype.as_ref().is_err_and(|name| name == "U8"));
        if !are_bytes
            || scales.shape.is_empty()
            || self.shape.split_last() != Some((&MXFP4_CODE_BYTES, &scales.shape))
        {
            return Err(Error::InvalidModel(format!(
                "`{}` and `{}` are not MXFP4 blocks and their scales",
                self.name, scales.name
            )));
        }
        self.shape.pop();
        self.shape.last_mut().into_iter().for_each(|blocks| *blocks *= DType::MXFP4.block_len());
        Ok(Self { dtype: Ok(DType::MXFP4), view: View::Mxfp4(Box::new(scales)), ..self })
    }

    /// Whether its file has it as the model wants it.
    pub fn is_direct(&self) -> bool {
        matches!(self.view, View::Direct) && self.row_order.is_none()
    }

    /// Its place in a map of the whole file, which can outlast loading. It must be direct.
    pub fn mapped(&self) -> Result<Mapped> {
        let (start, len) = (self.offset as usize, self.supported_dtype()?.bytes_for(self.elements()));
        Ok(Mapped { map: self.file.map_whole()?, bytes: start..start + len })
    }

    pub fn map(&self) -> Result<Mmap> {
        let dtype = self.supported_dtype()?;
        let (len, size) = (dtype.bytes_for(self.elements()), dtype.block_bytes());
        match (&self.view, &self.shape[..]) {
            (View::Transposed, &[.., rows, columns]) => {
                let stored = self.file.map(self.offset, len)?;
                made(len, size, |at, value| {
                    let (matrix, row, column) = (at / (rows * columns), at / columns % rows, at % columns);
                    value.copy_from_slice(
                        &stored[((matrix * columns + column) * rows + row) * size..][..size],
                    );
                })
            }
            (View::Mxfp4(scales), _) => {
                let codes = self.file.map(self.offset, len / size * MXFP4_CODE_BYTES)?;
                let scales = scales.file.map(scales.offset, len / size)?;
                made(len, size, |at, block| {
                    let code =
                        |index: usize| codes[at * MXFP4_CODE_BYTES + index / 2] >> (index % 2 * 4) & 15;
                    block[0] = scales[at];
                    (0..MXFP4_CODE_BYTES).for_each(|index| {
                        block[1 + index] = code(index) | code(MXFP4_CODE_BYTES + index) << 4
                    });
                })
            }
            _ => self.file.map(self.offset, len),
        }
    }
}

const MXFP4_CODE_BYTES: usize = 16;

/// `len` bytes, which `write` fills `size` at a time.
fn made(len: usize, size: usize, write: impl Fn(usize, &mut [u8])) -> Result<Mmap> {
    let failed = |error| Error::OutOfMemory(format!("cannot rearrange a tensor: {error}"));
    let mut bytes = MmapMut::map_anon(len).map_err(failed)?;
    bytes.chunks_exact_mut(size).enumerate().for_each(|(at, part)| write(at, part));
    bytes.make_read_only().map_err(failed)
}
