//! The plugin for krew: its manifest, and an archive for each processor. krew refuses the tarball, which has a link.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::arch::Arch;
use crate::dist::{Archiver, BOTH, Effort, PLUGIN, Packages, VERSION};
use crate::shell::{self, Run};

/// krew wants the file named as the plugin.
const MANIFEST: &str = "tidegate.yaml";
const TEMPLATE: &str = include_str!("../../../deploy/krew.yaml");

/// Reads the tarballs in `folder`, and returns the files that it adds there.
pub fn pack(folder: &Path, homepage: &str) -> Result<Vec<PathBuf>> {
    let (mut files, mut platforms) = (Vec::new(), Vec::new());
    for arch in BOTH {
        let name = format!("{PLUGIN}-{VERSION}-{}-linux.tar.gz", arch.machine());
        repack(&Packages::within(folder, arch).tarball, &folder.join(&name))?;
        platforms.push(platform(arch, folder, &name, homepage)?);
        files.push(folder.join(name));
    }
    let manifest = TEMPLATE
        .replace("$VERSION", &format!("v{VERSION}"))
        .replace("$PLATFORMS", &json!(platforms).to_string())
        .replace("$HOMEPAGE", &json!(homepage).to_string());
    fs::write(folder.join(MANIFEST), manifest)?;
    files.push(folder.join(MANIFEST));
    Ok(files)
}

fn repack(tarball: &Path, archive: &Path) -> Result<()> {
    let scratch = TempDir::with_prefix("tidegate-krew-")?;
    shell::command("tar")
        .args(["--extract", "--wildcards", "--transform=s,.*/,,", "--file"])
        .arg(tarball)
        .args(["*/bin/tidegate", "*/LICENSE-*"])
        .current_dir(&scratch)
        .run()?;
    fs::rename(scratch.path().join("tidegate"), scratch.path().join(PLUGIN))?;
    Archiver::new(Effort::Best)?.tar_gz(scratch.path(), archive)
}

fn platform(arch: Arch, folder: &Path, name: &str, homepage: &str) -> Result<Value> {
    let sum = shell::command("sha256sum").arg(name).current_dir(folder).read()?;
    Ok(json!({
        "selector": {"matchLabels": {"os": "linux", "arch": arch.name()}},
        "uri": format!("{homepage}/releases/download/v{VERSION}/{name}"),
        "sha256": sum.split(' ').next().context("sha256sum printed nothing")?,
        "bin": PLUGIN,
    }))
}

#[test]
fn each_platform_names_an_archive_of_plain_files_by_its_checksum() -> Result<()> {
    let folder = TempDir::new()?;
    let run = |line: &str| shell::command("sh").args(["-ec", line]).current_dir(&folder).read();
    for arch in BOTH {
        let (name, tarball) = (arch.name(), Packages::within(folder.path(), arch).tarball);
        run(&format!("mkdir -p t/bin t/doc; echo {name} > t/bin/tidegate; echo text > t/doc/LICENSE-MIT"))?;
        run(&format!("ln -sf tidegate t/bin/{PLUGIN}; tar -czf '{}' t", tarball.display()))?;
    }
    assert_eq!(pack(folder.path(), "https://example.org/tidegate")?.len(), 3);

    let manifest = fs::read_to_string(folder.path().join(MANIFEST))?;
    assert!(manifest.contains(&format!("version: v{VERSION}\n")) && !manifest.contains('$'), "{manifest}");
    let platforms =
        manifest.lines().find_map(|line| line.strip_prefix("  platforms: ")).context("no platforms")?;
    let platforms: [Value; 2] = serde_json::from_str(platforms)?;
    for platform in platforms {
        let [uri, sum, bin, arch] = ["/uri", "/sha256", "/bin", "/selector/matchLabels/arch"]
            .map(|field| platform.pointer(field).and_then(Value::as_str).unwrap_or_default());
        let file = uri.strip_prefix(&format!("https://example.org/tidegate/releases/download/v{VERSION}/"));
        let file = file.context("the archive is not among the release's files")?;
        run(&format!("echo '{sum}  {file}' | sha256sum --check"))?;
        assert_eq!(run(&format!("tar -xOf {file} {bin}"))?.trim(), arch);
        assert_eq!(run(&format!("tar -tvf {file} | cut -c1"))?.trim(), "-\n-");
    }
    Ok(())
}
