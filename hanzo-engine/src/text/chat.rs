//! From messages to the tokens of a prompt.

use std::collections::HashSet;

use serde_json::{Map, Value, json};

use super::Tokenizer;
use super::template::ChatTemplate;
use crate::{Error, Result, TextMessages};

pub(crate) struct ChatFormat {
    /// A model whose template is missing or broken can still complete raw text.
    pub template: Result<ChatTemplate>,
    /// `bos_token` and its like.
    pub variables: Map<String, Value>,
}

impl ChatFormat {
    /// The prompt as transformers would write it.
    pub fn render(&self, chat: &TextMessages) -> Result<String> {
        self.render_with(chat, str::to_owned)
    }

    pub fn encode(&self, chat: &TextMessages, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
        let plain = self.render(chat)?;
        let quotes_control_token = |(role, text): &(_, String)| {
            tokenizer.has_control_token(text) || tokenizer.has_control_token(&ToString::to_string(role))
        };
        let mut tokens = if chat.parse_control_tokens || !chat.messages.iter().any(quotes_control_token) {
            tokenizer.encode_marked(&plain, None)?
        } else {
            let marker = unused_character(&plain)?;
            let marked = self.render_with(chat, |text| tokenizer.mark_control_tokens(text, marker))?;
            tokenizer.encode_marked(&marked, Some(marker))?
        };
        if self.template.as_ref().is_ok_and(ChatTemplate::is_builtin) {
            tokenizer.ensure_start(&mut tokens);
        }
        Ok(tokens)
    }

    fn render_with(&self, chat: &TextMessages, prepare: impl Fn(&str) -> String) -> Result<String> {
        if chat.messages.is_empty() {
            return Err(Error::argument("messages", "there must be at least one"));
        }
        let messages = chat
            .messages
            .iter()
            .map(|(role, text)| json!({"role": prepare(&role.to_string()), "content": prepare(text)}));
        let mut variables = self.variables.clone();
        variables.insert("messages".into(), messages.collect());
        variables.insert("add_generation_prompt".into(), true.into());
        variables.extend(["tools", "documents"].map(|name| (name.into(), Value::Null)));
        variables.extend(chat.enable_thinking.map(|enable| ("enable_thinking".into(), enable.into())));
        self.template.as_ref().map_err(Error::clone)?.render(&variables)
    }
}

/// A noncharacter or private-use character that is not in `text`.
fn unused_character(text: &str) -> Result<char> {
    let used: HashSet<char> = text.chars().filter(|&character| character >= '\u{fdd0}').collect();
    let mut spare = ('\u{fdd0}'..='\u{fdef}').chain('\u{f0000}'..=char::MAX);
    spare.find(|character| !used.contains(character)).ok_or_else(|| {
        Error::argument("messages", "they quote a control token and also hold every private-use character")
    })
}
