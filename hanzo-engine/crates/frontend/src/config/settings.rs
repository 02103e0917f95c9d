//! Values for load options that arrive as data: from flags, from TOML, from a request or from Python.

use std::collections::BTreeMap;

use hanzo_engine_core::{Error, Result};
use serde_json::{Value, json};

use super::{LoadOption, Spelling, ValueKind};
use crate::{ModelBuilder, ModelInfo};

/// Values by the [name](LoadOption::name) of their option, and how the user spelt those names.
#[derive(Clone, Debug, Default)]
pub struct LoadSettings {
    spelling: Spelling,
    values: BTreeMap<&'static str, Value>,
}

impl LoadSettings {
    /// No values yet.
    pub fn new(spelling: Spelling) -> Self {
        Self { spelling, values: BTreeMap::new() }
    }

    /// The value of the option with this name, if it has one.
    pub fn get(&self, name: &str) -> Option<&Value> {
        self.values.get(name)
    }

    /// Gives the option with this name a value. Null takes its value away.
    pub fn set(&mut self, name: &'static str, value: impl Into<Value>) {
        debug_assert!(Spelling::Rust.find(name).is_some(), "there is no option `{name}`");
        match value.into() {
            Value::Null => self.values.remove(name),
            value => self.values.insert(name, value),
        };
    }

    /// Adds the values of `other`, which win over those that are here.
    pub fn extend(&mut self, other: &Self) {
        self.values.extend(other.values.clone());
    }

    /// Each option that has a value, with that value.
    pub fn iter(&self) -> impl Iterator<Item = (&'static LoadOption, &Value)> {
        LoadOption::all().filter_map(|option| Some((option, self.values.get(option.name)?)))
    }

    /// Shows `visit` each text that is, or may be, a path.
    pub fn visit_paths(&mut self, mut visit: impl FnMut(&LoadOption, &mut String)) {
        for option in LoadOption::all().filter(|option| option.value.holds_paths()) {
            let values: Vec<&mut Value> = match self.values.get_mut(option.name) {
                None => continue,
                Some(Value::Array(items)) => items.iter_mut().collect(),
                Some(Value::Object(named)) => named.values_mut().collect(),
                Some(single) => vec![single],
            };
            for value in values {
                if let Value::String(path) = value {
                    visit(option, path);
                }
            }
        }
    }

    /// The values that this model has a use for.
    #[must_use]
    pub fn used_by(&self, model: &ModelInfo) -> Self {
        let is_used = |option: &LoadOption| {
            model.kind.is_none_or(|kind| option.used_by.includes(kind, model.format == "gguf"))
        };
        let used = self.iter().filter(|(option, _)| is_used(option));
        Self {
            spelling: self.spelling,
            values: used.map(|(option, value)| (option.name, value.clone())).collect(),
        }
    }

    /// Passes the values to a builder, whose errors then name the options as the user did.
    pub fn apply(&self, mut builder: ModelBuilder) -> Result<ModelBuilder> {
        builder.config.spelling = self.spelling;
        for (option, value) in self.iter() {
            builder = option.apply(builder, value).map_err(|error| self.spelling.respell_name(error))?;
        }
        Ok(builder)
    }
}

impl ValueKind {
    /// Whether its texts are, or may be, paths.
    pub fn holds_paths(self) -> bool {
        matches!(
            self,
            Self::PathOrName(_) | Self::File(_) | Self::OutputPath(_) | Self::Paths(_) | Self::NamedPaths(_)
        )
    }

    /// Whether its flag may be given more than once, to make a list.
    pub fn is_list(self) -> bool {
        matches!(self, Self::Paths(_) | Self::NamedPaths(_))
    }
}

impl LoadOption {
    /// The value that a flag's text stands for. For a list, it is one item.
    pub fn parse_flag(&self, text: &str) -> Result<Value, String> {
        let value = match self.value {
            ValueKind::Count(_) | ValueKind::Integer(_) => {
                json!(text.parse::<i64>().map_err(|error| error.to_string())?)
            }
            ValueKind::Switch(_) => json!(text.parse::<bool>().map_err(|error| error.to_string())?),
            ValueKind::Number(_) => json!(text.parse::<f64>().map_err(|error| error.to_string())?),
            ValueKind::NamedPaths(_) => {
                let (name, path) = text.split_once('=').ok_or("it must be like sql=adapters/sql")?;
                return Ok(json!([name, path]));
            }
            _ => json!(text),
        };
        self.check(&value)?;
        Ok(value)
    }

    /// Says what is wrong with the form of a value, so that a parser can point to it. No file is read.
    pub fn check(&self, value: &Value) -> Result<(), String> {
        let checked = match self.value {
            ValueKind::File(_) => self.text(value).map(drop),
            _ => self.apply(ModelBuilder::new(""), value).map(drop),
        };
        checked.map_err(|error| match error {
            Error::InvalidArgument { reason, .. } => reason,
            other => other.to_string(),
        })
    }

    fn apply(&self, builder: ModelBuilder, value: &Value) -> Result<ModelBuilder> {
        Ok(match self.value {
            ValueKind::Text(set) | ValueKind::PathOrName(set) | ValueKind::OutputPath(set) => {
                set(builder, self.text(value)?)
            }
            ValueKind::File(set) => set(builder, &self.text(value)?)?,
            ValueKind::Parsed(set) => set(builder, &self.text_or_number(value)?)?,
            ValueKind::Paths(set) => set(builder, self.texts(value)?),
            ValueKind::NamedPaths(set) => set(builder, self.named_texts(value)?),
            ValueKind::Switch(set) => {
                set(builder, value.as_bool().ok_or_else(|| self.must_be("true or false"))?)
            }
            ValueKind::Count(set) => set(builder, self.count(value)?),
            ValueKind::Integer(set) => {
                set(builder, value.as_i64().ok_or_else(|| self.must_be("a whole number"))?)
            }
            ValueKind::Number(set) => set(builder, value.as_f64().ok_or_else(|| self.must_be("a number"))?),
            ValueKind::Bytes(set) => set(builder, self.bytes(value)?),
            ValueKind::Custom(set) => set(builder, value)?,
        })
    }

    fn must_be(&self, form: &str) -> Error {
        Error::argument(self.name, format!("it must be {form}"))
    }

    fn text(&self, value: &Value) -> Result<String> {
        value.as_str().map(String::from).ok_or_else(|| self.must_be("a string"))
    }

    fn text_or_number(&self, value: &Value) -> Result<String> {
        if value.is_number() { Ok(value.to_string()) } else { self.text(value) }
    }

    fn texts(&self, value: &Value) -> Result<Vec<String>> {
        let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        let texts: Option<_> = items.iter().map(|item| item.as_str().map(String::from)).collect();
        texts.ok_or_else(|| self.must_be("a string, or a list of strings"))
    }

    /// Reads a table, or a list of pairs.
    fn named_texts(&self, value: &Value) -> Result<Vec<(String, String)>> {
        let pairs = match value {
            Value::Object(table) => {
                table.iter().map(|(name, text)| Some((name.clone(), text.as_str()?.into()))).collect()
            }
            other => serde_json::from_value(other.clone()).ok(),
        };
        pairs.ok_or_else(|| self.must_be("a table of strings"))
    }

    fn count(&self, value: &Value) -> Result<usize> {
        self.refuse_negative(value)?;
        value.as_u64().and_then(|count| count.try_into().ok()).ok_or_else(|| self.must_be("a whole number"))
    }

    fn bytes(&self, value: &Value) -> Result<u64> {
        self.refuse_negative(value)?;
        let text = self.text_or_number(value)?;
        match text.trim().parse::<bytesize::ByteSize>() {
            Ok(size) => Ok(size.0),
            Err(_) => {
                Err(Error::argument(self.name, format!("`{text}` is not a size such as 512MiB or 2GB")))
            }
        }
    }

    fn refuse_negative(&self, value: &Value) -> Result<()> {
        super::refuse_if(
            value.as_f64().is_some_and(|number| number < 0.0),
            self.name,
            "it must not be negative",
        )
    }
}
