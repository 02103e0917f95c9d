//! The memory that grammars take while they are followed.

use hanzo_engine::{Constraint, Error, Result, Tool, ToolChoice};
use hanzo_engine_core::random::Random;
use hanzo_engine_text::grammar::GrammarMatcher;
use serde_json::json;

use super::masks::{
    TOKENIZER, allows, compile, follows, hermes_call, schema_matcher, strings, tools_matcher, xml_call,
};
use super::object;
use crate::support::allocations::peak_bytes_held_by;
use crate::support::{assert_fails, in_own_process};
use crate::tool_parser::samples::{HERMES, QWEN_XML};

/// Exactly `len` bytes of lowercase words, each of which is a token.
fn words(len: usize) -> String {
    let mut random = Random::new("words");
    let mut text = String::new();
    while text.len() < len {
        let token = TOKENIZER.token_bytes(random.below(20_000) as u32);
        if let [b' ', letters @ ..] = token
            && letters.iter().all(u8::is_ascii_lowercase)
        {
            text += str::from_utf8(token).unwrap();
        }
    }
    text.truncate(len);
    text
}

/// A matcher that is `len` characters into a string with a `maxLength`. Each of those needs a lexer state of its own.
fn inside_bounded_string(len: usize) -> Result<GrammarMatcher> {
    let mut matcher = schema_matcher(json!({"type": "string", "maxLength": 100_000}))?;
    for token in TOKENIZER.encode(&format!("\"{}", words(len)), false)? {
        matcher.accept_token(token)?;
    }
    Ok(matcher)
}

/// llguidance would keep about a megabyte for each token of this.
#[test]
fn a_costly_regex_is_followed_in_bounded_memory() {
    let regex = Constraint::Regex("[a-z ]*[aeiou][a-z ]{30}".into());
    let text = words(600);
    let matcher = compile(regex.clone()).unwrap();
    for (last_chance, is_match) in [("a", true), ("b", false)] {
        let ending = format!("{last_chance}{}", "z".repeat(30));
        let (outcome, peak) = peak_bytes_held_by(|| follows(&matcher, &[&text, &ending]));
        assert_eq!(outcome.unwrap(), is_match);
        assert!(peak < 24 << 20, "it held {peak} bytes");
    }

    let tool = Tool::new("note").with_text_input(regex);
    let matcher = tools_matcher(HERMES, vec![tool], ToolChoice::Required).unwrap();
    let call = hermes_call("note", &format!("{{\"input\": \"{text}a{}\"}}", "z".repeat(30)));
    let (head, rest) = call.split_at(call.find(&text).unwrap());
    let (outcome, peak) = peak_bytes_held_by(|| follows(&matcher, &[head, rest]));
    assert!(outcome.unwrap() && peak < 24 << 20, "it held {peak} bytes");
}

#[test]
fn a_long_string_is_held_to_its_max_length_as_lexers_are_replaced() {
    let string = |max_length: usize| json!({"type": "string", "maxLength": max_length});
    let matcher = schema_matcher(string(12_000)).unwrap();
    for (len, fits) in [(12_000, true), (12_001, false)] {
        let (is_allowed, peak) = peak_bytes_held_by(|| allows(&matcher, &format!("\"{}\"", words(len))));
        assert!(is_allowed == fits && peak < 32 << 20, "it held {peak} bytes");
    }

    let tool = Tool::new("set").with_parameters(object(json!({"v": string(3000)})));
    let matcher = tools_matcher(QWEN_XML, vec![tool], ToolChoice::Required).unwrap();
    assert!(allows(&matcher, &xml_call("set", "v", &words(3000))));
    assert!(!allows(&matcher, &xml_call("set", "v", &words(3001))));
}

#[test]
fn grammars_have_a_limit_for_each_request_and_one_for_all_of_them() {
    in_own_process(&[], || {
        assert_fails(inside_bounded_string(90_000), "following it takes over 32 MiB");

        let mut held = Vec::new();
        let refusal = loop {
            match inside_bounded_string(12_000) {
                Ok(matcher) => held.push(matcher),
                Err(error) => break error,
            }
            assert!(held.len() < 12, "{held:?}");
        };
        assert!(held.len() > 1 && matches!(refusal, Error::OutOfMemory(_)), "{refusal}");

        // Ordinary schemas still have room, and a request that ends gives its share back.
        let ordinary: Vec<_> = (0..32).map(|_| schema_matcher(strings(10)).unwrap()).collect();
        assert!(ordinary.iter().all(|matcher| allows(matcher, r#"{"p3": "tide"}"#)));
        drop(ordinary);
        held.truncate(1);
        inside_bounded_string(12_000).unwrap();
    });
}
