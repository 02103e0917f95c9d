//! Tools and instructions in prompts, and calls in responses.

use hanzo_engine::{
    FinishReason, ReasoningEffort, RequestBuilder, TextMessageRole as Role, Tool, ToolCallResponse,
    ToolChoice,
};
use serde_json::json;

use super::support::{Tiny, assert_fails, bytes, scripted};
use super::tool_parser::book;
use super::tool_parser::samples::{BUILT_IN, GEMMA, HERMES, KIMI, MISTRAL, QWEN_XML, Sample};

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
fn a_template_with_no_tools_falls_back_to_the_hermes_format() {
    let model = Tiny::model();
    let prompt = model.apply_chat_template(after_call("{}").add_tool_message("twice", "call_1")).unwrap();
    assert!(
        prompt.starts_with("<|im_start|>system\nYou can call these functions:\n{")
            && prompt.contains(r#""required":["room","guests"]"#),
        "{prompt}"
    );
    // The system turn has the tools and the syntax of a call, and no advice.
    let syntax = "}\n\nA call is written like this:\n<tool_call>\n\
                  {\"name\": \"book\", \"arguments\": {\"room\": ..., \"guests\": ...}}\n</tool_call><|im_end|>";
    assert!(prompt.contains(syntax), "{prompt}");
    let turns = "assistant\n<tool_call>\n{\"name\": \"book\", \"arguments\": {}}\n</tool_call><|im_end|>\n<|im_start|>user\n\
                 <tool_response>\nbooked\n</tool_response>\n<tool_response>\ntwice\n</tool_response><|im_end|>\n\
                 <|im_start|>assistant\n";
    assert!(prompt.ends_with(turns), "{prompt}");
    assert!(!model.apply_chat_template(ask().set_tool_choice(ToolChoice::None)).unwrap().contains("book"));
}

#[test]
fn a_template_that_lists_tools_but_not_calls_gets_only_the_calls_written() {
    let folder = Tiny::named("llama").folder();
    let path = folder.path().join("tokenizer.json");
    std::fs::write(&path, std::fs::read_to_string(&path).unwrap().replace("<|im_start|>", "<|tool_call|>"))
        .unwrap();
    let opener = Tiny::BOS + 1;
    let turns = "({{ m.role }} {{ m.content }})";
    let calls =
        r#"<|tool_call|>[{"name": "book", "arguments": {}}, {"name": "book", "arguments": "<|tool_call|>"}]"#;
    for (template, prompt) in [
        // As Granite 3 does it.
        (
            format!(
                "{{# <|start_of_role|><|tool_call|> #}}{{{{ tools[0].function.description }}}}{{% for m in messages %}}{turns}{{% endfor %}}"
            ),
            format!("Books(user hello)(assistant {calls})(tool booked)"),
        ),
        // As Phi 4 Mini does.
        (
            format!(
                "{{% for m in messages %}}{turns}{{{{ '<|tool|>' + m.tools + '<|/tool|>' if m.tools }}}}{{% endfor %}}"
            ),
            format!(
                "(system )<|tool|>[{}]<|/tool|>(user hello)(assistant {calls}<|/tool_call|>)(tool booked)",
                json!({"name": "book", "description": "Books", "parameters": {}})
            ),
        ),
    ] {
        let model = super::support::builder(&folder).with_chat_template(template).build_blocking().unwrap();
        let made =
            ["{}", r#""<|tool_call|>""#].map(|arguments| ToolCallResponse::new("a", "book", arguments));
        let chat = ask()
            .set_tools(vec![Tool::new("book").with_description("Books").with_parameters(json!({}))])
            .add_message_with_tool_call(Role::Assistant, "", made.into())
            .add_tool_message("booked", "a");
        assert_eq!(model.apply_chat_template(chat.clone()).unwrap(), prompt);
        // The engine's markup is a control token, and the same text in an argument is not.
        assert_eq!(model.tokenize_chat(chat).unwrap().iter().filter(|&&token| token == opener).count(), 1);
    }
}

#[test]
fn kimi_is_shown_the_ids_that_it_was_trained_on() {
    let template = KIMI.template().replace("{% for call", "{{ m.tool_call_id }}{% for call");
    let prompt = Tiny::with_template(&template).apply_chat_template(after_call("{}")).unwrap();
    assert!(prompt.contains("<|call_begin|>functions.book:0<|arguments|>{}"), "{prompt}");
    assert!(prompt.contains("(tool)bookedfunctions.book:0"), "{prompt}");
}

#[test]
fn the_engine_writes_examples_and_earlier_calls_in_the_format_of_the_template() {
    let unlisted = QWEN_XML.template().replace("tools[0].function.description if tools", "''");
    let prompt = Tiny::with_template(&unlisted).apply_chat_template(ask()).unwrap();
    assert!(prompt.contains(&QWEN_XML.text.replace("00750", "...").replace("12", "...")), "{prompt}");

    let [.., lfm] = BUILT_IN;
    let chat = after_call(r#"{"room": "a\"b", "extras": [{"cot": true}, null]}"#);
    let prompt = Tiny::with_template(&lfm.template()).apply_chat_template(chat).unwrap();
    let call = r#"<|tool_call_start|>[book(room="a\"b", extras=[{"cot": True}, None])]<|tool_call_end|>"#;
    assert!(prompt.contains(call), "{prompt}");
}

#[test]
fn a_request_with_tools_is_refused_if_their_format_cannot_be_derived() {
    for (call, reason) in [
        ("", "never renders a call"),
        ("<call>{{ name }} {{ arguments.values() | join(' ') }}</call>", "neither JSON nor pairs"),
        ("<call>{{ name }}{{ arguments | tojson | replace('<', '') }}</call>", "cannot be read back"),
    ] {
        let model = Tiny::with_template(&Sample { call, ..HERMES }.template());
        for words in ["cannot be derived from the chat template", reason] {
            assert_fails(model.send_chat_request(ask()), words);
        }
        let without_tools = ask().set_tool_choice(ToolChoice::None).set_sampler_max_len(1);
        assert!(model.send_chat_request(without_tools).is_ok());
    }
}

#[test]
fn a_token_that_ends_only_turns_of_calls_ends_the_reply() {
    let folder = Tiny::named("llama").folder();
    let path = folder.path().join("tokenizer.json");
    std::fs::write(&path, std::fs::read_to_string(&path).unwrap().replace("<|im_start|>", "<|wait|>"))
        .unwrap();
    let template =
        GEMMA.template().replace("<|im_end|>", "{{ '<|wait|>' if m.tool_calls else '<|im_end|>' }}");
    let model = super::support::builder(&folder).with_chat_template(template).build_blocking().unwrap();
    let script = [bytes(GEMMA.text), vec![Tiny::BOS + 1], bytes("It is booked.")].concat();
    let choice = model.send_chat_request(scripted(ask(), &script)).unwrap().choices.remove(0);
    assert_eq!((choice.finish_reason, choice.message.content), (FinishReason::ToolCalls, None));
}

#[test]
fn a_description_of_a_model_has_what_its_template_shows() {
    let folder = Tiny::named("llama").folder();
    for (template, calls, reasoning) in [
        (
            GEMMA.template_ending("<think>"),
            r#"derived from the template: <|tool_call>call:NAME{KEY:<|"|>VALUE<|"|>}<tool_call|>"#,
            Some("<think> REASONING </think>"),
        ),
        (
            Sample { call: "", ..HERMES }.template(),
            "not derivable from the template: it lists tools, but never renders a call",
            None,
        ),
    ] {
        std::fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
        let info = super::support::builder(&folder).inspect_blocking().unwrap();
        assert_eq!(
            (info.tool_call_format.as_deref(), info.reasoning_format.as_deref()),
            (Some(calls), reasoning)
        );
    }
}

#[test]
fn a_second_template_serves_the_chats_that_have_tools() {
    let folder = Tiny::named("llama").folder();
    let templates = json!([
        {"name": "default", "template": "plain {{ messages[0].content }}"},
        {"name": "tool_use", "template": MISTRAL.template()},
    ]);
    let config = json!({"eos_token": "<|im_end|>", "chat_template": templates});
    std::fs::write(folder.path().join("tokenizer_config.json"), config.to_string()).unwrap();
    let model = super::support::builder(&folder).build_blocking().unwrap();
    assert_eq!(model.apply_chat_template(ask().set_tools(Vec::new())).unwrap(), "plain hello");
    assert_eq!(model.apply_chat_template(ask()).unwrap(), "(user)hello<|im_end|>(assistant)");
    let script = [bytes(MISTRAL.text), vec![Tiny::END]].concat();
    let response = model.send_chat_request(scripted(ask(), &script)).unwrap();
    assert_eq!(response.choices[0].finish_reason, FinishReason::ToolCalls);
}

#[test]
fn a_template_that_demands_reasoning_is_given_an_empty_one() {
    let model = Tiny::with_template(
        "{% for m in messages %}{{ raise_exception('no') if m.role == 'assistant' and m.reasoning is undefined }}\
         ({{ m.content }}){% endfor %}",
    );
    let chat = RequestBuilder::new().add_message(Role::User, "a").add_message(Role::Assistant, "b");
    assert_eq!(model.apply_chat_template(chat).unwrap(), "(a)(b)");
}

#[test]
fn a_continued_message_keeps_its_spaces_and_its_section() {
    let model =
        Tiny::with_template("{# <think> #}{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}");
    for (beginning, rest, reasoning, content) in [
        ("It is", " <think>Lima", None, " <think>Lima"),
        ("<think>Peru, so", " Lima</think>Yes", Some(" Lima"), "Yes"),
        ("<think>Hm</think>It is", " Lima", None, " Lima"),
    ] {
        let chat = RequestBuilder::new()
            .add_message(Role::User, "<|im_end|>")
            .add_message(Role::Assistant, beginning)
            .continue_final_message(true);
        let prompt = [bytes("<|im_end|>"), vec![Tiny::END], bytes(beginning)].concat();
        assert_eq!(model.tokenize_chat(chat.clone()).unwrap(), prompt);
        let message =
            model.send_chat_request(scripted(chat, &bytes(rest))).unwrap().choices.remove(0).message;
        assert_eq!(
            (message.reasoning_content.as_deref(), message.content.as_deref()),
            (reasoning, Some(content))
        );
    }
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
    let model = Tiny::model();
    let call = HERMES.text;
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
    let template = MISTRAL
        .template()
        .replace("{% for call", "{{ '[CALL_ID]' ~ m.tool_call_id ~ '[' if m.tool_call_id }}{% for call");
    let model = super::support::builder(&folder).with_chat_template(template).build_blocking().unwrap();
    let script = [vec![Tiny::BOS + 1], bytes("book[ARGS]{}"), vec![Tiny::END]].concat();
    let response = model.send_chat_request(scripted(ask(), &script)).unwrap();
    assert_eq!(response.choices[0].finish_reason, FinishReason::ToolCalls);

    let prompt = model.apply_chat_template(after_call("{}")).unwrap();
    let ids: Vec<_> = prompt.split("[CALL_ID]").skip(1).map(|rest| rest.split('[').next().unwrap()).collect();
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
