//! Loaded layers, with all that may happen around their products: a change of basis or of device, and adapters.

use std::sync::Arc;

use burn::tensor::{Int, Tensor, TensorData};
use hanzo_engine_backend as backend;
use hanzo_engine_backend::{Backend, Matrices};
use hanzo_engine_core::Result;
use hanzo_engine_cpu::Activation;
use hanzo_engine_formats::InputTransform;

use super::importance::Sums;
use super::lora::Hook;
use super::{LoadMode, Weights};

/// `N` linear layers that read the same input, and so run as one operation.
#[derive(Clone)]
pub struct Linears<const N: usize> {
    pub(super) runs: Runs<dyn Matrices>,
    pub(super) hook: Option<Hook>,
}
pub type Linear = Linears<1>;

/// The same where each is a stack of layers, among which each row of the input chooses.
pub struct GroupedLinears<const N: usize> {
    pub(super) runs: Runs<dyn backend::GroupedMatrices>,
    pub(super) hook: Option<Hook>,
}
pub type GroupedLinear = GroupedLinears<1>;

pub(super) type Runs<Layers> = Arc<[Run<Layers>]>;

/// Neighbouring layers that are stored in one basis, and are on one device.
pub struct Run<Layers: ?Sized> {
    backend: Arc<dyn Backend>,
    /// That of the rest of their block, if it is another.
    home: Option<Arc<dyn Backend>>,
    /// Which part of the input goes to each place.
    order: Option<Tensor<1, Int>>,
    /// The signs and the block of a Hadamard transform.
    rotation: Option<(Tensor<1>, usize)>,
    sums: Option<Sums>,
    pub(super) layers: Arc<Layers>,
}

/// The name of a layer's weight, and its fold.
pub(super) type Origin = (String, Option<Arc<InputTransform>>);

impl Weights<'_> {
    /// Loads each run of `sources`, whose matrices have `columns` in all.
    pub(super) fn runs<Source, Layers: ?Sized>(
        &self,
        mut sources: &[Source],
        origins: &[Origin],
        columns: usize,
        load: impl Fn(&dyn Backend, &[Source]) -> Result<Box<Layers>>,
    ) -> Result<Runs<Layers>> {
        let (home, pin) = (self.backend(), |(name, _): &Origin| self.precision.topology.device_by_name(name));
        let run = |origins: &[Origin]| {
            let backend =
                pin(&origins[0]).and_then(|device| self.backends.for_device(device)).unwrap_or(home);
            let (fold, names) = (origins[0].1.as_deref(), origins.iter().map(|(name, _)| name.clone()));
            let order = fold
                .and_then(|fold| fold.parts.as_ref())
                .map(|parts| Vec::from_iter(parts.iter().map(|&part| part as i32)));
            let signs =
                |fold: &InputTransform| backend.upload(fold.signs.clone(), fold.signs.len()).flatten(0, 1);
            Ok(Run {
                backend: Arc::clone(backend),
                home: (!Arc::ptr_eq(backend, home)).then(|| Arc::clone(home)),
                order: order.map(|order| Tensor::from_data(TensorData::from(&order[..]), &backend.device())),
                rotation: fold.filter(|fold| !fold.signs.is_empty()).map(|fold| (signs(fold), fold.block)),
                sums: if let LoadMode::Calibration(all) = self.mode {
                    Some(all.watch(names, columns))
                } else {
                    None
                },
                layers: load(&**backend, sources.split_off(..origins.len()).unwrap_or_default())?.into(),
            })
        };
        origins.chunk_by(|a, b| a.1 == b.1 && pin(a) == pin(b)).map(run).collect()
    }
}

impl<Layers: ?Sized> Run<Layers> {
    fn input(&self, mut x: Tensor<2>, choices: Option<&[u32]>) -> Tensor<2> {
        let [tokens, width] = x.dims();
        if self.home.is_some() {
            x = x.to_device(&self.backend.device());
        }
        if let Some(order) = &self.order {
            let [count] = order.dims();
            x = x.reshape([tokens, count, width / count]).select(1, order.clone()).reshape([tokens, width]);
        }
        if let Some((signs, block)) = &self.rotation {
            x = self.backend.hadamard(x, signs.clone(), *block, false);
        }
        // A device that fails here fails the step too.
        if let Some(sums) = &self.sums
            && let Ok(values) = self.backend.download(x.clone())
        {
            sums.add(&values, width, choices);
        }
        x
    }

    fn output(&self, y: Tensor<2>) -> Tensor<2> {
        self.home.iter().fold(y, |y, home| y.to_device(&home.device()))
    }
}

pub(super) fn multiply(runs: &Runs<dyn Matrices>, x: &Tensor<2>) -> Vec<Tensor<2>> {
    runs.iter()
        .flat_map(|run| run.layers.matmul(run.input(x.clone(), None)).into_iter().map(|y| run.output(y)))
        .collect()
}

fn each<const N: usize>(outputs: Vec<Tensor<2>>) -> [Tensor<2>; N] {
    outputs.try_into().expect("each layer gives an output")
}

impl<const N: usize> Linears<N> {
    pub fn forward_each(&self, x: Tensor<2>) -> [Tensor<2>; N] {
        each(match &self.hook {
            Some(hook) => hook.forward(&self.runs, &x),
            None => multiply(&self.runs, &x),
        })
    }
}

impl Linear {
    pub fn forward(&self, x: Tensor<2>) -> Tensor<2> {
        let [y] = self.forward_each(x);
        y
    }

    /// The same of `activation(x)`, times `factors` if there are any.
    pub fn forward_activated(
        &self,
        activation: Activation,
        x: Tensor<2>,
        factors: Option<Tensor<2>>,
        backend: &dyn Backend,
    ) -> Tensor<2> {
        match &self.runs[0] {
            Run { home: None, order: None, rotation: None, sums: None, layers, .. }
                if !self.hook.as_ref().is_some_and(Hook::is_on) =>
            {
                layers.activate_and_matmul(backend, activation, x, factors).remove(0)
            }
            _ => self.forward(backend.activate(activation, x, factors)),
        }
    }

    /// Uses the matrix as an embedding table.
    pub fn embed(&self, rows: &[u32]) -> Tensor<2> {
        let run = &self.runs[0];
        let turn_back =
            |x, (signs, block): &(Tensor<1>, usize)| run.backend.hadamard(x, signs.clone(), *block, true);
        run.output(run.rotation.iter().fold(run.layers.gather_rows(rows), turn_back))
    }
}

impl<const N: usize> GroupedLinears<N> {
    /// Stands for stacks that this process does not run.
    pub(super) fn absent() -> Self {
        Self { runs: [].into(), hook: None }
    }

    /// For each stack, a row for each of `choices`: that layer of a row of `x`. The rows have equal shares of them, in order.
    pub fn forward(&self, x: Tensor<2>, choices: &[u32]) -> [Tensor<2>; N] {
        let outputs = self.runs.iter().flat_map(|run| {
            run.layers
                .grouped_matmul(run.input(x.clone(), Some(choices)), choices)
                .into_iter()
                .map(|y| run.output(y))
        });
        let mut outputs = Vec::from_iter(outputs);
        if let Some(hook) = &self.hook {
            hook.add_to_experts(&mut outputs, &x, choices);
        }
        each(outputs)
    }
}
