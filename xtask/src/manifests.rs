//! The plain manifests, which are rendered from the Helm chart.

use std::fs;

use anyhow::{Context, Result, ensure};

use crate::setup::{self, Need, Programs};
use crate::shell::{self, Run};

pub const CHART: &str = "deploy/helm/tidegate";

/// Each file, with what makes it.
const RENDERED: [(&str, &[&str]); 3] = [
    ("deploy/manifests/tidegate.yaml", &[]),
    ("deploy/manifests/cleanup.yaml", &["--set=cleanup=true", "--show-only=templates/daemonset.yaml"]),
    (
        "deploy/flow-control.yaml",
        &["--set=flowSchema.enabled=true", "--show-only=templates/flow-control.yaml"],
    ),
];

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    programs: Programs,
}

pub fn run(Options { programs }: &Options) -> Result<()> {
    setup::ensure(&[Need::Kubernetes(programs)])?;
    RENDERED.iter().try_for_each(|(file, flags)| {
        let text = render(programs, flags)?;
        fs::write(shell::checkout().join(file), text).with_context(|| format!("cannot write {file}"))
    })
}

/// Also lints the chart.
pub fn check(programs: &Programs) -> Result<()> {
    helm(programs)?.args(["lint", "--strict", "--quiet", CHART]).run()?;
    RENDERED.iter().try_for_each(|(file, flags)| {
        let stored = fs::read_to_string(shell::checkout().join(file)).unwrap_or_default();
        let is_current = stored.lines().eq(render(programs, flags)?.lines());
        ensure!(is_current, "{file} differs from the chart: run `cargo xtask manifests`");
        Ok(())
    })
}

fn render(programs: &Programs, flags: &[&str]) -> Result<String> {
    let text = helm(programs)?
        .args(["template", "tidegate", CHART, "--namespace=kube-system", "--skip-tests"])
        .args(flags)
        .read()?;
    let lines = text.lines().filter(|line| !line.is_empty() && !line.starts_with("# Source: "));
    let body: String = lines.flat_map(|line| [line, "\n"]).collect();
    Ok(format!("# Rendered from {CHART} by `cargo xtask manifests`. See docs/install.md.\n{body}"))
}

pub fn helm(programs: &Programs) -> Result<std::process::Command> {
    let mut helm = shell::command(programs.folder()?.join("helm"));
    helm.current_dir(shell::checkout());
    Ok(helm)
}
