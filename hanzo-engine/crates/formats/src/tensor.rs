//! Where a tensor is in a file, whatever the file's format.

use std::collections::BTreeMap;
use std::sync::Arc;

use hanzo_engine_core::{Error, Result, machine};
use hanzo_engine_cpu::{DType, Isa, MappedBytes, MatrixSource, RowScratch};
use memmap2::{Mmap, MmapMut};

use crate::InputTransform;
use crate::file::{CUT_SHORT, ModelFile};

pub type Tensors = BTreeMap<String, StoredTensor>;

#[derive(Clone, Debug)]
pub struct StoredTensor {
    /// Its name in the file.
    pub name: String,
    /// Outermost dimension first.
    pub shape: Vec<usize>,
    /// The name of the type if it is not one of ours. That is an error only if the tensor is needed.
    pub dtype: Result<DType, String>,
    /// For each row as the model wants it, its position in the file. In a stack, that is within each matrix.
    pub row_order: Option<Vec<usize>>,
    pub input_transform: Option<Arc<InputTransform>>,
    pub(super) file: Arc<ModelFile>,
    offset: u64,
    view: View,
}

/// How the bytes that a tensor shows are made from those in its file.
#[derive(Clone)]
enum View {
    Direct,
    /// The file has its rows as the kernels want them.
    Panels,
    /// They are worked out whenever they are needed.
    Made(Arc<Maker>),
}

type Maker = dyn Fn(&mut [u8]) -> Result<()> + Send + Sync;

impl std::fmt::Debug for View {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("View")
    }
}

/// A tensor's bytes, while they are mapped.
pub struct MappedTensor {
    dtype: DType,
    elements: usize,
    bytes: Bytes,
}

enum Bytes {
    Rows(Mmap),
    Panels(MappedBytes),
}

impl MappedTensor {
    /// All of it as one matrix.
    pub fn as_matrix(&self, columns: usize) -> MatrixSource<'_> {
        match &self.bytes {
            Bytes::Rows(rows) => MatrixSource::new(self.dtype, columns, rows),
            Bytes::Panels(panels) => {
                MatrixSource::from_panels(self.dtype, self.elements / columns, columns, panels)
            }
        }
    }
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
            input_transform: None,
            file: Arc::clone(file),
            offset,
            view: View::Direct,
        })
    }

    pub fn element_count(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn supported_dtype(&self) -> Result<DType> {
        self.dtype.clone().map_err(|name| Error::unsupported_tensor_type(&self.name, name))
    }

    pub fn columns(&self) -> usize {
        self.shape.last().copied().unwrap_or(1)
    }

    pub(super) fn invalid(&self, fault: impl std::fmt::Display) -> Error {
        Error::file(&self.file.path, format!("the tensor `{}` {fault}", self.name))
    }

    /// The same bytes of its file, read as something else.
    pub(super) fn read_as(&self, dtype: DType, shape: Vec<usize>) -> Result<Self> {
        Self::new(&self.file, self.name.clone(), shape, Ok(dtype), self.offset)
    }

    /// Says that its file has it in panels, which the kernels read in place.
    pub(super) fn in_panels(self) -> Result<Self> {
        let (dtype, columns) = (self.supported_dtype()?, self.columns());
        let is_sound = self.element_count() > 0
            && !dtype.is_transcoded()
            && dtype.packed_dtype(columns) == dtype
            && self.offset.is_multiple_of(4);
        if !is_sound
            || self.offset.saturating_add(dtype.packed_bytes(self.element_count() / columns, columns) as u64)
                > self.file.len
        {
            return Err(self.invalid("does not fit its place; the file is damaged"));
        }
        Ok(Self { view: View::Panels, ..self })
    }

    /// A tensor in this one's place, whose bytes `make` writes over zeros.
    pub fn derived(
        &self,
        dtype: DType,
        shape: Vec<usize>,
        make: impl Fn(&mut [u8]) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self {
            dtype: Ok(dtype),
            shape,
            row_order: None,
            input_transform: None,
            view: View::Made(Arc::new(make)),
            ..self.clone()
        }
    }

    /// The same floats with the last two dimensions exchanged.
    pub fn transposed(self) -> Self {
        let (&[.., columns, rows], Ok(dtype)) = (&self.shape[..], self.dtype.clone()) else { return self };
        let (shape, size) =
            ([&self.shape[..self.shape.len() - 2], &[rows, columns]].concat(), dtype.block_bytes());
        self.clone().derived(dtype, shape, move |bytes| {
            if dtype.is_quantized() {
                return Err(self.invalid("is quantized, so it cannot be transposed"));
            }
            let stored = self.bytes()?;
            par_fill_rows(bytes, size * columns, |at, row| {
                for (column, value) in row.chunks_exact_mut(size).enumerate() {
                    value.copy_from_slice(
                        &stored[((at / rows * columns + column) * rows + at % rows) * size..][..size],
                    );
                }
            })
        })
    }

    /// Some of its floats, as a strided view in PyTorch takes them. `start` and `strides` count elements.
    pub fn strided(&self, shape: Vec<usize>, start: usize, strides: Vec<usize>) -> Result<Self> {
        let dtype = self.supported_dtype()?;
        if dtype.is_quantized() {
            return Err(self.invalid("is quantized, so it cannot be rearranged"));
        }
        let reach = |(len, stride): (&usize, &usize)| len.saturating_sub(1).saturating_mul(*stride);
        let last = shape.iter().zip(&strides).map(reach).fold(start, usize::saturating_add);
        let elements = shape.iter().fold(1, |product: usize, &len| product.saturating_mul(len.max(1)));
        if last >= self.element_count() || elements > self.element_count() {
            return Err(self.invalid("is a view that is larger than what is stored of it"));
        }
        let (whole, size) = (self.clone(), dtype.block_bytes());
        Ok(self.derived(dtype, shape.clone(), move |bytes| {
            let stored = whole.bytes()?;
            par_fill_rows(bytes, size, |mut index, value| {
                let mut place = start;
                for (len, stride) in shape.iter().zip(&strides).rev() {
                    place += index % len * stride;
                    index /= len;
                }
                value.copy_from_slice(&stored[place * size..][..size]);
            })
        }))
    }

    /// Whether its file has it row after row, as the model wants it.
    pub fn is_plain_row_major(&self) -> bool {
        matches!(self.view, View::Direct) && self.row_order.is_none()
    }

    pub fn is_in_panels(&self) -> bool {
        matches!(self.view, View::Panels)
    }

    /// Whether it is stored as the same bytes as another.
    pub fn has_same_bytes(&self, other: &Self) -> Result<bool> {
        if self.shape != other.shape
            || self.dtype != other.dtype
            || self.input_transform != other.input_transform
        {
            return Ok(false);
        }
        // A file of panels holds equal tensors once.
        Ok(match self.is_in_panels() && other.is_in_panels() {
            true => self.offset == other.offset,
            false => self.bytes()?[..] == other.bytes()?[..],
        })
    }

    /// Its place in a map of the whole file, which can outlast loading. It must be direct, or in panels.
    pub fn map_in_place(&self) -> Result<MappedBytes> {
        let (dtype, start, columns) = (self.supported_dtype()?, self.offset as usize, self.columns());
        let len = if self.is_in_panels() {
            dtype.packed_bytes(self.element_count() / columns, columns)
        } else {
            dtype.bytes_for(self.element_count())
        };
        Ok(MappedBytes { map: self.file.map_whole()?, bytes: start..start + len })
    }

    pub fn data(&self) -> Result<MappedTensor> {
        let bytes = if self.is_in_panels() {
            Bytes::Panels(self.map_in_place()?)
        } else {
            Bytes::Rows(self.bytes()?)
        };
        Ok(MappedTensor { dtype: self.supported_dtype()?, elements: self.element_count(), bytes })
    }

    /// Its bytes, row after row.
    pub fn bytes(&self) -> Result<Mmap> {
        let dtype = self.supported_dtype()?;
        let len = dtype.bytes_for(self.element_count());
        match &self.view {
            View::Direct => self.raw(len),
            View::Made(make) => anonymous(len, &**make),
            View::Panels => anonymous(len, |bytes| {
                let (contents, isa) = (self.data()?, Isa::best());
                let source = contents.as_matrix(self.columns());
                par_fill_rows(bytes, dtype.bytes_for(self.columns()), |row, bytes| {
                    bytes.copy_from_slice(source.row_as(isa, row, dtype, &mut RowScratch::default()));
                })
            }),
        }
    }

    /// The first `len` bytes at its place in the file.
    pub(super) fn raw(&self, len: usize) -> Result<Mmap> {
        self.file.map(self.offset, len)
    }

    /// The length of the rows that `row_order` moves: one value in a bias.
    pub fn reordered_row_len(&self) -> usize {
        if self.shape.len() == 1 || self.name.ends_with("bias") { 1 } else { self.columns() }
    }

    /// One row of a matrix or of a stack of them, in the model's order. `contents` must be this tensor's.
    pub fn read_row(&self, contents: &MappedTensor, row: usize) -> Vec<f32> {
        let stored_row =
            self.row_order.as_ref().map_or(row, |order| row - row % order.len() + order[row % order.len()]);
        let mut values = vec![0.0; self.columns()];
        contents.as_matrix(self.columns()).read_row(stored_row, &mut values);
        if let Some(order) = self.input_transform.as_ref().and_then(|fold| fold.as_column_permutation()) {
            values.clone().into_iter().zip(order).for_each(|(value, &column)| values[column] = value);
        }
        values
    }

    /// Its values, with its rows and columns in the model's order.
    pub fn to_f32(&self) -> Result<Vec<f32>> {
        let mut values = vec![0.0; self.element_count()];
        self.supported_dtype()?.decode(&self.bytes()?, &mut values);
        if let Some(order) = &self.row_order {
            let width = self.reordered_row_len();
            let rows = values
                .chunks(order.len() * width)
                .flat_map(|stored| order.iter().map(move |&row| &stored[row * width..][..width]));
            values = rows.flatten().copied().collect();
        }
        if let Some(order) = self.input_transform.as_ref().and_then(|fold| fold.as_column_permutation()) {
            for row in values.chunks_exact_mut(order.len()) {
                let stored = row.to_vec();
                stored.into_iter().zip(order).for_each(|(value, &column)| row[column] = value);
            }
        }
        Ok(values)
    }
}

/// The distance between neighbours along each dimension, when the last dimension is the innermost.
pub(super) fn contiguous_strides(shape: &[usize]) -> Vec<usize> {
    let inner =
        |axis: usize| shape[axis + 1..].iter().fold(1, |product: usize, &len| product.saturating_mul(len));
    (0..shape.len()).map(inner).collect()
}

/// The files that some tensors are in, each once.
pub(super) fn files_of<'a>(tensors: impl IntoIterator<Item = &'a StoredTensor>) -> Vec<Arc<ModelFile>> {
    let mut files: Vec<Arc<ModelFile>> = Vec::new();
    for StoredTensor { file, .. } in tensors {
        if !files.iter().any(|known| Arc::ptr_eq(known, file)) {
            files.push(Arc::clone(file));
        }
    }
    files
}

fn anonymous(len: usize, write: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<Mmap> {
    let failed = |error| Error::OutOfMemory(format!("cannot rearrange a tensor: {error}"));
    let mut bytes = MmapMut::map_anon(len).map_err(failed)?;
    write(&mut bytes)?;
    bytes.make_read_only().map_err(failed)
}

/// Has `write` fill each row of `len` bytes, on all the cores if there is much to do.
pub fn par_fill_rows(bytes: &mut [u8], len: usize, write: impl Fn(usize, &mut [u8]) + Sync) -> Result<()> {
    const LEAST_BYTES: usize = 1 << 18;
    let len = len.max(1);
    let rows = (bytes.len() / len).div_ceil(machine::default_threads()).max(LEAST_BYTES.div_ceil(len));
    let fill = |(index, share): (usize, &mut [u8])| {
        (index * rows..).zip(share.chunks_exact_mut(len)).for_each(|(row, bytes)| write(row, bytes));
    };
    std::thread::scope(|scope| {
        let mut shares = bytes.chunks_mut(rows * len).enumerate();
        let own = shares.next();
        for share in shares {
            let started = std::thread::Builder::new().spawn_scoped(scope, move || fill(share));
            started.map_err(|error| Error::OutOfMemory(format!("cannot start a thread: {error}")))?;
        }
        own.into_iter().for_each(fill);
        Ok(())
    })
}
