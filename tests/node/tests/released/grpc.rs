//! The control API, as its `.proto` files define it.

use std::fs;

use protox::prost_reflect::{FieldDescriptor, Kind};

use crate::support::{Names, assert_kept, in_repository};

/// A field as it would be declared, with all that its encoding depends on.
fn declaration(field: &FieldDescriptor) -> String {
    let label = match field.field_descriptor_proto().proto3_optional() {
        true => "optional ",
        false if field.is_list() => "repeated ",
        false => "",
    };
    let kind = match field.kind() {
        Kind::Message(message) => message.full_name().into(),
        Kind::Enum(values) => values.full_name().into(),
        scalar => format!("{scalar:?}"),
    };
    format!("{label}{kind} {} = {}", field.name(), field.number())
}

#[test]
fn every_method_field_and_enum_value_remains_with_its_type_and_number() {
    let dir = in_repository("proto").canonicalize().unwrap();
    let files = fs::read_dir(&dir).unwrap().map(|entry| entry.unwrap().path());
    let mut compiler = protox::Compiler::new([&dir]).unwrap();
    compiler.open_files(files.filter(|file| file.extension() == Some("proto".as_ref()))).unwrap();
    let (pool, mut names) = (compiler.descriptor_pool(), Names::new());
    for service in pool.services() {
        names.extend(service.methods().map(|method| {
            let stream = |streams| if streams { "stream " } else { "" };
            format!(
                "{}({}{}) returns ({}{})",
                method.full_name(),
                stream(method.is_client_streaming()),
                method.input().full_name(),
                stream(method.is_server_streaming()),
                method.output().full_name(),
            )
        }));
    }
    for message in pool.all_messages() {
        let name = message.full_name();
        names.extend(message.fields().map(|field| format!("{name}: {}", declaration(&field))));
    }
    for values in pool.all_enums() {
        let name = values.full_name();
        names.extend(values.values().map(|it| format!("{name}: {} = {}", it.name(), it.number())));
    }
    // The other packages are CSI's and kubelet's.
    names.retain(|name| name.starts_with("mountwarden."));
    assert_kept("grpc.txt", &names);
}
