//! Prepares a client's JSON schema for llguidance, and bounds the cost of compiling it.
//!
//! 1. `rewrite` copies the schema with only the keywords that constrain a value, and moves all that it refers to
//!    under `$defs`. What is checked is then exactly what is compiled, whichever draft the client wrote.
//! 2. `cycles` refuses references that could never end.
//! 3. `analysis` works out the `shape` of the allowed values, and charges the budget for its size.
//! 4. `disjoint` checks that the branches of each `oneOf` cannot overlap, since it is enforced as an `anyOf`.

mod analysis;
mod cycles;
mod disjoint;
mod keywords;
mod rewrite;
mod shape;

use analysis::Analysis;
pub(super) use keywords::constrains;
use llguidance::derivre::RegexAst;
use llguidance::regex_to_lark;
use serde_json::{Map, Value, json};
pub(super) use shape::StringRule;

use super::cost::{self, Budget, Measure};

/// The white space between JSON tokens: enough for any layout, but too little for a model to pad its way to the
/// token limit.
const WHITESPACE: &str = r"( |\n[ \t]{0,20})";
/// The `$comment` that marks an `anyOf` as a rewritten `oneOf`.
const ONE_OF_MARK: &str = "oneOf";

/// What becomes of a keyword that cannot be enforced.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Strictness {
    /// The schema is refused.
    Strict,
    /// The keyword is left out.
    Lenient,
}

/// A rewritten schema whose cost is known to be within bounds.
pub(super) struct Schema {
    json: Value,
    /// llguidance's options, from the client's `x-guidance` keyword.
    options: Option<Value>,
    strictness: Strictness,
    /// The alternatives for a value that is a string.
    pub string_rules: Vec<StringRule>,
}

impl Schema {
    pub fn new(schema: &Value, strictness: Strictness, budget: &mut Budget) -> Result<Self, String> {
        if !schema.is_object() && *schema != true {
            return Err("a JSON schema must be an object".into());
        }
        cost::check_size(schema.to_string().len())?;
        Self::within(schema, schema, strictness, budget)
    }

    /// Prepares a schema that is a part of `document`, and may refer to its other parts.
    pub fn within(
        document: &Value,
        schema: &Value,
        strictness: Strictness,
        budget: &mut Budget,
    ) -> Result<Self, String> {
        let json = rewrite::rewrite(document, schema, strictness, budget)?;
        cycles::check(&json)?;

        let mut analysis = Analysis::new(&json, budget);
        let shape = analysis.root_shape()?;
        if strictness == Strictness::Strict {
            analysis.check_one_ofs()?;
        }
        let string_rules = analysis.string_rules(&shape);

        // The options' strings, such as separators and white space, are regular expressions.
        let options = document.get("x-guidance").filter(|options| options.is_object()).cloned();
        let option_values = options.iter().flat_map(Value::as_object).flat_map(Map::values);
        for pattern in option_values.filter_map(Value::as_str) {
            Measure::of_regex(pattern, "", budget)?;
        }
        Ok(Self { json, options, strictness, string_rules })
    }

    /// The schema to compile. White space is limited, unless the client has set llguidance's options itself.
    pub fn into_json(mut self) -> Value {
        let is_lenient = self.strictness == Strictness::Lenient;
        self.options.get_or_insert_with(|| json!({"whitespace_pattern": WHITESPACE, "lenient": is_lenient}));
        self.into_json_with_free_whitespace()
    }

    /// The schema to compile, with white space left to llguidance's default, as `%json` in Lark does.
    pub fn into_json_with_free_whitespace(mut self) -> Value {
        if let Some(options) = self.options {
            self.json["x-guidance"] = options;
        }
        self.json
    }
}

/// The schema of any JSON object, with limited white space.
pub(super) fn any_object() -> Value {
    json!({"type": "object", "x-guidance": default_options()})
}

/// llguidance's options for JSON that no client's schema describes.
pub(super) fn default_options() -> Value {
    json!({"whitespace_pattern": WHITESPACE})
}

/// A JSON Schema `pattern` as llguidance reads it: it may match anywhere, and `\d` and `\w` are ASCII.
fn search_regex(pattern: &str) -> RegexAst {
    RegexAst::SearchRegex(regex_to_lark(pattern, "dw"))
}

/// The items of an array, or none for any other value.
fn items_of(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}
