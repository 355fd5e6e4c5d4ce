//! The one setting of the node that Tidegate changes.
//!
//! Packets of the node's own connections to Services come back in on `lo` with one of the node's addresses
//! as their source, which IPv4 refuses by default.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

const ACCEPT_LOCAL: &str = "/proc/sys/net/ipv4/conf/lo/accept_local";
/// An empty folder among the pins. Like the setting, it lasts until the next boot.
const WAS_OFF: &str = "accept_local_was_off";

pub fn accept_local_sources(pin_dir: &Path) -> Result<()> {
    let switch_on = || {
        if fs::read_to_string(ACCEPT_LOCAL)?.trim() == "0" {
            fs::create_dir_all(pin_dir.join(WAS_OFF))?;
            fs::write(ACCEPT_LOCAL, "1")?;
        }
        std::io::Result::Ok(())
    };
    switch_on().context(
        "the node cannot reach its own NodePorts and backends until `sysctl -w net.ipv4.conf.lo.accept_local=1`",
    )
}

pub fn restore_settings(pin_dir: &Path) -> Result<()> {
    if pin_dir.join(WAS_OFF).exists() {
        fs::write(ACCEPT_LOCAL, "0").with_context(|| format!("cannot write {ACCEPT_LOCAL}"))?;
        fs::remove_dir(pin_dir.join(WAS_OFF))?;
    }
    Ok(())
}
