//! Bounds the work of compiling a grammar before it starts, since llguidance's compiler cannot be interrupted.
//!
//! llguidance checks its own limits only between steps, and one step can take gigabytes. The estimates here
//! and in `lark` and `schema` count whatever makes a step grow faster than the grammar's text, and charge it to a
//! [`Budget`]. This file measures regular expressions, and the syntax that they share with Lark.

use std::iter::Peekable;
use std::str::Chars;

/// The limit on the text of one grammar or schema.
const MAX_BYTES: usize = 256 << 10;
/// Compiling a row of optional parts takes time and memory in the square of their number.
pub(super) const MAX_OPTIONAL: usize = 1000;
/// Whether an intersection is empty takes time exponential in the number of its operands.
pub(super) const MAX_INTERSECTIONS: usize = 3;
/// The budget of one grammar. A unit is about one node of a regular expression, or 50 bytes of memory.
pub(super) const MAX_WORK: usize = 2_000_000;
/// The work of a class such as `\w` or `\p{L}`, which has hundreds of ranges.
const UNICODE_CLASS_WORK: usize = 200;
/// The work of ignoring case in a wide class. That visits each of its characters, and there may be a million.
const CASE_FOLDING_WORK: usize = 20_000;

/// The estimated work of compiling one grammar.
#[derive(Default)]
pub(super) struct Budget {
    pub spent: usize,
}

impl Budget {
    pub fn spend(&mut self, work: usize) -> Result<(), String> {
        self.spent = self.spent.saturating_add(work);
        if self.spent > MAX_WORK {
            return Err(
                "it would take too long to compile, once its references and repeats are written out".into()
            );
        }
        Ok(())
    }
}

pub(super) fn check_size(bytes: usize) -> Result<(), String> {
    if bytes > MAX_BYTES {
        return Err(format!("it is over the limit of {} KiB", MAX_BYTES >> 10));
    }
    Ok(())
}

pub(super) fn check_optional(count: usize) -> Result<(), String> {
    if count > MAX_OPTIONAL {
        return Err(format!("it has more than {MAX_OPTIONAL} optional parts, such as `?`, `*` and `[..]`"));
    }
    Ok(())
}

/// The properties of a regular expression, or of the body of a Lark rule, that its cost depends on.
#[derive(Clone, Copy, Default)]
pub(super) struct Measure {
    /// The number of nodes that it compiles to.
    pub size: usize,
    /// How many of its parts can be empty.
    pub optional: usize,
    /// How many `&` it has.
    pub intersections: usize,
    /// Whether all of it can be empty.
    pub nullable: bool,
}

/// One piece of syntax, of a regular expression or of Lark.
#[derive(Clone, Copy)]
pub(super) enum Part {
    Atom(Measure),
    /// `(`
    Open,
    /// `)`
    Close,
    /// `|`
    Or,
    /// `&`
    And,
    /// Makes the atom or the group before it optional.
    Optional,
    /// Adds to the size, as a counted repeat does.
    Grow(usize),
}

impl Part {
    pub fn atom(size: usize) -> Self {
        Self::Atom(Measure { size, ..Measure::default() })
    }
}

/// A group whose end has not been reached.
#[derive(Default)]
struct Group {
    /// The measure so far. It is `nullable` if one of the finished alternatives is.
    measure: Measure,
    /// How many parts of the current alternative cannot be empty.
    required: usize,
    last_is_required: bool,
}

impl Group {
    fn add(&mut self, part: Measure) {
        self.measure.size = self.measure.size.saturating_add(part.size);
        self.measure.optional = self.measure.optional.saturating_add(part.optional);
        self.measure.intersections = self.measure.intersections.saturating_add(part.intersections);
        self.last_is_required = !part.nullable;
        self.required += usize::from(self.last_is_required);
    }

    fn end_alternative(&mut self) {
        self.measure.nullable |= self.required == 0;
        self.required = 0;
        self.last_is_required = false;
    }

    /// Concatenation copies what it joins, so each level of nesting costs its whole size.
    fn finish(mut self, budget: &mut Budget) -> Result<Measure, String> {
        self.end_alternative();
        budget.spend(self.measure.size)?;
        self.measure.optional = self.measure.optional.max(usize::from(self.measure.nullable));
        Ok(self.measure)
    }
}

impl Measure {
    /// Measures a sequence of parts. Brackets need not match, since llguidance reports that.
    pub fn of_parts(parts: impl IntoIterator<Item = Part>, budget: &mut Budget) -> Result<Self, String> {
        let mut outer = Vec::new();
        let mut group = Group::default();
        for part in parts {
            match part {
                Part::Atom(atom) => group.add(atom),
                Part::Open => outer.push(std::mem::take(&mut group)),
                Part::Close => {
                    let inner = std::mem::replace(&mut group, outer.pop().unwrap_or_default());
                    group.add(inner.finish(budget)?);
                }
                Part::Or => group.end_alternative(),
                Part::And => group.measure.intersections += 1,
                Part::Optional if group.last_is_required => {
                    group.last_is_required = false;
                    group.required -= 1;
                    group.measure.optional += 1;
                }
                Part::Optional => {}
                Part::Grow(size) => group.measure.size += size,
            }
        }
        while let Some(parent) = outer.pop() {
            let inner = std::mem::replace(&mut group, parent);
            group.add(inner.finish(budget)?);
        }
        group.finish(budget)
    }

    /// Measures parts that are compiled into one regular expression, and checks the limits on those.
    pub fn of_terminal(parts: impl IntoIterator<Item = Part>, budget: &mut Budget) -> Result<Self, String> {
        let measure = Self::of_parts(parts, budget)?;
        check_optional(measure.optional)?;
        if measure.intersections > MAX_INTERSECTIONS {
            return Err(format!("a terminal has more than {MAX_INTERSECTIONS} `&`"));
        }
        budget.spend(measure.optional.pow(2) / 2)?;
        Ok(measure)
    }

    /// Measures a regular expression. `flags` are the letters that follow it in Lark.
    pub fn of_regex(pattern: &str, flags: &str, budget: &mut Budget) -> Result<Self, String> {
        let has_flag = |flag| flags.contains(flag) || has_inline_flag(pattern, flag);
        let folding = if has_flag('i') { CASE_FOLDING_WORK } else { 0 };
        // With `x`, a bracket may be in a comment, so none is trusted to hide what follows it.
        let has_comments = has_flag('x');

        let mut parts = Vec::new();
        let mut rest = pattern.chars().peekable();
        while let Some(character) = rest.next() {
            parts.push(match character {
                '\\' => Part::atom(escape_size(&mut rest, folding)),
                '[' if has_comments => Part::atom(1 + folding),
                '[' => Part::atom(class_size(&mut rest, folding)),
                '(' => {
                    skip_group_flags(&mut rest);
                    Part::Open
                }
                ')' => Part::Close,
                '|' => Part::Or,
                '?' | '*' => Part::Optional,
                '{' => counted_repeat(&mut rest),
                '+' | '^' | '$' => Part::Grow(1),
                _ => Part::atom(1),
            });
        }
        Self::of_terminal(parts, budget)
    }
}

fn is_flag_character(character: char) -> bool {
    character.is_ascii_alphabetic() || character == '-'
}

/// Whether any group of `pattern` names `flag`, as `(?i)` does.
fn has_inline_flag(pattern: &str, flag: char) -> bool {
    let names_flag =
        |group: &str| group.chars().take_while(|&next| is_flag_character(next)).any(|next| next == flag);
    pattern.split("(?").skip(1).any(names_flag)
}

/// Skips the `?flags:` that may follow the `(` of a group.
fn skip_group_flags(rest: &mut Peekable<Chars>) {
    if rest.next_if_eq(&'?').is_some() {
        while rest.next_if(|&next| is_flag_character(next)).is_some() {}
        rest.next_if_eq(&':');
    }
}

/// Reads what follows the `{` of a counted repeat.
fn counted_repeat(rest: &mut Peekable<Chars>) -> Part {
    let mut minimum_is_zero = true;
    while let Some(digit) = rest.next_if(|&next| next.is_ascii_digit() || next == ' ') {
        minimum_is_zero &= matches!(digit, '0' | ' ');
    }
    while rest.next_if(|&next| next.is_ascii_digit() || ", }".contains(next)).is_some() {}
    if minimum_is_zero { Part::Optional } else { Part::Grow(1) }
}

/// Reads what follows a backslash, and returns its size. `folding` is the work of ignoring case, if that is on.
fn escape_size(rest: &mut Peekable<Chars>, folding: usize) -> usize {
    let letter = rest.next().unwrap_or_default();
    if "pPxuU".contains(letter) && rest.next_if_eq(&'{').is_some() {
        while rest.next().is_some_and(|next| next != '}') {}
    }
    match letter {
        'p' | 'P' => UNICODE_CLASS_WORK + folding,
        'w' | 'W' => UNICODE_CLASS_WORK,
        'd' | 'D' => UNICODE_CLASS_WORK / 10,
        _ => 1,
    }
}

/// Reads what follows the `[` of a class, and returns its size.
fn class_size(rest: &mut Peekable<Chars>, folding: usize) -> usize {
    let mut size = 1;
    // Classes can be nested, and case is folded once for each of them.
    let mut depth = 1;
    let mut class_count = 1;
    let mut may_be_wide = false;
    let mut is_at_start = true;
    while depth > 0 {
        // At the start of a class, `]` is an ordinary character.
        if std::mem::take(&mut is_at_start) {
            rest.next_if_eq(&'^');
            rest.next_if_eq(&']');
        }
        match rest.next() {
            None => break,
            Some('\\') => {
                may_be_wide |= rest.peek().is_some_and(|&letter| "SWDpPxuU".contains(letter));
                size += escape_size(rest, folding);
            }
            Some('[') => {
                depth += 1;
                class_count += 1;
                may_be_wide = true;
                is_at_start = true;
            }
            Some(']') => depth -= 1,
            Some(character) => {
                may_be_wide |= character > '\u{7ff}';
                size += 1;
            }
        }
    }
    if may_be_wide { size + class_count * folding } else { size }
}
