//! What the programs need to take a connection between pods past the node's stack.

use bytemuck::{Pod, Zeroable};

use crate::InterfaceIndex;

/// The slot of `events` that counts such packets, once on each node.
pub const PACKETS: u8 = 45;

/// The value of `routed_pods`, whose key is an address of the pod.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[non_exhaustive]
pub struct RoutedPod {
    /// These two are in the order of a frame to the pod.
    pub mac: [u8; 6],
    pub gateway_mac: [u8; 6],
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
        Self { mac, gateway_mac, veth, gateway, mtu, is_open: 0 }
    }
}
