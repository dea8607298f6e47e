//! Refuses to embed kernel programs that were not built from the sources beside them.

#[path = "../../ebpf/stamp.rs"]
mod stamp;

use std::fs;
use std::path::Path;

fn main() {
    let ebpf = Path::new("../../ebpf");
    for input in stamp::SOURCES.into_iter().chain([stamp::OBJECT, stamp::STAMP]) {
        println!("cargo::rerun-if-changed={}", ebpf.join(input).display());
    }
    let recorded = fs::read_to_string(ebpf.join(stamp::STAMP)).unwrap_or_default();
    let problem = match stamp::compute(ebpf) {
        Ok(actual) if actual.lines().eq(recorded.lines()) => return,
        Ok(_) => "does not match its sources".to_owned(),
        Err(error) => format!("can't be checked against its sources ({error})"),
    };
    println!("cargo::error=ebpf/{} {problem}: run `cargo xtask ebpf`", stamp::OBJECT);
}
