//! Whether an uplink gets XDP. `--xdp auto` must leave its other traffic no worse.

use crate::host::{Card, Device};

const USUAL_MTU: u32 = 1500;
const INSIST: &str = "--xdp native insists";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum XdpMode {
    /// Where it is known to forward and to leave other traffic no worse, and tc elsewhere
    #[default]
    Auto,
    /// On each uplink that is named or has a default route or the Node's address, or fail; elsewhere as auto
    Native,
    /// Never
    Off,
}

impl XdpMode {
    fn on(self, device: &Device) -> Self {
        let leads_out = device.is_primary || device.stacking.carries_primary;
        if self == Self::Native && !leads_out { Self::Auto } else { self }
    }
}

#[derive(Clone, Copy)]
pub struct Situation<'a> {
    pub mode: XdpMode,
    pub device: &'a Device,
    /// The device itself, or a bond's members.
    pub cards: &'a [Card],
    /// A program of ours is there, perhaps an earlier agent's.
    pub is_attached: bool,
    /// The agent has just started, or the device has just got its role.
    pub is_first_look: bool,
    pub node_has_pods: bool,
}

/// From the best to the worst. Each text says why.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Choice {
    Forward,
    /// The program that is there goes on forwarding at a cost, since detaching it would drop the link.
    Keep(String),
    /// A program that passes everything takes its place, so that the link stays up.
    Idle(String),
    Detach(String),
}

impl Situation<'_> {
    /// One program runs on all of a bond's members, so the least suited one decides.
    pub fn choose(&self) -> Choice {
        if self.mode == XdpMode::Off {
            return Choice::Detach("--xdp off".into());
        }
        let situation = Self { mode: self.mode.on(self.device), ..*self };
        let choices = self.cards.iter().map(|card| situation.choose_for(card));
        choices.max().unwrap_or(Choice::Detach("the bond has no members".into()))
    }

    fn choose_for(&self, card: &Card) -> Choice {
        let Self { mode, device, .. } = *self;
        let (useless, cost) = (self.why_useless(card), self.cost(card));
        if let Some(limit) = card.loses_frames_above().filter(|&limit| device.mtu > limit) {
            return Choice::Detach(
                useless.unwrap_or(format!("the driver would lose frames, at an MTU above {limit}")),
            );
        }
        let insist = |reason: &str| format!("{reason}; {INSIST}");
        let for_vlans = (mode == XdpMode::Auto && device.stacking.hides_vlans).then(|| {
            insist("it carries VLANs, and hides their tags from XDP until `ethtool -K NIC rxvlan off`")
        });
        let objection = useless.clone().or(cost.as_deref().map(insist));
        if !self.is_attached {
            let objection = objection.or(for_vlans).or_else(|| self.why_not_now(card).map(insist));
            return objection.map_or(Choice::Forward, Choice::Detach);
        }
        match (objection, useless.or(for_vlans), cost) {
            (Some(reason), ..) if mode == XdpMode::Native || self.why_not_now(card).is_none() => {
                Choice::Detach(reason)
            }
            (_, Some(reason), _) => {
                Choice::Idle(format!("{reason}; an idle program keeps the link from a reset"))
            }
            (.., Some(cost)) => Choice::Keep(format!(
                "an earlier agent's XDP stays until an agent starts with no pods here, though {cost}"
            )),
            _ => Choice::Forward,
        }
    }

    /// Whether `--xdp native` fails without XDP here.
    pub fn is_required(&self) -> bool {
        let device = self.device;
        // Some of a bond's modes rule XDP out.
        self.mode.on(device) == XdpMode::Native && !device.is_bond() && device.stacking.carrier.is_none()
    }

    fn why_useless(&self, card: &Card) -> Option<String> {
        let stacking = &self.device.stacking;
        let reason = match self.mode {
            _ if self.device.bridge.is_some() => "it is a port of a bridge",
            _ if stacking.carrier.is_some() => "it is a VLAN, whose frames meet XDP on its carrier if at all",
            _ if !self.device.is_primary && !stacking.is_routed => {
                "it has neither an address nor a route, and --uplink does not name it"
            }
            XdpMode::Native => return None,
            _ if self.device.is_veth => "a veth forwards XDP frames only if its far end was prepared",
            _ if !stacking.is_physical => "it is not a physical device",
            _ if card.has_xdp == Some(false) => "the driver has no native XDP",
            _ => return None,
        };
        Some(reason.into())
    }

    /// What a program would cost for as long as it is attached.
    fn cost(&self, card: &Card) -> Option<String> {
        let Some(driver) = card.driver() else {
            let unknown =
                format!("it is not known what XDP costs other traffic with the driver {}", card.driver_name);
            return (self.mode == XdpMode::Auto).then_some(unknown);
        };
        match card.loses_frames_above() {
            _ if self.mode != XdpMode::Auto => None,
            _ if driver.cost.is_some() => driver.cost.map(String::from),
            _ if driver.stops_coalescing && card.coalesces => {
                Some("XDP switches off the card's receive offloads, for all traffic".into())
            }
            Some(limit) => (card.max_mtu > limit)
                .then(|| format!("under XDP the driver loses frames if the MTU is raised above {limit}")),
            None => (!card.has_multi_buffer && card.max_mtu > USUAL_MTU)
                .then(|| "under XDP the driver refuses an MTU for jumbo frames".into()),
        }
    }

    /// Why `auto` may neither attach nor detach at this moment.
    fn why_not_now(&self, card: &Card) -> Option<&'static str> {
        let keeps_link = self.device.is_veth || card.driver().is_some_and(|driver| driver.keeps_link);
        if self.mode != XdpMode::Auto {
            None
        } else if self.node_has_pods && !keeps_link {
            Some(
                "the driver drops the link to attach, so it waits for an agent that starts with no pods here",
            )
        } else {
            (!self.is_first_look)
                .then_some("it is not attached under a running link, only when the agent starts")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::example_card;

    struct Case {
        mode: XdpMode,
        device: Device,
        card: Card,
        is_attached: bool,
        is_first_look: bool,
        node_has_pods: bool,
    }

    /// A card that can take jumbo frames, at boot.
    fn at_boot(driver: &str, has_multi_buffer: bool) -> Case {
        let card = Card {
            driver_name: driver.into(),
            has_xdp: None,
            has_multi_buffer,
            coalesces: false,
            max_mtu: 9216,
        };
        let device = example_card();
        Case {
            mode: XdpMode::Auto,
            device,
            card,
            is_attached: false,
            is_first_look: true,
            node_has_pods: false,
        }
    }

    #[track_caller]
    fn assert_choice(case: &Case, kind: &str, part: &str) {
        let Case { mode, ref device, ref card, is_attached, is_first_look, node_has_pods } = *case;
        let cards = std::slice::from_ref(card);
        let choice = Situation { mode, device, cards, is_attached, is_first_look, node_has_pods }.choose();
        let choice = format!("{choice:?}");
        assert!(choice.starts_with(kind) && choice.contains(part), "{choice}");
    }

    #[test]
    fn a_driver_that_drops_its_link_gets_xdp_only_without_pods_and_then_keeps_it() {
        assert_choice(&at_boot("ice", true), "Forward", "");
        let busy = Case { node_has_pods: true, ..at_boot("ice", true) };
        assert_choice(&busy, "Detach", "drops the link");
        assert_choice(&Case { is_attached: true, ..busy }, "Forward", "");
        assert_choice(&Case { node_has_pods: true, ..at_boot("virtio_net", true) }, "Forward", "");
    }

    #[test]
    fn a_lasting_cost_means_tc_unless_the_user_insists() {
        let mut offloading = at_boot("virtio_net", true);
        offloading.card.coalesces = true;
        for (case, reason) in [
            (offloading, "receive offloads"),
            (at_boot("virtio_net", false), "loses frames"),
            (at_boot("ice", false), "refuses an MTU"),
            (at_boot("bnxt_en", true), "every restart"),
            (at_boot("novel", false), "driver novel"),
        ] {
            assert_choice(&case, "Detach", reason);
            assert_choice(&case, "Detach", INSIST);
            assert_choice(&Case { mode: XdpMode::Native, node_has_pods: true, ..case }, "Forward", "");
        }
    }

    #[test]
    fn a_hidden_vlan_neither_attaches_nor_detaches() {
        let mut case = Case { is_first_look: false, ..at_boot("ice", true) };
        assert_choice(&case, "Detach", "running link");
        (case.is_attached, case.device.stacking.hides_vlans) = (true, true);
        assert_choice(&case, "Idle", "VLANs");
        assert_choice(&Case { is_first_look: true, ..case }, "Idle", "VLANs");
    }

    #[test]
    fn the_least_suited_member_decides_for_a_bond() {
        let choose = |drivers: &[&str]| {
            let cards = &Vec::from_iter(drivers.iter().map(|driver| at_boot(driver, true).card));
            let (mode, device) = (XdpMode::Auto, &example_card());
            Situation { mode, device, cards, is_attached: false, is_first_look: true, node_has_pods: false }
                .choose()
        };
        assert_eq!(choose(&["ice", "i40e"]), Choice::Forward);
        assert_eq!(choose(&["ice", "bnxt_en", "ice"]), choose(&["bnxt_en"]));
        assert!(matches!((choose(&["bnxt_en"]), choose(&[])), (Choice::Detach(_), Choice::Detach(_))));
    }

    #[test]
    fn native_insists_only_on_the_ways_out() {
        let mut second = Case { mode: XdpMode::Native, ..at_boot("bnxt_en", true) };
        (second.device.is_primary, second.device.stacking.is_routed) = (false, true);
        assert_choice(&second, "Detach", "every restart");
        second.device.stacking.carries_primary = true;
        assert_choice(&second, "Forward", "");
    }

    #[test]
    fn a_costly_program_goes_when_no_pod_would_notice() {
        let left =
            |driver, node_has_pods| Case { is_attached: true, node_has_pods, ..at_boot(driver, false) };
        assert_choice(&left("igb", true), "Keep", "refuses an MTU");
        assert_choice(&left("igb", false), "Detach", "refuses an MTU");
        assert_choice(&left("virtio_net", true), "Detach", "loses frames");
    }
}
