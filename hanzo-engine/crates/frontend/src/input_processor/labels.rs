//! Turns a chat and a list of labels into one request, with a choice for each label that is made to generate it.

use hanzo_engine_core::request::SamplingParams;
use hanzo_engine_core::{Constraint, Error, Result, TextMessages};

use super::{InputProcessor, ProcessedRequest};
use crate::RequestBuilder;

const MAX_LABELS: usize = 128;
const MAX_LABEL_BYTES: usize = 1024;

impl InputProcessor {
    pub fn labels(&self, mut request: RequestBuilder, labels: &[String]) -> Result<ProcessedRequest> {
        if request.sampling.constraint != Constraint::None || request.input.requires_tool_call() {
            return Err(Error::argument(
                "labels",
                "they cannot be scored under a grammar or a forced tool call",
            ));
        }
        let forced_outputs = self.encode_labels(&request.input, labels)?;
        request.input.enable_thinking.get_or_insert(false);
        request.sampling = SamplingParams {
            n: Some(labels.len()),
            top_logprobs: Some(0),
            ignore_eos: true,
            adapters: request.sampling.adapters,
            truncate_sequence: request.sampling.truncate_sequence,
            ..SamplingParams::default()
        };
        let mut processed = self.chat(request)?;

        // A label is scored where the answer starts, which is after any reasoning that the template has opened.
        if let Some(parser) = processed.output.parser.take() {
            let close = parser.syntax().end_of_reasoning().filter(|_| parser.is_reasoning());
            let markup = [close.unwrap_or_default(), parser.pending_answer_start()].concat();
            processed.prompt.extend(self.text.tokenizer.encode(&markup, false)?);
        }
        let len = processed.prompt.len() + forced_outputs.iter().map(Vec::len).max().unwrap_or(0);
        if len > self.context_length {
            return Err(Error::prompt_too_long(len, true, self.context_length));
        }
        Ok(ProcessedRequest { forced_outputs, ..processed })
    }

    /// The tokens of each label, as the start of an answer, or as what follows a message that is being continued.
    fn encode_labels(&self, chat: &TextMessages, labels: &[String]) -> Result<Vec<Vec<u32>>> {
        let has_bad_label = labels.iter().any(|label| label.is_empty() || label.len() > MAX_LABEL_BYTES);
        if has_bad_label || !(1..=MAX_LABELS).contains(&labels.len()) {
            let rule = format!("give 1 to {MAX_LABELS} labels, each of 1 to {MAX_LABEL_BYTES} bytes");
            return Err(Error::argument("labels", rule));
        }
        // Some tokenizers put a space before a new text, so a label that continues a word is encoded after that word.
        let continued = chat.messages.last().filter(|_| chat.continue_final_message);
        let last_word =
            continued.and_then(|message| message.text.split_whitespace().next_back()).unwrap_or_default();
        let last_word =
            &last_word[last_word.ceil_char_boundary(last_word.len().saturating_sub(MAX_LABEL_BYTES))..];
        let tokenizer = &self.text.tokenizer;
        let word_tokens = tokenizer.encode_plain(last_word)?;

        let mut encoded: Vec<Vec<u32>> = Vec::new();
        for label in labels {
            let joined = tokenizer.encode_plain(&format!("{last_word}{label}"))?;
            let tokens = match joined.strip_prefix(word_tokens.as_slice()) {
                Some(tokens) => tokens.to_vec(),
                None => tokenizer.encode_plain(label)?,
            };
            if tokens.is_empty() || tokens.iter().any(|&token| token as usize >= self.vocab_size) {
                return Err(Error::argument("labels", format!("the model has no tokens for `{label:.100}`")));
            }
            if encoded.contains(&tokens) {
                return Err(Error::argument("labels", format!("`{label:.100}` is given twice")));
            }
            encoded.push(tokens);
        }
        Ok(encoded)
    }
}
