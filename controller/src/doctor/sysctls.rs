//! The node's settings.

use std::ops::RangeInclusive;

use anyhow::{Context, Result};
use nix::unistd::{AccessFlags, access};
use tidegate_common::Family;
use tidegate_datapath::bpf::host_dnat_ports;
use tidegate_datapath::host::{Switch, Topology, read_sysctl, sysctl_path};

use super::{Finding, Level, Report};
use crate::config::Options;

const LOCAL_PORTS: &str = "net.ipv4.ip_local_port_range";
const RESERVED_PORTS: &str = "net.ipv4.ip_local_reserved_ports";
const CONNTRACK_MAX: &str = "net.netfilter.nf_conntrack_max";

pub fn examine(
    report: &mut Report,
    options: &Options,
    topology: &Topology,
    is_hooked: bool,
    will_be_prepared: bool,
) {
    let mut add =
        |check: &str, finding: Result<Finding>| report.add(check, finding.unwrap_or_else(Finding::unknown));
    for family in Family::ALL.into_iter().filter(|&family| topology.has_family(family)) {
        add(&format!("forwarding-ipv{}", family as u8), forwarding(family, options));
    }
    add("accept-local", accept_local(is_hooked, will_be_prepared));
    add("source-ports", source_ports(&host_dnat_ports(options.source_ports.clone())));
    // In a pod, /proc/sys is read-only to all but the init containers.
    let will_be_set = !is_hooked && (will_be_prepared || is_writable(CONNTRACK_MAX));
    add("conntrack", conntrack(options, will_be_set));
}

fn must_be_on(switch: Switch, level: Level, harm: &str) -> Result<Finding> {
    let name = switch.name;
    Ok(match switch.is_on().context(name)? {
        true => Finding::ok(format!("{name} is on")),
        false => Finding::new(level, format!("{name} is off: {harm}"), format!("run `sysctl -w {name}=1`")),
    })
}

fn forwarding(family: Family, options: &Options) -> Result<Finding> {
    // Many nodes have an address in a family that their cluster lacks.
    let ranges = &options.proxy.cluster_cidrs;
    let is_used = ranges.iter().any(|range| Family::of(range.addr()) == family)
        || ranges.is_empty() && family == Family::V4;
    let level = if is_used { Level::Fail } else { Level::Warn };
    must_be_on(Switch::forwarding(family), level, "no backend of this family can be reached")
}

fn is_writable(name: &str) -> bool {
    access(&sysctl_path(name), AccessFlags::W_OK).is_ok()
}

fn accept_local(is_hooked: bool, will_be_prepared: bool) -> Result<Finding> {
    let switch = Switch::ACCEPT_LOCAL;
    if !switch.is_on()? && (will_be_prepared || !is_hooked && is_writable(switch.name)) {
        return Ok(Finding::ok(format!("Tidegate will switch {} on", switch.name)));
    }
    must_be_on(switch, Level::Fail, "the node cannot reach its own NodePorts and backends")
}

fn source_ports(ours: &RangeInclusive<u16>) -> Result<Finding> {
    let local = port_range(&read_sysctl(LOCAL_PORTS).context(LOCAL_PORTS)?).context(LOCAL_PORTS)?;
    let reserved = read_sysctl(RESERVED_PORTS).context(RESERVED_PORTS)?;
    let taken: Vec<_> = reserved.split(',').filter_map(port_range).collect();
    let is_shared = |port: &u16| local.contains(port) && !taken.iter().any(|range| range.contains(port));
    let range = format!("{}-{}", ours.start(), ours.end());
    Ok(match ours.clone().filter(is_shared).count() {
        0 => Finding::ok(format!("the node's own sockets pick no port in {range}")),
        shared => Finding::new(
            Level::Warn,
            format!(
                "{shared} ports of {range} are in {LOCAL_PORTS}, and may clash with the node's own connections"
            ),
            format!(
                "move --source-ports out of {}-{}, or run `sysctl -w {RESERVED_PORTS}={}`",
                local.start(),
                local.end(),
                format!("{reserved},{range}").trim_start_matches(',')
            ),
        ),
    })
}

/// One port, or two with anything between them.
fn port_range(text: &str) -> Option<RangeInclusive<u16>> {
    let mut ports = text.split(|character: char| !character.is_ascii_digit());
    let first = ports.next()?.parse().ok()?;
    Some(first..=ports.next_back().map_or(Some(first), |last| last.parse().ok())?)
}

/// The CNI's masquerade and the host's firewall still use it.
fn conntrack(options: &Options, will_be_set: bool) -> Result<Finding> {
    let Ok(size) = read_sysctl(CONNTRACK_MAX) else {
        return Ok(Finding::ok("netfilter tracks no connections"));
    };
    let count = read_sysctl("net.netfilter.nf_conntrack_count")?;
    let (size, wanted): (u64, _) = (size.parse()?, options.proxy.conntrack.size());
    let size = if will_be_set && size != 0 { size.max(wanted) } else { size };
    Ok(conntrack_room(count.parse()?, size, wanted))
}

fn conntrack_room(count: u64, size: u64, by_settings: u64) -> Finding {
    let detail = format!("netfilter tracks {count} of at most {size} connections");
    let (fault, wanted) = match size {
        0 => return Finding::ok("netfilter tracks any number of connections"),
        _ if count >= size / 10 * 9 => {
            ("it drops new ones when it is full".into(), by_settings.max(2 * size))
        }
        _ if size < by_settings => (format!("the agent's settings ask for {by_settings}"), by_settings),
        _ => return Finding::ok(detail),
    };
    Finding::new(
        Level::Warn,
        format!("{detail}: {fault}"),
        format!("run `sysctl -w {CONNTRACK_MAX}={wanted}`"),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The size belongs to the whole machine, so no lab may change it.
    #[test]
    fn a_small_or_nearly_full_conntrack_table_gets_a_size_to_set() {
        let remedy = |count, size, wanted| conntrack_room(count, size, wanted).remedy.unwrap_or_default();
        assert_eq!(remedy(100, 131_072, 131_072), "");
        assert_eq!(remedy(100, 0, 131_072), "");
        assert!(remedy(100, 65_536, 131_072).ends_with("nf_conntrack_max=131072`"));
        assert!(remedy(100, 131_072, 524_288).ends_with("=524288`"));
        assert!(remedy(130_000, 131_072, 131_072).ends_with("=262144`"));
    }
}
