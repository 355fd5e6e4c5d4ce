//! `cargo xtask dist`: for each processor a tarball, a .deb and an OCI image of one static binary, and one image for both.

mod archive;
mod check;
mod deb;
mod image;
mod prefix;

use std::fs;
use std::path::{self, Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use tempfile::TempDir;

pub use self::archive::{Archiver, Effort};
pub use self::image::Image;
use crate::arch::Arch;
use crate::setup::{self, Need, Programs};
use crate::shell::Run;
use crate::{cargo, shell};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
pub const REPOSITORY: &str = "localhost/tidegate";
/// By this name, the binary is kubectl's plugin.
pub const PLUGIN: &str = "kubectl-tidegate";

pub const BOTH: [Arch; 2] = [Arch::NATIVE, Arch::FOREIGN];

const TOOLS: Need = Need::Tools(&[("dpkg-deb", "dpkg"), ("strip", "binutils"), ("gzip", "gzip")]);
/// umoci and skopeo read the image with code that is not ours.
pub const TEST_NEEDS: [Need; 2] =
    [TOOLS, Need::Tools(&[("umoci", "umoci"), ("skopeo", "skopeo"), ("openssl", "openssl")])];

#[derive(clap::Args)]
pub struct Options {
    /// Pack this binary, with quick compression, and build none. If it is not static, the image gets its libraries
    #[arg(long, value_name = "FILE")]
    binary: Option<PathBuf>,
    /// Build only for this machine's processor
    #[arg(long, conflicts_with = "check")]
    native: bool,
    /// Where the packages go [default: target/dist]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Then try them with real traffic, as well as the Dockerfile, `cargo install --git`, an upgrade and an arm64 guest
    #[arg(long)]
    check: bool,
    #[command(flatten)]
    programs: Programs,
}

pub fn run(options: &Options) -> Result<()> {
    let out = path::absolute(options.out.clone().unwrap_or_else(default_folder))?;
    match &options.binary {
        Some(named) => {
            let found = named.canonicalize().with_context(|| format!("cannot find {}", named.display()))?;
            pack(&[(Arch::NATIVE, found)], Effort::Quick, &out)?;
        }
        None => build_release(if options.native { &[Arch::NATIVE] } else { &BOTH }, &out)?,
    }
    if options.check { check::run(&out, &options.programs) } else { Ok(()) }
}

/// This machine's processor must come first.
pub fn build_release(processors: &[Arch], out: &Path) -> Result<()> {
    let compilers = processors.iter().map(|arch| arch.compiler());
    setup::ensure(&Vec::from_iter(compilers.chain([Need::Toolchain])))?;
    let build = |&arch: &Arch| {
        eprintln!("==> Building a static tidegate for {}", arch.name());
        Ok((arch, build_static(arch.cargo("rustc"))?))
    };
    pack(&processors.iter().map(build).collect::<Result<Vec<_>>>()?, Effort::Best, out)
}

pub fn default_folder() -> PathBuf {
    shell::checkout().join("target/dist")
}

pub struct Packages {
    pub tarball: PathBuf,
    pub deb: PathBuf,
    pub image: PathBuf,
}

impl Packages {
    pub fn within(folder: &Path, arch: Arch) -> Self {
        Self {
            tarball: folder.join(format!("{}.tar.gz", tarball_name(arch))),
            deb: folder.join(format!("tidegate_{VERSION}_{}.deb", arch.name())),
            image: folder.join(format!("tidegate-{VERSION}-{}.oci.tar", arch.machine())),
        }
    }

    pub fn image_for_both(folder: &Path) -> PathBuf {
        folder.join(format!("tidegate-{VERSION}.oci.tar"))
    }
}

/// The first binary must run here: it writes every package's manual.
fn pack(binaries: &[(Arch, PathBuf)], effort: Effort, out: &Path) -> Result<()> {
    setup::ensure(&[TOOLS])?;
    fs::create_dir_all(out).with_context(|| format!("cannot create {}", out.display()))?;
    let (archiver, name) = (Archiver::new(effort)?, &format!("{REPOSITORY}:{VERSION}"));
    let scratch = TempDir::with_prefix("tidegate-dist-")?;
    let (mut files, mut programs) = (Vec::new(), Vec::new());
    for (arch, binary) in binaries {
        let (packages, folder) = (Packages::within(out, *arch), scratch.path().join(arch.name()));
        let prefix = folder.join(tarball_name(*arch));
        let program = (*arch, prefix::fill(&prefix, (*arch, binary), &binaries[0].1)?);
        archiver.tar_gz(&folder, &packages.tarball)?;
        deb::build(&archiver, *arch, &prefix, &packages.deb)?;
        Image { name, programs: std::slice::from_ref(&program), arguments: &[] }
            .write(&archiver, &packages.image)?;
        files.extend([packages.tarball, packages.deb, packages.image]);
        programs.push(program);
    }
    if programs.len() > 1 {
        Image { name, programs: &programs, arguments: &[] }
            .write(&archiver, &Packages::image_for_both(out))?;
        files.push(Packages::image_for_both(out));
    }
    files.iter().for_each(|file| println!("{}", file.display()));
    write_checksums(out, &files)
}

pub fn write_checksums(folder: &Path, files: &[PathBuf]) -> Result<()> {
    let names = files.iter().map(|file| file.file_name().expect("it is a file"));
    let sums = shell::command("sha256sum").args(names).current_dir(folder).read()?;
    Ok(fs::write(folder.join("SHA256SUMS"), sums)?)
}

/// Takes `cargo rustc`. Only the last step gets the flag, so the dependencies are those of an ordinary release build.
pub fn build_static(rustc: Command) -> Result<PathBuf> {
    let arguments = [
        "--release",
        "--locked",
        "--package=tidegate",
        "--bin=tidegate",
        "--",
        "-Ctarget-feature=+crt-static",
    ];
    Ok(cargo::compile(rustc, &arguments)?.binary("tidegate")?.into())
}

fn tarball_name(arch: Arch) -> String {
    format!("tidegate-{VERSION}-{}-linux", arch.machine())
}
