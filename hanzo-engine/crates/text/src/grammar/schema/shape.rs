//! The shape of the values that a schema allows.
//!
//! llguidance combines the keywords of a schema by copying trees, and a copy can double at each reference. Shapes
//! are combined in the same way, but as shared nodes that know how large their copies would be. A shape may allow
//! more values than its schema does, but never fewer.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use serde_json::Value;

use crate::grammar::compiler::MAX_ITEMS_IN_ROW;
use crate::grammar::cost::{MAX_INTERSECTIONS, MAX_OPTIONAL};

/// The work of compiling one node.
pub(super) const NODE_WORK: usize = 20;

pub(super) type Shape = Rc<Node>;

pub(super) struct Node {
    pub kind: Kind,
    /// How many nodes a copy has, with long strings counted as several.
    pub size: usize,
    /// How many Earley items the parser holds where such a value starts.
    pub breadth: usize,
}

pub(super) enum Kind {
    Any,
    Never,
    Null,
    /// One of the two values, or `None` for both.
    Boolean(Option<bool>),
    Number(Range),
    String(StringRule),
    Array(Array),
    Object(Object),
    Union(Vec<Shape>),
    /// A `$ref` into `$defs`, which llguidance copies only if it must intersect it with something.
    Reference(String),
}

/// A range of numbers that includes both ends.
#[derive(Clone, Copy)]
pub(super) struct Range {
    pub low: f64,
    pub high: f64,
    pub is_integer: bool,
}

/// Conditions on a string, all of which must hold.
#[derive(Clone)]
pub struct StringRule {
    pub literals: Vec<Rc<str>>,
    pub patterns: Vec<Rc<str>>,
    pub formats: Vec<Rc<str>>,
    pub min_length: usize,
    pub max_length: usize,
    /// The nodes that its literals and regular expressions add to the size.
    pub nodes: usize,
}

pub(super) struct Array {
    /// The shapes of the first items, from `prefixItems`.
    pub prefix: Vec<Shape>,
    /// The shape of every later item.
    pub rest: Shape,
    pub min_items: usize,
    pub max_items: usize,
}

pub(super) struct Object {
    pub properties: BTreeMap<Rc<str>, Shape>,
    /// The shape of any other property.
    pub others: Shape,
    pub required: BTreeSet<Rc<str>>,
    /// Whether it has `minProperties` or `maxProperties`, for which llguidance writes a rule for each property.
    pub is_counted: bool,
    /// The nodes that its `patternProperties` add to the size.
    pub pattern_nodes: usize,
}

impl Range {
    pub(super) fn from_schema(schema: &Value, is_integer: bool) -> Self {
        // In draft 4, `exclusiveMinimum` is a flag on `minimum`.
        let exclusive = |keyword: &str, inclusive: &str| {
            let bound = if schema[keyword] == true { &schema[inclusive] } else { &schema[keyword] };
            bound.as_f64()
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

    pub(super) fn intersect(self, other: Self) -> Self {
        Self {
            low: self.low.max(other.low),
            high: self.high.min(other.high),
            is_integer: self.is_integer || other.is_integer,
        }
    }

    pub(super) fn is_empty(self) -> bool {
        if self.is_integer { self.low.ceil() > self.high } else { self.low > self.high }
    }
}

impl StringRule {
    pub(super) fn any() -> Self {
        Self {
            literals: Vec::new(),
            patterns: Vec::new(),
            formats: Vec::new(),
            min_length: 0,
            max_length: usize::MAX,
            nodes: 0,
        }
    }

    /// The conditions that a schema's own keywords set, without those of the schemas that it refers to.
    pub fn of_keywords(schema: &Value) -> Self {
        let texts = |keyword: &str| schema[keyword].as_str().map(Rc::from).into_iter().collect();
        let length = |keyword: &str| schema[keyword].as_u64().and_then(|length| usize::try_from(length).ok());
        Self {
            patterns: texts("pattern"),
            formats: texts("format"),
            min_length: length("minLength").unwrap_or(0),
            max_length: length("maxLength").unwrap_or(usize::MAX),
            ..Self::any()
        }
    }

    /// Whether every string meets it.
    pub fn is_free(&self) -> bool {
        let has_texts = [&self.literals, &self.patterns, &self.formats].iter().any(|texts| !texts.is_empty());
        !has_texts && self.min_length == 0 && self.max_length == usize::MAX
    }

    pub(super) fn intersect(&self, other: &Self) -> Self {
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
    pub(super) fn item(&self, index: usize) -> &Shape {
        self.prefix.get(index).unwrap_or(&self.rest)
    }

    fn size(&self) -> usize {
        total_size(self.prefix.iter().chain([&self.rest]))
    }

    fn breadth(&self) -> usize {
        4 + self.item(0).breadth
    }
}

impl Object {
    pub(super) fn property(&self, name: &str) -> &Shape {
        self.properties.get(name).unwrap_or(&self.others)
    }

    fn optional_count(&self) -> usize {
        self.properties.len() - self.required.len()
    }

    /// How many rules llguidance writes for the sequence of properties.
    fn rule_count(&self) -> usize {
        if self.is_counted { self.optional_count() } else { 1 }
    }

    fn size(&self) -> usize {
        let name_nodes: usize = self.properties.keys().map(|name| name.len() / NODE_WORK).sum();
        let extra_rule_nodes = self.rule_count().saturating_sub(1) * self.properties.len();
        let value_nodes = total_size(self.properties.values().chain([&self.others]));
        value_nodes.saturating_add(name_nodes + self.pattern_nodes + extra_rule_nodes)
    }

    fn breadth(&self) -> usize {
        4 + 2 * self.optional_count() * (self.rule_count() + 1)
    }
}

pub(super) fn leaf(kind: Kind) -> Shape {
    Rc::new(Node { kind, size: 1, breadth: 0 })
}

/// The size of a node that has these children.
fn total_size<'a>(shapes: impl IntoIterator<Item = &'a Shape>) -> usize {
    shapes.into_iter().fold(1, |sum, shape| sum.saturating_add(shape.size))
}

/// Makes a shape, and fails if it is beyond a limit.
pub(super) fn node(kind: Kind) -> Result<Shape, String> {
    let (size, breadth) = match &kind {
        Kind::String(rule) => {
            if rule.patterns.len() + rule.formats.len() > MAX_INTERSECTIONS {
                return Err(format!("a string has more than {MAX_INTERSECTIONS} of `pattern` and `format`"));
            }
            (1 + rule.nodes, 0)
        }
        Kind::Array(array) => (array.size(), array.breadth()),
        Kind::Object(object) => {
            if object.properties.len() > MAX_OPTIONAL {
                return Err(format!("an object has more than {MAX_OPTIONAL} `properties`"));
            }
            (object.size(), object.breadth())
        }
        Kind::Union(options) => (total_size(options), options.iter().map(|option| option.breadth).sum()),
        _ => (1, 0),
    };
    if breadth > MAX_ITEMS_IN_ROW {
        return Err("too many properties and alternatives could come next at one place".into());
    }
    Ok(Rc::new(Node { kind, size, breadth }))
}

/// The shape of the values that any of `options` allows. Nested unions are flattened.
pub(super) fn union(options: Vec<Shape>) -> Result<Shape, String> {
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

/// The shape that allows only `value`.
pub(super) fn constant(value: &Value) -> Result<Shape, String> {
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
