//! The file system that a guest boots from.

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
    let root = Root::new(scratch, kernel, &MODULES, include_str!("init.sh"))?;
    root.add_program(tidegate, "usr/bin")?;
    match &kernel.tools {
        Some(tools) => root.add_foreign_tools(tools, kernel)?,
        None => root.add_tools(&TOOLS)?,
    }
    for test in tests {
        root.add_program(test, "tests")?;
    }
    root.write("filter", filter.unwrap_or_default())?;
    root.pack(kernel)
}

/// The files of an initramfs, before they are packed.
pub struct Root(PathBuf);

impl Root {
    /// With busybox, the script `/init`, and these modules, which `/modules` lists.
    pub fn new(scratch: &Path, kernel: &KernelFiles, modules: &[&str], init: &str) -> Result<Self> {
        let root = Self(scratch.join("root"));
        root.copy(&kernel.busybox, Path::new("bin/busybox"))?;
        root.add_modules(kernel, modules)?;
        root.write("init", init)?;
        fs::set_permissions(root.0.join("init"), Permissions::from_mode(0o755))?;
        Ok(root)
    }

    pub fn write(&self, file: &str, text: &str) -> Result<()> {
        Ok(fs::write(self.0.join(file), text)?)
    }

    /// Returns the path of the archive.
    pub fn pack(self, kernel: &KernelFiles) -> Result<PathBuf> {
        let archive = self.0.with_extension("cpio");
        shell::command(&kernel.native_busybox)
            .args(["sh", "-c", r#"set -o pipefail; "$0" find . | "$0" cpio -o -H newc -R 0:0 -F "$1""#])
            .args([&kernel.native_busybox, &archive])
            .current_dir(&self.0)
            .run()?;
        Ok(archive)
    }

    fn copy(&self, from: &Path, to: &Path) -> Result<()> {
        let to = self.0.join(to);
        if !to.exists() {
            fs::create_dir_all(to.parent().expect("it is under the root"))?;
            fs::copy(from, to).with_context(|| format!("cannot copy {}", from.display()))?;
        }
        Ok(())
    }

    /// This machine's own.
    pub fn add_tools(&self, tools: &[&str]) -> Result<()> {
        tools.iter().try_for_each(|tool| {
            self.add_program(&shell::find(tool).with_context(|| format!("there is no `{tool}`"))?, "usr/bin")
        })
    }

    /// This machine cannot ask them for their libraries, so it brings all.
    fn add_foreign_tools(&self, tools: &Path, kernel: &KernelFiles) -> Result<()> {
        for tool in TOOLS {
            let mut places =
                ["bin", "sbin", "usr/bin", "usr/sbin"].into_iter().map(|it| tools.join(it).join(tool));
            let file = places.find(|file| file.is_file()).with_context(|| format!("there is no `{tool}`"))?;
            self.copy(&file, &Path::new("usr/bin").join(tool))?;
        }
        for folder in ["lib", "usr/lib"].map(|it| format!("{it}/{}-linux-gnu", kernel.arch.machine())) {
            for file in fs::read_dir(tools.join(folder))?.flatten().filter(|file| file.path().is_file()) {
                self.copy(&file.path(), &Path::new("lib").join(file.file_name()))?;
            }
        }
        Ok(())
    }

    /// Brings its shared libraries too.
    pub fn add_program(&self, program: &Path, folder: &str) -> Result<()> {
        self.copy(program, &Path::new(folder).join(program.file_name().expect("it is a file")))?;
        shell::libraries(program)
            .iter()
            .try_for_each(|library| self.copy(library, library.strip_prefix("/")?))
    }

    /// A module that the index does not list is built into this kernel.
    fn add_modules(&self, kernel: &KernelFiles, modules: &[&str]) -> Result<()> {
        let folder = Path::new("lib/modules").join(&kernel.release);
        let index = kernel.modules.join("modules.dep");
        self.copy(&index, &folder.join("modules.dep"))?;
        let mut to_load = Vec::new();
        for line in fs::read_to_string(index)?.lines() {
            let Some((file, dependencies)) = line.split_once(':') else { continue };
            let Some(module) = modules.iter().find(|name| file.contains(&format!("/{name}.ko"))) else {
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
