//! The files of an installation, as they lie under `/usr` or `/usr/local`.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::archive::place;
use crate::arch::Arch;
use crate::shell::{self, Run};

const COPIED: [(&str, &str); 6] = [
    ("deploy/tidegate.service", "lib/systemd/system"),
    ("deploy/tidegate-apply.service", "lib/systemd/system"),
    ("README.md", "share/doc/tidegate"),
    ("LICENSE-APACHE", "share/doc/tidegate"),
    ("LICENSE-GPL2", "share/doc/tidegate"),
    ("LICENSE-MIT", "share/doc/tidegate"),
];

const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "share/bash-completion/completions/tidegate"),
    ("fish", "share/fish/vendor_completions.d/tidegate.fish"),
    ("zsh", "share/zsh/site-functions/_tidegate"),
];

/// Returns the binary's place there. `native` writes the manual.
pub fn fill(prefix: &Path, (arch, binary): (Arch, &Path), native: &Path) -> Result<PathBuf> {
    let stripped = prefix.join("bin/tidegate");
    shell::command(arch.tool("strip")).arg("-o").args([place(&stripped)?, binary]).run()?;
    std::os::unix::fs::symlink("tidegate", prefix.join("bin").join(super::PLUGIN))?;
    for (file, folder) in COPIED {
        let file = shell::checkout().join(file);
        fs::copy(&file, place(&prefix.join(folder).join(file.file_name().expect("it is a file")))?)?;
    }
    shell::command("cp")
        .arg("-R")
        .args([shell::checkout().join("docs"), prefix.join("share/doc/tidegate")])
        .run()?;
    for (name, file) in COMPLETIONS {
        fs::write(place(&prefix.join(file))?, shell::command(native).args(["completions", name]).read()?)?;
    }
    shell::command(native).arg("manual").arg(prefix.join("share/man/man1")).run()?;
    Ok(stripped)
}
