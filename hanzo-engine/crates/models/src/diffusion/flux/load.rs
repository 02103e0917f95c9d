//! Finds and loads FLUX's components: a diffusers pipeline, or a GGUF transformer and the rest of a pipeline.

use hanzo_engine_core::{Error, ModelKind, Result};
use hanzo_engine_formats::{Checkpoint, ModelFolder, Tensors};
use hanzo_engine_layers::weights::{Offloadable, OffloadedWeights};
use hanzo_engine_text::checkpoint::tokenizer_in;

use super::clip::{ClipConfig, ClipTextEncoder};
use super::names::rename_original_tensors;
use super::scheduler::Scheduler;
use super::t5::{T5Config, T5Encoder};
use super::transformer::{Transformer, TransformerConfig};
use super::vae::{VaeConfig, VaeDecoder};
use super::{Flux, FluxConfig, MAX_PROMPT_TOKENS, PATCH_SIZE};
use crate::pipeline::{Component, Pipeline, PipelineArchitecture, PipelinePlan, PipelineSource};

pub(crate) const ARCHITECTURE: PipelineArchitecture = PipelineArchitecture {
    name: "flux",
    diffusers_class: Some("FluxPipeline"),
    reads_gguf: true,
    kind: ModelKind::Diffusion,
    prefers_bf16: true,
    plan,
};

const SCHNELL: &str = "black-forest-labs/FLUX.1-schnell";
const DEV: &str = "black-forest-labs/FLUX.1-dev";

fn plan(source: &PipelineSource) -> Result<PipelinePlan> {
    let file = match source.checkpoint {
        Checkpoint::Folder(folder) => return plan_folder(folder, None, source.as_floats),
        Checkpoint::Gguf(file) => file,
    };
    let transformer = rename_original_tensors(file.tensors.clone());
    let original = if has_guidance(&transformer) { DEV } else { SCHNELL };
    match source.open(source.tok_model_id.unwrap_or(original))? {
        Checkpoint::Folder(folder) if folder.has_file("model_index.json") => {
            plan_folder(&folder, Some(transformer), source.as_floats)
        }
        _ => Err(Error::argument(
            "tok_model_id",
            "it must be the diffusers pipeline that the GGUF file was made from",
        )),
    }
}

/// A `gguf_transformer` takes the place of the folder's own.
fn plan_folder(
    folder: &ModelFolder,
    gguf_transformer: Option<Tensors>,
    as_floats: bool,
) -> Result<PipelinePlan> {
    let config = read_config(folder)?;
    let clip = folder.component_tensors("text_encoder", as_floats)?;
    let t5 = folder.component_tensors("text_encoder_2", as_floats)?;
    let transformer = match gguf_transformer {
        Some(tensors) => tensors,
        None => folder.component_tensors("transformer", as_floats)?,
    };
    let mut vae = folder.component_tensors("vae", as_floats)?;
    vae.retain(|name, _| name.starts_with("decoder."));
    folder.mark_download_complete();
    Ok(PipelinePlan {
        tokenizer: config.t5_tokenizer.clone(),
        context_length: MAX_PROMPT_TOKENS,
        components: vec![
            Component { tensors: clip, is_quantizable: false },
            Component { tensors: t5, is_quantizable: true },
            Component { tensors: transformer, is_quantizable: true },
            Component { tensors: vae, is_quantizable: false },
        ],
        can_offload: true,
        load: Box::new(|weights, are_resident| {
            Ok(Pipeline::Image(Box::new(load(config, weights, are_resident)?)))
        }),
    })
}

fn read_config(folder: &ModelFolder) -> Result<FluxConfig> {
    let tokenizer = |subfolder: &str| {
        tokenizer_in(folder, subfolder, &folder.read_json(&format!("{subfolder}tokenizer_config.json"))?)
    };
    let config = FluxConfig {
        clip_tokenizer: tokenizer("tokenizer/")?,
        t5_tokenizer: tokenizer("tokenizer_2/")?,
        scheduler: Scheduler::new(&folder.read_json("scheduler/scheduler_config.json")?)?,
        clip: ClipConfig::new(&folder.read_json("text_encoder/config.json")?)?,
        t5: T5Config::new(&folder.read_json("text_encoder_2/config.json")?)?,
        transformer: TransformerConfig::new(&folder.read_json("transformer/config.json")?)?,
        vae: VaeConfig::new(&folder.read_json("vae/config.json")?)?,
    };
    let FluxConfig { clip, t5, transformer, vae, .. } = &config;
    let components_fit = transformer.joint_attention_dim.0 == t5.d_model.0
        && transformer.pooled_projection_dim.0 == clip.hidden_size.0
        && transformer.in_channels.0 == vae.latent_channels.0 * PATCH_SIZE * PATCH_SIZE
        && clip.max_position_embeddings.0 > 2
        && config.clip_tokenizer.vocab_size() <= clip.vocab_size.0
        && config.t5_tokenizer.vocab_size() <= t5.vocab_size.0;
    if !components_fit {
        return Err(Error::InvalidModel("its parts are not those of one text-to-image pipeline".into()));
    }
    Ok(config)
}

/// Unless the components `are_resident`, each but the VAE is loaded only while it is used.
fn load(config: FluxConfig, weights: Vec<OffloadedWeights>, are_resident: bool) -> Result<Flux> {
    let Ok([clip, t5, transformer, vae]) = <[OffloadedWeights; 4]>::try_from(weights) else {
        return Err(Error::Internal("a component went missing".into()));
    };
    let clip_config = config.clip.clone();
    let t5_config = config.t5.clone();
    let transformer_config = config.transformer.clone();
    Ok(Flux {
        has_guidance: has_guidance(&transformer.tensors),
        is_on_cpu: !transformer.backends.uses_gpu,
        clip: Offloadable::new(clip, are_resident, move |root| ClipTextEncoder::load(root, &clip_config))?,
        t5: Offloadable::new(t5, are_resident, move |root| T5Encoder::load(root, &t5_config))?,
        transformer: Offloadable::new(transformer, are_resident, move |root| {
            Transformer::load(root, &transformer_config)
        })?,
        vae: vae.load(|root| VaeDecoder::load(root, &config.vae))?,
        config,
    })
}

/// A GGUF file has no config, so the tensors tell dev from schnell.
fn has_guidance(transformer: &Tensors) -> bool {
    transformer.keys().any(|name| name.contains("guidance_embedder"))
}
