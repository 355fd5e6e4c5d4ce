use clap::{Args, FromArgMatches};

use super::*;

const HEAD: &str = "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\n";

fn from_flags(flags: &str) -> Result<ProxySettings, String> {
    let command = ProxySettings::augment_args(Command::new("agent").no_binary_name(true));
    (command.try_get_matches_from(flags.split_whitespace()))
        .and_then(|matches| ProxySettings::from_arg_matches(&matches))
        .map_err(|error| error.to_string())
}

fn from_file(text: &str, flags: &str) -> Result<ProxySettings, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    from_flags(&format!("--config {} {flags}", file.path().display()))
}

fn from_fields(fields: &str) -> ProxySettings {
    from_file(&format!("{HEAD}{fields}"), "").unwrap()
}

#[test]
fn kubeadms_file_means_the_defaults_and_logs_nothing() {
    let flags =
        "--cluster-cidr 10.244.0.0/16,fd00:10:244::/56 --kubeconfig /var/lib/kube-proxy/kubeconfig.conf";
    let expected = from_flags(flags).unwrap();
    let text = include_str!("kubeadm.yaml");
    let beside_others = format!("kind: ClusterConfiguration\n---\n{text}---\n");
    for text in [text, &format!("\u{feff}{}", text.replace('\n', "\r\n")), &beside_others] {
        assert_eq!(from_file(text, ""), Ok(expected.clone()));
    }
}

#[test]
fn flags_take_gos_spellings() {
    for flags in ["--v=2", "--v 2", "-v 2", "-v=2", "-v2", "-v 5 -v 2"] {
        assert_eq!(from_flags(flags).unwrap().verbosity, 2, "{flags}");
    }
    for (value, expected) in [("", true), ("=true", true), ("=T", true), ("=False", false), ("=0", false)] {
        assert_eq!(from_flags(&format!("--masquerade-all{value}")).unwrap().masquerade_all, expected);
    }
    for (text, seconds) in [("1m30s", 90.0), ("1h0m0s", 3600.0), ("1.5s", 1.5), ("250ms", 0.25), ("0", 30.0)]
    {
        let settings = from_flags(&format!("--iptables-sync-period={text}")).unwrap();
        assert_eq!(settings.sync_period.as_secs_f64(), seconds);
    }
}

#[test]
fn a_bind_address_may_lack_its_port_or_be_empty() {
    for (flags, expected) in [
        ("--metrics-bind-address=0.0.0.0", Some("0.0.0.0:10249")),
        ("--metrics-bind-address=::", Some("[::]:10249")),
        ("--metrics-bind-address=[::1]:9", Some("[::1]:9")),
        ("--metrics-bind-address=:9", Some("0.0.0.0:9")),
        ("--metrics-bind-address=10.0.0.1 --metrics-port=9", Some("10.0.0.1:9")),
        ("--metrics-bind-address=", None),
        ("--metrics-bind-address=10.0.0.1 --metrics-port=0", None),
    ] {
        assert_eq!(from_flags(flags).unwrap().metrics_address, expected.map(|text| text.parse().unwrap()));
    }
    assert_eq!(from_fields("bindAddress: '::'").metrics_address, "[::1]:10249".parse().ok());
}

#[test]
fn the_file_replaces_flags_except_the_nodes_name_and_the_log_level() {
    let text = format!("{HEAD}hostnameOverride: File\nlogging: {{verbosity: 1.0}}");
    assert_eq!(from_file(&text, "--hostname-override=").unwrap().node_name, "file");
    let settings = from_file(&text, "--hostname-override=Flag -v 4 --masquerade-all --kubeconfig=k").unwrap();
    assert_eq!(
        (settings.node_name.as_str(), settings.verbosity, settings.masquerade_all),
        ("flag", 4, false)
    );
    assert_eq!(settings.kubeconfig, Some("k".into()));
    assert_eq!(settings.notes, ["--masquerade-all has no effect: as in kube-proxy, --config replaces it"]);
}

#[test]
fn the_mode_chooses_which_section_counts() {
    let sections =
        "iptables: {masqueradeAll: yes, syncPeriod: 1s}\nipvs: {syncPeriod: 2s}\nnftables: {syncPeriod: 3s}";
    for (mode, expected) in
        [("", (true, 1, false)), ("ipvs", (true, 2, false)), ("nftables", (false, 3, true))]
    {
        let settings = from_fields(&format!("mode: {mode}\n{sections}"));
        let is_primary = settings.node_port_addresses == NodePortAddresses::Primary(Vec::new());
        assert_eq!((settings.masquerade_all, settings.sync_period.as_secs(), is_primary), expected, "{mode}");
    }
}

#[test]
fn a_setting_without_meaning_gets_one_note() {
    let notes =
        from_flags("--oom-score-adj -999 --feature-gates=A=true --feature-gates=B=true").unwrap().notes;
    assert_eq!(notes.len(), 2, "{notes:?}");
    let notes = from_fields("iptables: {localhostNodePorts: true}\nfeatureGates: {Any: true}").notes;
    assert!(matches!(&notes[..], [only] if only.contains("featureGates")), "{notes:?}");
}

#[test]
fn a_mistake_is_an_error_that_names_it() {
    for (fields, complaint) in [
        (
            "clusterCidr: ''",
            "clusterCidr: a KubeProxyConfiguration has no such field; did you mean clusterCIDR?",
        ),
        ("conntrack: {maxPerCpu: 0}", "conntrack.maxPerCpu: a KubeProxyConfiguration has no such field"),
        ("masqueradeAll: true", "did you mean iptables.masqueradeAll?"),
        ("iptables: true", "iptables: expected a mapping"),
        ("mode: nftable", "mode: \"nftable\" is not one of iptables, ipvs, nftables"),
        ("clusterCIDR: 10.0.0.0", "clusterCIDR: \"10.0.0.0\" is not a CIDR"),
        ("nodePortAddresses: [Primary]", "nor primary, localhost or all"),
        ("conntrack: {min: -1}", "conntrack.min: \"-1\" is not a whole number"),
        ("logging: {format: yaml}", "logging.format: \"yaml\" is not one of text, json"),
        ("iptables: {syncPeriod: -1s}", "iptables.syncPeriod: \"-1s\" is not a duration"),
        ("mode: [", "line 3"),
    ] {
        let error = from_file(&format!("{HEAD}{fields}"), "").unwrap_err();
        assert!(error.contains(complaint), "{error}");
    }
    assert!(from_file("kind: ConfigMap", "").unwrap_err().contains("it is a ConfigMap"));
    assert!(from_flags("--masquerade-al").unwrap_err().contains("--masquerade-al'"));
}

#[test]
fn a_written_file_reads_back_the_same() {
    for mode in Mode::ALL.map(Mode::name) {
        let flags = "--masquerade-all --cluster-cidr=10.0.0.0/8,fd00::/8 \
            --nodeport-addresses=primary,localhost,192.0.2.0/24 --logging-format=json --conntrack-max-per-core=0 \
            --conntrack-tcp-timeout-close-wait=0 --conntrack-udp-timeout=1m --conntrack-tcp-be-liberal \
            --detect-local-mode=NodeCIDR --bind-address=192.0.2.1 --metrics-bind-address=[::]:9 -v 3";
        let settings = from_flags(&format!("--proxy-mode={mode} {flags}")).unwrap();
        assert_eq!(from_file(&settings.as_file().to_string(), ""), Ok(settings));
    }
}
