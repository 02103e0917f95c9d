//! Loading linear layers. A layer has a bias if the checkpoint has one.

use hanzo_engine_kernels::{DType, Source};

use super::{Linear, Linears, Part, Weights};
use crate::Result;
use crate::backend::LinearSource;

impl Weights<'_> {
    pub fn linear(&self, name: &str, inputs: usize, outputs: usize) -> Result<Linear> {
        self.linears(inputs, [(name, outputs)])
    }

    pub fn linears<const N: usize>(&self, inputs: usize, layers: [(&str, usize); N]) -> Result<Linears<N>> {
        self.parts(inputs, layers.map(|(name, outputs)| Part::whole(name, outputs)))
    }

    pub fn parts<const N: usize>(&self, inputs: usize, parts: [Part; N]) -> Result<Linears<N>> {
        let (mut found, mut folds) = (Vec::new(), Vec::new());
        for part in parts {
            let layer = self.at(part.name);
            let tensor = layer.find("weight", &[part.stored, inputs])?;
            let (stored, bytes) = (tensor.supported_dtype()?, tensor.map()?);
            let bias = layer.bias(&[part.stored])?.map(|all| Vec::from_iter(part.rows().map(|row| all[row])));
            found.push((
                part.locate(tensor),
                bytes,
                stored,
                self.precision.matrix(&layer.path("weight"), stored, inputs),
                bias,
            ));
            folds.push(tensor.fold.clone());
        }
        let sources = found.iter().map(|(rows, bytes, stored, kept, bias)| LinearSource {
            matrix: rows.source(bytes, *stored, inputs),
            dtype: *kept,
            bias: bias.as_deref(),
        });
        self.runs(&Vec::from_iter(sources), &folds, |backend, sources| backend.matrices(sources)).map(Linears)
    }

    /// A layer whose matrix a model has made from [`values`](Self::values), with this place's bias if it has one.
    pub fn linear_of(&self, matrix: &[f32], inputs: usize) -> Result<Linear> {
        let bias = self.bias(&[matrix.len() / inputs])?;
        let matrix = Source {
            dtype: DType::F32,
            columns: inputs,
            bytes: bytemuck::cast_slice(matrix),
            row_order: None,
        };
        let source = LinearSource { matrix, dtype: DType::F32, bias: bias.as_deref() };
        self.runs(&[source], &[None], |backend, sources| backend.matrices(sources)).map(Linears)
    }
}
