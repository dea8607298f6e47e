//! Compiles `controller.proto`, which borrows messages from the proto crate.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=controller.proto");
    let mut files = protox::compile(["controller.proto"], [".", "../../proto"])?;
    let mut builder = tonic_prost_build::configure().btree_map(".");
    for borrowed in files.file.iter_mut().filter(|file| file.name() == "csi.proto") {
        borrowed.service.clear();
        for name in borrowed.message_type.iter().map(|message| message.name()) {
            let rust = format!("::mountwarden_proto::csi::{name}");
            builder = builder.extern_path(format!(".csi.v1.{name}"), rust);
        }
    }
    Ok(builder.compile_fds(files)?)
}
