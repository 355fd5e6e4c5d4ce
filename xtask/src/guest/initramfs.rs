//! The guest's only file system.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::setup::KernelFiles;
use crate::shell::{self, Run};

const MODULES: [&str; 8] = ["8021q", "veth", "dummy", "bridge", "vxlan", "tun", "sch_ingress", "cls_bpf"];
const TOOLS: [&str; 5] = ["ip", "tc", "ethtool", "setpriv", "nsenter"];

/// Writes the archive under `scratch`, and returns its path.
pub fn build(
    scratch: &Path,
    kernel: &KernelFiles,
    tidegate: &Path,
    tests: &[&Path],
    filter: Option<&str>,
) -> Result<PathBuf> {
    ensure!(!tests.is_empty(), "cargo built no packet tests");
    let root = Root(scratch.join("root"));
    root.copy(&kernel.busybox, Path::new("bin/busybox"))?;
    root.add_modules(kernel)?;
    root.add_program(tidegate, "usr/bin")?;
    for tool in TOOLS {
        root.add_program(&shell::find(tool).with_context(|| format!("there is no `{tool}`"))?, "usr/bin")?;
    }
    for test in tests {
        root.add_program(test, "tests")?;
    }
    fs::write(root.0.join("filter"), filter.unwrap_or_default())?;
    fs::write(root.0.join("init"), include_str!("init.sh"))?;
    fs::set_permissions(root.0.join("init"), Permissions::from_mode(0o755))?;

    let archive = scratch.join("initramfs.cpio");
    shell::command(&kernel.busybox)
        .args(["sh", "-c", r#"set -o pipefail; "$0" find . | "$0" cpio -o -H newc -R 0:0 -F "$1""#])
        .args([&kernel.busybox, &archive])
        .current_dir(&root.0)
        .run()?;
    Ok(archive)
}

struct Root(PathBuf);

impl Root {
    fn copy(&self, from: &Path, to: &Path) -> Result<()> {
        let to = self.0.join(to);
        if !to.exists() {
            fs::create_dir_all(to.parent().expect("it is under the root"))?;
            fs::copy(from, to).with_context(|| format!("cannot copy {}", from.display()))?;
        }
        Ok(())
    }

    /// Brings its shared libraries too.
    fn add_program(&self, program: &Path, folder: &str) -> Result<()> {
        self.copy(program, &Path::new(folder).join(program.file_name().expect("it is a file")))?;
        shell::libraries(program)
            .iter()
            .try_for_each(|library| self.copy(library, library.strip_prefix("/")?))
    }

    /// A module that the index does not list is built into this kernel.
    fn add_modules(&self, kernel: &KernelFiles) -> Result<()> {
        let folder = Path::new("lib/modules").join(&kernel.release);
        let index = kernel.modules.join("modules.dep");
        self.copy(&index, &folder.join("modules.dep"))?;
        let mut to_load = Vec::new();
        for line in fs::read_to_string(index)?.lines() {
            let Some((file, dependencies)) = line.split_once(':') else { continue };
            let Some(module) = MODULES.iter().find(|name| file.contains(&format!("/{name}.ko"))) else {
                continue;
            };
            to_load.push(*module);
            for file in dependencies.split_whitespace().chain([file]) {
                self.copy(&kernel.modules.join(file), &folder.join(file))?;
            }
        }
        Ok(fs::write(self.0.join("modules"), to_load.join("\n"))?)
    }
}
