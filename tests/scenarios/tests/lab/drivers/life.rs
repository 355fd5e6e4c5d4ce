//! An agent's life on each kind of uplink, under traffic: attach, a VLAN, an MTU, restart, upgrade and cleanup.

use anyhow::{Result, ensure};
use tidegate_lab::Xdp;

use super::card::Card;
use super::meter::{ALL_TRAFFIC, Cost, Meter, OTHER_TRAFFIC};
use super::node::{JUMBO, JUMBO_MTU, TestNode, Uplink, earlier_binary};
use super::paths::is_linux_6_1;

const JUMBO_BYTES: usize = 8000;

struct Life {
    uplink: Uplink,
    mode: Xdp,
    /// Part of the reason that `status` gives, or `None` for XDP.
    reason_for_tc: Option<&'static str>,
    /// Under `--xdp native` only: the driver resets the card to attach and to detach.
    resets: bool,
    jumbo: Jumbo,
}

#[derive(Clone, Copy, PartialEq)]
enum Jumbo {
    Works,
    /// There is no XDP for as long as the MTU is great, even under `--xdp native`.
    BarsXdp,
    Refused,
}

fn auto(uplink: Uplink, reason_for_tc: Option<&'static str>) -> Life {
    Life { uplink, mode: Xdp::Auto, reason_for_tc, resets: false, jumbo: Jumbo::Works }
}

fn native(card: Card, resets: bool, jumbo: Jumbo) -> Life {
    Life { uplink: Uplink::Card(card), mode: Xdp::Native, reason_for_tc: None, resets, jumbo }
}

macro_rules! lives {
    ($($name:ident: $life:expr,)*) => {$(
        #[test]
        #[ignore = "needs the guest of `cargo xtask nics`"]
        fn $name() -> Result<()> {
            $life.live()
        }
    )*};
}

lives! {
    virtio_keeps_its_offloads:
        Life { jumbo: on_virtio()?, ..auto(Uplink::Card(Card::Virtio), Some("receive offloads")) },
    virtio_without_offloads_gets_xdp_where_jumbo_frames_survive: Life {
        jumbo: on_virtio()?,
        ..auto(Uplink::Card(Card::PlainVirtio), is_linux_6_1()?.then_some("loses frames"))
    },
    virtio_without_offloads_or_jumbo_frames_gets_xdp:
        Life { jumbo: Jumbo::Refused, ..auto(Uplink::Card(Card::SmallVirtio), None) },
    igb_keeps_its_range_of_mtus: auto(Uplink::Card(Card::Igb), Some("refuses an MTU")),
    // Forwarding has switched its LRO off already.
    vmxnet3_keeps_its_range_of_mtus: match is_linux_6_1()? {
        true => auto(Uplink::Card(Card::Vmxnet3), Some("no native XDP")),
        false => Life { jumbo: Jumbo::BarsXdp, ..auto(Uplink::Card(Card::Vmxnet3), Some("loses frames")) },
    },
    e1000e_runs_on_tc: auto(Uplink::Card(Card::E1000e), Some("no native XDP")),
    a_bond_keeps_its_members_offloads: auto(Uplink::Bond(Card::Virtio, Card::Igb), Some("--xdp native insists")),
    a_vlan_runs_on_tc_if_its_carrier_does: auto(Uplink::Vlan(Card::Igb), Some("its carrier")),
    virtio_forwards_in_native_xdp: native(Card::Virtio, false, on_virtio()?),
    igb_forwards_in_native_xdp: native(Card::Igb, true, Jumbo::Refused),
}

fn on_virtio() -> Result<Jumbo> {
    Ok(if is_linux_6_1()? { Jumbo::BarsXdp } else { Jumbo::Works })
}

#[test]
#[ignore = "needs the guest of `cargo xtask nics`"]
fn vmxnet3_forwards_in_native_xdp_or_the_agent_says_why_not() -> Result<()> {
    if !is_linux_6_1()? {
        return native(Card::Vmxnet3, true, Jumbo::BarsXdp).live();
    }
    let refusal = TestNode::new(Uplink::Card(Card::Vmxnet3))?.start(Xdp::Native).err();
    ensure!(
        refusal.as_ref().is_some_and(|it| format!("{it:#}").contains("cannot be had on eth0")),
        "{refusal:?}"
    );
    Ok(())
}

impl Life {
    fn live(&self) -> Result<()> {
        let node = &mut TestNode::new(self.uplink)?;
        let meter = &mut Meter::new(format!("{:?}, {:?}", self.uplink, self.mode));
        let usual = match self.jumbo {
            Jumbo::Refused => None,
            _ => Some(
                meter
                    .count(node, "no agent: raise the MTU", OTHER_TRAFFIC, |node| set_mtu(node, JUMBO_MTU))?,
            ),
        };
        let carries_jumbo = usual.is_some() && self.carries_jumbo_frames(meter, node)?;
        set_mtu(node, 1500)?;
        node.wait_for_link()?;

        self.toggle(meter, node, "attach", |node| node.start(self.mode))?;
        node.expect_path(self.reason_for_tc)?;
        node.services_work()?;
        let frame = node.mean_frame_size()?;
        meter.note(format!("other bulk traffic arrives in frames of {frame} bytes"));
        if let (Uplink::Card(Card::Virtio), Xdp::Auto) = (self.uplink, self.mode) {
            ensure!(frame > 1500, "the card no longer merges segments");
        }

        meter.free(node, "add and delete a VLAN", ALL_TRAFFIC, |node| self.try_vlan(node))?;
        match usual {
            Some(usual) => self.try_jumbo_frames(meter, node, usual, carries_jumbo)?,
            None => ensure!(set_mtu(node, JUMBO_MTU).is_err(), "the driver takes a great MTU"),
        }
        meter.free(node, "restart: new programs", ALL_TRAFFIC, |node| node.start(self.mode))?;
        node.expect_path(self.reason_for_tc)?;
        self.toggle(meter, node, "cleanup", TestNode::clean_up)?;
        self.upgrade(meter, node)
    }

    fn toggle(
        &self,
        meter: &mut Meter,
        node: &mut TestNode,
        name: &str,
        step: impl FnOnce(&mut TestNode) -> Result<()>,
    ) -> Result<()> {
        if self.resets {
            meter.count(node, name, OTHER_TRAFFIC, step).map(drop)
        } else {
            meter.free_but_for_qdisc(node, name, step)
        }
    }

    fn try_vlan(&self, node: &TestNode) -> Result<()> {
        node.run("ip link add side link eth0 up type vlan id 9")?;
        node.agent.wait_for_uplink("side")?;
        node.expect_path(self.reason_for_tc)?;
        node.run("ip link delete side")?;
        node.expect_path(self.reason_for_tc)
    }

    /// With no agent. QEMU's vmxnet3 may not, and then they can show nothing about the agent.
    fn carries_jumbo_frames(&self, meter: &mut Meter, node: &mut TestNode) -> Result<bool> {
        let small = std::mem::replace(&mut meter.bytes, JUMBO_BYTES);
        let cost = meter.count(node, "no agent: jumbo frames", OTHER_TRAFFIC, |_| Ok(()))?;
        meter.bytes = small;
        ensure!(
            cost.lost == 0 || matches!(self.uplink, Uplink::Card(Card::Vmxnet3)),
            "with no agent: {cost:?}"
        );
        Ok(cost.lost == 0)
    }

    /// `usual` is what the driver's own reset costs.
    fn try_jumbo_frames(
        &self,
        meter: &mut Meter,
        node: &mut TestNode,
        usual: Cost,
        are_carried: bool,
    ) -> Result<()> {
        let loses_xdp = self.jumbo == Jumbo::BarsXdp;
        let cost = meter.count(node, "raise the MTU", ALL_TRAFFIC, |node| {
            set_mtu(node, JUMBO_MTU)?;
            node.expect_path(if loses_xdp { Some("would lose frames") } else { self.reason_for_tc })
        })?;
        let is_as_usual =
            cost.carrier_changes <= usual.carrier_changes && (cost.lost == 0 || usual.carrier_changes > 0);
        ensure!(is_as_usual || (loses_xdp && self.resets), "{cost:?}, and with no agent {usual:?}");
        if are_carried {
            let small = std::mem::replace(&mut meter.bytes, JUMBO_BYTES);
            meter.free(node, "jumbo frames", &[80, JUMBO], |_| Ok(()))?;
            meter.bytes = small;
        }
        set_mtu(node, 1500)?;
        node.expect_path(self.reason_for_tc)
    }

    fn upgrade(&self, meter: &mut Meter, node: &mut TestNode) -> Result<()> {
        let Some(earlier) = earlier_binary() else {
            meter.note("no upgrade from an earlier release: TIDEGATE_EARLIER_BIN names none".into());
            return Ok(());
        };
        node.start_binary(&earlier, self.mode)?;
        node.wait_for_link()?;
        meter.free(node, "upgrade from a release", ALL_TRAFFIC, |node| node.start(self.mode))?;
        let reason = node.reason_for_tc()?;
        meter.note(format!("then: {}", reason.as_deref().unwrap_or("XDP")));
        node.expect_path(reason.as_deref())?;
        node.services_work()?;
        node.clean_up()
    }
}

/// A VLAN's MTU is at most its card's.
fn set_mtu(node: &TestNode, mtu: u32) -> Result<()> {
    let carrier =
        if node.cards == ["card0"] { format!("ip link set card0 mtu {mtu}; ") } else { String::new() };
    node.run(&format!("{carrier}ip link set eth0 mtu {mtu}")).map(drop)
}
