//! `cargo xtask publish`, to a real registry.

use std::net::TcpStream;
use std::path::PathBuf;
use std::{env, fs};

use anyhow::{Context, Result};
use serde_json::Value;
use tempfile::TempDir;
use tidegate_lab::{Daemon, Netns, output_of};

use super::VERSION;

const REGISTRY: &str = "127.0.0.1:5000";

#[test]
#[ignore = "`cargo xtask dist --check` builds for both processors, and installs a registry"]
fn the_registry_gets_the_image_and_a_chart_that_names_it() -> Result<()> {
    let (netns, folder) = (Netns::new()?, TempDir::new()?);
    let variable = |name| env::var_os(name).map(PathBuf::from).with_context(|| format!("{name} is not set"));
    let run = |program: PathBuf, line: String| {
        output_of(netns.command(program).args(line.split(' ')).current_dir(&folder))
    };
    let settings = format!("version: 0.1\nstorage: {{inmemory: {{}}}}\nhttp: {{addr: '{REGISTRY}'}}");
    fs::write(folder.path().join("registry.yaml"), settings)?;
    let mut registry = netns.command("docker-registry");
    registry.args(["serve", "registry.yaml"]).current_dir(&folder);
    let mut registry = Daemon::start(registry, &folder.path().join("log"))?;
    registry.wait_until(|| Ok(netns.run(|| TcpStream::connect(REGISTRY)).map(drop)?))?;
    output_of(netns.command("cp").arg("-R").arg(variable("TIDEGATE_DIST")?).arg(folder.path().join("dist")))?;

    let publish = |tag: &str| {
        let line = format!("publish --tag={tag} --registry={REGISTRY}/Team --plain-http --packages=dist");
        run(env!("CARGO_BIN_EXE_xtask").into(), line + " --homepage=https://example.org/tidegate")
    };
    assert!(publish("v9.9.9").is_err_and(|error| error.to_string().contains(&format!("v{VERSION}"))));
    publish(&format!("v{VERSION}"))?;

    let image = format!("{REGISTRY}/team/tidegate:{VERSION}");
    let index = run("skopeo".into(), format!("inspect --raw --tls-verify=false docker://{image}"))?;
    let index: Value = serde_json::from_str(&index)?;
    assert_eq!([0, 1].map(|at| &index["manifests"][at]["platform"]["architecture"]), ["amd64", "arm64"]);
    let chart = format!("template --plain-http --version={VERSION} oci://{REGISTRY}/team/charts/tidegate");
    assert!(
        run(variable("TIDEGATE_PROGRAMS")?.join("helm"), chart)?.contains(&format!("image: \"{image}\""))
    );

    let checked = output_of(
        netns.command("sha256sum").args(["--check", "SHA256SUMS"]).current_dir(folder.path().join("dist")),
    )?;
    assert_eq!(checked.lines().count(), fs::read_dir(folder.path().join("dist"))?.count() - 1);
    let bill = fs::read_to_string(folder.path().join(format!("dist/tidegate-{VERSION}.cdx.json")))?;
    assert!(["aya@", "aya-ebpf@", "rustls@"].iter().all(|it| bill.contains(&format!("pkg:cargo/{it}"))));
    assert!(!bill.contains("tidegate-lab") && !bill.contains("etherparse"));
    Ok(())
}
