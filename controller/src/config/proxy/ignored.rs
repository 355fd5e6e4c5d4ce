//! The flags and fields of kube-proxy that mean nothing here, and why. Some are of older versions.

use super::Mode;
use super::row::{Effect, Row, SWITCH};

const SWITCHES: &[&str] = &[
    "bind-address-hard-fail",
    "ipvs-strict-arp",
    "log-json-split-stream",
    "log-text-split-stream",
    "profiling",
];

/// A flag and its field. Either may be empty.
type Names = (&'static str, &'static str);

const BY_REASON: &[(&str, &[Names])] = &[
    (
        "a busy port is retried, and shown in `tidegate status`",
        &[("bind-address-hard-fail", "bindAddressHardFail")],
    ),
    ("kube-proxy no longer reads it either", &[("", "conntrack.max")]),
    (
        "every change is written at once",
        &[
            ("config-sync-period", "configSyncPeriod"),
            ("iptables-min-sync-period", "iptables.minSyncPeriod"),
            ("ipvs-min-sync-period", "ipvs.minSyncPeriod"),
            ("", "nftables.minSyncPeriod"),
        ],
    ),
    (
        "masquerading uses no packet mark",
        &[("iptables-masquerade-bit", "iptables.masqueradeBit"), ("", "nftables.masqueradeBit")],
    ),
    (
        "Tidegate does not use IPVS",
        &[
            ("ipvs-exclude-cidrs", "ipvs.excludeCIDRs"),
            ("ipvs-strict-arp", "ipvs.strictARP"),
            ("ipvs-tcp-timeout", "ipvs.tcpTimeout"),
            ("ipvs-tcpfin-timeout", "ipvs.tcpFinTimeout"),
            ("ipvs-udp-timeout", "ipvs.udpTimeout"),
        ],
    ),
    (
        "pods' veths are found without their names",
        &[
            ("pod-bridge-interface", "detectLocal.bridgeInterface"),
            ("pod-interface-name-prefix", "detectLocal.interfaceNamePrefix"),
        ],
    ),
    (
        "the agent only lists and watches, in JSON",
        &[
            ("kube-api-burst", "clientConnection.burst"),
            ("kube-api-content-type", "clientConnection.contentType"),
            ("kube-api-qps", "clientConnection.qps"),
            ("", "clientConnection.acceptContentTypes"),
        ],
    ),
    (
        "the log is unbuffered, on standard error, filtered by --v or RUST_LOG",
        &[
            ("log-flush-frequency", "logging.flushFrequency"),
            ("log-json-info-buffer-size", "logging.options.json.infoBufferSize"),
            ("log-json-split-stream", "logging.options.json.splitStream"),
            ("log-text-info-buffer-size", "logging.options.text.infoBufferSize"),
            ("log-text-split-stream", "logging.options.text.splitStream"),
            ("vmodule", "logging.vmodule"),
        ],
    ),
    ("traffic does not depend on the agent staying alive", &[("oom-score-adj", "oomScoreAdj")]),
    (
        "Tidegate has no such feature",
        &[
            ("boot-id-file", ""),
            ("feature-gates", "featureGates"),
            ("machine-id-file", ""),
            ("profiling", "enableProfiling"),
            ("proxy-port-range", "portRange"),
            ("show-hidden-metrics-for-version", "showHiddenMetricsForVersion"),
            ("", "resourceContainer"),
            ("", "udpIdleTimeout"),
        ],
    ),
    (
        "it is for Windows",
        &[
            ("", "windowsRunAsService"),
            ("", "winkernel.enableDSR"),
            ("", "winkernel.forwardHealthCheckVip"),
            ("", "winkernel.networkName"),
            ("", "winkernel.rootHnsEndpointName"),
            ("", "winkernel.sourceVip"),
        ],
    ),
];

pub fn rows() -> impl Iterator<Item = Row> {
    BY_REASON.iter().flat_map(|&(reason, names)| {
        names.iter().map(move |&(flag, field)| {
            let value_name = if SWITCHES.contains(&flag) { SWITCH } else { "VALUE" };
            Row { flag, field, value_name, help: "", modes: &Mode::ALL, effect: Effect::None(reason) }
        })
    })
}
