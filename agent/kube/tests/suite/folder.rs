//! The folder is followed through every way that people and programs change it.

use std::{
    fs,
    io::Write,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

use mountwarden_core::Update;
use mountwarden_kube::{Error, Options, Origin, Source};
use mountwarden_test_rig::until;
use tempfile::TempDir;

use crate::harness::{APP, Agent, named, runtime, volume};

fn pod(name: &str) -> String {
    format!(
        "apiVersion: v1\nkind: Pod\nmetadata: {{name: {name}}}\nspec:\n  containers: [{{name: c}}]\n"
    )
}

/// A folder that holds the sample, and an agent that has read it.
struct Watched {
    agent: Agent,
    dir: PathBuf,
    base: TempDir,
}

impl Watched {
    fn new() -> Self {
        Self::with(|dir| fs::write(dir.join("app.yaml"), APP).unwrap()).complete()
    }

    fn with(fill: impl FnOnce(&Path)) -> Self {
        let base = tempfile::tempdir().unwrap();
        let dir = base.path().join("manifests");
        fs::create_dir(&dir).unwrap();
        fill(&dir);
        Self { agent: Agent::watching(&dir), dir, base }
    }

    fn complete(self) -> Self {
        self.agent.await_complete();
        self
    }

    fn write(&self, name: &str, content: &str) {
        fs::write(self.dir.join(name), content).unwrap();
    }

    fn remove(&self, name: &str) {
        fs::remove_file(self.dir.join(name)).unwrap();
    }

    /// Has a pod come and go, so that any loss from before has had its time.
    fn settle(&self) {
        self.write("marker.yaml", &pod("marker"));
        self.agent.await_pod("marker", |_| true);
        self.remove("marker.yaml");
        self.agent.await_gone("marker");
    }

    fn assert_undisturbed(&self) {
        self.settle();
        assert_eq!(self.agent.history("db").len(), 1);
        assert_eq!(self.agent.await_csi("db").id, volume("vol-1"));
    }
}

#[test]
fn a_missing_folder_fails_the_start() {
    let options = Options::new(Origin::Manifests("/no/such/folder".into()), "here");
    let error = runtime().block_on(Source::start(options)).unwrap_err();
    assert!(matches!(error, Error::Folder { .. }) && error.to_string().contains("/no/such/folder"));
}

#[test]
fn a_pod_comes_resolved_before_the_list_is_complete_and_goes_with_its_file() {
    let folder = Watched::new();
    let pod = folder.agent.history("db").remove(0);
    assert_eq!(pod.info.name, named("default", "db"));
    assert_eq!(pod.info.uid.as_str(), "e8853f44-e6e3-518b-e9c0-c8215b916b39");
    assert_eq!(folder.agent.updates().last(), Some(&Update::Complete));
    assert!(!folder.agent.await_csi("db").policy.attach_required);
    folder.remove("app.yaml");
    folder.agent.await_gone("db");
}

#[test]
fn a_pod_of_another_node_is_left_out() {
    let folder = Watched::new();
    folder.write(
        "a.yaml",
        &(pod("far") + "  nodeName: there\n---\n" + &pod("near") + "  nodeName: here\n"),
    );
    folder.agent.await_pod("near", |_| true);
    assert!(folder.agent.history("far").is_empty());
}

#[test]
fn editors_saves_change_nothing() {
    let folder = Watched::new();
    let path = |name| folder.dir.join(name);
    folder.write("app.yaml", APP);
    fs::rename(path("app.yaml"), path("app.yaml~")).unwrap();
    folder.write("app.yaml", APP);
    folder.write(".app.yaml.swp", "junk");
    folder.write("#app.yaml#", "junk");
    symlink("user@host.1", path(".#app.yaml")).unwrap();
    folder.write("app.tmp", APP);
    fs::rename(path("app.tmp"), path("app.yaml")).unwrap();
    folder.assert_undisturbed();
    assert_eq!(folder.agent.source.problems(), [""; 0]);
}

#[test]
fn a_file_is_not_read_while_its_writer_is_halfway() {
    let folder = Watched::new();
    let (first, rest) = APP.split_at(APP.find("-1\n    nodeStage").unwrap());
    let mut file = fs::File::create(folder.dir.join("app.yaml")).unwrap();
    file.write_all(first.as_bytes()).unwrap();
    folder.settle();
    file.write_all(rest.as_bytes()).unwrap();
    drop(file);
    folder.assert_undisturbed();
}

#[test]
fn objects_that_move_between_files_never_go() {
    let folder = Watched::new();
    folder.remove("app.yaml");
    for (index, document) in APP.split("---\n").enumerate() {
        folder.write(&format!("{index}.yml"), document);
    }
    folder.assert_undisturbed();
}

#[test]
fn a_bad_or_empty_file_keeps_its_last_good_content() {
    let folder = Watched::new();
    folder.write("app.yaml", &APP.replace("volumeMounts", "volumeMount"));
    let problem = folder.agent.await_problem("line 10: spec.containers[0].volumeMount");
    assert!(problem.starts_with(folder.dir.join("app.yaml").to_str().unwrap()), "{problem}");
    folder.assert_undisturbed();
    folder.write("app.yaml", "");
    folder.agent.await_problem("it is empty");
    folder.assert_undisturbed();
    folder.write("app.yaml", APP);
    folder.agent.await_no_problems();
}

#[test]
fn a_file_that_was_never_good_stops_teardown_but_not_set_up() {
    let folder = Watched::with(|dir| {
        fs::write(dir.join("app.yaml"), APP).unwrap();
        fs::write(dir.join("bad.yaml"), "kind: [").unwrap();
    });
    folder.agent.await_incomplete("bad.yaml: line ");
    folder.agent.await_csi("db");
    folder.remove("app.yaml");
    folder.write("new.yaml", &pod("new"));
    folder.agent.await_pod("new", |_| true);
    assert!(!folder.agent.updates().contains(&Update::Complete));
    assert_eq!(folder.agent.departures(), 0);

    folder.write("bad.yaml", &pod("mended"));
    folder.agent.await_complete();
    folder.agent.await_gone("db");
}

#[test]
fn a_folder_that_is_removed_and_made_again_is_followed() {
    let folder = Watched::new();
    folder.remove("app.yaml");
    fs::remove_dir(&folder.dir).unwrap();
    folder.agent.await_incomplete("manifests can't be read");
    fs::create_dir(&folder.dir).unwrap();
    folder.write("app.yaml", APP);
    folder.agent.await_complete();
    folder.assert_undisturbed();
}

#[test]
fn a_folder_that_is_swapped_by_rename_or_symlink_is_followed() {
    let folder = Watched::new();
    let path = |name: &str| folder.base.path().join(name);
    for name in ["second", "third", "fourth"] {
        fs::create_dir(path(name)).unwrap();
        fs::write(path(name).join("app.yaml"), format!("{APP}---\n{}", pod(name))).unwrap();
    }
    fs::rename(&folder.dir, path("first")).unwrap();
    fs::rename(path("second"), &folder.dir).unwrap();
    folder.agent.await_pod("second", |_| true);
    fs::rename(&folder.dir, path("second")).unwrap();
    for name in ["third", "fourth"] {
        symlink(name, path("link")).unwrap();
        fs::rename(path("link"), &folder.dir).unwrap();
        folder.agent.await_pod(name, |_| true);
    }
    folder.assert_undisturbed();
}

#[test]
fn a_config_map_volume_is_followed_through_its_data_link() {
    let project = |dir: &Path, name: &str| {
        fs::create_dir(dir.join(format!("..{name}"))).unwrap();
        fs::write(dir.join(format!("..{name}/pod.yaml")), pod(name)).unwrap();
        symlink(format!("..{name}"), dir.join("..data_tmp")).unwrap();
        fs::rename(dir.join("..data_tmp"), dir.join("..data")).unwrap();
    };
    let folder = Watched::with(|dir| {
        project(dir, "one");
        symlink("..data/pod.yaml", dir.join("pod.yaml")).unwrap();
    });
    folder.agent.await_pod("one", |_| true);
    project(&folder.dir, "two");
    folder.agent.await_pod("two", |_| true);
    folder.agent.await_gone("one");
}

#[test]
fn a_linked_file_is_followed_where_it_really_lies() {
    let folder = Watched::new();
    let path = |name: &str| folder.base.path().join(name);
    symlink("../soft", folder.dir.join("soft.yaml")).unwrap();
    folder.agent.await_incomplete("soft.yaml: it can't be read");
    for name in ["made", "edited"] {
        fs::write(path("soft"), pod(name)).unwrap();
        folder.agent.await_pod(name, |_| true);
    }
    fs::write(path("next"), pod("replaced")).unwrap();
    fs::rename(path("next"), path("soft")).unwrap();
    folder.agent.await_pod("replaced", |_| true);

    fs::write(path("hard"), pod("linked")).unwrap();
    fs::hard_link(path("hard"), folder.dir.join("hard.yaml")).unwrap();
    folder.agent.await_pod("linked", |_| true);
    fs::write(path("hard"), pod("relinked")).unwrap();
    folder.agent.await_pod("relinked", |_| true);
}

#[test]
fn a_fifo_or_directory_with_a_manifests_name_holds_nothing_up() {
    let folder = Watched::with(|dir| {
        fs::write(dir.join("app.yaml"), APP).unwrap();
        fs::create_dir(dir.join("dir.yaml")).unwrap();
        assert!(Command::new("mkfifo").arg(dir.join("fifo.yaml")).status().unwrap().success());
    });
    let folder = folder.complete();
    folder.agent.await_problem("dir.yaml: it is not a regular file");
    folder.agent.await_problem("fifo.yaml: it is not a regular file");
    folder.assert_undisturbed();
}

#[test]
fn of_two_definitions_that_differ_the_one_in_force_stays() {
    let folder = Watched::new();
    folder.write("a-copy.yaml", APP);
    folder.assert_undisturbed();
    folder.write("a-copy.yaml", &APP.replace("vol-1", "vol-2"));
    folder.agent.await_incomplete("PersistentVolume pv-1 is defined differently in");
    assert_eq!(folder.agent.history("db").len(), 1);
    folder.remove("app.yaml");
    folder.agent.await_spec("db", |spec| spec.id == volume("vol-2"));
}

#[test]
fn a_volume_stays_resolved_without_its_claim_until_the_pod_drops_it() {
    let folder = Watched::new();
    folder.write("app.yaml", APP.split("---\n").next().unwrap());
    folder.assert_undisturbed();
    folder.write("app.yaml", &pod("db"));
    folder.agent.await_pod("db", |pod| pod.volumes.is_empty());
}

#[test]
fn a_changed_secret_or_attachment_is_announced_and_served() {
    let folder = Watched::new();
    let (agent, source) = (&folder.agent, &folder.agent.source);
    let supplies =
        || agent.updates().iter().filter(|update| **update == Update::DependencyChanged).count();
    let key = named("default", "key");
    assert_eq!(agent.run(source.secret(&key)).unwrap()["password"].expose(), "hunter2");

    let wrapped = "data:\n  password: |\n    aHVudG\n    VyMw==";
    folder.write("app.yaml", &APP.replace("stringData:\n  password: hunter2", wrapped));
    until("news of the Secret", || supplies() == 2);
    assert_eq!(agent.run(source.secret(&key)).unwrap()["password"].expose(), "hunter3");

    let error = agent.run(source.attachment(&volume("vol-1"))).unwrap_err();
    assert!(error.to_string().ends_with("does not exist"), "{error}");
    let attachment = "kind: VolumeAttachment\nmetadata: {name: any}\n\
        spec: {nodeName: here, source: {persistentVolumeName: pv-1}}\n\
        status: {attached: true, attachmentMetadata: {lun: 07}}";
    folder.write("attachment.yaml", attachment);
    until("news of the attachment", || supplies() == 3);
    assert_eq!(agent.run(source.attachment(&volume("vol-1"))).unwrap()["lun"].expose(), "07");

    let pod = agent.await_pod("db", |_| true);
    assert!(matches!(agent.run(source.tokens(&pod.info, &[])), Err(Error::NoTokens)));
    assert_eq!(agent.run(source.kubelet_lease()).unwrap(), None);
}

#[test]
fn a_larger_volume_is_to_grow_until_it_has() {
    let folder = Watched::new();
    assert_eq!(folder.agent.await_csi("db").grow_to, None);
    folder.write("app.yaml", &APP.replace("1Gi", "2Gi"));
    folder.agent.await_spec("db", |spec| spec.grow_to == Some(2 << 30));
    folder.agent.run(folder.agent.source.resized(&named("default", "db-data"), 2 << 30)).unwrap();
    folder.agent.await_spec("db", |spec| spec.grow_to.is_none());
}
