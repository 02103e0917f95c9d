//! What a checkpoint says of how a text becomes one vector: sentence-transformers' files, or a classifier's config.

use std::collections::BTreeMap;

use hanzo_engine_core::request::PoolingType;
use hanzo_engine_core::{Error, ModelKind, Result};
use hanzo_engine_cpu::Activation;
use hanzo_engine_formats::gguf::Gguf;
use hanzo_engine_formats::{Checkpoint, ModelFolder, Tensors};
use hanzo_engine_layers::weights::Weights;
use hanzo_engine_layers::{LanguageModel, Mlp};
use serde_json::Value;

use crate::config::is_bidirectional;
use crate::gguf::rows_of;
use crate::{Task, TextArchitecture};

const MAX_LABELS: usize = 1 << 20;

/// Each mode, with its name in sentence-transformers and the name of its switch in older files.
const POOLINGS: [(PoolingType, &str, &str); 6] = [
    (PoolingType::First, "cls", "cls_token"),
    (PoolingType::Max, "max", "max_tokens"),
    (PoolingType::Mean, "mean", "mean_tokens"),
    (PoolingType::SumOverRoot, "mean_sqrt_len_tokens", "mean_sqrt_len_tokens"),
    (PoolingType::WeightedMean, "weightedmean", "weightedmean_tokens"),
    (PoolingType::Last, "lasttoken", "lasttoken"),
];

/// From a classifier's outputs to its scores.
#[derive(Clone, Copy, Default)]
pub enum ScoreActivation {
    #[default]
    Raw,
    Sigmoid,
    Softmax,
}

#[derive(Default)]
pub struct PoolerConfig {
    /// Their results are joined end to end.
    pub poolings: Vec<PoolingType>,
    pub skips_prompt: bool,
    pub normalizes: bool,
    pub lowercases: bool,
    pub prompts: BTreeMap<String, String>,
    pub default_prompt: Option<String>,
    /// Empty unless it is a classifier.
    pub labels: Vec<String>,
    pub scoring: ScoreActivation,
    /// The length of what the model returns. It is known once the weights are loaded.
    pub outputs: usize,
    /// Whether it is an encoder whose GGUF file has a classifier without the dense layer that goes before it.
    pub lacks_pooler: bool,
    pub max_length: Option<usize>,
    /// The layers that follow the pooling, by the name of their folder.
    dense: Vec<(String, Option<Activation>)>,
}

impl PoolerConfig {
    /// `None` for a model that generates.
    pub fn detect(
        checkpoint: &Checkpoint,
        config: &Value,
        architecture: &TextArchitecture,
    ) -> Result<Option<Self>> {
        let is_encoder = architecture.capabilities.is_encoder;
        let is_bidirectional = is_encoder || is_bidirectional(config);
        let usual = Self {
            poolings: vec![if is_bidirectional { PoolingType::Mean } else { PoolingType::Last }],
            normalizes: true,
            ..Self::default()
        };
        let own_token = vec![if is_encoder { PoolingType::First } else { PoolingType::Last }];
        let folder = match checkpoint {
            Checkpoint::Gguf(file) => return usual.of_gguf(file, is_bidirectional, own_token),
            Checkpoint::Folder(folder) => folder,
        };
        let (class, modules) =
            (config["architectures"][0].as_str().unwrap_or_default(), folder.read_json_list("modules.json")?);
        let reading = if class.ends_with("ForSequenceClassification") {
            Self {
                poolings: own_token,
                ..Self::classifier(config, &folder.read_json("config_sentence_transformers.json")?)?
            }
        } else if modules.iter().any(|module| module_type(module) == "Pooling") {
            Self::of_modules(folder, &modules)?
        } else if is_bidirectional || class.ends_with("Model") {
            usual
        } else {
            return Ok(None);
        };
        let (own, tokenizer) =
            (folder.read_json("sentence_bert_config.json")?, folder.read_json("tokenizer_config.json")?);
        let max_length = own["max_seq_length"].as_u64().or(tokenizer["model_max_length"].as_u64());
        Ok(Some(Self {
            max_length: max_length.map(|len| len as usize),
            lowercases: own["do_lower_case"] == true,
            ..reading
        }))
    }

    fn of_gguf(
        self,
        file: &Gguf,
        is_bidirectional: bool,
        own_token: Vec<PoolingType>,
    ) -> Result<Option<Self>> {
        if let Some(count) = rows_of(file, "cls.output.weight") {
            let names =
                file.arch_value("classifier.output_labels").map_or(Value::Null, |names| names.to_json());
            let labels = labels(count.min(MAX_LABELS), |index| &names[index]);
            let scoring = if count == 1 { ScoreActivation::Sigmoid } else { ScoreActivation::Softmax };
            let lacks_pooler = own_token == [PoolingType::First] && !file.tensors.contains_key("cls.weight");
            return Ok(Some(Self { poolings: own_token, labels, scoring, lacks_pooler, ..Self::default() }));
        }
        let poolings = match file.arch_value("pooling_type").and_then(|number| number.as_usize()) {
            Some(1) => vec![PoolingType::Mean],
            Some(2) => vec![PoolingType::First],
            Some(3) => vec![PoolingType::Last],
            Some(0) | None if is_bidirectional => self.poolings,
            Some(0) | None => return Ok(None),
            Some(4) => {
                return Err(Error::Unsupported(
                    "its `pooling_type` says that it ranks, which is supported only with a tensor `cls.output.weight`".into(),
                ));
            }
            Some(other) => {
                return Err(Error::Unsupported(format!("its `pooling_type` of {other} is not supported")));
            }
        };
        let dense =
            [2, 3].into_iter().filter(|index| file.tensors.contains_key(&format!("dense_{index}.weight")));
        Ok(Some(Self {
            poolings,
            dense: dense.map(|index| (format!("{index}_Dense"), None)).collect(),
            ..self
        }))
    }

    fn classifier(config: &Value, own: &Value) -> Result<Self> {
        let count = config["id2label"]
            .as_object()
            .map(|names| names.len())
            .or(config["num_labels"].as_u64().map(|count| count as usize));
        let count = count.unwrap_or(2);
        if !(1..=MAX_LABELS).contains(&count) {
            return Err(Error::InvalidModel(format!("it has {count} labels")));
        }
        let named = [
            &own["activation_fn"],
            &config["sentence_transformers"]["activation_fn"],
            &config["sbert_ce_default_activation_function"],
        ];
        let is_raw = named.into_iter().find_map(Value::as_str).is_some_and(|name| name.ends_with("Identity"));
        let scoring = match (count, config["problem_type"].as_str()) {
            (1, _) if is_raw => ScoreActivation::Raw,
            (_, Some("regression")) => ScoreActivation::Raw,
            (1, _) | (_, Some("multi_label_classification")) => ScoreActivation::Sigmoid,
            _ => ScoreActivation::Softmax,
        };
        Ok(Self {
            labels: labels(count, |index| &config["id2label"][index.to_string()]),
            scoring,
            ..Self::default()
        })
    }

    fn of_modules(folder: &ModelFolder, modules: &[Value]) -> Result<Self> {
        let own = folder.read_json("config_sentence_transformers.json")?;
        let prompts = own["prompts"].as_object().into_iter().flatten();
        let mut reading = Self {
            prompts: prompts.filter_map(|(name, text)| Some((name.clone(), text.as_str()?.into()))).collect(),
            default_prompt: own["default_prompt_name"].as_str().map(String::from),
            ..Self::default()
        };
        for module in modules {
            let path = module["path"].as_str().unwrap_or_default();
            let settings = || folder.read_json(&format!("{path}/config.json"));
            match (module_type(module), !reading.poolings.is_empty() && !reading.normalizes) {
                ("Transformer" | "Dropout", _) => {}
                ("Pooling", false) => {
                    let settings = settings()?;
                    (reading.poolings, reading.skips_prompt) =
                        (poolings(&settings, path)?, settings["include_prompt"] == false);
                }
                ("Dense", true) => reading.dense.push((path.into(), dense_activation(&settings()?)?)),
                ("Normalize", true) => reading.normalizes = true,
                (other, _) => {
                    return Err(Error::Unsupported(format!(
                        "its `{other}` module is not supported there; a model can have Transformer, Pooling, Dense and Normalize, in that order"
                    )));
                }
            }
        }
        Ok(reading)
    }

    pub fn kind(&self) -> ModelKind {
        if self.labels.is_empty() { ModelKind::Embedding } else { ModelKind::Classification }
    }

    pub fn task(&self) -> Task {
        if self.labels.is_empty() { Task::Embed } else { Task::Classify { labels: self.labels.len() } }
    }

    /// The weights that are in folders of their own.
    pub fn dense_tensors(&self, folder: &ModelFolder) -> Result<Tensors> {
        let mut tensors = Tensors::new();
        for (path, _) in &self.dense {
            tensors.extend(
                folder
                    .subfolder_tensors(path)?
                    .into_iter()
                    .map(|(name, tensor)| (format!("{path}.{name}"), tensor)),
            );
        }
        Ok(tensors)
    }

    /// Gives an embedder its dense layers.
    pub fn complete(&mut self, network: &mut LanguageModel, root: &Weights) -> Result<()> {
        self.outputs = if self.labels.is_empty() {
            network.hidden_size * self.poolings.len()
        } else {
            self.labels.len()
        };
        for (path, activation) in &self.dense {
            let layer = root.at(path);
            let outputs = layer.rows_of("linear.weight")?;
            network.head = Mlp::then(
                std::mem::take(&mut network.head),
                layer.linear("linear", self.outputs, outputs)?,
                *activation,
            );
            self.outputs = outputs;
        }
        Ok(())
    }
}

fn module_type(module: &Value) -> &str {
    module["type"].as_str().and_then(|path| path.rsplit('.').next()).unwrap_or_default()
}

fn labels<'a>(count: usize, name: impl Fn(usize) -> &'a Value) -> Vec<String> {
    (0..count)
        .map(|index| name(index).as_str().map_or_else(|| format!("LABEL_{index}"), String::from))
        .collect()
}

fn poolings(settings: &Value, path: &str) -> Result<Vec<PoolingType>> {
    let named = |name: &Value| POOLINGS.iter().find(|(_, own, _)| name == own).map(|(pooling, ..)| *pooling);
    let switched = POOLINGS.iter().filter(|(.., switch)| settings[format!("pooling_mode_{switch}")] == true);
    let poolings: Option<Vec<_>> = match &settings["pooling_mode"] {
        Value::Null => Some(switched.map(|(pooling, ..)| *pooling).collect()),
        Value::Array(names) => names.iter().map(named).collect(),
        name => named(name).map(|pooling| vec![pooling]),
    };
    let unknown = || Error::InvalidModel(format!("{path}/config.json is missing, or names no known pooling"));
    poolings.filter(|poolings| (1..=POOLINGS.len()).contains(&poolings.len())).ok_or_else(unknown)
}

fn dense_activation(settings: &Value) -> Result<Option<Activation>> {
    if settings["use_residual"] == true {
        return Err(Error::Unsupported("a Dense module with `use_residual` is not supported".into()));
    }
    Ok(
        match settings["activation_function"]
            .as_str()
            .and_then(|path| path.rsplit('.').next())
            .unwrap_or("Tanh")
        {
            "Identity" => None,
            "Tanh" => Some(Activation::Tanh),
            "ReLU" => Some(Activation::Relu),
            "GELU" => Some(Activation::Gelu),
            "SiLU" => Some(Activation::Silu),
            other => return Err(Error::Unsupported(format!("the activation `{other}` is not supported"))),
        },
    )
}
