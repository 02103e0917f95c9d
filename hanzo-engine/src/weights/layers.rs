//! Loaded layers, which rotate their input first if their weights are folded.

use std::sync::Arc;

use burn::tensor::Tensor;
use hanzo_engine_kernels::Activation;

use super::Weights;
use crate::Result;
use crate::backend::{self, Backend, Matrices};
use crate::format::Fold;

/// `N` linear layers that read the same input, and so run as one operation.
#[derive(Clone)]
pub(crate) struct Linears<const N: usize>(pub(super) Arc<[Run<dyn Matrices>]>);
pub(crate) type Linear = Linears<1>;

/// The same where each is a stack of layers, among which each row of the input chooses.
pub(crate) struct Stacks<const N: usize>(pub(super) Arc<[Run<dyn backend::Stacks>]>);
pub(crate) type Stack = Stacks<1>;

/// Neighbouring layers that are stored in one basis.
pub(super) struct Run<Layers: ?Sized> {
    basis: Option<Basis>,
    layers: Box<Layers>,
}

struct Basis {
    backend: Arc<dyn Backend>,
    fold: Arc<Fold>,
    signs: Tensor<1>,
}

impl Weights<'_> {
    /// Loads each run of `sources` that have the same fold.
    pub(super) fn runs<Source, Layers: ?Sized>(
        &self,
        mut sources: &[Source],
        folds: &[Option<Arc<Fold>>],
        load: impl Fn(&dyn Backend, &[Source]) -> Result<Box<Layers>>,
    ) -> Result<Arc<[Run<Layers>]>> {
        let run = |folds: &[Option<Arc<Fold>>]| {
            let basis = folds[0].clone().map(|fold| {
                let signs = self.upload(fold.signs.clone(), fold.signs.len()).flatten(0, 1);
                Basis { backend: Arc::clone(self.backend()), fold, signs }
            });
            Ok(Run {
                basis,
                layers: load(&**self.backend(), sources.split_off(..folds.len()).unwrap_or_default())?,
            })
        };
        folds.chunk_by(PartialEq::eq).map(run).collect()
    }
}

impl<Layers: ?Sized> Run<Layers> {
    fn input(&self, mut x: Tensor<2>) -> Tensor<2> {
        let Some(Basis { backend, fold, signs }) = &self.basis else { return x };
        if let Some(parts) = &fold.parts {
            let ([tokens, width], count) = (x.dims(), parts.len());
            let rows = (0..tokens * count).map(|row| row - row % count + parts[row % count]);
            x = backend.gather(&x.reshape([tokens * count, width / count]), rows).reshape([tokens, width]);
        }
        backend.hadamard(x, signs.clone(), fold.block, false)
    }
}

fn each<const N: usize>(outputs: impl Iterator<Item = Tensor<2>>) -> [Tensor<2>; N] {
    Vec::from_iter(outputs).try_into().expect("each layer gives an output")
}

impl<const N: usize> Linears<N> {
    pub fn forward_each(&self, x: Tensor<2>) -> [Tensor<2>; N] {
        each(self.0.iter().flat_map(|run| run.layers.multiply(run.input(x.clone()))))
    }
}

impl Linear {
    pub fn forward(&self, x: Tensor<2>) -> Tensor<2> {
        self.0[0].layers.multiply(self.0[0].input(x)).remove(0)
    }

    /// The same of `activation(x)`, times `factors` if there are any.
    pub fn after(
        &self,
        activation: Activation,
        x: Tensor<2>,
        factors: Option<Tensor<2>>,
        backend: &dyn Backend,
    ) -> Tensor<2> {
        match &self.0[0] {
            Run { basis: None, layers } => {
                layers.multiply_activated(backend, activation, x, factors).remove(0)
            }
            _ => self.forward(backend.activate(activation, x, factors)),
        }
    }

    /// Uses the matrix as an embedding table.
    pub fn rows(&self, rows: &[u32]) -> Tensor<2> {
        let Run { basis, layers } = &self.0[0];
        basis.iter().fold(layers.rows(rows), |x, Basis { backend, fold, signs }| {
            backend.hadamard(x, signs.clone(), fold.block, true)
        })
    }
}

impl<const N: usize> Stacks<N> {
    /// For each stack, a row for each of `choices`: that layer of a row of `x`. The rows have equal shares of them, in order.
    pub fn forward(&self, x: Tensor<2>, choices: &[u32]) -> [Tensor<2>; N] {
        each(self.0.iter().flat_map(|run| run.layers.multiply(run.input(x.clone()), choices)))
    }
}
