//! Linear layers, and how they are loaded. A layer has a bias if the checkpoint has one.

use std::ops::Range;
use std::sync::Arc;

use burn::tensor::Tensor;
use hanzo_engine_backend::{Backend, LinearSource, Matrices};
use hanzo_engine_core::Result;
use hanzo_engine_cpu::{Activation, DType, Isa, MatrixSource};
use hanzo_engine_formats::MappedTensor;

use super::lora::AdapterHook;
use super::matmul::{self, Matmuls, WeightOrigin};
use super::row_slice::StoredRows;
use super::{LoadMode, QuantPlan, RowSlice, Weights};

/// `N` linear layers that read the same input, such as Q, K and V, and so run as one fused matmul.
#[derive(Clone)]
pub struct Linears<const N: usize> {
    /// Empty if the layers belong to another pipeline stage, or were loaded in a dry run.
    matmuls: Matmuls<dyn Matrices>,
    adapter_hook: Option<AdapterHook>,
}

pub type Linear = Linears<1>;

impl<const N: usize> Linears<N> {
    /// Returns each layer's output, with the active adapters applied.
    pub fn forward_each(&self, x: Tensor<2>) -> [Tensor<2>; N] {
        let outputs = match &self.adapter_hook {
            Some(hook) => hook.forward(&self.matmuls, &x),
            None => matmul::forward(&self.matmuls, &x),
        };
        outputs.try_into().expect("each layer gives an output")
    }
}

impl Linear {
    pub fn forward(&self, x: Tensor<2>) -> Tensor<2> {
        let [output] = self.forward_each(x);
        output
    }

    /// Applies the layer to `activation(x) × multiplier`, fusing the activation into the matmul where it can.
    pub fn forward_activated(
        &self,
        activation: Activation,
        x: Tensor<2>,
        multiplier: Option<Tensor<2>>,
        backend: &dyn Backend,
    ) -> Tensor<2> {
        let matmul = &self.matmuls[0];
        let is_adapted = self.adapter_hook.as_ref().is_some_and(AdapterHook::has_active_adapter);
        if matmul.takes_input_directly() && !is_adapted {
            matmul.matrices.activate_and_matmul(backend, activation, x, multiplier).remove(0)
        } else {
            self.forward(backend.activate(activation, x, multiplier))
        }
    }

    /// Uses the weight as an embedding table, and looks up `rows` of it.
    pub fn embed(&self, rows: &[u32]) -> Tensor<2> {
        self.matmuls[0].embed(rows)
    }
}

/// A layer whose tensors have been checked and mapped, and which is ready to go to a backend.
struct PendingLinear {
    data: MappedTensor,
    rows: StoredRows,
    plan: QuantPlan,
    bias: Option<Vec<f32>>,
}

impl Weights<'_> {
    /// Loads the layer `name`, whose weight has the shape `[outputs, inputs]`.
    pub fn linear(&self, name: &str, inputs: usize, outputs: usize) -> Result<Linear> {
        self.linears(inputs, [(name, outputs)])
    }

    /// Loads layers that read the same input, given the name and the number of outputs of each.
    pub fn linears<const N: usize>(&self, inputs: usize, layers: [(&str, usize); N]) -> Result<Linears<N>> {
        self.linear_slices(inputs, layers.map(|(name, outputs)| RowSlice::whole(name, outputs)))
    }

    /// Loads layers that read the same input, each of which is some of the rows of a stored layer.
    pub fn linear_slices<const N: usize>(&self, inputs: usize, slices: [RowSlice; N]) -> Result<Linears<N>> {
        let matmuls = self.load_slices(inputs, 0..inputs, &slices)?;
        let adapter_hook = match self.mode {
            LoadMode::WithAdapters(targets) => {
                targets.borrow_mut().register(self.backend(), inputs, self.target_layers(&slices), None)
            }
            _ => None,
        };
        Ok(Linears { matmuls, adapter_hook })
    }

    /// Loads only the `columns` of a layer's weight, so that the outputs of all such pieces sum to the layer's.
    ///
    /// The piece that starts at column 0 has the bias. Adapters cannot target a piece.
    pub fn linear_columns(
        &self,
        name: &str,
        [inputs, outputs]: [usize; 2],
        columns: Range<usize>,
    ) -> Result<Linear> {
        let matmuls = self.load_slices(inputs, columns, &[RowSlice::whole(name, outputs)])?;
        Ok(Linears { matmuls, adapter_hook: None })
    }

    /// Makes an F32 layer from a weight that a model has computed, with this module's bias if it has one.
    pub fn linear_from_values(&self, weight: &[f32], inputs: usize) -> Result<Linear> {
        let bias = self.bias(&[weight.len() / inputs])?;
        self.linear_with_bias(weight, inputs, bias.as_deref())
    }

    /// Makes an F32 layer from a weight and a bias that a model has computed.
    pub fn linear_with_bias(&self, weight: &[f32], inputs: usize, bias: Option<&[f32]>) -> Result<Linear> {
        let source =
            LinearSource { matrix: MatrixSource::from_floats(inputs, weight), dtype: DType::F32, bias };
        let matmuls =
            self.load_matmuls(&[source], &[WeightOrigin::default()], inputs, |backend, sources| {
                backend.load_matrices(sources)
            })?;
        Ok(Linears { matmuls, adapter_hook: None })
    }

    /// Loads the `columns` of each of `slices`, whose stored layers have `inputs` columns.
    pub(super) fn load_slices(
        &self,
        inputs: usize,
        columns: Range<usize>,
        slices: &[RowSlice],
    ) -> Result<Matmuls<dyn Matrices>> {
        if self.is_in_another_stage() {
            return Ok([].into());
        }
        let mut layers = Vec::new();
        let mut origins = Vec::new();
        for slice in slices {
            let module = self.at(slice.name);
            let path = module.path("weight");
            let tensor = module.read_tensor("weight", &[slice.stored_rows, inputs])?;
            let plan = self.plan(&path, tensor.supported_dtype()?, 1, inputs)?;
            let stored_bias = module.bias(&[slice.stored_rows])?;
            if let LoadMode::DryRun(plans) = self.mode {
                plans.borrow_mut().insert(path, plan);
                continue;
            }
            let bias = stored_bias
                .filter(|_| columns.start == 0)
                .map(|bias| slice.rows().map(|row| bias[row]).collect());
            let data = self.matrix_data(&path, tensor, plan.dtype)?;
            layers.push(PendingLinear { data, rows: slice.locate(tensor), plan, bias });
            let input_transform = match &tensor.input_transform {
                Some(transform) if columns.len() < inputs => {
                    Some(Arc::new(transform.slice_columns(columns.clone())))
                }
                transform => transform.clone(),
            };
            origins.push(WeightOrigin { path, input_transform });
        }

        let sources: Vec<_> =
            layers.iter().map(|layer| layer.source(inputs, columns.clone(), self.lossless_f16)).collect();
        let matmuls =
            self.load_matmuls(&sources, &origins, inputs, |backend, sources| backend.load_matrices(sources))?;
        if let Some(rank) = &self.backends.rank
            && let Some(first) = matmuls.first()
        {
            rank.prefetcher.register(&first.matrices);
        }
        Ok(matmuls)
    }
}

impl PendingLinear {
    fn source(&self, inputs: usize, columns: Range<usize>, lossless_f16: bool) -> LinearSource<'_> {
        let stored = self.data.as_matrix(inputs);
        let use_f16 = lossless_f16 && self.plan.dtype == DType::F32 && is_exact_in_f16(stored, inputs);
        let matrix = self
            .rows
            .select(stored, 0)
            .with_importance(self.plan.importance.as_deref())
            .slice_columns(columns);
        LinearSource {
            matrix,
            dtype: if use_f16 { DType::F16 } else { self.plan.dtype },
            bias: self.bias.as_deref(),
        }
    }
}

/// Whether every value survives a round trip through F16, bit for bit.
fn is_exact_in_f16(matrix: MatrixSource, columns: usize) -> bool {
    let isa = Isa::best();
    let mut values = vec![0.0; columns];
    let mut encoded = vec![0; DType::F16.bytes_for(columns)];
    let mut decoded = vec![0.0; columns];
    (0..matrix.rows()).all(|row| {
        matrix.read_row(row, &mut values);
        DType::F16.encode(isa, &values, &mut encoded);
        DType::F16.decode(&encoded, &mut decoded);
        bytemuck::cast_slice::<f32, u32>(&values) == bytemuck::cast_slice::<f32, u32>(&decoded)
    })
}
