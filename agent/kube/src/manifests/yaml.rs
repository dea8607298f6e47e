//! From a file's bytes to trees of values that know their lines, within fixed limits.
//!
//! JSON is read as the YAML that it is. An alias shares its anchor's nodes, but is charged for
//! all that it stands for, so no tree that is returned is costly to walk.

use std::collections::{BTreeMap, BTreeSet};

use granit_parser::{ErrorKind, Event, Parser, ScalarStyle, ScanError, StrInput, Tag};

use super::{
    encoding::{decode, split_json},
    fault::Fault,
    tree::{Field, Node, Value},
};

pub(super) const MAX_BYTES: usize = 8 << 20;
const MAX_DEPTH: usize = 64;
const MAX_VALUES: usize = 500_000;
/// The most that a file's aliases may stand for, in values and in bytes of text.
const MAX_ALIASED: Weight = Weight { values: 100_000, bytes: MAX_BYTES };

pub(super) fn too_large() -> Fault {
    Fault::of_file(format!("it is larger than {} MiB: split it", MAX_BYTES >> 20))
}

/// Hands over each document that is not empty, one at a time.
pub(super) fn documents(
    content: &[u8],
    mut each: impl FnMut(&Node) -> Result<(), Fault>,
) -> Result<(), Fault> {
    if content.len() > MAX_BYTES {
        return Err(too_large());
    }
    let text = decode(content)?;
    let (mut lines_before, mut total, mut aliased) = Default::default();
    for part in split_json(&text) {
        let mut reader = Reader { lines_before, total, aliased, ..Reader::new(&part) };
        while let Some(root) = reader.document()? {
            if !matches!(root.value, Value::Null) {
                each(&root)?;
            }
        }
        lines_before += part.matches('\n').count();
        (total, aliased) = (reader.total, reader.aliased);
    }
    Ok(())
}

#[derive(Clone, Copy, Default)]
struct Weight {
    values: usize,
    bytes: usize,
}

struct Anchor {
    node: Node,
    weight: Weight,
    height: usize,
}

struct Reader<'a> {
    parser: Parser<'a, StrInput<'a>>,
    lines_before: usize,
    anchors: BTreeMap<usize, Anchor>,
    /// All that has been read, with aliases expanded, and the aliases' share of it.
    total: Weight,
    aliased: Weight,
    /// The greatest depth reached within the node that is being read.
    deepest: usize,
}

impl<'a> Reader<'a> {
    fn new(text: &'a str) -> Self {
        let options = granit_parser::options! { emit_comments: false };
        Self {
            parser: Parser::new_from_str_with_options(text, options),
            lines_before: 0,
            anchors: BTreeMap::new(),
            total: Weight::default(),
            aliased: Weight::default(),
            deepest: 0,
        }
    }

    fn document(&mut self) -> Result<Option<Node>, Fault> {
        self.anchors.clear();
        loop {
            match self.event()? {
                (Event::StreamEnd, _) => return Ok(None),
                (event, line) if event.is_node() => return self.node(event, line, 1).map(Some),
                _ => {}
            }
        }
    }

    fn event(&mut self) -> Result<(Event<'a>, usize), Fault> {
        match self.parser.next() {
            Some(Ok((event, span))) => Ok((event, self.lines_before + span.start.line())),
            Some(Err(error)) => {
                Err(Fault::new(self.lines_before + error.marker().line(), describe(&error)))
            }
            None => Ok((Event::StreamEnd, 0)),
        }
    }

    fn node(&mut self, event: Event<'a>, line: usize, depth: usize) -> Result<Node, Fault> {
        if event.tag().is_some_and(|tag| !is_plain_data(tag)) {
            return Err(Fault::new(line, "YAML tags are not supported: put the value in quotes"));
        }
        let (anchor, before) = (event.anchor_id(), self.total);
        let outer_deepest = std::mem::replace(&mut self.deepest, depth);
        let bytes = event.scalar().map_or(0, |(text, _)| text.len());
        self.charge(Weight { values: 1, bytes }, depth, line)?;
        let value = match event {
            Event::Scalar(text, style, _, tag) => scalar(&text, style, tag.as_deref()),
            Event::SequenceStart(..) => self.list(depth)?,
            Event::MappingStart(..) => self.map(depth)?,
            Event::Alias(id) => self.alias(id, depth, line)?,
            _ => return Err(Fault::new(line, "a value is missing")),
        };
        let node = Node { line, value };
        if let Some(id) = anchor {
            let (values, bytes) =
                (self.total.values - before.values, self.total.bytes - before.bytes);
            let (weight, height) = (Weight { values, bytes }, self.deepest - depth);
            self.anchors.insert(id, Anchor { node: node.clone(), weight, height });
        }
        self.deepest = self.deepest.max(outer_deepest);
        Ok(node)
    }

    fn charge(&mut self, weight: Weight, depth: usize, line: usize) -> Result<(), Fault> {
        self.total.values += weight.values;
        self.total.bytes += weight.bytes;
        self.deepest = self.deepest.max(depth);
        match (depth > MAX_DEPTH, self.total.values > MAX_VALUES) {
            (true, _) => Err(Fault::new(line, too_deep())),
            (_, true) => Err(Fault::new(line, format!("the file has over {MAX_VALUES} values"))),
            _ => Ok(()),
        }
    }

    fn alias(&mut self, id: usize, depth: usize, line: usize) -> Result<Value, Fault> {
        let Some(Anchor { node, weight, height }) = self.anchors.get(&id) else {
            return Err(Fault::new(line, "an alias is inside its own anchor"));
        };
        let (value, weight, height) = (node.value.clone(), *weight, *height);
        self.aliased.values += weight.values;
        self.aliased.bytes += weight.bytes;
        if self.aliased.values > MAX_ALIASED.values || self.aliased.bytes > MAX_ALIASED.bytes {
            let (values, size) = (MAX_ALIASED.values, MAX_ALIASED.bytes >> 20);
            return Err(Fault::new(
                line,
                format!("aliases expand past {values} values or {size} MiB"),
            ));
        }
        self.charge(weight, depth + height, line).map(|()| value)
    }

    fn list(&mut self, depth: usize) -> Result<Value, Fault> {
        let mut items = Vec::new();
        loop {
            let (event, line) = self.event()?;
            if event == Event::SequenceEnd {
                return Ok(Value::List(items.into()));
            }
            let item = self.node(event, line, depth + 1);
            items.push(item.map_err(|fault| fault.in_item(items.len()))?);
        }
    }

    fn map(&mut self, depth: usize) -> Result<Value, Fault> {
        let (mut fields, mut merged, mut keys) = (Vec::new(), Vec::new(), BTreeSet::new());
        loop {
            let (event, line) = self.event()?;
            if event == Event::MappingEnd {
                let inherited = merged.iter().flat_map(Node::fields);
                fields.extend(inherited.filter(|field| keys.insert(field.key.clone())).cloned());
                return Ok(Value::Map(fields.into()));
            }
            let (Value::Plain(key) | Value::Quoted(key)) = self.node(event, line, depth + 1)?.value
            else {
                return Err(Fault::new(line, "a key must be text"));
            };
            let node = self.event().and_then(|(event, line)| self.node(event, line, depth + 1));
            let node = node.map_err(|fault| fault.in_key(&key))?;
            let is_map = |node: &Node| matches!(node.value, Value::Map(_));
            match &node.value {
                Value::Map(_) if *key == *"<<" => merged.push(node),
                Value::List(maps) if *key == *"<<" && maps.iter().all(is_map) => {
                    merged.extend_from_slice(maps);
                }
                _ if keys.insert(key.clone()) => fields.push(Field { line, key, node }),
                _ => {
                    let message = "the key appears twice; between objects, put a line of ---";
                    return Err(Fault::new(line, message).in_key(&key));
                }
            }
        }
    }
}

fn scalar(text: &str, style: ScalarStyle, tag: Option<&Tag>) -> Value {
    let plain = tag.map_or(style == ScalarStyle::Plain, |tag| tag.core_suffix() != Some("str"));
    match text {
        "" | "~" | "null" | "Null" | "NULL" if plain => Value::Null,
        _ if plain => Value::Plain(text.into()),
        _ => Value::Quoted(text.into()),
    }
}

fn is_plain_data(tag: &Tag) -> bool {
    matches!(tag.core_suffix(), Some("str" | "int" | "float" | "bool" | "null" | "map" | "seq"))
}

fn too_deep() -> String {
    format!("it is nested more than {MAX_DEPTH} levels deep")
}

fn describe(error: &ScanError) -> String {
    match error.kind() {
        ErrorKind::UnexpectedCharacter { .. } => {
            "a character here needs quotes or an escape".to_owned()
        }
        ErrorKind::RecursionLimitExceeded => too_deep(),
        _ => error.info(),
    }
}
