//! The layers of a loaded model that adapters can change, and loading such changes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use hanzo_engine_backend::{Backend, Backends, GroupedMatrices, GroupedSource, LinearSource, Matrices};
use hanzo_engine_core::Result;
use hanzo_engine_core::reporter::Reporter;
use hanzo_engine_cpu::{DType, MatrixSource};
use hanzo_engine_formats::Tensors;
use hanzo_engine_formats::adapter::LoraWeights;

use super::delta::{Delta, Deltas, LowRank};
use super::switch::{ActiveAdapter, Hook, Switch};
use super::{unfit, wrong_shape};
use crate::weights::layers::Runs;
use crate::weights::names::{bare, canonical, is_in_tower, text_layer};
use crate::weights::{LoadMode, ModelDType, Precision, RowSlice, Weights};

#[derive(Default)]
pub struct AdapterTargets {
    all: Vec<Site>,
    switch: Arc<Switch>,
    /// The towers run apart from the decoder's steps, on one request's input at a time.
    tower_switch: Arc<Switch>,
    /// The canonical names of the checkpoint's tensors that the model does not use.
    unused: BTreeSet<String>,
}

/// Layers that read the same input.
struct Site {
    backend: Arc<dyn Backend>,
    inputs: usize,
    /// Each with the name of the weight that it is part of.
    parts: Vec<(String, RowSlice<'static>)>,
    /// How many experts each part has, if they are stacks.
    experts: Option<usize>,
}

/// A change for each site, or none.
pub struct Adapter(pub(super) Vec<Option<Change>>);

pub(super) enum Change {
    /// A matrix of `down` for each of `ups`.
    LowRank { down: Box<dyn Matrices>, ups: Vec<Up> },
    /// The same with a matrix for each expert. Each of `ups` has the output that it adds to.
    Stacked { down: Box<dyn GroupedMatrices>, ups: Vec<(Box<dyn GroupedMatrices>, usize)> },
    /// Other layers in their place.
    Whole(Runs<dyn Matrices>),
}

pub(super) struct Up {
    pub matrix: Box<dyn Matrices>,
    /// Which of the site's outputs it adds to.
    pub output: usize,
    /// Which of each token's strengths it takes.
    pub strength: usize,
}

impl AdapterTargets {
    /// Outside the towers, only the decoder's layers see a step's tokens row for row.
    pub fn add(
        &mut self,
        backend: &Arc<dyn Backend>,
        inputs: usize,
        parts: Vec<(String, RowSlice<'static>)>,
        experts: Option<usize>,
    ) -> Option<Hook> {
        let switch = match &parts[0].0 {
            name if is_in_tower(name) => &self.tower_switch,
            name => text_layer(name).map(|_| &self.switch)?,
        };
        self.all.push(Site { backend: Arc::clone(backend), inputs, parts, experts });
        Some(Hook { switch: Arc::clone(switch), site: self.all.len() - 1, backend: Arc::clone(backend) })
    }

    pub fn note_unused(&mut self, name: &str) {
        self.unused.insert(canonical(name));
    }

    /// Chooses the adapters of the next pass. After its last mixer, that has only the `output_rows` of its tokens.
    pub fn activate(&self, uses: Vec<ActiveAdapter>, output_rows: &[usize]) {
        self.switch.set(uses, output_rows);
    }

    /// Chooses the adapters of the towers. Each applies in full to all of their input.
    pub fn activate_in_towers(&self, adapters: impl IntoIterator<Item = Arc<Adapter>>) {
        let uses = adapters.into_iter().map(|adapter| ActiveAdapter {
            adapter,
            scalings: Vec::new(),
            scalings_per_token: 1,
        });
        self.tower_switch.set(uses.collect(), &[]);
    }

    /// The weights that it knows, in the order in which the model loaded them.
    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        self.all.iter().flat_map(|site| &site.parts).map(|(name, _)| bare(name))
    }

    /// `strength` says which of each token's strengths a weight takes.
    pub fn load_lora(
        &self,
        lora: &LoraWeights,
        dtype: ModelDType,
        strength: impl Fn(&str) -> usize,
    ) -> Result<Adapter> {
        let dtype = if dtype == ModelDType::F32 { DType::F32 } else { DType::F16 };
        let mut deltas = Deltas::new(lora);
        let change = |site: &Site| match site.experts {
            Some(count) => site.stacked(&mut deltas, count, dtype),
            None => site.low_rank(&mut deltas, dtype, &strength),
        };
        let changes = self.all.iter().map(change).collect::<Result<_>>()?;

        // A model that was loaded without its towers takes no input that their changes could affect.
        let has_towers = self.names().any(is_in_tower);
        let matters = |name: &&str| (has_towers || !is_in_tower(name)) && !self.unused.contains(*name);
        if let Some(name) = deltas.unplaced().chain(lora.replaced.keys().map(String::as_str)).find(matters) {
            return Err(unfit(format!(
                "it changes `{name}`, which is not a linear layer of this model's blocks; if it is for this model, merge it (`--merge-lora`, `with_merged_lora`)"
            )));
        }
        Ok(Adapter(changes))
    }

    /// Takes the dense feed-forward blocks of a fine-tune.
    pub fn load_fine_tune(
        &self,
        tensors: &Tensors,
        precision: &Precision,
        monitor: &Reporter,
    ) -> Result<Adapter> {
        let own_names = BTreeMap::from_iter(
            tensors.keys().filter_map(|name| Some((bare(name), name.strip_suffix(".weight")?))),
        );
        let is_feed_forward =
            |site: &&Site| site.parts[0].0.contains(".mlp.") && !is_in_tower(&site.parts[0].0);
        if self.names().any(|name| name.ends_with(".mlp.gate.weight"))
            || !self.all.iter().any(|site| is_feed_forward(&site))
        {
            return Err(unfit(
                "a whole model can be an adapter only of a model with dense feed-forward blocks",
            ));
        }
        let change = |site: &Site| {
            let part = |(name, part): &(String, RowSlice<'static>)| {
                let own = own_names.get(bare(name)).ok_or_else(|| {
                    unfit(format!("it is not a fine-tune of this model: it lacks `{name}`"))
                })?;
                let (found, wanted) = (&tensors[&format!("{own}.weight")].shape, [part.stored, site.inputs]);
                if *found == wanted { Ok(part.named(own)) } else { Err(wrong_shape(name, found, &wanted)) }
            };
            let (parts, backends) = (
                site.parts.iter().map(part).collect::<Result<Vec<_>>>()?,
                Backends::single(&site.backend, false),
            );
            Weights::new(tensors, precision, &backends, monitor, LoadMode::Inference)
                .matrices(site.inputs, &parts)
                .map(Change::Whole)
        };
        self.all
            .iter()
            .map(|site| Some(site).filter(is_feed_forward).map(change).transpose())
            .collect::<Result<_>>()
            .map(Adapter)
    }
}

impl Site {
    fn low_rank(
        &self,
        deltas: &mut Deltas,
        dtype: DType,
        strength: impl Fn(&str) -> usize,
    ) -> Result<Option<Change>> {
        let load = |matrices: &[Vec<f32>], columns| {
            let sources = matrices.iter().map(|values| LinearSource {
                matrix: MatrixSource::from_floats(columns, values),
                dtype,
                bias: None,
            });
            self.backend.load_matrices(&Vec::from_iter(sources))
        };
        let (mut downs, mut ups) = (Vec::new(), Vec::new());
        for (output, (name, part)) in self.parts.iter().enumerate() {
            let delta = deltas.of_matrix(name, [part.stored, self.inputs])?;
            let rank @ 1.. = delta.rank() else { continue };
            let LowRank { down, up } = read_part(&delta, rank, *part)?;
            ups.push(Up { matrix: load(&[up], rank)?, output, strength: strength(bare(name)) });
            downs.push(down);
        }
        (!ups.is_empty()).then(|| Ok(Change::LowRank { down: load(&downs, self.inputs)?, ups })).transpose()
    }

    /// An expert that the LoRA leaves alone, or changes at a lower rank, is padded with zeros.
    fn stacked(&self, deltas: &mut Deltas, count: usize, dtype: DType) -> Result<Option<Change>> {
        let load = |stacks: &[Vec<Vec<f32>>], columns| {
            let sources = stacks.iter().map(|stack| GroupedSource {
                matrices: stack.iter().map(|values| MatrixSource::from_floats(columns, values)).collect(),
                dtype,
                bias: None,
                mapped: None,
            });
            self.backend.load_grouped(&Vec::from_iter(sources))
        };
        let (mut downs, mut ups) = (Vec::new(), Vec::new());
        for (output, (name, part)) in self.parts.iter().enumerate() {
            let each = deltas.of_experts(name, count, [part.stored, self.inputs])?;
            let Some(rank @ 1..) = each.iter().map(Delta::rank).max() else { continue };
            let each = each.iter().map(|delta| read_part(delta, rank, *part)).collect::<Result<Vec<_>>>()?;
            let (down, up): (Vec<_>, Vec<_>) =
                each.into_iter().map(|LowRank { down, up }| (down, up)).unzip();
            ups.push((load(&[up], rank)?, output));
            downs.push(down);
        }
        (!ups.is_empty()).then(|| Ok(Change::Stacked { down: load(&downs, self.inputs)?, ups })).transpose()
    }
}

/// The change to those rows of a matrix that `part` takes.
fn read_part(delta: &Delta, rank: usize, part: RowSlice) -> Result<LowRank> {
    let LowRank { down, up } = delta.read(rank)?;
    Ok(LowRank { down, up: part.rows().flat_map(|row| &up[row * rank..][..rank]).copied().collect() })
}
