//! System packages.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use tempfile::TempDir;

use crate::arch::Arch;
use crate::shell::{self, Run};

pub const DEBIAN_KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// Never removes a package to make room, and waits for an unattended upgrade to finish.
const INSTALL: [&str; 5] =
    ["install", "--yes", "--no-install-recommends", "--no-remove", "-oDPkg::Lock::Timeout=300"];

pub fn exists() -> bool {
    shell::find("apt-get").is_some()
}

pub fn os_release(field: &str) -> Option<String> {
    let text = fs::read_to_string("/etc/os-release").ok()?;
    text.lines().find_map(|line| Some(line.strip_prefix(field)?.strip_prefix('=')?.trim_matches('"').into()))
}

pub fn is_installed(package: &str) -> bool {
    let status = shell::command("dpkg-query").args(["--show", "--showformat=${Status}", package]).probe();
    status.is_some_and(|status| status.ends_with(" installed"))
}

pub fn install(packages: &[String]) -> Result<()> {
    ensure!(
        exists(),
        "this machine has no apt. Install its equivalents of these Debian packages, then run this again: {}",
        packages.join(" ")
    );
    shell::require_root("installing packages")?;
    if apt_get_as_root().args(["update", "-qq"]).run().is_err() {
        eprintln!("Some package sources did not update. Going on with the others.");
    }
    packages.iter().try_for_each(|package| require_known(package))?;

    let (from_backports, plain): (Vec<_>, Vec<_>) =
        packages.iter().partition(|package| package.starts_with("qemu-system-") && qemu_needs_backports());
    if !plain.is_empty() {
        apt_get_as_root().args(INSTALL).args(plain).run()?;
    }
    if !from_backports.is_empty() {
        eprintln!("Taking QEMU from backports, to match the qemu-utils that is installed.");
        let release = os_release("VERSION_CODENAME").context("/etc/os-release names no release")?;
        let archive = Archive::open(&release, Arch::NATIVE, &["updates", "backports"])?;
        let target = format!("--target-release={release}-backports");
        apt_get_as_root().args(&archive.options).args(INSTALL).arg(target).args(from_backports).run()?;
    }
    Ok(())
}

fn apt_get_as_root() -> Command {
    let mut command = shell::env_as_root();
    command.args(["DEBIAN_FRONTEND=noninteractive", "apt-get"]);
    command
}

fn require_known(package: &str) -> Result<()> {
    let versions = shell::command("apt-cache").args(["madison", package]).probe();
    if versions.is_some_and(|versions| !versions.trim().is_empty()) {
        return Ok(());
    }
    let advice = if package.starts_with("llvm-") || package.starts_with("libpolly-") {
        "bpf-linker needs the same LLVM as rustc. Add the LLVM project's apt source for that version"
    } else if package.starts_with("linux-tools-") {
        "Put a bpftool from https://github.com/libbpf/bpftool/releases on PATH"
    } else {
        "Check apt's sources (Ubuntu needs `universe`), or install it another way"
    };
    bail!("apt has no package {package}. {advice}, then run this again")
}

/// The release's own QEMU conflicts with a `qemu-utils` from backports.
fn qemu_needs_backports() -> bool {
    let version =
        shell::command("dpkg-query").args(["--show", "--showformat=${Version}", "qemu-utils"]).probe();
    is_installed("qemu-utils") && version.is_some_and(|version| version.contains("~bpo"))
}

/// Where this machine gets the Debian archive that has this label.
fn mirror(label: &str) -> Result<String> {
    if let Ok(server) = env::var("DEBIAN_MIRROR") {
        return Ok(format!("{}/{}", server.trim_end_matches('/'), label.to_lowercase()));
    }
    let known = || {
        let mut targets = shell::command("apt-get");
        targets.args(["indextargets", "--format", "$(REPO_URI)", &format!("Label: {label}")]);
        Some(targets.probe()?.lines().next()?.to_owned())
    };
    // A fresh machine has no lists yet.
    let after_update = || apt_get_as_root().args(["update", "-qq"]).probe().and_then(|_| known());
    known().or_else(after_update).with_context(|| {
        format!("apt has no source for {label}. Set DEBIAN_MIRROR to a server that has /debian and /debian-security")
    })
}

/// `pockets` are the release's further suites, such as `backports`. `security` is always there.
pub fn sources(release: &str, pockets: &[&str]) -> Result<Vec<String>> {
    let source =
        |mirror: &str, suite: &str| format!("deb [signed-by={DEBIAN_KEYRING}] {mirror} {suite} main");
    let (main, security) = (mirror("Debian")?, mirror("Debian-Security")?);
    let mut sources = vec![source(&main, release), source(&security, &format!("{release}-security"))];
    sources.extend(pockets.iter().map(|pocket| source(&main, &format!("{release}-{pocket}"))));
    Ok(sources)
}

/// One Debian release, whatever this machine runs. Its sources and lists are private, so the machine's
/// own stay as they are. apt checks the signatures.
pub struct Archive {
    options: Vec<String>,
    _state: TempDir,
}

impl Archive {
    pub fn open(release: &str, arch: Arch, pockets: &[&str]) -> Result<Self> {
        let state = TempDir::with_prefix("tidegate-apt-")?;
        fs::write(state.path().join("sources.list"), sources(release, pockets)?.join("\n") + "\n")?;
        fs::create_dir_all(state.path().join("lists/partial"))?;
        fs::create_dir(state.path().join("empty"))?;

        let folder = state.path().display();
        let mut options = vec![
            format!("-oDir::Etc::SourceList={folder}/sources.list"),
            format!("-oDir::Etc::SourceParts={folder}/empty"),
            format!("-oDir::State::Lists={folder}/lists"),
            "-oDir::Cache::pkgcache=".into(),
            "-oDir::Cache::srcpkgcache=".into(),
            "-oAcquire::Languages=none".into(),
        ];
        if arch != Arch::NATIVE {
            options
                .extend(["Architecture", "Architectures"].map(|key| format!("-oAPT::{key}={}", arch.name())));
        }
        let archive = Self { options, _state: state };
        archive.command("apt-get").args(["update", "-q"]).run()?;
        Ok(archive)
    }

    fn command(&self, program: &str) -> Command {
        let mut command = shell::command(program);
        // With no status file, apt offers the archive's version even where a newer one is installed.
        command.args(&self.options).arg("-oDir::State::status=/dev/null");
        command
    }

    /// The package that a metapackage stands for.
    pub fn dependency(&self, metapackage: &str) -> Result<String> {
        let record = self.command("apt-cache").args(["show", "--no-all-versions", metapackage]).read()?;
        let first = record.lines().find_map(|line| line.strip_prefix("Depends: ")?.split([' ', ',']).next());
        Ok(first.with_context(|| format!("{metapackage} depends on nothing"))?.into())
    }

    /// These packages, and all that they depend on.
    pub fn with_dependencies(&self, packages: &[&str]) -> Result<Vec<String>> {
        let plan = self.command("apt-get").args(INSTALL).arg("--simulate").args(packages).read()?;
        Ok(plan
            .lines()
            .filter_map(|line| Some(line.strip_prefix("Inst ")?.split(' ').next()?.into()))
            .collect())
    }

    /// Unpacks a package's files into `folder`. Nothing is installed, and none of its scripts run.
    pub fn unpack(&self, package: &str, folder: &Path) -> Result<()> {
        self.unpack_all(&[package.into()], folder)
    }

    pub fn unpack_all(&self, packages: &[String], folder: &Path) -> Result<()> {
        let downloads = TempDir::with_prefix("tidegate-deb-")?;
        self.command("apt-get").arg("download").args(packages).current_dir(&downloads).run()?;
        fs::read_dir(&downloads)?.try_for_each(|file| {
            shell::command("dpkg-deb").arg("--extract").arg(file?.path()).arg(folder).run()
        })
    }
}
