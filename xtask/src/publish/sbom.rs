//! A bill of materials in CycloneDX. A scanner of Cargo.lock would also list what only tests and tasks use.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::cargo::cargo;
use crate::dist::{BOTH, VERSION};
use crate::shell::{self, Run};

/// The crates in the binary and in its kernel programs, and the two libraries that it is linked with.
pub fn of_binary() -> Result<Value> {
    let hosts = BOTH.map(|arch| ("tidegate", arch.target()));
    let mut crates = BTreeSet::new();
    for (package, target) in hosts.into_iter().chain([("tidegate-ebpf", "bpfel-unknown-none".into())]) {
        let tree = cargo()
            .args(["tree", "--locked", "--edges=normal,no-proc-macro", "--prefix=none", "--no-dedupe"])
            .args(["--format={l}|{p}", "--package", package, "--target", &target])
            .read()?;
        crates.extend(tree.lines().map(String::from));
    }
    let component = |line: &String| {
        let (licence, package) = line.split_once('|')?;
        let (name, version) = package.split(" (").next()?.split_once(" v")?;
        Some(json!({
            "type": "library", "name": name, "version": version,
            "purl": format!("pkg:cargo/{name}@{}", version.replace('+', "%2B")),
            // Older crates write a slash.
            "licenses": [{"expression": licence.replace('/', " OR ")}],
        }))
    };
    let components =
        crates.iter().map(|line| component(line).with_context(|| format!("cargo tree says {line:?}")));
    let mut components = components.collect::<Result<Vec<_>>>()?;
    for (name, licence, program, flag) in [
        ("rust-std", "MIT OR Apache-2.0", "rustc", "--version"),
        ("glibc", "LGPL-2.1-or-later", "getconf", "GNU_LIBC_VERSION"),
    ] {
        let said = shell::command(program).arg(flag).read()?;
        let version = said.split_whitespace().nth(1);
        components.push(json!({"type": "library", "name": name, "version": version, "licenses": [{"expression": licence}]}));
    }
    Ok(json!({
        "bomFormat": "CycloneDX", "specVersion": "1.5", "version": 1,
        "metadata": {"component": {"type": "application", "name": "tidegate", "version": VERSION}},
        "components": components,
    }))
}
