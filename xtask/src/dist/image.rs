//! Writes an image of one layer as an OCI archive, with no container engine.

use std::collections::BTreeMap;

use anyhow::Result;
use serde_json::{Value, json};

use super::{
    Arch,
    archive::{Archive, gzip, sha256},
};

const MEDIA: &str = "application/vnd.oci.image";

/// What an image says of itself.
pub(crate) struct Image<'a> {
    /// `REGISTRY/NAME:TAG`.
    pub(crate) name: &'a str,
    pub(crate) arch: Arch,
    /// The default command. There is no entry point, so a given command replaces all of it.
    pub(crate) command: &'a [&'a str],
    /// Labels, without their prefix `org.opencontainers.image.`.
    pub(crate) labels: &'a [(&'a str, &'a str)],
}

impl Image<'_> {
    /// The archive, which containerd, CRI-O's tools, skopeo and `docker load` read.
    pub(crate) fn pack(&self, files: &[u8]) -> Result<Vec<u8>> {
        let mut archive = Archive::default();
        let (manifest, docker) = self.store(&mut archive, files)?;
        // Docker before 25 reads only this.
        archive.file("manifest.json", &text(&json!([docker])))?;
        finish(archive, manifest, self.name)
    }

    /// An archive with one name for these images, from which each machine takes its own.
    pub(crate) fn pack_index(images: &[(Self, &[u8])], name: &str) -> Result<Vec<u8>> {
        let (mut archive, mut manifests) = (Archive::default(), Vec::new());
        for (image, files) in images {
            manifests.push(image.store(&mut archive, files)?.0);
        }
        let index = blob(&mut archive, "index.v1+json", &index(&manifests))?;
        finish(archive, index, name)
    }

    /// Returns the descriptor of its manifest, and its entry in Docker's own list.
    fn store(&self, archive: &mut Archive, files: &[u8]) -> Result<(Value, Value)> {
        let layer = blob(archive, "layer.v1.tar+gzip", &gzip(files)?)?;
        let config = blob(archive, "config.v1+json", &text(&self.config(files)))?;
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": format!("{MEDIA}.manifest.v1+json"),
            "config": config,
            "layers": [layer],
        });
        let mut manifest = blob(archive, "manifest.v1+json", &text(&manifest))?;
        manifest["platform"] = json!({"architecture": self.arch.name(), "os": "linux"});
        let docker =
            json!({"Config": path(&config), "Layers": [path(&layer)], "RepoTags": [self.name]});
        Ok((manifest, docker))
    }

    fn config(&self, files: &[u8]) -> Value {
        let label = |&(key, value)| (format!("org.opencontainers.image.{key}"), value);
        let labels: BTreeMap<_, &str> = self.labels.iter().map(label).collect();
        json!({
            "architecture": self.arch.name(),
            "os": "linux",
            "config": {"Cmd": self.command, "Env": ["PATH=/usr/local/bin:/bin"], "Labels": labels},
            "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{}", sha256(files))]},
        })
    }
}

fn index(manifests: &[Value]) -> Vec<u8> {
    text(
        &json!({"schemaVersion": 2, "mediaType": format!("{MEDIA}.index.v1+json"), "manifests": manifests}),
    )
}

/// Gives the manifest or index with this descriptor its name.
fn finish(mut archive: Archive, mut top: Value, name: &str) -> Result<Vec<u8>> {
    top["annotations"] = json!({
        "io.containerd.image.name": name,
        "org.opencontainers.image.ref.name": name.rsplit(':').next(),
    });
    archive.file("index.json", &index(&[top]))?;
    archive.file("oci-layout", &text(&json!({"imageLayoutVersion": "1.0.0"})))?;
    archive.finish()
}

/// Stores `content`, and returns its descriptor.
fn blob(archive: &mut Archive, kind: &str, content: &[u8]) -> Result<Value> {
    let descriptor = json!({
        "mediaType": format!("{MEDIA}.{kind}"),
        "digest": format!("sha256:{}", sha256(content)),
        "size": content.len(),
    });
    archive.file(&path(&descriptor), content)?;
    Ok(descriptor)
}

fn path(descriptor: &Value) -> String {
    format!("blobs/{}", descriptor["digest"].as_str().unwrap_or_default().replace(':', "/"))
}

fn text(value: &Value) -> Vec<u8> {
    value.to_string().into_bytes()
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    fn sample() -> Vec<u8> {
        let mut files = Archive::default();
        files.program("bin/tool", b"code").unwrap();
        Image { name: "localhost/tool:1", arch: Arch::Amd64, command: &["tool"], labels: &[] }
            .pack(&files.finish().unwrap())
            .unwrap()
    }

    fn unpack(archive: &[u8]) -> BTreeMap<String, Vec<u8>> {
        let mut files = BTreeMap::new();
        for entry in tar::Archive::new(archive).entries().unwrap() {
            let (mut entry, mut content) = (entry.unwrap(), Vec::new());
            let header = entry.header();
            assert_eq!((header.uid().unwrap(), header.mtime().unwrap()), (0, 946_684_800));
            entry.read_to_end(&mut content).unwrap();
            files.insert(entry.path().unwrap().display().to_string(), content);
        }
        files
    }

    #[test]
    fn an_index_leads_each_machine_to_its_own_image() {
        let image =
            |arch| Image { name: "localhost/tool:1", arch, command: &["tool"], labels: &[] };
        let images = [(image(Arch::Amd64), &b"x86"[..]), (image(Arch::Arm64), b"arm")];
        let files = unpack(&Image::pack_index(&images, "localhost/tool:1").unwrap());
        let read = |name: &str| serde_json::from_slice::<Value>(&files[name]).unwrap();
        let index = read(&path(&read("index.json")["manifests"][0]));
        for (at, arch) in ["amd64", "arm64"].into_iter().enumerate() {
            let entry = &index["manifests"][at];
            let config = read(&path(&read(&path(entry))["config"]));
            assert_eq!([&entry["platform"]["architecture"], &config["architecture"]], [arch; 2]);
        }
    }

    #[test]
    fn every_digest_from_the_index_to_the_files_holds_and_no_entry_has_a_real_time() {
        let files = unpack(&sample());
        let parse = |bytes: &[u8]| serde_json::from_slice::<Value>(bytes).unwrap();
        let follow = |descriptor: &Value| {
            let content = &files[&path(descriptor)];
            assert_eq!(descriptor["digest"], format!("sha256:{}", sha256(content)));
            assert_eq!(descriptor["size"], content.len());
            content.as_slice()
        };
        let manifest = parse(follow(&parse(&files["index.json"])["manifests"][0]));
        let mut layer = Vec::new();
        let mut zipped = flate2::read::GzDecoder::new(follow(&manifest["layers"][0]));
        zipped.read_to_end(&mut layer).unwrap();
        assert_eq!(zipped.header().unwrap().mtime(), 0);

        let config = parse(follow(&manifest["config"]));
        assert_eq!(config["rootfs"]["diff_ids"], json!([format!("sha256:{}", sha256(&layer))]));
        assert_eq!(unpack(&layer)["bin/tool"], b"code");
    }
}
