//! Guest kernels: Debian's cloud builds, unpacked into the cache beside a static busybox.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::apt::{self, Archive};
use super::{Missing, cache, fill_cache};
use crate::shell::{self, Run};

pub struct Kernel {
    pub series: &'static str,
    debian_release: &'static str,
    /// Follows the newest build of the series: Debian drops the older ones from its archive.
    metapackage: &'static str,
}

pub const KERNELS: &[Kernel] = &[
    Kernel { series: "6.1", debian_release: "bookworm", metapackage: "linux-image-cloud-amd64" },
    Kernel { series: "6.12", debian_release: "bookworm", metapackage: "linux-image-6.12-cloud-amd64" },
];

/// The files of an unpacked kernel.
pub struct KernelFiles {
    /// As `uname -r` prints it.
    pub release: String,
    pub image: PathBuf,
    pub modules: PathBuf,
    pub busybox: PathBuf,
}

impl Kernel {
    pub const OLDEST: &Self = &KERNELS[0];

    pub fn named(series: &str) -> Result<&'static Self> {
        KERNELS.iter().find(|kernel| kernel.series == series).with_context(|| {
            let known: Vec<_> = KERNELS.iter().map(|kernel| kernel.series).collect();
            format!("the kernels are {}", known.join(", "))
        })
    }

    pub fn files(&self) -> Result<KernelFiles> {
        KernelFiles::within(&self.folder()?)
    }

    fn folder(&self) -> Result<PathBuf> {
        Ok(cache()?.join(format!("linux-{}", self.series)))
    }

    pub(super) fn check<'a>(&'a self, missing: &mut Missing<'a>) -> Result<()> {
        ensure!(
            cfg!(target_arch = "x86_64"),
            "the guest runs this machine's executables, so it needs x86-64"
        );
        missing.program("qemu-system-x86_64", apt::QEMU);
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
        let archive = Archive::open(self.debian_release, &[])?;
        fill_cache(folder, |scratch| {
            let root = scratch.join("root");
            archive.unpack(&archive.dependency(self.metapackage)?, &root)?;
            archive.unpack("busybox-static", &root)?;
            Ok(root)
        })
    }
}

impl KernelFiles {
    fn within(root: &Path) -> Result<Self> {
        let release = fs::read_dir(root.join("boot"))?
            .find_map(|file| Some(file.ok()?.file_name().to_str()?.strip_prefix("vmlinuz-")?.to_owned()))
            .context("there is no kernel image")?;
        let files = Self {
            image: root.join(format!("boot/vmlinuz-{release}")),
            modules: root.join("lib/modules").join(&release),
            busybox: root.join("bin/busybox"),
            release,
        };
        // The package leaves this index for its installation script to make.
        if !files.modules.join("modules.dep").exists() {
            shell::command(&files.busybox).args(["depmod", "-b"]).arg(root).arg(&files.release).run()?;
        }
        Ok(files)
    }
}
