//! Loading stacks of layers, which are stored either as one tensor or as one for each.

use hanzo_engine_kernels::{DType, Mapped, Source};
use memmap2::Mmap;

use super::part::Located;
use super::{Part, Stack, Stacks, Weights, precision};
use crate::backend::StackSource;
use crate::format::StoredTensor;
use crate::{Error, Result};

/// A stack whose tensors have been checked.
struct Found<'a> {
    /// Each has an equal share of the layers.
    tensors: Vec<&'a StoredTensor>,
    maps: Vec<Mmap>,
    rows: Located,
    /// Of a whole stored layer.
    layer_bytes: usize,
    stored: DType,
    kept: DType,
    bias: Option<Vec<f32>>,
    stays_mapped: bool,
}

impl<'a> Weights<'a> {
    /// Whether the stack is here, in either form.
    pub fn has_stack(&self, name: &str) -> bool {
        self.has(&format!("{name}.weight")) || self.has(&format!("0.{name}.weight"))
    }

    pub fn stacks<const N: usize>(&self, count: usize, inputs: usize, parts: [Part; N]) -> Result<Stacks<N>> {
        let found =
            parts.into_iter().map(|part| self.find_stack(count, inputs, part)).collect::<Result<Vec<_>>>()?;
        let sources = found.iter().map(|stack| stack.source(count, inputs)).collect::<Result<Vec<_>>>()?;
        let folds = Vec::from_iter(found.iter().map(|stack| stack.tensors[0].fold.clone()));
        self.runs(&sources, &folds, |backend, sources| backend.stacks(sources)).map(Stacks)
    }

    /// The same of the transposes of a part of each layer.
    pub fn transposed_stack(&self, count: usize, inputs: usize, part: Part) -> Result<Stack> {
        let found = self.find_stack(count, inputs, part)?;
        let (layers, mut row) = (found.source(count, inputs)?.matrices, vec![0.0; inputs]);
        let columns = layers[0].rows();
        let mut values = vec![0.0; count * inputs * columns];
        for (layer, transposed) in layers.iter().zip(values.chunks_exact_mut(inputs * columns)) {
            for column in 0..columns {
                layer.dtype.decode(layer.row(column), &mut row);
                transposed[column..].iter_mut().step_by(columns).zip(&row).for_each(|(to, from)| *to = *from);
            }
        }
        // Its blocks would run the other way, and quantizing twice at few bits loses much.
        let dtype = match found.kept.is_quantized() {
            true if columns.is_multiple_of(DType::Q8_0.block_len()) => DType::Q8_0,
            true => DType::F16,
            false => found.kept,
        };
        let source = |values| Source {
            dtype: DType::F32,
            columns,
            bytes: bytemuck::cast_slice(values),
            row_order: None,
        };
        let stack = StackSource {
            matrices: values.chunks(inputs * columns).map(source).collect(),
            dtype,
            bias: None,
            mapped: None,
        };
        self.runs(&[stack], &[None], |backend, sources| backend.stacks(sources)).map(Stacks)
    }

    fn find_stack(&self, count: usize, inputs: usize, part: Part) -> Result<Found<'a>> {
        let (whole, path) = (self.at(part.name), self.at(part.name).path("weight"));
        let (mut tensors, mut biases) = (Vec::new(), Vec::new());
        if whole.has("weight") {
            let joined = whole.find("weight", &[count.saturating_mul(part.stored), inputs]);
            tensors.push(joined.or_else(|_| whole.find("weight", &[count, part.stored, inputs]))?);
            biases.extend(whole.bias(&[count, part.stored])?.into_iter().flatten());
        } else {
            for layer in (0..count).map(|index| self.at(index).at(part.name)) {
                tensors.push(layer.find("weight", &[part.stored, inputs])?);
                biases.extend(layer.bias(&[part.stored])?.into_iter().flatten());
            }
        }
        let stored = tensors[0].supported_dtype()?;
        if tensors.iter().any(|tensor| tensor.dtype != Ok(stored))
            || ![0, count * part.stored].contains(&biases.len())
        {
            return Err(Error::InvalidModel(format!(
                "the layers of `{path}` differ in their types or their biases"
            )));
        }
        let (kept, rows) = (self.precision.matrix(&path, stored, inputs), part.locate(tensors[0]));
        let stays_mapped = precision::text_layer(&path)
            .is_some_and(|layer| layer < self.backends.mapped_layers)
            && precision::can_stay_mapped(&path, tensors[0], kept);
        let bias = biases.chunks(part.stored).flat_map(|layer| part.rows().map(|row| layer[row]));
        Ok(Found {
            maps: tensors.iter().map(|tensor| tensor.map()).collect::<Result<_>>()?,
            bias: Some(Vec::from_iter(bias)).filter(|bias| !bias.is_empty()),
            layer_bytes: stored.bytes_for(part.stored * inputs),
            tensors,
            rows,
            stored,
            kept,
            stays_mapped,
        })
    }
}

impl Found<'_> {
    fn source(&self, count: usize, inputs: usize) -> Result<StackSource<'_>> {
        let layers = self.maps.iter().flat_map(|map| map.chunks_exact(self.layer_bytes));
        let mapped = |layer: usize| {
            let (per_tensor, own) = (count / self.tensors.len(), self.rows.bytes(self.stored, inputs));
            let Mapped { map, bytes } = self.tensors[layer / per_tensor].mapped()?;
            let start = bytes.start + layer % per_tensor * self.layer_bytes;
            Ok(Mapped { map, bytes: start + own.start..start + own.end })
        };
        Ok(StackSource {
            matrices: layers.map(|layer| self.rows.source(layer, self.stored, inputs)).collect(),
            dtype: self.kept,
            bias: self.bias.as_deref(),
            mapped: self.stays_mapped.then(|| (0..count).map(mapped).collect::<Result<_>>()).transpose()?,
        })
    }
}
