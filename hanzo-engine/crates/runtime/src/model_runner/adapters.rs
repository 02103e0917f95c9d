//! Loads adapters, and activates those of each batch.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Weak};

use hanzo_engine_backend::session;
use hanzo_engine_core::batch::{AdapterRef, Batch};
use hanzo_engine_core::reporter::Reporter;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_formats::{ModelFingerprint, Tensors, WeightFileWatcher};
use hanzo_engine_layers::ForwardContext;
use hanzo_engine_layers::weights::Precision;
use hanzo_engine_layers::weights::lora::{
    ActiveAdapter, Adapter, AdapterFiles, AdapterTargets, XLoraClassifier,
};

use super::ModelRunner;

/// Why a cluster refuses an adapter that is kept apart from the weights.
pub const NO_ADAPTERS_IN_A_CLUSTER: &str =
    "in a cluster a LoRA must be merged (`--merge-lora`, `with_merged_lora`)";

pub struct AdapterState {
    pub(super) sites: AdapterTargets,
    precision: Precision,
    mixer: Option<XLoraClassifier>,
    /// How many adapters have ever been loaded. It is the latest one's id.
    loaded: u64,
    /// The adapters by id. Their [`AdapterRef`]s own them.
    by_id: HashMap<u64, Weak<Adapter>>,
    /// The files that the model's own weights are read from in place.
    files: Arc<WeightFileWatcher>,
    /// The same for each fine-tune, for as long as it is in use.
    fine_tunes: Vec<(Weak<Adapter>, WeightFileWatcher)>,
}

impl AdapterState {
    /// `tensors` are those of the model, which has been loaded.
    pub fn new(
        sites: AdapterTargets,
        precision: Precision,
        mixer: Option<XLoraClassifier>,
        tensors: &Tensors,
    ) -> Self {
        Self {
            sites,
            precision,
            mixer,
            loaded: 0,
            by_id: HashMap::new(),
            files: WeightFileWatcher::watch(tensors.values()).into(),
            fine_tunes: Vec::new(),
        }
    }

    fn weights_of(&self, adapter: &AdapterRef) -> Option<Arc<Adapter>> {
        self.by_id.get(&adapter.id)?.upgrade()
    }
}

impl ModelRunner {
    /// Fails, for good, once a file that weights are read from in place has changed or has been found damaged.
    pub fn check_files(&self) -> Result<()> {
        let in_use = self.adapting.fine_tunes.iter().filter(|(adapter, _)| adapter.strong_count() > 0);
        in_use
            .map(|(_, files)| files)
            .chain([&*self.adapting.files])
            .try_for_each(WeightFileWatcher::check_before_step)
    }

    /// The model's own files, for checks from other threads.
    pub fn files(&self) -> Arc<WeightFileWatcher> {
        Arc::clone(&self.adapting.files)
    }

    /// Chooses the adapters of the encoders of images and sounds, until this is called again.
    pub(super) fn choose_encoder_adapters(&self, adapters: &[AdapterRef]) {
        let loaded = adapters.iter().filter_map(|adapter| self.adapting.weights_of(adapter));
        self.adapting.sites.activate_in_towers(loaded);
    }

    pub fn load_adapter(&mut self, files: &AdapterFiles) -> Result<AdapterRef> {
        if self.backends.rank.is_some() {
            return Err(Error::argument("adapter", NO_ADAPTERS_IN_A_CLUSTER));
        }
        let AdapterState { sites, precision, mixer, loaded, by_id, fine_tunes, .. } = &mut self.adapting;
        if mixer.is_some() {
            return Err(Error::argument(
                "adapter",
                "the model has an X-LoRA, which chooses its adapters itself",
            ));
        }
        let adapter = session(self.backends.uses_gpu, || match files {
            AdapterFiles::Lora(lora) => sites.load_lora(lora, precision.dtype, |_| 0),
            AdapterFiles::FineTune(tensors) => sites.load_fine_tune(tensors, precision, &Reporter::default()),
        })?;
        let adapter = Arc::new(adapter);
        fine_tunes.retain(|(adapter, _)| adapter.strong_count() > 0);
        if let AdapterFiles::FineTune(tensors) = files {
            fine_tunes.push((Arc::downgrade(&adapter), WeightFileWatcher::watch(tensors.values())));
        }
        let mut identity = ModelFingerprint::default();
        match files {
            AdapterFiles::Lora(lora) => identity.add_lora(lora),
            AdapterFiles::FineTune(tensors) => identity.add_tensors(tensors.values()),
        }
        let digest =
            self.disk_cache.as_mut().map(|saving| identity.digest(&mut saving.archive)).transpose()?;
        *loaded += 1;
        by_id.retain(|_, adapter| adapter.strong_count() > 0);
        by_id.insert(*loaded, Arc::downgrade(&adapter));
        Ok(AdapterRef { id: *loaded, digest: digest.unwrap_or_default(), owner: adapter })
    }

    /// Returns whether the step has any.
    pub(super) fn choose_adapters(&mut self, step: &Batch) -> Result<bool> {
        let AdapterState { sites, mixer, .. } = &self.adapting;
        let mut uses = requested(step, &self.adapting);
        if let (Some(mixer), Some(twin)) = (mixer, &mut self.cache.second_pass) {
            let (rows, images) = (
                Vec::from_iter(0..step.tokens.len()),
                self.encoder_cache.as_mut().map(|tiles| tiles.rows_for(step)),
            );
            sites.activate(mixer.first_pass(rows.len()), &rows);
            let hidden = self.model.backbone.forward(
                &rows,
                &mut ForwardContext::new(&self.backends, step, twin, images.unwrap_or_default()),
            )?;
            uses = hidden
                .map(|hidden| mixer.second_pass(hidden, &*self.backends.main))
                .transpose()?
                .unwrap_or_default();
        }
        let is_adapted = mixer.is_some() || !uses.is_empty();
        sites.activate(uses, &step.output_rows());
        Ok(is_adapted)
    }
}

/// In the order of their ids, so that a token's sums do not depend on which others are in the step.
fn requested(step: &Batch, state: &AdapterState) -> Vec<ActiveAdapter> {
    let (mut uses, mut first) = (BTreeMap::new(), 0);
    for span in &step.sequences {
        for reference in &span.metadata.adapters {
            let Some(adapter) = state.weights_of(reference) else { continue };
            let own = uses.entry(reference.id).or_insert_with(|| ActiveAdapter {
                adapter,
                scalings: vec![0.0; step.tokens.len()],
                scalings_per_token: 1,
            });
            own.scalings[first..][..span.len].fill(1.0);
        }
        first += span.len;
    }
    uses.into_values().collect()
}
