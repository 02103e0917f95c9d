//! A name and a shape in, a ready weight out. Models never see how it was stored or is kept.

mod precision;

use std::fmt::Display;
use std::sync::Arc;

use burn::tensor::Tensor;
use hanzo_engine_kernels::Source;
pub(crate) use precision::{Isq, Precision, parse as parse_choice};
pub use precision::{IsqBits, IsqType, ModelDType};

use crate::backend::{Backend, Matrices};
use crate::format::{StoredTensor, Tensors};
use crate::monitor::Monitor;
use crate::{Error, Result};

/// A place in a checkpoint's tree of names.
#[derive(Clone)]
pub(crate) struct Weights<'a> {
    tensors: &'a Tensors,
    precision: &'a Precision,
    backend: &'a dyn Backend,
    monitor: &'a Monitor,
    prefix: String,
}

/// `N` linear layers that read the same input, and so run as one operation.
#[derive(Clone)]
pub(crate) struct Linears<const N: usize> {
    matrices: Arc<dyn Matrices>,
    biases: [Option<Tensor<1>>; N],
}

#[derive(Clone)]
pub(crate) struct Linear(Linears<1>);

impl<'a> Weights<'a> {
    pub fn new(
        tensors: &'a Tensors,
        precision: &'a Precision,
        backend: &'a dyn Backend,
        monitor: &'a Monitor,
    ) -> Self {
        Self { tensors, precision, backend, monitor, prefix: String::new() }
    }

    pub fn at(&self, name: impl Display) -> Self {
        Self { prefix: format!("{}{name}.", self.prefix), ..self.clone() }
    }

    pub fn has(&self, name: &str) -> bool {
        self.tensors.contains_key(&self.path(name))
    }

    /// Whether two tensors are stored as the same bytes.
    pub fn are_copies(&self, first: &str, second: &str) -> Result<bool> {
        let (Some(first), Some(second)) =
            (self.tensors.get(&self.path(first)), self.tensors.get(&self.path(second)))
        else {
            return Ok(false);
        };
        Ok(first.shape == second.shape
            && first.dtype == second.dtype
            && first.map()?[..] == second.map()?[..])
    }

    pub fn vector(&self, name: &str, len: usize) -> Result<Tensor<1>> {
        let tensor = self.find(name, &[len])?;
        let mut values = vec![0.0; len];
        tensor.supported_dtype()?.decode(&tensor.map()?, &mut values);
        if let Some(order) = &tensor.row_order {
            values = order.iter().map(|&row| values[row]).collect();
        }
        Ok(self.backend.upload(values, len).reshape([len]))
    }

    /// A layer has a bias if the checkpoint has one.
    pub fn linear(&self, name: &str, inputs: usize, outputs: usize) -> Result<Linear> {
        self.linears(inputs, [(name, outputs)]).map(Linear)
    }

    pub fn linears<const N: usize>(&self, inputs: usize, layers: [(&str, usize); N]) -> Result<Linears<N>> {
        let (mut mapped, mut biases) = (Vec::new(), [const { None }; N]);
        for ((name, outputs), bias) in layers.into_iter().zip(&mut biases) {
            let layer = self.at(name);
            let tensor = layer.find("weight", &[outputs, inputs])?;
            let stored = tensor.supported_dtype()?;
            mapped.push((
                tensor,
                stored,
                self.precision.matrix(&layer.path("weight"), stored, inputs),
                tensor.map()?,
            ));
            *bias = layer.has("bias").then(|| layer.vector("bias", outputs)).transpose()?;
        }
        let sources = mapped.iter().map(|(tensor, stored, kept, bytes)| {
            (Source { dtype: *stored, columns: inputs, bytes, row_order: tensor.row_order.as_deref() }, *kept)
        });
        Ok(Linears { matrices: self.backend.matrices(&sources.collect::<Vec<_>>())?.into(), biases })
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
        if tensor.shape != shape {
            let (name, stored) = (&tensor.name, &tensor.shape);
            return Err(Error::InvalidModel(format!(
                "the tensor `{name}` has shape {stored:?}, but its config implies {shape:?}"
            )));
        }
        Ok(tensor)
    }
}

impl<const N: usize> Linears<N> {
    pub fn forward(&self, x: Tensor<2>) -> [Tensor<2>; N] {
        let mut outputs = self.matrices.multiply(x).into_iter();
        self.biases.each_ref().map(|bias| {
            let output = outputs.next().expect("each matrix gives an output");
            match bias {
                Some(bias) => output + bias.clone().unsqueeze(),
                None => output,
            }
        })
    }
}

impl Linear {
    pub fn forward(&self, x: Tensor<2>) -> Tensor<2> {
        let [output] = self.0.forward(x);
        output
    }

    /// Uses the matrix as an embedding table.
    pub fn rows(&self, rows: &[u32]) -> Tensor<2> {
        self.0.matrices.rows(rows)
    }
}
