//! Long texts are encoded a piece at a time, with the ids of the whole and in bounded memory.

use std::path::Path;

use hanzo_engine::{Error, Tokenizer};
use hanzo_engine_core::cancel;
use hanzo_engine_core::random::Random;
use serde_json::{Value, json};

use crate::support::allocations::peak_bytes_held_by;
use crate::support::{assert_fails, byte_vocabulary, typed};

const FRAGMENTS: [&str; 24] = [
    "a",
    "b",
    "ab",
    "aaa",
    "A",
    " ",
    " ",
    "   ",
    "\n",
    "\r\n",
    "1",
    "234",
    ".",
    "?!",
    "'s",
    "e\u{301}",
    "é",
    "語",
    "\u{1100}\u{1161}",
    "ﬁ",
    "<left>",
    "<right>",
    "whole",
    "Norm",
];

/// A BPE model that merges runs, so that a cut in the wrong place changes the ids.
fn bpe(alphabet: Vec<String>, space: &str) -> Value {
    let mut merges =
        vec![("a".to_owned(), "b".to_owned()), (space.into(), "a".into()), ("2".into(), "3".into())];
    for letter in ["a", space] {
        merges.extend([1, 2, 4].map(|len| (letter.repeat(len), letter.repeat(len))));
    }
    merges.extend([("aa", "a"), ("b", "a"), ("ab", space)].map(|(left, right)| (left.into(), right.into())));
    let merged = merges.iter().map(|(left, right)| format!("{left}{right}"));
    let vocab: Value = alphabet.into_iter().chain(merged).zip(0..).collect();
    json!({"type": "BPE", "vocab": vocab, "merges": merges})
}

/// The `tokenizer.json` of each family.
fn files() -> Vec<(&'static str, Value)> {
    let letters = || "▁abAe.?!'s1234é".chars().map(String::from);
    let byte_model = bpe(typed::<Vec<String>>(&byte_vocabulary()["tokens"])[..256].into(), "Ġ");
    let mut fallback_model =
        bpe(letters().chain((0..=255).map(|byte| format!("<0x{byte:02X}>"))).collect(), "▁");
    fallback_model["byte_fallback"] = json!(true);
    let pieces = ["<unk>", "▁a", "aa", "ab"].map(String::from).into_iter().chain(letters());
    let scored: Vec<_> =
        pieces.clone().zip(1..).map(|(piece, rank)| json!([piece, -0.3 * f64::from(rank)])).collect();
    let word_pieces: Value = pieces.flat_map(|piece| [format!("##{piece}"), piece]).zip(0..).collect();

    let bytes = |space: bool, regex: bool| json!({"type": "ByteLevel", "add_prefix_space": space, "trim_offsets": false, "use_regex": regex});
    let split = |pattern: Value, behavior: &str| json!({"type": "Split", "pattern": pattern, "behavior": behavior, "invert": false});
    let metaspace = |scheme: &str, split: bool| json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": split});
    let replace = |pattern: Value, to: &str| json!({"type": "Replace", "pattern": pattern, "content": to});
    let spaces = replace(json!({"String": " "}), "▁");
    let file = |model: &Value, normalizers: Value, stages: Value| {
        let first_id = model["vocab"].as_object().map_or(scored.len(), |vocab| vocab.len());
        let added = ["<left>", "<right>", "whole", "Norm"].into_iter().zip(first_id..).map(|(content, id)| {
            json!({
                "id": id, "content": content, "special": false, "lstrip": content == "<left>",
                "rstrip": content == "<right>", "single_word": content == "whole", "normalized": content == "Norm",
            })
        });
        json!({
            "model": model, "added_tokens": added.collect::<Vec<_>>(), "decoder": {"type": "ByteFallback"},
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": stages},
        })
    };
    let digits = json!({"type": "Digits", "individual_digits": true});
    let words = split(json!({"Regex": r"\p{L}+|\p{N}{1,3}|\s*[\r\n]+|\s+(?!\S)|\s+"}), "Isolated");
    let looks_ahead = split(json!({"Regex": r"\p{L}+(?=\s)|\p{N}{1,3}"}), "Isolated");
    let punctuation = json!({"type": "Punctuation", "behavior": "Contiguous"});
    let tidy = json!([
        {"type": "NFKC"}, {"type": "Strip", "strip_left": false, "strip_right": true},
        replace(json!({"Regex": " {2,}"}), " "),
    ]);
    let bert = json!([{
        "type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": true, "strip_accents": null, "lowercase": true,
    }]);
    let unigram = json!({"type": "Unigram", "unk_id": 0, "vocab": scored});
    let word_piece = json!({
        "type": "WordPiece", "unk_token": "<unk>", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100,
        "vocab": word_pieces,
    });
    let gemma_split = split(json!({"String": " "}), "MergedWithPrevious");
    vec![
        ("digits", file(&byte_model, json!([]), json!([digits, bytes(false, true)]))),
        ("NFC", file(&byte_model, json!([{"type": "NFC"}]), json!([words, bytes(false, false)]))),
        ("prefix space", file(&byte_model, json!([]), json!([punctuation, bytes(true, true)]))),
        ("look-ahead", file(&byte_model, json!([]), json!([looks_ahead, bytes(false, false)]))),
        ("one word", file(&fallback_model, json!([{"type": "Prepend", "prepend": "▁"}, spaces]), json!([]))),
        ("first space", file(&fallback_model, json!([]), json!([metaspace("first", false)]))),
        ("idle split", file(&fallback_model, json!([spaces]), json!([gemma_split]))),
        ("dropped characters", file(&bpe(letters().collect(), "▁"), json!([spaces]), json!([]))),
        ("unigram", file(&unigram, tidy, json!([{"type": "WhitespaceSplit"}, metaspace("always", true)]))),
        ("word pieces", file(&word_piece, bert, json!([{"type": "BertPreTokenizer"}]))),
    ]
}

fn ours(file: &Value) -> Tokenizer {
    Tokenizer::from_json(Path::new("tokenizer.json"), &file.to_string(), &Value::Null).unwrap()
}

fn random_text(fragments: &[&str], count: usize) -> String {
    let mut random = Random::new("long texts");
    (0..count).map(|_| fragments[random.below(fragments.len())]).collect()
}

#[test]
fn a_unigram_model_keeps_a_quoted_control_token_as_text() {
    let vocab = json!([["<unk>", 0.0], ["</s>", 0.0], ["<", -1.0], ["/", -1.0], ["s", -1.0], [">", -1.0]]);
    let control = |id, text| {
        json!({
            "id": id, "content": text, "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    };
    let tokenizer = ours(&json!({
        "added_tokens": [control(0, "<unk>"), control(1, "</s>")],
        "decoder": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "never"},
        "model": {"type": "Unigram", "unk_id": 0, "vocab": vocab},
    }));
    assert_eq!(tokenizer.encode("s</s>é", false).unwrap(), [4, 1, 0]);
    assert_eq!(tokenizer.encode_plain("s</s>é").unwrap(), [4, 2, 3, 4, 5, 0]);
}

#[test]
fn long_texts_get_the_ids_of_the_tokenizers_crate() {
    let run = "a".repeat(20_001);
    let texts = [
        random_text(&FRAGMENTS, 2000),
        random_text(&FRAGMENTS[..20], 20_000),
        format!("b {run}b{}e\u{301}\u{301} {}", " ".repeat(9001), "1234".repeat(2500)),
    ];
    for (name, file) in files() {
        let ours = ours(&file);
        let theirs = file.to_string().parse::<tokenizers::Tokenizer>().unwrap();
        for (index, text) in texts.iter().enumerate() {
            let ids = ours.encode(text, false).unwrap();
            let expected = theirs.encode_fast(&**text, false).unwrap();
            let difference = ids.iter().zip(expected.get_ids()).position(|(a, b)| a != b);
            assert_eq!((difference, ids.len()), (None, expected.len()), "{name}, text {index}");
        }
    }
}

#[test]
fn encoding_holds_some_tens_of_bytes_for_each_byte() {
    let len = 200_000;
    let texts = ["1".repeat(len), "a. ".repeat(len / 3), " ".repeat(len), "<left>a".repeat(len / 7)];
    for (name, file) in files() {
        let tokenizer = ours(&file);
        // Unigram takes a word whole, and has a limit of its own on that.
        for text in texts.iter().skip(usize::from(name == "unigram")) {
            let (ids, peak) = peak_bytes_held_by(|| tokenizer.encode(text, false));
            assert!(ids.is_ok() && peak < 80 * len, "{name} held {peak} bytes for {text:.7}");
        }
        if name == "unigram" {
            assert_fails(tokenizer.encode(&"1".repeat((1 << 20) + 1), false), "a word of over 1 MiB");
        }
    }
}

#[test]
fn encoding_stops_once_the_context_is_full_or_the_caller_has_left() {
    let text = "1a ".repeat(1 << 20);
    for (name, file) in files().into_iter().filter(|(name, _)| ["digits", "one word"].contains(name)) {
        let tokenizer = ours(&file);
        let outcome = tokenizer.with_context_limit(1000).encode(&text, false);
        let Err(Error::PromptTooLong { tokens, counted_all: false, .. }) = outcome else { panic!("{name}") };
        assert!((1000..100_000).contains(&tokens), "{name}: {tokens}");

        let (_, caller) = flume::bounded(0);
        assert_fails(cancel::on_behalf_of(Some(caller), || tokenizer.encode(&text, false)), "cancelled");
    }
}
