//! A tensor in a file of any format, whose bytes are mapped only when they are asked for.
//!
//! Conversions are lazy too. A transposed, strided or repacked tensor is a [derived](StoredTensor::derived) one, which
//! keeps a function that makes its bytes. So a loader holds only the tensor that it is working on in memory.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use hanzo_engine_core::{Error, Result, machine};
use hanzo_engine_cpu::{DType, Isa, MappedBytes, MatrixSource, Residency, RowScratch};
use memmap2::{Mmap, MmapMut};

use crate::InputTransform;
use crate::model_file::{ModelFile, TRUNCATED};

/// Tensors by name.
pub type Tensors = BTreeMap<String, StoredTensor>;

#[derive(Clone, Debug)]
pub struct StoredTensor {
    /// The name in the file.
    pub name: String,
    /// Outermost dimension first.
    pub shape: Vec<usize>,
    /// `Err` has the name of a type that the kernels lack. That fails a load only if the tensor is needed as a weight.
    pub dtype: Result<DType, String>,
    /// For each row as the model wants it, its position in the file. In stacked experts, it applies within each matrix.
    pub row_order: Option<Vec<usize>>,
    pub input_transform: Option<Arc<InputTransform>>,
    pub(crate) file: Arc<ModelFile>,
    offset: u64,
    storage: Storage,
}

/// Where a tensor's bytes come from.
#[derive(Clone)]
enum Storage {
    /// The file has them row after row.
    RowMajor,
    /// The file has them in the CPU kernels' layout, in panels of 16 rows.
    Panels,
    /// A function writes them, row after row, whenever they are needed.
    Derived(Arc<WriteBytes>),
}

type WriteBytes = dyn Fn(&mut [u8]) -> Result<()> + Send + Sync;

impl fmt::Debug for Storage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::RowMajor => "RowMajor",
            Self::Panels => "Panels",
            Self::Derived(_) => "Derived",
        })
    }
}

/// A tensor's bytes, which stay mapped until this is dropped.
pub struct MappedTensor {
    dtype: DType,
    element_count: usize,
    bytes: MappedLayout,
}

enum MappedLayout {
    RowMajor(Mmap),
    RowMajorInPlace(MappedBytes, Residency),
    Panels(MappedBytes),
}

impl MappedTensor {
    /// The whole tensor as one matrix with this many columns.
    pub fn as_matrix(&self, columns: usize) -> MatrixSource<'_> {
        match &self.bytes {
            MappedLayout::RowMajor(rows) => MatrixSource::new(self.dtype, columns, rows),
            MappedLayout::RowMajorInPlace(rows, residency) => {
                MatrixSource::from_file(self.dtype, columns, rows, *residency)
            }
            MappedLayout::Panels(panels) => {
                MatrixSource::from_panels(self.dtype, self.element_count / columns, columns, panels)
            }
        }
    }
}

// Construction and description.
impl StoredTensor {
    /// A row-major tensor. Fails unless the shape is sane and the data lies inside the file.
    pub(crate) fn new(
        file: &Arc<ModelFile>,
        name: String,
        shape: Vec<usize>,
        dtype: Result<DType, String>,
        offset: u64,
    ) -> Result<Self> {
        let tensor = Self {
            name,
            shape,
            dtype,
            row_order: None,
            input_transform: None,
            file: Arc::clone(file),
            offset,
            storage: Storage::RowMajor,
        };
        // If the size in the widest type does not overflow, no later arithmetic on the shape does.
        let shape = &tensor.shape;
        if shape.iter().try_fold(size_of::<f64>(), |size, &len| size.checked_mul(len.max(1))).is_none() {
            return Err(tensor.invalid(format!("has the impossible shape {shape:?}; the file is damaged")));
        }
        let mut byte_len = 0;
        if let Ok(dtype) = tensor.dtype {
            if !tensor.columns().is_multiple_of(dtype.block_len()) {
                let reason = format!("has rows that are not whole {dtype} blocks; the file is damaged");
                return Err(tensor.invalid(reason));
            }
            byte_len = dtype.bytes_for(tensor.element_count());
        }
        if !tensor.fits_in_file(byte_len) {
            return Err(tensor.invalid(format!("ends after the last of {} bytes: {TRUNCATED}", file.len)));
        }
        Ok(tensor)
    }

    /// The same place in the file, read with another type and shape.
    pub(crate) fn reinterpret(&self, dtype: DType, shape: Vec<usize>) -> Result<Self> {
        Self::new(&self.file, self.name.clone(), shape, Ok(dtype), self.offset)
    }

    /// Declares that the file has the tensor in panels, which the kernels read in place.
    pub(crate) fn into_panels(self) -> Result<Self> {
        let dtype = self.supported_dtype()?;
        let is_valid = self.element_count() > 0
            && !dtype.is_transcoded()
            && dtype.packed_dtype(self.columns()) == dtype
            && self.offset.is_multiple_of(4)
            && self.fits_in_file(self.panel_bytes(dtype));
        if !is_valid {
            return Err(self.invalid("does not fit its place; the file is damaged"));
        }
        Ok(Self { storage: Storage::Panels, ..self })
    }

    pub fn element_count(&self) -> usize {
        self.shape.iter().product()
    }

    /// The length of the innermost dimension.
    pub fn columns(&self) -> usize {
        self.shape.last().copied().unwrap_or(1)
    }

    /// The type, or an error that names the tensor if the kernels lack it.
    pub fn supported_dtype(&self) -> Result<DType> {
        self.dtype.clone().map_err(|name| Error::unsupported_tensor_type(&self.name, name))
    }

    /// Whether the file has the tensor row after row, in any order.
    pub fn is_row_major(&self) -> bool {
        matches!(self.storage, Storage::RowMajor)
    }

    /// Whether the file has the tensor row after row, in the order that the model wants.
    pub fn is_plain_row_major(&self) -> bool {
        self.is_row_major() && self.row_order.is_none()
    }

    pub fn is_in_panels(&self) -> bool {
        matches!(self.storage, Storage::Panels)
    }

    /// The length of the rows that `row_order` moves. In a bias, each value counts as a row.
    pub fn reordered_row_len(&self) -> usize {
        if self.shape.len() == 1 || self.name.ends_with("bias") { 1 } else { self.columns() }
    }

    /// An error that names the file and the tensor. `reason` continues the sentence "the tensor `name` ...".
    pub(crate) fn invalid(&self, reason: impl fmt::Display) -> Error {
        Error::file(&self.file.path, format!("the tensor `{}` {reason}", self.name))
    }

    fn fits_in_file(&self, byte_len: usize) -> bool {
        self.offset.saturating_add(byte_len as u64) <= self.file.len
    }

    fn panel_bytes(&self, dtype: DType) -> usize {
        dtype.packed_bytes(self.element_count() / self.columns(), self.columns())
    }
}

// Lazy conversions.
impl StoredTensor {
    /// A tensor with this one's name and file, whose bytes `write` puts into a zeroed buffer.
    pub fn derived(
        &self,
        dtype: DType,
        shape: Vec<usize>,
        write: impl Fn(&mut [u8]) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self {
            dtype: Ok(dtype),
            shape,
            row_order: None,
            input_transform: None,
            storage: Storage::Derived(Arc::new(write)),
            ..self.clone()
        }
    }

    /// Swaps the last two dimensions of a float tensor. A vector, or a tensor of an unsupported type, is unchanged.
    pub fn transposed(self) -> Self {
        let Ok(dtype) = self.dtype else { return self };
        // `rows` and `columns` are those of the result.
        let [ref outer @ .., columns, rows] = self.shape[..] else { return self };
        let shape = [outer, &[rows, columns]].concat();
        let size = dtype.block_bytes();
        self.clone().derived(dtype, shape, move |output| {
            if dtype.is_quantized() {
                return Err(self.invalid("is quantized, so it cannot be transposed"));
            }
            let stored = self.bytes()?;
            par_fill_rows(output, size * columns, |index, output_row| {
                let matrix = index / rows;
                let row = index % rows;
                for (column, value) in output_row.chunks_exact_mut(size).enumerate() {
                    let source = (matrix * columns + column) * rows + row;
                    value.copy_from_slice(&stored[source * size..][..size]);
                }
            })
        })
    }

    /// A view of a float tensor, as PyTorch's `as_strided` takes it. `start` and `strides` count elements.
    pub fn strided(&self, shape: Vec<usize>, start: usize, strides: Vec<usize>) -> Result<Self> {
        let dtype = self.supported_dtype()?;
        if dtype.is_quantized() {
            return Err(self.invalid("is quantized, so it cannot be rearranged"));
        }
        let mut last_element = start;
        let mut element_count: usize = 1;
        for (&len, &stride) in shape.iter().zip(&strides) {
            last_element = last_element.saturating_add(len.saturating_sub(1).saturating_mul(stride));
            element_count = element_count.saturating_mul(len.max(1));
        }
        if last_element >= self.element_count() || element_count > self.element_count() {
            return Err(self.invalid("is a view that is larger than what is stored of it"));
        }
        let base = self.clone();
        let size = dtype.block_bytes();
        Ok(self.derived(dtype, shape.clone(), move |output| {
            let stored = base.bytes()?;
            par_fill_rows(output, size, |mut index, value| {
                let mut source = start;
                for (len, stride) in shape.iter().zip(&strides).rev() {
                    source += index % len * stride;
                    index /= len;
                }
                value.copy_from_slice(&stored[source * size..][..size]);
            })
        }))
    }
}

// Reading.
impl StoredTensor {
    /// The tensor's place in the map of its whole file, which can outlast loading. It must not be a derived tensor.
    pub fn map_in_place(&self) -> Result<MappedBytes> {
        let dtype = self.supported_dtype()?;
        let start = self.offset as usize;
        let len =
            if self.is_in_panels() { self.panel_bytes(dtype) } else { dtype.bytes_for(self.element_count()) };
        Ok(MappedBytes { map: self.file.map_whole()?, bytes: start..start + len })
    }

    /// The bytes, in whichever layout needs no copy.
    pub fn data(&self) -> Result<MappedTensor> {
        let bytes = if self.is_in_panels() {
            MappedLayout::Panels(self.map_in_place()?)
        } else {
            MappedLayout::RowMajor(self.bytes()?)
        };
        Ok(MappedTensor { dtype: self.supported_dtype()?, element_count: self.element_count(), bytes })
    }

    /// The rows in the map of the whole file, which the CPU goes on reading after the load. The tensor must be
    /// [row-major](Self::is_row_major).
    pub fn data_in_place(&self, residency: Residency) -> Result<MappedTensor> {
        let bytes = MappedLayout::RowMajorInPlace(self.map_in_place()?, residency);
        Ok(MappedTensor { dtype: self.supported_dtype()?, element_count: self.element_count(), bytes })
    }

    /// The bytes, row after row. `row_order` and `input_transform` are not applied.
    pub fn bytes(&self) -> Result<Mmap> {
        let dtype = self.supported_dtype()?;
        let len = dtype.bytes_for(self.element_count());
        match &self.storage {
            Storage::RowMajor => self.map_raw(len),
            Storage::Derived(write) => anonymous_map(len, &**write),
            Storage::Panels => anonymous_map(len, |output| self.unpack_panels(dtype, output)),
        }
    }

    /// The first `len` bytes at the tensor's place in the file.
    pub(crate) fn map_raw(&self, len: usize) -> Result<Mmap> {
        self.file.map(self.offset, len)
    }

    /// Those bytes in the map of the whole file, which can outlast loading.
    pub(crate) fn map_raw_in_place(&self, len: usize) -> Result<MappedBytes> {
        if !self.fits_in_file(len) {
            return Err(self.invalid(format!("ends after the last of {} bytes: {TRUNCATED}", self.file.len)));
        }
        let start = self.offset as usize;
        Ok(MappedBytes { map: self.file.map_whole()?, bytes: start..start + len })
    }

    fn unpack_panels(&self, dtype: DType, output: &mut [u8]) -> Result<()> {
        let data = self.data()?;
        let matrix = data.as_matrix(self.columns());
        let isa = Isa::best();
        par_fill_rows(output, dtype.bytes_for(self.columns()), |row, output_row| {
            output_row.copy_from_slice(matrix.row_as(isa, row, dtype, &mut RowScratch::default()));
        })
    }

    /// Whether two tensors of one checkpoint are stored as the same bytes, as tied embeddings may be.
    pub fn has_same_bytes(&self, other: &Self) -> Result<bool> {
        if self.shape != other.shape
            || self.dtype != other.dtype
            || self.input_transform != other.input_transform
        {
            return Ok(false);
        }
        if self.is_in_panels() && other.is_in_panels() {
            // A UQFF file stores equal tensors once.
            return Ok(self.offset == other.offset);
        }
        Ok(self.bytes()?[..] == other.bytes()?[..])
    }

    /// One row of a matrix or of stacked matrices, in the model's order. `data` must be this tensor's.
    pub fn read_row(&self, data: &MappedTensor, row: usize) -> Vec<f32> {
        let stored_row = match &self.row_order {
            Some(order) => row - row % order.len() + order[row % order.len()],
            None => row,
        };
        let mut values = vec![0.0; self.columns()];
        data.as_matrix(self.columns()).read_row(stored_row, &mut values);
        self.restore_column_order(&mut values);
        values
    }

    /// All the values, with rows and columns in the model's order.
    pub fn to_f32(&self) -> Result<Vec<f32>> {
        let mut values = vec![0.0; self.element_count()];
        self.supported_dtype()?.decode(&self.bytes()?, &mut values);
        if let Some(order) = &self.row_order {
            let row_len = self.reordered_row_len();
            let mut reordered = Vec::with_capacity(values.len());
            for matrix in values.chunks(order.len() * row_len) {
                for &row in order {
                    reordered.extend_from_slice(&matrix[row * row_len..][..row_len]);
                }
            }
            values = reordered;
        }
        self.restore_column_order(&mut values);
        Ok(values)
    }

    /// Undoes a column permutation, if the tensor has one, in each row of `values`.
    fn restore_column_order(&self, values: &mut [f32]) {
        let Some(order) = self.input_transform.as_deref().and_then(InputTransform::as_column_permutation)
        else {
            return;
        };
        for row in values.chunks_exact_mut(order.len()) {
            let stored = row.to_vec();
            for (value, &column) in stored.into_iter().zip(order) {
                row[column] = value;
            }
        }
    }
}

/// The number of elements in a shape that has not been validated.
pub(crate) fn saturating_product(shape: &[usize]) -> usize {
    shape.iter().fold(1, |product, &len| product.saturating_mul(len))
}

/// The strides of a row-major tensor, in elements.
pub(crate) fn contiguous_strides(shape: &[usize]) -> Vec<usize> {
    (0..shape.len()).map(|axis| saturating_product(&shape[axis + 1..])).collect()
}

/// The files that `tensors` are in, each once.
pub(crate) fn distinct_files<'a>(tensors: impl IntoIterator<Item = &'a StoredTensor>) -> Vec<Arc<ModelFile>> {
    let mut files: Vec<Arc<ModelFile>> = Vec::new();
    for StoredTensor { file, .. } in tensors {
        if !files.iter().any(|known| Arc::ptr_eq(known, file)) {
            files.push(Arc::clone(file));
        }
    }
    files
}

/// Has `write` fill `len` zeroed bytes, which go back to the system as soon as the map is dropped.
fn anonymous_map(len: usize, write: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<Mmap> {
    let out_of_memory = |error| Error::OutOfMemory(format!("cannot rearrange a tensor: {error}"));
    let mut bytes = MmapMut::map_anon(len).map_err(out_of_memory)?;
    write(&mut bytes)?;
    bytes.make_read_only().map_err(out_of_memory)
}

/// Calls `write` with the index and the bytes of each row of `output`, on all cores if there is enough to do.
pub fn par_fill_rows(
    output: &mut [u8],
    row_bytes: usize,
    write: impl Fn(usize, &mut [u8]) + Sync,
) -> Result<()> {
    const MIN_BYTES_PER_THREAD: usize = 1 << 18;
    let row_bytes = row_bytes.max(1);
    let rows_per_thread = (output.len() / row_bytes)
        .div_ceil(machine::usable_cores())
        .max(MIN_BYTES_PER_THREAD.div_ceil(row_bytes));
    let fill_chunk = |chunk_index: usize, chunk: &mut [u8]| {
        for (row, bytes) in (chunk_index * rows_per_thread..).zip(chunk.chunks_exact_mut(row_bytes)) {
            write(row, bytes);
        }
    };
    std::thread::scope(|scope| {
        let mut chunks = output.chunks_mut(rows_per_thread * row_bytes);
        let Some(first_chunk) = chunks.next() else { return Ok(()) };
        for (index, chunk) in (1..).zip(chunks) {
            std::thread::Builder::new()
                .spawn_scoped(scope, move || fill_chunk(index, chunk))
                .map_err(|error| Error::OutOfMemory(format!("cannot start a thread: {error}")))?;
        }
        fill_chunk(0, first_chunk);
        Ok(())
    })
}
