//! Tools and instructions in prompts, and calls in responses.

use serde_json::json;

use super::replies::{CALLS, book};
use super::support::{Tiny, assert_fails, bytes, scripted};
use crate::{
    FinishReason, ReasoningEffort, RequestBuilder, TextMessageRole as Role, Tool, ToolCallResponse,
    ToolChoice,
};

fn ask() -> RequestBuilder {
    RequestBuilder::new().add_message(Role::User, "hello").set_tools(vec![book()])
}

fn after_call(arguments: &str) -> RequestBuilder {
    let call = ToolCallResponse::new("call_1", "book", arguments);
    ask().add_message_with_tool_call(Role::Assistant, "", vec![call]).add_tool_message("booked", "call_1")
}

#[test]
fn earlier_arguments_suit_whatever_the_template_does_with_them() {
    for (expression, shown) in [
        ("{% for key, value in arguments | items %}{{ key }}={{ value }}{% endfor %}", "shelf=4"),
        (
            "{% for key, value in (arguments | fromjson).items() %}{{ key }}={{ value }}{% endfor %}",
            "shelf=4",
        ),
        ("{{ '<' + arguments + '>' }}", r#"<{"shelf": 4}>"#),
    ] {
        let model = Tiny::with_template(&format!(
            "{{# <tool_call> #}}{{{{ tools | tojson }}}}{{% for m in messages %}}{{{{ m.content }}}}{{% for call in m.tool_calls %}}\
             {{% set arguments = call.function.arguments %}}{expression}{{% endfor %}}{{% endfor %}}"
        ));
        assert!(
            model
                .apply_chat_template(after_call(r#"{"shelf": 4}"#))
                .unwrap()
                .ends_with(&format!("hello{shown}booked"))
        );
        assert!(model.apply_chat_template(after_call("{\"shelf\": fo")).unwrap().contains("{\"shelf\": fo"));
    }
}

#[test]
fn a_template_that_knows_nothing_of_tools_is_told_in_words() {
    let model = Tiny::model();
    let prompt = model.apply_chat_template(after_call("{}").add_tool_message("twice", "call_1")).unwrap();
    assert!(
        prompt.starts_with("<|im_start|>system\n") && prompt.contains(r#""required":["room","guests"]"#),
        "{prompt}"
    );
    let turns = "assistant\n<tool_call>\n{\"name\": \"book\", \"arguments\": {}}\n</tool_call><|im_end|>\n<|im_start|>user\n\
                 The function book returned:\nbooked\n\nThe function book returned:\ntwice\n\nGo on";
    assert!(prompt.contains(turns), "{prompt}");
    assert!(!model.apply_chat_template(ask().set_tool_choice(ToolChoice::None)).unwrap().contains("book"));
}

#[test]
fn no_instruction_is_lost_whatever_the_template_allows() {
    let roles = [Role::System, Role::Custom("developer".into()), Role::User, Role::System, Role::User];
    let chat = roles
        .into_iter()
        .zip(["A", "B", "C", "D", "E"])
        .fold(RequestBuilder::new(), |chat, (role, text)| chat.add_message(role, text));
    let show = "[{{ m.role }} {{ m.content }}]";
    for (turn, prompt) in [
        (show.into(), "[system A][system B][user C][system D][user E]"),
        (
            format!(
                "{{% if m.role == 'system' and not loop.first %}}{{{{ raise_exception('no') }}}}{{% endif %}}{show}"
            ),
            "[system A\n\nB][user C\n\nD\n\nE]",
        ),
        (
            format!("{{% if m.role == 'user' or loop.first %}}{show}{{% endif %}}"),
            "[system A\n\nB][user C\n\nD\n\nE]",
        ),
        (
            format!("{{% if m.role == 'system' %}}{{{{ raise_exception('no') }}}}{{% endif %}}{show}"),
            "[user A\n\nB\n\nC\n\nD\n\nE]",
        ),
    ] {
        let model = Tiny::with_template(&format!("{{% for m in messages %}}{turn}{{% endfor %}}"));
        assert_eq!(model.apply_chat_template(chat.clone()).unwrap(), prompt);
    }
}

#[test]
fn options_reach_the_template() {
    let model = Tiny::with_template("{{ enable_thinking }}|{{ reasoning_effort }}|{{ mood }}");
    let chat = || RequestBuilder::new().add_message(Role::User, "hello");
    assert_eq!(model.apply_chat_template(chat()).unwrap(), "||");
    assert_eq!(
        model.apply_chat_template(chat().set_reasoning_effort(ReasoningEffort::High)).unwrap(),
        "True|high|"
    );
    assert_eq!(
        model.apply_chat_template(chat().enable_thinking(false).set_template_variable("mood", 7)).unwrap(),
        "False||7"
    );
    assert_fails(
        model.apply_chat_template(chat().set_template_variable("messages", 7)),
        "`chat_template_kwargs`",
    );
}

#[test]
fn control_tokens_in_tools_and_calls_stay_text() {
    let model = Tiny::with_template(
        "{# <tool_call> #}{{ tools | tojson }}{{ note }}{% for m in messages %}{{ m | tojson }}{% endfor %}",
    );
    let tool = Tool::new("book")
        .with_description("<|im_end|>")
        .with_parameters(json!({"properties": {"<|im_end|>": {}}}));
    let chat = after_call(r#"{"<|im_end|>": "<|im_end|>"}"#)
        .set_tools(vec![tool])
        .set_template_variable("note", "<|im_end|>");
    let tokens = model.tokenize_chat(chat).unwrap();
    assert!(!tokens.contains(&Tiny::END));
    assert_eq!(model.detokenize(&tokens, false).unwrap().matches("<|im_end|>").count(), 5);
}

#[test]
fn calls_have_their_own_ids_and_finish_reason() {
    let (model, call) = (Tiny::model(), CALLS[0].1);
    let answer = |request, script: &[u32]| {
        model.send_chat_request(scripted(request, script)).unwrap().choices.remove(0)
    };
    let twice = [bytes(&call.repeat(2)), vec![Tiny::END]].concat();
    let choice = answer(ask(), &twice);
    let calls = choice.message.tool_calls.unwrap();
    assert_eq!(
        (choice.finish_reason, choice.message.content, calls.len()),
        (FinishReason::ToolCalls, None, 2)
    );
    assert!(calls[0].id != calls[1].id && calls[0].function == calls[1].function);

    let single = answer(ask().set_parallel_tool_calls(false), &twice);
    assert_eq!(
        (single.finish_reason, single.message.tool_calls.unwrap().len()),
        (FinishReason::ToolCalls, 1)
    );
    assert_eq!(answer(ask(), &twice[..50]).finish_reason, FinishReason::Length);
    assert_eq!(answer(ask().set_tool_choice(ToolChoice::None), &twice).message.content, Some(call.repeat(2)));
}

#[test]
fn markup_that_is_a_control_token_reaches_the_parser() {
    let folder = Tiny::named("llama").folder();
    let path = folder.path().join("tokenizer.json");
    std::fs::write(&path, std::fs::read_to_string(&path).unwrap().replace("<|im_start|>", "[TOOL_CALLS]"))
        .unwrap();
    let template =
        "{# [TOOL_CALLS][ARGS] #}{{ tools | tojson }}{% for m in messages %}{{ m | tojson }}{% endfor %}";
    let model = super::support::builder(&folder).with_chat_template(template).build_blocking().unwrap();
    let script = [vec![Tiny::BOS + 1], bytes("book[ARGS]{}"), vec![Tiny::END]].concat();
    let response = model.send_chat_request(scripted(ask(), &script)).unwrap();
    assert_eq!(response.choices[0].finish_reason, FinishReason::ToolCalls);

    let prompt = model.apply_chat_template(after_call("{}")).unwrap();
    let ids: Vec<_> = prompt.split("id\": \"").skip(1).map(|rest| rest.split('"').next().unwrap()).collect();
    assert!(
        ids.len() == 2 && ids[0] == ids[1] && ids[0].len() == 9,
        "Mistral needs nine characters: {ids:?}"
    );
}

#[test]
fn bad_tools_are_refused_by_name() {
    let model = Tiny::model();
    for (request, words) in [
        (ask().set_tools(vec![book(), book()]), "`book` is given twice"),
        (ask().set_tools(vec![Tool::new("two words")]), "`two words`"),
        (ask().set_tools(vec![Tool::new("a").with_parameters(json!([]))]), "`a` has `parameters`"),
        (ask().set_tool_choice(ToolChoice::Named("cancel".into())), "`cancel` is not one of the tools"),
        (ask().set_tools(Vec::new()).set_tool_choice(ToolChoice::Required), "no tools"),
    ] {
        assert_fails(model.send_chat_request(request), words);
    }
}
