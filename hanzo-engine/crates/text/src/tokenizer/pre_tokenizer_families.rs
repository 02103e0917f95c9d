//! What each value of a GGUF's `tokenizer.ggml.pre` means. The file holds only that name.

/// A family of byte-level BPE tokenizers.
pub struct PreTokenizerFamily {
    /// The values of `tokenizer.ggml.pre` that mean this family.
    pub names: &'static [&'static str],
    /// Regular expressions that split text into words, applied in turn. Each match becomes a word, and so does the
    /// text between matches.
    pub patterns: &'static [&'static str],
    /// Whether a word that is a token is taken whole, whatever the merges would make of it.
    pub ignore_merges: bool,
    /// Whether texts begin with a start token, if the file does not say.
    pub(super) adds_bos: bool,
}

/// Joins alternatives, and ends them with the two for white space that all these patterns share.
macro_rules! pattern {
    ($($alternative:literal)|+) => { concat!($($alternative, "|",)+ r"\s+(?!\S)|\s+") };
}

pub(super) const GPT2: &str =
    pattern!(r"'s|'t|'re|'ve|'m|'ll|'d" | r" ?\p{L}+" | r" ?\p{N}+" | r" ?[^\s\p{L}\p{N}]+");
const LLAMA3: &str = pattern!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
        | r"[^\r\n\p{L}\p{N}]?\p{L}+"
        | r"\p{N}{1,3}"
        | r" ?[^\s\p{L}\p{N}]+[\r\n]*"
        | r"\s*[\r\n]+"
);
const QWEN2: &str = pattern!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
        | r"[^\r\n\p{L}\p{N}]?\p{L}+"
        | r"\p{N}"
        | r" ?[^\s\p{L}\p{N}]+[\r\n]*"
        | r"\s*[\r\n]+"
);
const QWEN35: &str = pattern!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
        | r"[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+"
        | r"\p{N}"
        | r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
        | r"\s*[\r\n]+"
);
const TEKKEN: &str = pattern!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
        | r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
        | r"\p{N}"
        | r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
        | r"\s*[\r\n]+"
);
const GPT4O: &str = pattern!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
        | r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
        | r"\p{N}{1,3}"
        | r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
        | r"\s*[\r\n]+"
);
pub(super) const KIMI_K2: &str = pattern!(
    r"\p{Han}+"
        | r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}--\p{Han}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}--\p{Han}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
        | r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}--\p{Han}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}--\p{Han}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
        | r"\p{N}{1,3}"
        | r" ?[^\s\p{L}\p{N}]+[\r\n]*"
        | r"\s*[\r\n]+"
);
const DEEPSEEK3: &str = pattern!(
    r"[[:punct:]][A-Za-z]+"
        | r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
        | r" ?[\p{P}\p{S}]+[\r\n]*"
        | r"\s*[\r\n]+"
);
const DEEPSEEK_CJK: &str = r"[\u{4e00}-\u{9fa5}\u{800}-\u{4e00}\u{ac00}-\u{d7ff}]+";

const fn family(names: &'static [&'static str], patterns: &'static [&'static str]) -> PreTokenizerFamily {
    PreTokenizerFamily { names, patterns, ignore_merges: false, adds_bos: false }
}

pub const PRE_TOKENIZER_FAMILIES: &[PreTokenizerFamily] = &[
    PreTokenizerFamily {
        ignore_merges: true,
        adds_bos: true,
        ..family(
            &["llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "lfm2", "midm-2.0", "jina-v5-nano"],
            &[LLAMA3],
        )
    },
    PreTokenizerFamily { ignore_merges: true, adds_bos: true, ..family(&["tekken", "pixtral"], &[TEKKEN]) },
    family(&["dbrx", "smaug-bpe", "chatglm-bpe"], &[LLAMA3]),
    PreTokenizerFamily { ignore_merges: true, ..family(&["glm4", "glm5"], &[LLAMA3]) },
    family(&["qwen2", "deepseek-r1-qwen", "stablelm2", "megrez", "hunyuan", "kormo", "f2llmv2"], &[QWEN2]),
    family(&["qwen35"], &[QWEN35]),
    family(&["kimi-k2"], &[KIMI_K2]),
    family(&["gpt-4o", "llama4", "minimax-m2", "kanana2"], &[GPT4O]),
    family(
        &[
            "gpt-2",
            "phi-2",
            "mpt",
            "modern-bert",
            "olmo",
            "jais",
            "exaone4",
            "trillion",
            "granite-docling",
            "roberta-bpe",
            "gigachat",
            "a.x-4.0",
            "mellum",
        ],
        &[GPT2],
    ),
    family(
        &["smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b"],
        &[r"\p{N}", GPT2],
    ),
    family(&["falcon"], &[r"[\p{P}$+<=>^~|`]+", GPT2, "[0-9]{3}"]),
    family(&["default"], &[r"[\p{P}$+<=>^~|]+", GPT2, r"\p{N}+", "[0-9]{3}"]),
    family(
        &["deepseek-v3", "hunyuan-dense"],
        &[r"\p{N}{1,3}", r"[\u{4e00}-\u{9fa5}\u{3040}-\u{30ff}]+", DEEPSEEK3],
    ),
    family(&["deepseek-coder"], &[r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", DEEPSEEK_CJK, r"\p{N}"]),
    family(
        &["deepseek-llm"],
        &[
            r"[\r\n]",
            // Letters that have case, less the mathematical and Georgian ones that the model's list omits.
            r"\s?[\p{Lu}\p{Ll}\p{Lt}--[\u{10d0}-\u{10ff}\u{2d00}-\u{2d2d}\u{1d400}-\u{1d7ff}]]+",
            r"\s?[!-/:-~\u{ff01}-\u{ff0f}\u{ff1a}-\u{ff5e}\u{2018}-\u{201f}\u{3000}-\u{3002}]+",
            r"\s+$",
            DEEPSEEK_CJK,
            r"\p{N}+",
        ],
    ),
];
