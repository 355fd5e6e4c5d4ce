//! The guest's emulated cards. They are all on one switch.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tidegate_lab::{Netns, eventually, output_of};

/// Each with the PCI slot that `cargo xtask nics` gives it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Card {
    /// It joins the switch to the lab's wire.
    Far = 0x10,
    Virtio,
    /// The hypervisor offers no receive offloads.
    PlainVirtio,
    /// Nor an MTU above 1500.
    SmallVirtio,
    Igb,
    Vmxnet3,
    E1000e,
}

impl Card {
    /// Moves it into a namespace, with a driver that has just started.
    pub fn plug_into(self, netns: &Netns, name: &str) -> Result<()> {
        let driver = match self {
            Self::Igb => "igb",
            Self::Vmxnet3 => "vmxnet3",
            Self::E1000e => "e1000e",
            _ => "virtio_net",
        };
        let device = self.device().context("there is no such card: run this by `cargo xtask nics`")?;
        output_of(Command::new("modprobe").arg(driver))?;
        let (bound, id) =
            (device.join("driver").canonicalize()?, device.file_name().context("it has a name")?);
        for step in ["unbind", "bind"] {
            fs::write(bound.join(step), id.as_encoded_bytes())?;
        }
        let interface = fs::read_dir(device.join("net"))?.next().context("it has no interface")??.file_name();
        let mut ip = Command::new("ip");
        output_of(ip.args(["link", "set"]).arg(interface).arg("netns").arg(netns.path()).args(["name", name]))
            .map(drop)
    }

    fn device(self) -> Option<PathBuf> {
        let machine = fs::read_to_string("/sys/class/dmi/id/sys_vendor").ok()?;
        let port = format!("/sys/bus/pci/devices/0000:00:{:x}.0", self as u8);
        let is_function = |name: &str| name.starts_with("0000:") && name.ends_with(":00.0");
        let function = child(port.as_ref(), is_function).filter(|_| machine.trim() == "QEMU")?;
        Some(child(&function, |name| name.starts_with("virtio")).unwrap_or(function))
    }
}

fn child(folder: &Path, is_wanted: impl Fn(&str) -> bool) -> Option<PathBuf> {
    let mut entries = fs::read_dir(folder).ok()?.flatten();
    entries.find(|entry| is_wanted(&entry.file_name().to_string_lossy())).map(|entry| entry.path())
}

/// As `ip` shows it, with all statistics.
pub fn link(netns: &Netns, name: &str) -> Result<Value> {
    let links: Value = serde_json::from_str(&netns.ip(&format!("-json -s -s link show {name}"))?)?;
    Ok(links[0].clone())
}

pub fn statistic(netns: &Netns, name: &str, direction: &str, counter: &str) -> Result<u64> {
    link(netns, name)?["stats64"][direction][counter]
        .as_u64()
        .with_context(|| format!("{name} has no {counter}"))
}

pub fn wait_for_carrier(netns: &Netns, name: &str) -> Result<()> {
    eventually(|| {
        let link = link(netns, name)?;
        ensure!(link["flags"].as_array().is_some_and(|flags| flags.contains(&"LOWER_UP".into())), "{link}");
        Ok(())
    })
}
