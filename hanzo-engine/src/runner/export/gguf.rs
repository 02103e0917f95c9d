//! Writes a model as llama.cpp reads it.

use std::path::Path;

use hanzo_engine_kernels::DType;

use super::{Exporter, metadata};
use crate::format::gguf::writer::{self, Entry, Keys};
use crate::format::{Checkpoint, Output, StoredTensor};
use crate::models::gguf::Heads;
use crate::runner::open::{architecture_of, config_of};
use crate::weights::Plan;
use crate::{Error, ModelKind, Result};

/// Those whose settings can be put into GGUF's words here.
const FROM_FOLDERS: [&str; 4] = ["llama", "mistral", "qwen2", "qwen3"];

fn cannot(reason: impl std::fmt::Display) -> Error {
    Error::Unsupported(format!("this cannot be written as GGUF: {reason}. A .uqff file can hold any model"))
}

impl Exporter<'_> {
    pub(super) fn write_gguf(&self, path: &Path) -> Result<()> {
        let (architecture, config) = (architecture_of(self.checkpoint)?, config_of(self.checkpoint)?);
        let (mapping, heads) = (&architecture.gguf, Heads::in_config(&config));
        // Each has its name in the file, and the model's name for it if it has one.
        let mut tensors: Vec<(String, Option<String>, StoredTensor)> = Vec::new();
        let keys = match self.checkpoint {
            Checkpoint::Gguf(file) if file.baked.is_none() => {
                // The keys of a folded file name its matrices, so those must keep their names.
                let unfused = mapping.unfused(file, file.tensors.clone());
                if let Some(name) = file.folds()?.into_keys().find(|&name| !unfused.contains_key(name)) {
                    return Err(cannot(format!("its tensor `{name}` is both fused and folded")));
                }
                for (name, stored) in unfused {
                    let own = mapping.rename(&name).filter(|own| self.tensors.contains_key(own));
                    let tensor = own.as_ref().map_or(stored, |own| self.tensors[own].clone());
                    tensors.push((name, own, tensor));
                }
                // A merged adapter may have untied the head.
                let head = self
                    .tensors
                    .get_key_value("lm_head.weight")
                    .filter(|_| !file.tensors.contains_key("output.weight"));
                tensors.extend(
                    head.map(|(own, head)| ("output.weight".into(), Some(own.clone()), head.clone())),
                );
                Keys::of(file)?
            }
            Checkpoint::Folder(folder)
                if FROM_FOLDERS.contains(&architecture.name) && self.kind == Some(ModelKind::Text) =>
            {
                for (own, tensor) in self
                    .tensors
                    .iter()
                    .filter(|(own, _)| self.original_of(own).is_none() && !own.ends_with(".inv_freq"))
                {
                    let name =
                        mapping.gguf_name(own).ok_or_else(|| cannot(format!("it has a tensor `{own}`")))?;
                    tensors.push((name, Some(own.clone()), tensor.clone()));
                }
                let (keys, divisors) =
                    metadata::describe(self.checkpoint, folder, mapping.names[0], &config, self.options)
                        .map_err(cannot)?;
                let like = &tensors[0].2;
                let rope = like.made(DType::F32, vec![divisors.len()], move |bytes| {
                    bytes.copy_from_slice(bytemuck::cast_slice(&divisors));
                    Ok(())
                });
                tensors.extend((rope.elements() > 0).then(|| ("rope_freqs.weight".into(), None, rope)));
                keys
            }
            _ => {
                return Err(cannot(format!(
                    "the source must be a GGUF file, or a text model of one of {}",
                    FROM_FOLDERS.join(", ")
                )));
            }
        };

        let (mut entries, mut plans) = (Vec::new(), Vec::new());
        for (name, own, tensor) in &tensors {
            let dtype = if tensor.shape.len() > 1 { tensor.supported_dtype()? } else { DType::F32 };
            let plan = own
                .as_ref()
                .and_then(|own| self.plans.get(own))
                .cloned()
                .unwrap_or(Plan { dtype, importance: None });
            if !plan.dtype.is_ggml()
                || tensor.dtype == Ok(DType::NVFP4S)
                || tensor.fold.as_ref().is_some_and(|fold| fold.columns().is_some())
            {
                return Err(cannot(format!(
                    "it has no form for `{name}` in {}; ask for one of its types, and `--dtype f32` if the source is quantized",
                    plan.dtype
                )));
            }
            // A model may read a stack of matrices as one tall matrix.
            let stored = match self.checkpoint {
                Checkpoint::Gguf(file) => file.tensors.get(name),
                Checkpoint::Folder(_) => None,
            };
            let shape = stored
                .filter(|stored| stored.elements() == tensor.elements())
                .unwrap_or(tensor)
                .shape
                .clone();
            entries.push(Entry { name: name.clone(), shape, dtype: Some(plan.dtype) });
            plans.push(plan);
        }
        let mut output = Output::create(path)?;
        writer::write(&mut output, &keys, &entries, |index| {
            let (name, own, tensor) = &tensors[index];
            let order = mapping.row_order(name, tensor, heads).filter(|_| own.is_some()).map(|places| {
                let mut order = vec![0; places.len()];
                for (row, place) in places.into_iter().enumerate() {
                    order[place] = tensor.row_order.as_ref().map_or(row, |stored| stored[row]);
                }
                order
            });
            self.convert(tensor, &plans[index], order.as_deref())
        })?;
        output.finish(&[])
    }
}
