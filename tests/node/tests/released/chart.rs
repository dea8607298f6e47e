//! The chart's values.

use std::fs;

use mountwarden_test_node::Value;

use crate::support::{Names, assert_kept, in_repository};

fn add_defaults(names: &mut Names, path: &str, value: &Value) {
    match value.as_object().filter(|object| !object.is_empty()) {
        Some(object) => object
            .iter()
            .for_each(|(key, value)| add_defaults(names, &format!("{path}.{key}"), value)),
        None => _ = names.insert(format!("{path} defaults to {value}")),
    }
}

/// Adds the types and the choices that a part of `whole`, a JSON Schema, accepts at and below
/// `path`.
pub(crate) fn add_schema(names: &mut Names, path: &str, schema: &Value, whole: &Value) {
    if let Some(reference) = schema["$ref"].as_str() {
        let target = whole.pointer(reference.trim_start_matches('#')).unwrap();
        return add_schema(names, path, target, whole);
    }
    let types = schema["type"].as_array().map_or(std::slice::from_ref(&schema["type"]), |all| all);
    names.extend(
        types.iter().filter_map(Value::as_str).map(|name| format!("{path} takes any {name}")),
    );
    let choices = schema["enum"].as_array().into_iter().flatten().chain(schema.get("const"));
    names.extend(choices.map(|choice| format!("{path} takes {choice}")));
    for (key, property) in schema["properties"].as_object().into_iter().flatten() {
        add_schema(names, &format!("{path}.{key}"), property, whole);
    }
    for (keyword, step) in [("items", "[]"), ("additionalProperties", ".*")] {
        if schema[keyword].is_object() {
            add_schema(names, &format!("{path}{step}"), &schema[keyword], whole);
        }
    }
}

#[test]
fn every_value_remains_with_its_default_and_all_that_it_takes() {
    let read = |name| fs::read_to_string(in_repository("deploy/chart").join(name)).unwrap();
    let schema = serde_json::from_str(&read("values.schema.json")).unwrap();
    let mut names = Names::new();
    add_defaults(&mut names, ".Values", &serde_saphyr::from_str(&read("values.yaml")).unwrap());
    add_schema(&mut names, ".Values", &schema, &schema);
    assert_kept("chart.txt", &names);
}
