//! Packs a guest's files, and the two scripts that boot it.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};

use super::{cpio::Archive, kernel::Unpacked};

/// What the guest prints before its script's exit status.
pub(super) const EXIT_MARK: &str = "the script exited with ";

/// The initial root can't be moved or pivoted away from as a real one can, so this leaves it.
const FIRST_STAGE: &str = "#!/root/bin/busybox sh
b=/root/bin/busybox
$b mkdir /new && $b mount -t tmpfs -o mode=755,size=90% root /new && $b cp -a /root/. /new/
exec $b switch_root /new /init
";

const SECOND_STAGE: &str = r"#!/bin/busybox sh
/bin/busybox --install -s /bin
export PATH=/usr/local/bin:/bin HOME=/
mkdir -p /proc /sys /dev /run /tmp /mnt /etc
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs dev /dev
hostname guest
ip link set lo up
main() {
    sh -e /modules/load && sh -e /script
    printf '\nEXIT_MARK%s\n' $?
    sync
    poweroff -f
}
";

/// What a guest carries.
#[derive(Clone, Debug, Default)]
pub(super) struct Contents {
    pub(super) binaries: Vec<PathBuf>,
    pub(super) files: Vec<(PathBuf, Vec<u8>)>,
    pub(super) systemd: bool,
    pub(super) modules: Vec<String>,
    pub(super) optional_modules: Vec<String>,
    /// Where libraries lie that this machine has not installed.
    pub(super) library_dirs: Vec<PathBuf>,
}

impl Contents {
    pub(super) fn pack(&self, kernel: &Unpacked, script: &str) -> Result<Vec<u8>> {
        let mut root = Root(Archive::default());
        root.0.add(Path::new("init"), FIRST_STAGE.as_bytes());
        let start = if self.systemd { "main & exec systemd\n" } else { "main\n" };
        root.add("/init", (SECOND_STAGE.replace("EXIT_MARK", EXIT_MARK) + start).as_bytes());
        root.add("/script", script.as_bytes());
        for (path, content) in &self.files {
            root.add(path, content);
        }

        let busybox = crate::tools::find("busybox").context("busybox is not installed")?;
        let linked = libraries(&busybox, &[])?;
        ensure!(linked.is_empty(), "{} is not static: install busybox-static", busybox.display());
        root.add("/bin/busybox", &read(&busybox)?);
        for binary in &self.binaries {
            let name = binary.file_name().context("a binary has no name")?;
            root.add(Path::new("/usr/local/bin").join(name), &read(binary)?);
            for library in libraries(binary, &self.library_dirs)? {
                let name = self.library_dirs.iter().find_map(|dir| library.strip_prefix(dir).ok());
                let path = name.map_or(library.clone(), |name| Path::new("/usr/lib").join(name));
                root.add(path, &read(&library)?);
            }
        }

        let mut load = String::new();
        for (name, module) in kernel.modules(&self.optional_modules, &self.modules)? {
            root.add(format!("/modules/{name}.ko"), &module);
            load += &format!("insmod /modules/{name}.ko\n");
        }
        root.add("/modules/load", load.as_bytes());
        Ok(root.0.finish())
    }
}

/// The part of the archive that becomes the guest's root.
struct Root(Archive);

impl Root {
    fn add(&mut self, path: impl AsRef<Path>, content: &[u8]) {
        let path = path.as_ref();
        self.0.add(&Path::new("root").join(path.strip_prefix("/").unwrap_or(path)), content);
    }
}

fn read(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).with_context(|| format!("can't read {}", path.display()))
}

/// A program's shared libraries and loader. ldd fails on a static one, and lists none.
fn libraries(binary: &Path, dirs: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut ldd = Command::new("ldd");
    if !dirs.is_empty() {
        ldd.env("LD_LIBRARY_PATH", env::join_paths(dirs)?);
    }
    let listed = ldd.arg(binary).output().context("can't start ldd")?;
    let listed = String::from_utf8(listed.stdout)?;
    let path = |line: &str| Some(line[line.find('/')?..].rsplit_once(" (")?.0.into());
    Ok(listed.lines().filter_map(path).collect())
}
