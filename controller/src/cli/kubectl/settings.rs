//! The flags of every command: which cluster, which nodes and which namespaces.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use crate::config::parse_duration;

const A_YEAR: Duration = Duration::from_secs(365 * 86_400);

#[derive(clap::Args)]
#[command(next_help_heading = "Where to ask")]
pub(super) struct Settings {
    /// The kubeconfig [default: $KUBECONFIG, or ~/.kube/config]
    #[arg(long, global = true, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context [default: the current one]
    #[arg(long, global = true, value_name = "NAME")]
    pub context: Option<String>,
    /// The namespace; repeatable [default: the context's]
    #[arg(short, long, global = true, value_name = "NS", value_delimiter = ',', value_parser = parse_name)]
    pub namespace: Vec<String>,
    /// Every namespace, whatever --namespace says
    #[arg(short = 'A', long, global = true)]
    pub all_namespaces: bool,
    /// Ask only this node; repeatable [default: all]
    #[arg(long = "node", global = true, value_name = "NAME", value_delimiter = ',')]
    pub nodes: Vec<String>,
    /// Look for the agents' pods only here [default: in every namespace]
    #[arg(long, global = true, value_name = "NS", value_parser = parse_name)]
    pub agent_namespace: Option<String>,
    /// The labels of the agents' pods
    #[arg(long, global = true, value_name = "LABELS", default_value = "app.kubernetes.io/name=tidegate")]
    pub agent_selector: String,
    /// How many nodes to ask at once
    #[arg(long, global = true, value_name = "NODES", default_value = "32")]
    pub concurrency: NonZeroUsize,
    /// How long to wait for each node, and for each read from the API server. 0 is no limit
    #[arg(long, global = true, value_name = "DURATION", default_value = "30s", value_parser = parse_timeout)]
    pub request_timeout: Duration,
}

/// As kubectl's flag, for which a bare number is seconds.
pub(super) fn parse_timeout(text: &str) -> Result<Duration, String> {
    let timeout = match text.parse() {
        Ok(seconds) => Duration::from_secs(seconds),
        Err(_) if text == "0s" => Duration::ZERO,
        Err(_) => parse_duration(text).map_err(|error| error.to_string())?,
    };
    Ok(if timeout.is_zero() { A_YEAR } else { timeout.min(A_YEAR) })
}

/// It becomes part of a URL's path.
pub(super) fn parse_name(text: &str) -> Result<String, &'static str> {
    let is_name = text.starts_with(|it: char| it.is_ascii_alphanumeric())
        && text.chars().all(|it| it.is_ascii_alphanumeric() || "-.".contains(it));
    is_name.then(|| text.into()).ok_or("expected a name of letters, digits, dashes and dots")
}
