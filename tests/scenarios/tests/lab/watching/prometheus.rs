//! A real Prometheus on node `a`, which scrapes both agents under the labels that the ServiceMonitor gives.

use std::fs;
use std::sync::Arc;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tidegate_lab::address::Node;
use tidegate_lab::{Daemon, Netns, eventually, http_get};
use tidegate_scenarios::Lab;

const PORT: u16 = 9090;

pub struct Prometheus {
    netns: Arc<Netns>,
    _process: Daemon,
}

impl Prometheus {
    /// Returns once it has a sample of each.
    pub fn scraping(lab: &Lab) -> Result<Self> {
        let (folder, netns) = (lab.cluster.folder(), lab.cluster.node(Node::A).netns.clone());
        let target = |node: Node| json!({"targets": [format!("{}:10249", node.address())], "labels": {"instance": node.name()}});
        let job =
            json!({"job_name": "tidegate", "scrape_interval": "1s", "static_configs": Node::ALL.map(target)});
        fs::write(folder.join("prometheus.yml"), json!({"scrape_configs": [job]}).to_string())?;
        let mut command = netns.command(super::installed("prometheus")?);
        command.args(["--config.file=prometheus.yml", "--storage.tsdb.path=samples"]).current_dir(folder);
        command.arg(format!("--web.listen-address=127.0.0.1:{PORT}"));
        let mut process = Daemon::start(command, &folder.join("prometheus.log"))?;
        process.wait_until(|| http_get(&netns, PORT, "/-/ready").map(drop))?;
        let prometheus = Self { netns, _process: process };
        eventually(|| {
            ensure!(prometheus.values("up")? == [1.0, 1.0], "the agents are not being scraped");
            Ok(())
        })?;
        Ok(prometheus)
    }

    /// One for each series that has a number.
    pub fn values(&self, query: &str) -> Result<Vec<f64>> {
        let series = self.series(query)?;
        let values = series.iter().filter_map(|series| series["value"][1].as_str()?.parse().ok());
        Ok(values.filter(|value: &f64| value.is_finite()).collect())
    }

    pub fn series(&self, query: &str) -> Result<Vec<Value>> {
        let escaped: String = query.bytes().map(|byte| format!("%{byte:02x}")).collect();
        let (status, body) = http_get(&self.netns, PORT, &format!("/api/v1/query?query={escaped}"))?;
        ensure!(status == 200, "{query}: {body}");
        Ok(serde_json::from_value(serde_json::from_str::<Value>(&body)?["data"]["result"].take())?)
    }
}
