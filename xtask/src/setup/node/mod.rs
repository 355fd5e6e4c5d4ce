//! The disk of a guest that can be a Kubernetes node: Debian with systemd, containerd and kubelet.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::{Kernel, Missing, Programs, apt, cache, fill_cache};
use crate::shell::{self, Run};

const RELEASE: &str = "bookworm";
const SCRIPT: &str = include_str!("root.sh");
const UNITS: [(&str, &str); 3] = [
    ("lab-network.service", include_str!("lab-network.service")),
    ("lab-shell.socket", include_str!("lab-shell.socket")),
    ("lab-shell@.service", include_str!("lab-shell@.service")),
];

#[derive(Clone, Copy)]
pub struct NodeDisk<'a> {
    pub kernel: &'a Kernel,
    pub programs: &'a Programs,
}

impl<'a> NodeDisk<'a> {
    pub fn image(self) -> Result<PathBuf> {
        Ok(self.folder()?.join("root.ext4"))
    }

    /// Named after all that goes into it, so that a changed recipe or kernel makes a new one.
    fn folder(self) -> Result<PathBuf> {
        let mut recipe = DefaultHasher::new();
        (RELEASE, SCRIPT, UNITS, self.programs.node_folder()?).hash(&mut recipe);
        Ok(cache()?.join(format!("node-{}-{:08x}", self.kernel.files()?.release, recipe.finish() as u32)))
    }

    /// The kernel and kubelet must be ahead of it among the needs.
    pub(super) fn check(self, missing: &mut Missing<'a>) -> Result<()> {
        if self.image().is_ok_and(|image| image.exists()) {
            return Ok(());
        }
        ensure!(apt::exists(), "the node's disk is made with apt, which this machine lacks");
        missing.program("mmdebstrap", "mmdebstrap");
        missing.program("mkfs.ext4", "e2fsprogs");
        let what = format!("a node's disk with Debian {RELEASE} (600 MB), in {}", cache()?.display());
        missing.step(what, move || fill_cache(&self.folder()?, |scratch| self.build(scratch)));
        Ok(())
    }

    fn build(self, scratch: &Path) -> Result<PathBuf> {
        shell::require_root("making the node's disk")?;
        let (kept, extra) = (scratch.join("kept"), scratch.join("kept/extra"));
        let [units, modules, programs] =
            ["etc/systemd/system", "usr/lib/modules", "usr/bin"].map(|folder| extra.join(folder));
        [&units, &modules, &programs].into_iter().try_for_each(fs::create_dir_all)?;
        UNITS.iter().try_for_each(|(name, text)| fs::write(units.join(name), text))?;
        let kernel = self.kernel.files()?;
        shell::command("cp").arg("-R").args([&kernel.modules, &modules]).run()?;
        fs::copy(&kernel.busybox, programs.join("busybox"))?;
        fs::copy(self.programs.node_folder()?.join("kubelet"), programs.join("kubelet"))?;

        let mut script = shell::env_as_root();
        script.args(["unshare", "--mount", "sh", "-c", SCRIPT, "root.sh", RELEASE]);
        script.args(apt::sources(RELEASE, &[])?).current_dir(&kept).run()?;
        fs::remove_dir_all(extra)?;
        Ok(kept)
    }
}
