//! Writes a model to a file, quantized as it would be if it were loaded.

mod gguf;
mod metadata;

use std::collections::BTreeMap;
use std::path::Path;

use hanzo_engine_kernels::{Cpu, DType, Source};

use super::Options;
use super::open::Opened;
use crate::backend::{Backends, Kernels};
use crate::format::{Checkpoint, StoredTensor, Tensors, uqff};
use crate::weights::{self, Plan};
use crate::{Error, ModelKind, Result, machine};

struct Exporter<'a> {
    options: &'a Options,
    checkpoint: &'a Checkpoint,
    kind: Option<ModelKind>,
    tensors: Tensors,
    plans: BTreeMap<String, Plan>,
    cpu: Cpu,
}

/// The extension of `path` chooses the format.
pub(crate) fn export(options: &Options, path: &Path) -> Result<()> {
    options.validate()?;
    let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
    if extension != "uqff" && extension != "gguf" {
        let hint =
            if extension == "zse" { "ZSE's files are not written, and UQFF does the same job: " } else { "" };
        return Err(Error::argument("output", format!("{hint}its name must end with .uqff or .gguf")));
    }
    let extras = [
        ("chat_template", options.chat_template.is_some()),
        ("tokenizer_json", options.tokenizer_json.is_some()),
        ("tok_model_id", options.tokenizer_model.is_some()),
        ("mmproj", options.projector.is_some()),
        ("lora", options.lora.is_some()),
        ("adapter", !options.adapters.is_empty()),
        ("xlora", options.xlora.is_some()),
        ("gate", options.gate.is_some()),
    ];
    if let Some((name, _)) = extras.into_iter().find(|(_, is_given)| *is_given) {
        return Err(Error::argument(
            name,
            "a file holds only the model's own parts and any merged LoRA; give this when the file is loaded",
        ));
    }
    // A GGUF's image encoder stays in its own file.
    let checkpoint = options.locator.open(&options.monitor)?;
    // Damaged weights must not be given new checksums.
    checkpoint.verify(&options.monitor)?;
    let is_gguf = matches!(checkpoint, Checkpoint::Gguf(_));
    let options = &Options {
        expected: options.expected.filter(|&kind| !is_gguf || kind != ModelKind::Vision),
        ..options.clone()
    };
    let opened = Opened::of(&checkpoint, &Default::default(), options)?;
    for source in options.merged_loras.iter().filter(|_| is_gguf) {
        let lora = opened.setup.base.open_lora(source, &options.monitor)?;
        if let Some(name) = lora.names().find(|name| weights::is_in_tower(name)) {
            let reason = format!(
                "it changes `{name}`, which stays in the mmproj file; give it when the model is loaded"
            );
            return Err(Error::argument("merge_lora", reason));
        }
    }
    let (kernels, threads) = (Kernels::choose()?, options.threads.unwrap_or_else(machine::default_threads));
    let kind = opened.setup.info.kind;
    let (tensors, plans) = opened.survey(&Backends::only(&kernels.start(1)?, false), options)?;
    let cpu = Cpu::new(kernels.isa(), threads).map_err(|error| Error::argument("threads", error))?;
    let exporter = Exporter { options, checkpoint: &checkpoint, kind, tensors, plans, cpu };
    if extension == "gguf" { exporter.write_gguf(path) } else { exporter.write_uqff(path) }
}

/// TOML, for weights of at most `budget` bytes.
pub(crate) fn propose_topology(options: &Options, budget: u64) -> Result<String> {
    weights::propose(&Opened::new(options)?.tensors, budget)
}

impl Exporter<'_> {
    /// The rows of `tensor` as `plan` has them. `order` says which stored row goes to each place of each matrix.
    fn convert(&self, tensor: &StoredTensor, plan: &Plan, order: Option<&[usize]>) -> Result<Vec<u8>> {
        self.options.monitor.check()?;
        let (contents, columns) =
            (tensor.contents()?, if order.is_some() { tensor.ordered_width() } else { tensor.columns() });
        let (all, mut bytes) = (contents.source(columns), Vec::new());
        let matrices = plan.importance.as_ref().map_or(1, |importance| importance.len() / columns);
        let rows = order.map_or(all.rows() / matrices, <[usize]>::len);
        for first in (0..all.rows()).step_by(rows) {
            let importance =
                plan.importance.as_ref().map(|all| &all[first / rows % matrices * columns..][..columns]);
            bytes.append(
                &mut self.cpu.convert(all.part(first..first + rows, order).weighted(importance), plan.dtype),
            );
        }
        Ok(bytes)
    }

    /// The embedding that a stored head only repeats, so that the model did not ask for it.
    fn original_of(&self, name: &str) -> Option<&str> {
        let is_tied = name.ends_with("lm_head.weight")
            && !self.plans.contains_key(name)
            && self.kind.is_some_and(ModelKind::generates);
        self.plans.keys().find(|own| is_tied && own.ends_with("embed_tokens.weight")).map(String::as_str)
    }

    fn write_uqff(&self, path: &Path) -> Result<()> {
        let mut writer = uqff::Writer::create(path, self.checkpoint)?;
        for (name, tensor) in self
            .tensors
            .iter()
            .filter(|(name, tensor)| self.original_of(name).is_none() && tensor.elements() > 0)
        {
            let (Ok(stored), columns) = (tensor.dtype.clone(), tensor.columns()) else { continue };
            let Some(plan) = self.plans.get(name) else {
                let bytes = self.convert(
                    tensor,
                    &Plan { dtype: stored, importance: None },
                    tensor.row_order.as_deref(),
                )?;
                writer.add(name, tensor, stored, false, &bytes)?;
                continue;
            };
            let (dtype, rows) = (plan.dtype, self.convert(tensor, plan, tensor.row_order.as_deref())?);
            if dtype.is_transcoded() {
                writer.add(name, tensor, dtype, false, &rows)?;
                continue;
            }
            let panels = self
                .cpu
                .pack(&[Source::new(dtype, columns, &rows)], dtype)
                .map_err(|error| Error::OutOfMemory(error.to_string()))?;
            writer.add(name, tensor, DType::in_panels(dtype, columns), true, panels.bytes())?;
        }
        for name in self.tensors.keys() {
            self.original_of(name).into_iter().for_each(|original| writer.repeat(name, original));
        }
        writer.finish()
    }
}
