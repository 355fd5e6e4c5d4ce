//! etcd and the Kubernetes programs: conda-forge's static builds, pinned by hash.

use std::path::{self, Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::{Missing, cache, fill_cache};
use crate::shell::{self, Run};

const VERSIONS: &str = "kubernetes-1.34.3-etcd-3.4.16";

struct Package {
    file: &'static str,
    sha256: &'static str,
    programs: &'static [&'static str],
}

const PACKAGES: [Package; 5] = [
    Package {
        file: "etcd-3.4.16-ha8f183a_0.tar.bz2",
        sha256: "0ecaf7feef2caa0eb0d9f7fb5054c40a54d269167020ec870f8697617361e8a4",
        programs: &["etcd"],
    },
    Package {
        file: "kubernetes-server-1.34.3-h6950dcc_0.conda",
        sha256: "631a0431adb3dde7c9599b4dc0f8b8b2c53d2c7bb3b1dc558f66adef0024c907",
        programs: &["kube-apiserver", "kube-controller-manager"],
    },
    Package {
        file: "kubernetes-node-1.34.3-h6950dcc_0.conda",
        sha256: "d1f62e267993e810823d9feecd9937b0295115d285a703e345630a9df4131c16",
        programs: &["kube-proxy"],
    },
    Package {
        file: "kubernetes-client-1.34.3-h6950dcc_0.conda",
        sha256: "1d64241b9bc5bd6513094543b98e19ce80918b9df392cee6e001aebaafadcc8e",
        programs: &["kubectl"],
    },
    Package {
        file: "kubernetes-helm-4.2.0-h519d9b9_0.conda",
        sha256: "3ffe57d53a8e727ac8c896efad0c2cd334bda2aa9d79332a0b63beccbbff693b",
        programs: &["helm"],
    },
];

/// What only a real node needs, from two of the same packages.
const NODE_PACKAGES: [Package; 2] = [
    Package { programs: &["kube-scheduler"], ..PACKAGES[1] },
    Package { programs: &["kubelet"], ..PACKAGES[2] },
];

#[derive(clap::Args)]
pub struct Programs {
    /// A folder with etcd, kube-apiserver, kube-controller-manager, kube-proxy, kubectl and helm
    /// [default: download them]
    #[arg(long = "programs", env = "TIDEGATE_PROGRAMS", value_name = "DIR")]
    named: Option<PathBuf>,
}

impl Programs {
    pub fn folder(&self) -> Result<PathBuf> {
        self.named_or_cached(VERSIONS)
    }

    /// The one with kubelet and kube-scheduler.
    pub fn node_folder(&self) -> Result<PathBuf> {
        self.named_or_cached(&format!("node-programs-{VERSIONS}"))
    }

    fn named_or_cached(&self, name: &str) -> Result<PathBuf> {
        match &self.named {
            Some(folder) => Ok(path::absolute(folder)?),
            None => Ok(cache()?.join(name)),
        }
    }

    pub(super) fn check(&self, missing: &mut Missing) -> Result<()> {
        // The lab makes the API server's certificates with it.
        missing.program("openssl", "openssl");
        self.check_folder(self.folder()?, &PACKAGES, missing)
    }

    pub(super) fn check_node(&self, missing: &mut Missing) -> Result<()> {
        self.check_folder(self.node_folder()?, &NODE_PACKAGES, missing)
    }

    fn check_folder(
        &self,
        folder: PathBuf,
        packages: &'static [Package],
        missing: &mut Missing,
    ) -> Result<()> {
        let names = || packages.iter().flat_map(|package| package.programs).copied();
        let absent: Vec<_> = names().filter(|name| !shell::is_executable(&folder.join(name))).collect();
        if absent.is_empty() {
            return Ok(());
        }
        let (absent, place) = (absent.join(", "), folder.display());
        ensure!(
            self.named.is_none(),
            "{place} has no {absent}. Add what it lacks, or leave out --programs and TIDEGATE_PROGRAMS to \
             have them downloaded"
        );
        ensure!(
            cfg!(target_arch = "x86_64"),
            "the downloads are for x86-64: give --programs a folder with {absent}"
        );

        let server = conda_server()?;
        let fetch = if shell::find("micromamba").is_some() {
            fetch_with_micromamba
        } else {
            ["curl", "unzip", "zstd", "bzip2"].into_iter().for_each(|tool| missing.program(tool, tool));
            fetch_directly
        };
        missing.step(format!("{absent} from conda-forge (150 MB), in {place}"), move || {
            fill_cache(&folder, |scratch| {
                let (prefix, kept) = (scratch.join("prefix"), scratch.join("kept"));
                fetch(packages, &server, &prefix)?;
                fs::create_dir(&kept)?;
                names().try_for_each(|name| fs::rename(prefix.join("bin").join(name), kept.join(name)))?;
                Ok(kept)
            })
        });
        Ok(())
    }
}

/// The one that this machine is set up to use.
fn conda_server() -> Result<String> {
    let of_micromamba = || {
        let settings = shell::command("micromamba").args(["config", "list", "--all", "--json"]).probe()?;
        Some(serde_json::from_str::<Value>(&settings).ok()?["channel_alias"].as_str()?.to_owned())
    };
    env::var("CONDA_CHANNEL_ALIAS").ok().or_else(of_micromamba).context(
        "etcd and the Kubernetes programs come from conda-forge. Install micromamba, or set \
         CONDA_CHANNEL_ALIAS to a server that has that channel, or give --programs a folder with your own",
    )
}

impl Package {
    fn url(&self, server: &str) -> String {
        format!("{}/conda-forge/linux-64/{}", server.trim_end_matches('/'), self.file)
    }
}

/// micromamba knows the user's proxies, credentials and package cache.
fn fetch_with_micromamba(packages: &[Package], server: &str, prefix: &Path) -> Result<()> {
    let urls = packages.iter().map(|package| format!("{}#{}\n", package.url(server), package.sha256));
    let list = prefix.with_extension("txt");
    fs::write(&list, format!("@EXPLICIT\n{}", urls.collect::<String>()))?;
    shell::command("micromamba")
        .args(["create", "--yes", "--prefix"])
        .arg(prefix)
        .arg("--file")
        .arg(list)
        .run()
}

fn fetch_directly(packages: &[Package], server: &str, prefix: &Path) -> Result<()> {
    fs::create_dir(prefix)?;
    let tool = |name: &str| {
        let mut command = shell::command(name);
        command.current_dir(prefix);
        command
    };
    for package in packages {
        let (url, file) = (package.url(server), package.file);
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
