//! Jinja chat templates, rendered with minijinja as transformers renders them with Jinja2.
//!
//! `python` adds the filters, functions and Python methods that published templates use, and `safe_strings`
//! their escaping. The templates in `builtin/` are for models that come without one.

mod python;
mod safe_strings;

use std::path::Path;
use std::sync::LazyLock;

use hanzo_engine_core::{Error, Result};
use hanzo_engine_formats::file::{read_json, read_text};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{AutoEscape, Environment};
use regex_automata::meta::Regex;
use serde::Deserialize;
use serde_json::{Map, Value};

/// The templates that a user can choose by name.
const BUILTIN: [(&str, &str); 6] = [
    ("chatml", include_str!("builtin/chatml.jinja")),
    ("llama", include_str!("builtin/llama.jinja")),
    ("mistral", include_str!("builtin/mistral.jinja")),
    ("vicuna", include_str!("builtin/vicuna.jinja")),
    ("alpaca", include_str!("builtin/alpaca.jinja")),
    ("zephyr", include_str!("builtin/zephyr.jinja")),
];
/// Llama 3 changed the format. A model that has this token gets its template under the name `llama`.
const LLAMA_3_TOKEN: &str = "<|start_header_id|>";
const LLAMA_3_TEMPLATE: &str = include_str!("builtin/llama3.jinja");
const TEMPLATE_NAME: &str = "template";
/// Templates come with models, so one that never ends must not hang its caller.
const MAX_INSTRUCTIONS: u64 = 50_000_000;

pub struct ChatTemplate {
    environment: Environment<'static>,
    source: String,
    is_builtin: bool,
}

impl ChatTemplate {
    pub fn new(source: &str) -> Result<Self> {
        let mut environment = Environment::new();
        environment.set_syntax(
            SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().map_err(template_error)?,
        );
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        environment.set_fuel(Some(MAX_INSTRUCTIONS));
        python::install(&mut environment);
        safe_strings::install(&mut environment);
        // Jinja reads every kind of line ending as a newline.
        let source = without_generation_tags(&source.replace("\r\n", "\n").replace('\r', "\n"));
        environment
            .add_template_owned(TEMPLATE_NAME, safe_strings::rewrite_sums(&source))
            .map_err(template_error)?;
        Ok(Self { environment, source, is_builtin: false })
    }

    /// Loads what a user gave: a built-in name, the template itself, or a Jinja or JSON file.
    pub(crate) fn from_user_choice(choice: &str, has_token: impl Fn(&str) -> bool) -> Result<Self> {
        if let Some(&(name, source)) = BUILTIN.iter().find(|(name, _)| name.eq_ignore_ascii_case(choice)) {
            let source = if name == "llama" && has_token(LLAMA_3_TOKEN) { LLAMA_3_TEMPLATE } else { source };
            return Ok(Self { is_builtin: true, ..Self::new(source)? });
        }
        let path = Path::new(choice);
        let source = if !path.is_file() {
            choice.to_owned()
        } else if path.extension().is_some_and(|extension| extension == "json") {
            source_in_config(&read_json(path)?)
                .ok_or_else(|| Error::file(path, "it has no `chat_template`"))?
        } else {
            read_text(path)?
        };
        if !source.contains("{{") && !source.contains("{%") {
            return Err(Error::Template(format!("`{choice}` is not one; give {}", describe_choices())));
        }
        Self::new(&source)
    }

    pub(crate) fn missing_error() -> Error {
        Error::Template(format!(
            "the model has none; complete raw text instead, or set one: {}",
            describe_choices()
        ))
    }

    pub(crate) fn source(&self) -> &str {
        &self.source
    }

    /// Built-in templates serve any model, so they leave the start token to its tokenizer.
    pub(crate) fn is_builtin(&self) -> bool {
        self.is_builtin
    }

    pub fn render(&self, variables: &Map<String, Value>) -> Result<String> {
        self.environment
            .get_template(TEMPLATE_NAME)
            .and_then(|template| template.render(Serde(variables)))
            .map_err(template_error)
    }
}

/// The template for a Mistral model that comes with only a `tekken.json`. `text` is that file's contents.
///
/// Each version of that tokenizer writes tools in its own way.
pub fn source_for_tekken(path: &Path, text: &str) -> Result<String> {
    #[derive(Deserialize)]
    struct File {
        config: Config,
    }
    #[derive(Deserialize)]
    struct Config {
        version: String,
    }

    let File { config } = serde_json::from_str(text).map_err(|error| Error::file(path, error))?;
    let Some(version) = config.version.strip_prefix('v').and_then(|digits| digits.parse::<u32>().ok()) else {
        return Err(Error::file(path, format!("its version, `{:.20}`, is not like `v13`", config.version)));
    };
    Ok(format!("{{%- set version = {version} -%}}{}", include_str!("builtin/tekken.jinja")))
}

/// The template in a tokenizer config, which may hold several by name.
pub(crate) fn source_in_config(config: &Value) -> Option<String> {
    config["chat_template"].as_str().map(String::from).or_else(|| named_source_in_config(config, "default"))
}

pub(crate) fn named_source_in_config(config: &Value, name: &str) -> Option<String> {
    let entry = config["chat_template"].as_array()?.iter().find(|entry| entry["name"] == name)?;
    entry["template"].as_str().map(String::from)
}

fn describe_choices() -> String {
    format!("a Jinja file, Jinja text, or one of {}", BUILTIN.map(|(name, _)| name).join(", "))
}

fn template_error(error: minijinja::Error) -> Error {
    Error::Template(error.to_string())
}

/// transformers' `{% generation %}` marks the assistant's text for training, and otherwise only renders its body.
/// minijinja lacks it, so it becomes a `{% with %}`, which does the same.
fn without_generation_tags(source: &str) -> String {
    static TAG: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}").expect("the pattern is valid")
    });
    let mut rewritten = String::new();
    let mut copied = 0;
    for tag in TAG.find_iter(source) {
        rewritten += &source[copied..tag.start()];
        rewritten += &source[tag.range()].replace("generation", "with");
        copied = tag.end();
    }
    rewritten + &source[copied..]
}
