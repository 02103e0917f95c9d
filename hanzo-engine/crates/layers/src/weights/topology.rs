//! Topologies: rules that give a quantization or a device to ranges of layers, or to tensors that match a pattern.

use std::ops::Range;
use std::path::Path;
use std::str::FromStr;

use hanzo_engine_core::{Device, Error, Result};
use hanzo_engine_formats::Tensors;
use hanzo_engine_formats::file::read_text;
use regex_automata::meta::Regex;
use serde::Deserialize;

use super::Isq;
use super::names::decoder_layer_count;

const VERSION: u32 = 1;
const MAX_BYTES: usize = 1 << 20;
/// The YAML parser is very slow on deeply nested brackets, so their number is limited before it runs.
const MAX_YAML_BRACKETS: usize = 4096;

/// Says how each part of a model is quantized, and where it runs. It is read from TOML or from mistral.rs's YAML.
///
/// ```
/// # use hanzo_engine_layers::weights as hanzo_engine;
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
/// # Ok::<(), hanzo_engine_core::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Topology {
    /// Where several rules apply, the last one wins.
    rules: Vec<Rule>,
}

/// A setting that is `None` is left to the other rules.
#[derive(Clone, Debug)]
struct Rule {
    selector: Selector,
    quantization: Option<Quantization>,
    device: Option<Device>,
}

#[derive(Clone, Debug)]
enum Selector {
    All,
    Layers(Range<usize>),
    Names { pattern: String, regex: Regex },
}

/// The value of a rule's `isq` key.
#[derive(Clone, Copy, Debug)]
pub(super) enum Quantization {
    /// `isq = "none"`, which exempts the weights from any broader setting.
    Off,
    On(Isq),
}

impl Quantization {
    pub fn isq(self) -> Option<Isq> {
        match self {
            Self::Off => None,
            Self::On(isq) => Some(isq),
        }
    }
}

impl Topology {
    /// Reads a TOML or YAML file of up to 1 MiB.
    pub fn from_path(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        read_text(path)?.parse().map_err(|error| Error::file(path, error))
    }

    #[doc(hidden)]
    pub fn is_empty(&self) -> bool {
        self.rules.is_empty()
    }

    /// Whether any rule asks for quantization.
    #[doc(hidden)]
    pub fn quantizes(&self) -> bool {
        self.rules.iter().any(|rule| matches!(rule.quantization, Some(Quantization::On(_))))
    }

    /// Fails if a rule selects none of `tensors`, which means that it was written for another model.
    #[doc(hidden)]
    pub fn check(&self, tensors: &Tensors) -> Result<()> {
        let layer_count = decoder_layer_count(tensors);
        for rule in &self.rules {
            match &rule.selector {
                Selector::Layers(range) if range.start >= layer_count => {
                    let layer = range.start;
                    return Err(invalid(format!(
                        "it names layer {layer}, and the model's are below {layer_count}"
                    )));
                }
                Selector::Names { pattern, regex } if !tensors.keys().any(|name| regex.is_match(name)) => {
                    let example =
                        tensors.keys().find(|name| name.contains("_proj")).or(tensors.keys().next());
                    let example = example.map_or("", String::as_str);
                    return Err(invalid(format!(
                        "`{pattern}` matches no tensor; their names are like `{example}`"
                    )));
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// The device that a pattern gives to the tensor `name`.
    #[doc(hidden)]
    pub fn device_by_name(&self, name: &str) -> Option<Device> {
        self.rules_for_name(name).find_map(|rule| rule.device)
    }

    /// The device that a range gives to a decoder layer.
    #[doc(hidden)]
    pub fn device_by_layer(&self, layer: usize) -> Option<Device> {
        self.rules_for_layer(Some(layer)).find_map(|rule| rule.device)
    }

    pub(super) fn quantization_by_name(&self, name: &str) -> Option<Quantization> {
        self.rules_for_name(name).find_map(|rule| rule.quantization)
    }

    /// `layer` is `None` for a tensor outside the decoder layers, to which only the top-level `isq` applies.
    pub(super) fn quantization_by_layer(&self, layer: Option<usize>) -> Option<Quantization> {
        self.rules_for_layer(layer).find_map(|rule| rule.quantization)
    }

    /// The pattern rules that match `name`, last first.
    fn rules_for_name(&self, name: &str) -> impl Iterator<Item = &Rule> {
        self.rules.iter().rev().filter(move |rule| match &rule.selector {
            Selector::Names { regex, .. } => regex.is_match(name),
            Selector::All | Selector::Layers(_) => false,
        })
    }

    /// The rules without a pattern that cover `layer`, last first.
    fn rules_for_layer(&self, layer: Option<usize>) -> impl Iterator<Item = &Rule> {
        self.rules.iter().rev().filter(move |rule| match &rule.selector {
            Selector::All => true,
            Selector::Layers(range) => layer.is_some_and(|layer| range.contains(&layer)),
            Selector::Names { .. } => false,
        })
    }
}

impl FromStr for Topology {
    type Err = Error;

    /// Parses TOML or YAML, whichever the text is.
    fn from_str(text: &str) -> Result<Self> {
        if text.len() > MAX_BYTES {
            return Err(invalid("it is over the limit of 1 MiB"));
        }
        let rules = if is_toml(text) { parse_toml(text)? } else { parse_yaml(text)? };
        if rules.iter().all(|rule| rule.quantization.is_none() && rule.device.is_none()) {
            return Err(invalid("it sets no `isq` and no `device`"));
        }
        Ok(Self { rules })
    }
}

/// TOML starts with a table header or with `key = value`. A YAML key can contain `=` too, but only inside a `/pattern/`.
fn is_toml(text: &str) -> bool {
    let mut lines = text.split(['\n', '\r']).map(str::trim);
    let Some(first_line) = lines.find(|line| !line.is_empty() && !line.starts_with('#')) else { return true };
    first_line.starts_with('[')
        || first_line.split_once('=').is_some_and(|(key, _)| !key.contains([':', '/']))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct TomlFile {
    #[serde(rename = "version")]
    _version: Option<u32>,
    isq: Option<TextOrNumber>,
    #[serde(default)]
    layers: Vec<RawRule>,
}

fn parse_toml(text: &str) -> Result<Vec<Rule>> {
    // The version is checked first, since a later version may have keys that this one would refuse.
    let table: toml::Table = text.parse().map_err(invalid)?;
    if let Some(version) = table.get("version").and_then(toml::Value::as_integer)
        && version > VERSION.into()
    {
        return Err(invalid(format!(
            "it has version {version}, and this release reads up to {VERSION}; upgrade hanzo-engine"
        )));
    }
    let file: TomlFile = toml::from_str(text).map_err(invalid)?;
    let mut rules = Vec::new();
    if let Some(isq) = file.isq {
        rules.push(Rule {
            selector: Selector::All,
            quantization: Some(parse_quantization(isq)?),
            device: None,
        });
    }
    for rule in file.layers {
        rules.push(rule.parse()?);
    }
    Ok(rules)
}

/// Parses a map whose keys are ranges (`0-8`) or patterns (`/regex/`), and whose values are settings.
fn parse_yaml(text: &str) -> Result<Vec<Rule>> {
    if text.matches(['[', '{']).count() > MAX_YAML_BRACKETS {
        return Err(invalid(format!("it has over {MAX_YAML_BRACKETS} brackets")));
    }
    let mut rules = Vec::new();
    for (key, settings) in serde_norway::from_str::<serde_norway::Mapping>(text).map_err(invalid)? {
        let key = serde_norway::from_value::<TextOrNumber>(key).map_err(invalid)?.into_text();
        let mut rule = serde_norway::from_value::<Option<RawRule>>(settings)
            .map_err(|error| invalid(format!("in `{key}`, {error}")))?
            .unwrap_or_default();
        match key.strip_prefix('/').and_then(|rest| rest.strip_suffix('/')) {
            Some(pattern) => rule.pattern = Some(pattern.into()),
            None => rule.range = Some(TextOrNumber::Text(key)),
        }
        rules.push(rule.parse()?);
    }
    // In this format, of two ranges that overlap, the one that ends later wins.
    rules.sort_by_key(|rule| if let Selector::Layers(range) = &rule.selector { range.end } else { 0 });
    Ok(rules)
}

/// A rule as it is written in a file.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct RawRule {
    range: Option<TextOrNumber>,
    pattern: Option<String>,
    isq: Option<TextOrNumber>,
    device: Option<String>,
}

impl RawRule {
    fn parse(self) -> Result<Rule> {
        let selector = match (self.range, self.pattern) {
            (Some(range), None) => Selector::Layers(parse_layer_range(&range.into_text())?),
            (None, Some(pattern)) => Selector::Names { regex: parse_regex(&pattern)?, pattern },
            _ => return Err(invalid("each entry needs either a `range` or a `pattern`")),
        };
        let device = self.device.as_deref().map(parse_device).transpose()?;
        let quantization = self.isq.map(parse_quantization).transpose()?;
        Ok(Rule { selector, quantization, device })
    }
}

/// Lets a number be written with or without quotes.
#[derive(Deserialize)]
#[serde(untagged, expecting = "a text or a whole number")]
enum TextOrNumber {
    Number(u64),
    Text(String),
}

impl TextOrNumber {
    fn into_text(self) -> String {
        match self {
            Self::Number(number) => number.to_string(),
            Self::Text(text) => text,
        }
    }
}

/// Parses one layer, or a range `start-end` that excludes its end.
fn parse_layer_range(text: &str) -> Result<Range<usize>> {
    let number = |digits: &str| digits.trim().parse::<u32>().ok().map(|number| number as usize);
    let range = match text.split_once('-') {
        Some((start, end)) => number(start).zip(number(end)).map(|(start, end)| start..end),
        None => number(text).map(|layer| layer..layer + 1),
    };
    range.filter(|range| !range.is_empty()).ok_or_else(|| {
        invalid(format!("`{text}` is not a layer, or a range like `0-8` whose end is left out"))
    })
}

fn parse_regex(pattern: &str) -> Result<Regex> {
    Regex::new(pattern).map_err(|error| {
        let reason = error.syntax_error().map_or(error.to_string(), ToString::to_string);
        invalid(format!("`{pattern}` is not a regular expression: {reason}"))
    })
}

/// Accepts both `cuda:0` and mistral.rs's `cuda[0]`.
fn parse_device(name: &str) -> Result<Device> {
    match name.replace('[', ":").replace(']', "").parse()? {
        Device::Auto => Err(invalid("a device must be named, and not `auto`")),
        device => Ok(device),
    }
}

fn parse_quantization(value: TextOrNumber) -> Result<Quantization> {
    let text = value.into_text();
    if text.eq_ignore_ascii_case("none") { Ok(Quantization::Off) } else { text.parse().map(Quantization::On) }
}

fn invalid(reason: impl std::fmt::Display) -> Error {
    Error::argument("topology", reason.to_string().trim_end())
}
