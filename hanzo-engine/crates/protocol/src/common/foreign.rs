//! Fields that change the output in other servers, and that a route here does not have.
//!
//! Ignoring one would give a wrong answer with status 200, so it is refused, with our way to ask for the same.
//! A value that changes nothing passes, as does any field that is not listed. The lists follow the request types of
//! OpenAI, Anthropic, vLLM and llama.cpp, and for embedding and reranking those of Cohere, Jina and TEI too.
//! When the engine gains one of these fields, delete its row.

use serde_json::{Map, Value};

use super::ApiError;

/// A field of another server.
pub(crate) struct ForeignField {
    pub name: &'static str,
    /// The JSON of the values that change nothing, besides null, an empty string and an empty list.
    neutral_values: &'static [&'static str],
    /// What to send instead.
    pub advice: &'static str,
}

pub(super) const fn field(
    name: &'static str,
    neutral_values: &'static [&'static str],
    advice: &'static str,
) -> ForeignField {
    ForeignField { name, neutral_values, advice }
}

impl ForeignField {
    /// Whether `value` asks for nothing that the engine does not do anyway.
    pub fn is_neutral(&self, value: &Value) -> bool {
        if value.is_null() || value == "" || value.as_array().is_some_and(Vec::is_empty) {
            return true;
        }
        self.neutral_values.iter().any(|json| {
            let neutral: Value = serde_json::from_str(json).expect("the tables hold valid JSON");
            // `1` and `1.0` are different values to serde_json.
            neutral == *value || (neutral.is_number() && neutral.as_f64() == value.as_f64())
        })
    }
}

/// Fails on the first of the `given` fields that would change the output. Of two tables that list a field, the first
/// decides.
pub(crate) fn refuse(given: &Map<String, Value>, tables: &[&[ForeignField]]) -> Result<(), ApiError> {
    for (name, value) in given {
        if let Some(field) = tables.iter().copied().flatten().find(|field| field.name == name)
            && !field.is_neutral(value)
        {
            return Err(ApiError::unsupported(name, field.advice));
        }
    }
    Ok(())
}

/// The neutral values of every table, for a test that each is valid JSON.
pub fn all_neutral_values() -> Vec<&'static str> {
    let tables = [
        GENERATION,
        COMPLETIONS,
        RESPONSES,
        MESSAGES,
        INFILL,
        POOLING,
        EMBEDDINGS,
        RERANK,
        CLASSIFY,
        #[cfg(feature = "diffusion")]
        IMAGES,
        #[cfg(feature = "audio")]
        super::foreign_audio::RECOGNITION,
        #[cfg(feature = "audio")]
        super::foreign_audio::TRANSCRIPTIONS,
        #[cfg(feature = "audio")]
        super::foreign_audio::TRANSLATIONS,
        #[cfg(feature = "audio")]
        super::foreign_audio::SPEECH,
    ];
    tables.into_iter().flatten().flat_map(|field| field.neutral_values).copied().collect()
}

const USE_SCHEMA: &str = "use `response_format` of the type `json_schema`";
const USE_GRAMMAR: &str =
    "use `grammar`, with a `type` of `regex`, `lark`, `gbnf` or `json_schema`, and a `value`";
const USE_MAX_TOKENS: &str = "use `max_tokens`";
const USE_TRUNCATE: &str = "use `truncate_sequence`";
const USE_ADAPTERS: &str = "name the adapters in `adapters`";
const NO_SAMPLER: &str =
    "there is no such sampler; use `temperature`, `top_k`, `top_p`, `min_p` and the penalties";
const USE_BUDGET: &str = "use `thinking_budget_tokens`";
const NO_ACTIVATION: &str = "the model's files decide whether scores are raw";
const ONE_ANSWER: &str = "this route gives one answer; use /v1/chat/completions";
pub(crate) const NO_LOGPROBS: &str = "logprobs come from /v1/chat/completions";
const NO_TEMPLATE: &str = "this route takes raw text; use /v1/chat/completions";
const LLAMA_CPP_SAMPLERS: &str =
    r#"["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]"#;

/// For every route that generates text. A setting that acts only through one of these, such as `mirostat_tau`,
/// needs no entry.
pub(super) const GENERATION: &[ForeignField] = &[
    // One API's name on another's route.
    field("max_completion_tokens", &[], USE_MAX_TOKENS),
    field("max_output_tokens", &[], USE_MAX_TOKENS),
    field("max_new_tokens", &[], USE_MAX_TOKENS),
    field("stop_sequences", &[], "use `stop`"),
    field("best_of", &["1"], "use /v1/completions"),
    field("echo", &["false"], "use /v1/completions"),
    field("function_call", &[r#""auto""#, r#""none""#], "use `tools` and `tool_choice`"),
    // OpenAI.
    field("moderation", &[], "input and output are not moderated; score them with /v1/classify"),
    // vLLM.
    field("structured_outputs", &["{}"], USE_GRAMMAR),
    field("guided_json", &[], USE_SCHEMA),
    field("guided_regex", &[], USE_GRAMMAR),
    field("guided_choice", &[], r#"use `grammar`, as in {"type": "regex", "value": "yes|no"}"#),
    field("guided_grammar", &[], USE_GRAMMAR),
    field("guided_whitespace_pattern", &[], USE_GRAMMAR),
    field("structural_tag", &[], USE_GRAMMAR),
    field("use_beam_search", &["false"], "there is no beam search; use `best_of` on /v1/completions"),
    field("allowed_token_ids", &[], "use `logit_bias` or `grammar`"),
    field("bad_words", &[], "use `logit_bias`, in which -100 forbids a token"),
    field("logits_processors", &[], "only the Rust library takes logits processors"),
    field("repetition_detection", &[], "use `max_tokens` and `repetition_penalty`"),
    field("watermarking", &["false"], "output is not watermarked"),
    field("include_stop_str_in_output", &["false"], "a stop string is always left out of the text"),
    field(
        "skip_special_tokens",
        &["true"],
        "control tokens are left out of the text; use `return_token_ids`",
    ),
    field("truncate_prompt_tokens", &[], USE_TRUNCATE),
    field("truncation_side", &[r#""left""#], "`truncate_sequence` always drops the start of a prompt"),
    field("prompt_logprobs", &[], "use `echo` with `logprobs` on /v1/completions"),
    field("logprob_token_ids", &[], "only the likeliest tokens are scored; use `logprobs`"),
    field("return_tokens_as_token_ids", &["false"], "use `return_token_ids`"),
    field("return_prompt_text", &["false"], "use /apply-template"),
    field("prompt_embeds", &[], "a prompt is text or token ids"),
    field("add_special_tokens", &["false"], "the chat template decides which special tokens a prompt has"),
    field("chat_template", &[], "only the operator sets the template, with --chat-template"),
    field("documents", &[], "give them to the template as `documents` in `chat_template_kwargs`"),
    field("mm_processor_kwargs", &["{}"], "only the operator sets the size of images, with --max-edge"),
    field("media_io_kwargs", &["{}"], "media are decoded in one way"),
    field("thinking_token_budget", &["-1"], USE_BUDGET),
    field("include_reasoning", &["true"], "reasoning always comes back, apart from the answer"),
    field("vllm_xargs", &["{}"], "there are no extensions to take them"),
    // llama.cpp.
    field("json_schema", &[], USE_SCHEMA),
    field("grammar_lazy", &["false"], "a grammar binds the whole answer; use `strict` tools for calls"),
    field("n_predict", &["-1"], USE_MAX_TOKENS),
    field("t_max_predict_ms", &["0", "-1"], USE_MAX_TOKENS),
    field("n_indent", &["0"], "use `stop`"),
    field("n_cmpl", &["1"], "use `n`"),
    field("n_probs", &["0"], "use `logprobs`"),
    field("post_sampling_probs", &["false"], "use `logprobs`"),
    field("return_tokens", &["false"], "use `return_token_ids`"),
    field("response_fields", &[], "a response always has all of its fields"),
    field("repeat_penalty", &["1"], "use `repetition_penalty`"),
    field("repeat_last_n", &["-1", "64"], "the penalties have no window"),
    field("typical_p", &["1"], NO_SAMPLER),
    field("tfs_z", &["1"], NO_SAMPLER),
    field("top_n_sigma", &["0", "-1"], NO_SAMPLER),
    field("xtc_probability", &["0"], NO_SAMPLER),
    field("dry_multiplier", &["0"], NO_SAMPLER),
    field("dynatemp_range", &["0"], NO_SAMPLER),
    field("mirostat", &["0"], NO_SAMPLER),
    field("adaptive_target", &["-1"], NO_SAMPLER),
    field("min_keep", &["0", "1"], NO_SAMPLER),
    field("samplers", &[LLAMA_CPP_SAMPLERS], "the order of the samplers is fixed"),
    field("lora", &[], USE_ADAPTERS),
    field(
        "reasoning_format",
        &[r#""auto""#, r#""deepseek""#],
        "reasoning always comes apart from the answer",
    ),
    field("reasoning_budget", &["-1"], USE_BUDGET),
    field("reasoning_budget_tokens", &["-1"], USE_BUDGET),
];

/// For `/v1/completions`, before [`GENERATION`].
pub(crate) const COMPLETIONS: &[ForeignField] = &[
    field("add_special_tokens", &["true"], "give `prompt` as token ids, to which nothing is added"),
    // Here -1, for no limit, is not the default.
    field("n_predict", &[], USE_MAX_TOKENS),
    field("tools", &[], NO_TEMPLATE),
    field("messages", &[], NO_TEMPLATE),
];

/// For `/v1/responses`, before [`GENERATION`].
pub(crate) const RESPONSES: &[ForeignField] = &[
    field("n", &["1"], ONE_ANSWER),
    field("logprobs", &["false"], NO_LOGPROBS),
    field("reasoning_effort", &[], "use `reasoning.effort`"),
    field("enable_thinking", &[], "use `reasoning.effort`, in which `none` turns reasoning off"),
    field("previous_input_messages", &[], "give them in `input`"),
    field("context_management", &[], "there is no compaction; use `truncation`"),
];

/// For `/v1/messages`, before [`GENERATION`].
pub(crate) const MESSAGES: &[ForeignField] = &[
    field("n", &["1"], ONE_ANSWER),
    field("logprobs", &["false"], NO_LOGPROBS),
    field("reasoning_effort", &[], "use `output_config.effort`"),
    field("enable_thinking", &[], "use `thinking`"),
    field("continue_final_message", &["true"], "a last message of the assistant is always continued"),
    field("container", &[], "the engine runs no code"),
    field("compaction", &[], "there is no compaction; shorten `messages`, or use `truncate_sequence`"),
    field("thread", &[r#"{"type": "create"}"#], "no thread is stored; send the whole chat in `messages`"),
    field(
        "resumption",
        &[r#"{"type": "disabled"}"#, r#"{"type": "enabled"}"#],
        "there are no resumption tokens; end `messages` with the assistant's to have it continued",
    ),
];

/// For `/infill`, before [`GENERATION`].
pub(crate) const INFILL: &[ForeignField] = &[
    field("n", &["1"], "this route gives one answer; use /v1/completions with `suffix`"),
    field("n_cmpl", &["1"], "this route gives one answer; use /v1/completions with `suffix`"),
    field("n_probs", &["0"], "use `logprobs` on /v1/completions with `suffix`"),
    field("logprobs", &["false", "0"], "use /v1/completions with `suffix`"),
];

/// For `/v1/embeddings`, `/v1/rerank` and `/v1/classify`.
pub(crate) const POOLING: &[ForeignField] = &[
    field("truncate_prompt_tokens", &[], USE_TRUNCATE),
    field("truncate", &[], USE_TRUNCATE),
    field("truncation", &[], USE_TRUNCATE),
    field("truncation_side", &[r#""right""#], "`truncate_sequence` always cuts the end"),
    field("truncation_direction", &[r#""right""#, r#""Right""#], "`truncate_sequence` always cuts the end"),
    field("add_special_tokens", &["true"], "a text always gets the model's special tokens"),
    field("instruction", &[], "write it into the text"),
    field("chat_template", &[], "write the formatted text into the input"),
    field("use_activation", &["true"], NO_ACTIVATION),
    field("activation", &["true"], NO_ACTIVATION),
    field("softmax", &["true"], NO_ACTIVATION),
    field("raw_scores", &["false"], NO_ACTIVATION),
];

/// For `/v1/embeddings`, before [`POOLING`].
pub(crate) const EMBEDDINGS: &[ForeignField] = &[
    field("use_activation", &["true"], "use `normalize`"),
    field("embd_normalize", &[], "use `normalize`"),
    field("normalized", &[], "use `normalize`"),
    field("input_type", &[], "use `prompt_name`, such as `query` or `document`"),
    field("task", &[], "use `prompt_name`, such as `query` or `document`"),
    field("output_dimension", &[], "use `dimensions`"),
    field("embed_dtype", &[r#""float32""#], "values are 32-bit floats"),
    field("endianness", &[r#""native""#, r#""little""#], "values are little-endian"),
    field("embedding_types", &[r#"["float"]"#], "values are 32-bit floats; use `encoding_format`"),
    field("images", &[], "only text is embedded"),
    field("max_tokens", &[], USE_TRUNCATE),
    field("late_chunking", &["false"], "each input is embedded alone"),
];

/// For `/v1/rerank`, before [`POOLING`].
pub(crate) const RERANK: &[ForeignField] = &[
    field("top_k", &[], "use `top_n`"),
    field("return_text", &["false"], "use `return_documents`"),
    field("max_tokens_per_query", &["0"], "shorten `query`; `max_tokens_per_doc` cuts the documents"),
    field("max_chunks_per_doc", &["1"], "a document is not split; use `max_tokens_per_doc`"),
    field("rank_fields", &[r#"["text"]"#], "only a document's `text` is read"),
    field("relevant_spans", &[], "a document is scored as a whole"),
];

/// For `/v1/classify`, before [`POOLING`].
pub(crate) const CLASSIFY: &[ForeignField] = &[
    field("examples", &[], "the labels are those that the model was trained on"),
    field("preset", &[], "the engine stores no presets; name a `model`"),
];

/// For `/v1/images/generations`.
#[cfg(feature = "diffusion")]
pub(crate) const IMAGES: &[ForeignField] = &[
    field("width", &[], "use `size`, such as `1024x768`"),
    field("height", &[], "use `size`, such as `1024x768`"),
    field("cfg_scale", &[], "use `guidance_scale`"),
    field("true_cfg_scale", &["1"], "use `guidance_scale`"),
    field("style", &[r#""vivid""#], "describe the style in `prompt`"),
    field("lora", &[], "image models take no adapters"),
];
