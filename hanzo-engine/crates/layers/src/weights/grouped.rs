//! Grouped linear layers, and how they are loaded.
//!
//! A grouped layer has one matrix per *group*, and each input row uses only some of them. The groups are the experts
//! of a mixture-of-experts layer, or the heads of latent attention. A checkpoint stores them in one of two forms:
//! stacked in one tensor (`experts.up_proj.weight`), or with a tensor for each (`experts.0.up_proj.weight`).

use burn::tensor::Tensor;
use hanzo_engine_backend::{GroupIds, GroupedMatrices, GroupedSource};
use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::{DType, Isa, MatrixSource};
use hanzo_engine_formats::{MappedTensor, StoredTensor};

use super::lora::AdapterHook;
use super::matmul::{self, Matmuls, WeightOrigin};
use super::row_slice::StoredRows;
use super::{LoadMode, QuantPlan, RowSlice, Shard, Weights};

/// `N` grouped layers that read the same input, and so run as one grouped GEMM.
pub struct GroupedLinears<const N: usize> {
    /// Empty if the layers belong to another pipeline stage, or were loaded in a dry run.
    matmuls: Matmuls<dyn GroupedMatrices>,
    adapter_hook: Option<AdapterHook>,
}

pub type GroupedLinear = GroupedLinears<1>;

impl<const N: usize> GroupedLinears<N> {
    /// Multiplies each row of `x` by the groups that were chosen for it, with the active adapters applied.
    ///
    /// Each layer's output has one row per entry of `group_ids`.
    pub fn forward(&self, x: Tensor<2>, group_ids: &GroupIds) -> [Tensor<2>; N] {
        let mut outputs = matmul::forward_grouped(&self.matmuls, &x, group_ids);
        if let Some(hook) = &self.adapter_hook {
            hook.add_to_experts(&mut outputs, &x, group_ids);
        }
        outputs.try_into().expect("each layer gives an output")
    }

    fn not_loaded() -> Self {
        Self { matmuls: [].into(), adapter_hook: None }
    }
}

impl<'a> Weights<'a> {
    /// Whether there is a grouped layer `name`, in either form.
    pub fn has_grouped(&self, name: &str) -> bool {
        self.has(&format!("{name}.weight")) || self.has(&format!("0.{name}.weight"))
    }

    /// Loads this rank's `shard` of the groups, for grouped layers that read the same input.
    ///
    /// Each of `slices` names a stored layer, and says which rows to take from each of its groups.
    pub fn grouped_linears<const N: usize>(
        &self,
        shard: &Shard,
        inputs: usize,
        slices: [RowSlice; N],
    ) -> Result<GroupedLinears<N>> {
        if self.is_in_another_stage() {
            return Ok(GroupedLinears::not_loaded());
        }
        let mut layers = Vec::new();
        for slice in slices {
            // A dry run gives no layer, but checks and plans every one.
            layers.extend(self.prepare_grouped(shard, inputs, slice)?);
        }
        if layers.is_empty() {
            return Ok(GroupedLinears::not_loaded());
        }
        let sources: Vec<_> = layers.iter().map(|layer| layer.source(shard)).collect();
        let origins: Vec<_> = layers.iter().map(PendingGrouped::origin).collect();
        let matmuls = self.load_matmuls(&sources, &origins, shard.total * inputs, |backend, sources| {
            backend.load_grouped(sources)
        })?;
        let adapter_hook = match self.mode {
            LoadMode::WithAdapters(targets) if layers[0].path.contains(".experts.") => targets
                .borrow_mut()
                .register(self.backend(), inputs, self.target_layers(&slices), Some(shard.total)),
            _ => None,
        };
        Ok(GroupedLinears { matmuls, adapter_hook })
    }

    /// Loads a grouped layer with each group's matrix transposed, as latent attention needs to absorb its keys.
    pub fn transposed_grouped_linear(
        &self,
        shard: &Shard,
        inputs: usize,
        slice: RowSlice,
    ) -> Result<GroupedLinear> {
        if self.is_in_another_stage() {
            return Ok(GroupedLinears::not_loaded());
        }
        let Some(layer) = self.prepare_grouped(shard, inputs, slice)? else {
            return Ok(GroupedLinears::not_loaded());
        };
        let groups = layer.source(shard).matrices;
        let columns = groups[0].rows();
        let planned = layer.plan.dtype;
        // Round as an exported file would, so that loading that file gives the same bits.
        let rounding = (planned != layer.stored_dtype).then_some(planned);
        let transposed: Vec<_> = groups.iter().map(|matrix| transpose(matrix, inputs, rounding)).collect();

        // The planned quantization blocks run the other way, and quantizing a second time at few bits loses much.
        let dtype = if !planned.is_quantized() {
            planned
        } else if columns.is_multiple_of(DType::Q8_0.block_len()) {
            DType::Q8_0
        } else {
            DType::F16
        };
        let matrices = transposed.iter().map(|values| MatrixSource::from_floats(columns, values)).collect();
        let source = GroupedSource { matrices, dtype, bias: None };
        let matmuls = self.load_matmuls(
            &[source],
            &[WeightOrigin::default()],
            groups.len() * columns,
            |backend, sources| backend.load_grouped(sources),
        )?;
        Ok(GroupedLinears { matmuls, adapter_hook: None })
    }

    /// Checks and plans a grouped layer, and maps the tensors that this rank needs. `None` in a dry run.
    fn prepare_grouped(
        &self,
        shard: &Shard,
        inputs: usize,
        slice: RowSlice,
    ) -> Result<Option<PendingGrouped<'a>>> {
        let path = self.at(slice.name).path("weight");
        let StoredGroups { tensors, paths, biases } = self.read_groups(shard.total, inputs, slice)?;
        let stored_dtype = tensors[0].supported_dtype()?;
        let has_one_dtype = tensors.iter().all(|tensor| tensor.dtype == Ok(stored_dtype));
        let has_all_biases_or_none = biases.is_empty() || biases.len() == shard.total * slice.stored_rows;
        if !has_one_dtype || !has_all_biases_or_none {
            return Err(Error::InvalidModel(format!(
                "the layers of `{path}` differ in their types or their biases"
            )));
        }

        let plan = self.plan(&path, stored_dtype, shard.total, inputs)?;
        if let LoadMode::DryRun(plans) = self.mode {
            let importance_per_tensor = shard.total * inputs / paths.len();
            for (index, path) in paths.into_iter().enumerate() {
                let range = index * importance_per_tensor..(index + 1) * importance_per_tensor;
                let importance = plan.importance.as_ref().map(|importance| importance[range].to_vec());
                plans.borrow_mut().insert(path, QuantPlan { dtype: plan.dtype, importance });
            }
            return Ok(None);
        }

        let has_tensor_per_group = tensors.len() == shard.total;
        let needed = if has_tensor_per_group { &tensors[shard.range.clone()] } else { &tensors[..] };
        let data =
            needed.iter().map(|tensor| self.matrix_data(&path, tensor, plan.dtype)).collect::<Result<_>>()?;
        let mut bias = Vec::new();
        for group_bias in biases.chunks(slice.stored_rows).take(shard.range.end).skip(shard.range.start) {
            bias.extend(slice.rows().map(|row| group_bias[row]));
        }
        Ok(Some(PendingGrouped {
            rows: slice.locate(tensors[0]),
            rows_per_group: slice.stored_rows,
            inputs,
            path,
            tensors,
            data,
            stored_dtype,
            plan,
            bias: (!bias.is_empty()).then_some(bias),
        }))
    }

    /// Finds a grouped layer's tensors in either form, and checks their shapes.
    fn read_groups(&self, groups: usize, inputs: usize, slice: RowSlice) -> Result<StoredGroups<'a>> {
        let rows = slice.stored_rows;
        let mut stored = StoredGroups::default();
        let stacked = self.at(slice.name);
        if stacked.has("weight") {
            let as_matrix = stacked.read_tensor("weight", &[groups.saturating_mul(rows), inputs]);
            stored
                .tensors
                .push(as_matrix.or_else(|_| stacked.read_tensor("weight", &[groups, rows, inputs]))?);
            stored.paths.push(stacked.path("weight"));
            stored.biases = stacked.bias(&[groups, rows])?.unwrap_or_default();
        } else {
            for group in 0..groups {
                let module = self.at(group).at(slice.name);
                stored.tensors.push(module.read_tensor("weight", &[rows, inputs])?);
                stored.paths.push(module.path("weight"));
                stored.biases.extend(module.bias(&[rows])?.unwrap_or_default());
            }
        }
        Ok(stored)
    }
}

/// The tensors of one grouped layer: a single stacked one, or one per group.
#[derive(Default)]
struct StoredGroups<'a> {
    tensors: Vec<&'a StoredTensor>,
    /// The full name of each tensor.
    paths: Vec<String>,
    /// The biases of all groups, concatenated.
    biases: Vec<f32>,
}

/// A grouped layer whose tensors have been checked and mapped, and which is ready to go to a backend.
struct PendingGrouped<'a> {
    /// The weight's name in the stacked form, whichever form it is stored in.
    path: String,
    /// The tensors of all ranks' groups: a single stacked one, or one per group.
    tensors: Vec<&'a StoredTensor>,
    /// The contents of the tensors that hold this rank's groups.
    data: Vec<MappedTensor>,
    /// The rows to take from each group.
    rows: StoredRows,
    /// The rows that each group has in the checkpoint.
    rows_per_group: usize,
    inputs: usize,
    stored_dtype: DType,
    plan: QuantPlan,
    /// The biases of this rank's groups, for the rows that are taken.
    bias: Option<Vec<f32>>,
}

impl PendingGrouped<'_> {
    fn origin(&self) -> WeightOrigin {
        WeightOrigin { path: self.path.clone(), input_transform: self.tensors[0].input_transform.clone() }
    }

    fn source(&self, shard: &Shard) -> GroupedSource<'_> {
        let groups_per_tensor = shard.total / self.tensors.len();
        let mut matrices = Vec::new();
        for group in shard.range.clone() {
            let data = &self.data[(group - shard.range.start) / groups_per_tensor];
            let first_row = group % groups_per_tensor * self.rows_per_group;
            let importance =
                self.plan.importance.as_ref().map(|all| &all[group * self.inputs..][..self.inputs]);
            matrices
                .push(self.rows.select(data.as_matrix(self.inputs), first_row).with_importance(importance));
        }
        GroupedSource { matrices, dtype: self.plan.dtype, bias: self.bias.as_deref() }
    }
}

/// Dequantizes and transposes a matrix with rows of `columns`, first rounding each row to `rounding` if that is given.
fn transpose(matrix: &MatrixSource, columns: usize, rounding: Option<DType>) -> Vec<f32> {
    let rows = matrix.rows();
    let mut transposed = vec![0.0; rows * columns];
    let mut values = vec![0.0; columns];
    let mut encoded = vec![0; rounding.map_or(0, |dtype| dtype.bytes_for(columns))];
    for row in 0..rows {
        matrix.read_row(row, &mut values);
        if let Some(dtype) = rounding {
            dtype.encode(Isa::best(), &values, &mut encoded);
            dtype.decode(&encoded, &mut values);
        }
        for (column, &value) in values.iter().enumerate() {
            transposed[column * rows + row] = value;
        }
    }
    transposed
}
