//! A quantization and a device for each range of layers or pattern of names.

use std::ops::Range;
use std::path::Path;
use std::str::FromStr;

use hanzo_engine_core::{Device, Error, Result};
use hanzo_engine_formats::Tensors;
use hanzo_engine_formats::file::read_text;
use regex_automata::meta::Regex;
use serde::Deserialize;

use super::Isq;

const VERSION: u32 = 1;
const MAX_BYTES: usize = 1 << 20;
/// The YAML parser takes long over brackets that are nested very deep.
const MAX_YAML_BRACKETS: usize = 4096;

/// Says how each part of a model is quantized, and where it runs. It is read from TOML or from mistral.rs's YAML.
///
/// ```
/// let topology: hanzo_engine::Topology = r#"
///     isq = "4"
///
///     [[layers]]
///     range = "0-4"
///     isq = "Q8_0"
///
///     [[layers]]
///     pattern = 'mlp\.experts'
///     device = "cpu"
/// "#.parse()?;
/// # Ok::<(), hanzo_engine::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Topology {
    /// A later one wins.
    rules: Vec<Rule>,
}

#[derive(Clone, Debug)]
struct Rule {
    selector: Selector,
    /// With an inner `None`, the weights are not quantized.
    isq: Option<Option<Isq>>,
    device: Option<Device>,
}

#[derive(Clone, Debug)]
enum Selector {
    All,
    Layers(Range<usize>),
    Names(String, Regex),
}

/// Numbers may be written with or without quotes.
#[derive(Deserialize)]
#[serde(untagged, expecting = "a text or a whole number")]
enum Word {
    Number(u64),
    Text(String),
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    range: Option<Word>,
    pattern: Option<String>,
    isq: Option<Word>,
    device: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Toml {
    #[serde(rename = "version")]
    _version: Option<u32>,
    isq: Option<Word>,
    #[serde(default)]
    layers: Vec<Entry>,
}

fn invalid(reason: impl std::fmt::Display) -> Error {
    Error::argument("topology", reason.to_string().trim_end())
}

impl Word {
    fn text(self) -> String {
        match self {
            Self::Number(number) => number.to_string(),
            Self::Text(text) => text,
        }
    }
}

impl Entry {
    fn rule(self) -> Result<Rule> {
        let selector = match (self.range, self.pattern) {
            (Some(range), None) => Selector::Layers(layers(&range.text())?),
            (None, Some(pattern)) => {
                let names = Regex::new(&pattern).map_err(|error| {
                    invalid(format!(
                        "`{pattern}` is not a regular expression: {}",
                        error.syntax_error().map_or(error.to_string(), ToString::to_string)
                    ))
                })?;
                Selector::Names(pattern, names)
            }
            _ => return Err(invalid("each entry needs either a `range` or a `pattern`")),
        };
        let device = self.device.map(|name| name.replace('[', ":").replace(']', "").parse()).transpose()?;
        if device == Some(Device::Auto) {
            return Err(invalid("a device must be named, and not `auto`"));
        }
        Ok(Rule { selector, isq: self.isq.map(isq).transpose()?, device })
    }
}

fn isq(word: Word) -> Result<Option<Isq>> {
    Some(word.text()).filter(|text| !text.eq_ignore_ascii_case("none")).map(|text| text.parse()).transpose()
}

fn layers(text: &str) -> Result<Range<usize>> {
    let number = |digits: &str| digits.trim().parse::<u32>().ok().map(|number| number as usize);
    let range = match text.split_once('-') {
        Some((start, end)) => number(start).zip(number(end)).map(|(start, end)| start..end),
        None => number(text).map(|layer| layer..layer + 1),
    };
    range.filter(|range| !range.is_empty()).ok_or_else(|| {
        invalid(format!("`{text}` is not a layer, or a range like `0-8` whose end is left out"))
    })
}

impl FromStr for Topology {
    type Err = Error;

    /// Reads either form.
    fn from_str(text: &str) -> Result<Self> {
        if text.len() > MAX_BYTES {
            return Err(invalid("it is over the limit of 1 MiB"));
        }
        let first = text
            .split(['\n', '\r'])
            .map(str::trim)
            .find(|line| !line.is_empty() && !line.starts_with('#'))
            .unwrap_or("[");
        let is_toml =
            first.starts_with('[') || first.split_once('=').is_some_and(|(key, _)| !key.contains([':', '/']));
        let rules = if is_toml { from_toml(text)? } else { from_yaml(text)? };
        if rules.iter().all(|rule| rule.isq.is_none() && rule.device.is_none()) {
            return Err(invalid("it sets no `isq` and no `device`"));
        }
        Ok(Self { rules })
    }
}

fn from_toml(text: &str) -> Result<Vec<Rule>> {
    let version =
        text.parse::<toml::Table>().map_err(invalid)?.get("version").and_then(toml::Value::as_integer);
    if let Some(version) = version.filter(|&version| version > VERSION.into()) {
        return Err(invalid(format!(
            "it has version {version}, and this release reads up to {VERSION}; upgrade hanzo-engine"
        )));
    }
    let file: Toml = toml::from_str(text).map_err(invalid)?;
    let all = file.isq.map(|word| Ok(Rule { selector: Selector::All, isq: Some(isq(word)?), device: None }));
    all.into_iter().chain(file.layers.into_iter().map(Entry::rule)).collect()
}

/// Of ranges that overlap, the one that ends later wins.
fn from_yaml(text: &str) -> Result<Vec<Rule>> {
    if text.matches(['[', '{']).count() > MAX_YAML_BRACKETS {
        return Err(invalid(format!("it has over {MAX_YAML_BRACKETS} brackets")));
    }
    let rule = |(selector, settings)| {
        let selector = serde_norway::from_value::<Word>(selector).map_err(invalid)?.text();
        let entry = serde_norway::from_value::<Option<Entry>>(settings)
            .map_err(|error| invalid(format!("in `{selector}`, {error}")))?
            .unwrap_or_default();
        match selector.strip_prefix('/').and_then(|rest| rest.strip_suffix('/')) {
            Some(pattern) => Entry { pattern: Some(pattern.into()), ..entry }.rule(),
            None => Entry { range: Some(Word::Text(selector)), ..entry }.rule(),
        }
    };
    let mut rules = serde_norway::from_str::<serde_norway::Mapping>(text)
        .map_err(invalid)?
        .into_iter()
        .map(rule)
        .collect::<Result<Vec<_>>>()?;
    rules.sort_by_key(|rule| if let Selector::Layers(range) = &rule.selector { range.end } else { 0 });
    Ok(rules)
}

impl Topology {
    #[doc(hidden)]
    pub fn is_empty(&self) -> bool {
        self.rules.is_empty()
    }

    /// Reads a file of either form, of up to 1 MiB.
    pub fn from_path(path: impl AsRef<Path>) -> Result<Self> {
        read_text(path.as_ref())?.parse().map_err(|error| Error::file(path.as_ref(), error))
    }

    /// A rule that selects nothing was written for another model.
    #[doc(hidden)]
    pub fn check(&self, tensors: &Tensors) -> Result<()> {
        let count =
            tensors.keys().filter_map(|name| super::names::text_layer(name)).max().map_or(0, |last| last + 1);
        self.rules.iter().try_for_each(|rule| match &rule.selector {
            Selector::Layers(range) if range.start >= count => {
                Err(invalid(format!("it names layer {}, and the model's are below {count}", range.start)))
            }
            Selector::Names(pattern, names) if !tensors.keys().any(|name| names.is_match(name)) => {
                let example = tensors.keys().find(|name| name.contains("_proj")).or(tensors.keys().next());
                Err(invalid(format!(
                    "`{pattern}` matches no tensor; their names are like `{}`",
                    example.map_or("", |name| name)
                )))
            }
            _ => Ok(()),
        })
    }

    #[doc(hidden)]
    pub fn quantizes(&self) -> bool {
        self.rules.iter().any(|rule| rule.isq.flatten().is_some())
    }

    fn by_name(&self, name: &str) -> impl Iterator<Item = &Rule> {
        self.rules
            .iter()
            .rev()
            .filter(move |rule| matches!(&rule.selector, Selector::Names(_, names) if names.is_match(name)))
    }

    fn by_layer(&self, layer: Option<usize>) -> impl Iterator<Item = &Rule> {
        self.rules.iter().rev().filter(move |rule| match &rule.selector {
            Selector::All => true,
            Selector::Layers(range) => layer.is_some_and(|layer| range.contains(&layer)),
            Selector::Names(..) => false,
        })
    }

    pub(super) fn isq_by_name(&self, name: &str) -> Option<Option<Isq>> {
        self.by_name(name).find_map(|rule| rule.isq)
    }

    pub(super) fn isq_by_layer(&self, layer: Option<usize>) -> Option<Option<Isq>> {
        self.by_layer(layer).find_map(|rule| rule.isq)
    }

    #[doc(hidden)]
    pub fn device_by_name(&self, name: &str) -> Option<Device> {
        self.by_name(name).find_map(|rule| rule.device)
    }

    #[doc(hidden)]
    pub fn device_by_layer(&self, layer: usize) -> Option<Device> {
        self.by_layer(Some(layer)).find_map(|rule| rule.device)
    }
}
