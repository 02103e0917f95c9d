//! How each family of models writes its reasoning and its tool calls.

/// The tags around reasoning.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ReasoningTags {
    pub open: &'static str,
    pub close: &'static str,
}

const REASONING_TAGS: [ReasoningTags; 3] = [
    ReasoningTags { open: "<think>", close: "</think>" },
    ReasoningTags { open: "[THINK]", close: "[/THINK]" },
    ReasoningTags { open: "<seed:think>", close: "</seed:think>" },
];

impl ReasoningTags {
    pub fn detect(template: &str, has_token: impl Fn(&str) -> bool) -> Option<Self> {
        let in_template =
            REASONING_TAGS.iter().find(|tags| template.contains(tags.open) || template.contains(tags.close));
        in_template.or(REASONING_TAGS.iter().find(|tags| has_token(tags.close))).copied()
    }
}

/// One way to write tool calls.
#[derive(Debug, PartialEq)]
pub struct ToolCallFormat {
    /// A template that holds all of these uses this format.
    template_signs: &'static [&'static str],
    /// The text that tells a call from prose.
    pub opener: &'static str,
    pub body: CallBody,
    /// Wrappers that say nothing, and are dropped wherever they are.
    pub wrappers: &'static [&'static str],
    /// How the model was trained to write it: what comes before the first call, before each name,
    /// between a name and its arguments, after those, between calls, and after the last.
    pub spelling: [&'static str; 6],
}

/// What follows the opener.
#[derive(Debug, PartialEq)]
pub enum CallBody {
    /// A JSON object with the name and the arguments, or a list of them.
    Object,
    /// The name, and after some punctuation a JSON object of the arguments.
    NameThenJson,
    /// The name, then each argument between tags.
    Tagged(ArgumentTags),
}

#[derive(Debug, PartialEq)]
pub struct ArgumentTags {
    pub key: &'static str,
    pub key_end: &'static str,
    /// What comes between a key's end and its value, for strings and for other values.
    pub value: [&'static str; 2],
    pub value_end: &'static str,
    /// Written after each argument, and if `padded` then on both sides of its value too.
    pub newline: &'static str,
    pub padded: bool,
    pub call_end: &'static str,
}

pub const HARMONY_MESSAGE: &str = "<|message|>";
pub const HARMONY_END: &str = "<|end|>";

const TOOL_CALL: &[&str] = &["<tool_call>", "</tool_call>"];
const DEEPSEEK: &[&str] =
    &["<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>", "<｜tool▁call▁end｜>", "<｜tool▁sep｜>"];
const GLM_TAGS: ArgumentTags = ArgumentTags {
    key: "<arg_key>",
    key_end: "</arg_key>",
    value: ["<arg_value>"; 2],
    value_end: "</arg_value>",
    newline: "",
    padded: false,
    call_end: "</tool_call>",
};
const DSML_TAGS: ArgumentTags = ArgumentTags {
    key: "<｜DSML｜parameter name=\"",
    key_end: "\"",
    value: [" string=\"true\">", " string=\"false\">"],
    value_end: "</｜DSML｜parameter>",
    newline: "\n",
    padded: false,
    call_end: "</｜DSML｜invoke>",
};

/// Hermes and Qwen 2.5 and 3. A model whose template knows nothing of tools is taught this one.
pub static HERMES: ToolCallFormat = ToolCallFormat {
    template_signs: &["<tool_call>"],
    opener: "<tool_call>",
    body: CallBody::Object,
    wrappers: &["</tool_call>"],
    spelling: ["", "<tool_call>\n{\"name\": \"", "\", \"arguments\": ", "}\n</tool_call>", "\n", ""],
};

/// GPT-OSS, in which reasoning, answers and calls are all messages with a header.
pub static HARMONY: ToolCallFormat = ToolCallFormat {
    template_signs: &["<|channel|>", HARMONY_MESSAGE, "<|call|>"],
    opener: "to=functions.",
    body: CallBody::NameThenJson,
    wrappers: &["<|start|>", "<|channel|>", "<|constrain|>", HARMONY_MESSAGE, HARMONY_END],
    spelling: ["", "<|channel|>commentary to=functions.", " <|constrain|>json<|message|>", "", "", ""],
};

/// Kimi K2, which writes a colon and the call's number after each name.
pub static KIMI: ToolCallFormat = ToolCallFormat {
    template_signs: &["<|tool_calls_section_begin|>", "<|tool_call_argument_begin|>"],
    opener: "<|tool_call_begin|>functions.",
    body: CallBody::NameThenJson,
    wrappers: &["<|tool_calls_section_begin|>", "<|tool_calls_section_end|>", "<|tool_call_end|>"],
    spelling: [
        "<|tool_calls_section_begin|>",
        "<|tool_call_begin|>functions.",
        ":0<|tool_call_argument_begin|>",
        "<|tool_call_end|>",
        "",
        "<|tool_calls_section_end|>",
    ],
};

/// The first whose signs match is the one.
pub static TOOL_CALL_FORMATS: [&ToolCallFormat; 15] = [
    &HARMONY,
    // Qwen 3 Coder and 3.5.
    &ToolCallFormat {
        template_signs: &["<tool_call>", "<function=", "<parameter="],
        opener: "<function=",
        body: CallBody::Tagged(ArgumentTags {
            key: "<parameter=",
            key_end: ">",
            value: [""; 2],
            value_end: "</parameter>",
            newline: "\n",
            padded: true,
            call_end: "</function>",
        }),
        wrappers: TOOL_CALL,
        spelling: ["", "<tool_call>\n<function=", ">\n", "</function>\n</tool_call>", "\n", ""],
    },
    // GLM 4.5 and 4.6, then 4.7 and later.
    &ToolCallFormat {
        template_signs: &["</arg_key>\n<arg_value>"],
        opener: "<tool_call>",
        body: CallBody::Tagged(ArgumentTags { value: ["\n<arg_value>"; 2], newline: "\n", ..GLM_TAGS }),
        wrappers: &[],
        spelling: ["", "<tool_call>", "\n", "</tool_call>", "\n", ""],
    },
    &ToolCallFormat {
        template_signs: &["<arg_key>"],
        opener: "<tool_call>",
        body: CallBody::Tagged(GLM_TAGS),
        wrappers: &[],
        spelling: ["", "<tool_call>", "", "</tool_call>", "", ""],
    },
    &HERMES,
    // Mistral, since Small 3.2 and before it.
    &ToolCallFormat {
        template_signs: &["[TOOL_CALLS]", "[ARGS]"],
        opener: "[TOOL_CALLS]",
        body: CallBody::NameThenJson,
        wrappers: &["[ARGS]", "[CALL_ID]"],
        spelling: ["", "[TOOL_CALLS]", "[ARGS]", "", "", ""],
    },
    &ToolCallFormat {
        template_signs: &["[TOOL_CALLS]"],
        opener: "[TOOL_CALLS]",
        body: CallBody::Object,
        wrappers: &[],
        spelling: ["[TOOL_CALLS][", "{\"name\": \"", "\", \"arguments\": ", "}", ", ", "]"],
    },
    // DeepSeek V3.2, then V3 and R1, then V3.1.
    &ToolCallFormat {
        template_signs: &["｜DSML｜", "function_calls>"],
        opener: "<｜DSML｜invoke name=\"",
        body: CallBody::Tagged(DSML_TAGS),
        wrappers: &["<｜DSML｜function_calls>", "</｜DSML｜function_calls>", "｜DSML｜"],
        spelling: [
            "<｜DSML｜function_calls>\n",
            "<｜DSML｜invoke name=\"",
            "\">\n",
            "</｜DSML｜invoke>\n",
            "",
            "</｜DSML｜function_calls>",
        ],
    },
    &ToolCallFormat {
        template_signs: &["<｜tool▁sep｜>", "```json"],
        opener: "<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
        body: CallBody::NameThenJson,
        wrappers: DEEPSEEK,
        spelling: [
            "<｜tool▁calls▁begin｜>",
            "<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
            "\n```json\n",
            "\n```<｜tool▁call▁end｜>",
            "\n",
            "<｜tool▁calls▁end｜>",
        ],
    },
    &ToolCallFormat {
        template_signs: &["<｜tool▁sep｜>"],
        opener: "<｜tool▁call▁begin｜>",
        body: CallBody::NameThenJson,
        wrappers: DEEPSEEK,
        spelling: [
            "<｜tool▁calls▁begin｜>",
            "<｜tool▁call▁begin｜>",
            "<｜tool▁sep｜>",
            "<｜tool▁call▁end｜>",
            "",
            "<｜tool▁calls▁end｜>",
        ],
    },
    // DeepSeek V4.
    &ToolCallFormat {
        template_signs: &["｜DSML｜", "tool_calls>"],
        opener: "<｜DSML｜invoke name=\"",
        body: CallBody::Tagged(DSML_TAGS),
        wrappers: &["<｜DSML｜tool_calls>", "</｜DSML｜tool_calls>", "｜DSML｜"],
        spelling: [
            "<｜DSML｜tool_calls>\n",
            "<｜DSML｜invoke name=\"",
            "\">\n",
            "</｜DSML｜invoke>\n",
            "",
            "</｜DSML｜tool_calls>",
        ],
    },
    &KIMI,
    // Granite 3.
    &ToolCallFormat {
        template_signs: &["<|start_of_role|>", "<|tool_call|>"],
        opener: "<|tool_call|>",
        body: CallBody::Object,
        wrappers: &[],
        spelling: ["<|tool_call|>[", "{\"name\": \"", "\", \"arguments\": ", "}", ", ", "]"],
    },
    // Phi 4 Mini.
    &ToolCallFormat {
        template_signs: &["<|tool|>", "<|/tool|>"],
        opener: "<|tool_call|>",
        body: CallBody::Object,
        wrappers: &["<|/tool_call|>"],
        spelling: ["<|tool_call|>[", "{\"name\": \"", "\", \"arguments\": ", "}", ", ", "]<|/tool_call|>"],
    },
    // Llama 3, whose calls are bare JSON.
    &ToolCallFormat {
        template_signs: &["<|start_header_id|>ipython", "\"parameters\": "],
        opener: "{",
        body: CallBody::Object,
        wrappers: &["<|python_tag|>"],
        spelling: ["", "{\"name\": \"", "\", \"parameters\": ", "}", "", ""],
    },
];

impl ToolCallFormat {
    pub fn detect(template: &str) -> Option<&'static Self> {
        TOOL_CALL_FORMATS
            .into_iter()
            .find(|format| format.template_signs.iter().all(|sign| template.contains(sign)))
    }

    /// Whether prose could open a call by chance, so that only a known tool's name makes it one.
    pub fn is_bare(&self) -> bool {
        self.opener == "{"
    }

    /// Whether a turn can hold several calls.
    pub fn allows_parallel_calls(&self) -> bool {
        !self.is_bare() && *self != HARMONY
    }
}

/// One model's ways.
#[derive(Clone, Copy, Debug)]
pub struct ChatSyntax {
    pub reasoning: Option<ReasoningTags>,
    pub tool_calls: &'static ToolCallFormat,
}

impl ChatSyntax {
    pub fn is_harmony(&self) -> bool {
        *self.tool_calls == HARMONY
    }

    /// Whether a control token with this text is part of the markup, and so must reach the parser.
    pub fn is_markup_token(&self, token: &str) -> bool {
        let calls = self.tool_calls;
        let tags = match &calls.body {
            CallBody::Tagged(tags) => vec![tags.key, tags.key_end, tags.value[0], tags.value_end],
            _ => Vec::new(),
        };
        let thinking = self.reasoning.iter().flat_map(|tags| [tags.open, tags.close]);
        let mut markup = thinking.chain(calls.spelling).chain(calls.wrappers.iter().copied()).chain(tags);
        markup.any(|text| text.contains(token))
    }
}
