//! Presents a checkpoint of any format as transformers would see it: a config, an architecture and named tensors.

use hanzo_engine_core::Result;
use hanzo_engine_formats::{Checkpoint, Tensors, prequantized};
use serde_json::Value;

use crate::decoder::MtpLocation;
use crate::multimodal::AudioArchitecture;
use crate::vision::VisionArchitecture;
use crate::{TextArchitecture, config, gguf};

/// The model's config, with that of any inner decoder at its top level.
pub fn config_of(checkpoint: &Checkpoint) -> Result<Value> {
    match checkpoint {
        Checkpoint::Folder(folder) => Ok(config::flatten(&folder.config)),
        Checkpoint::Gguf(file) => gguf::to_config(file),
    }
}

/// The architecture of the language model, or of a multimodal model's decoder.
pub fn architecture_of(checkpoint: &Checkpoint) -> Result<&'static TextArchitecture> {
    match checkpoint {
        Checkpoint::Gguf(file) => TextArchitecture::for_gguf(file.architecture()?),
        Checkpoint::Folder(folder) => {
            let config = config::flatten(&folder.config);
            let architecture = TextArchitecture::for_config(&config)?;
            prequantized::check_quant_method(&config)?;
            Ok(architecture)
        }
    }
}

/// The tensors, under the names that the shared layers know. With `as_floats`, prequantized layers are dequantized.
pub fn tensors_of(checkpoint: &Checkpoint, as_floats: bool) -> Result<Tensors> {
    if let Some(tensors) = checkpoint.uqff_tensors() {
        return Ok(tensors.clone());
    }
    let architecture = architecture_of(checkpoint)?;
    match checkpoint {
        Checkpoint::Gguf(file) => architecture.gguf.tensors(file),
        Checkpoint::Folder(folder) => {
            let mut tensors = folder.fetch_tensors(as_floats)?;
            if let Some(vision) = VisionArchitecture::for_config(&folder.config) {
                tensors = (vision.adapt_tensors)(tensors);
            }
            if let Some(audio) = AudioArchitecture::for_config(&folder.config) {
                tensors = (audio.adapt_tensors)(tensors);
            }
            (architecture.adapt_tensors)(tensors)
        }
    }
}

/// The tensors of the checkpoint's MTP head, which are none if it has no head that the engine can draft with.
///
/// `tensors` are those that [`tensors_of`] gave, and `num_layers` does not count the head.
pub fn mtp_tensors_of(checkpoint: &Checkpoint, tensors: &Tensors, num_layers: usize) -> Result<Tensors> {
    let architecture = architecture_of(checkpoint)?;
    let Some(location) = architecture.mtp_head else { return Ok(Tensors::new()) };
    let Checkpoint::Gguf(file) = checkpoint else { return Ok(location.select(tensors, num_layers)) };
    let block = format!("blk.{num_layers}.");
    if !file.tensors.keys().any(|name| name.starts_with(&block)) {
        return Ok(Tensors::new());
    }
    let in_block = architecture.gguf.tensors_where(file, |name| name.starts_with(&block))?;
    Ok(MtpLocation::AfterLastLayer.select(&in_block, num_layers))
}
