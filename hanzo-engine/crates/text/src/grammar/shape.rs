//! Works out the shape of the values that a schema allows, to bound its cost and to check each `oneOf`.
//!
//! llguidance combines the keywords of a schema by copying trees, and a copy can double at each reference. The same
//! combining is done here on shared nodes that know how large their copies would be. A shape may allow more than
//! its schema does, but never less.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::rc::Rc;

use llguidance::derivre::{RegexAst, RegexBuilder};
use llguidance::regex_to_lark;
use serde_json::Value;

use super::compiler::MAX_ITEMS_IN_ROW;
use super::cost::{Budget, MAX_INTERSECTIONS, MAX_OPTIONAL, Measure};
use super::schema::{Strictness, search_regex};

/// The `$comment` of an `anyOf` that stands for a `oneOf`. They are the same if no two branches overlap.
pub(super) const EXCLUSIVE: &str = "oneOf";

const TYPES: [&str; 6] = ["null", "boolean", "number", "string", "array", "object"];
const APPLICATORS: [&str; 5] = ["$ref", "allOf", "anyOf", "const", "enum"];
/// The work of compiling one node.
const NODE_WORK: usize = 20;
/// A `pattern` or a `format` costs at least this many nodes.
const REGEX_NODES: usize = 20;
/// llguidance's own limit on nested intersections.
const MAX_DEPTH: usize = 128;
/// How far into two branches a difference is looked for.
const MAX_COMPARED_DEPTH: usize = 24;
/// Enough for each pair of a thousand branches.
const MAX_COMPARISONS: usize = 4_000_000;
/// The work that deciding whether some patterns have a common match may take.
const EMPTINESS_FUEL: usize = 10_000;

/// Checks a schema that `schema` has rewritten, and returns the strings that it allows.
pub(super) fn check(
    schema: &Value,
    strictness: Strictness,
    budget: &mut Budget,
) -> Result<Vec<StringRule>, String> {
    let mut analysis =
        Analysis { root: schema, budget, definitions: HashMap::new(), exclusive: Vec::new(), comparisons: 0 };
    let shape = analysis.shape_of(schema)?;
    analysis.budget.spend(shape.size.saturating_mul(NODE_WORK))?;
    if strictness == Strictness::Strict {
        analysis.check_exclusive()?;
    }
    let mut strings = Vec::new();
    analysis.collect_strings(&shape, &mut BTreeSet::new(), &mut strings);
    Ok(strings)
}

type Shape = Rc<Node>;

struct Node {
    kind: Kind,
    /// How many nodes a copy has, with long strings counted as several.
    size: usize,
    /// How many items the parser holds where such a value starts.
    breadth: usize,
}

enum Kind {
    Any,
    Never,
    Null,
    Boolean(Option<bool>),
    Number(Range),
    String(StringRule),
    Array(Array),
    Object(Object),
    Union(Vec<Shape>),
    Reference(String),
}

/// Both ends are included.
#[derive(Clone, Copy)]
struct Range {
    low: f64,
    high: f64,
    is_integer: bool,
}

/// A string must meet all of these.
#[derive(Clone)]
pub(super) struct StringRule {
    pub literals: Vec<Rc<str>>,
    pub patterns: Vec<Rc<str>>,
    pub formats: Vec<Rc<str>>,
    pub min_length: usize,
    pub max_length: usize,
    /// What its literals and regular expressions add to the size.
    nodes: usize,
}

struct Array {
    prefix: Vec<Shape>,
    rest: Shape,
    min_items: usize,
    max_items: usize,
}

struct Object {
    properties: BTreeMap<Rc<str>, Shape>,
    /// The shape of any other property.
    others: Shape,
    required: BTreeSet<Rc<str>>,
    /// Whether it has `minProperties` or `maxProperties`, for which llguidance writes a rule for each property.
    is_counted: bool,
    /// What its `patternProperties` add to the size.
    pattern_nodes: usize,
}

impl Range {
    fn of(schema: &Value, is_integer: bool) -> Self {
        // In draft 4, `exclusiveMinimum` is a flag on `minimum`.
        let exclusive = |keyword: &str, plain: &str| {
            schema[if schema[keyword] == true { plain } else { keyword }].as_f64()
        };
        let lows = [schema["minimum"].as_f64(), exclusive("exclusiveMinimum", "minimum").map(f64::next_up)];
        let highs =
            [schema["maximum"].as_f64(), exclusive("exclusiveMaximum", "maximum").map(f64::next_down)];
        Self {
            low: lows.into_iter().flatten().fold(f64::NEG_INFINITY, f64::max),
            high: highs.into_iter().flatten().fold(f64::INFINITY, f64::min),
            is_integer,
        }
    }

    fn and(self, other: Self) -> Self {
        Self {
            low: self.low.max(other.low),
            high: self.high.min(other.high),
            is_integer: self.is_integer || other.is_integer,
        }
    }

    fn is_empty(self) -> bool {
        if self.is_integer { self.low.ceil() > self.high } else { self.low > self.high }
    }
}

impl StringRule {
    fn any() -> Self {
        Self {
            literals: Vec::new(),
            patterns: Vec::new(),
            formats: Vec::new(),
            min_length: 0,
            max_length: usize::MAX,
            nodes: 0,
        }
    }

    fn and(&self, other: &Self) -> Self {
        Self {
            literals: [&self.literals[..], &other.literals].concat(),
            patterns: [&self.patterns[..], &other.patterns].concat(),
            formats: [&self.formats[..], &other.formats].concat(),
            min_length: self.min_length.max(other.min_length),
            max_length: self.max_length.min(other.max_length),
            nodes: self.nodes + other.nodes,
        }
    }
}

impl Array {
    fn item(&self, index: usize) -> &Shape {
        self.prefix.get(index).unwrap_or(&self.rest)
    }
}

impl Object {
    fn property(&self, name: &str) -> &Shape {
        self.properties.get(name).unwrap_or(&self.others)
    }
}

fn leaf(kind: Kind) -> Shape {
    Rc::new(Node { kind, size: 1, breadth: 0 })
}

fn total_size<'a>(shapes: impl IntoIterator<Item = &'a Shape>) -> usize {
    shapes.into_iter().fold(1, |sum, shape| sum.saturating_add(shape.size))
}

fn node(kind: Kind) -> Result<Shape, String> {
    let (size, breadth) = match &kind {
        Kind::String(rule) => {
            if rule.patterns.len() + rule.formats.len() > MAX_INTERSECTIONS {
                return Err(format!("a string has more than {MAX_INTERSECTIONS} of `pattern` and `format`"));
            }
            (1 + rule.nodes, 0)
        }
        Kind::Array(array) => {
            (total_size(array.prefix.iter().chain([&array.rest])), 4 + array.item(0).breadth)
        }
        Kind::Object(object) => {
            let count = object.properties.len();
            if count > MAX_OPTIONAL {
                return Err(format!("an object has more than {MAX_OPTIONAL} `properties`"));
            }
            let optional = count - object.required.len();
            let rules = if object.is_counted { optional } else { 1 };
            let names: usize = object.properties.keys().map(|name| name.len() / NODE_WORK).sum();
            let own = names + object.pattern_nodes + rules.saturating_sub(1) * count;
            let size = total_size(object.properties.values().chain([&object.others])).saturating_add(own);
            (size, 4 + 2 * optional * (rules + 1))
        }
        Kind::Union(options) => (total_size(options), options.iter().map(|option| option.breadth).sum()),
        _ => (1, 0),
    };
    if breadth > MAX_ITEMS_IN_ROW {
        return Err("too many properties and alternatives could come next at one place".into());
    }
    Ok(Rc::new(Node { kind, size, breadth }))
}

fn union(options: Vec<Shape>) -> Result<Shape, String> {
    let mut flat = Vec::new();
    for option in options {
        match &option.kind {
            Kind::Never => {}
            Kind::Union(nested) => flat.extend(nested.iter().cloned()),
            _ => flat.push(option),
        }
    }
    match flat.len() {
        0 => Ok(leaf(Kind::Never)),
        1 => Ok(flat.remove(0)),
        _ => node(Kind::Union(flat)),
    }
}

fn constant(value: &Value) -> Result<Shape, String> {
    node(match value {
        Value::Null => Kind::Null,
        Value::Bool(flag) => Kind::Boolean(Some(*flag)),
        Value::Number(number) => {
            let number = number.as_f64().unwrap_or_default();
            Kind::Number(Range { low: number, high: number, is_integer: false })
        }
        Value::String(text) => Kind::String(StringRule {
            literals: vec![text.as_str().into()],
            nodes: text.len() / NODE_WORK,
            ..StringRule::any()
        }),
        Value::Array(items) => Kind::Array(Array {
            prefix: items.iter().map(constant).collect::<Result<_, _>>()?,
            rest: leaf(Kind::Never),
            min_items: items.len(),
            max_items: items.len(),
        }),
        Value::Object(fields) => {
            let mut properties = BTreeMap::new();
            for (name, field) in fields {
                properties.insert(Rc::from(name.as_str()), constant(field)?);
            }
            let required = properties.keys().cloned().collect();
            Kind::Object(Object {
                properties,
                others: leaf(Kind::Never),
                required,
                is_counted: false,
                pattern_nodes: 0,
            })
        }
    })
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn count(value: &Value, default: usize) -> usize {
    value.as_u64().map_or(default, |count| count as usize)
}

struct Analysis<'a> {
    root: &'a Value,
    budget: &'a mut Budget,
    /// By reference. While a definition is being worked out, it allows anything.
    definitions: HashMap<String, Shape>,
    /// The branches of each `oneOf`, and the shape of the keywords beside it.
    exclusive: Vec<(Vec<Shape>, Shape)>,
    comparisons: usize,
}

impl Analysis<'_> {
    fn shape_of(&mut self, schema: &Value) -> Result<Shape, String> {
        let Some(keywords) = schema.as_object() else {
            return Ok(leaf(if *schema == false { Kind::Never } else { Kind::Any }));
        };
        let is_plain =
            |keyword: &String| !keyword.starts_with('$') && !APPLICATORS.contains(&keyword.as_str());
        let plain =
            if keywords.keys().any(is_plain) { self.shape_of_plain(schema)? } else { leaf(Kind::Any) };

        let mut conjuncts = Vec::new();
        if let Some(reference) = schema["$ref"].as_str() {
            let breadth = self.define(reference)?.breadth;
            conjuncts.push(Rc::new(Node { kind: Kind::Reference(reference.into()), size: 1, breadth }));
        }
        if let Some(value) = schema.get("const") {
            conjuncts.push(constant(value)?);
        }
        if let Some(values) = schema["enum"].as_array() {
            conjuncts.push(union(values.iter().map(constant).collect::<Result<_, _>>()?)?);
        }
        if let Some(branches) = schema["anyOf"].as_array() {
            conjuncts.push(union(self.shapes_of(branches)?)?);
        }
        for part in list(&schema["allOf"]) {
            if part["$comment"] == EXCLUSIVE {
                let branches = self.shapes_of(list(&part["anyOf"]))?;
                self.exclusive.push((branches.clone(), Rc::clone(&plain)));
                conjuncts.push(union(branches)?);
            } else {
                conjuncts.push(self.shape_of(part)?);
            }
        }
        conjuncts.iter().try_fold(plain, |shape, conjunct| self.intersect(&shape, conjunct, 0))
    }

    fn shapes_of(&mut self, schemas: &[Value]) -> Result<Vec<Shape>, String> {
        schemas.iter().map(|schema| self.shape_of(schema)).collect()
    }

    fn define(&mut self, reference: &str) -> Result<Shape, String> {
        if let Some(shape) = self.definitions.get(reference) {
            return Ok(Rc::clone(shape));
        }
        self.definitions.insert(reference.into(), leaf(Kind::Any));
        let shape = self.shape_of(self.root.pointer(&reference[1..]).unwrap_or(&Value::Null))?;
        self.budget.spend(shape.size.saturating_mul(NODE_WORK))?;
        self.definitions.insert(reference.into(), Rc::clone(&shape));
        Ok(shape)
    }

    /// The shape of the keywords that each apply to one type.
    fn shape_of_plain(&mut self, schema: &Value) -> Result<Shape, String> {
        let types: Vec<_> = match &schema["type"] {
            Value::String(name) => vec![name.as_str()],
            Value::Array(names) => names.iter().filter_map(Value::as_str).collect(),
            _ => TYPES.into(),
        };
        let mut options = Vec::new();
        for name in types {
            // A type that is listed twice is compiled twice.
            self.budget.spend(NODE_WORK)?;
            options.push(node(match name {
                "null" => Kind::Null,
                "boolean" => Kind::Boolean(None),
                "number" | "integer" => Kind::Number(Range::of(schema, name == "integer")),
                "string" => Kind::String(self.string_rule(schema)?),
                "array" => Kind::Array(Array {
                    prefix: self.shapes_of(list(&schema["prefixItems"]))?,
                    rest: self.shape_of(&schema["items"])?,
                    min_items: count(&schema["minItems"], 0),
                    max_items: count(&schema["maxItems"], usize::MAX),
                }),
                "object" => Kind::Object(self.object(schema)?),
                _ => return Err(format!("`{name:.60}` is not a `type`")),
            })?);
        }
        union(options)
    }

    fn string_rule(&mut self, schema: &Value) -> Result<StringRule, String> {
        let mut rule = StringRule {
            min_length: count(&schema["minLength"], 0),
            max_length: count(&schema["maxLength"], usize::MAX),
            ..StringRule::any()
        };
        if let Some(pattern) = schema["pattern"].as_str() {
            rule.patterns.push(pattern.into());
            rule.nodes += self.regex_nodes(pattern)?;
        }
        if let Some(format) = schema["format"].as_str() {
            rule.formats.push(format.into());
            rule.nodes += REGEX_NODES;
        }
        Ok(rule)
    }

    fn regex_nodes(&mut self, pattern: &str) -> Result<usize, String> {
        let before = self.budget.spent;
        Measure::of_regex(&regex_to_lark(pattern, "dw"), "", self.budget)?;
        Ok(REGEX_NODES + (self.budget.spent - before) / NODE_WORK)
    }

    fn object(&mut self, schema: &Value) -> Result<Object, String> {
        let mut properties = BTreeMap::new();
        for (name, property) in schema["properties"].as_object().into_iter().flatten() {
            properties.insert(Rc::from(name.as_str()), self.shape_of(property)?);
        }
        let mut others = vec![self.shape_of(&schema["additionalProperties"])?];
        let patterns = schema["patternProperties"].as_object();
        let mut pattern_nodes = 0;
        for (pattern, property) in patterns.into_iter().flatten() {
            // llguidance compares each two patterns, and joins a pattern's schema to each property that it matches.
            pattern_nodes += self.regex_nodes(pattern)? * patterns.map_or(0, |patterns| patterns.len());
            let shape = self.shape_of(property)?;
            for named in properties.values() {
                pattern_nodes += self.intersect(named, &shape, 0)?.size.saturating_sub(named.size);
            }
            others.push(shape);
        }
        let others = union(others)?;
        let required: BTreeSet<Rc<str>> =
            list(&schema["required"]).iter().filter_map(Value::as_str).map(Rc::from).collect();
        for name in &required {
            properties.entry(Rc::clone(name)).or_insert_with(|| Rc::clone(&others));
        }
        let is_counted =
            count(&schema["minProperties"], 0) > required.len() || schema["maxProperties"].is_u64();
        Ok(Object { properties, others, required, is_counted, pattern_nodes })
    }

    fn intersect(&mut self, a: &Shape, b: &Shape, depth: usize) -> Result<Shape, String> {
        self.budget.spend(a.size.saturating_add(b.size))?;
        if depth > MAX_DEPTH {
            return Err("its recursive `$ref`s cannot be combined with the keywords beside them".into());
        }
        let depth = depth + 1;
        let kind = match (&a.kind, &b.kind) {
            (Kind::Any, _) | (_, Kind::Never) => return Ok(Rc::clone(b)),
            (_, Kind::Any) | (Kind::Never, _) => return Ok(Rc::clone(a)),
            (Kind::Reference(reference), _) => {
                let target = self.define(reference)?;
                return self.intersect(&target, b, depth);
            }
            (Kind::Union(options), other) if !matches!(other, Kind::Reference(_)) => {
                let options = options.iter().map(|option| self.intersect(option, b, depth));
                return union(options.collect::<Result<_, _>>()?);
            }
            (_, Kind::Reference(_) | Kind::Union(_)) => return self.intersect(b, a, depth - 1),
            (Kind::Null, Kind::Null) => Kind::Null,
            (Kind::Boolean(a), Kind::Boolean(b)) if a.is_none() || b.is_none() || a == b => {
                Kind::Boolean(a.or(*b))
            }
            (Kind::Number(a), Kind::Number(b)) => Kind::Number(a.and(*b)),
            (Kind::String(a), Kind::String(b)) => Kind::String(a.and(b)),
            (Kind::Array(a), Kind::Array(b)) => Kind::Array(Array {
                prefix: (0..a.prefix.len().max(b.prefix.len()))
                    .map(|index| self.intersect(a.item(index), b.item(index), depth))
                    .collect::<Result<_, _>>()?,
                rest: self.intersect(&a.rest, &b.rest, depth)?,
                min_items: a.min_items.max(b.min_items),
                max_items: a.max_items.min(b.max_items),
            }),
            (Kind::Object(a), Kind::Object(b)) => {
                let mut properties = BTreeMap::new();
                for name in a.properties.keys().chain(b.properties.keys()) {
                    if !properties.contains_key(name) {
                        properties.insert(
                            Rc::clone(name),
                            self.intersect(a.property(name), b.property(name), depth)?,
                        );
                    }
                }
                Kind::Object(Object {
                    properties,
                    others: self.intersect(&a.others, &b.others, depth)?,
                    required: &a.required | &b.required,
                    is_counted: a.is_counted || b.is_counted,
                    pattern_nodes: 2 * (a.pattern_nodes + b.pattern_nodes),
                })
            }
            _ => Kind::Never,
        };
        node(kind)
    }

    fn check_exclusive(&mut self) -> Result<(), String> {
        for (branches, beside) in std::mem::take(&mut self.exclusive) {
            let branches: Vec<_> =
                branches.iter().map(|branch| self.intersect(&beside, branch, 0)).collect::<Result<_, _>>()?;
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

    /// Whether no value can have both shapes. It is `false` if that cannot be shown.
    fn are_disjoint(&mut self, a: &Shape, b: &Shape, depth: usize) -> bool {
        self.comparisons += 1;
        if depth > MAX_COMPARED_DEPTH || self.comparisons > MAX_COMPARISONS {
            return false;
        }
        let depth = depth + 1;
        match (&a.kind, &b.kind) {
            (Kind::Never, _) | (_, Kind::Never) => true,
            (Kind::Reference(reference), _) => {
                self.define(reference).is_ok_and(|target| self.are_disjoint(&target, b, depth))
            }
            (Kind::Union(options), _) => options.iter().all(|option| self.are_disjoint(option, b, depth)),
            (_, Kind::Reference(_) | Kind::Union(_)) => self.are_disjoint(b, a, depth - 1),
            (Kind::Any, _) | (_, Kind::Any) | (Kind::Null, Kind::Null) => false,
            (Kind::Boolean(a), Kind::Boolean(b)) => a.is_some() && b.is_some() && a != b,
            (Kind::Number(a), Kind::Number(b)) => a.and(*b).is_empty(),
            (Kind::String(a), Kind::String(b)) => self.allows_no_string(&a.and(b)),
            (Kind::Array(a), Kind::Array(b)) => {
                let min_items = a.min_items.max(b.min_items);
                let compared = min_items.min(a.prefix.len().max(b.prefix.len()) + 1);
                min_items > a.max_items.min(b.max_items)
                    || (0..compared).any(|index| self.are_disjoint(a.item(index), b.item(index), depth))
            }
            (Kind::Object(a), Kind::Object(b)) => {
                // A tag is compared first, since a nested value may be recursive and take every comparison.
                let mut names: Vec<_> = a.required.union(&b.required).collect();
                self.comparisons += names.len();
                names.sort_by_key(|name| !matches!(a.property(name).kind, Kind::String(_) | Kind::Never));
                names.iter().any(|name| self.are_disjoint(a.property(name), b.property(name), depth))
            }
            _ => true,
        }
    }

    /// It is `false` if that cannot be shown.
    fn allows_no_string(&mut self, rule: &StringRule) -> bool {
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
            .and_then(|all| builder.to_regex_limited(all, EMPTINESS_FUEL as u64));
        regex.is_ok_and(|mut regex| regex.always_empty())
    }

    fn collect_strings(
        &mut self,
        shape: &Shape,
        visited: &mut BTreeSet<String>,
        strings: &mut Vec<StringRule>,
    ) {
        match &shape.kind {
            Kind::Any => strings.push(StringRule::any()),
            Kind::String(rule) if !self.allows_no_string(rule) => strings.push(rule.clone()),
            Kind::Union(options) => {
                for option in options {
                    self.collect_strings(option, visited, strings);
                }
            }
            Kind::Reference(reference) if visited.insert(reference.clone()) => {
                let target = Rc::clone(&self.definitions[reference]);
                self.collect_strings(&target, visited, strings);
            }
            _ => {}
        }
    }
}
