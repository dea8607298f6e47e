//! The values of a document, each with its line.

use std::rc::Rc;

use super::fault::Fault;

#[derive(Clone)]
pub(super) struct Node {
    pub(super) line: usize,
    pub(super) value: Value,
}

#[derive(Clone)]
pub(super) enum Value {
    Null,
    /// Without quotes, so that it may be a number or a boolean.
    Plain(Rc<str>),
    Quoted(Rc<str>),
    List(Rc<[Node]>),
    Map(Rc<[Field]>),
}

#[derive(Clone)]
pub(super) struct Field {
    pub(super) line: usize,
    pub(super) key: Rc<str>,
    pub(super) node: Node,
}

impl Node {
    pub(super) fn text(&self) -> Option<&str> {
        match &self.value {
            Value::Plain(text) | Value::Quoted(text) => Some(text),
            _ => None,
        }
    }

    pub(super) fn fields(&self) -> &[Field] {
        if let Value::Map(fields) = &self.value { fields } else { &[] }
    }

    pub(super) fn items(&self) -> &[Self] {
        if let Value::List(items) = &self.value { items } else { &[] }
    }

    pub(super) fn get(&self, key: &str) -> Option<&Self> {
        self.fields().iter().find(|field| *field.key == *key).map(|field| &field.node)
    }

    /// A fault at `path`, on the line of as much of that path as exists.
    pub(super) fn fault(&self, path: &str, message: impl Into<String>) -> Fault {
        let (mut node, mut line) = (self, self.line);
        for step in path.split(['.', '[', ']']).filter(|step| !step.is_empty()) {
            let field = node.fields().iter().find(|field| *field.key == *step);
            let item = step.parse().ok().and_then(|index: usize| node.items().get(index));
            (node, line) = match (field, item) {
                (Some(field), _) => (&field.node, field.line),
                (_, Some(item)) => (item, item.line),
                _ => break,
            };
        }
        Fault::new(line, message).inside(path)
    }
}
