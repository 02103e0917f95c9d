//! The description of one load option: its names, its help, and how a value reaches the builder.

use hanzo_engine_core::{Error, ModelKind, Result};
use serde_json::Value;

use super::{EngineConfig, OPTION_GROUPS};
use crate::ModelBuilder;

/// The options of one topic.
pub struct OptionGroup {
    /// The heading in `--help` and in the docs.
    pub title: &'static str,
    /// Its options.
    pub options: &'static [LoadOption],
}

/// One option, as the command line, the TOML file, Python and the docs know it.
pub struct LoadOption {
    /// The name in the library's errors.
    pub name: &'static str,
    /// The builder's method.
    pub method: &'static str,
    /// A sentence or two, with no full stop at the end.
    pub help: &'static str,
    /// What happens without it, if that needs saying.
    pub default: Option<&'static str>,
    /// The command line's name for it, if it has one.
    pub flag: Option<Flag>,
    /// Its key in a model's TOML table, and in a request to load a model.
    pub toml_key: Option<&'static str>,
    /// Its keyword in Python.
    pub python_keyword: &'static str,
    /// Its annotation in Python, where [`value`](Self::value) does not imply the right one.
    pub python_type: Option<&'static str>,
    /// What it takes, and what is done with that.
    pub value: ValueKind,
    /// The models that have a use for it. The others refuse it.
    pub used_by: UsedBy,
    /// Whether a config has it at a value that those others must refuse.
    pub(super) is_set: fn(&EngineConfig) -> bool,
}

/// A flag of the command line.
#[derive(Clone, Copy)]
pub struct Flag {
    /// With its two dashes.
    pub name: &'static str,
    /// What stands for its value in `--help`.
    pub value_name: &'static str,
    /// Another name, with no dashes.
    pub alias: Option<&'static str>,
    /// The commands that take it.
    pub commands: Commands,
}

/// Which commands take a flag.
#[derive(Clone, Copy, PartialEq)]
pub enum Commands {
    /// All that name a model.
    All,
    /// Those that name a model's file with `-f`.
    WithFile,
    /// Those that read the weights, whether to run them or to write them to a file.
    ReadingWeights,
    /// Those that run the model.
    Running,
    /// Those that chat.
    Chatting,
    /// The server alone.
    Serving,
}

/// Passes a value to a builder.
type Setter<T> = fn(ModelBuilder, T) -> ModelBuilder;
/// Passes a value to a builder, after parsing it or reading the file that it names.
type TrySetter<T> = fn(ModelBuilder, &T) -> Result<ModelBuilder>;

/// The kinds of value that options take. Each holds the function that passes one to a builder.
#[derive(Clone, Copy)]
pub enum ValueKind {
    /// Any text.
    Text(Setter<String>),
    /// Text with a syntax of its own, such as one of a few names.
    Parsed(TrySetter<str>),
    /// Text that may be a path, or may be something else, such as a Hub id.
    PathOrName(Setter<String>),
    /// The path of a file that is read at once.
    File(TrySetter<str>),
    /// The path of a file or a folder that is written, and need not exist.
    OutputPath(Setter<String>),
    /// One or more values that may each be a path.
    Paths(Setter<Vec<String>>),
    /// Names, each with a value that may be a path.
    NamedPaths(Setter<Vec<(String, String)>>),
    /// On or off. Its flag takes no value.
    Switch(Setter<bool>),
    /// A whole number that is not negative.
    Count(Setter<usize>),
    /// A whole number.
    Integer(Setter<i64>),
    /// Any number.
    Number(Setter<f64>),
    /// A number of bytes, or text such as `512MiB`.
    Bytes(Setter<u64>),
    /// A value that has several forms, which its function tells apart.
    Custom(TrySetter<Value>),
}

/// The models that have a use for an option.
#[derive(Clone, Copy, PartialEq)]
pub enum UsedBy {
    /// Every kind.
    All,
    /// Those that have a scheduler: all but the pipelines.
    LanguageModels,
    /// Those, and any pipeline from a GGUF file.
    LanguageModelsAndGguf,
    /// Those, and transcribers.
    LanguageModelsAndTranscribers,
    /// Those that continue text.
    Generators,
    /// One kind alone.
    Only(ModelKind),
}

impl UsedBy {
    pub(super) fn includes(self, kind: ModelKind, is_gguf: bool) -> bool {
        match self {
            Self::All => true,
            Self::LanguageModels => !kind.is_pipeline(),
            Self::LanguageModelsAndGguf => !kind.is_pipeline() || is_gguf,
            Self::LanguageModelsAndTranscribers => !kind.is_pipeline() || kind.transcribes(),
            Self::Generators => kind.generates(),
            Self::Only(only) => kind == only,
        }
    }
}

impl LoadOption {
    /// An option that has `name` in TOML and in Python, has no flag, and suits every kind of model.
    pub(super) const fn new(
        name: &'static str,
        method: &'static str,
        value: ValueKind,
        help: &'static str,
    ) -> Self {
        Self {
            name,
            method,
            help,
            default: None,
            flag: None,
            toml_key: Some(name),
            python_keyword: name,
            python_type: None,
            value,
            used_by: UsedBy::All,
            is_set: |_| false,
        }
    }

    pub(super) const fn default(self, default: &'static str) -> Self {
        Self { default: Some(default), ..self }
    }

    pub(super) const fn flag(self, name: &'static str, value_name: &'static str, commands: Commands) -> Self {
        Self { flag: Some(Flag { name, value_name, alias: None, commands }), ..self }
    }

    pub(super) const fn flag_alias(mut self, alias: &'static str) -> Self {
        if let Some(flag) = &mut self.flag {
            flag.alias = Some(alias);
        }
        self
    }

    pub(super) const fn toml(self, key: &'static str) -> Self {
        Self { toml_key: Some(key), ..self }
    }

    /// Keeps it out of config files, and so out of requests to load a model.
    pub(super) const fn no_toml(self) -> Self {
        Self { toml_key: None, ..self }
    }

    pub(super) const fn python(self, keyword: &'static str) -> Self {
        Self { python_keyword: keyword, ..self }
    }

    pub(super) const fn python_type(self, annotation: &'static str) -> Self {
        Self { python_type: Some(annotation), ..self }
    }

    /// Has the models outside `used_by` refuse a config of which `is_set` holds.
    pub(super) const fn only_for(self, used_by: UsedBy, is_set: fn(&EngineConfig) -> bool) -> Self {
        Self { used_by, is_set, ..self }
    }

    /// Every option.
    pub fn all() -> impl Iterator<Item = &'static Self> {
        OPTION_GROUPS.iter().flat_map(|group| group.options)
    }
}

/// Whose names for the options a user knows.
#[derive(Clone, Copy, Debug, Default)]
pub enum Spelling {
    /// The library's own.
    #[default]
    Rust,
    /// The command line's.
    Flag,
    /// Those of config files, and of requests to load a model.
    Toml,
    /// Python's keywords.
    Python,
}

impl Spelling {
    /// The option's name in this spelling, if it has one.
    pub fn name_of(self, option: &LoadOption) -> Option<&'static str> {
        match self {
            Self::Rust => Some(option.name),
            Self::Flag => option.flag.map(|flag| flag.name),
            Self::Toml => option.toml_key,
            Self::Python => Some(option.python_keyword),
        }
    }

    /// The option that has `name` in this spelling.
    pub fn find(self, name: &str) -> Option<&'static LoadOption> {
        LoadOption::all().find(|option| self.name_of(option) == Some(name))
    }

    /// Makes an error about an option name it as the user did.
    pub(crate) fn respell_name(self, mut error: Error) -> Error {
        if let Error::InvalidArgument { name, .. } = &mut error
            && let Some(spelt) = Self::Rust.find(name).and_then(|option| self.name_of(option))
        {
            *name = spelt;
        }
        error
    }

    /// Does the same for the other options that an error's reason mentions. The reason must quote no user's text.
    pub(super) fn respell_reason(self, mut error: Error) -> Error {
        if let Error::InvalidArgument { reason, .. } = &mut error {
            for option in LoadOption::all() {
                if let Some(spelt) = self.name_of(option) {
                    *reason = reason.replace(&format!("`{}`", option.name), &format!("`{spelt}`"));
                }
            }
        }
        error
    }
}
