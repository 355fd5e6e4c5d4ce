//! `cargo xtask dist`: a tarball, a .deb and an OCI image of one static binary.

mod archive;
mod check;
mod deb;
mod image;
mod prefix;

use std::env::consts::ARCH;
use std::fs;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result};
use tempfile::TempDir;

pub use self::archive::{Archiver, Effort};
pub use self::image::Image;
use crate::setup::{self, Need};
use crate::shell::Run;
use crate::{cargo, shell};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
pub const REPOSITORY: &str = "localhost/tidegate";

const TOOLS: Need = Need::Tools(&[("dpkg-deb", "dpkg"), ("strip", "binutils"), ("gzip", "gzip")]);
/// umoci reads the image with code that is not ours.
pub const TEST_NEEDS: [Need; 2] = [TOOLS, Need::Tools(&[("umoci", "umoci"), ("openssl", "openssl")])];

#[derive(clap::Args)]
pub struct Options {
    /// Pack this binary, with quick compression, and build none. If it is not static, the image gets its libraries
    #[arg(long, value_name = "FILE")]
    binary: Option<PathBuf>,
    /// Where the packages go [default: target/dist]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Then try them with real traffic, as well as the Dockerfile, `cargo install --git`, an upgrade and a build for aarch64
    #[arg(long)]
    check: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let out = path::absolute(options.out.clone().unwrap_or_else(default_folder))?;
    let (binary, effort) = match &options.binary {
        Some(named) => {
            let found = named.canonicalize().with_context(|| format!("cannot find {}", named.display()))?;
            (found, Effort::Quick)
        }
        None => (build_static()?, Effort::Best),
    };
    pack(&binary, effort, &out)?;
    if options.check { check::run(&out) } else { Ok(()) }
}

/// Returns the folder of the packages.
pub fn build_release() -> Result<PathBuf> {
    pack(&build_static()?, Effort::Best, &default_folder())?;
    Ok(default_folder())
}

fn default_folder() -> PathBuf {
    shell::checkout().join("target/dist")
}

pub struct Packages {
    pub tarball: PathBuf,
    pub deb: PathBuf,
    pub image: PathBuf,
}

impl Packages {
    pub fn within(folder: &Path) -> Result<Self> {
        Ok(Self {
            tarball: folder.join(format!("{}.tar.gz", tarball_name())),
            deb: folder.join(format!("tidegate_{VERSION}_{}.deb", architecture()?)),
            image: folder.join(format!("tidegate-{VERSION}-{ARCH}.oci.tar")),
        })
    }

    fn files(&self) -> [&Path; 3] {
        [&self.tarball, &self.deb, &self.image]
    }
}

fn pack(binary: &Path, effort: Effort, out: &Path) -> Result<()> {
    setup::ensure(&[TOOLS])?;
    fs::create_dir_all(out).with_context(|| format!("cannot create {}", out.display()))?;
    let (packages, archiver) = (Packages::within(out)?, Archiver::new(effort)?);

    let scratch = TempDir::with_prefix("tidegate-dist-")?;
    let prefix = scratch.path().join(tarball_name());
    let stripped = prefix::fill(&prefix, binary)?;
    archiver.tar_gz(scratch.path(), &packages.tarball)?;
    deb::build(&archiver, &prefix, &packages.deb)?;
    let name = format!("{REPOSITORY}:{VERSION}");
    Image { name: &name, program: &stripped, arguments: &[] }.write(&archiver, &packages.image)?;

    let names = packages.files().map(|file| file.file_name().expect("it is a file"));
    fs::write(out.join("SHA256SUMS"), shell::command("sha256sum").args(names).current_dir(out).read()?)?;
    packages.files().iter().for_each(|file| println!("{}", file.display()));
    Ok(())
}

/// Only the last step gets the flag, so the dependencies are those of an ordinary release build.
fn build_static() -> Result<PathBuf> {
    setup::ensure(&[Need::Toolchain])?;
    eprintln!("==> Building a static tidegate");
    let arguments = [
        "--release",
        "--locked",
        "--package=tidegate",
        "--bin=tidegate",
        "--",
        "-Ctarget-feature=+crt-static",
    ];
    Ok(cargo::compile("rustc", &arguments)?.binary("tidegate")?.into())
}

fn tarball_name() -> String {
    format!("tidegate-{VERSION}-{ARCH}-linux")
}

/// As both Debian and OCI name it.
fn architecture() -> Result<&'static str> {
    match ARCH {
        "x86_64" => Ok("amd64"),
        "aarch64" => Ok("arm64"),
        other => anyhow::bail!("there are packages for x86_64 and aarch64, and none for {other}"),
    }
}
