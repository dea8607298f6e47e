//! From a file's bytes to documents whose values know their lines, within fixed limits.
//!
//! serde-saphyr parses, expands aliases and merge keys, and enforces the limits. Its result is kept
//! as [`Node`]s, since an object's type is known only once its `kind` has been read.

use std::{cell::RefCell, fmt, ops::Range};

use serde::de::{self, Deserialize, Deserializer, MapAccess, SeqAccess};
use serde_saphyr::{
    Error, ExternalMessageSource, NonFiniteFloatPolicy, Options, Spanned, budget::BudgetBreach,
    granit_parser::ErrorKind,
};

use super::{encoding, error::ParseError};

pub(super) const MAX_BYTES: usize = 8 << 20;
const MAX_DEPTH: usize = 64;
pub(super) const MAX_VALUES: usize = 500_000;
/// The parser's events that aliases may stand for: one for a scalar, and two for a collection.
const MAX_ALIASED: usize = 200_000;

pub(super) struct Node {
    pub(super) line: usize,
    pub(super) value: Value,
    /// The scalar as it was written, so that `volumeHandle: 0123` keeps its zero.
    text: String,
    span: Range<usize>,
}

pub(super) enum Value {
    Null,
    Bool(bool),
    Integer(i64),
    Float,
    Text(String),
    List(Vec<Node>),
    Map(Vec<Field>),
}

pub(super) struct Field {
    pub(super) line: usize,
    pub(super) key: String,
    pub(super) node: Node,
}

impl Node {
    pub(super) fn text(&self) -> Option<&str> {
        match &self.value {
            Value::Text(text) => Some(text),
            Value::Bool(_) | Value::Integer(_) | Value::Float => Some(&self.text),
            Value::Null | Value::List(_) | Value::Map(_) => None,
        }
    }

    pub(super) fn fields(&self) -> &[Field] {
        if let Value::Map(fields) = &self.value { fields } else { &[] }
    }

    pub(super) fn items(&self) -> &[Self] {
        if let Value::List(items) = &self.value { items } else { &[] }
    }

    pub(super) fn get(&self, key: &str) -> Option<&Self> {
        self.fields().iter().find(|field| field.key == key).map(|field| &field.node)
    }

    /// The number of values in it, itself included. Each 16 bytes of text count as one more.
    pub(super) fn size(&self) -> usize {
        let keys = self.fields().iter().map(|field| field.key.len()).sum::<usize>();
        1 + (keys + self.text().map_or(0, str::len)) / 16
            + self.children().map(Self::size).sum::<usize>()
    }

    /// Whether it has one of these keys, at any depth.
    pub(super) fn mentions(&self, keys: &[&str]) -> bool {
        keys.iter().any(|key| self.get(key).is_some())
            || self.children().any(|it| it.mentions(keys))
    }

    fn children(&self) -> impl Iterator<Item = &Self> {
        self.fields().iter().map(|field| &field.node).chain(self.items())
    }

    /// An error at `path`, on the line of as much of that path as exists.
    pub(super) fn error(&self, path: &str, message: impl Into<String>) -> ParseError {
        let (mut node, mut line) = (self, self.line);
        for step in path.split(['.', '[', ']']).filter(|step| !step.is_empty()) {
            let field = node.fields().iter().find(|field| field.key == step);
            let item = step.parse().ok().and_then(|index: usize| node.items().get(index));
            (node, line) = match (field, item) {
                (Some(field), _) => (&field.node, field.line),
                (_, Some(item)) => (item, item.line),
                _ => break,
            };
        }
        ParseError::new(line, message).inside(path)
    }
}

pub(super) fn too_large() -> ParseError {
    ParseError::of_file(format!("it is larger than {} MiB: split it", MAX_BYTES >> 20))
}

/// Hands over each document that is not empty.
pub(super) fn documents(
    content: &[u8],
    mut each: impl FnMut(&Node) -> Result<(), ParseError>,
) -> Result<(), ParseError> {
    if content.len() > MAX_BYTES {
        return Err(too_large());
    }
    let (mut lines_before, mut values) = (0, 0);
    for part in encoding::split_json(&encoding::decode(content)?) {
        ERROR_PATH.take();
        let options = options(part.len() + MAX_BYTES, MAX_VALUES.saturating_sub(values));
        let documents = serde_saphyr::from_multiple_with_options::<Node>(&part, options);
        for mut document in documents.map_err(|error| describe(&error, lines_before))? {
            values += document.finish(&part, lines_before);
            each(&document)?;
        }
        lines_before += part.matches('\n').count();
    }
    Ok(())
}

fn options(text_bytes: usize, values: usize) -> Options {
    serde_saphyr::options! {
        // The limits that are lifted here follow from those on values and text.
        budget: serde_saphyr::budget! {
            max_depth: MAX_DEPTH,
            max_nodes: values,
            max_total_scalar_bytes: text_bytes,
            max_aliases: usize::MAX,
            max_anchors: usize::MAX,
            max_documents: usize::MAX,
            max_events: usize::MAX,
            max_merge_keys: usize::MAX,
            enforce_alias_anchor_ratio: false,
        },
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: MAX_ALIASED },
        emit_comments: false,
        // kubectl follows YAML 1.1, in which `defaultMode: 0644` is octal.
        legacy_octal_numbers: true,
        non_finite_float_policy: NonFiniteFloatPolicy::PassThrough,
        reject_unsupported_tags: true,
        with_snippet: false,
    }
}

/// The library's own messages are not repeated, since they can quote a Secret's value.
fn describe(error: &Error, lines_before: usize) -> ParseError {
    let too_deep = || format!("it is nested more than {MAX_DEPTH} levels deep");
    let mut path = ERROR_PATH.take();
    let mut cause = error;
    while let Error::AliasError { error, .. } = cause {
        cause = error;
    }
    let message = match cause {
        Error::ExternalMessage { source, .. }
            if let ExternalMessageSource::Parser(scan) = &**source =>
        {
            match scan.kind() {
                ErrorKind::UnexpectedCharacter { .. } => {
                    "a character here needs quotes or an escape".into()
                }
                ErrorKind::RecursionLimitExceeded => too_deep(),
                _ => scan.info(),
            }
        }
        Error::Budget { breach: BudgetBreach::Depth { .. }, .. } => too_deep(),
        Error::Budget { breach: BudgetBreach::Nodes { .. }, .. } => {
            format!("the file has over {MAX_VALUES} values")
        }
        Error::Budget { .. } | Error::AliasReplayLimitExceeded { .. } => {
            format!("aliases expand past {MAX_ALIASED} values or {} MiB", MAX_BYTES >> 20)
        }
        Error::DuplicateMappingKey { key, .. } => {
            path.insert(0, Step::Key(key.clone().unwrap_or_default()));
            "the key appears twice; between objects, put a line of ---".into()
        }
        Error::RecursiveReferencesRequireWeakTypes { .. } => {
            "an alias is inside its own anchor".into()
        }
        Error::UnknownAnchor { .. } => "an alias has no anchor: put the value in quotes".into(),
        Error::UnsupportedTag { .. } => {
            "YAML tags are not supported: put the value in quotes".into()
        }
        Error::MergeValueNotMapOrSeqOfMaps { .. } => "<< must merge keys with values".into(),
        _ => "a key is not text, or a value does not fit its tag".into(),
    };
    let line = error.location().map_or(0, |at| lines_before + at.line() as usize);
    path.iter().fold(ParseError::new(line, message), |error, step| match step {
        Step::Key(key) => error.in_key(key),
        Step::Item(index) => error.in_item(*index),
    })
}

enum Step {
    Key(String),
    Item(usize),
}

thread_local! {
    /// The path to the value at which parsing failed, innermost step first. A visitor can add
    /// nothing to the parser's error.
    static ERROR_PATH: RefCell<Vec<Step>> = const { RefCell::new(Vec::new()) };
}

impl Node {
    /// Fills in what takes the source text, and returns the number of keys and values.
    fn finish(&mut self, source: &str, lines_before: usize) -> usize {
        self.line += lines_before;
        1 + match &mut self.value {
            Value::List(items) => items.iter_mut().map(|it| it.finish(source, lines_before)).sum(),
            Value::Map(fields) => fields.iter_mut().fold(0, |count, field| {
                field.line += lines_before;
                count + 1 + field.node.finish(source, lines_before)
            }),
            Value::Null | Value::Text(_) => 0,
            Value::Bool(_) | Value::Integer(_) | Value::Float => {
                self.text = source.get(self.span.clone()).unwrap_or_default().to_owned();
                0
            }
        }
    }
}

impl<'de> Deserialize<'de> for Node {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Spanned { value, defined, .. } = Spanned::<Value>::deserialize(deserializer)?;
        let [start, length] = [defined.span().byte_offset(), defined.span().byte_len()]
            .map(|bytes| bytes.unwrap_or(0) as usize);
        let (line, span) = (defined.line() as usize, start..start + length);
        Ok(Self { line, value, text: String::new(), span })
    }
}

impl<'de> Deserialize<'de> for Value {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ValueVisitor)
    }
}

struct ValueVisitor;

impl<'de> de::Visitor<'de> for ValueVisitor {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a YAML value")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(Value::Bool(value))
    }

    fn visit_i64<E>(self, number: i64) -> Result<Value, E> {
        Ok(Value::Integer(number))
    }

    fn visit_u64<E>(self, number: u64) -> Result<Value, E> {
        Ok(number.try_into().map_or(Value::Float, Value::Integer))
    }

    fn visit_f64<E>(self, _: f64) -> Result<Value, E> {
        Ok(Value::Float)
    }

    fn visit_str<E>(self, text: &str) -> Result<Value, E> {
        Ok(Value::Text(text.to_owned()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Value, A::Error> {
        let mut items = Vec::new();
        let note = |index| ERROR_PATH.with_borrow_mut(|path| path.push(Step::Item(index)));
        while let Some(item) = list.next_element().inspect_err(|_| note(items.len()))? {
            items.push(item);
        }
        Ok(Value::List(items))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Value, A::Error> {
        let mut fields = Vec::new();
        let note = |key: &str| ERROR_PATH.with_borrow_mut(|path| path.push(Step::Key(key.into())));
        while let Some(Spanned { value: key, defined, .. }) = map.next_key::<Spanned<String>>()? {
            let node = map.next_value().inspect_err(|_| note(&key))?;
            fields.push(Field { line: defined.line() as usize, key, node });
        }
        Ok(Value::Map(fields))
    }
}
