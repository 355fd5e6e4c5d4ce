//! What the programs need to take a connection between pods past the node's stack.

use bytemuck::{Pod, Zeroable, cast};

use crate::InterfaceIndex;

/// The slot of `events` that counts such packets, once on each node.
pub const PACKETS: u8 = 45;

/// The value of `routed_pods`, whose key is an address of the pod.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[non_exhaustive]
pub struct RoutedPod {
    /// Its own and the gateway's, as in a frame that the node routes to it.
    pub macs: [u32; 3],
    pub veth: InterfaceIndex,
    /// The device that the node routes to the pod by: the veth, or its bridge.
    pub gateway: InterfaceIndex,
    pub mtu: u32,
    /// Not 0 if new connections may skip the stack, and packets the veth's qdisc. Older connections do so regardless.
    pub is_open: u32,
}

impl RoutedPod {
    pub fn new(
        (veth, mac): (InterfaceIndex, [u8; 6]),
        (gateway, gateway_mac): (InterfaceIndex, [u8; 6]),
        mtu: u32,
    ) -> Self {
        Self { macs: cast([mac, gateway_mac]), veth, gateway, mtu, is_open: 0 }
    }

    #[inline(always)]
    pub fn mac(&self) -> [u16; 3] {
        cast::<_, [[u16; 3]; 2]>(self.macs)[0]
    }

    #[inline(always)]
    pub fn gateway_mac(&self) -> [u16; 3] {
        cast::<_, [[u16; 3]; 2]>(self.macs)[1]
    }
}
