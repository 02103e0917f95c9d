//! Works out the [`Shape`] of a rewritten schema, and charges the budget for what llguidance would copy.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::rc::Rc;

use llguidance::regex_to_lark;
use serde_json::Value;

use super::shape::{
    Array, Kind, NODE_WORK, Node, Object, Range, Shape, StringRule, constant, leaf, node, union,
};
use super::{ONE_OF_MARK, items_of};
use crate::grammar::cost::{Budget, Measure};

const TYPES: [&str; 6] = ["null", "boolean", "number", "string", "array", "object"];
/// The keywords that apply to a value of any type.
const APPLICATORS: [&str; 5] = ["$ref", "allOf", "anyOf", "const", "enum"];
/// A `pattern` or a `format` costs at least this many nodes.
const REGEX_NODES: usize = 20;
/// llguidance's own limit on nested intersections.
const MAX_DEPTH: usize = 128;

pub(super) struct Analysis<'a> {
    root: &'a Value,
    pub budget: &'a mut Budget,
    /// The shape of each definition, by its reference. While one is being worked out, it allows anything.
    definitions: HashMap<String, Shape>,
    /// Each `oneOf` that has been met and not yet checked.
    pub one_ofs: Vec<OneOf>,
    /// How many pairs of shapes have been compared in checking those.
    pub comparisons: usize,
}

pub(super) struct OneOf {
    pub branches: Vec<Shape>,
    /// The shape of the keywords beside the `oneOf`, which narrow each branch.
    pub siblings: Shape,
}

impl<'a> Analysis<'a> {
    pub fn new(root: &'a Value, budget: &'a mut Budget) -> Self {
        Self { root, budget, definitions: HashMap::new(), one_ofs: Vec::new(), comparisons: 0 }
    }

    pub fn root_shape(&mut self) -> Result<Shape, String> {
        let shape = self.shape_of(self.root)?;
        self.budget.spend(shape.size.saturating_mul(NODE_WORK))?;
        Ok(shape)
    }

    /// The alternatives of `shape` that are strings.
    pub fn string_rules(&mut self, shape: &Shape) -> Vec<StringRule> {
        let mut strings = Vec::new();
        self.collect_strings(shape, &mut BTreeSet::new(), &mut strings);
        strings
    }

    /// The intersection of what each of a schema's keywords allows.
    fn shape_of(&mut self, schema: &Value) -> Result<Shape, String> {
        let Some(keywords) = schema.as_object() else {
            return Ok(leaf(if *schema == false { Kind::Never } else { Kind::Any }));
        };
        let is_typed =
            |keyword: &String| !keyword.starts_with('$') && !APPLICATORS.contains(&keyword.as_str());
        let typed = if keywords.keys().any(is_typed) {
            self.shape_of_typed_keywords(schema)?
        } else {
            leaf(Kind::Any)
        };

        let mut conjuncts = Vec::new();
        if let Some(reference) = schema["$ref"].as_str() {
            let breadth = self.definition_shape(reference)?.breadth;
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
        for part in items_of(&schema["allOf"]) {
            if part["$comment"] == ONE_OF_MARK {
                let branches = self.shapes_of(items_of(&part["anyOf"]))?;
                self.one_ofs.push(OneOf { branches: branches.clone(), siblings: Rc::clone(&typed) });
                conjuncts.push(union(branches)?);
            } else {
                conjuncts.push(self.shape_of(part)?);
            }
        }
        conjuncts.iter().try_fold(typed, |shape, conjunct| self.intersect(&shape, conjunct, 0))
    }

    fn shapes_of(&mut self, schemas: &[Value]) -> Result<Vec<Shape>, String> {
        schemas.iter().map(|schema| self.shape_of(schema)).collect()
    }

    /// The shape of the target of a `$ref`, which is worked out and charged for once.
    pub fn definition_shape(&mut self, reference: &str) -> Result<Shape, String> {
        if let Some(shape) = self.definitions.get(reference) {
            return Ok(Rc::clone(shape));
        }
        self.definitions.insert(reference.into(), leaf(Kind::Any));
        let shape = self.shape_of(self.root.pointer(&reference[1..]).unwrap_or(&Value::Null))?;
        self.budget.spend(shape.size.saturating_mul(NODE_WORK))?;
        self.definitions.insert(reference.into(), Rc::clone(&shape));
        Ok(shape)
    }

    /// The shape of the keywords that each apply to one type, such as `minimum` and `properties`.
    fn shape_of_typed_keywords(&mut self, schema: &Value) -> Result<Shape, String> {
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
                "number" | "integer" => Kind::Number(Range::from_schema(schema, name == "integer")),
                "string" => Kind::String(self.string_rule(schema)?),
                "array" => Kind::Array(Array {
                    prefix: self.shapes_of(items_of(&schema["prefixItems"]))?,
                    rest: self.shape_of(&schema["items"])?,
                    min_items: count_or(&schema["minItems"], 0),
                    max_items: count_or(&schema["maxItems"], usize::MAX),
                }),
                "object" => Kind::Object(self.object_shape(schema)?),
                _ => return Err(format!("`{name:.60}` is not a `type`")),
            })?);
        }
        union(options)
    }

    fn string_rule(&mut self, schema: &Value) -> Result<StringRule, String> {
        let mut rule = StringRule {
            min_length: count_or(&schema["minLength"], 0),
            max_length: count_or(&schema["maxLength"], usize::MAX),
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

    /// Charges for a regular expression, and returns how many nodes each copy of it is worth.
    fn regex_nodes(&mut self, pattern: &str) -> Result<usize, String> {
        let before = self.budget.spent;
        Measure::of_regex(&regex_to_lark(pattern, "dw"), "", self.budget)?;
        Ok(REGEX_NODES + (self.budget.spent - before) / NODE_WORK)
    }

    fn object_shape(&mut self, schema: &Value) -> Result<Object, String> {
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
            items_of(&schema["required"]).iter().filter_map(Value::as_str).map(Rc::from).collect();
        for name in &required {
            properties.entry(Rc::clone(name)).or_insert_with(|| Rc::clone(&others));
        }
        let is_counted =
            count_or(&schema["minProperties"], 0) > required.len() || schema["maxProperties"].is_u64();
        Ok(Object { properties, others, required, is_counted, pattern_nodes })
    }

    /// The shape of the values that both allow. It is charged as a copy of both.
    pub fn intersect(&mut self, a: &Shape, b: &Shape, depth: usize) -> Result<Shape, String> {
        self.budget.spend(a.size.saturating_add(b.size))?;
        if depth > MAX_DEPTH {
            return Err("its recursive `$ref`s cannot be combined with the keywords beside them".into());
        }
        let depth = depth + 1;
        let kind = match (&a.kind, &b.kind) {
            (Kind::Any, _) | (_, Kind::Never) => return Ok(Rc::clone(b)),
            (_, Kind::Any) | (Kind::Never, _) => return Ok(Rc::clone(a)),
            (Kind::Reference(reference), _) => {
                let target = self.definition_shape(reference)?;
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
            (Kind::Number(a), Kind::Number(b)) => Kind::Number(a.intersect(*b)),
            (Kind::String(a), Kind::String(b)) => Kind::String(a.intersect(b)),
            (Kind::Array(a), Kind::Array(b)) => Kind::Array(self.intersect_arrays(a, b, depth)?),
            (Kind::Object(a), Kind::Object(b)) => Kind::Object(self.intersect_objects(a, b, depth)?),
            _ => Kind::Never,
        };
        node(kind)
    }

    fn intersect_arrays(&mut self, a: &Array, b: &Array, depth: usize) -> Result<Array, String> {
        let mut prefix = Vec::new();
        for index in 0..a.prefix.len().max(b.prefix.len()) {
            prefix.push(self.intersect(a.item(index), b.item(index), depth)?);
        }
        Ok(Array {
            prefix,
            rest: self.intersect(&a.rest, &b.rest, depth)?,
            min_items: a.min_items.max(b.min_items),
            max_items: a.max_items.min(b.max_items),
        })
    }

    fn intersect_objects(&mut self, a: &Object, b: &Object, depth: usize) -> Result<Object, String> {
        let mut properties = BTreeMap::new();
        for name in a.properties.keys().chain(b.properties.keys()) {
            if !properties.contains_key(name) {
                let shape = self.intersect(a.property(name), b.property(name), depth)?;
                properties.insert(Rc::clone(name), shape);
            }
        }
        Ok(Object {
            properties,
            others: self.intersect(&a.others, &b.others, depth)?,
            required: &a.required | &b.required,
            is_counted: a.is_counted || b.is_counted,
            pattern_nodes: 2 * (a.pattern_nodes + b.pattern_nodes),
        })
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

fn count_or(value: &Value, default: usize) -> usize {
    value.as_u64().map_or(default, |count| count as usize)
}
