//! `cargo xtask publish`: all that the workflow does for a tag, but the upload of its files.

mod krew;
mod sbom;

use std::path::{self, Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use crate::dist::{self, BOTH, Packages, REPOSITORY, VERSION};
use crate::manifests::{CHART, helm};
use crate::setup::{self, Need, Programs};
use crate::shell::{self, Run};

#[derive(clap::Args)]
pub struct Options {
    /// It must be `v` and the version in Cargo.toml
    #[arg(long)]
    tag: String,
    /// Gets `tidegate` and `charts/tidegate`. Log in to it first, as with `docker login`
    #[arg(long, value_name = "HOST/PATH")]
    registry: String,
    /// The project's page. krew downloads from URL/releases/download/TAG [default: in a workflow, its repository]
    #[arg(long, value_name = "URL")]
    homepage: Option<String>,
    /// Speak HTTP to it, and not HTTPS
    #[arg(long)]
    plain_http: bool,
    /// Use the packages that `cargo xtask dist` left in this folder, and build none
    #[arg(long, value_name = "DIR")]
    packages: Option<PathBuf>,
    #[command(flatten)]
    programs: Programs,
}

/// Nothing is pushed before all is built.
pub fn run(Options { tag, registry, homepage, plain_http, packages, programs }: &Options) -> Result<()> {
    ensure!(*tag == format!("v{VERSION}"), "--tag: this commit is v{VERSION}, and not {tag:?}");
    ensure!(!registry.is_empty(), "--registry is empty: in GitHub, set the repository's variable REGISTRY");
    let homepage = homepage.clone().or_else(repository_of_workflow).context("--homepage is missing")?;
    // An owner's name may have capitals, and an image's may not.
    let registry = registry.trim_end_matches('/').to_lowercase();
    setup::ensure(&[Need::Kubernetes(programs), Need::Tools(&[("skopeo", "skopeo")])])?;
    let folder = path::absolute(packages.clone().unwrap_or_else(dist::default_folder))?;
    if packages.is_none() {
        dist::build_release(&BOTH, &folder)?;
    }

    let (image, repository) = (Packages::image_for_both(&folder), format!("{registry}/tidegate"));
    let chart = pack_chart(programs, &repository, &folder)?;
    let bill = folder.join(format!("tidegate-{VERSION}.cdx.json"));
    fs::write(&bill, format!("{:#}\n", sbom::of_binary()?))?;
    let each = BOTH.map(|arch| Packages::within(&folder, arch)).map(|it| [it.tarball, it.deb, it.image]);
    let for_krew = krew::pack(&folder, homepage.trim_end_matches('/'))?;
    dist::write_checksums(
        &folder,
        &[each.as_flattened(), &for_krew, &[image.clone(), chart.clone(), bill]].concat(),
    )?;

    shell::command("skopeo")
        .args(["copy", "--all", &format!("--dest-tls-verify={}", !plain_http)])
        .args([format!("oci-archive:{}", image.display()), format!("docker://{repository}:{VERSION}")])
        .run()?;
    let mut push = helm(programs)?;
    push.arg("push").arg(chart).arg(format!("oci://{registry}/charts"));
    push.args(plain_http.then_some("--plain-http")).run()
}

fn repository_of_workflow() -> Option<String> {
    Some(format!("{}/{}", env::var("GITHUB_SERVER_URL").ok()?, env::var("GITHUB_REPOSITORY").ok()?))
}

/// Its default image is the published one.
fn pack_chart(programs: &Programs, repository: &str, out: &Path) -> Result<PathBuf> {
    let scratch = TempDir::with_prefix("tidegate-chart-")?;
    let copy = scratch.path().join("tidegate");
    shell::command("cp").arg("-R").args([&shell::checkout().join(CHART), &copy]).run()?;
    let values = fs::read_to_string(copy.join("values.yaml"))?;
    let local = format!("  # As `cargo xtask dist` names it.\n  repository: {REPOSITORY}\n");
    ensure!(values.contains(&local), "values.yaml does not name {REPOSITORY} as expected");
    fs::write(copy.join("values.yaml"), values.replace(&local, &format!("  repository: {repository:?}\n")))?;
    helm(programs)?.args(["package", "--version", VERSION]).arg(copy).arg("--destination").arg(out).run()?;
    Ok(out.join(format!("tidegate-{VERSION}.tgz")))
}
