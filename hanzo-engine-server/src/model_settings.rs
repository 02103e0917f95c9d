//! A model to load, as a table of the config file and as the body of a request. Its keys are the library's load options.

use std::borrow::Cow;
use std::fmt;
use std::sync::LazyLock;

use hanzo_engine::ModelBuilder;
use hanzo_engine::config::{LoadOption, LoadSettings, Spelling, ValueKind};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::{self, DeserializeSeed, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value, json};

/// The options that name a folder to write in, which a client may not do.
pub(crate) const OPERATOR_ONLY: [&str; 2] = ["prefix_cache_dir", "prefix_cache_dir_size"];

/// Every key of a model's table.
static KEYS: LazyLock<Vec<&str>> = LazyLock::new(|| {
    let options = LoadOption::all().filter_map(|option| option.toml_key);
    ["model_id", "model", "name"].into_iter().chain(options).collect()
});

#[derive(Clone, Debug)]
pub(crate) struct ModelSettings {
    pub model_id: String,
    /// The name that requests use, if it is not `model_id`.
    pub name: Option<String>,
    pub options: LoadSettings,
}

impl ModelSettings {
    pub fn new(model_id: String, spelling: Spelling) -> Self {
        Self { model_id, name: None, options: LoadSettings::new(spelling) }
    }

    pub fn name(&self) -> &str {
        self.name.as_deref().unwrap_or(&self.model_id)
    }

    pub fn builder(&self) -> hanzo_engine::Result<ModelBuilder> {
        self.options.apply(ModelBuilder::new(&self.model_id))
    }

    /// Whether the option with this name, as the library spells it, has a value.
    pub fn has(&self, option: &str) -> bool {
        self.options.get(option).is_some()
    }

    /// The same settings, with this value for an option.
    pub fn with(&self, option: &'static str, value: impl Into<Value>) -> Self {
        let mut changed = self.clone();
        changed.options.set(option, value);
        changed
    }

    /// For timing on made-up prompts, whose output is too easy to predict: speculation is off unless it was asked for.
    pub fn for_timing(&self) -> Self {
        let uncached = self.with("prefix_cache_n", 0);
        let asks_for_speculation =
            ["speculative", "draft_model", "gamma"].iter().any(|option| self.has(option));
        if asks_for_speculation { uncached } else { uncached.with("speculative", "off") }
    }
}

impl<'de> Deserialize<'de> for ModelSettings {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(SettingsVisitor)
    }
}

struct SettingsVisitor;

impl<'de> Visitor<'de> for SettingsVisitor {
    type Value = ModelSettings;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a model's settings")
    }

    fn visit_map<Table: MapAccess<'de>>(self, mut table: Table) -> Result<ModelSettings, Table::Error> {
        let mut model_id = None;
        let mut name = None;
        let mut options = LoadSettings::new(Spelling::Toml);
        while let Some(Key(key)) = table.next_key()? {
            match Spelling::Toml.find(key) {
                Some(option) => options.set(option.name, table.next_value_seed(CheckedValue(option))?),
                None if key == "name" => name = table.next_value()?,
                None if model_id.is_some() => return Err(de::Error::duplicate_field("model_id")),
                None => model_id = Some(table.next_value()?),
            }
        }
        let model_id = model_id.ok_or_else(|| de::Error::missing_field("model_id"))?;
        Ok(ModelSettings { model_id, name, options })
    }
}

/// One of [`KEYS`]. Any other is refused as it is read, so that the error points to its line.
struct Key(&'static str);

impl<'de> Deserialize<'de> for Key {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let key = String::deserialize(deserializer)?;
        match KEYS.iter().find(|known| **known == key) {
            Some(known) => Ok(Self(known)),
            None => Err(de::Error::unknown_field(&key, &KEYS)),
        }
    }
}

/// Checks an option's value as it is read, so that the error points to its line.
struct CheckedValue(&'static LoadOption);

impl<'de> DeserializeSeed<'de> for CheckedValue {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        let value = Value::deserialize(deserializer)?;
        if !value.is_null() {
            self.0.check(&value).map_err(de::Error::custom)?;
        }
        Ok(value)
    }
}

impl JsonSchema for ModelSettings {
    fn schema_name() -> Cow<'static, str> {
        "ModelSettings".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        let mut properties = Map::new();
        let model_id =
            "A Hub id (`org/repo`, or `org/repo:Q4_K_M` for a GGUF), a folder, or a `.gguf` or `.uqff` file.";
        properties.insert("model_id".into(), json!({"type": "string", "description": model_id}));
        let name = "The name that requests use. By default it is `model_id`.";
        properties.insert("name".into(), json!({"type": "string", "description": name}));
        for option in LoadOption::all().filter(|option| !OPERATOR_ONLY.contains(&option.name)) {
            let Some(key) = option.toml_key else { continue };
            let mut schema = match option.value {
                ValueKind::Count(_) => json!({"type": "integer", "minimum": 0}),
                ValueKind::Integer(_) => json!({"type": "integer"}),
                ValueKind::Switch(_) => json!({"type": "boolean"}),
                ValueKind::Number(_) => json!({"type": "number"}),
                ValueKind::Paths(_) => json!({"type": ["string", "array"], "items": {"type": "string"}}),
                ValueKind::NamedPaths(_) => {
                    json!({"type": "object", "additionalProperties": {"type": "string"}})
                }
                _ => json!({"type": "string"}),
            };
            schema["description"] = format!("{}.", option.help).into();
            properties.insert(key.into(), schema);
        }
        json_schema!({
            "description": "A model to load.",
            "type": "object",
            "properties": properties,
            "required": ["model_id"],
            "additionalProperties": false,
        })
    }
}
