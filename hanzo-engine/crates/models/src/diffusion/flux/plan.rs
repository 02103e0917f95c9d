//! Finds the components of FLUX: a diffusers pipeline, or a GGUF transformer and the rest of a pipeline.

use hanzo_engine_core::{Error, ModelKind, Result};
use hanzo_engine_formats::{Checkpoint, ModelFolder, Tensors};
use hanzo_engine_text::checkpoint::tokenizer_in;

use super::{COMPONENTS, FluxConfig, MAX_PROMPT_TOKENS, is_guided, rename_original_tensors};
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
    let original = if is_guided(&transformer) { DEV } else { SCHNELL };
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

/// A `transformer` from a GGUF file takes the place of the folder's own.
fn plan_folder(folder: &ModelFolder, transformer: Option<Tensors>, as_floats: bool) -> Result<PipelinePlan> {
    let tokenizer = |subfolder: &str| {
        tokenizer_in(folder, subfolder, &folder.read_json(&format!("{subfolder}tokenizer_config.json"))?)
    };
    let clip_tokenizer = tokenizer("tokenizer/")?;
    let t5_tokenizer = tokenizer("tokenizer_2/")?;
    let scheduler = folder.read_json("scheduler/scheduler_config.json")?;
    let [clip, t5, denoiser, vae] = COMPONENTS.map(|name| folder.read_json(&format!("{name}/config.json")));
    let config =
        FluxConfig::new([clip?, t5?, denoiser?, vae?], &scheduler, [clip_tokenizer, t5_tokenizer.clone()])?;

    let [clip_name, t5_name, transformer_name, vae_name] = COMPONENTS;
    let clip = folder.component_tensors(clip_name, as_floats)?;
    let t5 = folder.component_tensors(t5_name, as_floats)?;
    let transformer =
        transformer.map_or_else(|| folder.component_tensors(transformer_name, as_floats), Ok)?;
    let mut vae = folder.component_tensors(vae_name, as_floats)?;
    vae.retain(|name, _| name.starts_with("decoder."));
    folder.mark_download_complete();
    Ok(PipelinePlan {
        tokenizer: t5_tokenizer,
        context_length: MAX_PROMPT_TOKENS,
        components: vec![
            Component { tensors: clip, is_quantizable: false },
            Component { tensors: t5, is_quantizable: true },
            Component { tensors: transformer, is_quantizable: true },
            Component { tensors: vae, is_quantizable: false },
        ],
        can_offload: true,
        load: Box::new(|weights, are_resident| {
            let weights =
                weights.try_into().map_err(|_| Error::Internal("a component went missing".into()))?;
            Ok(Pipeline::Image(Box::new(config.load(weights, are_resident)?)))
        }),
    })
}
