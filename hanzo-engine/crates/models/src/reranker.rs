//! Language models that rerank by answering yes or no, such as Qwen3-Reranker.
//!
//! Such a model is published as one that generates. It runs here as a classifier whose head is the rows of its LM head for
//! the two answers, which is also how llama.cpp's converter writes it.

use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::DType;
use hanzo_engine_formats::{ModelFolder, Tensors};
use hanzo_engine_text::{PairPrompt, Tokenizer};
use serde::Deserialize;
use serde_json::Value;

use crate::config::parse;
use crate::pooling::module_type;

pub(crate) const LABELS: [&str; 2] = ["yes", "no"];

const SCORE: &str = "score.weight";

/// The prompt that Qwen3-Reranker was trained on, with its default instruction.
const QWEN3_PROMPT: &str = "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and \
    the Instruct provided. Note that the answer can only be \"yes\" or \"no\".<|im_end|>\n<|im_start|>user\n\
    <Instruct>: Given a web search query, retrieve relevant passages that answer the query\n\
    <Query>: {query}\n<Document>: {document}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n";

/// The tokens with which a model answers.
pub enum AnswerTokens {
    /// The id for yes, and then perhaps that for no.
    Ids(Vec<usize>),
    /// The tokens that spell `yes` and `no`.
    Words,
}

/// The config of sentence-transformers' `LogitScore` module.
#[derive(Deserialize)]
struct LogitScore {
    true_token_id: usize,
    false_token_id: Option<usize>,
}

/// The answers and the prompt of a model that reranks in this way. `modules` are the entries of its `modules.json`.
pub(crate) fn detect(
    folder: &ModelFolder,
    modules: &[Value],
    config: &Value,
) -> Result<Option<(AnswerTokens, PairPrompt)>> {
    let Some(module) = modules.iter().find(|module| module_type(module) == "LogitScore") else {
        if !is_named_qwen3_reranker(folder, config) {
            return Ok(None);
        }
        return Ok(Some((AnswerTokens::Words, PairPrompt::with_placeholders(QWEN3_PROMPT)?)));
    };
    if let Some(other) =
        modules.iter().map(module_type).find(|name| !["Transformer", "LogitScore"].contains(name))
    {
        return Err(Error::Unsupported(format!("its `{other}` module is not supported beside LogitScore")));
    }
    let path = module["path"].as_str().unwrap_or_default();
    let LogitScore { true_token_id, false_token_id } =
        parse(&folder.read_json(&format!("{path}/config.json"))?)?;
    let ids = [true_token_id].into_iter().chain(false_token_id).collect();
    let prompt = PairPrompt::from_folder(folder)?.ok_or_else(|| {
        Error::Unsupported(
            "LogitScore is supported only with the `message` modality in sentence_bert_config.json".into(),
        )
    })?;
    Ok(Some((AnswerTokens::Ids(ids), prompt)))
}

/// Qwen3-Reranker's first releases have the files of a chat model, so only a name tells them apart, as in llama.cpp.
fn is_named_qwen3_reranker(folder: &ModelFolder, config: &Value) -> bool {
    let is_reranker = |path: &str| {
        // In the Hub's cache, a model's folder is `models--OWNER--NAME/snapshots/COMMIT`.
        let mut parts = path.rsplit(['/', '\\']).filter(|part| !part.is_empty());
        let name = parts.clone().find(|part| part.starts_with("models--")).or(parts.next());
        name.is_some_and(|name| name.to_lowercase().contains("qwen3-reranker"))
    };
    config["model_type"] == "qwen3"
        && (is_reranker(folder.name()) || config["_name_or_path"].as_str().is_some_and(is_reranker))
}

impl AnswerTokens {
    pub(crate) fn labels(&self) -> Vec<String> {
        let count = match self {
            Self::Ids(ids) => ids.len(),
            Self::Words => LABELS.len(),
        };
        LABELS[..count].iter().map(|&label| label.into()).collect()
    }

    /// Replaces the LM head with a classifier that has only its rows for the answers.
    pub fn replace_lm_head(&self, tensors: &mut Tensors, tokenizer: &Tokenizer) -> Result<()> {
        // A UQFF file was written after this was done.
        if tensors.contains_key(SCORE) {
            return Ok(());
        }
        if tensors.keys().any(|name| name.ends_with("lm_head.bias")) {
            return Err(Error::Unsupported("a reranker whose LM head has a bias is not supported".into()));
        }
        let find = |suffix: &str| tensors.iter().find(|(name, _)| name.ends_with(suffix));
        let Some((_, head)) = find("lm_head.weight").or_else(|| find("embed_tokens.weight")) else {
            return Err(Error::InvalidModel("it lacks the tensor `lm_head.weight`".into()));
        };
        let ids = self.ids(tokenizer)?;
        if !matches!(head.shape[..], [rows, columns] if columns > 0 && ids.iter().all(|&id| id < rows)) {
            return Err(Error::InvalidModel(format!(
                "its LM head has no rows for the answer tokens {ids:?}"
            )));
        }

        let source = head.clone();
        let score = head.derived(DType::F32, vec![ids.len(), head.columns()], move |bytes| {
            let data = source.data()?;
            let values = ids.iter().flat_map(|&id| source.read_row(&data, id));
            for (stored, value) in bytes.as_chunks_mut().0.iter_mut().zip(values) {
                *stored = value.to_le_bytes();
            }
            Ok(())
        });
        tensors.retain(|name, _| !name.ends_with("lm_head.weight"));
        tensors.insert(SCORE.into(), score);
        Ok(())
    }

    fn ids(&self, tokenizer: &Tokenizer) -> Result<Vec<usize>> {
        let id_of = |word: &str| {
            let id = tokenizer.token_to_id(word).map(|id| id as usize);
            id.ok_or_else(|| {
                Error::InvalidModel(format!("it is named as a reranker, and has no token `{word}`"))
            })
        };
        match self {
            Self::Ids(ids) => Ok(ids.clone()),
            Self::Words => LABELS.into_iter().map(id_of).collect(),
        }
    }
}
