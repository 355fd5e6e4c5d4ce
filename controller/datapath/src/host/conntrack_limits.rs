//! netfilter's table size and timeouts, which kube-proxy sets and the CNI's masquerade relies on.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};

use super::conntrack;

const FOLDER: &str = "/proc/sys/net/netfilter";
const BUCKETS: &str = "/sys/module/nf_conntrack/parameters/hashsize";

/// Zero leaves a sysctl alone. `None` stands for kube-proxy's default, which yields to what somebody else has set.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Limits {
    pub max_per_core: Option<u32>,
    pub min: Option<u32>,
    pub tcp_established: Option<Duration>,
    pub tcp_close_wait: Option<Duration>,
    pub udp: Option<Duration>,
    pub udp_stream: Option<Duration>,
    pub tcp_be_liberal: bool,
}

/// When a value is written.
#[derive(Clone, Copy, PartialEq)]
enum When {
    Always,
    /// The sysctl is lower, and not 0 for no limit.
    Raising,
    /// It still has this default of the kernel's.
    Untouched(u64),
}

impl Limits {
    /// The size of the table, or 0 to leave it alone.
    pub fn size(&self) -> u64 {
        // All of the machine's CPUs, whatever this container may use.
        self.size_for(aya::util::online_cpus().map_or(1, |cpus| cpus.len()))
    }

    fn size_for(&self, cpus: usize) -> u64 {
        /// kube-proxy's cap, which spares the memory of a machine with many CPUs.
        const MOST_BY_DEFAULT: u64 = 1 << 20;
        let cpus = cpus as u64;
        let scaled =
            self.max_per_core.map_or((32_768 * cpus).min(MOST_BY_DEFAULT), |it| u64::from(it) * cpus);
        if scaled == 0 { 0 } else { scaled.max(self.min.unwrap_or(131_072).into()) }
    }

    /// Returns why a value that was asked for is not in force. A default that is not gets only a line in the log.
    pub fn apply(&self) -> Vec<String> {
        let size_is_given = self.max_per_core.or(self.min).is_some();
        let timeout = |given: Option<Duration>, default, of_kernel| {
            given.map_or((default, When::Untouched(of_kernel)), |time| (time.as_secs(), When::Always))
        };
        let desired = [
            ("max", (self.size(), if size_is_given { When::Always } else { When::Raising })),
            ("tcp_timeout_established", timeout(self.tcp_established, 86_400, 432_000)),
            ("tcp_timeout_close_wait", timeout(self.tcp_close_wait, 3600, 60)),
            ("udp_timeout", timeout(self.udp, 0, 0)),
            ("udp_timeout_stream", timeout(self.udp_stream, 0, 0)),
            ("tcp_be_liberal", (self.tcp_be_liberal.into(), When::Always)),
        ];
        let mut problems = Vec::new();
        for (name, (value, when)) in desired.into_iter().filter(|(_, (value, _))| *value != 0) {
            let Err(error) = set(name, value, when) else { continue };
            let message = format!("cannot set net.netfilter.nf_conntrack_{name}={value}: {error:#}");
            match when {
                When::Always => problems.push(format!("{message}; set it on the node, or drop the setting")),
                _ => tracing::info!("{message}; that is only kube-proxy's default"),
            }
        }
        problems
    }
}

fn set(name: &str, value: u64, when: When) -> Result<()> {
    let file = PathBuf::from(format!("{FOLDER}/nf_conntrack_{name}"));
    if !file.exists() {
        // At boot, the agent may start before anything has used netfilter.
        conntrack::load_modules().context("the kernel does not load nf_conntrack")?;
    }
    let old = read(&file)?;
    let is_due = match when {
        When::Always => old != value,
        When::Raising => (1..value).contains(&old),
        When::Untouched(default) => old == default,
    };
    if is_due {
        fs::write(file, value.to_string())?;
        tracing::info!("set net.netfilter.nf_conntrack_{name}={value}");
    }
    // Chains of at most four, as kube-proxy keeps them.
    if is_due && name == "max" && read(BUCKETS.as_ref())? < value / 4 {
        fs::write(BUCKETS, (value / 4).to_string()).context(BUCKETS)?;
    }
    Ok(())
}

fn read(file: &Path) -> Result<u64> {
    Ok(fs::read_to_string(file)?.trim().parse()?)
}

#[test]
fn the_size_follows_the_cpus_above_a_floor() {
    let size = |max_per_core, min, cpus| Limits { max_per_core, min, ..Limits::default() }.size_for(cpus);
    assert_eq!([2, 16, 128].map(|cpus| size(None, None, cpus)), [131_072, 524_288, 1_048_576]);
    assert_eq!([size(Some(0), Some(9), 2), size(Some(4), Some(9), 2), size(Some(5), Some(0), 2)], [0, 9, 10]);
}
