//! A node in a namespace of its own: one uplink, two pods, and the programs loaded but not attached.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use aya::programs::{ProgramFd, TestRun, TestRunOptions};
use tidegate::bpf::{
    Capacity, Counters, Dsr, KernelStore, Program, Programs, RawMap, Recipe, Verdicts, map_names, uptime,
};
use tidegate::source::manifests;
use tidegate_common::table::{FlowRecord, Group, phase};
use tidegate_common::{Affinity, DropReason, Event as Count, Family, Interface, InterfaceIndex, Settings};
use tidegate_core::model::Event;
use tidegate_core::{Config, Engine, SyncReport, Tables};
use tidegate_lab::{Bpffs, Netns};

use crate::craft::{NODE_MAC, ROUTER_MAC};
use crate::{CLIENT, NODE, ROUTER, SERVER};

const PINS: &str = "tidegate";

/// The numbers are the interfaces' indexes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Device {
    Loopback = 1,
    Uplink = 10,
    Client = 11,
    Server = 12,
}

impl Device {
    pub fn index(self) -> InterfaceIndex {
        InterfaceIndex { id: self as u32 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hook {
    Xdp,
    UplinkIngress,
    UplinkEgress,
    From(Device),
    /// A packet that the node forwards.
    To(Device),
    /// A packet that the node's own stack sends.
    NodeTo(Device),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Pass,
    Drop,
    /// Out of the same device or another.
    Sent,
}

/// Where a test run says that its frame is.
pub(crate) struct Arrival {
    pub program: Program,
    device: InterfaceIndex,
    came_from: InterfaceIndex,
}

impl Arrival {
    pub fn at(hook: Hook) -> Self {
        let (program, device, came_from) = match hook {
            Hook::Xdp => (Program::UplinkXdp, Device::Uplink, None),
            Hook::UplinkIngress => (Program::UplinkIngress, Device::Uplink, Some(Device::Uplink)),
            Hook::UplinkEgress => (Program::UplinkEgress, Device::Uplink, Some(Device::Client)),
            Hook::From(pod) => (Program::FromPod, pod, Some(pod)),
            Hook::To(pod) => (Program::ToPod, pod, Some(Device::Uplink)),
            Hook::NodeTo(exit @ (Device::Uplink | Device::Loopback)) => (Program::UplinkEgress, exit, None),
            Hook::NodeTo(pod) => (Program::ToPod, pod, None),
        };
        Self {
            program,
            device: device.index(),
            came_from: came_from.map_or(InterfaceIndex::NONE, Device::index),
        }
    }

    pub fn is_xdp(&self) -> bool {
        self.program == Program::UplinkXdp
    }

    /// `struct xdp_md`, or the start of `struct __sk_buff`.
    pub fn context(&self, frame: &[u8], mark: u32) -> Vec<u32> {
        if self.is_xdp() {
            vec![0, frame.len() as u32, 0, self.device.id, 0, 0]
        } else {
            vec![0, 0, mark, 0, 0, 0, 0, 0, 0, self.came_from.id, self.device.id]
        }
    }
}

pub(crate) fn action_of(program: Program, returned: u32) -> Result<Action> {
    Ok(match (program == Program::UplinkXdp, returned as i32) {
        (true, 2) | (false, -1) => Action::Pass,
        (true, 1) | (false, 2) => Action::Drop,
        (true, 3 | 4) | (false, 7) => Action::Sent,
        (_, other) => bail!("{program:?} returned {other}"),
    })
}

pub struct Run {
    pub action: Action,
    pub frame: Vec<u8>,
    /// The packet's mark after a tc hook.
    pub mark: u32,
    pub duration: Duration,
}

pub struct Rig<'a> {
    pub netns: &'a Netns,
    pub programs: Programs,
    pub engine: Engine,
    pub pin_dir: PathBuf,
    /// The mark with which packets come to a tc hook.
    pub mark: u32,
    store: KernelStore,
    pub counters: Counters,
    bpffs: Bpffs,
}

/// Programs that no test is using. Under emulation, loading takes far longer than a test.
static SPARE: Mutex<Vec<(Build, Bpffs, Programs)>> = Mutex::new(Vec::new());

type Build = (Settings, Vec<Capacity>);

fn parse(capacities: &[&str]) -> Result<Vec<Capacity>> {
    capacities.iter().map(|text| text.parse().map_err(anyhow::Error::msg)).collect()
}

fn install(pin_dir: PathBuf, build: Build) -> Result<Programs> {
    install_for_layout(pin_dir, build, tidegate_common::LAYOUT_VERSION)
}

fn install_for_layout(pin_dir: PathBuf, (settings, capacities): Build, layout: u32) -> Result<Programs> {
    // The rig's neighbours are permanent, and its tests say which hook forwards each packet.
    let settings = Settings { flags: settings.flags | Settings::FIXED_NEIGHBOURS, ..settings };
    let mut programs =
        Programs::prepare_for_layout(Recipe { pin_dir, settings, debug_events: false, capacities }, layout)?;
    programs.install()?;
    Ok(programs)
}

fn load(build: &Build) -> Result<(Bpffs, Programs)> {
    let spare = SPARE.lock().unwrap().extract_if(.., |spare| spare.0 == *build).next();
    let Some((_, bpffs, mut programs)) = spare else {
        let bpffs = Bpffs::new()?;
        let programs = install(bpffs.path().join(PINS), build.clone())?;
        return Ok((bpffs, programs));
    };
    programs.forget_cached_routes()?;
    Verdicts::open(&bpffs.path().join(PINS))?.drain().for_each(drop);
    for name in map_names().filter(|name| !["verdicts", "flow_state"].contains(name)) {
        let (map, mut entries) = (RawMap::open(&bpffs.path().join(PINS).join(name))?, Vec::new());
        let is_long_array = ["flow_table", "frontend_filter", "paths", "port_cursors"].contains(&name);
        map.visit(|key, value| {
            let zero = vec![0; value.len()];
            entries.extend((!is_long_array || value != zero).then(|| (key.to_vec(), zero)));
        })?;
        for (key, zero) in entries {
            // An array's entries cannot be deleted.
            map.delete(&key).or_else(|_| map.put(&key, &zero))?;
        }
    }
    programs.follow_dsr()?;
    Ok((bpffs, programs))
}

impl Rig<'_> {
    /// Runs `work` on a thread in the node's namespace, where a test run looks for devices and routes.
    pub fn with<T: Send>(work: impl FnOnce(&mut Rig) -> Result<T> + Send) -> Result<T> {
        Self::with_settings(Settings::DEFAULT, work)
    }

    pub fn with_settings<T: Send>(
        settings: Settings,
        work: impl FnOnce(&mut Rig) -> Result<T> + Send,
    ) -> Result<T> {
        Self::with_capacities(settings, &[], work)
    }

    /// Each capacity is `MAP=ENTRIES`.
    pub fn with_capacities<T: Send>(
        settings: Settings,
        capacities: &[&str],
        work: impl FnOnce(&mut Rig) -> Result<T> + Send,
    ) -> Result<T> {
        // A small node's, on every machine. The last for a map counts.
        let build = (settings, parse(&[&["flows=98304", "flows_pending=32768"], capacities].concat())?);
        let netns = Netns::new()?;
        wire(&netns)?;
        netns.run(|| {
            let (bpffs, programs) = load(&build)?;
            let pin_dir = bpffs.path().join(PINS);
            let engine = Engine::new(Config::default(), Tables::default());
            let (store, counters) = (KernelStore::open(&pin_dir)?, Counters::open(&pin_dir)?);
            let mut rig = Rig { netns: &netns, programs, engine, pin_dir, mark: 0, store, counters, bpffs };
            rig.restart(Config::default())?;
            let outcome = work(&mut rig);
            SPARE.lock().unwrap().push((build, rig.bpffs, rig.programs));
            outcome
        })
    }

    /// Programs as a new agent would install them, with each `MAP=ENTRIES`. Hooks would still have the rig's own.
    pub fn successor(&self, capacities: &[&str]) -> Result<Programs> {
        install(self.pin_dir.clone(), (Settings::DEFAULT, parse(capacities)?))
    }

    /// The same for an agent that keeps flows in this layout.
    pub fn successor_for_layout(&self, layout: u32) -> Result<Programs> {
        install_for_layout(self.pin_dir.clone(), (Settings::DEFAULT, Vec::new()), layout)
    }

    /// The node trusts itself and these.
    pub fn turn_dsr_on(&mut self, other_nodes: &[IpAddr]) -> Result<()> {
        Dsr::open(&self.pin_dir)?
            .turn_on(&NODE.ips().iter().chain(other_nodes).copied().collect(), &NODE.ips())?;
        self.programs.follow_dsr()
    }

    /// A new engine takes over the maps, and knows of no object.
    pub fn restart(&mut self, config: Config) -> Result<()> {
        let cluster_cidrs = vec!["10.0.0.0/12".parse()?, "fd00::a00:0/108".parse()?];
        let config = Config { node_name: "here".into(), cluster_cidrs, ..config };
        self.engine = Engine::new(config, Tables::read(&self.store)?);
        self.sync(host_events()).map(drop)
    }

    pub fn apply(&mut self, yaml: &str) -> Result<SyncReport> {
        let loaded = manifests::parse("test.yaml", yaml.as_bytes(), "here");
        ensure!(loaded.problems.is_empty(), "{:?}", loaded.problems);
        self.sync(loaded.events)
    }

    pub fn sync(&mut self, events: impl IntoIterator<Item = Event>) -> Result<SyncReport> {
        events.into_iter().for_each(|event| self.engine.observe(event));
        let report = self.engine.sync(&mut self.store);
        ensure!(report.failures.is_empty(), "{:?}", report.failures);
        Ok(report)
    }

    pub fn run(&mut self, hook: Hook, frame: &[u8]) -> Result<Run> {
        let Arrival { program, device, came_from } = Arrival::at(hook);
        self.run_on(program, device, came_from, frame)
    }

    pub fn program(&mut self, hook: Hook) -> Result<ProgramFd> {
        Ok(match Arrival::at(hook).program {
            Program::UplinkXdp => self.programs.xdp()?.fd()?.try_clone()?,
            program => self.programs.tc(program)?.fd()?.try_clone()?,
        })
    }

    /// On any device that exists. A packet that came from none is the node's own.
    pub fn run_on(
        &mut self,
        program: Program,
        device: InterfaceIndex,
        came_from: InterfaceIndex,
        frame: &[u8],
    ) -> Result<Run> {
        let arrival = Arrival { program, device, came_from };
        // A crafted frame comes from the router. One that leaves the node has the node's address.
        let is_leaving = program == Program::UplinkEgress && frame.get(6..12) == Some(&ROUTER_MAC);
        let frame = &if is_leaving { [&frame[..6], &NODE_MAC, &frame[12..]].concat() } else { frame.into() };
        let (is_xdp, context) = (arrival.is_xdp(), arrival.context(frame, self.mark));
        let (mut out, mut context_out) = (vec![0; frame.len() + 256], [0_u32; 64]);
        let options = TestRunOptions {
            data_in: Some(frame),
            data_out: Some(&mut out),
            ctx_in: Some(bytemuck::cast_slice(&context)),
            ctx_out: (!is_xdp).then(|| bytemuck::cast_slice_mut(&mut context_out)),
            ..TestRunOptions::new()
        };
        let result = if is_xdp {
            self.programs.xdp()?.test_run(options)?
        } else {
            self.programs.tc(program)?.test_run(options)?
        };
        let action = action_of(program, result.return_value)?;
        out.truncate(result.data_size_out as usize);
        if is_leaving && action == Action::Pass {
            out[6..12].copy_from_slice(&ROUTER_MAC);
        }
        Ok(Run { action, frame: out, mark: context_out[2], duration: result.duration })
    }

    /// The frame as it leaves the hook, which must have taken this action.
    #[track_caller]
    pub fn expect(&mut self, action: Action, hook: Hook, frame: &[u8]) -> Vec<u8> {
        let run = self.run(hook, frame).unwrap();
        assert_eq!(run.action, action, "at {hook:?}, with drops {:?}", self.drops());
        run.frame
    }

    #[track_caller]
    pub fn expect_untouched(&mut self, hook: Hook, frame: &[u8]) {
        assert_eq!(self.expect(Action::Pass, hook, frame), frame, "at {hook:?}");
    }

    #[track_caller]
    pub fn expect_drop(&mut self, reason: DropReason, hook: Hook, frame: &[u8]) {
        let before = self.dropped(reason);
        self.expect(Action::Drop, hook, frame);
        assert_eq!(self.dropped(reason), before + 1, "{reason:?} at {hook:?}, with drops {:?}", self.drops());
    }

    pub fn dropped(&self, reason: DropReason) -> u64 {
        self.counters.drops(reason).unwrap()
    }

    pub fn drops(&self) -> Vec<(DropReason, u64)> {
        DropReason::ALL
            .iter()
            .map(|&reason| (reason, self.dropped(reason)))
            .filter(|&(_, count)| count > 0)
            .collect()
    }

    pub fn counted(&self, event: Count) -> u64 {
        self.counters.events(event).unwrap()
    }

    pub fn map(&self, name: &str) -> RawMap {
        RawMap::open(&self.pin_dir.join(name)).unwrap()
    }

    /// The groups of `flow_table` that have been used, each with its key.
    fn groups(&self) -> Vec<(Vec<u8>, Group)> {
        let mut groups = Vec::new();
        let read = |key: &[u8], value: &[u8]| {
            if value != [0; size_of::<Group>()] {
                groups.push((key.to_vec(), bytemuck::pod_read_unaligned(value)));
            }
        };
        self.map("flow_table").visit(read).unwrap();
        groups
    }

    /// The live flows.
    pub fn flows(&self) -> Vec<FlowRecord> {
        let now = uptime().unwrap().as_secs() as u32;
        self.groups()
            .iter()
            .flat_map(|(_, group)| group.flows)
            .filter(|flow| flow.life.is_live(now))
            .collect()
    }

    /// Those that nothing can evict.
    pub fn kept_flows(&self) -> Vec<FlowRecord> {
        self.flows().into_iter().filter(|flow| flow.life.is_kept()).collect()
    }

    /// The keys and values of every map that can be listed.
    pub fn snapshot(&self) -> BTreeMap<&'static str, BTreeMap<Vec<u8>, Vec<u8>>> {
        let entries = |name| {
            let mut entries = BTreeMap::new();
            self.map(name).visit(|key, value| drop(entries.insert(key.into(), value.into()))).unwrap();
            (name, entries)
        };
        map_names().filter(|&name| name != "verdicts").map(entries).collect()
    }

    /// As if this much time had passed for every flow.
    pub fn age_flows(&self, seconds: u32) {
        self.change_flows(|flow| flow.life.seen = flow.life.seen.wrapping_sub(seconds));
        self.backdate_udp_flows(seconds);
    }

    /// As if they had begun this much earlier.
    pub fn backdate_udp_flows(&self, seconds: u32) {
        self.change_flows(|flow| {
            if flow.request.protocol == tidegate_common::protocol::UDP {
                flow.next[0] = flow.next[0].wrapping_sub(seconds);
            }
        });
    }

    /// Makes each flow's next packet ask for room again, which the first try at a packet does not do.
    pub fn send_the_long_way(&self) {
        self.change_flows(|flow| flow.life.phase &= !phase::KEPT);
    }

    pub fn end_unkept_flows(&self) {
        self.change_flows(|flow| flow.life = if flow.life.is_kept() { flow.life } else { flow.life.ended() });
    }

    fn change_flows(&self, change: impl Fn(&mut FlowRecord)) {
        let table = self.map("flow_table");
        for (key, mut group) in self.groups() {
            group.flows.iter_mut().for_each(&change);
            table.put(&key, bytemuck::bytes_of(&group)).unwrap();
        }
    }

    /// Likewise for every client's affinity.
    pub fn age_affinity(&self, seconds: u32) {
        let (map, mut entries) = (self.map("affinity"), Vec::new());
        map.visit(|key, value| entries.push((key.to_vec(), bytemuck::pod_read_unaligned::<Affinity>(value))))
            .unwrap();
        for (key, entry) in entries {
            let aged = Affinity { last_used: entry.last_used.wrapping_sub(seconds), ..entry };
            map.put(&key, bytemuck::bytes_of(&aged)).unwrap();
        }
    }
}

fn mac(bytes: [u8; 6]) -> String {
    bytes.map(|byte| format!("{byte:02x}")).join(":")
}

fn wire(netns: &Netns) -> Result<()> {
    netns.sysctl("net.ipv4.ip_forward", "1")?;
    netns.sysctl("net.ipv6.conf.all.forwarding", "1")?;
    let mut lines = Vec::new();
    for device in [Device::Uplink, Device::Client, Device::Server] {
        let (name, index) = (format!("{device:?}").to_lowercase(), device as u32);
        let far = index + 10;
        lines.push(format!(
            "link add {name} index {index} address {} type veth peer name far{far} index {far}",
            mac(NODE_MAC)
        ));
        lines.extend([
            format!("link set far{far} up"),
            format!("link set {name} up"),
            format!("link show {name}"),
        ]);
    }
    for (family, prefix) in [(Family::V4, "24"), (Family::V6, "120 nodad")] {
        let router = ROUTER.ip(family);
        lines.push(format!("address add {}/{prefix} dev uplink", NODE.ip(family)));
        lines.push(format!("neighbour add {router} lladdr {} dev uplink", mac(ROUTER_MAC)));
        lines.push(format!("route add default via {router} dev uplink"));
        lines.push(format!("route add {} dev client", CLIENT.ip(family)));
        lines.push(format!("route add {} dev server", SERVER.ip(family)));
    }
    netns.ip_batch(&lines)
}

fn host_events() -> Vec<Event> {
    let index = Device::index;
    let [ipv4, ipv6]: [IpAddr; 2] = Family::ALL.map(|family| NODE.ip(family));
    let primary = Interface { ipv4: ipv4.into(), ipv6: ipv6.into(), ..Interface::default() };
    let mut events = vec![
        Event::Interface(InterfaceIndex::NONE, Some(primary)),
        Event::Interface(
            index(Device::Uplink),
            Some(Interface { mac: NODE_MAC, flags: Interface::UPLINK, ..primary }),
        ),
    ];
    for family in Family::ALL {
        events.push(Event::NodeAddress(NODE.ip(family), true));
        events.push(Event::PodAddress(CLIENT.ip(family), Some(index(Device::Client))));
        events.push(Event::PodAddress(SERVER.ip(family), Some(index(Device::Server))));
    }
    events
}
