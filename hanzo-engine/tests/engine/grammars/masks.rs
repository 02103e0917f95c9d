//! What token bitmasks allow and what they cost, with a real vocabulary, whose tokens cross the boundaries of a grammar's parts.

use std::sync::LazyLock;

use hanzo_engine::{Constraint, Result, TextMessages, Tokenizer, Tool, ToolChoice};
use hanzo_engine_core::cancel;
use hanzo_engine_text::grammar::{ChatContext, GrammarFactory, GrammarMatcher};
use hanzo_engine_text::tool_parser::OutputParser;
use serde_json::{Value, json};

use super::object;
use crate::support::{REAL_MODEL, assert_fails, builder};
use crate::tool_parser::renderer;
use crate::tool_parser::samples::{HERMES, QWEN_XML, Sample};

const END: u32 = 2;

pub(super) static TOKENIZER: LazyLock<Tokenizer> =
    LazyLock::new(|| builder(REAL_MODEL).build_tokenizer_blocking().unwrap());
static FACTORY: LazyLock<GrammarFactory> =
    LazyLock::new(|| GrammarFactory::new(TOKENIZER.clone(), TOKENIZER.vocab_size(), &[END], &[]));

pub(super) fn compile(constraint: Constraint) -> Result<GrammarMatcher> {
    FACTORY.matcher_for(&constraint, None).map(Option::unwrap)
}

pub(super) fn schema_matcher(schema: Value) -> Result<GrammarMatcher> {
    compile(Constraint::JsonSchema(schema))
}

pub(super) fn tools_matcher(
    sample: Sample,
    tools: Vec<Tool>,
    tool_choice: ToolChoice,
) -> Result<GrammarMatcher> {
    let chat = TextMessages { tools, tool_choice, ..TextMessages::new() };
    let parser = OutputParser::new(&renderer(&sample.template()).syntax, &chat, "")?;
    FACTORY
        .matcher_for(&Constraint::None, Some(ChatContext { chat: &chat, parser: &parser }))
        .map(Option::unwrap)
}

/// Whether the masks allow the usual tokens of each piece in turn, and then the end.
pub(super) fn follows(matcher: &GrammarMatcher, pieces: &[&str]) -> Result<bool> {
    let mut matcher = matcher.fork();
    let tokens = pieces.iter().flat_map(|piece| TOKENIZER.encode(piece, false).unwrap());
    for token in tokens.chain([END]) {
        let mut logits = vec![0.0; token as usize + 1 + END as usize];
        matcher.apply_token_bitmask(&mut logits, true);
        if logits[token as usize] < 0.0 {
            return Ok(false);
        }
        matcher.accept_token(token)?;
    }
    Ok(true)
}

pub(super) fn allows(matcher: &GrammarMatcher, text: &str) -> bool {
    follows(matcher, &[text]).unwrap()
}

pub(super) fn hermes_call(name: &str, arguments: &str) -> String {
    format!("<tool_call>\n{{\"name\": \"{name}\", \"arguments\": {arguments}}}\n</tool_call>")
}

pub(super) fn xml_call(name: &str, key: &str, value: &str) -> String {
    format!(
        "<tool_call>\n<function={name}>\n<parameter={key}>\n{value}\n</parameter>\n</function>\n</tool_call>"
    )
}

/// The schema of an object with `count` optional strings.
pub(super) fn strings(count: usize) -> Value {
    let properties: Value =
        (0..count).map(|index| (format!("p{index}"), json!({"type": "string"}))).collect();
    json!({"type": "object", "properties": properties, "additionalProperties": false})
}

#[test]
fn one_of_is_enforced_where_its_branches_cannot_overlap_and_refused_elsewhere() {
    let integers = |min: i32, max: i32| json!({"type": "integer", "minimum": min, "maximum": max});
    let pattern = |pattern: &str| json!({"type": "string", "pattern": pattern});
    for branches in [
        json!([integers(0, 9), integers(1, 20)]),
        json!([{"type": "integer"}, {"type": "number"}]),
        json!([{"const": "7"}, pattern("^[0-9]+$")]),
        json!([{"type": "object", "required": ["a"]}, {"type": "object", "required": ["b"]}]),
        json!([{"type": "array", "items": {"type": "string"}}, {"type": "array", "items": {"type": "null"}}]),
    ] {
        assert_fails(schema_matcher(json!({"oneOf": branches})), "`oneOf` cannot be enforced");
        let lark =
            format!("start: %json {}", json!({"oneOf": branches, "x-guidance": {"coerce_one_of": true}}));
        assert_fails(compile(Constraint::Lark(lark)), "`oneOf` cannot be enforced");
    }

    let apart =
        json!([integers(0, 9), integers(10, 20), {"const": "auto"}, pattern("^[0-9]+$"), {"type": "null"}]);
    let apart = schema_matcher(json!({"oneOf": apart})).unwrap();
    assert!(["5", "20", "\"auto\"", "\"12\"", "null"].iter().all(|text| allows(&apart, text)));
    assert!(!allows(&apart, "21"));

    // A recursive tagged union, as Pydantic writes it.
    let either = json!({"oneOf": [{"$ref": "#/$defs/Box"}, {"$ref": "#/$defs/Toy"}], "discriminator": {"propertyName": "kind"}});
    let mut schema = object(json!({"gift": either}));
    schema["$defs"] = json!({
        "Box": object(json!({"holds": either, "kind": {"const": "box", "type": "string"}})),
        "Toy": object(json!({"kind": {"enum": ["ball", "kite"]}})),
    });
    let gifts = schema_matcher(schema).unwrap();
    assert!(allows(&gifts, r#"{"gift": {"holds": {"kind": "kite"}, "kind": "box"}}"#));
    assert!(!allows(&gifts, r#"{"gift": {"kind": "box"}}"#));
}

#[test]
fn a_keyword_is_enforced_or_refused_whichever_draft_is_named() {
    let draft_7 = "http://json-schema.org/draft-07/schema#";
    for (keyword, value) in [
        ("dependentRequired", json!({"a": ["b"]})),
        ("dependencies", json!({"a": ["b"]})),
        ("unevaluatedProperties", json!(false)),
        ("not", json!({"type": "null"})),
        ("const", json!(9_007_199_254_740_993_u64)),
        ("pattern", json!("(?=a)")),
    ] {
        assert_fails(schema_matcher(json!({keyword: value})), &format!("`{keyword}`"));
        assert_fails(schema_matcher(json!({"$schema": draft_7, keyword: value})), &format!("`{keyword}`"));
    }
    let first = json!([{"const": 1}]);
    let none = json!(false);
    for tuple in
        [json!({"prefixItems": first, "items": none}), json!({"items": first, "additionalItems": none})]
    {
        let tuple = schema_matcher(
            json!({"$schema": draft_7, "type": "array", "allOf": [tuple], "uniqueItems": false}),
        )
        .unwrap();
        assert!(allows(&tuple, "[1]") && !allows(&tuple, "[2]") && !allows(&tuple, "[1, 1]"));
    }
    for reference in ["#/components/a%20b", "#one", "one.json", "https://example.com/one.json#/$defs/own"] {
        let target = json!({"$id": "one.json", "$anchor": "one", "$ref": "#/$defs/own", "$defs": {"own": {"const": 1}}});
        let one = schema_matcher(json!({"$ref": reference, "components": {"a b": target}})).unwrap();
        assert!(allows(&one, "1") && !allows(&one, "2"), "{reference}");
    }
}

#[test]
fn a_bare_string_between_tags_is_held_to_its_schema() {
    let tool = |schema: Value| {
        vec![Tool::new("set").with_parameters(object(json!({"v": schema}))).with_strict(true)]
    };
    for (schema, good, bad) in [
        (json!({"type": "string", "pattern": "^[A-Z]{2}$|x/"}), ["AB", "a x/ b"], ["ABC", "x"]),
        (json!({"type": "string", "minLength": 2, "maxLength": 3}), ["éé", "a\nb"], ["a", "abcd"]),
        (json!({"anyOf": [{"const": "up"}, {"enum": ["down"]}]}), ["up", "down"], ["left", "upward"]),
    ] {
        let matcher = tools_matcher(QWEN_XML, tool(schema), ToolChoice::Required).unwrap();
        assert!(good.iter().all(|value| allows(&matcher, &xml_call("set", "v", value))), "{good:?}");
        assert!(!bad.iter().any(|value| allows(&matcher, &xml_call("set", "v", value))), "{bad:?}");
    }
    let date = tool(json!({"type": "string", "format": "date"}));
    assert_fails(tools_matcher(QWEN_XML, date, ToolChoice::Required), "`format` cannot be enforced");
}

#[test]
fn a_tool_that_is_not_strict_is_never_refused_for_its_schema() {
    let email = json!({"type": "string", "pattern": r"^(?!\.)(?!.*\.\.)[a-z.]+@[a-z.]+$"});
    let send = Tool::new("send").with_parameters(object(json!({"to": email})));
    let broken =
        Tool::new("broken").with_parameters(object(json!({"n": {"type": "integer", "minimum": "1"}})));
    let huge = Tool::new("huge").with_parameters(doubling_schema(30));
    let strict = Tool::new("other").with_strict(true);
    for (more, choice) in [(vec![], ToolChoice::Required), (vec![strict, broken, huge], ToolChoice::Auto)] {
        let tools = [vec![send.clone()], more].concat();
        let matcher = tools_matcher(HERMES, tools.clone(), choice.clone()).unwrap();
        assert!(allows(&matcher, &hermes_call("send", r#"{"to": "a@b.c"}"#)));
        assert!(!allows(&matcher, &hermes_call("send", r#"{"to": 7}"#)));
        assert_eq!(allows(&matcher, &hermes_call("broken", r#"{"n": 7}"#)), tools.len() > 1);
        assert!(allows(&tools_matcher(QWEN_XML, tools, choice).unwrap(), &xml_call("send", "to", "a@b.c")));
    }
    assert_fails(
        tools_matcher(HERMES, vec![send.with_strict(true)], ToolChoice::Auto),
        "the tool `send`: a `pattern`",
    );
}

/// Each definition refers twice to the next, with a keyword beside each reference.
fn doubling_schema(levels: usize) -> Value {
    let next = |level: usize| json!({"$ref": format!("#/$defs/d{level}"), "type": "object"});
    let mut definitions: Value = (0..levels)
        .map(|level| (format!("d{level}"), object(json!({"a": next(level + 1), "b": next(level + 1)}))))
        .collect();
    definitions[format!("d{levels}")] = object(json!({}));
    json!({"$ref": "#/$defs/d0", "$defs": definitions})
}

/// Each of these would take llguidance seconds or gigabytes.
#[test]
fn a_grammar_that_is_costly_to_compile_is_refused_before_that() {
    assert!(allows(&schema_matcher(doubling_schema(1)).unwrap(), r#"{"a": {}, "b": {}}"#));
    let too_long = "too long to compile";
    let either = |index: usize| json!({"anyOf": [{"required": [format!("a{index}")]}, {"required": [format!("b{index}")]}]});
    let mut counted = strings(1000);
    counted["minProperties"] = json!(1);
    let patterns = (0..40).map(|index| json!({"pattern": format!("a{index}")}));
    for (schema, words) in [
        (doubling_schema(14), too_long),
        (doubling_schema(100), too_long),
        (json!({"type": "object", "allOf": (0..30).map(either).collect::<Vec<_>>()}), "could come next"),
        (counted, "could come next"),
        (json!({"allOf": patterns.collect::<Vec<_>>()}), "more than 3 of `pattern`"),
        (json!({"pattern": "a?".repeat(2000)}), "optional parts"),
    ] {
        assert_fails(compile(Constraint::Lark(format!("start: %json {schema}"))), words);
        assert_fails(compile(Constraint::Llguidance(json!({"grammars": [{"json_schema": schema}]}))), words);
        assert_fails(schema_matcher(schema), words);
    }

    let chain = |len: usize, body: &str, last: &str| {
        let link = |index| format!("T{index}: {}\n", body.replace('T', &format!("T{}", index + 1)));
        format!("start: T0\n{}T{len}: {last}", (0..len).map(link).collect::<String>())
    };
    for (lark, words) in [
        (format!("start: {}", "[\"a\"]".repeat(40_000)), "parts"),
        (format!("start: {}", "(\"a\" | ) ".repeat(2000)), "optional parts"),
        (format!("start: {}", "\"a\"~0..1 ".repeat(1500)), "optional parts"),
        (format!("start: {}\nx: \"a\"?", "x ".repeat(2000)), "optional parts"),
        (format!("start: %lark {{\nstart: T\nT: {}\n}}", "[\"a\"]".repeat(2000)), "optional parts"),
        (chain(12, "T T", "/a?/"), "optional parts"),
        (chain(9000, "T \"b\"", "/[ab]/"), too_long),
        (format!("start: /(?i){}/", r"[\s\S]".repeat(1000)), too_long),
        (format!("start: /{}/", r"\w".repeat(100_000)), too_long),
        (format!("start: T\nT: /a/{}", " & /.*a.*/".repeat(400)), "more than 3 `&`"),
        ("start: s::0x0\ns::_ : s::incr(_) \"b\" | \"a\"".into(), "parametric"),
    ] {
        assert_fails(compile(Constraint::Lark(lark)), words);
    }
    // Marks in literals, classes and comments are not optional parts.
    let marks = "?*".repeat(2000);
    let plain = compile(Constraint::Lark(format!("start: /[{marks}]/ | \"{marks}\" // {marks}"))).unwrap();
    assert!(allows(&plain, "?"));

    let (_, caller) = flume::bounded(0);
    assert_fails(cancel::on_behalf_of(Some(caller), || schema_matcher(strings(1))), "cancelled");
}

#[test]
fn an_ambiguous_grammar_is_stopped_before_its_masks_are_slow() {
    let text = "the tide comes in ".repeat(20);
    let lark = |rule: &str| compile(Constraint::Lark(format!("start: s\ns: {rule} | /[a-z ]/"))).unwrap();
    assert!(allows(&lark("s /[a-z ]/"), &text));
    assert!(allows(&lark("s s"), &text[..40]));
    assert_fails(follows(&lark("s s"), &[&text]), "too costly to follow");
}

#[test]
fn an_object_may_have_a_thousand_optional_properties() {
    let matcher = schema_matcher(strings(1000)).unwrap();
    assert!(allows(&matcher, r#"{"p0": "a", "p999": "b"}"#));
    assert_fails(schema_matcher(strings(1001)), "more than 1000 `properties`");
}

#[test]
fn each_of_1024_tools_is_held_to_its_schema() {
    let tool = |index| Tool::new(format!("t{index}")).with_parameters(strings(10)).with_strict(true);
    let mut tools: Vec<_> = (0..1024).map(tool).collect();
    tools[102].parameters = Some(object(json!({"n": {"type": "integer"}})));
    let matcher = tools_matcher(HERMES, tools.clone(), ToolChoice::Required).unwrap();
    let text = r#"{"p9": "a"}"#;
    let number = r#"{"n": 1}"#;
    let two = |first: &str, second: &str| {
        format!("{}\n{}", hermes_call("t1023", first), hermes_call("t102", second))
    };
    assert!(allows(&matcher, &two(text, number)));
    assert!(!allows(&matcher, &two(number, number)) && !allows(&matcher, &two(text, text)));

    let matcher = tools_matcher(QWEN_XML, tools.clone(), ToolChoice::Required).unwrap();
    assert!(allows(&matcher, &xml_call("t102", "n", "1")) && !allows(&matcher, &xml_call("t102", "n", "a")));

    tools[10].parameters = Some(object(json!({"n": {"type": "integer", "minimum": 2, "maximum": 1}})));
    assert_fails(tools_matcher(HERMES, tools, ToolChoice::Required), "the tool `t10`");
}

#[test]
fn the_input_of_a_tool_follows_its_grammar_through_escapes_and_before_tags() {
    // Like the grammar of Codex's patches: lines of anything, each ended by a separate lexeme.
    let lark = "start: \"*** Begin\" LF line+ \"*** End\" LF?\nline: \"+\" /(.*)/ LF -> added\n\n%import common.LF\n";
    let tools = vec![
        Tool::new("patch").with_text_input(Constraint::Lark(lark.into())),
        Tool::new("note").with_text_input(Constraint::Regex("é.{2,}".into())),
        Tool::new("other").with_parameters(strings(2)),
    ];
    let json = tools_matcher(HERMES, tools.clone(), ToolChoice::Auto).unwrap();
    let xml = tools_matcher(QWEN_XML, tools, ToolChoice::Auto).unwrap();
    for (name, input, is_valid) in [
        ("patch", "*** Begin\n+say(\"a\\n\")\t</b>\u{1b}\n+\n*** End", true),
        ("patch", "*** Begin\n+a\n*** End\n", true),
        ("patch", "*** Begin\n+a\nb\n*** End", false),
        ("patch", "*** Begin\n+a\n", false),
        ("patch", "", false),
        ("note", "é <a> \"b\"", true),
        ("note", "éa", false),
        ("note", "éab\nc", false),
    ] {
        // No token crosses the start of an input.
        let escaped = Value::from(input).to_string();
        for (matcher, call, start) in [
            (&json, hermes_call(name, &format!("{{\"input\": {escaped}}}")), "\"input\": \""),
            (&xml, xml_call(name, "input", input), "<parameter=input>\n"),
        ] {
            let (head, rest) = call.split_at(call.find(start).unwrap() + start.len());
            assert_eq!(follows(matcher, &["Well. ", head, rest]).unwrap(), is_valid, "{call}");
        }
    }
    // The other tools, and prose, stay free.
    assert!(allows(&json, &hermes_call("other", r#"{"p1": 7, "p0": []}"#)) && allows(&json, "No need."));
    let unsound = Tool::new("unsound").with_text_input(Constraint::Lark("start: missing".into()));
    assert_fails(tools_matcher(HERMES, vec![unsound], ToolChoice::Auto), "the tool `unsound`");
}
