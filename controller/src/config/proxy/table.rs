//! Each flag and configuration field that has an effect.

use std::net::Ipv6Addr;
use std::time::Duration;

use super::row::{Row, SWITCH};
use super::{DetectLocal, Mode, NodePortAddresses, ProxySettings, ignored, value};

/// In the order in which they apply: a row may read what an earlier one has set.
pub fn rows() -> impl Iterator<Item = Row> {
    ROWS.iter().copied().chain(ignored::rows())
}

const ROWS: &[Row] = &[
    Row::new("hostname-override", "hostnameOverride", node_name),
    Row::new("node-name", "", node_name)
        .help("NAME", "This node's name; also --hostname-override [default: $NODE_NAME, or the host name]"),
    Row::new("kubeconfig", "clientConnection.kubeconfig", |it, text| {
        set(&mut it.kubeconfig, (!text.is_empty()).then(|| text.into()))
    })
    .help("FILE", "Watch the cluster in this kubeconfig [default: the in-cluster configuration]"),
    Row::new("master", "", |it, text| set(&mut it.master, (!text.is_empty()).then(|| text.into()))).help(
        "URL[,URL]",
        "The API server's addresses, in place of the one in the kubeconfig or the pod's environment",
    ),
    Row::new("proxy-mode", "mode", |it, text| {
        set(&mut it.mode, value::choice(text, &Mode::ALL, Mode::name)?)
    })
    .help("MODE", "What /proxyMode answers, and whose defaults apply: iptables (default), ipvs, nftables"),
    Row::new("cluster-cidr", "clusterCIDR", |it, text| {
        it.cluster_cidrs.extend(value::ranges(text)?);
        Ok(())
    })
    .help("CIDR", "The pod ranges. Clients outside them are masqueraded on their way to a ClusterIP"),
    Row::new("detect-local-mode", "detectLocalMode", |it, text| {
        set(&mut it.detect_local, value::choice(text, &DetectLocal::ALL, DetectLocal::name)?)
    })
    .help(
        "MODE",
        "How pods are known: ClusterCIDR (default), NodeCIDR, BridgeInterface, InterfaceNamePrefix",
    ),
    Row::new("masquerade-all", "", masquerade_all).help(SWITCH, "Masquerade every connection to a ClusterIP"),
    Row::new("", "iptables.masqueradeAll", masquerade_all).only_in(&[Mode::Iptables, Mode::Ipvs]),
    Row::new("", "nftables.masqueradeAll", masquerade_all).only_in(&[Mode::Nftables]),
    Row::new("nodeport-addresses", "nodePortAddresses", node_port_addresses).help(
        "CIDR",
        "Where NodePorts answer: ranges, primary, localhost or all [default: all; primary in nftables mode]",
    ),
    Row::new("iptables-localhost-nodeports", "iptables.localhostNodePorts", |it, text| {
        set(&mut it.localhost_node_ports, value::switch(text)?)
    })
    .only_in(&[Mode::Iptables])
    .help(SWITCH, "Serve NodePorts on 127.0.0.1, to the node itself, in iptables mode [default: true]"),
    Row::new("bind-address", "", primary_address)
        .help("IP", "The node's primary address, in place of the one in the Node's status"),
    Row::new("", "bindAddress", primary_address_and_family),
    Row::new("metrics-port", "", |it, text| value::set_port(&mut it.metrics_address, text)),
    Row::new("healthz-port", "", |it, text| value::set_port(&mut it.health_address, text)),
    Row::new("metrics-bind-address", "metricsBindAddress", |it, text| {
        value::set_address(&mut it.metrics_address, text)
    })
    .help(
        "ADDR",
        "Where to serve /metrics, /proxyMode and /configz; empty disables [default: 127.0.0.1:10249]",
    ),
    Row::new("healthz-bind-address", "healthzBindAddress", |it, text| {
        value::set_address(&mut it.health_address, text)
    })
    .help("ADDR", "Where to serve /healthz, /livez and /readyz; empty disables [default: 0.0.0.0:10256]"),
    Row::new("iptables-sync-period", "", sync_period).only_in(&[Mode::Iptables, Mode::Nftables]),
    Row::new("", "iptables.syncPeriod", sync_period).only_in(&[Mode::Iptables]),
    Row::new("", "nftables.syncPeriod", sync_period).only_in(&[Mode::Nftables]),
    Row::new("ipvs-sync-period", "ipvs.syncPeriod", sync_period).only_in(&[Mode::Ipvs]),
    Row::new("ipvs-scheduler", "ipvs.scheduler", |it, text| set(&mut it.ipvs_scheduler, text.into()))
        .only_in(&[Mode::Ipvs])
        .help("NAME", "In ipvs mode, picks the nearest --algorithm [default: rr]"),
    Row::new("conntrack-max-per-core", "conntrack.maxPerCore", |it, text| {
        set(&mut it.conntrack.max_per_core, Some(value::number(text)?))
    })
    .help(
        "N",
        "The connections that netfilter may track for each CPU; 0 leaves its limit alone [default: 32768]",
    ),
    Row::new("conntrack-min", "conntrack.min", |it, text| {
        set(&mut it.conntrack.min, Some(value::number(text)?))
    })
    .help("N", "The least that this limit comes to [default: 131072]"),
    Row::new("conntrack-tcp-timeout-established", "conntrack.tcpEstablishedTimeout", |it, text| {
        timeout(&mut it.conntrack.tcp_established, text)
    })
    .help("DURATION", "How long netfilter keeps an idle TCP connection; 0 leaves it alone [default: 24h]"),
    Row::new("conntrack-tcp-timeout-close-wait", "conntrack.tcpCloseWaitTimeout", |it, text| {
        timeout(&mut it.conntrack.tcp_close_wait, text)
    })
    .help("DURATION", "The same for one that is half closed [default: 1h]"),
    Row::new("conntrack-udp-timeout", "conntrack.udpTimeout", |it, text| {
        timeout(&mut it.conntrack.udp, text)
    })
    .help("DURATION", "The same for an unanswered UDP flow [default: 0]"),
    Row::new("conntrack-udp-timeout-stream", "conntrack.udpStreamTimeout", |it, text| {
        timeout(&mut it.conntrack.udp_stream, text)
    })
    .help("DURATION", "The same for a UDP stream [default: 0]"),
    Row::new("conntrack-tcp-be-liberal", "conntrack.tcpBeLiberal", |it, text| {
        set(&mut it.conntrack.tcp_be_liberal, value::switch(text)?)
    })
    .help(SWITCH, "Have netfilter accept TCP segments outside the window"),
    Row::new("logging-format", "logging.format", |it, text| {
        let name = |is_json| if is_json { "json" } else { "text" };
        set(&mut it.logs_json, value::choice(text, &[false, true], name)?)
    })
    .help("FORMAT", "text (default), or json for one object a line"),
    Row::new("v", "logging.verbosity", |it, text| set(&mut it.verbosity, value::number(text)?))
        .help("LEVEL", "4 logs each sync, and 6 also what the libraries do [default: 0]"),
];

fn set<T>(place: &mut T, value: T) -> Result<(), String> {
    *place = value;
    Ok(())
}

fn node_name(settings: &mut ProxySettings, text: &str) -> Result<(), String> {
    if text.is_empty() { Ok(()) } else { set(&mut settings.node_name, text.into()) }
}

fn masquerade_all(settings: &mut ProxySettings, text: &str) -> Result<(), String> {
    set(&mut settings.masquerade_all, value::switch(text)?)
}

fn sync_period(settings: &mut ProxySettings, text: &str) -> Result<(), String> {
    let period = value::duration(text)?;
    if period.is_zero() { Ok(()) } else { set(&mut settings.sync_period, period) }
}

fn timeout(place: &mut Option<Duration>, text: &str) -> Result<(), String> {
    set(place, Some(value::duration(text)?))
}

fn node_port_addresses(settings: &mut ProxySettings, text: &str) -> Result<(), String> {
    for entry in value::list(text) {
        let (NodePortAddresses::Primary(ranges) | NodePortAddresses::Within(ranges)) =
            &mut settings.node_port_addresses;
        match entry {
            "primary" => settings.node_port_addresses = NodePortAddresses::Primary(ranges.clone()),
            "all" => ranges.extend(value::ranges("0.0.0.0/0,::/0")?),
            "localhost" => {
                ranges.extend(value::ranges("127.0.0.0/8,::1/128")?);
                settings.names_localhost = true;
            }
            _ => ranges.extend(value::ranges(entry).map_err(|it| it + ", nor primary, localhost or all")?),
        }
    }
    Ok(())
}

fn primary_address(settings: &mut ProxySettings, text: &str) -> Result<(), String> {
    let address = (!text.is_empty()).then(|| value::address(text)).transpose()?;
    set(&mut settings.primary_address, address.filter(|address| !address.is_unspecified()))
}

/// In a file, an IPv6 `bindAddress` also moves the default ports to IPv6.
fn primary_address_and_family(settings: &mut ProxySettings, text: &str) -> Result<(), String> {
    if value::address(text)?.is_ipv6() {
        settings.metrics_address.iter_mut().for_each(|on| on.set_ip(Ipv6Addr::LOCALHOST.into()));
        settings.health_address.iter_mut().for_each(|on| on.set_ip(Ipv6Addr::UNSPECIFIED.into()));
    }
    primary_address(settings, text)
}
