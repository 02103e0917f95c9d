//! Proves that the branches of a `oneOf` cannot overlap.
//!
//! A grammar can enforce only `anyOf`, which means the same if no value matches two branches. Each test here is
//! conservative: where it runs out of depth or fuel, it says that the branches may overlap.

use std::rc::Rc;

use llguidance::derivre::{RegexAst, RegexBuilder};

use super::analysis::{Analysis, OneOf};
use super::search_regex;
use super::shape::{Array, Kind, NODE_WORK, Object, Shape, StringRule};
use crate::grammar::cost::MAX_INTERSECTIONS;

/// How deep into two branches a difference is looked for.
const MAX_COMPARED_DEPTH: usize = 24;
/// The comparisons for a whole schema. This is enough for each pair of a thousand branches.
const MAX_COMPARISONS: usize = 4_000_000;
/// The work that deciding whether some patterns have a common match may take.
const EMPTINESS_FUEL: u64 = 10_000;

impl Analysis<'_> {
    /// Fails if the branches of any `oneOf` that the analysis has met may overlap.
    pub fn check_one_ofs(&mut self) -> Result<(), String> {
        for OneOf { branches, siblings } in std::mem::take(&mut self.one_ofs) {
            let branches: Vec<_> = branches
                .iter()
                .map(|branch| self.intersect(&siblings, branch, 0))
                .collect::<Result<_, _>>()?;
            for (second, b) in branches.iter().enumerate() {
                if let Some(first) = branches[..second].iter().position(|a| !self.are_disjoint(a, b, 0)) {
                    return Err(format!(
                        "`oneOf` cannot be enforced, since a value may match both its branches {first} and {second}; \
                         use `anyOf`, or tell them apart by a required property with a `const`"
                    ));
                }
            }
        }
        Ok(())
    }

    /// Whether it is certain that no value has both shapes.
    fn are_disjoint(&mut self, a: &Shape, b: &Shape, depth: usize) -> bool {
        self.comparisons += 1;
        if depth > MAX_COMPARED_DEPTH || self.comparisons > MAX_COMPARISONS {
            return false;
        }
        let depth = depth + 1;
        match (&a.kind, &b.kind) {
            (Kind::Never, _) | (_, Kind::Never) => true,
            (Kind::Reference(reference), _) => {
                self.definition_shape(reference).is_ok_and(|target| self.are_disjoint(&target, b, depth))
            }
            (Kind::Union(options), _) => options.iter().all(|option| self.are_disjoint(option, b, depth)),
            (_, Kind::Reference(_) | Kind::Union(_)) => self.are_disjoint(b, a, depth - 1),
            (Kind::Any, _) | (_, Kind::Any) | (Kind::Null, Kind::Null) => false,
            (Kind::Boolean(a), Kind::Boolean(b)) => a.is_some() && b.is_some() && a != b,
            (Kind::Number(a), Kind::Number(b)) => a.intersect(*b).is_empty(),
            (Kind::String(a), Kind::String(b)) => self.allows_no_string(&a.intersect(b)),
            (Kind::Array(a), Kind::Array(b)) => self.are_disjoint_arrays(a, b, depth),
            (Kind::Object(a), Kind::Object(b)) => self.are_disjoint_objects(a, b, depth),
            _ => true,
        }
    }

    /// Arrays are disjoint if their lengths are, or an item that both must have is.
    fn are_disjoint_arrays(&mut self, a: &Array, b: &Array, depth: usize) -> bool {
        let min_items = a.min_items.max(b.min_items);
        if min_items > a.max_items.min(b.max_items) {
            return true;
        }
        let distinct_items = a.prefix.len().max(b.prefix.len()) + 1;
        (0..min_items.min(distinct_items)).any(|index| self.are_disjoint(a.item(index), b.item(index), depth))
    }

    /// Objects are disjoint if a property that either requires is.
    fn are_disjoint_objects(&mut self, a: &Object, b: &Object, depth: usize) -> bool {
        let mut names: Vec<_> = a.required.union(&b.required).collect();
        self.comparisons += names.len();
        // A union's tag is compared first, since a nested value may be recursive and use up the comparisons.
        names.sort_by_key(|name| !matches!(a.property(name).kind, Kind::String(_) | Kind::Never));
        names.iter().any(|name| self.are_disjoint(a.property(name), b.property(name), depth))
    }

    /// Whether it is certain that no string meets all of the rule's conditions.
    pub fn allows_no_string(&mut self, rule: &StringRule) -> bool {
        let lengths = rule.min_length..=rule.max_length;
        let is_ruled_out =
            |literal: &Rc<str>| *literal != rule.literals[0] || !lengths.contains(&literal.chars().count());
        if lengths.is_empty() || rule.literals.iter().any(is_ruled_out) {
            return true;
        }
        let literal = rule.literals.first().map(|literal| RegexAst::Literal(literal.to_string()));
        let operands: Vec<_> =
            rule.patterns.iter().map(|pattern| search_regex(pattern)).chain(literal).collect();
        if !(2..=MAX_INTERSECTIONS + 1).contains(&operands.len())
            || self.budget.spend(rule.nodes * NODE_WORK).is_err()
        {
            return false;
        }
        let mut builder = RegexBuilder::new();
        let regex = builder
            .mk(&RegexAst::And(operands))
            .and_then(|all| builder.to_regex_limited(all, EMPTINESS_FUEL));
        regex.is_ok_and(|mut regex| regex.always_empty())
    }
}
