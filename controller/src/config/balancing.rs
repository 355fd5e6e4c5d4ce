//! The flags for how Services are balanced, and their counterparts among IPVS's schedulers.

use clap::builder::{PossibleValuesParser, TypedValueParser};
use tidegate_core::{Algorithm, Forwarding};

#[derive(Clone, Debug, clap::Args)]
pub struct BalancingOptions {
    /// How to pick a backend, unless a Service's annotation says [default: random, or by --ipvs-scheduler]
    #[arg(long, value_parser = one_of(Algorithm::ALL, Algorithm::as_str))]
    pub algorithm: Option<Algorithm>,

    /// How outside clients reach a backend on another node; dsr keeps their address [default: snat]
    #[arg(long, value_parser = one_of(Forwarding::ALL, Forwarding::as_str))]
    pub forwarding: Option<Forwarding>,
}

fn one_of<T: Copy + Send + Sync>(
    all: &'static [T],
    name: fn(T) -> &'static str,
) -> impl TypedValueParser<Value = T> {
    let find =
        move |text: String| all.iter().copied().find(|&it| name(it) == text).ok_or("it is not in the list");
    PossibleValuesParser::new(all.iter().copied().map(name)).try_map(find)
}

/// kube-proxy gives all backends the same weight, and takes `rr` if it is given no scheduler.
pub fn nearest_to(ipvs_scheduler: &str) -> Option<Algorithm> {
    match ipvs_scheduler {
        "" | "rr" | "wrr" => Some(Algorithm::RoundRobin),
        "lc" | "wlc" | "sed" | "nq" | "twos" => Some(Algorithm::LeastConnection),
        "mh" | "sh" => Some(Algorithm::Maglev),
        _ => None,
    }
}
