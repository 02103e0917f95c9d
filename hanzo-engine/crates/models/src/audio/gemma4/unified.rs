//! The audio of `gemma4_unified`, which has no encoder: each token is a projection of its own samples.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::multimodal::MultimodalItem;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_layers::{CancelCheck, Tower};
use hanzo_engine_media::sound::SAMPLE_RATE;
use serde::Deserialize;
use serde_json::json;

use super::{GEMMA4, enclosed, gguf};
use crate::audio::{AUDIO_CONFIG, Configured};
use crate::config::{Dimension, parse, with_defaults};
use crate::multimodal::keys::{FEATURE_EXTRACTOR, ProcessorKeys, require_values};
use crate::multimodal::{AudioArchitecture, AudioProcessor, MultimodalConfig, ProcessedInput};
use crate::settings::KeySet;
use crate::vision::gemma4::projections::Projector;

pub(crate) const ARCHITECTURE: AudioArchitecture = AudioArchitecture {
    name: "gemma4_unified",
    keys: &[&KEYS],
    processor_keys: ProcessorKeys {
        class_prefixes: &["Gemma4Unified"],
        keys: &KeySet { read: "audio_samples_per_token", ..KeySet::NONE },
    },
    mmproj: Some(gguf::UNIFIED),
    configure,
    ..GEMMA4
};

const KEYS: KeySet = KeySet {
    read: "audio_embed_dim audio_samples_per_token hidden_size output_proj_dims rms_norm_eps",
    ..AUDIO_CONFIG
};

#[derive(Deserialize)]
struct AudioConfig {
    /// The number of samples in a token.
    audio_embed_dim: Dimension,
    rms_norm_eps: f32,
}

fn configure(MultimodalConfig { config, processor, .. }: &MultimodalConfig) -> Result<Configured> {
    let stated = &config["audio_config"];
    let AudioConfig { audio_embed_dim: Dimension(samples_per_token), rms_norm_eps } =
        parse(&with_defaults(stated, json!({"audio_embed_dim": 640, "rms_norm_eps": 1e-6})))?;
    if samples_per_token > SAMPLE_RATE {
        return Err(Error::InvalidModel(format!(
            "its audio tokens cannot be {samples_per_token} samples long"
        )));
    }
    // These are other names for the same size.
    for key in ["audio_samples_per_token", "hidden_size", "output_proj_dims"] {
        require_values("audio_config", stated, json!({key: samples_per_token}))?;
    }
    require_values(FEATURE_EXTRACTOR, processor, json!({"audio_samples_per_token": samples_per_token}))?;

    Ok(Configured::new(Box::new(UnifiedProcessor { samples_per_token }), move |root, text_hidden_size| {
        let model = root.prefix_containing("audio_tower.embedding_projection.weight", "model");
        let projector =
            Projector::load(&model.at("audio_tower"), samples_per_token, text_hidden_size, rms_norm_eps)?;
        Ok(UnifiedTower { samples_per_token, projector })
    }))
}

struct UnifiedProcessor {
    samples_per_token: usize,
}

impl AudioProcessor for UnifiedProcessor {
    fn process(&self, samples: &[f32], _has_images: bool) -> Result<ProcessedInput> {
        let num_tokens = samples.len().div_ceil(self.samples_per_token);
        let mut padded = samples.to_vec();
        padded.resize(num_tokens * self.samples_per_token, 0.0);
        Ok(enclosed(vec![MultimodalItem::audio(padded, [0; 3], num_tokens)]))
    }
}

struct UnifiedTower {
    samples_per_token: usize,
    projector: Projector,
}

impl Tower for UnifiedTower {
    fn encode(
        &self,
        item: &MultimodalItem,
        backend: &dyn Backend,
        _check_cancelled: CancelCheck,
    ) -> Result<Vec<Tensor<2>>> {
        let frames = backend.upload(item.spectrogram.clone(), self.samples_per_token);
        Ok(vec![self.projector.forward(frames, backend)])
    }
}
