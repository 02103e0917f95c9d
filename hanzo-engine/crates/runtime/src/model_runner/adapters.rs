//! Loads LoRA adapters and fine-tunes, and activates those that each batch asks for.
//!
//! One batch can mix adapters: each active adapter has a scaling for every token, which is zero for the sequences that do not
//! use it. An adapter lives as long as some [`AdapterRef`] does, so unloading it never disturbs a running request.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Weak};

use hanzo_engine_backend::with_device_stream;
use hanzo_engine_core::batch::{AdapterRef, Batch};
use hanzo_engine_core::multimodal::Digest;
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
    /// The layers that an adapter can change.
    targets: AdapterTargets,
    precision: Precision,
    x_lora: Option<XLoraClassifier>,
    /// The id of the latest adapter loaded. Ids start at 1.
    last_id: u64,
    /// The adapters by id. Their [`AdapterRef`]s own them.
    by_id: HashMap<u64, Weak<Adapter>>,
    /// Watches the memory-mapped files of the model's own weights.
    model_files: Arc<WeightFileWatcher>,
    /// Watches the memory-mapped files of each fine-tune, for as long as it is in use.
    fine_tune_files: Vec<(Weak<Adapter>, WeightFileWatcher)>,
}

impl AdapterState {
    /// `tensors` are those of the model, which has been loaded.
    pub fn new(
        targets: AdapterTargets,
        precision: Precision,
        x_lora: Option<XLoraClassifier>,
        tensors: &Tensors,
    ) -> Self {
        Self {
            targets,
            precision,
            x_lora,
            last_id: 0,
            by_id: HashMap::new(),
            model_files: WeightFileWatcher::watch(tensors.values()).into(),
            fine_tune_files: Vec::new(),
        }
    }

    fn get(&self, adapter: &AdapterRef) -> Option<Arc<Adapter>> {
        self.by_id.get(&adapter.id)?.upgrade()
    }

    /// Gives a newly loaded adapter its id, and forgets the adapters that have been dropped.
    fn register(&mut self, adapter: &Arc<Adapter>, files: &AdapterFiles) -> u64 {
        self.by_id.retain(|_, adapter| adapter.strong_count() > 0);
        self.fine_tune_files.retain(|(adapter, _)| adapter.strong_count() > 0);
        if let AdapterFiles::FineTune(tensors) = files {
            self.fine_tune_files.push((Arc::downgrade(adapter), WeightFileWatcher::watch(tensors.values())));
        }
        self.last_id += 1;
        self.by_id.insert(self.last_id, Arc::downgrade(adapter));
        self.last_id
    }

    /// The adapters that the batch's sequences ask for. They are in order of id, so that the order of a token's sums does
    /// not depend on what else is in the batch.
    fn requested_by(&self, batch: &Batch) -> Vec<ActiveAdapter> {
        let mut active = BTreeMap::new();
        for (first_row, sequence) in batch.sequences_with_first_rows() {
            for reference in &sequence.metadata.adapters {
                let Some(adapter) = self.get(reference) else { continue };
                let entry = active.entry(reference.id).or_insert_with(|| ActiveAdapter {
                    adapter,
                    scalings: vec![0.0; batch.tokens.len()],
                    scalings_per_token: 1,
                });
                entry.scalings[first_row..][..sequence.len].fill(1.0);
            }
        }
        active.into_values().collect()
    }

    /// Ends a batch. An active adapter is kept alive, so one that has been unloaded would otherwise last until the next.
    pub(super) fn deactivate(&self) {
        self.targets.activate(Vec::new(), &[]);
    }
}

impl ModelRunner {
    pub fn load_adapter(&mut self, files: &AdapterFiles) -> Result<AdapterRef> {
        if self.backends.rank.is_some() {
            return Err(Error::argument("adapter", NO_ADAPTERS_IN_A_CLUSTER));
        }
        let AdapterState { targets, precision, x_lora, .. } = &self.adapters;
        if x_lora.is_some() {
            let reason = "the model has an X-LoRA, which chooses its adapters itself";
            return Err(Error::argument("adapter", reason));
        }
        let adapter = Arc::new(with_device_stream(self.backends.uses_gpu, || match files {
            AdapterFiles::Lora(lora) => targets.load_lora(lora, precision.dtype, |_| 0),
            AdapterFiles::FineTune(tensors) => {
                targets.load_fine_tune(tensors, precision, &Reporter::default())
            }
        })?);
        let digest = self.adapter_digest(files)?;
        let id = self.adapters.register(&adapter, files);
        Ok(AdapterRef { id, digest, owner: adapter })
    }

    /// What stands for an adapter in the disk prefix cache. It is zeros if there is no such cache.
    fn adapter_digest(&mut self, files: &AdapterFiles) -> Result<Digest> {
        let Some(disk_cache) = &mut self.disk_cache else { return Ok(Digest::default()) };
        let mut fingerprint = ModelFingerprint::default();
        match files {
            AdapterFiles::Lora(lora) => fingerprint.add_lora(lora),
            AdapterFiles::FineTune(tensors) => fingerprint.add_tensors(tensors.values()),
        }
        fingerprint.digest(&mut disk_cache.files)
    }

    /// Activates the batch's adapters in the language model, and returns whether there are any.
    pub(super) fn activate_adapters(&mut self, batch: &Batch) -> Result<bool> {
        let active = match self.x_lora_scalings(batch)? {
            Some(active) => active,
            None => self.adapters.requested_by(batch),
        };
        let has_adapters = self.adapters.x_lora.is_some() || !active.is_empty();
        self.adapters.targets.activate(active, &batch.output_rows());
        Ok(has_adapters)
    }

    /// With an X-LoRA, runs the model a first time, on a cache of its own, and has the classifier turn the hidden states
    /// into each token's scalings.
    fn x_lora_scalings(&mut self, batch: &Batch) -> Result<Option<Vec<ActiveAdapter>>> {
        let (Some(classifier), Some(cache)) = (&self.adapters.x_lora, &mut self.cache.second_pass) else {
            return Ok(None);
        };
        let all_rows: Vec<usize> = (0..batch.tokens.len()).collect();
        let multimodal_rows = self.encoder_cache.multimodal_rows(batch);
        self.adapters.targets.activate(classifier.first_pass(all_rows.len()), &all_rows);
        let mut context = ForwardContext::new(&self.backends, batch, cache, multimodal_rows);
        match self.model.backbone.forward(&all_rows, &mut context)? {
            Some(hidden) => classifier.second_pass(hidden, &*self.backends.main).map(Some),
            None => Ok(Some(Vec::new())),
        }
    }

    /// Activates these adapters in the vision and audio encoders, until the next call.
    pub(crate) fn set_encoder_adapters(&self, adapters: &[AdapterRef]) {
        let loaded = adapters.iter().filter_map(|adapter| self.adapters.get(adapter));
        self.adapters.targets.activate_in_towers(loaded);
    }

    /// Fails, for good, once a memory-mapped weight file has changed or has been found damaged.
    ///
    /// Call it before the weights are read, and again before anything computed from them is used.
    pub(crate) fn check_weight_files(&self) -> Result<()> {
        for (adapter, files) in &self.adapters.fine_tune_files {
            if adapter.strong_count() > 0 {
                files.check_before_step()?;
            }
        }
        self.adapters.model_files.check_before_step()
    }

    /// Repacks a few megabytes of the weights that are still read from their files.
    pub(crate) fn repack_slice(&self) {
        self.backends.main.repack_slice();
        // This lets go of a file that is no longer read, before it can change. A fault is kept, and fails the next step.
        let _ = self.adapters.model_files.check_health();
    }

    pub(crate) fn bytes_to_repack(&self) -> u64 {
        self.backends.main.bytes_to_repack() as u64
    }

    /// The watcher of the model's own files, for health checks from other threads.
    pub(crate) fn weight_files(&self) -> Arc<WeightFileWatcher> {
        Arc::clone(&self.adapters.model_files)
    }
}
