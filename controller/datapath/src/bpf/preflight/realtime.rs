//! The programs keep a packet in a per-CPU map, so no hook may preempt another. From Linux 6.18 on, PREEMPT_RT
//! allows that unless the kernel is built to hold a lock while bottom halves are off.

use std::fs;

use async_compression::futures::bufread::GzipDecoder;
use aya::util::KernelVersion;
use futures::{AsyncReadExt, FutureExt};

use super::Lack;
use crate::host::read_sysctl;

const LOCK_OPTION: &str = "CONFIG_PREEMPT_RT_NEEDS_BH_LOCK=y";

pub(super) fn check(version: KernelVersion) -> Result<(), Lack> {
    decide(version, &read_sysctl("kernel.version").unwrap_or_default(), configuration)
}

/// `build` is what `uname -v` prints.
fn decide(
    version: KernelVersion,
    build: &str,
    configuration: impl FnOnce() -> Option<String>,
) -> Result<(), Lack> {
    if version < KernelVersion::new(6, 18, 0) || !build.split(' ').any(|word| word == "PREEMPT_RT") {
        return Ok(());
    }
    let (doubt, remedy) = match configuration() {
        Some(text) if text.lines().any(|line| line == LOCK_OPTION) => return Ok(()),
        Some(_) => ("lets", "boot one with CONFIG_PREEMPT_RT_NEEDS_BH_LOCK, or without PREEMPT_RT"),
        None => (
            "may let",
            "boot one with CONFIG_PREEMPT_RT_NEEDS_BH_LOCK, and show that in /proc/config.gz or /boot/config-RELEASE",
        ),
    };
    let what =
        format!("this PREEMPT_RT kernel {doubt} hooks preempt each other, which would mix up their packets");
    Err(Lack { what, remedy })
}

fn configuration() -> Option<String> {
    let built_in = || {
        let (packed, mut text) = (fs::read("/proc/config.gz").ok()?, String::new());
        GzipDecoder::new(packed.as_slice()).read_to_string(&mut text).now_or_never()?.ok()?;
        Some(text)
    };
    let installed =
        || fs::read_to_string(format!("/boot/config-{}", read_sysctl("kernel.osrelease").ok()?)).ok();
    built_in().or_else(installed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_kernel_whose_hooks_may_preempt_each_other_is_refused() {
        let (realtime, dynamic) = ("#1 SMP PREEMPT_RT Debian", "#1 SMP PREEMPT_DYNAMIC Debian");
        let refusal = |(major, minor), build, text: Option<&str>| {
            let version = KernelVersion::new(major, minor, 0);
            decide(version, build, || text.map(String::from)).err().map(|lack| lack.to_string())
        };
        let locked = "CONFIG_PREEMPT_RT=y\nCONFIG_PREEMPT_RT_NEEDS_BH_LOCK=y\n";
        let unlocked = "CONFIG_PREEMPT_RT=y\n# CONFIG_PREEMPT_RT_NEEDS_BH_LOCK is not set\n";
        assert_eq!(refusal((6, 17), realtime, None), None);
        assert_eq!(refusal((6, 18), dynamic, None), None);
        assert_eq!(refusal((6, 18), realtime, Some(locked)), None);
        assert!(
            refusal((6, 18), realtime, Some(unlocked)).is_some_and(|it| it.contains("kernel lets hooks"))
        );
        assert!(refusal((7, 0), realtime, None).is_some_and(|it| it.contains("/proc/config.gz")));
    }
}
