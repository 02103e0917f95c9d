//! A name and a shape in, a ready weight out. Models never see how it was stored or is kept.

mod precision;

use std::fmt::Display;
use std::ops::Range;
use std::sync::Arc;

use burn::tensor::Tensor;
use hanzo_engine_kernels::{Activation, CacheType, DType, Source};
pub(crate) use precision::{Isq, Precision, WeightBytes, parse as parse_choice};
pub use precision::{IsqBits, IsqType, ModelDType, PagedCacheType};

use crate::backend::{Backend, Backends, LinearSource, Matrices};
use crate::format::{StoredTensor, Tensors};
use crate::monitor::Monitor;
use crate::{Error, Result};

/// A place in a checkpoint's tree of names.
#[derive(Clone)]
pub(crate) struct Weights<'a> {
    tensors: &'a Tensors,
    precision: &'a Precision,
    backends: &'a Backends,
    monitor: &'a Monitor,
    prefix: String,
}

/// `N` linear layers that read the same input, and so run as one operation.
#[derive(Clone)]
pub(crate) struct Linears<const N: usize>(Arc<dyn Matrices>);

#[derive(Clone)]
pub(crate) struct Linear(Linears<1>);

impl<'a> Weights<'a> {
    pub fn new(
        tensors: &'a Tensors,
        precision: &'a Precision,
        backends: &'a Backends,
        monitor: &'a Monitor,
    ) -> Self {
        Self { tensors, precision, backends, monitor, prefix: String::new() }
    }

    pub fn at(&self, name: impl Display) -> Self {
        Self { prefix: format!("{}{name}.", self.prefix), ..self.clone() }
    }

    /// The place that has the tensor `name`, since exporters differ in what they put before it. Failing that, `usual`.
    pub fn holding(&self, name: &str, usual: &str) -> Self {
        let prefixes = self.tensors.keys().filter_map(|path| path.strip_suffix(name));
        let found = prefixes
            .filter(|prefix| prefix.is_empty() || prefix.ends_with('.'))
            .min_by_key(|prefix| prefix.len());
        Self { prefix: found.map_or_else(|| self.at(usual).prefix, String::from), ..self.clone() }
    }

    /// For keys and values that last only a layer. F32 is the faster on a CPU, and F16 on a GPU.
    pub fn scratch_cache_type(&self) -> CacheType {
        if self.backends.uses_gpu { self.precision.cache(PagedCacheType::Auto) } else { CacheType::F32 }
    }

    pub fn has(&self, name: &str) -> bool {
        self.tensors.contains_key(&self.path(name))
    }

    /// For the few layers whose size no config states.
    pub fn rows_of(&self, name: &str) -> Result<usize> {
        let rows = self.tensors.get(&self.path(name)).and_then(|tensor| tensor.shape.first().copied());
        rows.filter(|&rows| rows > 0)
            .ok_or_else(|| Error::InvalidModel(format!("it lacks the tensor `{}`", self.path(name))))
    }

    /// Whether a tensor here and one in another place are stored as the same bytes.
    pub fn are_copies(&self, first: &str, other: &Self, second: &str) -> Result<bool> {
        let (Some(first), Some(second)) =
            (self.tensors.get(&self.path(first)), self.tensors.get(&other.path(second)))
        else {
            return Ok(false);
        };
        Ok(first.shape == second.shape
            && first.dtype == second.dtype
            && first.map()?[..] == second.map()?[..])
    }

    /// A small tensor's values, for a model to arrange before they are uploaded.
    pub fn values(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        let tensor = self.find(name, shape)?;
        let mut values = vec![0.0; tensor.elements()];
        tensor.supported_dtype()?.decode(&tensor.map()?, &mut values);
        if let Some(order) = &tensor.row_order {
            values = order.iter().map(|&row| values[row]).collect();
        }
        Ok(values)
    }

    pub fn vector(&self, name: &str, len: usize) -> Result<Tensor<1>> {
        Ok(self.table(name, 1, len)?.reshape([len]))
    }

    /// A small matrix, which is never quantized.
    pub fn table(&self, name: &str, rows: usize, columns: usize) -> Result<Tensor<2>> {
        Ok(self.backend().upload(self.values(name, &[rows, columns])?, columns))
    }

    /// A layer has a bias if the checkpoint has one.
    pub fn linear(&self, name: &str, inputs: usize, outputs: usize) -> Result<Linear> {
        self.linears(inputs, [(name, outputs)]).map(Linear)
    }

    pub fn linears<const N: usize>(&self, inputs: usize, layers: [(&str, usize); N]) -> Result<Linears<N>> {
        self.load_parts(inputs, &layers.map(|(name, outputs)| (name, outputs, 0..outputs)))
    }

    /// `N` layers of `outputs` each, which are stored as one.
    pub fn fused_linears<const N: usize>(
        &self,
        name: &str,
        inputs: usize,
        outputs: usize,
    ) -> Result<Linears<N>> {
        self.load_parts(
            inputs,
            &std::array::from_fn(|part| (name, N * outputs, part * outputs..(part + 1) * outputs)),
        )
    }

    /// A layer whose matrix a model has made from [`values`](Self::values), with this place's bias if it has one.
    pub fn linear_of(&self, matrix: &[f32], inputs: usize) -> Result<Linear> {
        let bias = self.bias(matrix.len() / inputs)?;
        let matrix = Source {
            dtype: DType::F32,
            columns: inputs,
            bytes: bytemuck::cast_slice(matrix),
            row_order: None,
        };
        let layer = LinearSource { matrix, dtype: DType::F32, bias: bias.as_deref() };
        Ok(Linear(Linears(self.backend().matrices(&[layer])?.into())))
    }

    /// Each part is a layer's name, its number of outputs, and which of them to take.
    fn load_parts<const N: usize>(
        &self,
        inputs: usize,
        parts: &[(&str, usize, Range<usize>); N],
    ) -> Result<Linears<N>> {
        let mut mapped = Vec::new();
        for (name, outputs, taken) in parts {
            let layer = self.at(name);
            let tensor = layer.find("weight", &[*outputs, inputs])?;
            let stored = tensor.supported_dtype()?;
            let kept = self.precision.matrix(&layer.path("weight"), stored, inputs);
            mapped.push((tensor, stored, kept, tensor.map()?, layer.bias(*outputs)?, taken));
        }
        let layers = mapped.iter().map(|(tensor, stored, kept, bytes, bias, taken)| {
            let bytes = &bytes[stored.bytes_for(taken.start * inputs)..stored.bytes_for(taken.end * inputs)];
            LinearSource {
                matrix: Source {
                    dtype: *stored,
                    columns: inputs,
                    bytes,
                    row_order: tensor.row_order.as_deref(),
                },
                dtype: *kept,
                bias: bias.as_ref().map(|bias| &bias[taken.start..taken.end]),
            }
        });
        Ok(Linears(self.backend().matrices(&layers.collect::<Vec<_>>())?.into()))
    }

    fn backend(&self) -> &dyn Backend {
        precision::text_layer(&self.prefix)
            .map_or(&*self.backends.outer, |layer| self.backends.of_layer(layer))
    }

    fn bias(&self, outputs: usize) -> Result<Option<Vec<f32>>> {
        self.has("bias").then(|| self.values("bias", &[outputs])).transpose()
    }

    fn path(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    fn find(&self, name: &str, shape: &[usize]) -> Result<&'a StoredTensor> {
        self.monitor.check()?;
        let path = self.path(name);
        let tensor = self
            .tensors
            .get(&path)
            .ok_or_else(|| Error::InvalidModel(format!("it lacks the tensor `{path}`")))?;
        if !without_leading_ones(&tensor.shape).eq(without_leading_ones(shape)) {
            let (name, stored) = (&tensor.name, &tensor.shape);
            return Err(Error::InvalidModel(format!(
                "the tensor `{name}` has shape {stored:?}, but its config implies {shape:?}"
            )));
        }
        Ok(tensor)
    }
}

/// GGUF files may leave them out.
fn without_leading_ones(shape: &[usize]) -> impl Iterator<Item = &usize> {
    shape.iter().skip_while(|&&len| len == 1)
}

impl<const N: usize> Linears<N> {
    pub fn forward(&self, x: Tensor<2>) -> [Tensor<2>; N] {
        self.0.multiply(x).try_into().expect("each matrix gives an output")
    }
}

impl Linear {
    pub fn forward(&self, x: Tensor<2>) -> Tensor<2> {
        let [output] = self.0.forward(x);
        output
    }

    /// The same of `activation(x)`, times `factors` if there are any.
    pub fn after(
        &self,
        activation: Activation,
        x: Tensor<2>,
        factors: Option<Tensor<2>>,
        backend: &dyn Backend,
    ) -> Tensor<2> {
        self.0.0.multiply_activated(backend, activation, x, factors).remove(0)
    }

    /// Uses the matrix as an embedding table.
    pub fn rows(&self, rows: &[u32]) -> Tensor<2> {
        self.0.0.rows(rows)
    }
}
