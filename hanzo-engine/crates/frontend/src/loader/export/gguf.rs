//! Writes a model as llama.cpp reads it.

use std::path::Path;

use hanzo_engine_core::{Error, ModelKind, Result};
use hanzo_engine_cpu::DType;
use hanzo_engine_formats::gguf::writer;
use hanzo_engine_formats::gguf::writer::{EncodedMetadata, TensorInfo};
use hanzo_engine_formats::{AtomicFile, Checkpoint, StoredTensor};
use hanzo_engine_layers::weights::QuantPlan;
use hanzo_engine_models::TextArchitecture;
use hanzo_engine_models::checkpoint::{architecture_of, config_of};
use hanzo_engine_models::gguf::RopeLayout;

use super::Exporter;

fn cannot(reason: impl std::fmt::Display) -> Error {
    Error::Unsupported(format!("this cannot be written as GGUF: {reason}. A .uqff file can hold any model"))
}

impl Exporter<'_> {
    pub(super) fn write_gguf(&self, path: &Path) -> Result<()> {
        let (architecture, config) = (architecture_of(self.checkpoint)?, config_of(self.checkpoint)?);
        let (mapping, heads) = (&architecture.gguf, RopeLayout::from_config(&config));
        // Each has its name in the file, and the model's name for it if it has one.
        let mut tensors: Vec<(String, Option<String>, StoredTensor)> = Vec::new();
        let keys = match self.checkpoint {
            Checkpoint::Gguf(file) if file.uqff_tensors.is_none() => {
                // The keys of a folded file name its matrices, so those must keep their names.
                let unfused = mapping.unfused(file, file.tensors.clone());
                if let Some(name) =
                    file.hadamard_transforms()?.into_keys().find(|&name| !unfused.contains_key(name))
                {
                    return Err(cannot(format!("its tensor `{name}` is both fused and folded")));
                }
                for (name, stored) in unfused {
                    let own = mapping.transformers_name(&name).filter(|own| self.tensors.contains_key(own));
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
                EncodedMetadata::copy_from(file)?
            }
            Checkpoint::Folder(folder)
                if architecture.capabilities.exports_gguf && self.kind == Some(ModelKind::Text) =>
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
                let (keys, divisors) = hanzo_engine_models::gguf::export::describe(
                    self.checkpoint,
                    folder,
                    mapping.names[0],
                    &config,
                    self.reporter,
                )
                .map_err(cannot)?;
                let like = &tensors[0].2;
                let rope = like.derived(DType::F32, vec![divisors.len()], move |bytes| {
                    bytes.copy_from_slice(bytemuck::cast_slice(&divisors));
                    Ok(())
                });
                tensors.extend((rope.element_count() > 0).then(|| ("rope_freqs.weight".into(), None, rope)));
                keys
            }
            _ => {
                let exportable: Vec<_> = TextArchitecture::all()
                    .filter(|text| text.capabilities.exports_gguf)
                    .map(|text| text.name)
                    .collect();
                return Err(cannot(format!(
                    "the source must be a GGUF file, or a text model of one of {}",
                    exportable.join(", ")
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
                .unwrap_or(QuantPlan { dtype, importance: None });
            if !plan.dtype.is_ggml()
                || tensor.dtype == Ok(DType::NVFP4S)
                || tensor.input_transform.as_ref().is_some_and(|fold| fold.as_column_permutation().is_some())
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
                .filter(|stored| stored.element_count() == tensor.element_count())
                .unwrap_or(tensor)
                .shape
                .clone();
            entries.push(TensorInfo { name: name.clone(), shape, dtype: Some(plan.dtype) });
            plans.push(plan);
        }
        let mut output = AtomicFile::create(path)?;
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
