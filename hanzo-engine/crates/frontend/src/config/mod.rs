//! How a model is to be loaded.
//!
//! [`EngineConfig`] has a group of fields for each topic, and each group has one file. That file holds the fields, the
//! [`Builder`](crate::Builder) methods that set them, their validation, and a [`LoadOption`] for each. From those
//! come the command's flags, the keys of the TOML file, Python's keywords and the table in the docs. So a new option
//! touches its group's file and the code that reads it.

mod adapters;
mod cache;
mod devices;
mod option;
mod quantization;
mod scheduler;
mod settings;
mod source;
mod speculative;
mod tools;

use hanzo_engine_agent::ToolConfig;
use hanzo_engine_backend::Kernels;
use hanzo_engine_core::reporter::Reporter;
use hanzo_engine_core::{Error, ModelKind, Result};
pub use option::{Commands, Flag, LoadOption, OptionGroup, Spelling, UsedBy, ValueKind};
pub use settings::LoadSettings;
pub use speculative::Speculation;

pub(crate) use self::adapters::{AdapterConfig, DEFAULT_ADAPTER};
pub(crate) use self::cache::CacheConfig;
pub(crate) use self::devices::DeviceConfig;
pub(crate) use self::quantization::QuantizationConfig;
pub(crate) use self::scheduler::SchedulingConfig;
pub(crate) use self::source::SourceConfig;
pub(crate) use self::speculative::SpeculationConfig;

/// Every load option, by topic. Settings are applied in this order.
pub static OPTION_GROUPS: &[OptionGroup] = &[
    OptionGroup { title: "Model", options: source::OPTIONS },
    OptionGroup { title: "Weights", options: quantization::OPTIONS },
    OptionGroup { title: "Adapters", options: adapters::OPTIONS },
    OptionGroup { title: "Devices", options: devices::OPTIONS },
    OptionGroup { title: "Cache", options: cache::OPTIONS },
    OptionGroup { title: "Scheduling", options: scheduler::OPTIONS },
    OptionGroup { title: "Speculative decoding", options: speculative::OPTIONS },
    OptionGroup { title: "Tools", options: tools::OPTIONS },
];

/// All that a builder has been told.
#[derive(Clone, Debug, Default)]
pub struct EngineConfig {
    pub(crate) source: SourceConfig,
    pub(crate) quantization: QuantizationConfig,
    pub(crate) adapters: AdapterConfig,
    pub(crate) devices: DeviceConfig,
    pub(crate) cache: CacheConfig,
    pub(crate) scheduling: SchedulingConfig,
    pub(crate) speculation: SpeculationConfig,
    pub(crate) tools: ToolConfig,
    /// Where messages and download progress go.
    pub reporter: Reporter,
    /// How errors name the options.
    pub(crate) spelling: Spelling,
    /// What the engine's own tests change.
    pub overrides: Overrides,
}

/// Facts that the engine otherwise works out for itself. No option sets them.
#[derive(Clone, Debug, Default)]
pub struct Overrides {
    /// The CPU kernels, in the place of the best ones.
    pub kernels: Option<Kernels>,
    /// The memory that is free. The CPU ranks of one process each get a part of the machine's.
    pub available_memory: Option<u64>,
    /// Starts before the weights are repacked even if they are few, as in the tiny models of a test.
    pub repack_small_models_later: bool,
    /// The revision that keys the disk prefix cache, to read what an earlier release saved.
    pub numerics_revision: Option<u32>,
    /// Proposes draft tokens even where they do not pay, as in the tiny models of a test.
    pub ignore_speculation_cost: bool,
    /// Receives the logits that draft tokens are sampled from.
    pub drafter_observer: Option<std::sync::mpsc::Sender<hanzo_engine_runtime::DrafterOutput>>,
}

impl EngineConfig {
    /// Refuses values that are out of range, and options that contradict each other.
    pub(crate) fn validate(&self) -> Result<()> {
        let checks = [
            Self::validate_cluster,
            Self::validate_devices,
            Self::validate_quantization,
            Self::validate_adapters,
            Self::validate_cache,
            Self::validate_speculation,
            Self::validate_scheduling,
            Self::validate_source,
        ];
        checks.iter().try_for_each(|check| check(self)).map_err(|error| self.spelling.respell_reason(error))
    }

    /// Refuses a model of the wrong kind, and options that its kind has no use for.
    pub(crate) fn validate_for(&self, kind: ModelKind, is_gguf: bool) -> Result<()> {
        // The builder for speech takes any model that transcribes, even one that can also chat.
        let is_wanted_for_speech = |expected: ModelKind| expected.loaders() == ModelKind::Speech.loaders();
        if let Some(expected) = self.source.expected_kind
            && expected.loaders() != kind.loaders()
            && !(is_wanted_for_speech(expected) && kind.transcribes())
        {
            let mut remedy = format!("load it with {}", kind.loaders());
            if is_gguf
                && (expected == ModelKind::Vision || is_wanted_for_speech(expected))
                && kind == ModelKind::Text
            {
                remedy += ", or put its mmproj file beside it, or name that file (`--mmproj`, `with_mmproj`)";
            }
            return Err(Error::wrong_kind(kind, remedy));
        }
        let unused =
            LoadOption::all().find(|option| !option.used_by.includes(kind, is_gguf) && (option.is_set)(self));
        let unused_tools = (!self.tools.is_empty() && !kind.generates()).then_some("tools");
        match unused.map(|option| option.name).or(unused_tools) {
            Some(name) => Err(Error::argument(name, format!("{kind} models have no use for it"))),
            None => Ok(()),
        }
    }
}

/// Fails with `reason` against the option `name` if `is_wrong`.
fn refuse_if(is_wrong: bool, name: &'static str, reason: impl std::fmt::Display) -> Result<()> {
    if is_wrong { Err(Error::argument(name, reason)) } else { Ok(()) }
}

fn require_at_least(least: usize, name: &'static str, value: Option<usize>) -> Result<()> {
    refuse_if(value.is_some_and(|value| value < least), name, format_args!("it must be at least {least}"))
}
