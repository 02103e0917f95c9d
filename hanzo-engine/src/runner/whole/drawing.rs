//! Finds the parts of FLUX: a diffusers pipeline, or a GGUF transformer and the rest of one.

use super::Plan;
use crate::format::{Checkpoint, Folder, Tensors};
use crate::models::flux::{self, Design, PARTS};
use crate::runner::Options;
use crate::runner::text::tokenizer_in;
use crate::{Error, ModelDType, Result};

const SCHNELL: &str = "black-forest-labs/FLUX.1-schnell";
const DEV: &str = "black-forest-labs/FLUX.1-dev";

pub(super) fn flux(checkpoint: &Checkpoint, options: &Options) -> Result<Plan> {
    let file = match checkpoint {
        Checkpoint::Folder(folder) => return pipeline(folder, None, options),
        Checkpoint::Gguf(file) => file,
    };
    let transformer = flux::from_original(file.tensors.clone());
    let name = options.tokenizer_model.as_deref().unwrap_or(if flux::is_guided(&transformer) {
        DEV
    } else {
        SCHNELL
    });
    match options.locator_of(name).open(&options.monitor)? {
        Checkpoint::Folder(folder) if folder.has("model_index.json") => {
            pipeline(&folder, Some(transformer), options)
        }
        _ => Err(Error::argument(
            "tok_model_id",
            "it must be the diffusers pipeline that the GGUF file was made from",
        )),
    }
}

fn pipeline(folder: &Folder, transformer: Option<Tensors>, options: &Options) -> Result<Plan> {
    let tokenizer =
        |place: &str| tokenizer_in(folder, place, &folder.json(&format!("{place}tokenizer_config.json"))?);
    let (tokenizers, scheduler) = (
        [tokenizer("tokenizer/")?, tokenizer("tokenizer_2/")?],
        folder.json("scheduler/scheduler_config.json")?,
    );
    let [clip, t5, own, vae] = PARTS.map(|part| folder.json(&format!("{part}/config.json")));
    let design = Design::new([clip?, t5?, own?, vae?], &scheduler, tokenizers.clone())?;

    let part = |index: usize| folder.part(PARTS[index], options.dtype != ModelDType::Auto);
    let mut parts = vec![
        (part(0)?, false),
        (part(1)?, true),
        (transformer.map_or_else(|| part(2), Ok)?, true),
        (part(3)?, false),
    ];
    folder.complete();
    parts[3].0.retain(|name, _| name.starts_with("decoder."));
    let [_, tokenizer] = tokenizers;
    Ok(Plan {
        tokenizer,
        context_length: flux::PROMPT_TOKENS,
        parts,
        can_take_turns: true,
        assemble: Box::new(|parts, are_kept| {
            let parts = parts.try_into().map_err(|_| Error::Internal("a part went missing".into()))?;
            Ok(Box::new(design.load(parts, are_kept)?))
        }),
    })
}
