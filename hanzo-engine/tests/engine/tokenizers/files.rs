//! Each format's own rules for text, start tokens and end tokens.

use base64::prelude::{BASE64_STANDARD, Engine as _};
use hanzo_engine::{CompletionRequest, FinishReason, Result, TextMessageRole, TextMessages, Tokenizer};
use hanzo_engine_cpu::DType;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{
    GgufFile, Tiny, assert_fails, builder, byte_vocabulary, bytes, expected, items, scripted, typed,
};

/// A model whose only tokenizer is this file.
fn folder_with(name: &str, contents: &[u8], config: &Value) -> TempDir {
    let folder = Tiny::named("llama").folder();
    std::fs::remove_file(folder.path().join("tokenizer.json")).unwrap();
    std::fs::write(folder.path().join(name), contents).unwrap();
    std::fs::write(folder.path().join("tokenizer_config.json"), config.to_string()).unwrap();
    folder
}

fn tokenizer_with(name: &str, contents: &[u8], config: &Value) -> Result<Tokenizer> {
    builder(&folder_with(name, contents, config)).build_tokenizer_blocking()
}

fn model_file(case: &Value) -> Vec<u8> {
    BASE64_STANDARD.decode(case["file"].as_str().unwrap()).unwrap()
}

#[track_caller]
fn assert_encodes(tokenizer: &Tokenizer, case: &Value) {
    let texts: Vec<String> = typed(&expected("tokenizer_files")["texts"]);
    let ids: Vec<_> = texts.iter().map(|text| tokenizer.encode(text, true).unwrap()).collect();
    assert_eq!(ids, typed::<Vec<Vec<u32>>>(&case["ids"]), "{}", case["name"]);
}

#[test]
fn tokenizer_model_gives_the_ids_of_sentencepiece() {
    let config = json!({"tokenizer_class": "LlamaTokenizer"});
    for case in items(&expected("tokenizer_files")["sentencepiece"]) {
        assert_encodes(&tokenizer_with("tokenizer.model", &model_file(case), &config).unwrap(), case);
    }
}

#[test]
fn tokenizer_model_takes_added_tokens_and_switches_from_the_files_beside_it() {
    let case = &expected("tokenizer_files")["sentencepiece"][0];
    let file = model_file(case);
    let added = typed::<u32>(&case["size"]) + 2;
    for (legacy, decoded) in [(true, "a<|user|> b</s>"), (false, "a<|user|>b</s>")] {
        let config = json!({
            "legacy": legacy, "add_bos_token": false, "add_eos_token": true, "additional_special_tokens": ["<|user|>"],
        });
        let folder = folder_with("tokenizer.model", &file, &config);
        std::fs::write(folder.path().join("added_tokens.json"), json!({"<|user|>": added}).to_string())
            .unwrap();
        let tokenizer = builder(&folder).build_tokenizer_blocking().unwrap();
        let ids = tokenizer.encode("a<|user|>b", true).unwrap();
        assert!(ids.contains(&added) && tokenizer.is_control(added));
        assert_eq!(tokenizer.decode(&ids, false).unwrap(), decoded);
    }
    let other_ids = json!({"tokenizer_class": "XLMRobertaTokenizer"});
    assert_fails(tokenizer_with("tokenizer.model", &file, &other_ids), "`XLMRobertaTokenizer`");
    for len in [0, 1, 16, file.len() / 2, file.len() - 1] {
        assert_fails(
            tokenizer_with("tokenizer.model", &file[..len], &json!({})),
            "not a SentencePiece model",
        );
    }
}

#[test]
fn tiktoken_model_gives_the_ids_of_tiktoken() {
    let case = &expected("tokenizer_files")["tiktoken"];
    let file = case["file"].as_str().unwrap();
    let added = json!({case["tag"].to_string(): {"content": "<tag>", "special": true}});
    let config = json!({"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": added});
    assert_encodes(&tokenizer_with("tiktoken.model", file.as_bytes(), &config).unwrap(), case);

    let without_a_line = file.split_once('\n').unwrap().1;
    assert_fails(tokenizer_with("tiktoken.model", without_a_line.as_bytes(), &config), "the rank 0");
    assert_fails(tokenizer_with("tiktoken.model", file.as_bytes(), &json!({})), "how text is split");
}

#[test]
fn add_eos_token_adds_one_end_token() {
    let mut tiny = Tiny::named("llama");
    tiny.files = json!({"tokenizer_config.json": {"add_eos_token": true}});
    let encode =
        |tiny: &Tiny| builder(&tiny.folder()).build_tokenizer_blocking().unwrap().encode("a", true).unwrap();
    assert_eq!(encode(&tiny), [97, Tiny::END]);

    let processor =
        json!({"type": "BertProcessing", "cls": ["<s>", Tiny::BOS], "sep": ["<|im_end|>", Tiny::END]});
    tiny.files["tokenizer.json"] = json!({"post_processor": processor});
    assert_eq!(encode(&tiny), [Tiny::BOS, 97, Tiny::END]);
}

#[test]
fn a_gguf_chat_has_one_start_token_if_the_file_asks_for_it() {
    let folder = tempfile::tempdir().unwrap();
    let chat = TextMessages::new().add_message(TextMessageRole::User, "a");
    for (adds, start, expected) in
        [(true, "", &[Tiny::BOS, 97][..]), (true, "{{ bos_token }}", &[Tiny::BOS, 97]), (false, "", &[97])]
    {
        let file = Tiny::named("llama").gguf(DType::F32).unwrap();
        let file = file
            .with("tokenizer.ggml.add_bos_token", adds)
            .with("tokenizer.chat_template", format!("{start}{{{{ messages[0].content }}}}"));
        let model = builder(&file.save(&folder, "model.gguf")).build_blocking().unwrap();
        assert_eq!(model.tokenize_chat(chat.clone()).unwrap(), expected);
    }
}

#[test]
fn phi_3_control_tokens_swallow_the_white_space_after_them() {
    let folder = tempfile::tempdir().unwrap();
    let encode = |name: &str| {
        let file = GgufFile::vocabulary(&byte_vocabulary()).with("general.name", name);
        let tokenizer = builder(&file.save(&folder, "vocabulary.gguf")).build_tokenizer_blocking().unwrap();
        tokenizer.encode("<s> <plan>\n a<|im_end|>\n\u{a0}", false).unwrap()
    };
    assert_eq!(encode("Phi3"), [Tiny::BOS, 32, Tiny::PLAN, 97, Tiny::END, 0xc2, 0xa0]);
    assert_eq!(encode("Other"), [Tiny::BOS, 32, Tiny::PLAN, 10, 32, 97, Tiny::END, 10, 0xc2, 0xa0]);
}

#[test]
fn a_gguf_end_token_of_the_wrong_type_still_ends_the_output() {
    let folder = tempfile::tempdir().unwrap();
    for (text, kind, ends) in [("<end_of_turn>", 1, true), ("<end_of_turn>", 4, true), ("</s>", 4, false)] {
        let mut file = Tiny::named("llama").gguf(DType::F32).unwrap();
        file.metadata["tokenizer.ggml.tokens"][Tiny::PLAN as usize] = json!(text);
        file.metadata["tokenizer.ggml.token_type"][Tiny::PLAN as usize] = json!(kind);
        let model = builder(&file.save(&folder, "model.gguf")).build_blocking().unwrap();
        assert_eq!(model.tokenize(text, false).unwrap(), [Tiny::PLAN]);

        let script = [bytes("a"), vec![Tiny::PLAN], bytes("b")].concat();
        let choice = model
            .send_completion_request(scripted(CompletionRequest::new("x"), &script))
            .unwrap()
            .choices
            .remove(0);
        let expected = if ends { ("a", FinishReason::Stop) } else { ("a</s>b", FinishReason::Length) };
        assert_eq!((choice.text.as_str(), choice.finish_reason), expected);
    }
}
