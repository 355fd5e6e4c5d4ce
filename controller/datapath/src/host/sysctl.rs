//! The settings of the node that Tidegate changes.

use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result};
use tidegate_common::Family;

/// A sysctl that must be on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Switch {
    pub name: &'static str,
    /// An empty folder among the pins. Like the setting, it lasts until the next boot.
    was_off: &'static str,
}

impl Switch {
    /// Packets of the node's own connections to Services come back in on `lo` with one of the node's
    /// addresses as their source, which IPv4 refuses by default.
    pub const ACCEPT_LOCAL: Self =
        Self { name: "net.ipv4.conf.lo.accept_local", was_off: "accept_local_was_off" };

    pub const ALL: [Self; 3] =
        [Self::ACCEPT_LOCAL, Self::forwarding(Family::V4), Self::forwarding(Family::V6)];

    /// The CNI sets it. Only a snapshot that saw it on switches it on, before the CNI has started.
    pub const fn forwarding(family: Family) -> Self {
        match family {
            Family::V4 => Self { name: "net.ipv4.ip_forward", was_off: "ipv4_forwarding_was_off" },
            Family::V6 => Self { name: "net.ipv6.conf.all.forwarding", was_off: "ipv6_forwarding_was_off" },
        }
    }

    pub fn path(self) -> PathBuf {
        path_of(self.name)
    }

    pub fn is_on(self) -> io::Result<bool> {
        Ok(read_sysctl(self.name)? != "0")
    }

    fn switch_on(self, pin_dir: &Path) -> io::Result<()> {
        if !self.is_on()? {
            fs::create_dir_all(pin_dir.join(self.was_off))?;
            fs::write(self.path(), "1")?;
        }
        Ok(())
    }

    /// Removes the note that we switched it on. Returns whether it was we who switched it on.
    pub fn release(self, pin_dir: &Path, switch_off: bool) -> Result<bool> {
        let note = pin_dir.join(self.was_off);
        if !note.exists() {
            return Ok(false);
        }
        if switch_off && self.is_on()? {
            fs::write(self.path(), "0").with_context(|| format!("cannot set {}", self.name))?;
        }
        fs::remove_dir(note)?;
        Ok(true)
    }
}

pub fn path_of(name: &str) -> PathBuf {
    Path::new("/proc/sys").join(name.replace('.', "/"))
}

pub fn read_sysctl(name: &str) -> io::Result<String> {
    Ok(fs::read_to_string(path_of(name))?.trim().into())
}

pub fn accept_local_sources(pin_dir: &Path) -> Result<()> {
    Switch::ACCEPT_LOCAL.switch_on(pin_dir).context(
        "the node cannot reach its own NodePorts and backends until `sysctl -w net.ipv4.conf.lo.accept_local=1`",
    )
}

pub fn switches_that_are_on() -> Vec<String> {
    let on = Switch::ALL.into_iter().filter(|switch| switch.is_on().unwrap_or(false));
    on.map(|switch| switch.name.into()).collect()
}

/// A name that is not a [`Switch`]'s is passed over. Returns what failed.
pub fn switch_on_again(names: &[String], pin_dir: &Path) -> Vec<anyhow::Error> {
    let named = Switch::ALL.into_iter().filter(|switch| names.iter().any(|name| name == switch.name));
    let set =
        |switch: Switch| switch.switch_on(pin_dir).with_context(|| format!("cannot set {}", switch.name));
    named.filter_map(|switch| set(switch).err()).collect()
}

/// The first and the last of the kernel's ephemeral ports.
pub(crate) fn local_ports() -> Option<[u16; 2]> {
    let range = read_sysctl("net.ipv4.ip_local_port_range").ok()?;
    let (first, last) = range.split_once('\t')?;
    Some([first.parse().ok()?, last.parse().ok()?])
}
