//! The layers of a loaded model that unmerged adapters can target, and loading an adapter for them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use hanzo_engine_backend::{Backend, Backends, GroupedMatrices, GroupedSource, LinearSource, Matrices};
use hanzo_engine_core::Result;
use hanzo_engine_core::reporter::Reporter;
use hanzo_engine_cpu::{DType, MatrixSource};
use hanzo_engine_formats::Tensors;
use hanzo_engine_formats::adapter::LoraWeights;

use super::apply::{ActiveAdapter, ActiveSet, AdapterHook};
use super::delta::{Delta, LowRank, PairMatcher};
use super::{adapter_error, wrong_shape};
use crate::weights::matmul::Matmuls;
use crate::weights::names::{canonical_name, decoder_layer, is_in_tower, unwrapped_name};
use crate::weights::{LoadMode, ModelDType, Precision, RowSlice, Weights};

/// The layers of one model that adapters can change, and the adapters that are active in them.
#[derive(Default)]
pub struct AdapterTargets {
    /// In the order in which the model loaded them.
    targets: Vec<Target>,
    decoder_adapters: Arc<ActiveSet>,
    /// The towers have their own set, since they run between the decoder's batches, on one request's input at a time.
    tower_adapters: Arc<ActiveSet>,
    /// The canonical names of the checkpoint's tensors that the model does not use.
    unused: BTreeSet<String>,
}

/// Layers that read the same input: one `Linears` or `GroupedLinears`.
struct Target {
    backend: Arc<dyn Backend>,
    inputs: usize,
    layers: Vec<TargetLayer>,
    /// The number of experts, if the layers are grouped.
    expert_count: Option<usize>,
}

pub(in crate::weights) struct TargetLayer {
    /// The full name of the stored weight.
    path: String,
    /// The rows of that weight which the layer has.
    slice: RowSlice<'static>,
}

/// An adapter that has been loaded onto a model's devices.
pub struct Adapter {
    /// The change to each of the model's targets, if there is one.
    pub(super) changes: Vec<Option<Change>>,
}

/// What one adapter does to one target.
pub(super) enum Change {
    Lora(LoraMatrices<dyn Matrices>),
    ExpertLora(LoraMatrices<dyn GroupedMatrices>),
    /// A fine-tune's layers, which take the place of the model's.
    Replacement(Matmuls<dyn Matrices>),
}

pub(super) struct LoraMatrices<Loaded: ?Sized> {
    /// The down projections of all the changed layers, fused. There is one for each of `ups`.
    pub down: Box<Loaded>,
    pub ups: Vec<UpProjection<Loaded>>,
}

pub(super) struct UpProjection<Loaded: ?Sized> {
    pub matrix: Box<Loaded>,
    /// Which of the target's layers this adds to.
    pub layer: usize,
    /// Which of each token's scalings applies. Only layerwise X-LoRA has more than one.
    pub scaling_index: usize,
}

impl Weights<'_> {
    /// Describes `slices` of this module's layers for [`AdapterTargets::register`].
    pub(in crate::weights) fn target_layers(&self, slices: &[RowSlice]) -> Vec<TargetLayer> {
        let describe = |slice: &RowSlice| TargetLayer {
            path: self.at(slice.name).path("weight"),
            slice: slice.with_name(""),
        };
        slices.iter().map(describe).collect()
    }
}

impl AdapterTargets {
    /// Registers layers that read the same input, and returns the hook through which they apply adapters.
    ///
    /// `None` for layers that are in neither a tower nor a decoder layer: their rows are not the batch's tokens.
    pub(in crate::weights) fn register(
        &mut self,
        backend: &Arc<dyn Backend>,
        inputs: usize,
        layers: Vec<TargetLayer>,
        expert_count: Option<usize>,
    ) -> Option<AdapterHook> {
        let path = &layers[0].path;
        let active = if is_in_tower(path) {
            &self.tower_adapters
        } else if decoder_layer(path).is_some() {
            &self.decoder_adapters
        } else {
            return None;
        };
        let hook = AdapterHook {
            active: Arc::clone(active),
            target: self.targets.len(),
            backend: Arc::clone(backend),
        };
        self.targets.push(Target { backend: Arc::clone(backend), inputs, layers, expert_count });
        Some(hook)
    }

    pub(in crate::weights) fn note_unused(&mut self, name: &str) {
        self.unused.insert(canonical_name(name));
    }

    /// Sets the adapters for the decoder's next forward pass.
    ///
    /// After its last attention or recurrent block, a pass keeps only the tokens at `output_rows`.
    pub fn activate(&self, adapters: Vec<ActiveAdapter>, output_rows: &[usize]) {
        self.decoder_adapters.set(adapters, output_rows);
    }

    /// Sets the adapters for the towers. Each applies in full to all of their input.
    pub fn activate_in_towers(&self, adapters: impl IntoIterator<Item = Arc<Adapter>>) {
        let in_full = |adapter| ActiveAdapter { adapter, scalings: Vec::new(), scalings_per_token: 1 };
        self.tower_adapters.set(adapters.into_iter().map(in_full).collect(), &[]);
    }

    /// The unwrapped name of each target layer's weight, in the order in which the model loaded them.
    pub(super) fn weight_names(&self) -> impl Iterator<Item = &str> {
        self.targets.iter().flat_map(|target| &target.layers).map(|layer| unwrapped_name(&layer.path))
    }

    /// Loads a LoRA. `scaling_index` says, for a weight's name, which of each token's scalings applies to it.
    pub fn load_lora(
        &self,
        lora: &LoraWeights,
        dtype: ModelDType,
        scaling_index: impl Fn(&str) -> usize,
    ) -> Result<Adapter> {
        let dtype = if dtype == ModelDType::F32 { DType::F32 } else { DType::F16 };
        let mut matcher = PairMatcher::new(lora);
        let mut changes = Vec::new();
        for target in &self.targets {
            changes.push(match target.expert_count {
                Some(expert_count) => target.load_expert_lora(&mut matcher, expert_count, dtype)?,
                None => target.load_lora(&mut matcher, dtype, &scaling_index)?,
            });
        }

        // A model that is loaded without its towers takes no input that changes to them could affect.
        let has_towers = self.weight_names().any(is_in_tower);
        let is_relevant = |name: &&str| (has_towers || !is_in_tower(name)) && !self.unused.contains(*name);
        let mut left_over = matcher.unmatched().chain(lora.replaced.keys().map(String::as_str));
        if let Some(name) = left_over.find(is_relevant) {
            return Err(adapter_error(format!(
                "it changes `{name}`, which is not a linear layer of this model's blocks; \
                 if it is for this model, merge it (`--merge-lora`, `with_merged_lora`)"
            )));
        }
        Ok(Adapter { changes })
    }

    /// Loads the dense feed-forward blocks of a fine-tuned model as an adapter.
    pub fn load_fine_tune(
        &self,
        tensors: &Tensors,
        precision: &Precision,
        reporter: &Reporter,
    ) -> Result<Adapter> {
        let has_router = self.weight_names().any(|name| name.ends_with(".mlp.gate.weight"));
        if has_router || !self.targets.iter().any(Target::is_decoder_feed_forward) {
            return Err(adapter_error(
                "a whole model can be an adapter only of a model with dense feed-forward blocks",
            ));
        }
        let fine_tune = FineTune::new(tensors);
        let mut changes = Vec::new();
        for target in &self.targets {
            if !target.is_decoder_feed_forward() {
                changes.push(None);
                continue;
            }
            let slices = target.layers.iter().map(|layer| fine_tune.matching_slice(layer, target.inputs));
            let slices = slices.collect::<Result<Vec<_>>>()?;
            let backends = Backends::single(&target.backend, false);
            let root = Weights::new(tensors, precision, &backends, reporter, LoadMode::Inference);
            changes.push(Some(Change::Replacement(root.load_slices(
                target.inputs,
                0..target.inputs,
                &slices,
            )?)));
        }
        Ok(Adapter { changes })
    }
}

/// Finds the model's layers in a fine-tune's checkpoint, which may wrap them in other modules.
struct FineTune<'a> {
    tensors: &'a Tensors,
    /// For each weight's unwrapped name, the full name of its module.
    modules: BTreeMap<&'a str, &'a str>,
}

impl<'a> FineTune<'a> {
    fn new(tensors: &'a Tensors) -> Self {
        let modules =
            tensors.keys().filter_map(|name| Some((unwrapped_name(name), name.strip_suffix(".weight")?)));
        Self { tensors, modules: modules.collect() }
    }

    fn matching_slice(&self, layer: &TargetLayer, inputs: usize) -> Result<RowSlice<'a>> {
        let TargetLayer { path, slice } = layer;
        let Some(module) = self.modules.get(unwrapped_name(path)) else {
            return Err(adapter_error(format!("it is not a fine-tune of this model: it lacks `{path}`")));
        };
        let shape = &self.tensors[&format!("{module}.weight")].shape;
        let expected = [slice.stored_rows, inputs];
        if *shape != expected {
            return Err(wrong_shape(path, shape, &expected));
        }
        Ok(slice.with_name(module))
    }
}

impl Target {
    fn is_decoder_feed_forward(&self) -> bool {
        let path = &self.layers[0].path;
        path.contains(".mlp.") && !is_in_tower(path)
    }

    /// `None` if the LoRA changes none of these layers.
    fn load_lora(
        &self,
        matcher: &mut PairMatcher,
        dtype: DType,
        scaling_index: impl Fn(&str) -> usize,
    ) -> Result<Option<Change>> {
        let load = |matrices: &[Vec<f32>], columns| {
            let source = |values| LinearSource {
                matrix: MatrixSource::from_floats(columns, values),
                dtype,
                bias: None,
            };
            let sources: Vec<_> = matrices.iter().map(Vec::as_slice).map(source).collect();
            self.backend.load_matrices(&sources)
        };
        let mut downs = Vec::new();
        let mut ups = Vec::new();
        for (layer, TargetLayer { path, slice }) in self.layers.iter().enumerate() {
            let delta = matcher.delta(path, [slice.stored_rows, self.inputs])?;
            let rank = delta.rank();
            if rank == 0 {
                continue;
            }
            let LowRank { down, up } = read_slice(&delta, rank, *slice)?;
            downs.push(down);
            let scaling_index = scaling_index(unwrapped_name(path));
            ups.push(UpProjection { matrix: load(&[up], rank)?, layer, scaling_index });
        }
        if ups.is_empty() {
            return Ok(None);
        }
        Ok(Some(Change::Lora(LoraMatrices { down: load(&downs, self.inputs)?, ups })))
    }

    /// `None` if the LoRA changes no expert. All experts get the same rank, by padding with zeros.
    fn load_expert_lora(
        &self,
        matcher: &mut PairMatcher,
        expert_count: usize,
        dtype: DType,
    ) -> Result<Option<Change>> {
        let load = |layers: &[Vec<Vec<f32>>], columns| {
            let sources = layers.iter().map(|experts| GroupedSource {
                matrices: experts.iter().map(|values| MatrixSource::from_floats(columns, values)).collect(),
                dtype,
                bias: None,
            });
            self.backend.load_grouped(&sources.collect::<Vec<_>>())
        };
        let mut downs = Vec::new();
        let mut ups = Vec::new();
        for (layer, TargetLayer { path, slice }) in self.layers.iter().enumerate() {
            let deltas = matcher.expert_deltas(path, expert_count, [slice.stored_rows, self.inputs])?;
            let rank = deltas.iter().map(Delta::rank).max().unwrap_or(0);
            if rank == 0 {
                continue;
            }
            let mut expert_downs = Vec::new();
            let mut expert_ups = Vec::new();
            for delta in &deltas {
                let LowRank { down, up } = read_slice(delta, rank, *slice)?;
                expert_downs.push(down);
                expert_ups.push(up);
            }
            downs.push(expert_downs);
            ups.push(UpProjection { matrix: load(&[expert_ups], rank)?, layer, scaling_index: 0 });
        }
        if ups.is_empty() {
            return Ok(None);
        }
        Ok(Some(Change::ExpertLora(LoraMatrices { down: load(&downs, self.inputs)?, ups })))
    }
}

/// Reads the change to only those rows of a weight that `slice` takes.
fn read_slice(delta: &Delta, rank: usize, slice: RowSlice) -> Result<LowRank> {
    let LowRank { down, up } = delta.read(rank)?;
    let up = slice.rows().flat_map(|row| &up[row * rank..][..rank]).copied().collect();
    Ok(LowRank { down, up })
}
