//! Any call, rendered by a template and cut at any byte, parses back to itself, and the grammar allows it.

use hanzo_engine::{
    Constraint, Message, TextMessageRole as Role, TextMessages, Tokenizer, Tool, ToolCallResponse, ToolChoice,
};
use hanzo_engine_core::random::Random;
use hanzo_engine_text::grammar::{ChatContext, GrammarFactory};
use hanzo_engine_text::tool_parser::OutputParser;
use hanzo_engine_text::{ChatRenderer, Detokenizer};
use serde_json::{Value, json};

use super::samples::{DERIVED, GEMMA, LLAMA, NESTED_TAGS, PYTHON, RESPELT, Sample, UNQUOTED};
use super::{Reply, renderer};

const ROUNDS: usize = 20;
const NAMES: [&str; 4] = ["go", "go_on", "files.read-2", "mcp:a"];
const KEYS: [&str; 6] = ["a", "ab", "file_path", "n2", "max-len", "größe"];
/// The pieces of strings, with parts of every format's markup.
const PIECES: [&str; 22] = [
    "tide", " ", "\n", "\t", "é", "🦉", "\"", "'", "\\", "\\n", "<", "</", ">", "&", "{", "}", "]", ")", ",",
    ":", "12", "null",
];

/// A random schema, and a value that it accepts.
fn typed_value(random: &mut Random, depth: usize, pieces: &[&str]) -> (Value, Value) {
    match random.below(if depth < 3 { 9 } else { 6 }) {
        0 | 1 => {
            let text: String = (0..random.below(7)).map(|_| pieces[random.below(pieces.len())]).collect();
            (json!({"type": "string"}), text.into())
        }
        2 => (json!({"type": "integer"}), json!(random.below(2000) as i64 - 1000)),
        3 => (
            json!({"type": ["number", "null"]}),
            [json!(-0.25), json!(1.5), Value::Null][random.below(3)].clone(),
        ),
        4 => (json!({"type": "boolean"}), json!(random.below(2) == 0)),
        5 => (json!({"enum": ["up", "up down"]}), json!(["up", "up down"][random.below(2)])),
        6 | 7 => {
            let (items, item) = typed_value(random, depth + 1, pieces);
            (json!({"type": "array", "items": items}), vec![item; random.below(3)].into())
        }
        _ => typed_object(random, depth + 1, pieces),
    }
}

/// An object with some of its optional members left out.
fn typed_object(random: &mut Random, depth: usize, pieces: &[&str]) -> (Value, Value) {
    let mut schema = json!({"type": "object", "properties": {}, "required": []});
    let mut object = json!({});
    let first = random.below(KEYS.len());
    for key in KEYS.iter().cycle().skip(first).take(1 + random.below(4 - depth.min(2))) {
        let (member_schema, member) = typed_value(random, depth, pieces);
        schema["properties"][key] = member_schema;
        match random.below(4) {
            0 => continue,
            1 => schema["required"].as_array_mut().unwrap().push(json!(key)),
            _ => {}
        }
        object[key] = member;
    }
    (schema, object)
}

/// Random calls, the tools that they are for, and the template's text for them.
struct Turn {
    chat: TextMessages,
    calls: Vec<(String, Value)>,
    text: String,
}

impl Turn {
    fn new(sample: Sample, renderer: &ChatRenderer, random: &mut Random, pieces: &[&str]) -> Self {
        let mut chat = TextMessages::new().add_message(Role::User, "?");
        let mut calls = Vec::new();
        let first = random.below(NAMES.len());
        let count = if sample == LLAMA { 1 } else { 1 + random.below(2) };
        for &name in NAMES.iter().cycle().skip(first).take(count) {
            let (schema, arguments) = typed_object(random, 0, pieces);
            chat.tools.push(Tool::new(name).with_parameters(schema).with_strict(true));
            calls.push((name.to_owned(), arguments));
        }
        let made = calls
            .iter()
            .map(|(name, arguments)| ToolCallResponse::new("call_1", name, arguments.to_string()));
        let answered = chat.clone().push(Message::new(Role::Assistant, "").with_tool_calls(made.collect()));
        let prompt = renderer.render(&chat).unwrap().text;
        let whole = renderer.render(&answered).unwrap().text;
        let text = whole.strip_prefix(&prompt).unwrap().strip_suffix("<|im_end|>(assistant)").unwrap();
        Self { chat, calls, text: text.into() }
    }
}

/// Python's raw strings cannot hold a quote before what looks like the next argument, so theirs have no commas.
fn pieces_for(sample: Sample, left_out: &[&str]) -> Vec<&'static str> {
    let is_kept = |piece: &&str| !left_out.contains(piece) && (sample != PYTHON || *piece != ",");
    PIECES.into_iter().filter(is_kept).collect()
}

#[test]
fn any_call_cut_at_any_byte_parses_back_to_itself() {
    let mut random = Random::new("round trip");
    for sample in DERIVED.into_iter().chain(RESPELT) {
        let renderer = renderer(&sample.template());
        // A string that nothing closes cannot be told from a quoted one, or keep the white space at its ends.
        let pieces =
            pieces_for(sample, if sample == UNQUOTED { &["\"", "'", ",", " ", "\n", "\t"] } else { &[] });
        for round in 0..ROUNDS {
            let Turn { chat, calls, text } = Turn::new(sample, &renderer, &mut random, &pieces);
            let parse = |pieces: &[&[u8]]| {
                let mut detokenizer = Detokenizer::new(Vec::new());
                let pieces: Vec<_> = pieces.iter().map(|bytes| detokenizer.push(bytes, true)).collect();
                Reply::of(OutputParser::new(&renderer.syntax, &chat, "").unwrap(), &pieces)
            };
            let bytes = text.as_bytes();
            let whole = parse(&[bytes]);
            assert_eq!((whole.parsed_calls(), whole.content.as_str()), (calls, ""), "{text}");
            // This has a cut at every byte at once. The first rounds also have each cut alone.
            assert_eq!(parse(&bytes.chunks(1).collect::<Vec<_>>()), whole, "{text}");
            for cut in (0..bytes.len()).filter(|_| round < 2) {
                assert_eq!(parse(&[&bytes[..cut], &bytes[cut..]]), whole, "{text} at {cut}");
            }
        }
    }
}

/// Whether the grammar of `chat` allows `text` as a whole reply.
fn allows(factory: &GrammarFactory, renderer: &ChatRenderer, chat: &TextMessages, text: &str) -> bool {
    let parser = OutputParser::new(&renderer.syntax, chat, "").unwrap();
    let context = ChatContext { chat, parser: &parser };
    let mut matcher = factory.matcher_for(&Constraint::None, Some(context)).unwrap().unwrap();
    text.bytes().chain([0]).all(|token| {
        let mut logits = [0.0; 256];
        matcher.apply_token_bitmask(&mut logits, true);
        logits[usize::from(token)] == 0.0 && matcher.accept_token(token.into()).is_ok()
    })
}

/// Each token is a byte, and the first ends a reply.
fn byte_grammars() -> GrammarFactory {
    GrammarFactory::new(Tokenizer::from_byte_ids(&["<end>"]).unwrap(), 256, &[0], &[])
}

#[test]
fn the_grammar_allows_any_call_as_the_template_writes_it() {
    let factory = byte_grammars();
    let mut random = Random::new("grammar");
    for sample in DERIVED {
        let renderer = renderer(&sample.template());
        // A grammar keeps a raw string's closing text out of it.
        let pieces = pieces_for(sample, if sample == PYTHON { &["'"] } else { &[] });
        for round in 0..ROUNDS / 2 {
            let Turn { mut chat, text, .. } = Turn::new(sample, &renderer, &mut random, &pieces);
            chat.tool_choice = if round % 2 == 0 { ToolChoice::Required } else { ToolChoice::Auto };
            assert!(allows(&factory, &renderer, &chat, &text), "{text}\n{:?}", chat.tools);
        }
    }
}

#[test]
fn nested_values_are_held_to_their_schema_in_every_notation() {
    let stop = json!({
        "type": "object",
        "properties": {
            "at": {"type": "string", "minLength": 2},
            "next": {"anyOf": [{"$ref": "#/$defs/stop"}, {"type": "null"}]},
            "wait": {"type": "integer", "maximum": 9},
        },
        "required": ["at"],
    });
    let stops = json!({"type": "array", "items": {"$ref": "#/$defs/stop"}, "minItems": 1, "maxItems": 2});
    let schema = json!({"properties": {"stops": stops}, "required": ["stops"], "$defs": {"stop": stop}});
    let mut chat = TextMessages::new().add_message(Role::User, "?");
    chat.tools.push(Tool::new("go").with_parameters(schema).with_strict(true));

    let factory = byte_grammars();
    let pier = json!({"at": "pier"});
    for sample in [GEMMA, PYTHON, NESTED_TAGS] {
        let renderer = renderer(&sample.template());
        // Python's strings are held to a length in double quotes.
        let spell = |text: String| if sample == PYTHON { text.replace("'pier'", "\"pier\"") } else { text };
        for (stops, is_valid) in [
            (json!([pier, {"at": "pier", "next": pier, "wait": 9}]), true),
            (json!([]), false),
            (json!([pier, pier, pier]), false),
            (json!([{"at": "p"}]), false),
            (json!([{"wait": 1}]), false),
            (json!([{"at": "pier", "wait": 10}]), false),
            (json!([{"at": "pier", "next": {"at": "pier", "wait": "long"}}]), false),
        ] {
            let call = ToolCallResponse::new("a", "go", json!({"stops": stops}).to_string());
            let answered = chat.clone().push(Message::new(Role::Assistant, "").with_tool_calls(vec![call]));
            let whole = renderer.render(&answered).unwrap().text;
            let text = spell(whole.split("(assistant)").nth(1).unwrap().replace("<|im_end|>", ""));
            assert_eq!(allows(&factory, &renderer, &chat, &text), is_valid, "{text}");
        }
    }
}
