//! Programs from conda-forge, pinned by hash.

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Result, ensure};
use serde_json::Value;

use super::{Missing, fill_cache};
use crate::cargo::cargo;
use crate::shell::{self, Run};

pub struct Package {
    pub file: &'static str,
    pub sha256: &'static str,
    pub programs: &'static [&'static str],
}

/// The names of the programs that `folder` lacks, with commas.
pub fn absent(folder: &Path, packages: &[Package]) -> String {
    Vec::from_iter(names(packages).filter(|name| !shell::is_executable(&folder.join(name)))).join(", ")
}

fn names(packages: &[Package]) -> impl Iterator<Item = &'static str> {
    packages.iter().flat_map(|package| package.programs).copied()
}

pub fn check(folder: PathBuf, packages: &'static [Package], missing: &mut Missing) -> Result<()> {
    let (absent, place) = (absent(&folder, packages), folder.display());
    if absent.is_empty() {
        return Ok(());
    }
    ensure!(cfg!(target_arch = "x86_64"), "the downloads are for x86-64: put {absent} into {place}");
    let fetch = if shell::find("micromamba").is_some() {
        fetch_with_micromamba
    } else {
        ["curl", "unzip", "zstd", "bzip2"].into_iter().for_each(|tool| missing.program(tool, tool));
        fetch_directly
    };
    missing.step(format!("{absent} from conda-forge, in {place}"), move || {
        fill_cache(&folder, |scratch| {
            let (prefix, kept) = (scratch.join("prefix"), scratch.join("kept"));
            fetch(packages, &channel()?, &prefix)?;
            fs::create_dir(&kept)?;
            names(packages)
                .try_for_each(|name| fs::rename(prefix.join("bin").join(name), kept.join(name)))?;
            Ok(kept)
        })
    });
    Ok(())
}

/// The URL of conda-forge on the server that this machine is set up to use, or else on conda's usual one.
fn channel() -> Result<String> {
    let of_micromamba = || {
        let settings = shell::command("micromamba").args(["config", "list", "--all", "--json"]).probe()?;
        Some(serde_json::from_str::<Value>(&settings).ok()?["channel_alias"].as_str()?.to_owned())
    };
    match env::var("CONDA_CHANNEL_ALIAS").ok().or_else(of_micromamba) {
        Some(server) => Ok(format!("{}/conda-forge", server.trim_end_matches('/'))),
        None => {
            let line = ["run", "--locked", "--package=xtask", "--features=conda", "--bin=conda-channel"];
            Ok(cargo().args(line).read()?.trim().trim_end_matches('/').into())
        }
    }
}

impl Package {
    fn url(&self, channel: &str) -> String {
        format!("{channel}/linux-64/{}", self.file)
    }
}

/// micromamba knows the user's proxies, credentials and package cache.
fn fetch_with_micromamba(packages: &[Package], channel: &str, prefix: &Path) -> Result<()> {
    let urls = packages.iter().map(|package| format!("{}#{}\n", package.url(channel), package.sha256));
    let list = prefix.with_extension("txt");
    fs::write(&list, format!("@EXPLICIT\n{}", urls.collect::<String>()))?;
    shell::command("micromamba")
        .args(["create", "--yes", "--prefix"])
        .arg(prefix)
        .arg("--file")
        .arg(list)
        .run()
}

fn fetch_directly(packages: &[Package], channel: &str, prefix: &Path) -> Result<()> {
    fs::create_dir(prefix)?;
    let tool = |name: &str| {
        let mut command = shell::command(name);
        command.current_dir(prefix);
        command
    };
    for package in packages {
        let (url, file) = (package.url(channel), package.file);
        eprintln!("{url}");
        tool("curl")
            .args(["--fail", "--location", "--retry", "3", "--progress-bar", "-o", file, &url])
            .run()?;
        let sum = tool("sha256sum").arg(file).read()?;
        ensure!(sum.starts_with(package.sha256), "{url} does not have the SHA-256 {}", package.sha256);
        // A `.conda` file is a zip archive around the tar archive.
        let tar = match file.strip_suffix(".conda") {
            Some(stem) => {
                let inner = format!("pkg-{stem}.tar.zst");
                tool("unzip").args(["-q", file, &inner]).run()?;
                inner
            }
            None => file.into(),
        };
        let wanted = package.programs.iter().map(|name| format!("bin/{name}"));
        tool("tar").args(["--extract", "--no-same-owner", "--file", &tar]).args(wanted).run()?;
    }
    Ok(())
}
