//! A link without Ethernet headers, as WireGuard and IPIP make.

use std::fs::File;
use std::io::{Read, Write};
use std::sync::Arc;
use std::thread;

use anyhow::Result;

use crate::Netns;
use crate::syscalls::open_tun;

/// A tun device in each of two namespaces, and threads that carry packets between them until it is dropped.
pub struct TunPair {
    device: String,
    ends: [Arc<Netns>; 2],
}

impl TunPair {
    pub fn new(device: &str, ends: [Arc<Netns>; 2]) -> Result<Self> {
        let [near, far] = ends.each_ref().map(|netns| netns.run(|| open_tun(device)));
        let (near, far) = (near?, far?);
        for (from, to) in [(near.try_clone()?, far.try_clone()?), (far, near)] {
            thread::spawn(move || relay(from, to));
        }
        Ok(Self { device: device.into(), ends })
    }
}

fn relay(mut from: File, mut to: File) {
    let mut packet = vec![0; 1 << 16];
    while let Ok(length) = from.read(&mut packet) {
        // A device that is down refuses the packet.
        let _ = to.write(&packet[..length]);
    }
}

impl Drop for TunPair {
    /// Deleting a device wakes the thread that reads from it.
    fn drop(&mut self) {
        for netns in &self.ends {
            let _ = netns.ip(&format!("link delete {}", self.device));
        }
    }
}
