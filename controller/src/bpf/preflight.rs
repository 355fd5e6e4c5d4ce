//! Checks what the programs need before they are loaded, so that a lack gets a remedy and not an errno.

use std::fs;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use aya::maps::MapType;
use aya::programs::ProgramType;
use aya::sys::{is_map_supported, is_program_supported};
use aya::util::KernelVersion;
use nix::sys::statfs::{BPF_FS_MAGIC, statfs};

const CAP_NET_ADMIN: u32 = 12;
const CAP_SYS_ADMIN: u32 = 21;
const CAP_PERFMON: u32 = 38;
const CAP_BPF: u32 = 39;

pub fn check_privileges() -> Result<()> {
    let status =
        fs::read_to_string("/proc/self/status").context("cannot read /proc/self/status: mount /proc")?;
    let effective = status.lines().find_map(|line| line.strip_prefix("CapEff:"));
    let effective = effective.and_then(|hex| u64::from_str_radix(hex.trim(), 16).ok()).unwrap_or(0);
    let missing = missing_capabilities(effective);
    ensure!(
        missing.is_empty(),
        "this process lacks {}: run it as root (sudo), or give its container those capabilities",
        missing.join(", ")
    );
    Ok(())
}

fn missing_capabilities(effective: u64) -> Vec<&'static str> {
    let has = |capability| effective >> capability & 1 == 1;
    let needs = [
        ("CAP_NET_ADMIN", has(CAP_NET_ADMIN)),
        ("CAP_BPF", has(CAP_BPF) || has(CAP_SYS_ADMIN)),
        ("CAP_PERFMON", has(CAP_PERFMON) || has(CAP_SYS_ADMIN)),
    ];
    needs.into_iter().filter(|(_, held)| !held).map(|(name, _)| name).collect()
}

pub(super) fn check_kernel() -> Result<()> {
    if let Ok(version) = KernelVersion::current() {
        check_version(version)?;
    }
    let supported = is_program_supported(ProgramType::SchedClassifier)
        .and_then(|tc| Ok(tc && is_program_supported(ProgramType::Xdp)?))
        .context("the kernel refuses bpf(): it needs CONFIG_BPF_SYSCALL, and no seccomp or lockdown rule against it")?;
    ensure!(
        supported && is_map_supported(MapType::LpmTrie)?,
        "this kernel cannot run tc and XDP programs: boot one with CONFIG_BPF_SYSCALL and CONFIG_NET_CLS_ACT"
    );
    Ok(())
}

fn check_version(version: KernelVersion) -> Result<()> {
    ensure!(
        version >= KernelVersion::new(6, 1, 0),
        "this is Linux {version}: upgrade the node to 6.1 or later"
    );
    Ok(())
}

/// Creates the folder if it is missing, but only on a bpffs.
pub fn prepare_pin_dir(pin_dir: &Path) -> Result<()> {
    let absolute = std::path::absolute(pin_dir)?;
    let existing = absolute.ancestors().find(|folder| folder.exists()).unwrap_or(&absolute);
    if !statfs(existing).is_ok_and(|found| found.filesystem_type() == BPF_FS_MAGIC) {
        bail!(
            "{} is not on a BPF file system (bpffs): mount one with `mount -t bpf bpf /sys/fs/bpf`, \
             and keep --pin-dir below it",
            pin_dir.display()
        );
    }
    let created = fs::DirBuilder::new().recursive(true).mode(0o700).create(pin_dir);
    created.with_context(|| {
        format!("cannot create {}: mount the bpffs writable, and use no dot in a name", pin_dir.display())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_each_missing_capability() {
        assert_eq!(missing_capabilities(0), ["CAP_NET_ADMIN", "CAP_BPF", "CAP_PERFMON"]);
        assert_eq!(missing_capabilities(1 << CAP_NET_ADMIN | 1 << CAP_BPF), ["CAP_PERFMON"]);
        assert!(missing_capabilities(1 << CAP_NET_ADMIN | 1 << CAP_SYS_ADMIN).is_empty());
    }

    #[test]
    fn an_old_kernel_is_told_what_to_upgrade_to() {
        let error = check_version(KernelVersion::new(5, 15, 9)).unwrap_err().to_string();
        assert_eq!(error, "this is Linux 5.15.9: upgrade the node to 6.1 or later");
        assert!(check_version(KernelVersion::new(6, 1, 0)).is_ok());
    }
}
