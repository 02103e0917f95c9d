//! Small chat templates, one for each way of writing calls, each with a call as its model would write it.

use serde_json::Value;

/// Macros that a sample's `call` may use.
const MACROS: &str = r#"
{%- macro text(value) %}{{ value if value is string else value | tojson }}{% endmacro %}
{%- macro python(value) %}{{ "'" ~ value ~ "'" if value is string else value }}{% endmacro %}
{%- macro kind(value) -%}
    {{ 'string' if value is string else 'boolean' if value is boolean else 'number' if value is number
       else 'null' if value is none else 'object' if value is mapping else 'array' }}
{%- endmacro %}
{%- macro bare(value) -%}
    {% if value is string %}<|"|>{{ value }}<|"|>
    {%- elif value is mapping %}{{ '{' }}
        {%- for key, part in value | dictsort %}{{ key }}:{{ bare(part) }}{{ ',' if not loop.last }}{% endfor %}}
    {%- elif value is sequence %}[{% for part in value %}{{ bare(part) }}{{ ',' if not loop.last }}{% endfor %}]
    {%- else %}{{ value | tojson }}{% endif %}
{%- endmacro %}
{%- macro nested(value) -%}
    {% if value is mapping %}{% for key, part in value | items %}<x:{{ key }}>{{ nested(part) }}</x:{{ key }}>{% endfor %}
    {%- elif value is sequence and value is not string %}
        {%- for part in value %}<x:li>{{ nested(part) }}</x:li>{% endfor %}
    {%- elif value is not none %}{{ text(value) }}{% endif %}
{%- endmacro -%}
"#;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Sample {
    /// What stands before the calls of a turn, between them, and after them.
    pub around: [&'static str; 3],
    /// Jinja for one call, of `name` with `arguments`.
    pub call: &'static str,
    /// A call of `book`.
    pub text: &'static str,
}

impl Sample {
    /// A template that lists tools in a few bytes. Its generation prompt ends with `prompt_end`.
    pub fn template_ending(self, prompt_end: &str) -> String {
        let [before, between, after] = self.around.map(Value::from);
        let (call, prompt_end) = (self.call, Value::from(prompt_end));
        format!(
            "{MACROS}{{{{ tools[0].function.description if tools }}}}{{% for m in messages %}}\
             {{{{ '(' ~ m.role ~ ')' ~ (m.content or '') }}}}{{% for call in m.tool_calls %}}\
             {{% set name = call.function.name %}}{{% set arguments = call.function.arguments %}}\
             {{{{ {before} if loop.first else {between} }}}}{call}{{{{ {after} if loop.last }}}}{{% endfor %}}\
             <|im_end|>{{% endfor %}}{{{{ '(assistant)' ~ {prompt_end} if add_generation_prompt }}}}"
        )
    }

    pub fn template(self) -> String {
        self.template_ending("")
    }
}

pub(crate) const HERMES: Sample = Sample {
    around: ["", "\n", ""],
    call: "<tool_call>\n{{ {'name': name, 'arguments': arguments} | tojson }}\n</tool_call>",
    text: "<tool_call>\n{\"name\": \"book\", \"arguments\": {\"room\": \"00750\", \"guests\": 12}}\n</tool_call>",
};
pub(crate) const QWEN_XML: Sample = Sample {
    around: ["", "\n", ""],
    call: "<tool_call>\n<function={{ name }}>\n{% for key, value in arguments | items %}\
           <parameter={{ key }}>\n{{ text(value) }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
    text: "<tool_call>\n<function=book>\n<parameter=room>\n00750\n</parameter>\n<parameter=guests>\n12\n</parameter>\n</function>\n</tool_call>",
};
pub(crate) const GLM: Sample = Sample {
    around: ["", "", ""],
    call: "<tool_call>{{ name }}{% for key, value in arguments | items %}\
           <arg_key>{{ key }}</arg_key><arg_value>{{ text(value) }}</arg_value>{% endfor %}</tool_call>",
    text: "<tool_call>book<arg_key>room</arg_key><arg_value>00750</arg_value><arg_key>guests</arg_key><arg_value>12</arg_value></tool_call>",
};
pub(crate) const MISTRAL_LIST: Sample = Sample {
    around: ["[TOOL_CALLS][", ", ", "]"],
    call: "{{ {'name': name, 'arguments': arguments, 'id': call.id} | tojson }}",
    text: r#"[TOOL_CALLS][{"name": "book", "arguments": {"room": "00750", "guests": 12}}]"#,
};
pub(crate) const MISTRAL: Sample = Sample {
    around: ["", "", ""],
    call: "[TOOL_CALLS]{{ name }}[CALL_ID]{{ call.id }}[ARGS]{{ arguments | tojson }}",
    text: r#"[TOOL_CALLS]book[ARGS]{"room": "00750", "guests": 12}"#,
};
/// Bare JSON, and one call in a turn.
pub(crate) const LLAMA: Sample = Sample {
    around: ["", "", ""],
    call: "{{ raise_exception('one call') if not loop.first }}{{ {'name': name, 'parameters': arguments} | tojson }}",
    text: r#"{"name": "book", "parameters": {"room": "00750", "guests": 12}}"#,
};
/// The name is only in the id.
pub(crate) const KIMI: Sample = Sample {
    around: ["<|calls|>", "", "<|/calls|>"],
    call: "<|call_begin|>{{ call.id }}<|arguments|>{{ arguments | tojson }}<|call_end|>",
    text: r#"<|calls|><|call_begin|>functions.book:0<|arguments|>{"room": "00750", "guests": 12}<|call_end|><|/calls|>"#,
};
/// Keys are bare and sorted, and a tag quotes strings.
pub(crate) const GEMMA: Sample = Sample {
    around: ["", "", ""],
    call: "<|tool_call>call:{{ name }}{{ bare(arguments) }}<tool_call|>",
    text: r#"<|tool_call>call:book{guests:12,room:<|"|>00750<|"|>}<tool_call|>"#,
};
pub(crate) const PYTHON: Sample = Sample {
    around: ["<|tool_call_start|>[", ", ", "]<|tool_call_end|>"],
    call: "{{ name }}({% for key, value in arguments | items %}\
           {{ key }}={{ python(value) }}{{ ', ' if not loop.last }}{% endfor %})",
    text: "<|tool_call_start|>[book(room='00750', guests=12)]<|tool_call_end|>",
};
/// Lists and objects are tags too.
pub(crate) const NESTED_TAGS: Sample = Sample {
    around: ["<x:calls>", "", "</x:calls>"],
    call: "<invoke name=\"{{ name }}\">{{ nested(arguments) }}</invoke>",
    text: "<x:calls><invoke name=\"book\"><x:room>00750</x:room><x:guests>12</x:guests></invoke></x:calls>",
};

/// Formats that are derived too, but whose grammars spell some values more plainly than their templates do.
pub(crate) const RESPELT: [Sample; 5] = [
    // Values have XML's entities.
    Sample {
        call: "<call name=\"{{ name }}\">{% for key, value in arguments | items %}\
               <arg name=\"{{ key }}\">{{ text(value) | e }}</arg>{% endfor %}</call>",
        text: r#"<call name="book"><arg name="room">00750</arg><arg name="guests">12</arg></call>"#,
        ..HERMES
    },
    // The arguments are inside a string.
    Sample {
        call: "<tool_call>\n{{ {'name': name, 'arguments': arguments | tojson} | tojson }}\n</tool_call>",
        ..HERMES
    },
    // The template expects them as text, and prints an object as Python does.
    Sample {
        call: "<tool_call>\n{\"name\": \"{{ name }}\", \"arguments\": {{ arguments }}}\n</tool_call>",
        ..HERMES
    },
    // The name comes last.
    Sample {
        call: "<tool_call>\n{{ {'arguments': arguments, 'name': name} | tojson }}\n</tool_call>",
        ..HERMES
    },
    UNQUOTED,
];

/// Nothing closes a string.
pub(crate) const UNQUOTED: Sample = Sample {
    around: ["<run>", "; ", "</run>"],
    call: "{{ name }}({% for key, value in arguments | items %}{{ key }}={{ value }}{{ ', ' if not loop.last }}{% endfor %})",
    text: r#"<run>book(room="00750", guests=12)</run>"#,
};

/// The formats that are derived from their templates.
pub(crate) const DERIVED: [Sample; 21] = [
    HERMES,
    QWEN_XML,
    GLM,
    MISTRAL_LIST,
    MISTRAL,
    LLAMA,
    KIMI,
    GEMMA,
    PYTHON,
    NESTED_TAGS,
    // The arguments must be given to the template as text.
    Sample {
        around: ["<｜calls▁begin｜>", "\n", "<｜calls▁end｜>"],
        call: "<｜call▁begin｜>function<｜sep｜>{{ name }}\n```json\n{{ arguments + '\\n' }}```<｜call▁end｜>",
        text: "<｜calls▁begin｜><｜call▁begin｜>function<｜sep｜>book\n```json\n{\"room\": \"00750\", \"guests\": 12}\n```<｜call▁end｜><｜calls▁end｜>",
    },
    // A flag marks strings.
    Sample {
        around: ["\n\n<｜ML｜calls>\n", "\n", "\n</｜ML｜calls>"],
        call: "<｜ML｜invoke name=\"{{ name }}\">\n{% for key, value in arguments | items %}<｜ML｜parameter \
               name=\"{{ key }}\" string=\"{{ value is string | tojson }}\">{{ text(value) }}</｜ML｜parameter>\n\
               {% endfor %}</｜ML｜invoke>",
        text: "<｜ML｜calls>\n<｜ML｜invoke name=\"book\">\n<｜ML｜parameter name=\"room\" string=\"true\">00750</｜ML｜parameter>\n\
               <｜ML｜parameter name=\"guests\" string=\"false\">12</｜ML｜parameter>\n</｜ML｜invoke>\n</｜ML｜calls>",
    },
    // Each value has its type, and each call its number.
    Sample {
        around: ["", "", ""],
        call: "<|open|>call tool=\"{{ name }}\" n=\"{{ loop.index }}\"<|sep|>{% for key, value in arguments | items %}\
               <|open|>arg key=\"{{ key }}\" type=\"{{ kind(value) }}\"<|sep|>{{ text(value) }}<|close|>arg<|sep|>\
               {% endfor %}<|close|>call<|sep|>",
        text: "<|open|>call tool=\"book\" n=\"1\"<|sep|><|open|>arg key=\"room\" type=\"string\"<|sep|>00750<|close|>arg<|sep|>\
               <|open|>arg key=\"guests\" type=\"number\"<|sep|>12<|close|>arg<|sep|><|close|>call<|sep|>",
    },
    // Each call is a message to its tool, as in ATEM.
    Sample {
        around: ["", "<|eom|>(assistant)", ""],
        call: "{{ ' to=' ~ name }}<|message|><atem:invoke name=\"{{ name }}\">\n{% for key, value in arguments | items %}\
               <atem:parameter name=\"{{ key }}\">{{ text(value) }}</atem:parameter>\n{% endfor %}</atem:invoke>",
        text: " to=book<|message|><atem:invoke name=\"book\">\n<atem:parameter name=\"room\">00750</atem:parameter>\n\
               <atem:parameter name=\"guests\">12</atem:parameter>\n</atem:invoke>",
    },
    // Some strings are guarded, and other values are Python's.
    Sample {
        around: ["", "\n", ""],
        call: "<function name=\"{{ name }}\">{% for key, value in arguments | items %}<param name=\"{{ key }}\">\
               {{ '<![CDATA[' ~ value ~ ']]>' if value is string and '<' in value else value }}</param>{% endfor %}</function>",
        text: "<function name=\"book\"><param name=\"room\">00750</param><param name=\"guests\">12</param></function>",
    },
    // The name is a key.
    Sample {
        around: ["<|tools|>[", ", ", "]<|/tools|>"],
        call: "{{ {name: arguments} | tojson }}",
        text: r#"<|tools|>[{"book": {"room": "00750", "guests": 12}}]<|/tools|>"#,
    },
    // Only words announce the calls, whose keys have other names.
    Sample {
        around: ["\nAction:\n```json\n[", ",\n", "]\n```"],
        call: "{{ {'step': loop.index, 'tool': name, 'input': arguments} | tojson }}",
        text: "Action:\n```json\n[{\"step\": 1, \"tool\": \"book\", \"input\": {\"room\": \"00750\", \"guests\": 12}}]\n```",
    },
    // An id comes before the name.
    Sample {
        around: ["<|calls|>", "", ""],
        call: "<|id|>{{ call.id }}<|name|>{{ name }}<|args|>{{ arguments | tojson }}<|done|>",
        text: r#"<|calls|><|id|>a1<|name|>book<|args|>{"room": "00750", "guests": 12}<|done|>"#,
    },
    // Every value is JSON.
    Sample {
        around: ["<run>", "; ", "</run>"],
        call: "{{ name }}({% for key, value in arguments | items %}\
               {{ key }}={{ value | tojson }}{{ ', ' if not loop.last }}{% endfor %})",
        text: r#"<run>book(room="00750", guests=12)</run>"#,
    },
    // The name is a tag, and the arguments have a wrapper only if there are any.
    Sample {
        around: ["<use>", "", "</use>"],
        call: "<{{ name }}>{% for key, value in arguments | items %}{{ '<with>' if loop.first }}\
               <v k='{{ key }}'>{{ text(value) }}</v>{{ '</with>' if loop.last }}{% endfor %}</{{ name }}>",
        text: "<use><book><with><v k='room'>00750</v><v k='guests'>12</v></with></book></use>",
    },
    // Lines, with no closing tags.
    Sample {
        around: ["", "", ""],
        call: "<|do|>{{ name }}\n{% for key, value in arguments | items %}- {{ key }}: {{ value | tojson }}\n{% endfor %}<|/do|>",
        text: "<|do|>book\n- room: \"00750\"\n- guests: 12\n<|/do|>",
    },
];

pub(crate) const HARMONY: Sample = Sample {
    around: ["", "", ""],
    call: "{# <|channel|><|message|><|call|> #}",
    text: r#"<|channel|>commentary to=functions.book <|constrain|>json<|message|>{"room": "00750", "guests": 12}"#,
};

/// The formats that are known by some text in their templates, which render no calls.
pub(crate) const BUILT_IN: [Sample; 6] = [
    HARMONY,
    Sample { call: "{# <tool_call> #}", text: HERMES.text, ..HARMONY },
    Sample {
        call: "{# <|tool_calls_section_begin|> #}",
        text: "<|tool_calls_section_begin|><|tool_call_begin|>functions.book:0<|tool_call_argument_begin|>\
               {\"room\": \"00750\", \"guests\": 12}<|tool_call_end|><|tool_calls_section_end|>",
        ..HARMONY
    },
    Sample {
        call: "{# <|start_of_role|><|tool_call|> #}",
        text: r#"<|tool_call|>[{"name": "book", "arguments": {"room": "00750", "guests": 12}}]"#,
        ..HARMONY
    },
    Sample {
        call: "{# <|tool|><|/tool|> #}",
        text: r#"<|tool_call|>[{"name": "book", "arguments": {"room": "00750", "guests": 12}}]<|/tool_call|>"#,
        ..HARMONY
    },
    Sample {
        call: "{# <|tool_list_start|> #}",
        text: r#"<|tool_call_start|>[book(room="00750", guests=12)]<|tool_call_end|>"#,
        ..HARMONY
    },
];

pub(crate) fn all() -> impl Iterator<Item = Sample> {
    DERIVED.into_iter().chain(RESPELT).chain(BUILT_IN)
}
