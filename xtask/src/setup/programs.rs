//! etcd and the Kubernetes programs: conda-forge's static builds, pinned by hash.

use std::path::{self, PathBuf};

use anyhow::{Result, ensure};

use super::conda::{self, Package};
use super::{Missing, cache};

const VERSIONS: &str = "kubernetes-1.34.3-etcd-3.4.16";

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

/// What only a real cluster needs.
const NODE_PACKAGES: [Package; 3] = [
    Package {
        file: "coredns-1.8.4-ha8f183a_0.tar.bz2",
        sha256: "c08a38880c25d4e5ac2be81f308530d3be55a25b7ee6cbeea67552a449273c7e",
        programs: &["coredns"],
    },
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

    /// The one with kubelet, kube-scheduler and CoreDNS.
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
        let absent = conda::absent(&folder, packages);
        ensure!(
            absent.is_empty() || self.named.is_none(),
            "{} has no {absent}. Add what it lacks, or leave out --programs and TIDEGATE_PROGRAMS to \
             have them downloaded",
            folder.display()
        );
        conda::check(folder, packages, missing)
    }
}
