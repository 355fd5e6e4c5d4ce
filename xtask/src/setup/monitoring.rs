//! What checks the dashboard and the alerts: Debian's Prometheus, and Grafana's schema with a type checker.

use std::fs;
use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::apt::{self, Archive};
use super::{Missing, cache, fill_cache};
use crate::arch::Arch;
use crate::shell::{self, Run};

const DEBIAN_RELEASE: &str = "bookworm";
const FROM_NPM: [&str; 2] = ["@grafana/schema@12.3.0", "typescript@5.9.3"];

/// It holds `prometheus`, `promtool` and `node_modules`.
pub fn folder() -> Result<PathBuf> {
    match std::env::var_os("TIDEGATE_MONITORING") {
        Some(named) => Ok(std::path::absolute(named)?),
        None => Ok(cache()?.join("prometheus-2.42-grafana-12.3.0")),
    }
}

pub(super) fn check(missing: &mut Missing) -> Result<()> {
    missing.program("node", "nodejs");
    let folder = folder()?;
    if folder.join("promtool").exists() {
        return Ok(());
    }
    ensure!(
        apt::exists() && std::env::var_os("TIDEGATE_MONITORING").is_none(),
        "put prometheus and promtool into {}, and run `npm install {}` there",
        folder.display(),
        FROM_NPM.join(" ")
    );
    missing.program("npm", "npm");
    let what = format!(
        "Debian's Prometheus, only unpacked, and {}, in {}",
        FROM_NPM.join(" and "),
        folder.display()
    );
    missing.step(what, move || {
        fill_cache(&folder, |scratch| {
            let (root, kept) = (scratch.join("root"), scratch.join("kept"));
            Archive::open(DEBIAN_RELEASE, Arch::NATIVE, &[])?.unpack("prometheus", &root)?;
            fs::create_dir(&kept)?;
            for program in ["prometheus", "promtool"] {
                fs::rename(root.join("usr/bin").join(program), kept.join(program))?;
            }
            let install = ["install", "--ignore-scripts", "--no-audit", "--no-fund", "--prefix"];
            shell::command("npm").args(install).arg(&kept).args(FROM_NPM).run()?;
            Ok(kept)
        })
    });
    Ok(())
}
