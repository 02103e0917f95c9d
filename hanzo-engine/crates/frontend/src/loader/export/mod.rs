//! Writes a model to a file, quantized as it would be if it were loaded.

mod gguf;
mod uqff;

use std::collections::BTreeMap;
use std::path::Path;

use hanzo_engine_backend::{Backends, Kernels};
use hanzo_engine_core::reporter::Reporter;
use hanzo_engine_core::{Error, ModelKind, Result};
use hanzo_engine_cpu::Cpu;
use hanzo_engine_formats::{Checkpoint, StoredTensor, Tensors};
use hanzo_engine_layers::weights;
use hanzo_engine_layers::weights::QuantPlan;

use super::{ConfiguredModel, ModelFiles};
use crate::config::EngineConfig;

/// A model that has been checked, with the type that each of its matrices is to be written in.
struct Exporter<'a> {
    reporter: &'a Reporter,
    checkpoint: &'a Checkpoint,
    kind: Option<ModelKind>,
    tensors: Tensors,
    plans: BTreeMap<String, QuantPlan>,
    cpu: Cpu,
}

/// Writes the model to `path`, whose extension chooses the format.
pub(crate) fn export(config: &EngineConfig, path: &Path) -> Result<()> {
    config.validate()?;
    let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
    if extension != "uqff" && extension != "gguf" {
        let hint =
            if extension == "zse" { "ZSE's files are not written, and UQFF does the same job: " } else { "" };
        return Err(Error::argument("output", format!("{hint}its name must end with .uqff or .gguf")));
    }
    refuse_what_a_file_cannot_hold(config)?;

    // A GGUF model's image encoder stays in its own file.
    let files = ModelFiles {
        checkpoint: config.source.locator.open(&config.reporter)?,
        projectors: Default::default(),
    };
    // Damaged weights must not be given new checksums.
    files.checkpoint.verify_checksums(&config.reporter)?;
    let is_gguf = matches!(files.checkpoint, Checkpoint::Gguf(_));
    let mut config = config.clone();
    if is_gguf && config.source.expected_kind == Some(ModelKind::Vision) {
        config.source.expected_kind = None;
    }
    let model = ConfiguredModel::new(&files, &config)?;
    if is_gguf {
        refuse_merges_into_encoders(&model, &config)?;
    }

    let kernels = Kernels::from_env()?;
    let kind = model.setup.info.kind;
    let (tensors, plans) = model.dry_run(&Backends::single(&kernels.new_backend(1)?, false), &config)?;
    let cpu = Cpu::new(kernels.isa(), config.devices.thread_count())
        .map_err(|error| Error::argument("threads", error))?;
    let exporter =
        Exporter { reporter: &config.reporter, checkpoint: &files.checkpoint, kind, tensors, plans, cpu };
    if extension == "gguf" { exporter.write_gguf(path) } else { exporter.write_uqff(path) }
}

fn refuse_what_a_file_cannot_hold(EngineConfig { source, adapters, .. }: &EngineConfig) -> Result<()> {
    let extras = [
        ("chat_template", source.chat_template.is_some()),
        ("tokenizer_json", source.tokenizer_json.is_some()),
        ("tok_model_id", source.tok_model_id.is_some()),
        ("mmproj", source.mmproj.is_some()),
        ("lora", adapters.lora.is_some()),
        ("adapter", !adapters.named.is_empty()),
        ("xlora", adapters.xlora.is_some()),
        ("gate", adapters.gate.is_some()),
    ];
    match extras.into_iter().find(|(_, is_given)| *is_given) {
        Some((name, _)) => Err(Error::argument(
            name,
            "a file holds only the model's own parts and any merged LoRA; give this when the file is loaded",
        )),
        None => Ok(()),
    }
}

fn refuse_merges_into_encoders(model: &ConfiguredModel, config: &EngineConfig) -> Result<()> {
    for source in &config.adapters.merged_loras {
        let lora = model.setup.adapter_reader.open_lora(source, &config.reporter)?;
        if let Some(name) = lora.target_names().find(|name| weights::is_in_tower(name)) {
            let reason = format!(
                "it changes `{name}`, which stays in the mmproj file; give it when the model is loaded"
            );
            return Err(Error::argument("merge_lora", reason));
        }
    }
    Ok(())
}

/// If the config has `write_uqff`, writes that file, and returns a config that loads the model from it.
pub(super) fn through_uqff(mut config: EngineConfig) -> Result<EngineConfig> {
    let Some(path) = config.quantization.write_uqff.take() else { return Ok(config) };
    let mut weights_only = config.clone();
    weights_only.source.chat_template = None;
    weights_only.source.tokenizer_json = None;
    weights_only.source.tok_model_id = None;
    weights_only.source.mmproj = None;
    weights_only.adapters = config.adapters.merged_only();
    export(&weights_only, &path)?;
    config.source.locator = config.source.locator.for_model(&path.display().to_string());
    config.adapters.merged_loras.clear();
    Ok(config)
}

/// The TOML of a topology whose weights take at most `max_bytes`.
pub(crate) fn propose_topology(config: &EngineConfig, max_bytes: u64) -> Result<String> {
    let model = ConfiguredModel::new(&ModelFiles::resolve(config)?, config)?;
    weights::propose_topology(&model.tensors, max_bytes)
}

impl Exporter<'_> {
    /// The rows of `tensor`, in the type that `plan` has. `order` says which stored row goes to each place of each matrix.
    fn convert(&self, tensor: &StoredTensor, plan: &QuantPlan, order: Option<&[usize]>) -> Result<Vec<u8>> {
        self.reporter.check_cancelled()?;
        let data = tensor.data()?;
        let columns = if order.is_some() { tensor.reordered_row_len() } else { tensor.columns() };
        let source = data.as_matrix(columns);
        // The tensor may hold a matrix for each expert, and each of those has its own importance.
        let matrices = plan.importance.as_ref().map_or(1, |importance| importance.len() / columns);
        let rows = order.map_or(source.rows() / matrices, <[usize]>::len);
        let mut bytes = Vec::new();
        for first in (0..source.rows()).step_by(rows) {
            let matrix = first / rows % matrices;
            let importance = plan.importance.as_ref().map(|all| &all[matrix * columns..][..columns]);
            let rows = source.slice_rows(first..first + rows, order).with_importance(importance);
            bytes.append(&mut self.cpu.convert(rows, plan.dtype));
        }
        Ok(bytes)
    }

    /// If the tensor is a head that only repeats the embedding, so that the model did not read it, the embedding's name.
    fn tied_embedding(&self, name: &str) -> Option<&str> {
        let is_tied = name.ends_with("lm_head.weight")
            && !self.plans.contains_key(name)
            && self.kind.is_some_and(ModelKind::generates);
        self.plans
            .keys()
            .find(|planned| is_tied && planned.ends_with("embed_tokens.weight"))
            .map(String::as_str)
    }
}
