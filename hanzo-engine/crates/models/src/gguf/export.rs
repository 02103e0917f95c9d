//! Puts a folder's config and tokenizer into GGUF's words.

use std::collections::HashMap;
use std::f64::consts::TAU;

use hanzo_engine_core::reporter::Reporter;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_formats::gguf::writer::EncodedMetadata;
use hanzo_engine_formats::gguf::{Gguf, Metadata, Value};
use hanzo_engine_formats::{Checkpoint, ModelFolder};
use hanzo_engine_text::Tokenizer;
use hanzo_engine_text::checkpoint::{TextConfig, template_source, tokenizer_config};
use hanzo_engine_text::tokenizer::gguf::{GgufVocabulary, PRE_TOKENIZER_FAMILIES};
use serde_json::Value as Json;

/// GGUF only names a tokenizer's family. This text is split differently by each.
const PROBE: &str = "We'RE here,  they'll say: it's 1234567 or 3.14159 (about)!\n\n\tdef snake_case(camelCase, HTTPServer):\r\n    \
    return a[0]+=b/c;//\n  Grüße, señor… 你好,世界。日本語のテキスト 한국어 नमस्ते दुनिया Привет $100 <a> `x` ~|^ 🙂 end   ";

// Values of `tokenizer.ggml.token_type`.
const NORMAL: i64 = 1;
const CONTROL: i64 = 3;
const USER_DEFINED: i64 = 4;
const UNUSED: i64 = 5;
const BYTE: i64 = 6;

/// The keys, and any divisors of the rope's frequencies.
pub fn describe(
    checkpoint: &Checkpoint,
    folder: &ModelFolder,
    architecture: &str,
    config: &Json,
    reporter: &Reporter,
) -> Result<(EncodedMetadata, Vec<f32>)> {
    let (settings, divisors) = settings(config)?;
    let mut keys = EncodedMetadata::default();
    keys.push("general.architecture", &Value::Text(architecture.into()));
    keys.push("general.quantization_version", &Value::Int(2));
    settings.iter().for_each(|(key, value)| keys.push(&format!("{architecture}.{key}"), value));

    let (text, names) =
        (TextConfig::load(checkpoint, config, Default::default(), reporter)?, tokenizer_config(checkpoint)?);
    let mut own = vocabulary(
        &folder.read_json("tokenizer.json")?,
        config["vocab_size"].as_u64().unwrap_or(0) as usize,
        &text.tokenizer,
    )?;
    let named = |name| text.tokenizer.token_to_id(Tokenizer::named_token(&names, name)?);
    let (start, end) = (
        text.tokenizer.special_token_template().start.first().copied(),
        named("eos_token").or(text.end_tokens.first().copied()),
    );
    let other_end = text.end_tokens.iter().copied().find(|&token| Some(token) != end);
    for (role, id) in [
        ("bos", start.or(named("bos_token"))),
        ("eos", end),
        ("eot", other_end),
        ("unknown", named("unk_token")),
        ("padding", named("pad_token")),
    ] {
        own.extend(id.map(|id| (format!("tokenizer.ggml.{role}_token_id"), Value::Int(id.into()))));
    }
    own.insert("tokenizer.ggml.add_bos_token".into(), Value::Bool(start.is_some()));
    own.extend(
        template_source(checkpoint)?.map(|source| ("tokenizer.chat_template".into(), Value::Text(source))),
    );
    own.iter().for_each(|(key, value)| keys.push(key, value));
    Ok((keys, divisors))
}

type Settings = Vec<(&'static str, Value)>;

fn settings(config: &Json) -> Result<(Settings, Vec<f32>)> {
    let size = |key: &str| config[key].as_i64();
    let rope =
        if config["rope_scaling"].is_object() { &config["rope_scaling"] } else { &config["rope_parameters"] };
    let theta = [rope, &config["rope_parameters"], config]
        .iter()
        .find_map(|place| place["rope_theta"].as_f64())
        .unwrap_or(1e4);
    let (heads, context) =
        (size("num_attention_heads").unwrap_or(1), size("max_position_embeddings").unwrap_or(2048));
    let head_dim = size("head_dim").unwrap_or(size("hidden_size").unwrap_or(0) / heads);
    let sizes = [
        ("block_count", size("num_hidden_layers")),
        ("embedding_length", size("hidden_size")),
        ("feed_forward_length", size("intermediate_size")),
        ("vocab_size", size("vocab_size")),
        ("context_length", Some(context)),
        ("attention.head_count", Some(heads)),
        ("attention.head_count_kv", size("num_key_value_heads").or(Some(heads))),
        ("attention.key_length", Some(head_dim)),
        ("attention.value_length", Some(head_dim)),
        ("rope.dimension_count", Some(head_dim)),
    ];
    let mut settings =
        Vec::from_iter(sizes.into_iter().filter_map(|(key, size)| Some((key, Value::Int(size?)))));
    settings.push((
        "attention.layer_norm_rms_epsilon",
        Value::Float(config["rms_norm_eps"].as_f64().unwrap_or(1e-6)),
    ));
    settings.push(("rope.freq_base", Value::Float(theta)));

    let number = |key: &str| rope[key].as_f64().unwrap_or(1.0);
    let original = rope["original_max_position_embeddings"].as_i64().unwrap_or(context);
    let has_extras = ["attention_factor", "mscale", "beta_fast", "beta_slow", "truncate"]
        .iter()
        .any(|&key| !rope[key].is_null());
    let mut divisors = Vec::new();
    match rope["rope_type"].as_str().or(rope["type"].as_str()).unwrap_or("default") {
        "default" | "dynamic" => {}
        kind @ ("linear" | "yarn") if !has_extras => settings.extend([
            ("rope.scaling.type", Value::Text(kind.into())),
            ("rope.scaling.factor", Value::Float(number("factor"))),
            ("rope.scaling.original_context_length", Value::Int(original)),
        ]),
        "llama3" => divisors.extend((0..head_dim / 2).map(|pair| {
            let turns = original as f64 / TAU / theta.powf(2.0 * pair as f64 / head_dim as f64);
            let kept = ((turns - number("low_freq_factor"))
                / (number("high_freq_factor") - number("low_freq_factor")))
            .clamp(0.0, 1.0);
            (kept + (1.0 - kept) / number("factor")).recip() as f32
        })),
        other => return Err(Error::Unsupported(format!("its `{other}` rope has settings that GGUF lacks"))),
    }
    Ok((settings, divisors))
}

/// The keys that split a text as `tokenizer` does.
fn vocabulary(json: &Json, size: usize, tokenizer: &Tokenizer) -> Result<Metadata> {
    let (model, mut tokens) =
        (&json["model"], Vec::from_iter((0..size).map(|id| (format!("[PAD{id}]"), UNUSED))));
    let has_byte_tokens = model["byte_fallback"] == true;
    let words = model["vocab"].as_object().into_iter().flatten().map(|(text, id)| {
        (
            &**text,
            id,
            if has_byte_tokens && text.len() == 6 && text.starts_with("<0x") { BYTE } else { NORMAL },
        )
    });
    let added = json["added_tokens"].as_array().into_iter().flatten().map(|token| {
        (
            token["content"].as_str().unwrap_or_default(),
            &token["id"],
            if token["special"] == true { CONTROL } else { USER_DEFINED },
        )
    });
    for (text, id, kind) in words.chain(added) {
        id.as_u64()
            .and_then(|id| tokens.get_mut(id as usize))
            .into_iter()
            .for_each(|token| *token = (text.into(), kind));
    }
    let merges = model["merges"].as_array().into_iter().flatten();
    let merges = Vec::from_iter(merges.filter_map(|merge| {
        merge.as_str().map_or(merge[0].as_str().zip(merge[1].as_str()), |text| text.split_once(' '))
    }));

    let list = |items: &mut dyn Iterator<Item = Value>| Value::List(items.collect());
    let mut keys = vec![
        ("tokens", list(&mut tokens.iter().map(|(text, _)| Value::Text(text.clone())))),
        ("token_type", list(&mut tokens.iter().map(|&(_, kind)| Value::Int(kind)))),
        ("model", Value::Text(if has_byte_tokens { "llama" } else { "gpt2" }.into())),
    ];
    let candidates: Vec<_> = if has_byte_tokens {
        // SentencePiece joins the pair whose result scores most.
        let ranks: HashMap<_, _> = merges
            .iter()
            .enumerate()
            .rev()
            .map(|(rank, (left, right))| (format!("{left}{right}"), rank))
            .collect();
        keys.push((
            "scores",
            list(
                &mut tokens
                    .iter()
                    .map(|(text, _)| Value::Float(-(*ranks.get(text).unwrap_or(&merges.len()) as f64))),
            ),
        ));
        [true, false].map(|adds| ("add_space_prefix", Value::Bool(adds))).into()
    } else {
        keys.push((
            "merges",
            list(&mut merges.iter().map(|(left, right)| Value::Text(format!("{left} {right}")))),
        ));
        let families = PRE_TOKENIZER_FAMILIES
            .iter()
            .filter(|family| family.ignore_merges == (model["ignore_merges"] == true));
        families.map(|family| ("pre", Value::Text(family.names[0].into()))).collect()
    };
    let prefixed = |(key, value)| (format!("tokenizer.ggml.{key}"), value);
    let (mut file, expected) = (
        Gguf { metadata: keys.into_iter().map(prefixed).collect(), ..Gguf::default() },
        tokenizer.encode(PROBE, false)?,
    );
    for candidate in candidates {
        file.metadata.extend([prefixed(candidate)]);
        if GgufVocabulary(&file)
            .tokenizer()
            .and_then(|own| own.encode(PROBE, false))
            .is_ok_and(|tokens| tokens == expected)
        {
            return Ok(file.metadata);
        }
    }
    Err(Error::Unsupported("its tokenizer is of no family that GGUF names".into()))
}
