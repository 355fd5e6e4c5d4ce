//! Running cargo, and finding what it built.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::shell::{self, Run};

pub fn cargo() -> Command {
    let mut cargo = shell::command("cargo");
    cargo.current_dir(shell::checkout());
    // `cargo run` set these for xtask. Some build scripts watch them, and would run again.
    for (name, _) in env::vars_os() {
        if name.to_str().is_some_and(|it| it.starts_with("CARGO_PKG_") || it.starts_with("CARGO_MANIFEST_")) {
            cargo.env_remove(name);
        }
    }
    cargo
}

/// The executables of one build.
pub struct Built(Vec<Executable>);

struct Executable {
    path: PathBuf,
    manifest: PathBuf,
    target: String,
    is_test: bool,
}

/// `cargo build` with these arguments.
pub fn build(arguments: &[&str]) -> Result<Built> {
    let messages =
        cargo().args(["build", "--message-format=json-render-diagnostics"]).args(arguments).read()?;
    Ok(Built(messages.lines().filter_map(executable).collect()))
}

fn executable(message: &str) -> Option<Executable> {
    let message: Value = serde_json::from_str(message).ok()?;
    Some(Executable {
        path: message["executable"].as_str()?.into(),
        manifest: message["manifest_path"].as_str()?.into(),
        target: message["target"]["name"].as_str()?.into(),
        is_test: message["profile"]["test"].as_bool()?,
    })
}

impl Built {
    pub fn binary(&self, name: &str) -> Result<&Path> {
        let found = self.0.iter().find(|built| built.target == name && !built.is_test);
        Ok(&found.with_context(|| format!("cargo built no `{name}`"))?.path)
    }

    /// The tests of the package in this folder of the checkout.
    pub fn tests(&self, folder: &str) -> Vec<&Path> {
        let manifest = Path::new(folder).join("Cargo.toml");
        let tests = self.0.iter().filter(|built| built.is_test && built.manifest.ends_with(&manifest));
        tests.map(|built| built.path.as_path()).collect()
    }
}
