//! The lab's building blocks work, and leave the machine alone.

use std::fs;
use std::net::UdpSocket;
use std::process::Command;

use anyhow::Result;
use tidegate_lab::{Bpffs, Netns, output_of};

#[test]
fn a_veth_joins_two_namespaces() -> Result<()> {
    let (near, far) = (Netns::new()?, Netns::new()?);
    near.ip("link add near type veth peer name far")?;
    near.ip(&format!("link set far netns {}", far.path().display()))?;
    far.ip("address add 192.0.2.1/24 dev far")?;
    assert!(far.run(|| UdpSocket::bind("192.0.2.1:0")).is_ok());
    assert!(near.run(|| UdpSocket::bind("192.0.2.1:0")).is_err());
    Ok(())
}

#[test]
fn a_sysctl_stays_in_its_namespace() -> Result<()> {
    let (changed, other) = (Netns::new()?, Netns::new()?);
    changed.sysctl("net.ipv4.ip_default_ttl", "17")?;
    let ttl = || fs::read_to_string("/proc/sys/net/ipv4/ip_default_ttl");
    assert_eq!(changed.run(ttl)?, "17\n");
    assert_eq!(other.run(ttl)?, "64\n");
    Ok(())
}

#[test]
fn children_can_pin_in_a_bpffs_that_is_in_no_mount_table() -> Result<()> {
    let mounts = || fs::read_to_string("/proc/self/mounts").map(|table| table.matches(" bpf ").count());
    let before = mounts()?;
    let bpffs = Bpffs::new()?;
    let pin = bpffs.path().join("map");
    let layout = "type hash key 4 value 4 entries 1 name example".split(' ');
    output_of(Command::new("bpftool").args(["--nomount", "map", "create"]).arg(&pin).args(layout))?;
    assert!(pin.exists());
    assert_eq!(mounts()?, before);
    Ok(())
}
