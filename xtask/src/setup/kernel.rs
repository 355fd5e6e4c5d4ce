//! Guest kernels: Debian's builds, unpacked into the cache beside a static busybox.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::apt::{self, Archive};
use super::{Missing, cache, fill_cache};
use crate::arch::Arch;
use crate::shell::{self, Run};

pub struct Kernel {
    pub series: &'static str,
    pub arch: Arch,
    debian_release: &'static str,
    /// Follows the newest build of the series: Debian drops the older ones from its archive.
    metapackage: &'static str,
    /// The cloud builds are a third of the size, and lack 9p and most cards' drivers.
    has_drivers: bool,
}

pub const KERNELS: &[Kernel] =
    &[Kernel::cloud("6.1", "linux-image-cloud-amd64"), Kernel::cloud("6.12", "linux-image-6.12-cloud-amd64")];

const KERNELS_ON_ARM: &[Kernel] = &[
    Kernel { arch: Arch::Arm64, ..Kernel::cloud("6.1", "linux-image-cloud-arm64") },
    Kernel { arch: Arch::Arm64, ..Kernel::cloud("6.12", "linux-image-6.12-cloud-arm64") },
];

/// What a guest of another processor has in place of this machine's own tools and libraries.
const TOOL_PACKAGES: [&str; 4] = ["iproute2", "ethtool", "util-linux", "libgcc-s1"];

pub const KERNELS_WITH_DRIVERS: &[Kernel] =
    &[Kernel::generic("6.1", "linux-image-amd64"), Kernel::generic("6.12", "linux-image-6.12-amd64")];

/// Large families of modules that no guest has a device for. Indexing them would take most of the time.
const UNUSED_MODULES: [&str; 6] =
    ["sound", "drivers/gpu", "drivers/media", "drivers/net/wireless", "drivers/scsi", "drivers/staging"];

/// The files of an unpacked kernel.
pub struct KernelFiles {
    /// As `uname -r` prints it.
    pub release: String,
    pub image: PathBuf,
    pub modules: PathBuf,
    pub busybox: PathBuf,
    pub arch: Arch,
    /// One that runs on this machine.
    pub native_busybox: PathBuf,
    /// For another processor, a root with its tools and their libraries.
    pub tools: Option<PathBuf>,
}

impl Kernel {
    pub const OLDEST: &Self = &KERNELS[0];
    pub const OLDEST_ON_ARM: &Self = &KERNELS_ON_ARM[0];
    /// It lacks what the programs need.
    pub const TOO_OLD: &Self =
        &Self { debian_release: "bullseye", ..Self::cloud("5.10", "linux-image-cloud-amd64") };
    pub const OLDEST_WITH_DRIVERS: &Self = &KERNELS_WITH_DRIVERS[0];

    const fn cloud(series: &'static str, metapackage: &'static str) -> Self {
        Self { series, arch: Arch::Amd64, debian_release: "bookworm", metapackage, has_drivers: false }
    }

    const fn generic(series: &'static str, metapackage: &'static str) -> Self {
        Self { has_drivers: true, ..Self::cloud(series, metapackage) }
    }

    pub fn named(series: &str) -> Result<&'static Self> {
        Self::among(KERNELS, series)
    }

    pub fn on(series: &str, arch: Arch) -> Result<&'static Self> {
        match arch {
            Arch::Amd64 if series == Self::TOO_OLD.series => Ok(Self::TOO_OLD),
            Arch::Amd64 => Self::named(series),
            Arch::Arm64 => Self::among(KERNELS_ON_ARM, series),
        }
    }

    pub fn with_drivers(series: &str) -> Result<&'static Self> {
        Self::among(KERNELS_WITH_DRIVERS, series)
    }

    fn among(kernels: &'static [Self], series: &str) -> Result<&'static Self> {
        kernels.iter().find(|kernel| kernel.series == series).with_context(|| {
            let known: Vec<_> = kernels.iter().map(|kernel| kernel.series).collect();
            format!("the kernels are {}", known.join(", "))
        })
    }

    pub fn files(&self) -> Result<KernelFiles> {
        KernelFiles::within(&self.folder()?, self.arch)
    }

    fn folder(&self) -> Result<PathBuf> {
        let build = match self.arch {
            Arch::Arm64 => "-arm64",
            Arch::Amd64 if self.has_drivers => "-generic",
            Arch::Amd64 => "",
        };
        Ok(cache()?.join(format!("linux-{}{build}", self.series)))
    }

    pub(super) fn check<'a>(&'a self, missing: &mut Missing<'a>) -> Result<()> {
        ensure!(
            cfg!(target_arch = "x86_64"),
            "the guest runs this machine's executables, so it needs x86-64"
        );
        match self.arch {
            Arch::Amd64 => missing.program("qemu-system-x86_64", "qemu-system-x86"),
            Arch::Arm64 => missing.program("qemu-system-aarch64", "qemu-system-arm"),
        }
        if self.has_drivers {
            missing.program("depmod", "kmod");
            missing.program("wg", "wireguard-tools");
        }
        if self.files().is_ok() {
            return Ok(());
        }
        if apt::exists() && !Path::new(apt::DEBIAN_KEYRING).exists() {
            missing.package("debian-archive-keyring");
        }
        let folder = self.folder()?;
        let what =
            format!("Debian's Linux {} and busybox, only unpacked, in {}", self.series, folder.display());
        missing.step(what, move || self.download(&folder));
        Ok(())
    }

    fn download(&self, folder: &Path) -> Result<()> {
        ensure!(
            apt::exists(),
            "this machine has no apt. From Debian {}, unpack busybox-static and the package that {} depends \
             on into that folder (`ar p FILE data.tar.xz | tar -xJ`), then run this again",
            self.debian_release,
            self.metapackage
        );
        let archive = Archive::open(self.debian_release, self.arch, &[])?;
        fill_cache(folder, |scratch| {
            let root = scratch.join("root");
            archive.unpack(&archive.dependency(self.metapackage)?, &root)?;
            archive.unpack("busybox-static", &root)?;
            if self.arch != Arch::NATIVE {
                archive.unpack_all(&archive.with_dependencies(&TOOL_PACKAGES)?, &root.join("tools"))?;
                Archive::open(self.debian_release, Arch::NATIVE, &[])?
                    .unpack("busybox-static", &root.join("native"))?;
            }
            if self.has_drivers {
                index_for_modprobe(&root)?;
            }
            Ok(root)
        })
    }
}

fn release_within(root: &Path) -> Result<String> {
    fs::read_dir(root.join("boot"))?
        .find_map(|file| Some(file.ok()?.file_name().to_str()?.strip_prefix("vmlinuz-")?.to_owned()))
        .context("there is no kernel image")
}

/// The kernel loads modules on demand by kmod's `modprobe`, which cannot read busybox's index.
fn index_for_modprobe(root: &Path) -> Result<()> {
    let release = release_within(root)?;
    for family in UNUSED_MODULES {
        fs::remove_dir_all(root.join("lib/modules").join(&release).join("kernel").join(family))?;
    }
    shell::command("depmod").arg("--basedir").arg(root).arg(release).run()
}

impl KernelFiles {
    fn within(root: &Path, arch: Arch) -> Result<Self> {
        let is_foreign = arch != Arch::NATIVE;
        let release = release_within(root)?;
        let files = Self {
            image: root.join(format!("boot/vmlinuz-{release}")),
            modules: root.join("lib/modules").join(&release),
            busybox: root.join("bin/busybox"),
            native_busybox: root.join(if is_foreign { "native/bin/busybox" } else { "bin/busybox" }),
            tools: is_foreign.then(|| root.join("tools")),
            release,
            arch,
        };
        // The package leaves this index for its installation script to make.
        if !files.modules.join("modules.dep").exists() {
            shell::command(&files.native_busybox)
                .args(["depmod", "-b"])
                .arg(root)
                .arg(&files.release)
                .run()?;
        }
        Ok(files)
    }
}
