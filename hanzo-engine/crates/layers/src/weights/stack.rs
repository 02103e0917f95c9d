//! Loading stacks of layers, which are stored either as one tensor or as one for each.

use hanzo_engine_backend::GroupedSource;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::{DType, Isa, MappedBytes, MatrixSource};
use hanzo_engine_formats::{MappedTensor, StoredTensor};

use super::part::Located;
use super::{GroupedLinear, GroupedLinears, LoadMode, QuantPlan, RowSlice, Shard, Weights, names, precision};

/// A stack whose tensors have been checked.
struct Found<'a> {
    path: String,
    /// Each has an equal share of the layers.
    tensors: Vec<&'a StoredTensor>,
    /// Of those that this rank needs.
    contents: Vec<MappedTensor>,
    rows: Located,
    /// Of a whole stored layer.
    layer_rows: usize,
    stored: DType,
    plan: QuantPlan,
    bias: Option<Vec<f32>>,
    stays_mapped: bool,
}

impl<'a> Weights<'a> {
    /// Whether the stack is here, in either form.
    pub fn has_grouped(&self, name: &str) -> bool {
        self.has(&format!("{name}.weight")) || self.has(&format!("0.{name}.weight"))
    }

    pub fn grouped_linears<const N: usize>(
        &self,
        share: &Shard,
        inputs: usize,
        parts: [RowSlice; N],
    ) -> Result<GroupedLinears<N>> {
        if self.is_elsewhere() {
            return Ok(GroupedLinears::absent());
        }
        let found =
            parts.into_iter().map(|part| self.find_stack(share, inputs, part)).collect::<Result<Vec<_>>>()?;
        if matches!(self.mode, LoadMode::DryRun(_)) {
            return Ok(GroupedLinears::absent());
        }
        let sources = found.iter().map(|stack| stack.source(share, inputs)).collect::<Result<Vec<_>>>()?;
        let origins = Vec::from_iter(
            found.iter().map(|stack| (stack.path.clone(), stack.tensors[0].input_transform.clone())),
        );
        let runs = self.runs(&sources, &origins, share.total * inputs, |backend, sources| {
            backend.load_grouped(sources)
        })?;
        let hook = match self.mode {
            LoadMode::WithAdapters(sites) if found[0].path.contains(".experts.") => {
                let named = found.iter().zip(parts).map(|(stack, part)| (stack.path.clone(), part.named("")));
                sites.borrow_mut().add(self.backend(), inputs, named.collect(), Some(share.total))
            }
            _ => None,
        };
        Ok(GroupedLinears { runs, hook })
    }

    /// The same of the transposes of a part of each layer.
    pub fn transposed_grouped_linear(
        &self,
        share: &Shard,
        inputs: usize,
        part: RowSlice,
    ) -> Result<GroupedLinear> {
        if self.is_elsewhere() {
            return Ok(GroupedLinears::absent());
        }
        let found = self.find_stack(share, inputs, part)?;
        if matches!(self.mode, LoadMode::DryRun(_)) {
            return Ok(GroupedLinears::absent());
        }
        let (layers, mut row) = (found.source(share, inputs)?.matrices, vec![0.0; inputs]);
        let (count, columns) = (layers.len(), layers[0].rows());
        let (mut values, planned) = (vec![0.0; count * inputs * columns], found.plan.dtype);
        let mut rounded = vec![0; planned.bytes_for(inputs)];
        for (layer, transposed) in layers.iter().zip(values.chunks_exact_mut(inputs * columns)) {
            for column in 0..columns {
                layer.read_row(column, &mut row);
                // As a written file would hold it, so that both give the same bits.
                if planned != found.stored {
                    planned.encode(Isa::best(), &row, &mut rounded);
                    planned.decode(&rounded, &mut row);
                }
                transposed[column..].iter_mut().step_by(columns).zip(&row).for_each(|(to, from)| *to = *from);
            }
        }
        // Its blocks would run the other way, and quantizing twice at few bits loses much.
        let dtype = match planned.is_quantized() {
            true if columns.is_multiple_of(DType::Q8_0.block_len()) => DType::Q8_0,
            true => DType::F16,
            false => planned,
        };
        let stack = GroupedSource {
            matrices: values
                .chunks(inputs * columns)
                .map(|values| MatrixSource::from_floats(columns, values))
                .collect(),
            dtype,
            bias: None,
            mapped: None,
        };
        self.runs(&[stack], &[Default::default()], count * columns, |backend, sources| {
            backend.load_grouped(sources)
        })
        .map(|runs| GroupedLinears { runs, hook: None })
    }

    fn find_stack(&self, share: &Shard, inputs: usize, part: RowSlice) -> Result<Found<'a>> {
        let (count, whole, path) = (share.total, self.at(part.name), self.at(part.name).path("weight"));
        let (mut tensors, mut paths, mut biases) = (Vec::new(), Vec::new(), Vec::new());
        if whole.has("weight") {
            let joined = whole.find("weight", &[count.saturating_mul(part.stored), inputs]);
            tensors.push(joined.or_else(|_| whole.find("weight", &[count, part.stored, inputs]))?);
            paths.push(path.clone());
            biases.extend(whole.bias(&[count, part.stored])?.into_iter().flatten());
        } else {
            for layer in (0..count).map(|index| self.at(index).at(part.name)) {
                tensors.push(layer.find("weight", &[part.stored, inputs])?);
                paths.push(layer.path("weight"));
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
        let (plan, rows) = (self.plan(&path, stored, count, inputs)?, part.locate(tensors[0]));
        let mut wanted = if tensors.len() == count { &tensors[share.range.clone()] } else { &tensors[..] };
        if let LoadMode::DryRun(plans) = self.mode {
            let part = |index: usize, all: &Vec<f32>| {
                all.chunks(all.len() / paths.len()).nth(index).unwrap_or_default().to_vec()
            };
            let own = |index| QuantPlan {
                dtype: plan.dtype,
                importance: plan.importance.as_ref().map(|all| part(index, all)),
            };
            plans
                .borrow_mut()
                .extend(paths.iter().enumerate().map(|(index, path)| (path.clone(), own(index))));
            wanted = &[];
        }
        let stays_mapped = names::text_layer(&path)
            .is_some_and(|layer| layer < self.backends.mmap_expert_layers)
            && precision::can_stay_mapped(&path, tensors[0], plan.dtype);
        let bias = biases
            .chunks(part.stored)
            .take(share.range.end)
            .skip(share.range.start)
            .flat_map(|layer| part.rows().map(|row| layer[row]));
        Ok(Found {
            contents: wanted.iter().map(|tensor| tensor.data()).collect::<Result<_>>()?,
            bias: Some(Vec::from_iter(bias)).filter(|bias| !bias.is_empty()),
            layer_rows: part.stored,
            path,
            tensors,
            rows,
            stored,
            plan,
            stays_mapped,
        })
    }
}

impl Found<'_> {
    fn source(&self, share: &Shard, inputs: usize) -> Result<GroupedSource<'_>> {
        let (per_tensor, own) = (share.total / self.tensors.len(), &share.range);
        let matrix = |layer: usize| {
            let importance = self.plan.importance.as_ref().map(|all| &all[layer * inputs..][..inputs]);
            self.rows
                .source(
                    self.contents[(layer - own.start) / per_tensor].as_matrix(inputs),
                    layer % per_tensor * self.layer_rows,
                )
                .with_importance(importance)
        };
        let mapped = |layer: usize| {
            let (MappedBytes { map, bytes }, own) =
                (self.tensors[layer / per_tensor].map_in_place()?, self.rows.bytes(self.stored, inputs));
            let start = bytes.start + layer % per_tensor * self.stored.bytes_for(self.layer_rows * inputs);
            Ok(MappedBytes { map, bytes: start + own.start..start + own.end })
        };
        Ok(GroupedSource {
            matrices: own.clone().map(matrix).collect(),
            dtype: self.plan.dtype,
            bias: self.bias.as_deref(),
            mapped: self.stays_mapped.then(|| own.clone().map(mapped).collect::<Result<_>>()).transpose()?,
        })
    }
}
