//! The markup of reasoning and of answers, derived from templates that spell them in different ways.

use hanzo_engine::{ReasoningEffort, TextMessageRole as Role, TextMessages};

use super::{ARGUMENTS, book, parse, renderer, reply};

const CALL: &str = "<call>book{\"room\": \"00750\", \"guests\": 12}</call>";

/// `turn` is Jinja for a message of the assistant, in which `calls` has its calls. `prompt_end` is an expression.
fn template(turn: &str, prompt_end: &str) -> String {
    format!(
        "{{{{ tools | tojson }}}}{{% for m in messages %}}<|{{{{ m.role }}}}|>{{% set calls %}}\
         {{% for call in m.tool_calls %}}<call>{{{{ call.function.name ~ call.function.arguments | tojson }}}}</call>\
         {{% endfor %}}{{% endset %}}{{% if m.role == 'assistant' %}}{turn}{{% else %}}{{{{ m.content }}}}{{% endif %}}\
         <|im_end|>{{% endfor %}}{{{{ '<|assistant|>' ~ ({prompt_end}) if add_generation_prompt }}}}"
    )
}

fn prompt(template: &str, thinks: bool) -> String {
    let mut chat = TextMessages::new().add_message(Role::User, "?");
    chat.enable_thinking = Some(thinks);
    chat.reasoning_effort = Some(ReasoningEffort::High);
    chat.tools.push(book());
    renderer(template).render(&chat).unwrap().text
}

#[test]
fn reasoning_has_whatever_tags_the_template_gives_it() {
    for (turn, prompt_end, thought, without_thought) in [
        // The model opens it.
        (
            "{{ '<plan>\\n' ~ m.reasoning_content ~ '\\n</plan>\\n' if m.reasoning_content }}{{ m.content or '' }}{{ calls }}",
            "''",
            "<plan>\nhmm\n</plan>\n",
            "",
        ),
        // The prompt opens it, in a tag of several tokens, or else opens the answer.
        (
            "<|open|>mind<|sep|>{{ m.reasoning }}<|close|>mind<|sep|><|open|>say<|sep|>{{ m.content or '' }}{{ calls }}",
            "'<|open|>mind<|sep|>' if enable_thinking else '<|open|>say<|sep|>'",
            "hmm<|close|>mind<|sep|><|open|>say<|sep|>",
            "",
        ),
        // The model declines to think by closing it.
        (
            "{{ '<m:t>' ~ m.thinking if m.thinking }}</m:t>{{ m.content or '' }}{{ calls }}",
            "''",
            "<m:t>hmm</m:t>",
            "</m:t>",
        ),
        // Only turns with calls keep it, as in Gemma 4.
        (
            "{{ '<|channel>thought\\n' ~ m.reasoning ~ '\\n<channel|>' if m.reasoning and calls }}{{ calls }}{{ m.content or '' }}",
            "'' if enable_thinking else '<|channel>thought\\n<channel|>'",
            "<|channel>thought\nhmm\n<channel|>",
            "",
        ),
        // Every prompt has it, and only the model's reasoning tells its two tags apart.
        (
            "<t:1>{{ m.reasoning_content }}</t:1>{{ m.content or '' }}{{ calls }}",
            "'<t:1>' if enable_thinking and reasoning_effort else '<t:1></t:1>'",
            "hmm</t:1>",
            "",
        ),
        // Only the prompt shows it.
        (
            "{{ m.content or '' }}{{ calls }}",
            "'<muse>' if enable_thinking else '<muse></muse>'",
            "hmm</muse>",
            "",
        ),
        // Words open it.
        (
            "{{ m.reasoning_content ~ '\\n[FINAL ANSWER]\\n' if m.reasoning_content }}{{ m.content or '' }}{{ calls }}",
            "'My steps:\\n' if enable_thinking else ''",
            "hmm\n[FINAL ANSWER]\n",
            "",
        ),
    ] {
        let template = template(turn, prompt_end);
        let [thinking, plain] = [true, false].map(|thinks| prompt(&template, thinks));
        assert_eq!(
            parse(&template, &thinking, &format!("{thought}Nine")),
            reply("hmm", "Nine", &[]),
            "{turn}"
        );
        assert_eq!(
            parse(&template, &thinking, &format!("{thought}{CALL}")),
            reply("hmm", "", &[ARGUMENTS]),
            "{turn}"
        );
        assert_eq!(
            parse(&template, &plain, &format!("{without_thought}Nine")),
            reply("", "Nine", &[]),
            "{turn}"
        );
    }
}

#[test]
fn a_reply_may_be_a_series_of_messages() {
    let turn = "{{ ' to=self<|message|>' ~ m.reasoning_content ~ '<|eom|><|assistant|>' if m.reasoning_content }}\
                {{ (' to=aside' if calls else ' to=user') ~ '<|message|>' ~ m.content if m.content }}\
                {{ '<|eom|><|assistant|>' if m.content and calls }}{% for call in m.tool_calls %}\
                {{ '<|eom|><|assistant|>' if not loop.first }} to={{ call.function.name }}<|message|>\
                <call name=\"{{ call.function.name }}\">{{ call.function.arguments | tojson }}</call>{% endfor %}";
    let template = template(turn, "''");
    let call = format!(" to=book<|message|><call name=\"book\">{ARGUMENTS}</call>");
    let thought = " to=self<|message|>hmm";
    for (messages, expected) in [
        (vec![" to=user<|message|>Go to=sea"], reply("", "Go to=sea", &[])),
        (vec![thought, " to=user<|message|>Nine"], reply("hmm", "Nine", &[])),
        (vec![thought, &call, &call], reply("hmm", "", &[ARGUMENTS; 2])),
        (vec![thought, " to=aside<|message|>Wait.", &call], reply("hmm", "Wait.", &[ARGUMENTS])),
    ] {
        assert_eq!(
            parse(&template, &prompt(&template, true), &messages.join("<|eom|><|assistant|>")),
            expected
        );
    }
}

#[test]
fn the_tags_around_an_answer_are_not_part_of_it() {
    let template = template("{{ '<|say|>' ~ m.content ~ '<|/say|>' if m.content }}{{ calls }}", "''");
    assert_eq!(parse(&template, "", "<|say|>Nine<|/say|>"), reply("", "Nine", &[]));
    assert_eq!(
        parse(&template, "", &format!("<|say|>Wait.<|/say|>{CALL}")),
        reply("", "Wait.", &[ARGUMENTS])
    );
}
