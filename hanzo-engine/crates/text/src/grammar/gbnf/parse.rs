//! Parses GBNF by recursive descent. An error says on which line it is.

use super::{Expression, Rules};

/// How deep groups and repeats may be inside each other.
const MAX_NESTING: usize = 25;
/// The largest count in a repeat, as in llama.cpp.
const MAX_REPEATS: u32 = 2000;

/// The rules of a grammar. Of two with one name, the later holds, as in llama.cpp.
pub(super) fn rules(source: &str) -> Result<Rules<'_>, String> {
    let mut parser = Parser { rest: source.trim_start_matches('\u{feff}') };
    parser.rules().map_err(|reason| {
        let line = 1 + source[..source.len() - parser.rest.len()].matches('\n').count();
        format!("on line {line} of the GBNF, {reason}")
    })
}

struct Parser<'a> {
    rest: &'a str,
}

impl<'a> Parser<'a> {
    fn rules(&mut self) -> Result<Rules<'a>, String> {
        let mut rules = Rules::new();
        self.skip_space(true);
        while !self.rest.is_empty() {
            let name = self.take_while(is_name_character);
            if name.is_empty() {
                return Err(self.expected("the name of a rule"));
            }
            self.skip_space(false);
            self.require("::=")?;
            self.skip_space(true);
            rules.insert(name, self.alternatives(0)?);
            if !self.rest.is_empty() && !self.rest.starts_with(['\r', '\n']) {
                return Err(self.expected("the end of the rule"));
            }
            self.skip_space(true);
        }
        Ok(rules)
    }

    /// `depth` counts the groups that are open.
    fn alternatives(&mut self, depth: usize) -> Result<Expression<'a>, String> {
        let mut alternatives = vec![self.sequence(depth)?];
        while self.skip("|") {
            self.skip_space(true);
            alternatives.push(self.sequence(depth)?);
        }
        Ok(if alternatives.len() == 1 {
            alternatives.remove(0)
        } else {
            Expression::Alternatives(alternatives)
        })
    }

    /// A line break ends a sequence, except inside a group.
    fn sequence(&mut self, depth: usize) -> Result<Expression<'a>, String> {
        let mut items = Vec::new();
        while let Some(mut item) = self.atom(depth)? {
            self.skip_space(depth > 0);
            let mut nesting = depth;
            while let Some((min, max)) = self.repeat()? {
                nesting = deeper(nesting)?;
                item = Expression::Repeat { item: Box::new(item), min, max };
                self.skip_space(depth > 0);
            }
            items.push(item);
        }
        Ok(Expression::Sequence(items))
    }

    fn atom(&mut self, depth: usize) -> Result<Option<Expression<'a>>, String> {
        let atom = if self.skip("\"") {
            self.literal()?
        } else if self.skip("[") {
            self.class()?
        } else if self.skip(".") {
            Expression::AnyCharacter
        } else if self.skip("(") {
            self.skip_space(true);
            let group = self.alternatives(deeper(depth)?)?;
            self.require(")")?;
            group
        } else if self.rest.starts_with(is_name_character) {
            Expression::Rule(self.take_while(is_name_character))
        } else if self.rest.starts_with(['<', '!']) {
            return Err(
                "a token such as <think> or <[100]> cannot be matched; write its text in quotes".into()
            );
        } else {
            return Ok(None);
        };
        Ok(Some(atom))
    }

    fn literal(&mut self) -> Result<Expression<'a>, String> {
        let mut text = String::new();
        while !self.skip("\"") {
            text.push(self.character("`\"`")?);
        }
        Ok(Expression::Literal(text))
    }

    fn class(&mut self) -> Result<Expression<'a>, String> {
        let is_negated = self.skip("^");
        let mut ranges = Vec::new();
        while !self.skip("]") {
            let first = self.character("`]`")?;
            let is_range = !self.rest.starts_with("-]") && self.skip("-");
            let last = if is_range { self.character("`]`")? } else { first };
            if last < first {
                return Err(format!("the range from {first:?} to {last:?} runs backwards"));
            }
            ranges.push(first..=last);
        }
        if ranges.is_empty() {
            return Err("a character class is empty".into());
        }
        Ok(Expression::Class { is_negated, ranges })
    }

    /// One character, which may be escaped, of a literal or a class that `closer` ends.
    fn character(&mut self, closer: &str) -> Result<char, String> {
        let mut characters = self.rest.chars();
        let first = characters.next().ok_or_else(|| self.expected(closer))?;
        let escaped = if first == '\\' { characters.next() } else { None };
        self.rest = characters.as_str();
        match escaped {
            None => Ok(first),
            Some('n') => Ok('\n'),
            Some('r') => Ok('\r'),
            Some('t') => Ok('\t'),
            Some('x') => self.code_point(2),
            Some('u') => self.code_point(4),
            Some('U') => self.code_point(8),
            Some(itself @ ('\\' | '"' | '[' | ']' | '-')) => Ok(itself),
            Some(other) => Err(format!("`\\{other}` is not an escape")),
        }
    }

    fn code_point(&mut self, len: usize) -> Result<char, String> {
        let digits =
            self.rest.get(..len).filter(|digits| digits.bytes().all(|byte| byte.is_ascii_hexdigit()));
        let digits = digits.ok_or_else(|| self.expected(&format!("{len} hexadecimal digits")))?;
        self.rest = &self.rest[len..];
        let character = u32::from_str_radix(digits, 16).ok().and_then(char::from_u32);
        character.ok_or_else(|| format!("U+{digits} is not a character"))
    }

    /// The least and the most times of a repeat, if one comes next.
    fn repeat(&mut self) -> Result<Option<(u32, Option<u32>)>, String> {
        for (sign, min, max) in [("*", 0, None), ("+", 1, None), ("?", 0, Some(1))] {
            if self.skip(sign) {
                return Ok(Some((min, max)));
            }
        }
        if !self.skip("{") {
            return Ok(None);
        }
        let min = self.count()?.ok_or_else(|| self.expected("a number"))?;
        let max = if self.skip(",") { self.count()? } else { Some(min) };
        self.require("}")?;
        if min > MAX_REPEATS || max.is_some_and(|max| max < min) {
            return Err(format!("a repeat's minimum must be at most its maximum, and at most {MAX_REPEATS}"));
        }
        Ok(Some((min, max)))
    }

    fn count(&mut self) -> Result<Option<u32>, String> {
        self.skip_space(true);
        let digits = self.take_while(|next| next.is_ascii_digit());
        self.skip_space(true);
        if digits.is_empty() {
            return Ok(None);
        }
        digits.parse().map(Some).map_err(|_| format!("the count {digits:.20} is too large"))
    }

    /// Skips white space and comments.
    fn skip_space(&mut self, line_breaks_too: bool) {
        let is_line_break = |next: char| matches!(next, '\r' | '\n');
        loop {
            self.take_while(|next| matches!(next, ' ' | '\t') || (line_breaks_too && is_line_break(next)));
            if !self.skip("#") {
                return;
            }
            self.take_while(|next| !is_line_break(next));
        }
    }

    /// Takes `text` if it comes next, and returns whether it did.
    fn skip(&mut self, text: &str) -> bool {
        let rest = self.rest.strip_prefix(text);
        self.rest = rest.unwrap_or(self.rest);
        rest.is_some()
    }

    fn require(&mut self, text: &str) -> Result<(), String> {
        if self.skip(text) { Ok(()) } else { Err(self.expected(&format!("`{text}`"))) }
    }

    fn take_while(&mut self, belongs: impl Fn(char) -> bool) -> &'a str {
        let (taken, rest) =
            self.rest.split_at(self.rest.find(|next| !belongs(next)).unwrap_or(self.rest.len()));
        self.rest = rest;
        taken
    }

    fn expected(&self, what: &str) -> String {
        match self.rest.lines().next() {
            None => format!("expected {what}, but the grammar ends"),
            Some("") => format!("expected {what}, but the line ends"),
            Some(line) => format!("expected {what} at `{line:.30}`"),
        }
    }
}

fn deeper(depth: usize) -> Result<usize, String> {
    if depth == MAX_NESTING {
        return Err(format!("groups and repeats are nested more than {MAX_NESTING} deep"));
    }
    Ok(depth + 1)
}

fn is_name_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || "-_".contains(character)
}
