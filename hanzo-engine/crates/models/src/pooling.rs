//! How an embedder or a classifier turns a text's hidden states into one vector.
//!
//! That is stated in one of three places: sentence-transformers' `modules.json` and the folders that it lists, the config
//! of a `ForSequenceClassification` model, or a GGUF file's `pooling_type` and classifier tensors. `reranker.rs` adds the
//! language models that answer yes or no.

use std::collections::BTreeMap;

use hanzo_engine_core::request::PoolingType;
use hanzo_engine_core::{Error, ModelKind, Result};
use hanzo_engine_cpu::Activation;
use hanzo_engine_formats::gguf::Gguf;
use hanzo_engine_formats::{Checkpoint, ModelFolder, Tensors};
use hanzo_engine_layers::LanguageModel;
use hanzo_engine_layers::weights::Weights;
use hanzo_engine_text::PairPrompt;
use serde_json::Value;

use crate::config::is_bidirectional;
use crate::gguf::rows_of;
use crate::reranker::{self, AnswerTokens};
use crate::{Task, TextArchitecture};

const MAX_LABELS: usize = 1 << 20;

/// Each pooling, with its `pooling_mode` in sentence-transformers, and the name of its switch in older files.
const POOLING_NAMES: [(PoolingType, &str, &str); 6] = [
    (PoolingType::First, "cls", "pooling_mode_cls_token"),
    (PoolingType::Max, "max", "pooling_mode_max_tokens"),
    (PoolingType::Mean, "mean", "pooling_mode_mean_tokens"),
    (PoolingType::SumOverRoot, "mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"),
    (PoolingType::WeightedMean, "weightedmean", "pooling_mode_weightedmean_tokens"),
    (PoolingType::Last, "lasttoken", "pooling_mode_lasttoken"),
];

/// What turns a classifier's logits into its scores.
#[derive(Clone, Copy, Default)]
pub enum ScoreActivation {
    #[default]
    Raw,
    Sigmoid,
    Softmax,
}

#[derive(Default)]
pub struct PoolerConfig {
    /// The results of these poolings are concatenated.
    pub poolings: Vec<PoolingType>,
    /// Whether the tokens of an instruction prompt are left out of the pooling.
    pub skips_prompt: bool,
    /// Whether embeddings are scaled to a length of one.
    pub normalizes: bool,
    pub lowercases: bool,
    /// The instruction prompts that may go before a text, by name.
    pub prompts: BTreeMap<String, String>,
    pub default_prompt: Option<String>,
    /// A classifier's labels. An embedder has none.
    pub labels: Vec<String>,
    pub score_activation: ScoreActivation,
    /// The length of the vector that the model returns. It is set once the weights are loaded.
    pub output_size: usize,
    /// Whether this is an encoder whose GGUF file has a classifier without the dense layer that goes before it.
    pub lacks_pooler: bool,
    /// The most tokens of a text that the model was meant for.
    pub max_length: Option<usize>,
    /// The prompt that a pair of texts is written into, instead of being joined by special tokens.
    pub pair_prompt: Option<PairPrompt>,
    /// For a language model that serves as a classifier, the tokens whose logits are its labels'.
    pub answer_tokens: Option<AnswerTokens>,
    dense_modules: Vec<DenseModule>,
}

/// A linear layer that follows the pooling.
struct DenseModule {
    /// Its folder, which is also the prefix of its tensors' names.
    path: String,
    activation: Option<Activation>,
}

impl PoolerConfig {
    /// Returns `None` for a model that generates text.
    pub fn detect(
        checkpoint: &Checkpoint,
        config: &Value,
        architecture: &TextArchitecture,
    ) -> Result<Option<Self>> {
        let is_encoder = architecture.capabilities.is_encoder;
        let is_bidirectional = is_encoder || is_bidirectional(config);
        let folder = match checkpoint {
            Checkpoint::Gguf(file) => return Self::from_gguf(file, config, is_encoder, is_bidirectional),
            Checkpoint::Folder(folder) => folder,
        };

        let class = config["architectures"][0].as_str().unwrap_or_default();
        let modules = folder.read_json_list("modules.json")?;
        let mut pooler = if class.ends_with("ForSequenceClassification") {
            Self::from_classifier_config(folder, config, is_encoder)?
        } else if modules.iter().any(|module| module_type(module) == "Pooling") {
            Self::from_modules(folder, &modules)?
        } else if let Some((answer_tokens, prompt)) = reranker::detect(folder, &modules, config)? {
            Self::from_answers(folder, config, answer_tokens, prompt)?
        } else if is_bidirectional {
            Self::embedder(PoolingType::Mean)
        } else if class.ends_with("Model") {
            // A decoder that was saved without its head can only embed.
            Self::embedder(PoolingType::Last)
        } else {
            return Ok(None);
        };

        let sentence_config = folder.read_json("sentence_bert_config.json")?;
        let tokenizer_config = folder.read_json("tokenizer_config.json")?;
        let max_length =
            sentence_config["max_seq_length"].as_u64().or(tokenizer_config["model_max_length"].as_u64());
        pooler.max_length = max_length.map(|len| len as usize);
        pooler.lowercases = sentence_config["do_lower_case"] == true;
        Ok(Some(pooler))
    }

    fn embedder(pooling: PoolingType) -> Self {
        Self { poolings: vec![pooling], normalizes: true, ..Self::default() }
    }

    /// A decoder classifies by its last token, and an encoder by its first unless its config says otherwise.
    fn classifier(
        config: &Value,
        is_encoder: bool,
        labels: Vec<String>,
        score_activation: ScoreActivation,
    ) -> Self {
        let pooling = if !is_encoder {
            PoolingType::Last
        } else if config["classifier_pooling"] == "mean" {
            PoolingType::Mean
        } else {
            PoolingType::First
        };
        Self { poolings: vec![pooling], labels, score_activation, ..Self::default() }
    }

    fn from_gguf(
        file: &Gguf,
        config: &Value,
        is_encoder: bool,
        is_bidirectional: bool,
    ) -> Result<Option<Self>> {
        if let Some(count) = rows_of(file, "cls.output.weight") {
            let names =
                file.arch_value("classifier.output_labels").map_or(Value::Null, |names| names.to_json());
            let labels = label_names(count.min(MAX_LABELS), |index| &names[index]);
            let score_activation =
                if count == 1 { ScoreActivation::Sigmoid } else { ScoreActivation::Softmax };
            let lacks_pooler = is_encoder && !file.tensors.contains_key("cls.weight");
            let classifier = Self::classifier(config, is_encoder, labels, score_activation);
            return Ok(Some(Self { lacks_pooler, pair_prompt: PairPrompt::from_gguf(file)?, ..classifier }));
        }

        // The numbers are those of `llama_pooling_type`.
        let pooling = match file.arch_value("pooling_type").and_then(|number| number.as_usize()).unwrap_or(0)
        {
            0 if !is_bidirectional => return Ok(None),
            0 | 1 => PoolingType::Mean,
            2 => PoolingType::First,
            3 => PoolingType::Last,
            4 => {
                return Err(Error::Unsupported(
                    "its `pooling_type` says that it ranks, which is supported only with a tensor `cls.output.weight`".into(),
                ));
            }
            other => {
                return Err(Error::Unsupported(format!("its `pooling_type` of {other} is not supported")));
            }
        };
        let mut pooler = Self::embedder(pooling);
        for index in [2, 3] {
            if file.tensors.contains_key(&format!("dense_{index}.weight")) {
                pooler.dense_modules.push(DenseModule { path: format!("{index}_Dense"), activation: None });
            }
        }
        Ok(Some(pooler))
    }

    fn from_classifier_config(folder: &ModelFolder, config: &Value, is_encoder: bool) -> Result<Self> {
        let count = match config["id2label"].as_object() {
            Some(names) => names.len(),
            None => config["num_labels"].as_u64().unwrap_or(2) as usize,
        };
        if !(1..=MAX_LABELS).contains(&count) {
            return Err(Error::InvalidModel(format!("it has {count} labels")));
        }
        let is_identity = has_identity_activation(folder, config)?;
        let score_activation = match (count, config["problem_type"].as_str()) {
            (1, _) if is_identity => ScoreActivation::Raw,
            (_, Some("regression")) => ScoreActivation::Raw,
            (1, _) | (_, Some("multi_label_classification")) => ScoreActivation::Sigmoid,
            _ => ScoreActivation::Softmax,
        };
        let labels = label_names(count, |index| &config["id2label"][index.to_string()]);
        let classifier = Self::classifier(config, is_encoder, labels, score_activation);
        Ok(Self { pair_prompt: PairPrompt::from_folder(folder)?, ..classifier })
    }

    fn from_answers(
        folder: &ModelFolder,
        config: &Value,
        answer_tokens: AnswerTokens,
        prompt: PairPrompt,
    ) -> Result<Self> {
        let labels = answer_tokens.labels();
        let score_activation = if has_identity_activation(folder, config)? {
            ScoreActivation::Raw
        } else if labels.len() == 1 {
            ScoreActivation::Sigmoid
        } else {
            ScoreActivation::Softmax
        };
        let classifier = Self::classifier(config, false, labels, score_activation);
        Ok(Self { pair_prompt: Some(prompt), answer_tokens: Some(answer_tokens), ..classifier })
    }

    fn from_modules(folder: &ModelFolder, modules: &[Value]) -> Result<Self> {
        let sentence_config = folder.read_json("config_sentence_transformers.json")?;
        let prompts = sentence_config["prompts"].as_object().into_iter().flatten();
        let mut pooler = Self {
            prompts: prompts.filter_map(|(name, text)| Some((name.clone(), text.as_str()?.into()))).collect(),
            default_prompt: sentence_config["default_prompt_name"].as_str().map(String::from),
            ..Self::default()
        };
        for module in modules {
            let path = module["path"].as_str().unwrap_or_default();
            let read_config = || folder.read_json(&format!("{path}/config.json"));
            let is_pooled = !pooler.poolings.is_empty();
            match module_type(module) {
                "Transformer" | "Dropout" => {}
                "Pooling" if !is_pooled => {
                    let config = read_config()?;
                    pooler.poolings = parse_poolings(&config, path)?;
                    pooler.skips_prompt = config["include_prompt"] == false;
                }
                "Dense" if is_pooled && !pooler.normalizes => {
                    let activation = dense_activation(&read_config()?)?;
                    pooler.dense_modules.push(DenseModule { path: path.into(), activation });
                }
                "Normalize" if is_pooled && !pooler.normalizes => pooler.normalizes = true,
                other => {
                    return Err(Error::Unsupported(format!(
                        "its `{other}` module is not supported there; a model can have Transformer, Pooling, Dense and Normalize, in that order"
                    )));
                }
            }
        }
        Ok(pooler)
    }

    pub fn kind(&self) -> ModelKind {
        if self.labels.is_empty() { ModelKind::Embedding } else { ModelKind::Classification }
    }

    /// Whether its two labels are yes and no, so that the difference of their logits ranks documents.
    pub fn answers_yes_or_no(&self) -> bool {
        self.pair_prompt.is_some() && self.labels == reranker::LABELS
    }

    pub fn task(&self) -> Task {
        if self.labels.is_empty() { Task::Embed } else { Task::Classify { labels: self.labels.len() } }
    }

    /// The tensors of the dense modules, which are in folders of their own.
    pub fn dense_tensors(&self, folder: &ModelFolder) -> Result<Tensors> {
        let mut tensors = Tensors::new();
        for DenseModule { path, .. } in &self.dense_modules {
            for (name, tensor) in folder.subfolder_tensors(path)? {
                tensors.insert(format!("{path}.{name}"), tensor);
            }
        }
        Ok(tensors)
    }

    /// Appends the dense modules to the model's head, and records the length of the vector that results.
    pub fn load_dense_modules(&mut self, model: &mut LanguageModel, root: &Weights) -> Result<()> {
        let mut size = match self.task() {
            Task::Classify { labels } => labels,
            Task::Embed | Task::Generate => model.hidden_size * self.poolings.len(),
        };
        for DenseModule { path, activation } in &self.dense_modules {
            let weights = root.at(path);
            let output_size = weights.rows_of("linear.weight")?;
            let layer = weights.linear("linear", size, output_size)?;
            model.head = std::mem::take(&mut model.head).then(layer, *activation);
            size = output_size;
        }
        self.output_size = size;
        Ok(())
    }
}

/// Whether a cross-encoder's scores are its logits. Versions of sentence-transformers save that in different places.
fn has_identity_activation(folder: &ModelFolder, config: &Value) -> Result<bool> {
    let sentence_config = folder.read_json("config_sentence_transformers.json")?;
    let activation_places = [
        &sentence_config["activation_fn"],
        &config["sentence_transformers"]["activation_fn"],
        &config["sbert_ce_default_activation_function"],
    ];
    let activation = activation_places.into_iter().find_map(Value::as_str);
    Ok(activation.is_some_and(|name| name.ends_with("Identity")))
}

/// The class of an entry of `modules.json`, without its package.
pub(crate) fn module_type(module: &Value) -> &str {
    class_name(&module["type"]).unwrap_or_default()
}

fn class_name(python_path: &Value) -> Option<&str> {
    python_path.as_str()?.rsplit('.').next()
}

/// A label that has no name gets transformers' default one.
fn label_names<'a>(count: usize, name_of: impl Fn(usize) -> &'a Value) -> Vec<String> {
    (0..count)
        .map(|index| name_of(index).as_str().map_or_else(|| format!("LABEL_{index}"), String::from))
        .collect()
}

/// Reads the config of the `Pooling` module at `path`.
fn parse_poolings(config: &Value, path: &str) -> Result<Vec<PoolingType>> {
    let by_name =
        |name: &Value| POOLING_NAMES.iter().find(|(_, mode, _)| name == mode).map(|&(pooling, ..)| pooling);
    let poolings: Option<Vec<_>> = match &config["pooling_mode"] {
        Value::Null => {
            let switched_on = POOLING_NAMES.iter().filter(|(_, _, switch)| config[switch] == true);
            Some(switched_on.map(|&(pooling, ..)| pooling).collect())
        }
        Value::Array(names) => names.iter().map(by_name).collect(),
        name => by_name(name).map(|pooling| vec![pooling]),
    };
    match poolings {
        Some(poolings) if (1..=POOLING_NAMES.len()).contains(&poolings.len()) => Ok(poolings),
        _ => Err(Error::InvalidModel(format!("{path}/config.json is missing, or names no known pooling"))),
    }
}

/// Reads the config of a `Dense` module.
fn dense_activation(config: &Value) -> Result<Option<Activation>> {
    if config["use_residual"] == true {
        return Err(Error::Unsupported("a Dense module with `use_residual` is not supported".into()));
    }
    match class_name(&config["activation_function"]).unwrap_or("Tanh") {
        "Identity" => Ok(None),
        "Tanh" => Ok(Some(Activation::Tanh)),
        "ReLU" => Ok(Some(Activation::Relu)),
        "GELU" => Ok(Some(Activation::Gelu)),
        "SiLU" => Ok(Some(Activation::Silu)),
        other => Err(Error::Unsupported(format!("the activation `{other}` is not supported"))),
    }
}
