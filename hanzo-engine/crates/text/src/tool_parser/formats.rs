//! The table of tool-call formats, which drives detection, the streaming parser and the grammar.
//!
//! To support another family of models, add a row to [`TOOL_CALL_FORMATS`].

use super::syntax::{ArgumentTags, CallBody, CallSpelling, ToolCallFormat};

pub(crate) const HARMONY_MESSAGE: &str = "<|message|>";
pub(crate) const HARMONY_END: &str = "<|end|>";

const NO_TEXT: CallSpelling = CallSpelling {
    before_calls: "",
    before_name: "",
    before_arguments: "",
    after_arguments: "",
    between_calls: "",
    after_calls: "",
};
const TOOL_CALL_TAGS: &[&str] = &["<tool_call>", "</tool_call>"];
const DEEPSEEK_WRAPPERS: &[&str] =
    &["<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>", "<｜tool▁call▁end｜>", "<｜tool▁sep｜>"];
const GLM_TAGS: ArgumentTags = ArgumentTags {
    key_start: "<arg_key>",
    key_end: "</arg_key>",
    string_start: "<arg_value>",
    json_start: "<arg_value>",
    value_end: "</arg_value>",
    newline: "",
    padded: false,
    call_end: "</tool_call>",
};
const DSML_TAGS: ArgumentTags = ArgumentTags {
    key_start: "<｜DSML｜parameter name=\"",
    key_end: "\"",
    string_start: " string=\"true\">",
    json_start: " string=\"false\">",
    value_end: "</｜DSML｜parameter>",
    newline: "\n",
    padded: false,
    call_end: "</｜DSML｜invoke>",
};

/// Hermes and Qwen 2.5 and 3. It is also the fallback for a template that has no tools.
pub(crate) static HERMES: ToolCallFormat = ToolCallFormat {
    template_signs: &["<tool_call>"],
    opener: "<tool_call>",
    body: CallBody::Object,
    wrappers: &["</tool_call>"],
    spelling: CallSpelling {
        before_name: "<tool_call>\n{\"name\": \"",
        before_arguments: "\", \"arguments\": ",
        after_arguments: "}\n</tool_call>",
        between_calls: "\n",
        ..NO_TEXT
    },
};

/// GPT-OSS, in which reasoning, answers and calls are all messages with a header.
pub(super) static HARMONY: ToolCallFormat = ToolCallFormat {
    template_signs: &["<|channel|>", HARMONY_MESSAGE, "<|call|>"],
    opener: "to=functions.",
    body: CallBody::NameThenJson,
    wrappers: &["<|start|>", "<|channel|>", "<|constrain|>", HARMONY_MESSAGE, HARMONY_END],
    spelling: CallSpelling {
        before_name: "<|channel|>commentary to=functions.",
        before_arguments: " <|constrain|>json<|message|>",
        ..NO_TEXT
    },
};

/// Kimi K2, which writes a colon and the call's number after each name.
pub(crate) static KIMI: ToolCallFormat = ToolCallFormat {
    template_signs: &["<|tool_calls_section_begin|>", "<|tool_call_argument_begin|>"],
    opener: "<|tool_call_begin|>functions.",
    body: CallBody::NameThenJson,
    wrappers: &["<|tool_calls_section_begin|>", "<|tool_calls_section_end|>", "<|tool_call_end|>"],
    spelling: CallSpelling {
        before_calls: "<|tool_calls_section_begin|>",
        before_name: "<|tool_call_begin|>functions.",
        before_arguments: ":0<|tool_call_argument_begin|>",
        after_arguments: "<|tool_call_end|>",
        after_calls: "<|tool_calls_section_end|>",
        ..NO_TEXT
    },
};

/// Every format. A template's format is the first whose signs it holds, so the more specific come earlier.
pub static TOOL_CALL_FORMATS: [&ToolCallFormat; 15] = [
    &HARMONY,
    // Qwen 3 Coder and 3.5.
    &ToolCallFormat {
        template_signs: &["<tool_call>", "<function=", "<parameter="],
        opener: "<function=",
        body: CallBody::Tagged(ArgumentTags {
            key_start: "<parameter=",
            key_end: ">",
            string_start: "",
            json_start: "",
            value_end: "</parameter>",
            newline: "\n",
            padded: true,
            call_end: "</function>",
        }),
        wrappers: TOOL_CALL_TAGS,
        spelling: CallSpelling {
            before_name: "<tool_call>\n<function=",
            before_arguments: ">\n",
            after_arguments: "</function>\n</tool_call>",
            between_calls: "\n",
            ..NO_TEXT
        },
    },
    // GLM 4.5 and 4.6.
    &ToolCallFormat {
        template_signs: &["</arg_key>\n<arg_value>"],
        opener: "<tool_call>",
        body: CallBody::Tagged(ArgumentTags {
            string_start: "\n<arg_value>",
            json_start: "\n<arg_value>",
            newline: "\n",
            ..GLM_TAGS
        }),
        wrappers: &[],
        spelling: CallSpelling {
            before_name: "<tool_call>",
            before_arguments: "\n",
            after_arguments: "</tool_call>",
            between_calls: "\n",
            ..NO_TEXT
        },
    },
    // GLM 4.7 and later.
    &ToolCallFormat {
        template_signs: &["<arg_key>"],
        opener: "<tool_call>",
        body: CallBody::Tagged(GLM_TAGS),
        wrappers: &[],
        spelling: CallSpelling { before_name: "<tool_call>", after_arguments: "</tool_call>", ..NO_TEXT },
    },
    &HERMES,
    // Mistral, from Small 3.2 on.
    &ToolCallFormat {
        template_signs: &["[TOOL_CALLS]", "[ARGS]"],
        opener: "[TOOL_CALLS]",
        body: CallBody::NameThenJson,
        wrappers: &["[ARGS]", "[CALL_ID]"],
        spelling: CallSpelling { before_name: "[TOOL_CALLS]", before_arguments: "[ARGS]", ..NO_TEXT },
    },
    // Earlier Mistral models.
    &ToolCallFormat {
        template_signs: &["[TOOL_CALLS]"],
        opener: "[TOOL_CALLS]",
        body: CallBody::Object,
        wrappers: &[],
        spelling: CallSpelling {
            before_calls: "[TOOL_CALLS][",
            before_name: "{\"name\": \"",
            before_arguments: "\", \"arguments\": ",
            after_arguments: "}",
            between_calls: ", ",
            after_calls: "]",
        },
    },
    // DeepSeek V3.2.
    &ToolCallFormat {
        template_signs: &["｜DSML｜", "function_calls>"],
        opener: "<｜DSML｜invoke name=\"",
        body: CallBody::Tagged(DSML_TAGS),
        wrappers: &["<｜DSML｜function_calls>", "</｜DSML｜function_calls>", "｜DSML｜"],
        spelling: CallSpelling {
            before_calls: "<｜DSML｜function_calls>\n",
            before_name: "<｜DSML｜invoke name=\"",
            before_arguments: "\">\n",
            after_arguments: "</｜DSML｜invoke>\n",
            after_calls: "</｜DSML｜function_calls>",
            ..NO_TEXT
        },
    },
    // DeepSeek V3 and R1.
    &ToolCallFormat {
        template_signs: &["<｜tool▁sep｜>", "```json"],
        opener: "<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
        body: CallBody::NameThenJson,
        wrappers: DEEPSEEK_WRAPPERS,
        spelling: CallSpelling {
            before_calls: "<｜tool▁calls▁begin｜>",
            before_name: "<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
            before_arguments: "\n```json\n",
            after_arguments: "\n```<｜tool▁call▁end｜>",
            between_calls: "\n",
            after_calls: "<｜tool▁calls▁end｜>",
        },
    },
    // DeepSeek V3.1.
    &ToolCallFormat {
        template_signs: &["<｜tool▁sep｜>"],
        opener: "<｜tool▁call▁begin｜>",
        body: CallBody::NameThenJson,
        wrappers: DEEPSEEK_WRAPPERS,
        spelling: CallSpelling {
            before_calls: "<｜tool▁calls▁begin｜>",
            before_name: "<｜tool▁call▁begin｜>",
            before_arguments: "<｜tool▁sep｜>",
            after_arguments: "<｜tool▁call▁end｜>",
            after_calls: "<｜tool▁calls▁end｜>",
            ..NO_TEXT
        },
    },
    // DeepSeek V4.
    &ToolCallFormat {
        template_signs: &["｜DSML｜", "tool_calls>"],
        opener: "<｜DSML｜invoke name=\"",
        body: CallBody::Tagged(DSML_TAGS),
        wrappers: &["<｜DSML｜tool_calls>", "</｜DSML｜tool_calls>", "｜DSML｜"],
        spelling: CallSpelling {
            before_calls: "<｜DSML｜tool_calls>\n",
            before_name: "<｜DSML｜invoke name=\"",
            before_arguments: "\">\n",
            after_arguments: "</｜DSML｜invoke>\n",
            after_calls: "</｜DSML｜tool_calls>",
            ..NO_TEXT
        },
    },
    &KIMI,
    // Granite 3.
    &ToolCallFormat {
        template_signs: &["<|start_of_role|>", "<|tool_call|>"],
        opener: "<|tool_call|>",
        body: CallBody::Object,
        wrappers: &[],
        spelling: CallSpelling {
            before_calls: "<|tool_call|>[",
            before_name: "{\"name\": \"",
            before_arguments: "\", \"arguments\": ",
            after_arguments: "}",
            between_calls: ", ",
            after_calls: "]",
        },
    },
    // Phi 4 Mini.
    &ToolCallFormat {
        template_signs: &["<|tool|>", "<|/tool|>"],
        opener: "<|tool_call|>",
        body: CallBody::Object,
        wrappers: &["<|/tool_call|>"],
        spelling: CallSpelling {
            before_calls: "<|tool_call|>[",
            before_name: "{\"name\": \"",
            before_arguments: "\", \"arguments\": ",
            after_arguments: "}",
            between_calls: ", ",
            after_calls: "]<|/tool_call|>",
        },
    },
    // Llama 3, whose calls are bare JSON.
    &ToolCallFormat {
        template_signs: &["<|start_header_id|>ipython", "\"parameters\": "],
        opener: "{",
        body: CallBody::Object,
        wrappers: &["<|python_tag|>"],
        spelling: CallSpelling {
            before_name: "{\"name\": \"",
            before_arguments: "\", \"parameters\": ",
            after_arguments: "}",
            ..NO_TEXT
        },
    },
];
