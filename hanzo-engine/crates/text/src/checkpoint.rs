//! Gathers what a checkpoint says about text: its tokenizer, template, end tokens and sampling defaults.
//!
//! A GGUF file's metadata is first put in the form of transformers' `tokenizer_config.json` and
//! `generation_config.json`, so that one piece of code reads both kinds of checkpoint.

use std::path::Path;
use std::sync::Arc;

use hanzo_engine_core::reporter::Reporter;
use hanzo_engine_core::request::SamplingParams;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_formats::file::read_text;
use hanzo_engine_formats::gguf::Gguf;
use hanzo_engine_formats::{Checkpoint, ModelFolder};
use serde_json::{Map, Value, json};

use crate::chat_template::ChatTemplate;
use crate::tokenizer::gguf::{END_TOKENS, END_TOKENS_IF_CONTROL, GgufVocabulary};
use crate::tool_parser::{ChatSyntax, Vocabulary};
use crate::{ChatRenderer, InfillFormat, Tokenizer, chat_template};

const TEKKEN: &str = "tekken.json";

/// The special tokens that templates can name, each with its role in GGUF.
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

/// Everything that a model needs to go between text and tokens.
pub struct TextConfig {
    pub tokenizer: Tokenizer,
    pub chat: ChatRenderer,
    /// The tokens at which generation stops.
    pub end_tokens: Vec<u32>,
    /// The control tokens that mark reasoning and tool calls.
    pub markup_tokens: Vec<u32>,
    /// `None` if the model has no tokens for fill-in-the-middle.
    pub infill: Option<InfillFormat>,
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
        let tokenizer_config = tokenizer_config(checkpoint)?;
        let generation = generation_config(checkpoint)?;
        // A template that the user gave must be valid now. A fault in the model's own is reported only for chats.
        let template = match overrides.chat_template {
            Some(choice) => {
                Ok(ChatTemplate::from_user_choice(choice, |token| tokenizer.token_to_id(token).is_some())?)
            }
            None => match template_source(checkpoint)? {
                Some(source) => ChatTemplate::new(&source),
                None => Err(ChatTemplate::missing_error()),
            },
        };

        // Each source may know of an end token that the others lack.
        let mut end_tokens = token_ids(&config["eos_token_id"]);
        end_tokens.extend(token_ids(&generation["eos_token_id"]));
        let named_eos = Tokenizer::named_token(&tokenizer_config, "eos_token");
        end_tokens.extend(named_eos.and_then(|token| tokenizer.token_to_id(token)));
        let needs_guesses = end_tokens.is_empty()
            || matches!(checkpoint, Checkpoint::Gguf(_))
            || overrides.chat_template.is_some();
        let mut guesses: Vec<_> = well_known_end_tokens(&tokenizer).filter(|_| needs_guesses).collect();

        let text_of = |&token: &u32| String::from_utf8_lossy(tokenizer.token_bytes(token)).into_owned();
        let end_texts: Vec<_> =
            end_tokens.iter().chain(&guesses).map(text_of).filter(|text| !text.is_empty()).collect();
        let vocabulary = Vocabulary { tokenizer: Some(&tokenizer), end_tokens: &end_texts };
        let renderer =
            |template| ChatRenderer::new(template, template_variables(&tokenizer_config), vocabulary);
        let mut chat = renderer(template);
        if overrides.chat_template.is_none() {
            let source = tool_template_source(checkpoint)?;
            chat.for_tools = source.map(|source| Box::new(renderer(ChatTemplate::new(&source))));
        }
        let syntaxes = [&chat.syntax, &chat.for_tools.as_deref().unwrap_or(&chat).syntax];
        let markup_tokens = markup_tokens(&tokenizer, &syntaxes.map(|syntax| syntax.all_markup()).concat());

        // A token that closes reasoning cannot be the end of a reply.
        if let Some(tags) = &chat.syntax.reasoning {
            guesses.retain(|token| !tags.close.contains(&text_of(token)));
        }
        end_tokens.extend(guesses);
        end_tokens.extend(syntaxes[1].end_of_calls.as_ref().and_then(|token| tokenizer.token_to_id(token)));
        if chat.syntax.is_harmony() {
            // Harmony's `<|end|>` ends one message, and the reply goes on.
            end_tokens.retain(|token| !markup_tokens.contains(token));
            end_tokens
                .extend(["<|call|>", "<|return|>"].iter().filter_map(|token| tokenizer.token_to_id(token)));
        }

        let mut defaults = sampling_defaults(&generation);
        if let Err(error) = defaults.validate(0) {
            reporter.warn(format_args!("ignoring the model's sampling defaults: {error}"));
            defaults = SamplingParams::default();
        }
        let infill = InfillFormat::detect(checkpoint, &tokenizer);
        Ok(Self { tokenizer, chat, end_tokens, markup_tokens, infill, sampling_defaults: defaults })
    }
}

/// The syntax of the replies to the checkpoint's own chat template, as far as it shows without the tokenizer.
///
/// It is `None` if there is no template that can be used.
pub fn template_syntax(checkpoint: &Checkpoint) -> Result<Option<Arc<ChatSyntax>>> {
    let source = tool_template_source(checkpoint)?.or(template_source(checkpoint)?);
    let Some(Ok(template)) = source.as_deref().map(ChatTemplate::new) else {
        return Ok(None);
    };
    let config = tokenizer_config(checkpoint)?;
    let known = END_TOKENS.into_iter().chain(Tokenizer::named_token(&config, "eos_token"));
    let end_tokens: Vec<_> = known.map(String::from).collect();
    let vocabulary = Vocabulary { tokenizer: None, end_tokens: &end_tokens };
    Ok(Some(ChatRenderer::new(Ok(template), template_variables(&config), vocabulary).syntax))
}

pub(crate) fn template_variables(tokenizer_config: &Value) -> Map<String, Value> {
    let mut variables = Map::new();
    for (name, _) in NAMED_TOKENS {
        if let Some(token) = Tokenizer::named_token(tokenizer_config, name) {
            variables.insert(name.into(), token.into());
        }
    }
    variables
}

fn markup_tokens(tokenizer: &Tokenizer, markup: &[&str]) -> Vec<u32> {
    let is_markup = |token| {
        str::from_utf8(tokenizer.token_bytes(token))
            .is_ok_and(|text| markup.iter().any(|part| part.contains(text)))
    };
    (0..tokenizer.vocab_size() as u32)
        .filter(|&token| tokenizer.is_control(token) && is_markup(token))
        .collect()
}

/// The vocabulary's control tokens that llama.cpp knows as end tokens by their text.
fn well_known_end_tokens(tokenizer: &Tokenizer) -> impl Iterator<Item = u32> {
    let texts = END_TOKENS.iter().chain(&END_TOKENS_IF_CONTROL);
    texts.filter_map(|text| tokenizer.token_to_id(text)).filter(|&token| tokenizer.is_control(token))
}

/// The checkpoint's tokenizer, or the one in `tokenizer_json` if that is given.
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

/// Reads the first kind of tokenizer file that a folder has. `prefix` is empty, or a subfolder with its slash.
pub fn tokenizer_in(folder: &ModelFolder, prefix: &str, config: &Value) -> Result<Tokenizer> {
    let read = |name: &str| folder.read_text(&format!("{prefix}{name}"));
    if let Some((path, text)) = read("tokenizer.json")? {
        return Tokenizer::from_json(&path, &text, config);
    }
    if let Some((path, text)) = read(TEKKEN)? {
        return Tokenizer::from_tekken(&path, &text);
    }

    // The other files leave their added tokens to the config, or to an older file beside it.
    let mut config = config.clone();
    if config["added_tokens_decoder"].is_null() {
        config["added_tokens_decoder"] = legacy_added_tokens(folder, prefix, &config)?;
    }
    if let Some((path, vocab)) = read("vocab.json")?
        && let Some((_, merges)) = read("merges.txt")?
    {
        return Tokenizer::from_merges(&path, &vocab, &merges, &config);
    }
    if let Some((path, bytes)) = folder.read_binary(&format!("{prefix}tokenizer.model"))? {
        return Tokenizer::from_sentencepiece(&path, &bytes, &config);
    }
    if let Some((path, text)) = read("tiktoken.model")? {
        return Tokenizer::from_tiktoken(&path, &text, &config);
    }
    if let Some((path, text)) = read("vocab.txt")? {
        return Tokenizer::from_word_pieces(&path, &text, &config);
    }
    let remedy =
        "save one with transformers, and put it there or name it (`--tokenizer-json`, `with_tokenizer_json`)";
    Err(Error::not_found(folder.name(), format!("it has no {prefix}tokenizer.json; {remedy}")))
}

/// The tokens of `added_tokens.json`, in the form of a config's `added_tokens_decoder`.
fn legacy_added_tokens(folder: &ModelFolder, prefix: &str, config: &Value) -> Result<Value> {
    let special_tokens = folder.read_json(&format!("{prefix}special_tokens_map.json"))?;
    let is_special = |token: &str| {
        let lists = [config, &special_tokens].map(|names| names["additional_special_tokens"].as_array());
        lists.into_iter().flatten().flatten().any(|listed| listed == token || listed["content"] == token)
            || NAMED_TOKENS.iter().any(|(name, _)| Tokenizer::named_token(config, name) == Some(token))
    };
    let added = folder.read_json(&format!("{prefix}added_tokens.json"))?;
    let tokens = added.as_object().into_iter().flatten();
    Ok(tokens
        .map(|(token, id)| (id.to_string(), json!({"content": token, "special": is_special(token)})))
        .collect())
}

/// The Jinja source of the checkpoint's own chat template.
pub fn template_source(checkpoint: &Checkpoint) -> Result<Option<String>> {
    match checkpoint {
        Checkpoint::Folder(folder) => template_in(folder),
        Checkpoint::Gguf(file) => Ok(metadata(file, "tokenizer.chat_template").as_str().map(String::from)),
    }
}

/// The source of the template that transformers takes for chats with tools, if the checkpoint has a second one.
fn tool_template_source(checkpoint: &Checkpoint) -> Result<Option<String>> {
    let folder = match checkpoint {
        Checkpoint::Folder(folder) => folder,
        Checkpoint::Gguf(file) => {
            return Ok(metadata(file, "tokenizer.chat_template.tool_use").as_str().map(String::from));
        }
    };
    if let Some((_, text)) = folder.read_text("additional_chat_templates/tool_use.jinja")? {
        return Ok(Some(text.to_string()));
    }
    Ok(chat_template::named_source_in_config(&folder.read_json("tokenizer_config.json")?, "tool_use"))
}

pub(crate) fn template_in(folder: &ModelFolder) -> Result<Option<String>> {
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

/// The contents of `tokenizer_config.json`, or its equivalent for a GGUF file.
pub fn tokenizer_config(checkpoint: &Checkpoint) -> Result<Value> {
    match checkpoint {
        Checkpoint::Folder(folder) => {
            let mut config = folder.read_json("tokenizer_config.json")?;
            let special_tokens = folder.read_json("special_tokens_map.json")?;
            for (name, _) in NAMED_TOKENS {
                if config[name].is_null() {
                    config[name] = special_tokens[name].clone();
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
            "eos_token_id": (END_ROLES.map(|role| GgufVocabulary(file).special_token_id(role))),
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

/// Reads one token id, or a list of them.
fn token_ids(value: &Value) -> Vec<u32> {
    let values = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    values.iter().filter_map(|id| u32::try_from(id.as_u64()?).ok()).collect()
}
