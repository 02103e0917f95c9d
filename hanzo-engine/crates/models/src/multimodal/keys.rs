//! Applies the rule of [`crate::settings`] to the configs of processors and pipelines: a key that could change the
//! result is read, is listed as harmless, or is a load error that names it.
//!
//! The kinds of file differ in how they treat a key that no list has. Errors name a key after its file or section, as
//! in `image_processor.do_resize`, which is also how `HANZO_ENGINE_IGNORE_KEYS` spells it.

use hanzo_engine_core::Result;
use serde_json::{Value, json};

use crate::settings::{self, KeySet, UnreadKey};

pub(crate) const IMAGE_PROCESSOR: &str = "image_processor";
pub(crate) const FEATURE_EXTRACTOR: &str = "feature_extractor";

/// The keys that any of transformers' image processors may have.
const COMMON_IMAGE_KEYS: KeySet = KeySet {
    read: "resample do_rescale rescale_factor do_normalize image_mean image_std",
    // Images are always decoded to RGB. `do_pad` evens out a batch, and `crop_size` needs `do_center_crop`.
    harmless: "do_convert_rgb do_pad crop_size",
    fixed: "do_resize=true do_center_crop=false",
    ..KeySet::NONE
};

/// The keys that any of transformers' feature extractors may have.
const COMMON_AUDIO_KEYS: KeySet = KeySet {
    read: "feature_size",
    fixed: r#"sampling_rate=16000 hop_length=160 dither=0 padding_value=0 padding_side="right""#,
    ..KeySet::NONE
};

/// The keys that transformers may write into any generation config.
#[cfg(feature = "audio")]
pub(crate) const COMMON_GENERATION_KEYS: KeySet = KeySet {
    // A request limits the length and picks the decoding method. The others concern only speed or what is returned.
    harmless: "max_length max_new_tokens num_beams num_beam_groups num_return_sequences early_stopping length_penalty
        use_cache cache_implementation return_dict_in_generate output_scores output_logits output_attentions
        output_hidden_states num_assistant_tokens num_assistant_tokens_schedule assistant_confidence_threshold
        assistant_lookbehind target_lookbehind",
    fixed: "repetition_penalty=1 encoder_repetition_penalty=1 typical_p=1",
    ..KeySet::NONE
};

/// A key with one of these words in its name concerns how images are processed.
const IMAGE_WORDS: &str =
    "canvas crop crops do edge grid hd pad patch patches pixels resize resolution rescale rgb slice
    slices split splitting thumbnail tile tiles";

/// A key with one of these words in its name concerns how spectrograms are computed.
const AUDIO_WORDS: &str = "bin emphasis fft frame frequency hop mel preemphasis stride win window";

/// What an architecture accepts in the config of its image processor or feature extractor.
///
/// Older checkpoints keep both in one file. So a key that no list has is refused only if its name has a word of the
/// modality that is being checked.
#[derive(Clone, Copy)]
pub(crate) struct ProcessorKeys {
    /// How the names of the supported classes start. transformers adds endings such as `Fast`.
    pub class_prefixes: &'static [&'static str],
    pub keys: &'static KeySet,
}

impl ProcessorKeys {
    pub fn check_image_processor(&self, config: &Value) -> Result<()> {
        self.check(IMAGE_PROCESSOR, config, &COMMON_IMAGE_KEYS, IMAGE_WORDS)
    }

    pub fn check_feature_extractor(&self, config: &Value) -> Result<()> {
        self.check(FEATURE_EXTRACTOR, config, &COMMON_AUDIO_KEYS, AUDIO_WORDS)
    }

    fn check(&self, name: &str, config: &Value, common: &KeySet, words: &str) -> Result<()> {
        let could_matter = |key: &str, value: &Value| {
            !is_off(value) && key.split('_').any(|word| settings::has(words, word))
        };
        let mut unread = unread_keys(name, config, &[self.keys, common], could_matter);

        let class_key = format!("{name}_type");
        if let Some(class) = config[&class_key].as_str()
            && !self.class_prefixes.iter().any(|prefix| class.starts_with(prefix))
        {
            unread.push(UnreadKey::new(&class_key, &config[&class_key]));
        }
        settings::refuse(unread)
    }
}

/// Checks the config of a transformers model. Publishers leave notes in these, so a key that no list has is judged as
/// in a decoder's. `name` is empty for the top level of `config.json`.
#[cfg(any(feature = "audio", feature = "diffusion"))]
pub(crate) fn check_model_config(name: &str, config: &Value, sets: &[&KeySet]) -> Result<()> {
    let sets = [sets, &[&settings::COMMON]].concat();
    let has_remote_code = config["auto_map"].is_object();
    let could_matter = |key: &str, value: &Value| settings::could_change_result(key, value, has_remote_code);
    settings::refuse(unread_keys(name, config, &sets, could_matter))
}

/// Checks a generation config or a diffusers config. Code writes these and acts on all that they hold, so a key that no
/// list has is refused unless it is turned off or is bookkeeping.
#[cfg(any(feature = "audio", feature = "diffusion"))]
pub(crate) fn check_strictly(name: &str, config: &Value, sets: &[&KeySet]) -> Result<()> {
    let could_matter =
        |key: &str, value: &Value| !is_off(value) && settings::could_change_result(key, value, true);
    settings::refuse(unread_keys(name, config, sets, could_matter))
}

/// Refuses a config that has another value than `expected` for one of that object's keys, which may be dotted paths.
/// This is for values that depend on another file, such as a processor's patch size.
pub(crate) fn require_values(name: &str, config: &Value, expected: Value) -> Result<()> {
    let mut unread = Vec::new();
    for (path, expected) in expected.as_object().into_iter().flatten() {
        let stated = settings::at_path(config, path);
        let is_equal = match (stated.as_f64(), expected.as_f64()) {
            (Some(stated), Some(expected)) => stated == expected,
            _ => stated == expected,
        };
        if !stated.is_null() && !is_equal {
            unread.push(UnreadKey::new(format!("{name}.{path}").trim_start_matches('.'), stated));
        }
    }
    settings::refuse(unread)
}

fn unread_keys(
    name: &str,
    config: &Value,
    sets: &[&KeySet],
    could_matter: impl Fn(&str, &Value) -> bool,
) -> Vec<UnreadKey> {
    if name.is_empty() {
        return settings::unread_in(config, name, sets, could_matter);
    }
    settings::unread_in(&json!({name: config}), name, sets, could_matter)
}

fn is_off(value: &Value) -> bool {
    value == false || value.as_f64() == Some(0.0)
}
