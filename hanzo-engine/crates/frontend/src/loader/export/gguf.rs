//! Writes a model as llama.cpp reads it.

use std::path::Path;

use hanzo_engine_core::{Error, ModelKind, Result};
use hanzo_engine_cpu::DType;
use hanzo_engine_formats::gguf::writer::{EncodedMetadata, TensorInfo};
use hanzo_engine_formats::gguf::{Gguf, writer};
use hanzo_engine_formats::{AtomicFile, Checkpoint, ModelFolder, StoredTensor, is_in_disk_table};
use hanzo_engine_layers::weights::QuantPlan;
use hanzo_engine_models::TextArchitecture;
use hanzo_engine_models::checkpoint::{architecture_of, config_of};
use hanzo_engine_models::gguf::{self, RopeLayout};
use serde_json::Value;

use super::Exporter;

fn cannot(reason: impl std::fmt::Display) -> Error {
    Error::Unsupported(format!("this cannot be written as GGUF: {reason}. A .uqff file can hold any model"))
}

/// A tensor on its way to the file.
struct OutputTensor {
    gguf_name: String,
    /// Its name in the model, if the model reads it.
    model_name: Option<String>,
    tensor: StoredTensor,
}

impl Exporter<'_> {
    pub(super) fn write_gguf(&self, path: &Path) -> Result<()> {
        let architecture = architecture_of(self.checkpoint)?;
        let config = config_of(self.checkpoint)?;
        let (metadata, tensors) = match self.checkpoint {
            Checkpoint::Gguf(file) if file.uqff_tensors.is_none() => {
                self.contents_from_gguf(file, architecture)?
            }
            Checkpoint::Folder(folder)
                if architecture.capabilities.exports_gguf && self.kind == Some(ModelKind::Text) =>
            {
                self.contents_from_folder(folder, architecture, &config)?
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
        let plans = tensors.iter().map(|output| self.gguf_plan(output)).collect::<Result<Vec<_>>>()?;
        let infos: Vec<_> =
            tensors.iter().zip(&plans).map(|(output, plan)| self.tensor_info(output, plan.dtype)).collect();

        let rope_layout = RopeLayout::from_config(&config);
        let mut file = AtomicFile::create(path)?;
        writer::write(&mut file, &metadata, &infos, |index| {
            let OutputTensor { gguf_name, model_name, tensor } = &tensors[index];
            // A table that stays on disk is copied from file to file, since memory may not hold it.
            if model_name.as_deref().is_some_and(is_in_disk_table) && tensor.dtype == Ok(plans[index].dtype) {
                return Ok(Box::new(tensor.bytes()?));
            }
            let places =
                architecture.gguf.row_order(gguf_name, tensor, rope_layout).filter(|_| model_name.is_some());
            let order = places.map(|places| stored_rows_in_gguf_order(tensor, &places));
            Ok(Box::new(self.convert(tensor, &plans[index], order.as_deref())?))
        })?;
        file.finish(&[])
    }

    fn contents_from_gguf(
        &self,
        file: &Gguf,
        architecture: &TextArchitecture,
    ) -> Result<(EncodedMetadata, Vec<OutputTensor>)> {
        let unfused = architecture.gguf.unfused(file, file.tensors.clone());
        // The metadata names the Hadamard-rotated matrices, so those must keep their names.
        if let Some(name) = file.hadamard_transforms()?.into_keys().find(|&name| !unfused.contains_key(name))
        {
            return Err(cannot(format!("its tensor `{name}` is both fused and folded")));
        }
        let mut tensors = Vec::new();
        for (gguf_name, stored) in unfused {
            let model_name = architecture
                .gguf
                .transformers_name(&gguf_name)
                .filter(|name| self.tensors.contains_key(name));
            let tensor = model_name.as_ref().map_or(stored, |name| self.tensors[name].clone());
            tensors.push(OutputTensor { gguf_name, model_name, tensor });
        }
        // A merged adapter may have untied the head.
        if let Some((name, head)) = self.tensors.get_key_value("lm_head.weight")
            && !file.tensors.contains_key("output.weight")
        {
            tensors.push(OutputTensor {
                gguf_name: "output.weight".into(),
                model_name: Some(name.clone()),
                tensor: head.clone(),
            });
        }
        Ok((EncodedMetadata::copy_from(file)?, tensors))
    }

    fn contents_from_folder(
        &self,
        folder: &ModelFolder,
        architecture: &TextArchitecture,
        config: &Value,
    ) -> Result<(EncodedMetadata, Vec<OutputTensor>)> {
        let mut tensors = Vec::new();
        for (name, tensor) in &self.tensors {
            if self.tied_embedding(name).is_some() || name.ends_with(".inv_freq") {
                continue;
            }
            let gguf_name = architecture
                .gguf
                .gguf_name(name)
                .ok_or_else(|| cannot(format!("it has a tensor `{name}`")))?;
            tensors.push(OutputTensor { gguf_name, model_name: Some(name.clone()), tensor: tensor.clone() });
        }
        let (metadata, rope_factors) = gguf::export::metadata_for_folder(
            self.checkpoint,
            folder,
            architecture.gguf.names[0],
            config,
            self.reporter,
        )
        .map_err(cannot)?;
        if !rope_factors.is_empty() {
            let tensor = tensors[0].tensor.derived(DType::F32, vec![rope_factors.len()], move |bytes| {
                bytes.copy_from_slice(bytemuck::cast_slice(&rope_factors));
                Ok(())
            });
            tensors.push(OutputTensor { gguf_name: "rope_freqs.weight".into(), model_name: None, tensor });
        }
        Ok((metadata, tensors))
    }

    /// The type that a tensor is written in. It is an error if GGUF has no form for that.
    fn gguf_plan(&self, OutputTensor { gguf_name, model_name, tensor }: &OutputTensor) -> Result<QuantPlan> {
        let dtype = if tensor.shape.len() > 1 { tensor.supported_dtype()? } else { DType::F32 };
        let planned = model_name.as_ref().and_then(|name| self.plans.get(name));
        let plan = planned.cloned().unwrap_or(QuantPlan { dtype, importance: None });
        let permutes_columns = tensor
            .input_transform
            .as_ref()
            .is_some_and(|transform| transform.as_column_permutation().is_some());
        if !plan.dtype.is_ggml() || tensor.dtype == Ok(DType::NVFP4S) || permutes_columns {
            return Err(cannot(format!(
                "it has no form for `{gguf_name}` in {}; ask for one of its types, and `--dtype f32` if the source is quantized",
                plan.dtype
            )));
        }
        Ok(plan)
    }

    fn tensor_info(&self, OutputTensor { gguf_name, tensor, .. }: &OutputTensor, dtype: DType) -> TensorInfo {
        // A model may read the experts' matrices as one tall matrix, and the file must keep the shape that it had.
        let original = match self.checkpoint {
            Checkpoint::Gguf(file) => file.tensors.get(gguf_name),
            Checkpoint::Folder(_) => None,
        };
        let shaped =
            original.filter(|original| original.element_count() == tensor.element_count()).unwrap_or(tensor);
        let is_integer = original.is_some_and(|original| original.dtype == Err("I32".into()));
        TensorInfo { name: gguf_name.clone(), shape: shaped.shape.clone(), dtype: Some(dtype), is_integer }
    }
}

/// For each row of the GGUF tensor, the stored row that goes there. `places` has the GGUF row of each of the model's rows.
fn stored_rows_in_gguf_order(tensor: &StoredTensor, places: &[usize]) -> Vec<usize> {
    let mut order = vec![0; places.len()];
    for (row, &place) in places.iter().enumerate() {
        order[place] = tensor.row_order.as_ref().map_or(row, |stored| stored[row]);
    }
    order
}
