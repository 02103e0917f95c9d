//! The layers of a loaded model that adapters can change, and loading such changes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use hanzo_engine_kernels::{DType, Source};

use super::switch::{Hook, Switch, Use};
use super::{unfit, wrong_shape};
use crate::backend::{Backend, Backends, LinearSource, Matrices};
use crate::format::Tensors;
use crate::format::adapter::{Lora, Pair};
use crate::monitor::Monitor;
use crate::weights::layers::Runs;
use crate::weights::names::{bare, text_layer};
use crate::weights::{Part, Precision, Purpose, Weights};
use crate::{ModelDType, Result};

#[derive(Default)]
pub(crate) struct Sites {
    all: Vec<Site>,
    switch: Arc<Switch>,
    /// The bare names of the checkpoint's tensors that the model does not use.
    unused: BTreeSet<String>,
}

/// Layers that read the same input.
struct Site {
    backend: Arc<dyn Backend>,
    inputs: usize,
    /// Each with the name of the weight that it is part of.
    parts: Vec<(String, Part<'static>)>,
}

/// A change for each site, or none.
pub(crate) struct Adapter(pub(super) Vec<Option<Change>>);

pub(super) enum Change {
    /// A matrix of `down` for each of `ups`.
    LowRank { down: Box<dyn Matrices>, ups: Vec<Up> },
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

impl Sites {
    /// Only the layers of the text model see a step's tokens row for row.
    pub(in crate::weights) fn add(
        &mut self,
        backend: &Arc<dyn Backend>,
        inputs: usize,
        parts: Vec<(String, Part<'static>)>,
    ) -> Option<Hook> {
        text_layer(&parts[0].0)?;
        self.all.push(Site { backend: Arc::clone(backend), inputs, parts });
        Some(Hook {
            switch: Arc::clone(&self.switch),
            site: self.all.len() - 1,
            backend: Arc::clone(backend),
        })
    }

    pub(in crate::weights) fn note_unused(&mut self, name: &str) {
        self.unused.insert(bare(name).into());
    }

    /// Chooses the adapters of the next pass. After its last mixer, that has only the `output_rows` of its tokens.
    pub fn switch(&self, uses: Vec<Use>, output_rows: &[usize]) {
        self.switch.set(uses, output_rows);
    }

    /// The weights that it knows, in the order in which the model loaded them.
    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        self.all.iter().flat_map(|site| &site.parts).map(|(name, _)| bare(name))
    }

    /// `strength` says which of each token's strengths a weight takes.
    pub fn load_lora(
        &self,
        lora: &Lora,
        dtype: ModelDType,
        strength: impl Fn(&str) -> usize,
    ) -> Result<Adapter> {
        let pairs = BTreeMap::from_iter(lora.pairs.iter().map(|(name, pair)| (bare(name), pair)));
        let unknown = pairs.keys().copied().find(|name| !self.names().any(|known| known == *name));
        if let Some(name) = unknown.or(lora.replaced.keys().next().map(String::as_str)) {
            return Err(unfit(format!(
                "it changes `{name}`, which is not a linear layer of this model's blocks; if it is for this model, merge it (`--merge-lora`, `with_merged_lora`)"
            )));
        }
        let dtype = if dtype == ModelDType::F32 { DType::F32 } else { DType::F16 };
        self.all
            .iter()
            .map(|site| site.low_rank(&pairs, dtype, &strength))
            .collect::<Result<_>>()
            .map(Adapter)
    }

    /// Takes the dense feed-forward blocks of a fine-tune.
    pub fn load_fine_tune(
        &self,
        tensors: &Tensors,
        precision: &Precision,
        monitor: &Monitor,
    ) -> Result<Adapter> {
        let own_names = BTreeMap::from_iter(
            tensors.keys().filter_map(|name| Some((bare(name), name.strip_suffix(".weight")?))),
        );
        let is_feed_forward = |site: &&Site| site.parts[0].0.contains(".mlp.");
        if self.names().any(|name| name.ends_with(".mlp.gate.weight"))
            || !self.all.iter().any(|site| is_feed_forward(&site))
        {
            return Err(unfit(
                "a whole model can be an adapter only of a model with dense feed-forward blocks",
            ));
        }
        let change = |site: &Site| {
            let part = |(name, part): &(String, Part<'static>)| {
                let own = own_names.get(bare(name)).ok_or_else(|| {
                    unfit(format!("it is not a fine-tune of this model: it lacks `{name}`"))
                })?;
                let (found, wanted) = (&tensors[&format!("{own}.weight")].shape, [part.stored, site.inputs]);
                if *found == wanted { Ok(part.named(own)) } else { Err(wrong_shape(name, found, &wanted)) }
            };
            let (parts, backends) = (
                site.parts.iter().map(part).collect::<Result<Vec<_>>>()?,
                Backends::only(&site.backend, false),
            );
            Weights::new(tensors, precision, &backends, monitor, Purpose::Plain)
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
        pairs: &BTreeMap<&str, &Pair>,
        dtype: DType,
        strength: impl Fn(&str) -> usize,
    ) -> Result<Option<Change>> {
        let load = |matrices: &[Vec<f32>], columns| {
            let sources = matrices.iter().map(|values| LinearSource {
                matrix: Source::of_floats(columns, values),
                dtype,
                bias: None,
            });
            self.backend.matrices(&Vec::from_iter(sources))
        };
        let (mut downs, mut ups) = (Vec::new(), Vec::new());
        for (output, (name, part)) in self.parts.iter().enumerate() {
            let Some(Pair { down, up, scale }) = pairs.get(bare(name)) else { continue };
            let (rank, shape) = (down.shape[0], [up.shape[0], down.shape[1]]);
            if shape != [part.stored, self.inputs] {
                return Err(wrong_shape(name, &shape, &[part.stored, self.inputs]));
            }
            let (down, up) = (down.floats()?, up.floats()?);
            if !down.iter().chain(&up).all(|value| (value * scale).is_finite()) {
                return Err(unfit(format!("its weights for `{name}` are not all numbers")));
            }
            let rows = part.rows().flat_map(|row| &up[row * rank..][..rank]).map(|value| value * scale);
            ups.push(Up { matrix: load(&[rows.collect()], rank)?, output, strength: strength(bare(name)) });
            downs.push(down);
        }
        (!ups.is_empty()).then(|| Ok(Change::LowRank { down: load(&downs, self.inputs)?, ups })).transpose()
    }
}
