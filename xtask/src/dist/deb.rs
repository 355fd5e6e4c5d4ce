//! The Debian package. Its scripts and its settings file are in `deploy/deb`.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use tempfile::TempDir;

use super::VERSION;
use super::archive::{Archiver, MODE, place};
use crate::arch::Arch;
use crate::shell::{self, Run};

const SETTINGS: &str = "etc/default/tidegate";

pub fn build(archiver: &Archiver, arch: Arch, prefix: &Path, file: &Path) -> Result<()> {
    let (scratch, sources) = (TempDir::with_prefix("tidegate-deb-")?, shell::checkout().join("deploy/deb"));
    let (root, usr) = (scratch.path(), scratch.path().join("usr"));
    let inside = |program: &str| {
        let mut command = shell::command(program);
        command.current_dir(root);
        command
    };
    shell::command("cp").arg("-R").args([prefix, &usr]).run()?;
    // Debian's zsh keeps that folder for /usr/local.
    fs::rename(usr.join("share/zsh/site-functions"), usr.join("share/zsh/vendor-completions"))?;
    fs::read_dir(usr.join("share/man/man1"))?.try_for_each(|page| archiver.gzip(&page?.path()))?;
    fs::copy(sources.join("default"), place(&root.join(SETTINGS))?)?;

    let listed = inside("find").args(["usr", "-type", "f"]).read()?;
    let mut files: Vec<_> = listed.lines().collect();
    files.sort_unstable();
    let bytes = files.iter().map(|file| Ok(fs::metadata(root.join(file))?.len())).sum::<Result<u64>>()?;
    let control = format!(
        "{}Version: {VERSION}\nArchitecture: {}\nInstalled-Size: {}\n",
        fs::read_to_string(sources.join("control"))?,
        arch.name(),
        bytes.div_ceil(1024)
    );
    fs::write(place(&root.join("DEBIAN/control"))?, control)?;
    fs::write(root.join("DEBIAN/conffiles"), format!("/{SETTINGS}\n"))?;
    fs::write(root.join("DEBIAN/md5sums"), inside("md5sum").args(files).read()?)?;
    for script in ["postinst", "prerm", "postrm"] {
        fs::copy(sources.join(script), root.join("DEBIAN").join(script))?;
    }

    inside("chmod").args(["-R", MODE, "."]).run()?;
    shell::command("dpkg-deb")
        .env("SOURCE_DATE_EPOCH", archiver.time.to_string())
        .args(["--root-owner-group", "-Zgzip", &format!("-z{}", archiver.level), "--build"])
        .args([root, file])
        .read()
        .map(drop)
        .context("cannot build the .deb")
}
