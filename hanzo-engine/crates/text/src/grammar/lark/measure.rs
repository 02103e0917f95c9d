//! Estimates the work of compiling the definitions of a client's Lark grammar.

use std::collections::HashMap;

use super::reader::{Definition, Token};
use crate::grammar::cost::{self, Budget, Measure, Part};

/// The parts in all of a grammar's rules. The parser's work for one lexeme grows with the square of the parts that
/// could come next.
const MAX_RULE_PARTS: usize = 20_000;

/// Charges `budget` for the definitions, and checks the limits on a grammar's rules.
pub(super) fn check(definitions: &[Definition], budget: &mut Budget) -> Result<(), String> {
    let mut unmeasured = HashMap::<_, Vec<_>>::new();
    for definition in definitions {
        unmeasured.entry(definition.name).or_default().push(definition);
    }
    let mut measurer =
        Measurer { unmeasured, measured: HashMap::new(), rule_parts: 0, optional_rule_parts: 0, budget };
    for definition in definitions {
        measurer.measure_name(definition.name)?;
    }
    if measurer.rule_parts > MAX_RULE_PARTS {
        return Err(format!("its rules have more than {MAX_RULE_PARTS} parts; make long lists terminals"));
    }
    cost::check_optional(measurer.optional_rule_parts)
}

/// Measures each definition once, following the names in it depth first.
struct Measurer<'a> {
    /// A name has several definitions if nested grammars use it again.
    unmeasured: HashMap<&'a str, Vec<&'a Definition<'a>>>,
    measured: HashMap<&'a str, Measure>,
    rule_parts: usize,
    optional_rule_parts: usize,
    budget: &'a mut Budget,
}

impl<'a> Measurer<'a> {
    /// The largest measure of the definitions of `name`. An imported name, or one that is met again inside its own
    /// definition, counts as one part.
    fn measure_name(&mut self, name: &'a str) -> Result<Measure, String> {
        let mut largest = Measure { size: 1, ..Measure::default() };
        let Some(definitions) = self.unmeasured.remove(name) else {
            return Ok(self.measured.get(name).copied().unwrap_or(largest));
        };
        for definition in definitions {
            let measure = self.measure_definition(definition)?;
            largest.size = largest.size.max(measure.size);
            largest.optional = largest.optional.max(measure.optional);
            largest.intersections = largest.intersections.max(measure.intersections);
            largest.nullable |= measure.nullable;
        }
        self.measured.insert(name, largest);
        Ok(largest)
    }

    fn measure_definition(&mut self, definition: &Definition<'a>) -> Result<Measure, String> {
        let mut parts = Vec::new();
        for &token in &definition.body {
            parts.push(match token {
                Token::Name(name) => Part::Atom(self.measure_name(name)?),
                Token::Part(part) => part,
            });
        }
        if definition.is_terminal {
            return Measure::of_terminal(parts, self.budget);
        }
        if definition.has_negation {
            Measure::of_terminal(parts.iter().copied(), self.budget)?;
        }
        // Unlike a terminal, a rule only refers to its atoms, so each counts as one whatever its size.
        for part in &mut parts {
            if let Part::Atom(atom) = part {
                *atom = Measure { size: 1, optional: usize::from(atom.nullable), intersections: 0, ..*atom };
            }
        }
        let measure = Measure::of_parts(parts, self.budget)?;
        self.rule_parts += measure.size;
        self.optional_rule_parts += measure.optional;
        Ok(Measure { size: 1, optional: usize::from(measure.nullable), ..measure })
    }
}
