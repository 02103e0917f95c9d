//! Prompts for fill-in-the-middle (FIM), in which a model writes what belongs between a prefix and a suffix.

use hanzo_engine_core::Result;
use hanzo_engine_formats::Checkpoint;

use crate::Tokenizer;
use crate::tokenizer::gguf::{END_TOKENS, END_TOKENS_IF_CONTROL, GgufVocabulary};
use crate::tokenizer::{MAX_TEXT_BYTES, unused_character};

/// The tokens before the prefix, the suffix and the middle, as each family spells them.
const MARKERS: [[&str; 3]; 7] = [
    // Qwen and CodeGemma.
    ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"],
    // StarCoder and Granite.
    ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"],
    // SantaCoder.
    ["<fim-prefix>", "<fim-suffix>", "<fim-middle>"],
    // DeepSeek.
    ["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"],
    // Code Llama.
    ["▁<PRE>", "▁<SUF>", "▁<MID>"],
    ["<PRE>", "<SUF>", "<MID>"],
    // GLM.
    ["<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"],
];
/// The keys under which a GGUF file may name the same three, in today's files and in older ones.
const GGUF_ROLES: [[&str; 3]; 2] = [["fim_pre", "fim_suf", "fim_mid"], ["prefix", "suffix", "middle"]];
/// Codestral's tokens before the prefix and the suffix. Its suffix comes first, and the middle continues the prefix.
const SUFFIX_FIRST_MARKERS: [&str; 2] = ["[PREFIX]", "[SUFFIX]"];
const REPOSITORY_MARKERS: [&str; 4] = ["<|repo_name|>", "<|fim_repo|>", "<repo_name>", "<reponame>"];
const FILE_MARKERS: [&str; 3] = ["<|file_sep|>", "<file_sep>", "<|file_separator|>"];
/// These end the middle even where they are not control tokens.
const END_MARKERS: [&str; 3] = ["▁<EOT>", "<|fim_pad|>", "<fim_pad>"];

/// Models are trained with a name after each of these markers, and requests give none. These are llama.cpp's.
const REPOSITORY_NAME: &str = "myproject";
const CURRENT_FILE_NAME: &str = "filename";

/// What a model is to fill in.
#[derive(Clone, Debug, Default)]
pub struct Infill {
    pub prefix: String,
    pub suffix: String,
    /// The name and the text of other files, which go before the prefix as context.
    pub files: Vec<(String, String)>,
}

/// A model's tokens for fill-in-the-middle.
pub struct InfillFormat {
    prefix: u32,
    suffix: u32,
    /// `None` if the suffix comes first.
    middle: Option<u32>,
    repository: Option<u32>,
    file: Option<u32>,
    /// The tokens that end the middle. The markers above are among them.
    pub end_tokens: Vec<u32>,
}

impl InfillFormat {
    /// `None` if the vocabulary has no such tokens.
    pub fn detect(checkpoint: &Checkpoint, tokenizer: &Tokenizer) -> Option<Self> {
        let id = |text: &str| tokenizer.token_to_id(text);
        let id_in_file = |role: &str| match checkpoint {
            Checkpoint::Gguf(file) => id(GgufVocabulary(file).special_token(role)?.1),
            Checkpoint::Folder(_) => None,
        };
        let all_three = |[prefix, suffix, middle]: [Option<u32>; 3]| Some((prefix?, suffix?, Some(middle?)));
        let suffix_first = || Some((id(SUFFIX_FIRST_MARKERS[0])?, id(SUFFIX_FIRST_MARKERS[1])?, None));
        let by_text = MARKERS.iter().map(|texts| texts.map(id));
        let by_role = GGUF_ROLES.iter().map(|roles| roles.map(id_in_file));
        let (prefix, suffix, middle) =
            suffix_first().or_else(|| by_role.chain(by_text).find_map(all_three))?;
        let repository = REPOSITORY_MARKERS.into_iter().find_map(id);
        let file = FILE_MARKERS.into_iter().find_map(id);

        let mut end_tokens = vec![prefix, suffix];
        end_tokens.extend([middle, repository, file].into_iter().flatten());
        end_tokens.extend(END_MARKERS.into_iter().filter_map(id));
        let well_known = END_TOKENS.into_iter().chain(END_TOKENS_IF_CONTROL).filter_map(id);
        end_tokens.extend(well_known.filter(|&token| tokenizer.is_control(token)));
        Some(Self { prefix, suffix, middle, repository, file, end_tokens })
    }

    /// The prompt's tokens. If they would be more than `max_len`, the text that is furthest from the middle is left out:
    /// first the other files, and then the start of the prefix and the end of the suffix.
    pub fn encode(&self, infill: &Infill, tokenizer: &Tokenizer, max_len: usize) -> Result<Vec<u32>> {
        let mut prompt = tokenizer.special_token_template().start.clone();
        let mut prefix = self.encode_text(&infill.prefix, tokenizer)?;
        let mut suffix = self.encode_text(&infill.suffix, tokenizer)?;
        let num_markers = 2 + usize::from(self.middle.is_some());
        let room = max_len.saturating_sub(prompt.len() + num_markers);

        // The prefix tells the model more, so the suffix is sure of only a quarter of the room.
        suffix.truncate((room / 4).max(room.saturating_sub(prefix.len())));
        prefix.drain(..prefix.len().saturating_sub(room - suffix.len()));
        prompt.extend(self.encode_files(&infill.files, tokenizer, room - prefix.len() - suffix.len())?);

        prefix.insert(0, self.prefix);
        suffix.insert(0, self.suffix);
        prompt.extend(match self.middle {
            Some(middle) => [prefix, suffix, vec![middle]].concat(),
            None => [suffix, prefix].concat(),
        });
        Ok(prompt)
    }

    /// As many of the last files as fit in `max_len` tokens, with the markers around them that the model has.
    fn encode_files(
        &self,
        files: &[(String, String)],
        tokenizer: &Tokenizer,
        max_len: usize,
    ) -> Result<Vec<u32>> {
        let heading = |marker: Option<u32>, name: &str| -> Result<Vec<u32>> {
            let Some(marker) = marker else { return Ok(Vec::new()) };
            Ok([vec![marker], self.encode_text(&format!("{name}\n"), tokenizer)?].concat())
        };
        let start = heading(self.repository, REPOSITORY_NAME)?;
        let end = heading(self.file, CURRENT_FILE_NAME)?;
        let mut len = start.len() + end.len();
        let mut kept = Vec::new();
        for (name, text) in files.iter().rev() {
            let separator = if self.file.is_some() { "" } else { "\n\n" };
            let text = self.encode_text(&[text, separator].concat(), tokenizer)?;
            let file = [heading(self.file, name)?, text].concat();
            len += file.len();
            if len > max_len {
                break;
            }
            kept.push(file);
        }
        if kept.is_empty() {
            return Ok(Vec::new());
        }
        kept.reverse();
        Ok([start, kept.concat(), end].concat())
    }

    /// Encodes a text in which the markers are only text. In some vocabularies they are not control tokens.
    fn encode_text(&self, text: &str, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
        if text.len() > MAX_TEXT_BYTES {
            return tokenizer.encode_plain(text);
        }
        let splitter = unused_character(text)?;
        let mut marked = tokenizer.mark_control_tokens(text, splitter);
        for &token in self.end_tokens.iter().filter(|&&token| !tokenizer.is_control(token)) {
            let marker = String::from_utf8_lossy(tokenizer.token_bytes(token));
            let (first, rest) = marker.split_at(marker.ceil_char_boundary(1));
            if !rest.is_empty() {
                marked = marked.replace(&*marker, &format!("{first}{splitter}{rest}"));
            }
        }
        tokenizer.encode_marked(&marked, Some(splitter))
    }
}
