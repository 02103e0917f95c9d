//! Tokenizers, against the package that each format comes from.

mod files;
mod long_texts;

use hanzo_engine::{Result, Tokenizer};
use hanzo_engine_formats::Checkpoint;
use hanzo_engine_text::tokenizer::gguf::PRE_TOKENIZER_FAMILIES;
use serde_json::{Value, json};

use super::support::{
    GgufFile, REAL_MODEL, Tiny, assert_fails, builder, byte_vocabulary, expected, items, typed,
};

fn from_gguf(vocabulary: &Value, pre: impl Into<Value>) -> Result<Tokenizer> {
    let file = GgufFile::vocabulary(vocabulary).with("tokenizer.ggml.pre", pre);
    let folder = tempfile::tempdir().unwrap();
    builder(&file.save(&folder, "vocabulary.gguf")).build_tokenizer_blocking()
}

#[track_caller]
fn assert_encodes(tokenizer: &Tokenizer, ids: &Value, name: &str) {
    for (text, ids) in
        typed::<Vec<String>>(&expected("tokens")["texts"]).iter().zip(typed::<Vec<Vec<u32>>>(ids))
    {
        assert_eq!(tokenizer.encode(text, false).unwrap(), ids, "{name}: {text:?}");
        assert_eq!(&tokenizer.decode(&ids, true).unwrap(), text, "{name}");
    }
}

#[test]
fn tokenizer_json_gives_the_ids_of_the_tokenizers_package() {
    assert_encodes(
        &builder(REAL_MODEL).build_tokenizer_blocking().unwrap(),
        &expected("tokens")["real"],
        REAL_MODEL,
    );
}

#[test]
fn every_pre_tokenizer_gives_the_ids_of_llama_cpp() {
    let locator = hanzo_engine_formats::ModelLocator { model: REAL_MODEL.into(), ..Default::default() };
    let Checkpoint::Folder(real) = locator.open(&Default::default()).unwrap() else { panic!("not a folder") };
    let model = real.read_json("tokenizer.json").unwrap()["model"].take();
    let mut tokens: Vec<_> = model["vocab"].as_object().unwrap().keys().collect();
    tokens.sort_by_key(|token| model["vocab"][token].as_u64());
    let vocabulary = json!({"model": "gpt2", "tokens": tokens, "merges": model["merges"]});
    let expected = expected("tokens");
    for family in PRE_TOKENIZER_FAMILIES {
        let pre = family.names[0];
        // In llama.cpp these two differ only in their start token.
        let recorded = if pre == "glm4" { "llama-bpe" } else { pre };
        let case = items(&expected["byte_level"]).iter().find(|case| case["pre"] == recorded).expect(pre);
        assert_encodes(&from_gguf(&vocabulary, pre).unwrap(), &case["ids"], pre);
    }
}

#[test]
fn scores_without_merges_give_the_ids_of_sentencepiece() {
    let case = &expected("tokens")["sentencepiece"];
    assert_encodes(&from_gguf(&case["vocabulary"], "default").unwrap(), &case["ids"], "from GGUF");

    // The same vocabulary as transformers writes it: a merge for each way to make each piece, best first.
    let tokens: Vec<String> = typed(&case["vocabulary"]["tokens"]);
    let known = |piece: &str| tokens.iter().any(|token| token == piece);
    let cuts = tokens[259..].iter().flat_map(|token| token.char_indices().map(|(at, _)| token.split_at(at)));
    let merges: Vec<_> = cuts.filter(|(left, right)| known(left) && known(right)).collect();
    let replace = |from, to| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
    let strip = json!({"type": "Strip", "content": " ", "start": 1, "stop": 0});
    let vocab: Value = tokens.iter().zip(0..).collect();
    let file = json!({
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, replace(" ", "▁")]},
        "decoder": {"type": "Sequence", "decoders": [replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}, strip]},
        "model": {"type": "BPE", "byte_fallback": true, "vocab": vocab, "merges": merges},
    });
    let folder = Tiny::named("llama").folder();
    let path = folder.path().join("other.json");
    std::fs::write(&path, file.to_string()).unwrap();
    let tokenizer = builder(&folder).with_tokenizer_json(path.display()).build_tokenizer_blocking().unwrap();
    assert_encodes(&tokenizer, &case["ids"], "from tokenizer.json");
}

#[test]
fn a_user_defined_token_is_whole_and_is_not_skipped() {
    let tokenizer = from_gguf(&byte_vocabulary(), "qwen2").unwrap();
    let ids = tokenizer.encode("a<plan>b<|im_end|>", false).unwrap();
    assert_eq!(ids, [97, Tiny::PLAN, 98, Tiny::END]);
    assert_eq!(tokenizer.decode(&ids, true).unwrap(), "a<plan>b");
    assert_eq!(tokenizer.decode(&ids, false).unwrap(), "a<plan>b<|im_end|>");
    assert_fails(tokenizer.decode(&[260], false), "260");
}

#[test]
fn an_unknown_pre_tokenizer_is_not_guessed() {
    assert_fails(from_gguf(&byte_vocabulary(), "walrus"), "`walrus`");
    assert_fails(from_gguf(&byte_vocabulary(), Value::Null), "names no pre-tokenizer");
}

/// Work that grew with the square of the length would not finish.
#[test]
fn long_runs_round_trip_on_a_small_stack() {
    let mut tokenizers: Vec<_> = PRE_TOKENIZER_FAMILIES
        .iter()
        .map(|family| from_gguf(&byte_vocabulary(), family.names[0]).unwrap())
        .collect();
    tokenizers.push(from_gguf(&expected("tokens")["sentencepiece"]["vocabulary"], "default").unwrap());
    tokenizers.push(builder(REAL_MODEL).build_tokenizer_blocking().unwrap());
    let round_trips = move || {
        for tokenizer in tokenizers {
            for text in ["q", " ", "\n", "語"].map(|character| character.repeat(400_000)) {
                assert!(tokenizer.decode(&tokenizer.encode(&text, false).unwrap(), false).unwrap() == text);
            }
        }
    };
    std::thread::Builder::new().stack_size(2 << 20).spawn(round_trips).unwrap().join().unwrap();
}
