//! Reads just enough of a client's Lark grammar to measure it. Syntax errors are left for llguidance to report.

use serde_json::Value;

use crate::grammar::cost::{Budget, Measure, Part};
use crate::grammar::schema::{Schema, Strictness};

/// A counted repeat in a rule becomes up to this many alternatives.
const COUNTED_REPEAT_SIZE: usize = 12;
/// The work for each byte of a `%regex` of substrings, which becomes a suffix automaton.
const SUBSTRING_WORK: usize = 16;
/// The options that make llguidance compile a rule as a terminal.
const LEXER_OPTIONS: [&str; 5] = ["lazy", "stop", "suffix", "max_tokens", "temperature"];

pub(super) struct LarkGrammar<'a> {
    pub definitions: Vec<Definition<'a>>,
    /// The client's source, with each `%json` schema rewritten.
    pub source: String,
}

/// A rule or a terminal.
#[derive(Default)]
pub(super) struct Definition<'a> {
    pub name: &'a str,
    /// Whether it becomes one regular expression, with the terminals that it names written out.
    pub is_terminal: bool,
    pub has_negation: bool,
    pub body: Vec<Token<'a>>,
}

#[derive(Clone, Copy)]
pub(super) enum Token<'a> {
    /// A reference to another definition.
    Name(&'a str),
    Part(Part),
}

pub(super) fn read<'a>(source: &'a str, budget: &mut Budget) -> Result<LarkGrammar<'a>, String> {
    let mut reader = Reader::new(source, budget);
    while !reader.rest.is_empty() {
        reader.read_token()?;
    }
    Ok(LarkGrammar {
        definitions: reader.definitions,
        source: reader.rewritten + &source[reader.copied_len..],
    })
}

struct Reader<'a, 'b> {
    source: &'a str,
    rest: &'a str,
    budget: &'b mut Budget,
    definitions: Vec<Definition<'a>>,
    /// The index of the definition that is being read.
    current: usize,
    /// The indexes of the definitions that resume after a nested `%lark { .. }`.
    enclosing: Vec<usize>,
    /// How many tokens of the current body are from earlier lines. If a colon follows, the tokens after those turn
    /// out to be the head of a new definition.
    line_start: usize,
    rewritten: String,
    /// How much of the source has been copied to `rewritten`.
    copied_len: usize,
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
            rewritten: String::new(),
            copied_len: 0,
        }
    }

    fn read_token(&mut self) -> Result<(), String> {
        if self.rest.starts_with('#') || self.rest.starts_with("//") {
            self.take_while(|next| next != '\n');
        } else if self.skip("::") {
            return Err("parametric rules are not supported, since their cost has no bound".into());
        } else if self.skip(":") {
            self.read_definition_head();
        } else if self.skip("\n") {
            self.line_start = self.body().len();
        } else if self.skip("->") {
            self.take_while(|next| next == ' ');
            self.take_while(is_name_character);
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
            let name = self.take_while(is_name_character);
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
            self.rewritten += &self.source[self.copied_len..start];
            self.rewritten += &format!(" {}", schema.into_json_with_free_whitespace());
            self.copied_len = self.offset();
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
            self.push_definition(Definition::default());
        } else {
            // `%ignore` and `%import`.
            self.take_while(|next| next.is_ascii_lowercase());
            self.push_definition(Definition { is_terminal: true, ..Definition::default() });
        }
        Ok(())
    }

    /// At a colon, takes the name and the options before it out of the previous definition's body.
    fn read_definition_head(&mut self) {
        let line_start = self.line_start;
        let head = self.body().split_off(line_start);
        let mut names = head.iter().filter_map(|token| match token {
            Token::Name(name) => Some(*name),
            Token::Part(_) => None,
        });
        let name = names.next().unwrap_or_default();
        let has_lexer_option = names.any(|option| LEXER_OPTIONS.contains(&option));
        let is_capitalized =
            name.trim_start_matches('_').starts_with(|first: char| first.is_ascii_uppercase());
        self.push_definition(Definition {
            name,
            is_terminal: is_capitalized || has_lexer_option,
            ..Definition::default()
        });
    }

    fn push_definition(&mut self, definition: Definition<'a>) {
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

    /// Takes `text` if it comes next, and returns whether it did.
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

fn is_name_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || "_-".contains(character)
}
