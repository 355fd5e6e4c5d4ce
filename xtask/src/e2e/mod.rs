//! `cargo xtask e2e`: the chart and the packages on two nodes with real kubelets, in QEMU guests.

mod guest;
mod plugin;
mod site;
mod story;
mod traffic;

use std::env;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::arch::Arch;
use crate::dist::{self, Packages};
use crate::report::Report;
use crate::setup::{self, Kernel, Need, NodeDisk, Programs};
use crate::{released, shell};

/// Tells the run under sudo that all is built.
const PREPARED: &str = "TIDEGATE_DIST";

#[derive(clap::Args)]
pub struct Options {
    /// The guests' kernel: 6.1 or 6.12
    #[arg(long, default_value = "6.12", value_parser = Kernel::named)]
    kernel: &'static Kernel,
    /// Use the packages that `cargo xtask dist` left in this folder, and build none
    #[arg(long, env = PREPARED, value_name = "DIR")]
    packages: Option<PathBuf>,
    #[command(flatten)]
    programs: Programs,
}

pub fn run(options: &Options) -> Result<()> {
    let Options { kernel, programs, .. } = options;
    let disk = NodeDisk { kernel, programs };
    setup::ensure(&[Need::NetworkTools, Need::Kubernetes(programs), Need::Guest(kernel), Need::Node(disk)])?;
    let folder = match &options.packages {
        Some(folder) => std::path::absolute(folder)?,
        None => {
            dist::build_release(&[Arch::NATIVE], &dist::default_folder()).map(|()| dist::default_folder())?
        }
    };
    setup::ensure(&[Need::Tools(&[("git", "git")])])?;
    let release = released::static_build()?;
    let cache = setup::cache()?;
    let kept = [(PREPARED, folder.as_path()), ("XDG_CACHE_HOME", cache.parent().unwrap_or(Path::new("/")))];
    let named = env::var_os("TIDEGATE_PROGRAMS").map(PathBuf::from);
    let named = named.as_deref().map(|folder| ("TIDEGATE_PROGRAMS", folder));
    shell::become_root("making network namespaces", &[&kept, named.as_slice()].concat())?;
    Report::of(|report| story::play(report, disk, &Packages::within(&folder, Arch::NATIVE), &release))
}
