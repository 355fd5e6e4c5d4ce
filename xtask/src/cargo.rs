//! Running cargo, and finding what it built.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::arch::Arch;
use crate::shell::{self, Run};

pub fn cargo() -> Command {
    let mut cargo = shell::command("cargo");
    cargo.current_dir(shell::checkout());
    forget_package(&mut cargo);
    cargo
}

/// `cargo run` set these for xtask. Some build scripts watch them, and would run again.
pub fn forget_package(cargo: &mut Command) {
    for (name, _) in env::vars_os() {
        if name.to_str().is_some_and(|it| it.starts_with("CARGO_PKG_") || it.starts_with("CARGO_MANIFEST_")) {
            cargo.env_remove(name);
        }
    }
}

/// The executables of one build.
pub struct Built(Vec<Executable>);

pub struct Executable {
    pub path: PathBuf,
    pub manifest: PathBuf,
    pub target: String,
    pub is_test: bool,
}

impl Executable {
    /// Of its package.
    pub fn folder(&self) -> &Path {
        self.manifest.parent().expect("a manifest is in a folder")
    }

    pub fn name(&self) -> String {
        let folder = self.folder().strip_prefix(shell::checkout()).unwrap_or(self.folder());
        format!("`{}` of {}", self.target, folder.display())
    }
}

/// `cargo build` with these arguments.
pub fn build(arguments: &[&str]) -> Result<Built> {
    compile(Arch::NATIVE.cargo("build"), arguments)
}

/// The same with another command, such as `cargo rustc`.
pub fn compile(mut cargo: Command, arguments: &[&str]) -> Result<Built> {
    let messages = cargo.arg("--message-format=json-render-diagnostics").args(arguments).read()?;
    Ok(Built(messages.lines().filter_map(executable).collect()))
}

fn executable(message: &str) -> Option<Executable> {
    let message: Value = serde_json::from_str(message).ok()?;
    Some(Executable {
        path: message["executable"].as_str()?.into(),
        manifest: message["manifest_path"].as_str()?.into(),
        target: message["target"]["name"].as_str()?.into(),
        is_test: message["profile"]["test"].as_bool()? || message["target"]["kind"][0] == "test",
    })
}

impl Built {
    pub fn binary(&self, name: &str) -> Result<&Path> {
        let found = self.0.iter().find(|built| built.target == name && !built.is_test);
        Ok(&found.with_context(|| format!("cargo built no `{name}`"))?.path)
    }

    pub fn all_tests(&self) -> Vec<&Executable> {
        self.0.iter().filter(|built| built.is_test).collect()
    }

    /// The tests of the package in this folder of the checkout.
    pub fn tests(&self, folder: &str) -> Vec<&Path> {
        let manifest = Path::new(folder).join("Cargo.toml");
        let tests = self.0.iter().filter(|built| built.is_test && built.manifest.ends_with(&manifest));
        tests.map(|built| built.path.as_path()).collect()
    }
}
