//! Installs what a task needs: only what is missing, and after saying what that is.

mod apt;
mod conda;
mod kernel;
pub mod linters;
pub mod monitoring;
mod node;
mod programs;
mod toolchain;

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

pub use self::kernel::{KERNELS, KERNELS_WITH_DRIVERS, Kernel, KernelFiles};
pub use self::node::NodeDisk;
pub use self::programs::Programs;
use crate::dist;
use crate::shell::{self, Run};

/// Where the lab looks for CNI plugins.
const CNI_FOLDERS: &str = "/usr/lib/cni:/usr/libexec/cni:/opt/cni/bin";

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    programs: Programs,
}

#[derive(Clone, Copy)]
pub enum Need<'a> {
    /// What builds the kernel programs.
    Toolchain,
    /// rustfmt, clippy and the other linters.
    Lints,
    NetworkTools,
    /// dnsmasq, and what builds a client with musl.
    Dns,
    /// etcd, the API server and their relatives.
    Kubernetes(&'a Programs),
    /// Prometheus, and Grafana's schema.
    Monitoring,
    /// QEMU and what it boots.
    Guest(&'a Kernel),
    /// kubelet and the scheduler, and a disk for the guest that runs kubelet.
    Node(NodeDisk<'a>),
    /// Programs or absolute paths, each with the system package that has it.
    Tools(&'a [(&'a str, &'a str)]),
}

/// Everything that `cargo xtask test` needs.
pub fn everything(programs: &Programs) -> Vec<Need<'_>> {
    let here = [
        Need::Toolchain,
        Need::Lints,
        Need::NetworkTools,
        Need::Dns,
        Need::Kubernetes(programs),
        Need::Monitoring,
    ];
    let guests = KERNELS.iter().chain([Kernel::OLDEST_WITH_DRIVERS]).map(Need::Guest);
    here.into_iter()
        .chain([Need::Tools(&[("tinyproxy", "tinyproxy-bin")])])
        .chain(dist::TEST_NEEDS)
        .chain(guests)
        .collect()
}

pub fn run(options: &Options) -> Result<()> {
    ensure(&everything(&options.programs))?;
    eprintln!("Everything is installed.");
    Ok(())
}

pub fn ensure(needs: &[Need]) -> Result<()> {
    let missing = Missing::of(needs)?;
    if missing.is_empty() {
        return Ok(());
    }
    eprintln!("Installing what this machine lacks:\n{}", missing.list());
    if !missing.packages.is_empty() {
        eprintln!("\n==> Installing system packages");
        apt::install(&missing.packages)?;
    }
    for step in missing.steps {
        eprintln!("\n==> Installing {}", step.what);
        (step.install)().with_context(|| format!("cannot install {}", step.what))?;
    }
    let left = Missing::of(needs)?;
    ensure!(left.is_empty(), "installed, but not working or not on PATH:\n{}", left.list());
    Ok(())
}

/// The system packages go in first, because the other steps use them.
#[derive(Default)]
struct Missing<'a> {
    packages: Vec<String>,
    steps: Vec<Step<'a>>,
}

struct Step<'a> {
    what: String,
    install: Box<dyn FnOnce() -> Result<()> + 'a>,
}

impl<'a> Missing<'a> {
    fn of(needs: &[Need<'a>]) -> Result<Self> {
        let mut missing = Self::default();
        for need in needs {
            match need {
                Need::Toolchain => toolchain::check_compiler(&mut missing)?,
                Need::Lints => {
                    toolchain::check_lints(&mut missing);
                    linters::check(&mut missing)?;
                }
                Need::NetworkTools => missing.check_network_tools()?,
                Need::Dns => {
                    missing.program("dnsmasq", "dnsmasq-base");
                    missing.program("curl", "curl");
                    toolchain::check_musl(&mut missing)?;
                }
                Need::Kubernetes(programs) => programs.check(&mut missing)?,
                Need::Monitoring => monitoring::check(&mut missing)?,
                Need::Guest(kernel) => kernel.check(&mut missing)?,
                Need::Node(disk) => {
                    disk.programs.check_node(&mut missing)?;
                    disk.check(&mut missing)?;
                }
                Need::Tools(tools) => tools.iter().for_each(|(tool, package)| missing.program(tool, package)),
            }
        }
        Ok(missing)
    }

    fn check_network_tools(&mut self) -> Result<()> {
        self.program("ip", "iproute2");
        self.program("tc", "iproute2");
        self.program("ethtool", "ethtool");
        self.program("jq", "jq");
        self.program("nft", "nftables");
        self.program("iptables", "iptables");
        let plugins = env::var_os("CNI_PATH").unwrap_or_else(|| CNI_FOLDERS.into());
        if !env::split_paths(&plugins).any(|folder| shell::is_executable(&folder.join("portmap"))) {
            self.package("containernetworking-plugins");
        }
        // Ubuntu's `bpftool` is a wrapper, which fails without the tools for the running kernel.
        if shell::command("bpftool").arg("version").probe().is_none() {
            if apt::os_release("UBUNTU_CODENAME").is_some() {
                let kernel = shell::command("uname").arg("-r").read()?;
                self.package(&format!("linux-tools-{}", kernel.trim()));
            } else {
                self.package("bpftool");
            }
        }
        Ok(())
    }

    fn program(&mut self, program: &str, package: &str) {
        let is_there = program.starts_with('/') && Path::new(program).exists();
        if !is_there && shell::find(program).is_none() {
            self.package(package);
        }
    }

    fn package(&mut self, package: &str) {
        if !self.packages.iter().any(|listed| listed == package) {
            self.packages.push(package.into());
        }
    }

    fn step(&mut self, what: String, install: impl FnOnce() -> Result<()> + 'a) {
        self.steps.push(Step { what, install: Box::new(install) });
    }

    fn is_empty(&self) -> bool {
        self.packages.is_empty() && self.steps.is_empty()
    }

    fn list(&self) -> String {
        let packages =
            (!self.packages.is_empty()).then(|| format!("system packages: {}", self.packages.join(" ")));
        let items = packages.iter().chain(self.steps.iter().map(|step| &step.what));
        items.map(|item| format!("  - {item}")).collect::<Vec<_>>().join("\n")
    }
}

/// Where downloads are kept, for every checkout.
pub fn cache() -> Result<PathBuf> {
    let named = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|folder| folder.is_absolute());
    let base = named.or_else(|| Some(env::home_dir()?.join(".cache")));
    Ok(base.context("there is no home folder for downloads: set XDG_CACHE_HOME")?.join("tidegate"))
}

/// Makes `folder` appear whole or not at all, so that an interrupted download is never taken for done.
/// `fill` gets a scratch folder, and returns the part of it to keep.
pub fn fill_cache(folder: &Path, fill: impl FnOnce(&Path) -> Result<PathBuf>) -> Result<()> {
    let cache = cache()?;
    fs::create_dir_all(&cache).with_context(|| format!("cannot create {}", cache.display()))?;
    let scratch = TempDir::with_prefix_in("partial-", &cache)?;
    let filled = fill(scratch.path())?;
    if folder.exists() {
        fs::remove_dir_all(folder)?;
    }
    fs::rename(filled, folder).with_context(|| format!("cannot create {}", folder.display()))
}
