//! Each package, installed outside the checkout, balances and filters real traffic.
//!
//! The packages hold the binary under test. `cargo xtask dist --check` names those of the release build in
//! `TIDEGATE_DIST`, and runs the ignored tests too.

mod publishing;
mod traffic;

use std::env::consts::ARCH;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

use anyhow::{Context, Result};
use serde_json::Value;
use tempfile::TempDir;
use tidegate_lab::{Cluster, Xdp, output_of, tidegate_binary};

use self::traffic::{balances_and_filters, resolves_names};

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Of the binary under test, made once. They are kept in memory, so no file outlives the tests.
static PACKED: LazyLock<Vec<(String, Vec<u8>)>> = LazyLock::new(|| pack("022").expect("dist succeeds"));

fn pack(umask: &str) -> Result<Vec<(String, Vec<u8>)>> {
    let out = TempDir::new()?;
    let mut dist = Command::new("sh");
    dist.args(["-c", r#"umask "$0" && exec "$@""#, umask, env!("CARGO_BIN_EXE_xtask"), "dist", "--binary"]);
    output_of(dist.arg(tidegate_binary()?).arg("--out").arg(out.path()))?;
    read_all(out.path())
}

fn read_all(folder: &Path) -> Result<Vec<(String, Vec<u8>)>> {
    let read = |file: fs::DirEntry| Ok((file.file_name().display().to_string(), fs::read(file.path())?));
    let mut files = fs::read_dir(folder)?.map(|file| read(file?)).collect::<Result<Vec<_>>>()?;
    files.sort();
    Ok(files)
}

/// Copies a package and the checksums into `folder`, and checks the one against the other.
fn download(ending: &str, folder: &Path) -> Result<PathBuf> {
    let released = env::var_os("TIDEGATE_DIST").map(|dist| read_all(dist.as_ref())).transpose()?;
    let files = released.as_ref().unwrap_or_else(|| &PACKED);
    let fetch = |is_wanted: &dyn Fn(&str) -> bool| {
        let (name, bytes) = files.iter().find(|(name, _)| is_wanted(name)).context("dist left out a file")?;
        fs::write(folder.join(name), bytes)?;
        anyhow::Ok(folder.join(name))
    };
    let sums = fetch(&|name| name == "SHA256SUMS")?;
    let package = fetch(&|name| name.contains(VERSION) && name.ends_with(ending))?;
    output_of(Command::new("sha256sum").args(["--check", "--ignore-missing"]).arg(sums).current_dir(folder))?;
    Ok(package)
}

fn untar(archive: &Path, folder: &Path, flags: &[&str]) -> Result<()> {
    fs::create_dir_all(folder)?;
    output_of(Command::new("tar").arg("-xf").arg(archive).arg("-C").arg(folder).args(flags)).map(drop)
}

fn install_tarball(folder: &Path, prefix: &Path) -> Result<()> {
    untar(&download(&format!("{ARCH}-linux.tar.gz"), folder)?, prefix, &["--strip-components=1"])
}

/// Unpacks the image in the folder `layout`, and returns a program that runs it.
fn install_image(folder: &Path) -> Result<PathBuf> {
    let mut umoci = Command::new("umoci");
    output_of(umoci.args(["unpack", "--image", &format!("layout:{VERSION}"), "bundle"]).current_dir(folder))?;
    let runtime: Value = serde_json::from_slice(&fs::read(folder.join("bundle/config.json"))?)?;
    assert_eq!(runtime["process"]["args"], serde_json::json!(["/usr/bin/tidegate"]));
    let files = output_of(
        Command::new("find").arg(folder.join("bundle/rootfs")).args(["!", "-type", "d", "-printf", "%P\n"]),
    )?;
    // A release has no libraries.
    let is_library = |file: &&str| env::var_os("TIDEGATE_DIST").is_none() && file.contains(".so");
    assert_eq!(files.lines().filter(|file| !is_library(file)).collect::<Vec<_>>(), ["usr/bin/tidegate"]);

    let runner = folder.join("contain.sh");
    output_of(
        Command::new("cp")
            .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/tasks/packages/contain.sh"))
            .arg(&runner),
    )?;
    Ok(runner)
}

fn assert_is_plugin(prefix: &Path) -> Result<()> {
    let help = output_of(Command::new(prefix.join("bin/kubectl-tidegate")).arg("--help"))?;
    assert!(help.contains("Usage: kubectl tidegate"), "{help}");
    Ok(())
}

#[test]
fn the_tarball_serves_and_has_completions_and_a_manual() -> Result<()> {
    let cluster = Cluster::new(Xdp::Auto)?;
    let prefix = cluster.folder().join("local");
    install_tarball(cluster.folder(), &prefix)?;
    balances_and_filters(&cluster, &prefix.join("bin/tidegate"))?;

    assert_is_plugin(&prefix)?;

    let complete = r#"source "$0"; COMP_WORDS=(tidegate agent --upl); COMP_CWORD=2
        _tidegate tidegate --upl agent; echo "${COMPREPLY[*]}""#;
    let script = prefix.join("share/bash-completion/completions/tidegate");
    assert_eq!(output_of(Command::new("bash").args(["-c", complete]).arg(script))?, "--uplink\n");
    let page = |name: &str| fs::read_to_string(prefix.join("share/man/man1").join(name));
    assert!(page("tidegate.1")?.contains(r"tidegate\-agent(1)"));
    assert!(page("tidegate-agent.1")?.contains(r"\-\-uplink"));
    Ok(())
}

#[test]
fn the_deb_serves_and_a_purge_leaves_nothing() -> Result<()> {
    let cluster = Cluster::new(Xdp::Auto)?;
    let root = cluster.folder().join("root");
    fs::create_dir_all(root.join("var/lib/dpkg"))?;
    let dpkg = |action: &str| {
        let mut dpkg = Command::new("dpkg");
        dpkg.arg("--root").arg(&root).args(["--log=/dev/null", "--force-script-chrootless"]);
        // The machine's own settings may leave out the man pages.
        dpkg.args(["--path-include=*", action]);
        dpkg
    };
    output_of(
        dpkg("--install")
            .arg(download(if ARCH == "x86_64" { "amd64.deb" } else { "arm64.deb" }, cluster.folder())?),
    )?;
    assert_eq!(output_of(dpkg("--verify").arg("tidegate"))?, "");
    for file in [
        "lib/systemd/system/tidegate.service",
        "lib/systemd/system/tidegate-apply.service",
        "share/man/man1/tidegate.1.gz",
    ] {
        assert!(root.join("usr").join(file).exists(), "{file}");
    }
    balances_and_filters(&cluster, &root.join("usr/bin/tidegate"))?;
    assert_is_plugin(&root.join("usr"))?;

    output_of(dpkg("--purge").arg("tidegate"))?;
    assert_eq!(output_of(Command::new("find").arg(&root).args(["-name", "*tidegate*"]))?, "");
    Ok(())
}

#[test]
fn the_image_serves_and_resolves_names() -> Result<()> {
    let cluster = Cluster::new(Xdp::Auto)?;
    let folder = cluster.folder();
    untar(&download(&format!("{ARCH}.oci.tar"), folder)?, &folder.join("layout"), &[])?;
    let runner = install_image(folder)?;
    balances_and_filters(&cluster, &runner)?;

    let etc = folder.join("bundle/rootfs/etc");
    if env::var_os("TIDEGATE_DIST").is_some() {
        // A static binary must not try the modules that a machine names.
        fs::create_dir(&etc)?;
        fs::write(etc.join("nsswitch.conf"), "hosts: files resolve\n")?;
    }
    resolves_names(&cluster, &runner, &etc)
}

#[test]
fn packing_again_under_another_umask_gives_the_same_bytes() -> Result<()> {
    let again = pack("077")?;
    assert_eq!(again.len(), 4);
    for (first, second) in PACKED.iter().zip(&again) {
        assert!(first == second, "{} differs", first.0);
    }
    Ok(())
}

#[test]
#[ignore = "`cargo xtask dist --check` installs it, and names it in TIDEGATE_BIN"]
fn what_cargo_installed_serves() -> Result<()> {
    balances_and_filters(&Cluster::new(Xdp::Auto)?, &tidegate_binary()?)
}

/// The build stage needs a registry's image, so what it would unpack stands in for it.
#[test]
#[ignore = "`cargo xtask dist --check` builds the static binary"]
fn the_last_stage_of_the_dockerfile_serves() -> Result<()> {
    let cluster = Cluster::new(Xdp::Auto)?;
    let (folder, stage) = (cluster.folder(), cluster.folder().join("stage"));
    install_tarball(folder, &stage.join("out"))?;
    let mut buildah = Command::new("unshare");
    buildah
        .args(["--mount", "--net", "buildah", "--storage-driver=vfs", "--root"])
        .arg(folder.join("storage"));
    buildah.arg("--runroot").arg(folder.join("run")).args(["build", "--isolation=chroot", "--pull-never"]);
    buildah.arg(format!("--build-context=build={}", stage.display()));
    buildah.arg(format!("--tag=oci:{}/layout:{VERSION}", folder.display()));
    output_of(buildah.arg(concat!("--file=", env!("CARGO_MANIFEST_DIR"), "/../Dockerfile")).arg(&stage))?;
    balances_and_filters(&cluster, &install_image(folder)?)
}
