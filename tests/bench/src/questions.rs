//! What `explain` and `plan` add to the agent's memory.

use std::fs;
use std::time::Instant;

use anyhow::Result;
use serde::Serialize;
use serde_json::json;
use tidegate_lab::address::Node;
use tidegate_lab::objects::{self, manifest};
use tidegate_lab::{Agent, Cluster, Source, Xdp, output_of, tidegate_binary};

use crate::objects::Service;
use crate::process::Process;
use crate::report::{table, verdict};

const MOST_GROWTH: f64 = 1.05;

#[derive(Serialize)]
pub struct Cost {
    question: &'static str,
    seconds: f64,
    before_mib: f64,
    peak_mib: f64,
    after_mib: f64,
}

pub fn measure(services: u32) -> Result<Vec<Cost>> {
    progress!("Asking an agent with {services} Services and their pods");
    let cluster = Cluster::new(Xdp::Off)?;
    let file = |name: &str| cluster.folder().join(name);
    fs::create_dir(file("manifests"))?;
    // Several files, since one may be only so large.
    for (number, part) in Vec::from_iter(Service::first(services)).chunks(5000).enumerate() {
        let objects = part.iter().flat_map(|service| service.pod_objects().chain(service.objects()));
        fs::write(file(&format!("manifests/{number}.yaml")), manifest(objects))?;
    }
    fs::write(file("slice.yaml"), manifest([Service(0).slice_with_spare(0)]))?;
    let policy =
        objects::policy("new", json!({"ingress": [{"from": [{"podSelector": objects::app("service-0")}]}]}));
    fs::write(file("policy.yaml"), manifest([policy]))?;

    let mut agent = Agent::new(&cluster, Node::A, &tidegate_binary()?, Source::Manifests(file("manifests")));
    // A background check holds a copy of the tables for a moment.
    agent.flags.push("--check-period=1h".into());
    agent.start()?;
    agent.wait_ready()?;
    let process = Process(agent.process_id()?);
    let questions = [
        ("`explain` to a Service", "explain", "--from=192.0.2.7 --to=default/service/service-0 --port=80"),
        ("`plan` of an endpoint change", "plan", "--filename=slice.yaml"),
        ("`plan` of a new policy", "plan", "--filename=policy.yaml"),
    ];
    let ask = |(question, subcommand, arguments): (_, _, &str)| {
        process.wait_until_quiet()?;
        process.reset_peak()?;
        let (before_mib, started) = (process.resident_mib()?, Instant::now());
        output_of(agent.command(subcommand).args(arguments.split(' ')).current_dir(cluster.folder()))?;
        let seconds = started.elapsed().as_secs_f64();
        process.wait_until_quiet()?;
        Ok(Cost {
            question,
            seconds,
            before_mib,
            peak_mib: process.peak_mib()?,
            after_mib: process.resident_mib()?,
        })
    };
    questions.into_iter().map(ask).collect()
}

pub fn show(costs: &[Cost]) -> String {
    let row = |&Cost { question, seconds, before_mib, peak_mib, after_mib }: &Cost| {
        let [before, peak, after] = [before_mib, peak_mib, after_mib].map(|mib| format!("{mib:.0}"));
        let target =
            verdict(format!("peak at most {MOST_GROWTH} times"), peak_mib <= MOST_GROWTH * before_mib);
        [question.into(), format!("{seconds:.2}"), before, peak, after, target]
    };
    table(["Question", "Time, s", "Before, MiB", "Peak, MiB", "After, MiB", "Target"], costs.iter().map(row))
}
