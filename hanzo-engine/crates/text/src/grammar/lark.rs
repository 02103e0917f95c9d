//! Reads just enough of a client's Lark grammar to bound the work of compiling it. llguidance finds its mistakes.

use std::collections::HashMap;

use serde_json::Value;

use super::cost;
use super::cost::{Budget, Measure, Part};
use super::schema::{Schema, Strictness};

/// The parser's work for one lexeme grows with the square of the parts that could come next.
const MAX_RULE_PARTS: usize = 20_000;
/// A rule's counted repeat becomes up to this many alternatives.
const COUNTED_REPEAT_SIZE: usize = 12;
/// The work for each byte of a `%regex` of substrings, which becomes a suffix automaton.
const SUBSTRING_WORK: usize = 16;

/// The grammar to compile: `source`, with each `%json` schema prepared.
pub(super) fn prepared(source: &str, budget: &mut Budget) -> Result<String, String> {
    cost::check_size(source.len())?;
    let mut reader = Reader::new(source, budget);
    while !reader.rest.is_empty() {
        reader.read_token()?;
    }
    let Reader { definitions, mut prepared, copied, .. } = reader;
    Grammar::new(&definitions, budget).check()?;
    prepared += &source[copied..];
    Ok(prepared)
}

#[derive(Clone, Copy)]
enum Token<'a> {
    Name(&'a str),
    Part(Part),
}

#[derive(Default)]
struct Definition<'a> {
    name: &'a str,
    /// Whether it becomes one regular expression, with the terminals that it names written out.
    is_terminal: bool,
    has_negation: bool,
    body: Vec<Token<'a>>,
}

struct Reader<'a, 'b> {
    source: &'a str,
    rest: &'a str,
    budget: &'b mut Budget,
    definitions: Vec<Definition<'a>>,
    /// The definition that is being read.
    current: usize,
    /// Those that wait for the end of a nested `%lark { .. }`.
    enclosing: Vec<usize>,
    /// How many tokens of the current body are from earlier lines. A colon makes the others a new head.
    line_start: usize,
    prepared: String,
    /// How much of the source is in `prepared`.
    copied: usize,
}

impl<'a, 'b> Reader<'a, 'b> {
    fn new(source: &'a str, budget: &'b mut Budget) -> Self {
        Self {
            source,
            rest: source,
            budget,
            definitions: vec![Definition::default()],
            current: 0,
            enclosing: Vec::new(),
            line_start: 0,
            prepared: String::new(),
            copied: 0,
        }
    }

    fn read_token(&mut self) -> Result<(), String> {
        if self.rest.starts_with('#') || self.rest.starts_with("//") {
            self.take_while(|next| next != '\n');
        } else if self.skip("::") {
            return Err("parametric rules are not supported, since their cost has no bound".into());
        } else if self.skip(":") {
            self.start_definition();
        } else if self.skip("\n") {
            self.line_start = self.body().len();
        } else if self.skip("->") {
            self.take_while(|next| next == ' ');
            self.take_while(is_in_name);
        } else if self.skip("\"") {
            let text = self.take_quoted('"');
            let ignores_case = self.skip("i");
            let size = text.len() * if ignores_case { 4 } else { 1 };
            self.push(Part::Atom(Measure { size, nullable: text.is_empty(), ..Measure::default() }));
        } else if self.skip("/") {
            let pattern = self.take_quoted('/');
            let flags = self.take_while(|next| "imslux".contains(next));
            let measure = Measure::of_regex(pattern, flags, self.budget)?;
            self.push(Part::Atom(measure));
        } else if self.skip("%") {
            self.read_directive()?;
        } else if self.skip("<") {
            self.take_while(|next| !next.is_whitespace() && !"<>".contains(next));
            self.push(Part::atom(1));
        } else if self.skip("~") {
            self.read_counted_repeat();
        } else if self.skip("{") {
            self.read_counted_repeat();
            self.skip("}");
        } else if self.rest.starts_with(|next: char| next.is_ascii_alphabetic() || next == '_') {
            let name = self.take_while(is_in_name);
            self.body().push(Token::Name(name));
        } else {
            self.read_punctuation();
        }
        Ok(())
    }

    fn read_punctuation(&mut self) {
        match self.take(self.rest.ceil_char_boundary(1)) {
            "(" | "[" => self.push(Part::Open),
            ")" => self.push(Part::Close),
            "]" => {
                self.push(Part::Close);
                self.push(Part::Optional);
            }
            "|" => self.push(Part::Or),
            "&" => self.push(Part::And),
            "?" | "*" => self.push(Part::Optional),
            "}" => {
                self.current = self.enclosing.pop().unwrap_or(self.current);
                self.line_start = self.body().len();
            }
            _ => {}
        }
    }

    /// Reads what follows `~` or `{`. With no number after it, `~` is a negation.
    fn read_counted_repeat(&mut self) {
        let counts = self.take_while(|next| next.is_ascii_digit() || " \t+-.,".contains(next));
        if counts.trim().is_empty() {
            // What is negated is compiled as a terminal, even in a rule.
            self.definitions[self.current].has_negation = true;
            return;
        }
        let minimum = counts.split(['.', ',']).next().unwrap_or_default();
        if !minimum.contains(|digit| matches!(digit, '1'..='9')) {
            self.push(Part::Optional);
        }
        self.push(Part::Grow(COUNTED_REPEAT_SIZE));
    }

    fn read_directive(&mut self) -> Result<(), String> {
        if self.skip("json") {
            let start = self.offset();
            let schema = Schema::new(&self.take_json()?, Strictness::Strict, self.budget)?;
            self.prepared += &self.source[self.copied..start];
            self.prepared += &format!(" {}", schema.into_json_with_free_whitespace());
            self.copied = self.offset();
            self.push(Part::atom(1));
        } else if self.skip("regex") {
            let size = self.take_json()?.to_string().len() * SUBSTRING_WORK;
            self.budget.spend(size)?;
            self.push(Part::Atom(Measure { size, optional: 1, nullable: true, ..Measure::default() }));
        } else if self.skip("llguidance") {
            self.take_json()?;
        } else if self.skip("lark") {
            self.take_while(char::is_whitespace);
            self.skip("{");
            self.push(Part::atom(1));
            self.enclosing.push(self.current);
            self.begin(Definition::default());
        } else {
            // `%ignore` and `%import`.
            self.take_while(|next| next.is_ascii_lowercase());
            self.begin(Definition { is_terminal: true, ..Definition::default() });
        }
        Ok(())
    }

    fn start_definition(&mut self) {
        let line_start = self.line_start;
        let head = self.body().split_off(line_start);
        let mut names = head.iter().filter_map(|token| match token {
            Token::Name(name) => Some(*name),
            Token::Part(_) => None,
        });
        let name = names.next().unwrap_or_default();
        let has_lexer_option =
            names.any(|option| ["lazy", "stop", "suffix", "max_tokens", "temperature"].contains(&option));
        let is_capitalized =
            name.trim_start_matches('_').starts_with(|first: char| first.is_ascii_uppercase());
        self.begin(Definition {
            name,
            is_terminal: is_capitalized || has_lexer_option,
            ..Definition::default()
        });
    }

    fn begin(&mut self, definition: Definition<'a>) {
        self.current = self.definitions.len();
        self.definitions.push(definition);
        self.line_start = 0;
    }

    fn body(&mut self) -> &mut Vec<Token<'a>> {
        &mut self.definitions[self.current].body
    }

    fn push(&mut self, part: Part) {
        self.body().push(Token::Part(part));
    }

    fn offset(&self) -> usize {
        self.source.len() - self.rest.len()
    }

    fn take(&mut self, len: usize) -> &'a str {
        let (taken, rest) = self.rest.split_at(len);
        self.rest = rest;
        taken
    }

    fn skip(&mut self, text: &str) -> bool {
        let is_next = self.rest.starts_with(text);
        if is_next {
            self.take(text.len());
        }
        is_next
    }

    fn take_while(&mut self, mut belongs: impl FnMut(char) -> bool) -> &'a str {
        self.take(self.rest.find(|next| !belongs(next)).unwrap_or(self.rest.len()))
    }

    /// The text before the next `quote` that is not escaped. The quote is skipped.
    fn take_quoted(&mut self, quote: char) -> &'a str {
        let mut is_escaped = false;
        let text = self.take_while(|next| {
            let belongs = is_escaped || next != quote;
            is_escaped = !is_escaped && next == '\\';
            belongs
        });
        self.skip(quote.encode_utf8(&mut [0; 4]));
        text
    }

    fn take_json(&mut self) -> Result<Value, String> {
        let mut values = serde_json::Deserializer::from_str(self.rest).into_iter();
        let value = values.next().ok_or("a directive lacks its JSON")?;
        let value = value.map_err(|error| format!("a directive's JSON is not valid: {error}"))?;
        self.take(values.byte_offset());
        Ok(value)
    }
}

fn is_in_name(character: char) -> bool {
    character.is_ascii_alphanumeric() || "_-".contains(character)
}

/// Measures each definition once.
struct Grammar<'a> {
    /// Nested grammars may use a name again.
    unmeasured: HashMap<&'a str, Vec<&'a Definition<'a>>>,
    measured: HashMap<&'a str, Measure>,
    definitions: &'a [Definition<'a>],
    rule_parts: usize,
    optional_rule_parts: usize,
    budget: &'a mut Budget,
}

impl<'a> Grammar<'a> {
    fn new(definitions: &'a [Definition<'a>], budget: &'a mut Budget) -> Self {
        let mut unmeasured = HashMap::<_, Vec<_>>::new();
        for definition in definitions {
            unmeasured.entry(definition.name).or_default().push(definition);
        }
        Self {
            unmeasured,
            measured: HashMap::new(),
            definitions,
            rule_parts: 0,
            optional_rule_parts: 0,
            budget,
        }
    }

    fn check(mut self) -> Result<(), String> {
        for definition in self.definitions {
            self.measure(definition.name)?;
        }
        if self.rule_parts > MAX_RULE_PARTS {
            return Err(format!(
                "its rules have more than {MAX_RULE_PARTS} parts; make long lists terminals"
            ));
        }
        cost::check_optional(self.optional_rule_parts)
    }

    /// A name that is imported, or is met again within itself, counts as one part.
    fn measure(&mut self, name: &'a str) -> Result<Measure, String> {
        let mut largest = Measure { size: 1, ..Measure::default() };
        let Some(definitions) = self.unmeasured.remove(name) else {
            return Ok(self.measured.get(name).copied().unwrap_or(largest));
        };
        for definition in definitions {
            let own = self.measure_definition(definition)?;
            largest = Measure {
                size: largest.size.max(own.size),
                optional: largest.optional.max(own.optional),
                intersections: largest.intersections.max(own.intersections),
                nullable: largest.nullable || own.nullable,
            };
        }
        self.measured.insert(name, largest);
        Ok(largest)
    }

    fn measure_definition(&mut self, definition: &Definition<'a>) -> Result<Measure, String> {
        let mut parts = Vec::new();
        for &token in &definition.body {
            let part = match token {
                Token::Name(name) => Part::Atom(self.measure(name)?),
                Token::Part(part) => part,
            };
            parts.push(part);
        }
        if definition.is_terminal {
            return Measure::of_terminal(parts, self.budget);
        }
        if definition.has_negation {
            Measure::of_terminal(parts.iter().copied(), self.budget)?;
        }
        // A rule refers to its parts, and does not copy them.
        for part in &mut parts {
            if let Part::Atom(Measure { nullable, .. }) = *part {
                *part = Part::Atom(Measure {
                    size: 1,
                    optional: usize::from(nullable),
                    intersections: 0,
                    nullable,
                });
            }
        }
        let measure = Measure::of(parts, self.budget)?;
        self.rule_parts += measure.size;
        self.optional_rule_parts += measure.optional;
        Ok(Measure { size: 1, optional: usize::from(measure.nullable), ..measure })
    }
}
