//! Checks what the programs need before they are loaded, so that the error names a remedy and not an errno.

mod features;
mod realtime;

use std::fs;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use anyhow::Context;
use aya::util::KernelVersion;
use nix::sys::statfs::{BPF_FS_MAGIC, statfs};
use nix::sys::statvfs::FsFlags;

const CAP_NET_ADMIN: u32 = 12;
const CAP_SYS_ADMIN: u32 = 21;
const CAP_PERFMON: u32 = 38;
const CAP_BPF: u32 = 39;

#[derive(Debug, thiserror::Error)]
#[error("{what}: {remedy}")]
pub struct Lack {
    pub what: String,
    pub remedy: &'static str,
}

fn require(is_met: bool, what: impl Into<String>, remedy: &'static str) -> Result<(), Lack> {
    if is_met { Ok(()) } else { Err(Lack { what: what.into(), remedy }) }
}

pub fn check_privileges() -> Result<(), Lack> {
    let status = fs::read_to_string("/proc/self/status").map_err(|error| Lack {
        what: format!("cannot read /proc/self/status ({error})"),
        remedy: "mount /proc",
    })?;
    let effective = status.lines().find_map(|line| line.strip_prefix("CapEff:"));
    let effective = effective.and_then(|hex| u64::from_str_radix(hex.trim(), 16).ok()).unwrap_or(0);
    let missing = missing_capabilities(effective);
    require(
        missing.is_empty(),
        format!("this process lacks {}", missing.join(", ")),
        "run it as root (sudo), or give its container those capabilities",
    )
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

pub fn check_kernel() -> Result<(), Lack> {
    check_kernel_version()?;
    let missing = features::missing().map_err(|error| Lack {
        what: format!("the kernel refuses bpf() ({})", error.root_cause()),
        remedy: "it needs CONFIG_BPF_SYSCALL, and no seccomp or lockdown rule against it",
    })?;
    require(
        missing.is_empty(),
        format!("this kernel lacks {}", missing.join(", ")),
        "upgrade the node to Linux 6.1 or later, or to a kernel that has those backported",
    )
}

/// Refuses a kernel whose hooks can preempt each other, which no feature probe shows.
pub fn check_kernel_version() -> Result<(), Lack> {
    KernelVersion::current().map_or(Ok(()), realtime::check)
}

/// The folder itself may be missing.
pub fn check_pin_dir(pin_dir: &Path) -> Result<(), Lack> {
    let absolute = std::path::absolute(pin_dir).unwrap_or_default();
    let existing = absolute.ancestors().find(|folder| folder.exists()).unwrap_or(&absolute);
    let bpffs = statfs(existing).ok().filter(|found| found.filesystem_type() == BPF_FS_MAGIC);
    require(
        bpffs.is_some(),
        format!("{} is not on a BPF file system (bpffs)", pin_dir.display()),
        "mount one with `mount -t bpf bpf /sys/fs/bpf`, and keep --pin-dir below it",
    )?;
    require(
        bpffs.is_some_and(|found| !found.flags().contains(FsFlags::ST_RDONLY)),
        format!("{} is on a read-only bpffs", pin_dir.display()),
        "mount it writable",
    )
}

/// Creates the folder if it is missing, but only on a bpffs.
pub fn prepare_pin_dir(pin_dir: &Path) -> anyhow::Result<()> {
    check_pin_dir(pin_dir)?;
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
}
