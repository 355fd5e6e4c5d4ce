//! actionlint and cargo-deny: the machine's own, or else conda-forge's.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use super::conda::{self, Package};
use super::{Missing, cache};
use crate::{cargo, shell};

const PACKAGES: [Package; 2] = [
    Package {
        file: "actionlint-1.7.12-h8bc977c_0.conda",
        sha256: "1fff5ee0d83045ef90104ca83f52b4c44feb4ab2036fc7903fe9733f50721209",
        programs: &["actionlint"],
    },
    Package {
        file: "cargo-deny-0.19.0-hb17b654_0.conda",
        sha256: "2fde7b941f0dbffabd1bbf73bd28bc7f68b122b3aa096fb8da26feca76000ce8",
        programs: &["cargo-deny"],
    },
];

fn folder() -> Result<PathBuf> {
    Ok(cache()?.join("actionlint-1.7.12-cargo-deny-0.19.0"))
}

pub(super) fn check(missing: &mut Missing) -> Result<()> {
    let has_all = PACKAGES.iter().all(|package| shell::find(package.programs[0]).is_some());
    if has_all { Ok(()) } else { conda::check(folder()?, &PACKAGES, missing) }
}

/// It runs in the checkout.
pub fn command(name: &str) -> Result<Command> {
    let mut command = shell::command(shell::find(name).unwrap_or(folder()?.join(name)));
    cargo::forget_package(command.current_dir(shell::checkout()));
    Ok(command)
}
