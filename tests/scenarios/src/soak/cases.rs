//! The soaks that have a name.

use std::time::Duration;

use tidegate_lab::{Family, Xdp};

use super::load::Backend::{Local, Remote};
use super::load::Clients::{Node, Outside, Pods};
use super::load::{Backend, Clients, DNS, End, Kind, Load, PORTS, Phase};

const FIRST: u16 = *PORTS.start();
const SECOND: u16 = FIRST + 1;

const PATHS: [(Clients, Backend); 6] =
    [(Pods(1), Local), (Pods(1), Remote), (Outside, Local), (Outside, Remote), (Node, Local), (Node, Remote)];

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
#[non_exhaustive]
pub enum Case {
    /// Every kind of flow on every path, for 600 s
    Mixed,
    /// The same at lower rates, with small tables and few source ports, for 24 s
    Small,
    /// 10,000 lookups a second for 30 s, a rest of 40 s, then light traffic for 30 s. None may be lost
    #[value(alias = "t1")]
    AfterBusyDns,
    /// 4,000 lookups a second for 150 s. They may hold no lasting room at the DNS pod
    #[value(alias = "t2")]
    DnsPod,
    /// 800 masqueraded UDP flows a second to one backend port, for 90 s. None may be lost
    #[value(alias = "t3")]
    UdpSourcePorts,
    /// Short connections from 200 clients to a backend that closes first: 200 and 1,000 a second, for 150 s
    #[value(alias = "t4")]
    BackendTimeWait,
    /// 20,000 new flows a second from one pod for 60 s, then as many to one pod. None may be lost
    Busy,
}

/// What Tidegate must do, besides being no worse than kube-proxy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Demand {
    NoLoss,
    /// No quota is reached, and no pod has more lasting entries than this.
    LastingEntries(u64),
    /// Node `a` opens flows enough to fill a table of this many entries three times.
    Turnover(u64),
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Plan {
    /// For both agents.
    pub flags: Vec<String>,
    pub xdp: Xdp,
    pub(super) phases: Vec<Phase>,
    pub(super) demand: Option<Demand>,
}

impl Case {
    /// With `seconds`, its phases shrink or grow alike to take that long together.
    pub fn plan(self, seconds: Option<u32>) -> Plan {
        let usual = match self {
            Self::Mixed => 600,
            Self::Small => 24,
            Self::AfterBusyDns => 100,
            Self::DnsPod | Self::BackendTimeWait => 150,
            Self::UdpSourcePorts => 90,
            Self::Busy => 120,
        };
        let length = Duration::from_secs(seconds.unwrap_or(usual).into());
        match self {
            Self::Mixed => mixed(length),
            Self::Small => small(length),
            Self::AfterBusyDns => after_busy_dns(length),
            Self::DnsPod => dns_pod(length),
            Self::UdpSourcePorts => udp_source_ports(length),
            Self::BackendTimeWait => backend_time_wait(length),
            Self::Busy => busy_pod(length),
        }
    }
}

impl Plan {
    fn new(phases: impl IntoIterator<Item = (Duration, Vec<Load>)>, demand: Option<Demand>) -> Self {
        let phases = phases.into_iter().map(|(length, loads)| Phase { length, loads }).collect();
        Self { flags: Vec::new(), xdp: Xdp::Native, phases, demand }
    }

    /// On a machine that keeps up.
    pub fn length(&self) -> Duration {
        self.phases.iter().map(|phase| phase.length).sum()
    }

    pub(super) fn loads(&self) -> impl Iterator<Item = &Load> {
        self.phases.iter().flat_map(|phase| &phase.loads)
    }
}

/// One rate for each of [`PATHS`].
fn on_each_path(kind: Kind, port: u16, rates: [f64; 6]) -> Vec<Load> {
    let load = |((clients, backend), rate)| Load::new(kind, clients, backend, port, rate);
    PATHS.into_iter().zip(rates).map(load).collect()
}

/// They share their backend port with short flows, which must leave them their source ports.
fn lasting(flows_on_a_path: f64, length: Duration) -> Vec<Load> {
    let ends = [End::Client, End::Backend];
    let kinds = ends.map(Kind::IdleTcp).into_iter().chain(ends.map(Kind::IdleUdp)).chain([Kind::OneWay]);
    kinds.flat_map(|kind| on_each_path(kind, FIRST, [flows_on_a_path / length.as_secs_f64(); 6])).collect()
}

/// The masqueraded flows to the remote backend go round 64,512 source ports three times in each family. The
/// other paths are light, so that netfilter, which keeps a closed connection for 120 s, needs under 262,144 entries.
fn mixed(length: Duration) -> Plan {
    let (udp, tcp) = ([50.0, 50.0, 50.0, 600.0, 50.0, 100.0], [20.0, 20.0, 20.0, 570.0, 20.0, 80.0]);
    let loads = [
        on_each_path(Kind::Lookup, DNS, udp),
        on_each_path(Kind::Lookup, FIRST, udp),
        on_each_path(Kind::ShortTcp(End::Client), FIRST, tcp),
        on_each_path(Kind::ShortTcp(End::Backend), SECOND, tcp),
        lasting(200.0, length),
    ];
    Plan::new([(length, loads.concat())], None)
}

/// Connections that the backend closes stay fewer than the source ports: its TIME_WAIT outlasts the run.
fn small(length: Duration) -> Plan {
    let (flows, pending) = (12_288, 4096);
    let masqueraded = [60.0, 60.0, 20.0, 240.0, 20.0, 20.0];
    let loads = [
        on_each_path(Kind::Lookup, DNS, masqueraded),
        on_each_path(Kind::Lookup, FIRST, masqueraded),
        on_each_path(Kind::ShortTcp(End::Client), FIRST, masqueraded),
        on_each_path(Kind::ShortTcp(End::Backend), SECOND, [60.0, 60.0, 20.0, 20.0, 20.0, 20.0]),
        lasting(30.0, length),
    ];
    let flags = vec![
        format!("--map-capacity=flows={flows},flows_pending={pending}"),
        "--source-ports=20000-21023".into(),
    ];
    Plan { flags, ..Plan::new([(length, loads.concat())], Some(Demand::Turnover(flows + pending))) }
}

fn lookups(rate: f64) -> Vec<Load> {
    vec![Load::new(Kind::Lookup, Pods(10), Remote, DNS, rate)]
}

fn after_busy_dns(length: Duration) -> Plan {
    let light = vec![
        Load::new(Kind::SlowQuery, Outside, Remote, FIRST, 300.0),
        Load::new(Kind::ShortTcp(End::Client), Pods(1), Remote, FIRST, 300.0),
        Load::new(Kind::Query, Pods(1), Remote, FIRST, 300.0),
    ];
    let tenth = length / 10;
    let phases = [(3 * tenth, lookups(10_000.0)), (4 * tenth, Vec::new()), (3 * tenth, light)];
    Plan::new(phases, Some(Demand::NoLoss))
}

/// The limit is the two entries of each lookup of one second.
fn dns_pod(length: Duration) -> Plan {
    let plan = Plan::new([(length, lookups(4000.0))], Some(Demand::LastingEntries(8000)));
    // The gauge follows the sweep.
    Plan { flags: vec!["--check-period=10s".into()], ..plan }
}

/// Each family and each backend port has source ports of its own.
fn udp_source_ports(length: Duration) -> Plan {
    let load = |(clients, port)| Load::new(Kind::Query, clients, Remote, port, 2.0 * 800.0);
    Plan::new([(length, [(Outside, FIRST), (Node, SECOND)].map(load).into())], Some(Demand::NoLoss))
}

/// The higher rate in both families would fill netfilter's table.
fn backend_time_wait(length: Duration) -> Plan {
    let load = |port, rate| Load::new(Kind::ShortTcp(End::Backend), Outside, Remote, port, rate);
    let loads = vec![load(FIRST, 2.0 * 200.0), Load { families: &[Family::V4], ..load(SECOND, 1000.0) }];
    Plan::new([(length, loads)], None)
}

/// No flow has the addresses and ports of another from the last 58 s.
fn busy_pod(length: Duration) -> Plan {
    let load = |pods| Load {
        counts_source_ports: true,
        ..Load::new(Kind::Query, Pods(pods), Remote, DNS, 20_000.0)
    };
    let phases = [Load { ports: PORTS, ..load(1) }, load(10)].map(|load| (length / 2, vec![load]));
    Plan::new(phases, Some(Demand::NoLoss))
}

#[test]
fn a_released_case_name_still_selects_its_case() {
    use Case::{AfterBusyDns, BackendTimeWait, DnsPod, UdpSourcePorts};
    for (name, case) in
        [("t1", AfterBusyDns), ("t2", DnsPod), ("t3", UdpSourcePorts), ("t4", BackendTimeWait)]
    {
        assert_eq!(clap::ValueEnum::from_str(name, false), Ok(case));
    }
}
