//! The prompt in which a language model that reranks is shown a query and a document.
//!
//! It is a chat template whose messages have the roles `query` and `document`, as in sentence-transformers and vLLM.

use hanzo_engine_core::{Error, Result};
use hanzo_engine_formats::ModelFolder;
use hanzo_engine_formats::gguf::Gguf;
use serde_json::{Map, Value, json};

use crate::Tokenizer;
use crate::chat_template::ChatTemplate;
use crate::checkpoint::{template_in, template_variables};
use crate::tokenizer::unused_character;

const GGUF_KEY: &str = "tokenizer.chat_template.rerank";

pub struct PairPrompt {
    template: ChatTemplate,
    /// The template's variables, besides `messages`.
    variables: Map<String, Value>,
    /// The system message.
    instruction: Option<String>,
    /// Whether the template takes a message's content as a list of parts.
    takes_parts: bool,
}

impl PairPrompt {
    /// The model's chat template, if its sentence-transformers config says that pairs go through it.
    pub fn from_folder(folder: &ModelFolder) -> Result<Option<Self>> {
        let module_config = folder.read_json("sentence_bert_config.json")?;
        let message_config = &module_config["modality_config"]["message"];
        if message_config.is_null() {
            return Ok(None);
        }
        let source = template_in(folder)?.ok_or_else(|| unusable("is missing"))?;
        let mut variables = template_variables(&folder.read_json("tokenizer_config.json")?);
        if let Some(arguments) = module_config["processing_kwargs"]["chat_template"].as_object() {
            variables.extend(arguments.clone());
        }
        let sentence_config = folder.read_json("config_sentence_transformers.json")?;
        let prompt_name = sentence_config["default_prompt_name"].as_str();
        let instruction = prompt_name.and_then(|name| sentence_config["prompts"][name].as_str());
        let prompt = Self {
            template: ChatTemplate::new(&source)?,
            variables,
            instruction: instruction.filter(|text| !text.is_empty()).map(String::from),
            takes_parts: message_config["format"] == "structured",
        };
        let probes = ["<the query>", "<the document>"];
        let rendered = prompt.render(probes[0], probes[1])?;
        if !probes.iter().all(|probe| rendered.contains(probe)) {
            return Err(unusable("leaves out the `query` or the `document` message"));
        }
        Ok(Some(prompt))
    }

    pub fn from_gguf(file: &Gguf) -> Result<Option<Self>> {
        file.metadata.get(GGUF_KEY).and_then(|text| text.as_str()).map(Self::with_placeholders).transpose()
    }

    /// A prompt as llama.cpp spells it: plain text that has `{query}` and then `{document}`.
    pub fn with_placeholders(text: &str) -> Result<Self> {
        let lacks_placeholders = || unusable("does not have `{query}` and then `{document}`");
        let (before, rest) = text.split_once("{query}").ok_or_else(lacks_placeholders)?;
        let (between, after) = rest.split_once("{document}").ok_or_else(lacks_placeholders)?;
        let source = "{{ pieces[0] ~ messages[0].content ~ pieces[1] ~ messages[1].content ~ pieces[2] }}";
        Ok(Self {
            template: ChatTemplate::new(source)?,
            variables: Map::from_iter([("pieces".to_owned(), json!([before, between, after]))]),
            instruction: None,
            takes_parts: false,
        })
    }

    /// The tokens of the whole prompt. A control token that the query or the document spells stays text.
    pub fn encode(&self, tokenizer: &Tokenizer, query: &str, document: &str) -> Result<Vec<u32>> {
        let text = self.render(query, document)?;
        if !tokenizer.has_control_token(query) && !tokenizer.has_control_token(document) {
            return tokenizer.encode(&text, false);
        }
        let marker = unused_character(&text)?;
        let [query, document] = [query, document].map(|text| tokenizer.mark_control_tokens(text, marker));
        tokenizer.encode_marked(&self.render(&query, &document)?, Some(marker))
    }

    fn render(&self, query: &str, document: &str) -> Result<String> {
        let message = |role: &str, text: &str| {
            let content =
                if self.takes_parts { json!([{"type": "text", "text": text}]) } else { json!(text) };
            json!({"role": role, "content": content})
        };
        let mut messages = Vec::from_iter(self.instruction.as_deref().map(|text| message("system", text)));
        messages.extend([message("query", query), message("document", document)]);
        let mut variables = self.variables.clone();
        variables.insert("messages".into(), messages.into());
        self.template.render(&variables)
    }
}

fn unusable(fault: &str) -> Error {
    Error::InvalidModel(format!("its template for reranking {fault}"))
}
