//! What a checkpoint says of how a text becomes one vector: sentence-transformers' files, or a classifier's config.

use std::collections::BTreeMap;

use hanzo_engine_kernels::Activation;
use serde_json::Value;

use crate::format::gguf::Gguf;
use crate::format::{Checkpoint, Folder, Tensors};
use crate::models::config::is_bidirectional;
use crate::models::gguf::rows_of;
use crate::models::{Architecture, Task};
use crate::nn::{Mlp, Network};
use crate::weights::Weights;
use crate::{Error, ModelKind, Result};

const MAX_LABELS: usize = 1 << 20;

/// Each mode, with its name in sentence-transformers and the name of its switch in older files.
const POOLINGS: [(Pooling, &str, &str); 6] = [
    (Pooling::First, "cls", "cls_token"),
    (Pooling::Max, "max", "max_tokens"),
    (Pooling::Mean, "mean", "mean_tokens"),
    (Pooling::SumOverRoot, "mean_sqrt_len_tokens", "mean_sqrt_len_tokens"),
    (Pooling::WeightedMean, "weightedmean", "weightedmean_tokens"),
    (Pooling::Last, "lasttoken", "lasttoken"),
];

/// How the states of a text's tokens become one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Pooling {
    First,
    Max,
    Mean,
    SumOverRoot,
    /// Each token counts for one more than its position.
    WeightedMean,
    Last,
}

/// From a classifier's outputs to its scores.
#[derive(Clone, Copy, Default)]
pub(crate) enum Scoring {
    #[default]
    Raw,
    Sigmoid,
    Softmax,
}

#[derive(Default)]
pub(crate) struct Reading {
    /// Their results are joined end to end.
    pub poolings: Vec<Pooling>,
    pub skips_prompt: bool,
    pub normalizes: bool,
    pub lowercases: bool,
    pub prompts: BTreeMap<String, String>,
    pub default_prompt: Option<String>,
    /// Empty unless it is a classifier.
    pub labels: Vec<String>,
    pub scoring: Scoring,
    /// The length of what the model returns. It is known once the weights are loaded.
    pub outputs: usize,
    /// Whether it is an encoder whose GGUF file has a classifier without the dense layer that goes before it.
    pub(super) lacks_pooler: bool,
    pub(super) max_length: Option<usize>,
    /// The layers that follow the pooling, by the name of their folder.
    dense: Vec<(String, Option<Activation>)>,
}

impl Reading {
    /// `None` for a model that generates.
    pub(super) fn detect(
        checkpoint: &Checkpoint,
        config: &Value,
        architecture: &Architecture,
    ) -> Result<Option<Self>> {
        let is_encoder = architecture.is_encoder();
        let is_bidirectional = is_encoder || is_bidirectional(config);
        let usual = Self {
            poolings: vec![if is_bidirectional { Pooling::Mean } else { Pooling::Last }],
            normalizes: true,
            ..Self::default()
        };
        let own_token = vec![if is_encoder { Pooling::First } else { Pooling::Last }];
        let folder = match checkpoint {
            Checkpoint::Gguf(file) => return usual.of_gguf(file, is_bidirectional, own_token),
            Checkpoint::Folder(folder) => folder,
        };
        let (class, modules) =
            (config["architectures"][0].as_str().unwrap_or_default(), folder.json_list("modules.json")?);
        let reading = if class.ends_with("ForSequenceClassification") {
            Self {
                poolings: own_token,
                ..Self::classifier(config, &folder.json("config_sentence_transformers.json")?)?
            }
        } else if modules.iter().any(|module| module_type(module) == "Pooling") {
            Self::of_modules(folder, &modules)?
        } else if is_bidirectional || class.ends_with("Model") {
            usual
        } else {
            return Ok(None);
        };
        let (own, tokenizer) =
            (folder.json("sentence_bert_config.json")?, folder.json("tokenizer_config.json")?);
        let max_length = own["max_seq_length"].as_u64().or(tokenizer["model_max_length"].as_u64());
        Ok(Some(Self {
            max_length: max_length.map(|len| len as usize),
            lowercases: own["do_lower_case"] == true,
            ..reading
        }))
    }

    fn of_gguf(self, file: &Gguf, is_bidirectional: bool, own_token: Vec<Pooling>) -> Result<Option<Self>> {
        if let Some(count) = rows_of(file, "cls.output.weight") {
            let names = file.setting("classifier.output_labels").map_or(Value::Null, |names| names.to_json());
            let labels = labels(count.min(MAX_LABELS), |index| &names[index]);
            let scoring = if count == 1 { Scoring::Sigmoid } else { Scoring::Softmax };
            let lacks_pooler = own_token == [Pooling::First] && !file.tensors.contains_key("cls.weight");
            return Ok(Some(Self { poolings: own_token, labels, scoring, lacks_pooler, ..Self::default() }));
        }
        let poolings = match file.setting("pooling_type").and_then(|number| number.as_usize()) {
            Some(1) => vec![Pooling::Mean],
            Some(2) => vec![Pooling::First],
            Some(3) => vec![Pooling::Last],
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
            (1, _) if is_raw => Scoring::Raw,
            (_, Some("regression")) => Scoring::Raw,
            (1, _) | (_, Some("multi_label_classification")) => Scoring::Sigmoid,
            _ => Scoring::Softmax,
        };
        Ok(Self {
            labels: labels(count, |index| &config["id2label"][index.to_string()]),
            scoring,
            ..Self::default()
        })
    }

    fn of_modules(folder: &Folder, modules: &[Value]) -> Result<Self> {
        let own = folder.json("config_sentence_transformers.json")?;
        let prompts = own["prompts"].as_object().into_iter().flatten();
        let mut reading = Self {
            prompts: prompts.filter_map(|(name, text)| Some((name.clone(), text.as_str()?.into()))).collect(),
            default_prompt: own["default_prompt_name"].as_str().map(String::from),
            ..Self::default()
        };
        for module in modules {
            let path = module["path"].as_str().unwrap_or_default();
            let settings = || folder.json(&format!("{path}/config.json"));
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

    pub(super) fn task(&self) -> Task {
        if self.labels.is_empty() { Task::Embed } else { Task::Classify { labels: self.labels.len() } }
    }

    /// The weights that are in folders of their own.
    pub(super) fn dense_tensors(&self, folder: &Folder) -> Result<Tensors> {
        let mut tensors = Tensors::new();
        for (path, _) in &self.dense {
            tensors.extend(
                folder.tensors_in(path)?.into_iter().map(|(name, tensor)| (format!("{path}.{name}"), tensor)),
            );
        }
        Ok(tensors)
    }

    /// Gives an embedder its dense layers.
    pub(super) fn complete(&mut self, network: &mut Network, root: &Weights) -> Result<()> {
        self.outputs =
            if self.labels.is_empty() { network.width * self.poolings.len() } else { self.labels.len() };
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

fn poolings(settings: &Value, path: &str) -> Result<Vec<Pooling>> {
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
