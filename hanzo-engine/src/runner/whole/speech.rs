//! Finds the files of Whisper, and of Dia and its codec.

use super::Plan;
use crate::format::{Checkpoint, Folder};
use crate::models::audio::{dac, dia, whisper};
use crate::runner::Options;
use crate::runner::senses::{SOUND_PROCESSORS, processor_in};
use crate::runner::text::tokenizer_of;
use crate::{Error, ModelDType, Result};

const USUAL_CODEC: &str = "descript/dac_44khz";

pub(super) fn whisper(checkpoint: &Checkpoint, folder: &Folder, options: &Options) -> Result<Plan> {
    let (tokenizer, generation) =
        (tokenizer_of(checkpoint, options)?, folder.json("generation_config.json")?);
    let design = whisper::Design::new(
        &folder.config,
        &generation,
        &processor_in(folder, &SOUND_PROCESSORS)?,
        tokenizer.clone(),
    )?;
    Ok(Plan {
        tokenizer,
        context_length: design.context_length(),
        parts: vec![(folder.tensors(options.dtype != ModelDType::Auto)?, true)],
        can_take_turns: false,
        assemble: Box::new(|parts, _| Ok(Box::new(parts[0].load(|root| design.load(root))?))),
    })
}

pub(super) fn dia(folder: &Folder, options: &Options) -> Result<Plan> {
    let (newer, older) = (folder.json("processor_config.json")?, folder.json("audio_tokenizer_config.json")?);
    let stated = [&newer["audio_tokenizer"], &older]
        .into_iter()
        .find_map(|own| own["audio_tokenizer_name_or_path"].as_str());
    let name = options.codec_model.as_deref().or(stated).unwrap_or(USUAL_CODEC);
    let Checkpoint::Folder(of_codec) = options.locator_of(name).open(&options.monitor)? else {
        return Err(Error::argument("dac_model_id", "it must be a folder or a repository of safetensors"));
    };
    let codec = dac::Config::new(&of_codec.config)?;
    let design = dia::Design::new(&folder.config, &folder.json("generation_config.json")?, &codec)?;
    let mut of_decoder = of_codec.tensors(true)?;
    of_decoder.retain(|name, _| !name.starts_with("encoder."));
    Ok(Plan {
        tokenizer: design.tokenizer.clone(),
        context_length: design.context_length(),
        parts: vec![(folder.tensors(options.dtype != ModelDType::Auto)?, true), (of_decoder, false)],
        can_take_turns: false,
        assemble: Box::new(|parts, _| {
            let codec = parts[1].load(|root| codec.load(root))?;
            Ok(Box::new(parts[0].load(|root| design.load(root, codec))?))
        }),
    })
}
