//! GBNF against llama.cpp's own grammar engine.

use hanzo_engine::{CompletionRequest, Constraint, FinishReason};
use hanzo_engine_text::grammar::{GrammarFactory, GrammarMatcher};
use serde_json::Value;

use super::{answer, ask, preferring};
use crate::support::{REAL_MODEL, Tiny, assert_fails, builder, expected, items, typed};

/// JSON, in the usual recursive form.
const JSON: &str = r#"
root   ::= "{" space ( pair ("," space pair)* )? "}"
pair   ::= string ":" space value
value  ::= (root | list | string | "-"? [0-9]{1,9} | "true" | "false" | "null") space
list   ::= "[" space ( value ("," space value)* )? "]"
string ::= "\"" ( [^"\\\x00-\x1f] | "\\" ["\\nt] )* "\""
space  ::= " "?
"#;

fn allows(matcher: &GrammarMatcher, vocab_size: usize, token: u32) -> bool {
    let mut logits = vec![0.0; vocab_size];
    matcher.apply_token_bitmask(&mut logits, true);
    logits[token as usize] == 0.0
}

fn after(
    matcher: &GrammarMatcher,
    vocab_size: usize,
    tokens: impl IntoIterator<Item = u32>,
) -> Option<GrammarMatcher> {
    let mut matcher = matcher.fork();
    for token in tokens {
        if !allows(&matcher, vocab_size, token) {
            return None;
        }
        matcher.accept_token(token).unwrap();
    }
    Some(matcher)
}

#[test]
fn the_same_texts_are_accepted_as_in_llama_cpp() {
    let tokenizer = Tiny::model().tokenizer().clone();
    let vocab_size = tokenizer.vocab_size();
    let factory = GrammarFactory::new(tokenizer, vocab_size, &[Tiny::END], &[]);
    for case in items(&expected("gbnf")["cases"]) {
        let start = factory.matcher_for(&Constraint::Gbnf(typed(&case["grammar"])), None).unwrap().unwrap();
        let mut accepted = Vec::new();
        let mut pending = vec![(String::new(), start)];
        while let Some((text, matcher)) = pending.pop() {
            if allows(&matcher, vocab_size, Tiny::END) {
                accepted.push(text.clone());
            }
            if text.chars().count() < typed(&case["max_len"]) {
                for letter in typed::<String>(&case["alphabet"]).chars().map(String::from) {
                    let next = after(&matcher, vocab_size, letter.bytes().map(u32::from));
                    pending.extend(next.map(|next| (text.clone() + &letter, next)));
                }
            }
        }
        accepted.sort();
        assert_eq!(accepted, typed::<Vec<String>>(&case["accepted"]), "{}", case["grammar"]);
    }
}

#[test]
fn a_recursive_grammar_holds_a_chat_and_takes_a_real_vocabulary() {
    let choice =
        answer(&Tiny::model(), preferring(ask(), "\"}]").set_constraint(Constraint::Gbnf(JSON.into())));
    assert_eq!(choice.finish_reason, FinishReason::Stop);
    assert!(serde_json::from_str::<Value>(&choice.message.content.unwrap()).unwrap().is_object());

    let tokenizer = builder(REAL_MODEL).build_tokenizer_blocking().unwrap();
    let vocab_size = tokenizer.vocab_size();
    let factory = GrammarFactory::new(tokenizer.clone(), vocab_size, &[0], &[]);
    let start = factory.matcher_for(&Constraint::Gbnf(JSON.into()), None).unwrap().unwrap();
    let end_of = |text| after(&start, vocab_size, tokenizer.encode(text, false).unwrap());
    assert!(end_of(r#"{"port": ["Zürich \"harbour\"", {"depth": -12}, null]}"#).unwrap().is_finished());
    assert!(end_of(r#"{"port": nil}"#).is_none());
}

#[test]
fn a_bad_grammar_is_refused_with_its_line() {
    let model = Tiny::model();
    let doubling = String::from_iter((0..40).map(|level| format!("r{level} ::= r{0} r{0}\n", level + 1)));
    for (grammar, words) in [
        ("start ::= \"a\"".into(), "needs a rule named `root`"),
        ("root ::= other".into(), "`other` is not defined"),
        ("\nroot = \"a\"".into(), "on line 2 of the GBNF, expected `::=` at `= \"a\"`"),
        ("root ::= \"a".into(), "expected `\"`, but the grammar ends"),
        ("root ::= (\"a\"".into(), "expected `)`"),
        ("root ::= [z-a]".into(), "runs backwards"),
        ("root ::= \"\\q\"".into(), "`\\q` is not an escape"),
        ("root ::= \"\\ud800\"".into(), "is not a character"),
        ("root ::= \"a\"{3,2}".into(), "minimum must be at most"),
        ("root ::= <think>".into(), "write its text in quotes"),
        (format!("root ::= {}", "(".repeat(100_000)), "nested more than"),
        (format!("root ::= \"a\"{}", "*".repeat(100_000)), "nested more than"),
        (format!("root ::= r0\n{doubling}r40 ::= \"a\""), "too long to compile"),
        (format!("root ::= \"{}\"", "a".repeat(300_000)), "256 KiB"),
    ] {
        let grammar: String = grammar;
        assert_fails(
            model.send_completion_request(
                CompletionRequest::new("a").set_constraint(Constraint::Gbnf(grammar)),
            ),
            words,
        );
    }
}
