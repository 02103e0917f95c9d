//! Which model to load, and where its parts come from.

use std::path::PathBuf;

use hanzo_engine_core::{Error, ModelKind, Result};
use hanzo_engine_formats::{ModelLocator, TokenSource};
use hanzo_engine_text::checkpoint::TextOverrides;

use super::ValueKind::{Count, OutputPath, Parsed, PathOrName, Paths, Switch, Text};
use super::{Commands, EngineConfig, LoadOption, UsedBy, require_at_least};
use crate::Builder;
use crate::builder::expects::sealed::Expects;

#[derive(Clone, Debug, Default)]
pub(crate) struct SourceConfig {
    pub locator: ModelLocator,
    /// `None` takes any kind of model.
    pub expected_kind: Option<ModelKind>,
    pub mmproj: Option<String>,
    pub max_edge: Option<usize>,
    pub chat_template: Option<String>,
    pub tokenizer_json: Option<PathBuf>,
    pub tok_model_id: Option<String>,
    pub dac_model_id: Option<String>,
}

pub(super) const OPTIONS: &[LoadOption] = &[
    LoadOption::new("file", "with_gguf_files", Paths(|builder, files| builder.with_gguf_files(files.iter().map(|file| file.trim_start_matches("./")))),
        "A GGUF or UQFF file within the model's repository or folder")
        .flag("--file", "FILE", Commands::WithFile),
    LoadOption::new("from_uqff", "from_uqff", Paths(|builder, files| builder.from_uqff(files.into_iter().map(PathBuf::from).collect())),
        "A UQFF file: its path, or its name in the model's folder or repository")
        .no_toml(),
    LoadOption::new("revision", "with_hf_revision", Text(Builder::with_hf_revision), "A branch, tag or commit of the Hub repository")
        .default("main")
        .flag("--revision", "REVISION", Commands::All),
    LoadOption::new("token_source", "with_token_source", Parsed(|builder, text| Ok(builder.with_token_source(parse_token_source(text)?))),
        "Where the Hub token comes from: cache, literal:TOKEN, env:NAME or path:FILE")
        .default("cache")
        .no_toml(),
    LoadOption::new("hf_cache_path", "from_hf_cache_path", OutputPath(|builder, path| builder.from_hf_cache_path(path.into())), "The folder of downloaded models")
        .default("as HF_HUB_CACHE or HF_HOME says")
        .no_toml(),
    LoadOption::new("offline", "with_offline", Switch(Builder::with_offline), "Use only what has been downloaded, and never the network")
        .default("as HF_HUB_OFFLINE says")
        .flag("--offline", "", Commands::All),
    LoadOption::new("tokenizer_json", "with_tokenizer_json", PathOrName(Builder::with_tokenizer_json), "A tokenizer.json to use instead of the model's own")
        .flag("--tokenizer-json", "FILE", Commands::All)
        .only_for(UsedBy::LanguageModelsAndTranscribers, |config| config.source.tokenizer_json.is_some()),
    LoadOption::new("tok_model_id", "with_tok_model_id", PathOrName(Builder::with_tok_model_id),
        "A model to take the tokenizer and chat template from. For an image model in a GGUF file, it has all the other parts")
        .flag("--tok-model-id", "MODEL", Commands::Running)
        .only_for(UsedBy::LanguageModelsAndGguf, |config| config.source.tok_model_id.is_some()),
    LoadOption::new("chat_template", "with_chat_template", PathOrName(Builder::with_chat_template),
        "A Jinja file, Jinja text, or one of chatml, llama, mistral, vicuna, alpaca and zephyr")
        .default("the model's own")
        .flag("--chat-template", "TEMPLATE", Commands::Chatting)
        .only_for(UsedBy::Generators, |config| config.source.chat_template.is_some()),
    LoadOption::new("mmproj", "with_mmproj", PathOrName(Builder::with_mmproj), "The file that has a GGUF model's image encoder")
        .default("the mmproj file beside the model")
        .flag("--mmproj", "FILE", Commands::Running)
        .only_for(UsedBy::Only(ModelKind::Vision), |config| config.source.mmproj.is_some()),
    LoadOption::new("max_edge", "with_max_edge", Count(|builder, pixels| builder.with_max_edge(pixels.try_into().unwrap_or(u32::MAX))),
        "Scale images down until their longer side is about this many pixels")
        .default("as the model does")
        .flag("--max-edge", "PIXELS", Commands::Running)
        .only_for(UsedBy::Only(ModelKind::Vision), |config| config.source.max_edge.is_some()),
    LoadOption::new("dac_model_id", "with_dac_model_id", PathOrName(Builder::with_dac_model_id), "The codec of a model that speaks")
        .default("the one that its files name")
        .flag("--dac-model-id", "MODEL", Commands::Running)
        .only_for(UsedBy::Only(ModelKind::Speech), |config| config.source.dac_model_id.is_some()),
];

impl<Kind: Expects> Builder<Kind> {
    /// Names one GGUF file in the repository or folder, or the shards of one model.
    pub fn with_gguf_files(mut self, files: impl IntoIterator<Item = impl ToString>) -> Self {
        self.config.source.locator.files = files.into_iter().map(|file| file.to_string()).collect();
        self
    }

    /// Names a UQFF file by its path, or by its name in the model's folder or repository. Of shards, one is enough.
    pub fn from_uqff(mut self, files: Vec<PathBuf>) -> Self {
        let locator = &mut self.config.source.locator;
        match files.first().filter(|file| file.is_file()) {
            Some(file) => locator.model = file.display().to_string(),
            None => locator.files = files.iter().map(|file| file.display().to_string()).collect(),
        }
        self
    }

    /// Uses this branch, tag or commit of a Hub repository instead of `main`.
    pub fn with_hf_revision(mut self, revision: impl ToString) -> Self {
        self.config.source.locator.hub.revision = Some(revision.to_string());
        self
    }

    /// Says where the Hub token comes from.
    pub fn with_token_source(mut self, source: TokenSource) -> Self {
        self.config.source.locator.hub.token = source;
        self
    }

    /// Uses this folder as the Hub cache, instead of the one that `HF_HUB_CACHE` or `HF_HOME` gives.
    pub fn from_hf_cache_path(mut self, path: PathBuf) -> Self {
        self.config.source.locator.hub.cache = Some(path);
        self
    }

    /// With `true`, the model and all its parts come from folders or the cache, and the Hub is never asked.
    ///
    /// `HF_HUB_OFFLINE` does the same for the whole process, whatever is given here.
    pub fn with_offline(mut self, offline: bool) -> Self {
        self.config.source.locator.hub.offline = offline;
        self
    }

    /// Replaces the model's tokenizer with the `tokenizer.json` at this path.
    pub fn with_tokenizer_json(mut self, path: impl ToString) -> Self {
        self.config.source.tokenizer_json = Some(path.to_string().into());
        self
    }

    /// Takes the tokenizer, chat template and generation config from another model, such as a GGUF file's original.
    ///
    /// For FLUX's transformer in a GGUF file, it names the pipeline that has all the other parts.
    pub fn with_tok_model_id(mut self, model_id: impl ToString) -> Self {
        self.config.source.tok_model_id = Some(model_id.to_string());
        self
    }

    /// Replaces the model's chat template with Jinja text, a Jinja or JSON file, or one of `chatml`,
    /// `llama`, `mistral`, `vicuna`, `alpaca` and `zephyr`.
    pub fn with_chat_template(mut self, template: impl ToString) -> Self {
        self.config.source.chat_template = Some(template.to_string());
        self
    }

    /// Names the file that has a GGUF model's image encoder: one beside the model, or a path.
    ///
    /// By default it is the `mmproj` file beside the model that is named after it, or after no model.
    pub fn with_mmproj(mut self, file: impl ToString) -> Self {
        self.config.source.mmproj = Some(file.to_string());
        self
    }

    /// Scales images down until their longer side is about this many pixels, which makes fewer tokens.
    pub fn with_max_edge(mut self, pixels: u32) -> Self {
        self.config.source.max_edge = Some(pixels as usize);
        self
    }

    /// Names the codec of a model that speaks, instead of the one that its files name.
    pub fn with_dac_model_id(mut self, model_id: impl ToString) -> Self {
        self.config.source.dac_model_id = Some(model_id.to_string());
        self
    }
}

impl SourceConfig {
    pub fn text_overrides(&self) -> TextOverrides<'_> {
        TextOverrides {
            tokenizer_json: self.tokenizer_json.as_deref(),
            chat_template: self.chat_template.as_deref(),
        }
    }
}

impl EngineConfig {
    pub(super) fn validate_source(&self) -> Result<()> {
        require_at_least(1, "max_edge", self.source.max_edge)
    }
}

fn parse_token_source(text: &str) -> Result<TokenSource> {
    match text.split_once(':') {
        None if text == "cache" => Ok(TokenSource::CacheToken),
        Some(("literal", token)) => Ok(TokenSource::Literal(token.into())),
        Some(("env", name)) => Ok(TokenSource::EnvVar(name.into())),
        Some(("path", path)) => Ok(TokenSource::Path(path.into())),
        _ => Err(Error::argument(
            "token_source",
            "it must be `cache`, `literal:TOKEN`, `env:NAME` or `path:FILE`",
        )),
    }
}
