//! Translates a model folder's config and tokenizer into GGUF metadata.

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

/// GGUF stores only the name of a pre-tokenizer. Each of those that it names splits this text differently.
const PROBE: &str = "We'RE here,  they'll say: it's 1234567 or 3.14159 (about)!\n\n\tdef snake_case(camelCase, HTTPServer):\r\n    \
    return a[0]+=b/c;//\n  Grüße, señor… 你好,世界。日本語のテキスト 한국어 नमस्ते दुनिया Привет $100 <a> `x` ~|^ 🙂 end   ";

// Values of `tokenizer.ggml.token_type`.
const NORMAL: i64 = 1;
const CONTROL: i64 = 3;
const USER_DEFINED: i64 = 4;
const UNUSED: i64 = 5;
const BYTE: i64 = 6;

/// Returns the file's metadata, and the values of its `rope_freqs` tensor, which are empty if it needs none.
pub fn metadata_for_folder(
    checkpoint: &Checkpoint,
    folder: &ModelFolder,
    architecture: &str,
    config: &Json,
    reporter: &Reporter,
) -> Result<(EncodedMetadata, Vec<f32>)> {
    let hyperparameters = Hyperparameters::new(config)?;
    let mut metadata = EncodedMetadata::default();
    metadata.push("general.architecture", &Value::Text(architecture.into()));
    metadata.push("general.quantization_version", &Value::Int(2));
    for (key, value) in &hyperparameters.keys {
        metadata.push(&format!("{architecture}.{key}"), value);
    }
    for (key, value) in &tokenizer_metadata(checkpoint, folder, config, reporter)? {
        metadata.push(key, value);
    }
    Ok((metadata, hyperparameters.rope_divisors))
}

struct Hyperparameters {
    /// The keys that go under the architecture's prefix.
    keys: Vec<(&'static str, Value)>,
    /// GGUF has no keys for the `llama3` rope scaling, and stores a divisor for each frequency instead.
    rope_divisors: Vec<f32>,
}

impl Hyperparameters {
    fn new(config: &Json) -> Result<Self> {
        let size = |key: &str| config[key].as_i64();
        let heads = size("num_attention_heads").unwrap_or(1);
        let context_length = size("max_position_embeddings").unwrap_or(2048);
        let head_dim = size("head_dim").unwrap_or(size("hidden_size").unwrap_or(0) / heads);
        let sizes = [
            ("block_count", size("num_hidden_layers")),
            ("embedding_length", size("hidden_size")),
            ("feed_forward_length", size("intermediate_size")),
            ("vocab_size", size("vocab_size")),
            ("context_length", Some(context_length)),
            ("attention.head_count", Some(heads)),
            ("attention.head_count_kv", size("num_key_value_heads").or(Some(heads))),
            ("attention.key_length", Some(head_dim)),
            ("attention.value_length", Some(head_dim)),
            ("rope.dimension_count", Some(head_dim)),
        ];
        let mut keys =
            Vec::from_iter(sizes.into_iter().filter_map(|(key, size)| Some((key, Value::Int(size?)))));
        let epsilon = config["rms_norm_eps"].as_f64().unwrap_or(1e-6);
        keys.push(("attention.layer_norm_rms_epsilon", Value::Float(epsilon)));

        let rope = if config["rope_scaling"].is_object() {
            &config["rope_scaling"]
        } else {
            &config["rope_parameters"]
        };
        let places = [rope, &config["rope_parameters"], config];
        let theta = places.iter().find_map(|place| place["rope_theta"].as_f64()).unwrap_or(1e4);
        keys.push(("rope.freq_base", Value::Float(theta)));

        let original_length = rope["original_max_position_embeddings"].as_i64().unwrap_or(context_length);
        let unwritten_keys = ["attention_factor", "mscale", "beta_fast", "beta_slow", "truncate"];
        let is_plain = unwritten_keys.iter().all(|&key| rope[key].is_null());
        let mut rope_divisors = Vec::new();
        match rope["rope_type"].as_str().or(rope["type"].as_str()).unwrap_or("default") {
            "default" | "dynamic" => {}
            scaling @ ("linear" | "yarn") if is_plain => keys.extend([
                ("rope.scaling.type", Value::Text(scaling.into())),
                ("rope.scaling.factor", Value::Float(rope["factor"].as_f64().unwrap_or(1.0))),
                ("rope.scaling.original_context_length", Value::Int(original_length)),
            ]),
            "llama3" => rope_divisors = llama3_divisors(rope, theta, head_dim, original_length),
            other => {
                return Err(Error::Unsupported(format!("its `{other}` rope has settings that GGUF lacks")));
            }
        }
        Ok(Self { keys, rope_divisors })
    }
}

/// What the `llama3` rope scaling divides each pair's frequency by.
fn llama3_divisors(rope: &Json, theta: f64, head_dim: i64, original_length: i64) -> Vec<f32> {
    let [factor, low, high] =
        ["factor", "low_freq_factor", "high_freq_factor"].map(|key| rope[key].as_f64().unwrap_or(1.0));
    let divisor = |pair: i64| {
        let rotations = original_length as f64 / TAU / theta.powf(2.0 * pair as f64 / head_dim as f64);
        let unscaled_weight = ((rotations - low) / (high - low)).clamp(0.0, 1.0);
        (unscaled_weight + (1.0 - unscaled_weight) / factor).recip() as f32
    };
    (0..head_dim / 2).map(divisor).collect()
}

/// The `tokenizer.` keys: the vocabulary, the special tokens and the chat template.
fn tokenizer_metadata(
    checkpoint: &Checkpoint,
    folder: &ModelFolder,
    config: &Json,
    reporter: &Reporter,
) -> Result<Metadata> {
    let text = TextConfig::load(checkpoint, config, Default::default(), reporter)?;
    let tokenizer_config = tokenizer_config(checkpoint)?;
    let vocab_size = config["vocab_size"].as_u64().unwrap_or(0) as usize;
    let mut metadata =
        vocabulary_metadata(&folder.read_json("tokenizer.json")?, vocab_size, &text.tokenizer)?;

    let named_id = |name| text.tokenizer.token_to_id(Tokenizer::named_token(&tokenizer_config, name)?);
    let added_bos = text.tokenizer.special_token_template().start.first().copied();
    let eos = named_id("eos_token").or(text.end_tokens.first().copied());
    let end_of_turn = text.end_tokens.iter().copied().find(|&token| Some(token) != eos);
    let special_tokens = [
        ("bos", added_bos.or(named_id("bos_token"))),
        ("eos", eos),
        ("eot", end_of_turn),
        ("unknown", named_id("unk_token")),
        ("padding", named_id("pad_token")),
    ];
    for (role, id) in special_tokens {
        if let Some(id) = id {
            set_ggml_key(&mut metadata, &format!("{role}_token_id"), Value::Int(id.into()));
        }
    }
    set_ggml_key(&mut metadata, "add_bos_token", Value::Bool(added_bos.is_some()));
    if let Some(template) = template_source(checkpoint)? {
        metadata.insert("tokenizer.chat_template".into(), Value::Text(template));
    }
    Ok(metadata)
}

/// The keys with which a GGUF reader tokenizes a text as `tokenizer` does.
///
/// One key cannot be read off `tokenizer.json`: the pre-tokenizer's name for byte-level BPE, or whether SentencePiece adds a
/// leading space. Each of its values is tried, and the first that tokenizes [`PROBE`] correctly is kept.
fn vocabulary_metadata(tokenizer_json: &Json, vocab_size: usize, tokenizer: &Tokenizer) -> Result<Metadata> {
    let model = &tokenizer_json["model"];
    let is_sentencepiece = model["byte_fallback"] == true;
    let tokens = tokens_by_id(tokenizer_json, vocab_size, is_sentencepiece);
    let merges = Vec::from_iter(model["merges"].as_array().into_iter().flatten().filter_map(parse_merge));

    let mut file = Gguf::default();
    let mut set = |key, value| set_ggml_key(&mut file.metadata, key, value);
    set("tokens", list(tokens.iter().map(|token| Value::Text(token.text.clone()))));
    set("token_type", list(tokens.iter().map(|token| Value::Int(token.token_type))));
    let (open_key, candidates) = if is_sentencepiece {
        set("model", Value::Text("llama".into()));
        set("scores", sentencepiece_scores(&tokens, &merges));
        ("add_space_prefix", vec![Value::Bool(true), Value::Bool(false)])
    } else {
        set("model", Value::Text("gpt2".into()));
        set("merges", list(merges.iter().map(|(left, right)| Value::Text(format!("{left} {right}")))));
        let ignore_merges = model["ignore_merges"] == true;
        let families = PRE_TOKENIZER_FAMILIES.iter().filter(|family| family.ignore_merges == ignore_merges);
        ("pre", families.map(|family| Value::Text(family.names[0].into())).collect())
    };

    let expected = tokenizer.encode(PROBE, false)?;
    for candidate in candidates {
        set_ggml_key(&mut file.metadata, open_key, candidate);
        let probed = GgufVocabulary(&file).tokenizer().and_then(|tokenizer| tokenizer.encode(PROBE, false));
        if probed.is_ok_and(|ids| ids == expected) {
            return Ok(file.metadata);
        }
    }
    Err(Error::Unsupported("its tokenizer is of no family that GGUF names".into()))
}

struct Token {
    text: String,
    token_type: i64,
}

/// A token for each row of the embedding. The ids that the tokenizer does not use get padding tokens.
fn tokens_by_id(tokenizer_json: &Json, vocab_size: usize, has_byte_tokens: bool) -> Vec<Token> {
    let mut tokens =
        Vec::from_iter((0..vocab_size).map(|id| Token { text: format!("[PAD{id}]"), token_type: UNUSED }));
    let mut set = |id: &Json, text: &str, token_type| {
        if let Some(token) = id.as_u64().and_then(|id| tokens.get_mut(id as usize)) {
            *token = Token { text: text.into(), token_type };
        }
    };
    for (text, id) in tokenizer_json["model"]["vocab"].as_object().into_iter().flatten() {
        let is_byte = has_byte_tokens && text.len() == "<0x00>".len() && text.starts_with("<0x");
        set(id, text, if is_byte { BYTE } else { NORMAL });
    }
    for added in tokenizer_json["added_tokens"].as_array().into_iter().flatten() {
        let token_type = if added["special"] == true { CONTROL } else { USER_DEFINED };
        set(&added["id"], added["content"].as_str().unwrap_or_default(), token_type);
    }
    tokens
}

/// A merge is written either as `"left right"` or as `["left", "right"]`.
fn parse_merge(merge: &Json) -> Option<(&str, &str)> {
    match merge.as_str() {
        Some(text) => text.split_once(' '),
        None => merge[0].as_str().zip(merge[1].as_str()),
    }
}

/// SentencePiece merges the pair whose result has the highest score, so a token's score is minus the rank of the first
/// merge that makes it.
fn sentencepiece_scores(tokens: &[Token], merges: &[(&str, &str)]) -> Value {
    let mut ranks = HashMap::new();
    for (rank, (left, right)) in merges.iter().enumerate() {
        ranks.entry(format!("{left}{right}")).or_insert(rank);
    }
    let rank = |token: &Token| ranks.get(&token.text).copied().unwrap_or(merges.len());
    list(tokens.iter().map(|token| Value::Float(-(rank(token) as f64))))
}

fn set_ggml_key(metadata: &mut Metadata, key: &str, value: Value) {
    metadata.insert(format!("tokenizer.ggml.{key}"), value);
}

fn list(items: impl Iterator<Item = Value>) -> Value {
    Value::List(items.collect())
}
