//! Gathers what a checkpoint says about text: its tokenizer, template, end tokens and sampling defaults.

use std::path::Path;

use hanzo_engine_core::reporter::Reporter;
use hanzo_engine_core::request::SamplingParams;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_formats::file::read_text;
use hanzo_engine_formats::gguf::Gguf;
use hanzo_engine_formats::{Checkpoint, ModelFolder};
use serde_json::{Map, Value, json};

use crate::chat_template::ChatTemplate;
use crate::tokenizer::gguf::{END_TOKENS, END_TOKENS_IF_CONTROL, GgufVocabulary};
use crate::{ChatRenderer, Tokenizer, chat_template};

const TEKKEN: &str = "tekken.json";

/// The names that templates use, each with its role in GGUF.
const NAMED_TOKENS: [(&str, &str); 4] =
    [("bos_token", "bos"), ("eos_token", "eos"), ("unk_token", "unknown"), ("pad_token", "padding")];

/// The roles of the tokens at which llama.cpp stops, if a GGUF file names them.
const END_ROLES: [&str; 6] = ["eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"];

/// What the user gives in the place of the checkpoint's own.
#[derive(Clone, Copy, Default)]
pub struct TextOverrides<'a> {
    pub tokenizer_json: Option<&'a Path>,
    pub chat_template: Option<&'a str>,
}

pub struct TextConfig {
    pub tokenizer: Tokenizer,
    pub chat: ChatRenderer,
    pub end_tokens: Vec<u32>,
    /// The control tokens that mark reasoning and tool calls.
    pub markup_tokens: Vec<u32>,
    pub sampling_defaults: SamplingParams,
}

impl TextConfig {
    pub fn load(
        checkpoint: &Checkpoint,
        config: &Value,
        overrides: TextOverrides,
        reporter: &Reporter,
    ) -> Result<Self> {
        let tokenizer = load_tokenizer(checkpoint, overrides.tokenizer_json)?;
        let (names, generation) = (tokenizer_config(checkpoint)?, generation_config(checkpoint)?);
        let template = match overrides.chat_template {
            Some(choice) => {
                Ok(ChatTemplate::from_user_choice(choice, |token| tokenizer.token_to_id(token).is_some())?)
            }
            None => template_source(checkpoint)?
                .ok_or_else(ChatTemplate::missing_error)
                .and_then(|source| ChatTemplate::new(&source)),
        };
        let named = |name: &str| Some((name.to_owned(), Tokenizer::named_token(&names, name)?.into()));
        let variables: Map<_, _> = NAMED_TOKENS.iter().filter_map(|(name, _)| named(name)).collect();

        // Each source may know of an end token that the others lack.
        let mut end_tokens = [ids(&config["eos_token_id"]), ids(&generation["eos_token_id"])].concat();
        end_tokens.extend(
            Tokenizer::named_token(&names, "eos_token").and_then(|token| tokenizer.token_to_id(token)),
        );
        let names_none = end_tokens.is_empty();
        if names_none || matches!(checkpoint, Checkpoint::Gguf(_)) || overrides.chat_template.is_some() {
            let usual = END_TOKENS
                .iter()
                .chain(&END_TOKENS_IF_CONTROL)
                .filter_map(|token| tokenizer.token_to_id(token));
            end_tokens.extend(usual.filter(|&token| tokenizer.is_control(token)));
        }

        let chat = ChatRenderer::new(template, variables, &tokenizer);
        let is_markup = |&token: &u32| {
            tokenizer.is_control(token)
                && str::from_utf8(tokenizer.bytes(token)).is_ok_and(|text| chat.syntax.is_markup_token(text))
        };
        let markup_tokens: Vec<_> = (0..tokenizer.vocab_size() as u32).filter(is_markup).collect();
        if chat.syntax.is_harmony() {
            end_tokens.retain(|token| !markup_tokens.contains(token));
            end_tokens
                .extend(["<|call|>", "<|return|>"].iter().filter_map(|token| tokenizer.token_to_id(token)));
        }

        let mut defaults = sampling_defaults(&generation);
        if let Err(error) = defaults.validate(0) {
            reporter.warn(format_args!("ignoring the model's sampling defaults: {error}"));
            defaults = SamplingParams::default();
        }
        Ok(Self { tokenizer, chat, end_tokens, markup_tokens, sampling_defaults: defaults })
    }
}

pub fn load_tokenizer(checkpoint: &Checkpoint, tokenizer_json: Option<&Path>) -> Result<Tokenizer> {
    let tokenizer = match (tokenizer_json, checkpoint) {
        (Some(path), _) => Tokenizer::from_json(path, &read_text(path)?, &tokenizer_config(checkpoint)?),
        (None, Checkpoint::Gguf(file)) => GgufVocabulary(file).tokenizer(),
        (None, Checkpoint::Folder(folder)) => tokenizer_in(folder, "", &tokenizer_config(checkpoint)?),
    }?;
    Ok(match checkpoint {
        Checkpoint::Gguf(_) => tokenizer.with_bos_always_added(),
        Checkpoint::Folder(_) => tokenizer,
    })
}

/// `place` is empty, or a subfolder with its slash.
pub fn tokenizer_in(folder: &ModelFolder, place: &str, config: &Value) -> Result<Tokenizer> {
    let text = |name: &str| folder.read_text(&format!("{place}{name}"));
    if let Some((path, text)) = text("tokenizer.json")? {
        return Tokenizer::from_json(&path, &text, config);
    }
    if let Some((path, text)) = text(TEKKEN)? {
        return Tokenizer::from_tekken(&path, &text);
    }

    // The other files leave their added tokens to the config, or to an older file beside it.
    let mut config = config.clone();
    if config["added_tokens_decoder"].is_null() {
        config["added_tokens_decoder"] = older_added_tokens(folder, place, &config)?;
    }
    if let Some(((path, vocab), (_, merges))) = text("vocab.json")?.zip(text("merges.txt")?) {
        return Tokenizer::from_merges(&path, &vocab, &merges, &config);
    }
    if let Some((path, bytes)) = folder.read_binary(&format!("{place}tokenizer.model"))? {
        return Tokenizer::from_sentencepiece(&path, &bytes, &config);
    }
    if let Some((path, text)) = text("tiktoken.model")? {
        return Tokenizer::from_tiktoken(&path, &text, &config);
    }
    let remedy =
        "save one with transformers, and put it there or name it (`--tokenizer-json`, `with_tokenizer_json`)";
    Err(Error::not_found(folder.name(), format!("it has no {place}tokenizer.json; {remedy}")))
}

/// The tokens of `added_tokens.json`, in the form of a config's `added_tokens_decoder`.
fn older_added_tokens(folder: &ModelFolder, place: &str, config: &Value) -> Result<Value> {
    let special_tokens = folder.read_json(&format!("{place}special_tokens_map.json"))?;
    let is_special = |token: &str| {
        let lists = [config, &special_tokens].map(|names| names["additional_special_tokens"].as_array());
        lists.into_iter().flatten().flatten().any(|listed| listed == token || listed["content"] == token)
            || NAMED_TOKENS.iter().any(|(name, _)| Tokenizer::named_token(config, name) == Some(token))
    };
    let added = folder.read_json(&format!("{place}added_tokens.json"))?;
    let tokens = added.as_object().into_iter().flatten();
    Ok(tokens
        .map(|(token, id)| (id.to_string(), json!({"content": token, "special": is_special(token)})))
        .collect())
}

pub fn template_source(checkpoint: &Checkpoint) -> Result<Option<String>> {
    match checkpoint {
        Checkpoint::Folder(folder) => template_in(folder),
        Checkpoint::Gguf(file) => Ok(metadata(file, "tokenizer.chat_template").as_str().map(String::from)),
    }
}

fn template_in(folder: &ModelFolder) -> Result<Option<String>> {
    if let Some((_, text)) = folder.read_text("chat_template.jinja")? {
        return Ok(Some(text.to_string()));
    }
    for name in ["tokenizer_config.json", "chat_template.json"] {
        if let Some(source) = chat_template::source_in_config(&folder.read_json(name)?) {
            return Ok(Some(source));
        }
    }
    folder.read_text(TEKKEN)?.map(|(path, text)| chat_template::source_for_tekken(&path, &text)).transpose()
}

pub fn tokenizer_config(checkpoint: &Checkpoint) -> Result<Value> {
    match checkpoint {
        Checkpoint::Folder(folder) => {
            let (mut config, older) =
                (folder.read_json("tokenizer_config.json")?, folder.read_json("special_tokens_map.json")?);
            for (name, _) in NAMED_TOKENS {
                if config[name].is_null() {
                    config[name] = older[name].clone();
                }
            }
            Ok(config)
        }
        Checkpoint::Gguf(file) => {
            let mut config = json!({
                "add_bos_token": metadata(file, "tokenizer.ggml.add_bos_token"),
                "add_eos_token": metadata(file, "tokenizer.ggml.add_eos_token"),
            });
            for (name, role) in NAMED_TOKENS {
                config[name] = json!(GgufVocabulary(file).special_token(role).map(|(_, text)| text));
            }
            Ok(config)
        }
    }
}

fn generation_config(checkpoint: &Checkpoint) -> Result<Value> {
    match checkpoint {
        Checkpoint::Folder(folder) => folder.read_json("generation_config.json"),
        Checkpoint::Gguf(file) => Ok(json!({
            "eos_token_id": (END_ROLES.map(|role| GgufVocabulary(file).special_token(role).map(|(id, _)| id))),
            "temperature": metadata(file, "general.sampling.temp"),
            "top_k": metadata(file, "general.sampling.top_k"),
            "top_p": metadata(file, "general.sampling.top_p"),
            "min_p": metadata(file, "general.sampling.min_p"),
            "repetition_penalty": metadata(file, "general.sampling.penalty_repeat"),
        })),
    }
}

fn sampling_defaults(generation: &Value) -> SamplingParams {
    SamplingParams {
        temperature: if generation["do_sample"] == false {
            Some(0.0)
        } else {
            generation["temperature"].as_f64()
        },
        top_k: generation["top_k"].as_i64().map(|k| k.max(0) as usize),
        top_p: generation["top_p"].as_f64(),
        min_p: generation["min_p"].as_f64(),
        repetition_penalty: generation["repetition_penalty"].as_f64().map(|penalty| penalty as f32),
        ..SamplingParams::default()
    }
}

fn metadata(file: &Gguf, key: &str) -> Value {
    file.metadata.get(key).map_or(Value::Null, |value| value.to_json())
}

/// One id, or a list of them.
fn ids(value: &Value) -> Vec<u32> {
    let values = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    values.iter().filter_map(|id| u32::try_from(id.as_u64()?).ok()).collect()
}
