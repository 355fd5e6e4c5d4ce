//! `kubectl tidegate` from the tarball, through the real kubelets and containerd.

use std::collections::BTreeSet;
use std::{env, fs};

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tidegate_lab::output_of;

use super::guest::{Place, patiently};
use super::site::Site;
use crate::dist::Packages;
use crate::shell::{self, Run};

pub fn check(site: &Site, packages: &Packages) -> Result<()> {
    let prefix = site.cluster.folder().join("plugin");
    fs::create_dir(&prefix)?;
    let mut tar = shell::command("tar");
    tar.args(["--extract", "--strip-components=1", "--file"])
        .arg(&packages.tarball)
        .current_dir(&prefix)
        .run()?;
    let path =
        env::join_paths([prefix.join("bin")].into_iter().chain(env::split_paths(&shell::search_path())))?;
    let ask = |line: &str| {
        // kubectl takes no flag before a plugin's name.
        let mut kubectl = site.api.netns.command(site.api.programs.join("kubectl"));
        kubectl.env("PATH", &path).env("KUBECONFIG", site.api.admin_kubeconfig()).env("NO_PROXY", "*");
        kubectl.arg("tidegate").args(line.split(' ')).args(["--output=json", "--request-timeout=2m"]);
        anyhow::Ok(serde_json::from_str::<Value>(&output_of(&mut kubectl)?)?)
    };
    let nodes = Place::BOTH.map(Place::name);

    let status = ask("status")?;
    ensure!(nodes.iter().all(|node| status["nodes"][node]["ready"] == true), "{status:#}");
    let doctor = ask("doctor")?;
    ensure!(doctor["answered"] == json!(nodes), "{doctor:#}");
    let waited = ask("wait policy no-strangers --timeout=5m")?;
    ensure!(
        waited["pods"] == json!({&nodes[0]: ["default/web-1"], &nodes[1]: ["default/web-2"]}),
        "{waited:#}"
    );
    patiently(|| {
        let history = ask("flows --since=1h --verdict=deny")?;
        let paths = history["paths"].as_array().into_iter().flatten();
        let clients =
            BTreeSet::from_iter(paths.filter_map(|path| path["client"]["workload"]["name"].as_str()));
        ensure!(clients.contains("stranger") && clients.contains("confined"), "{history:#}");
        Ok(())
    })
}
