//! Mixed real sockets through Tidegate and through kube-proxy at once. docs/reliability.md has the method.

mod cases;
mod clock;
mod counters;
mod dialer;
mod flow;
mod generator;
mod load;
mod report;
mod sides;
mod tally;

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tidegate_lab::address::Node;

pub use self::cases::{Case, Plan};
use self::counters::Counters;
use self::generator::Generator;
pub use self::report::Report;
use self::sides::Sides;

/// Gauges are read this often.
const SCRAPE_PERIOD: Duration = Duration::from_secs(10);
const FEWEST_FILES: u64 = 16_384;
/// For the labs themselves.
const SPARE_FILES: u64 = 1024;

impl Plan {
    /// An error means that the soak could not run. [`Report::judge`] says whether it passed.
    pub fn run(self) -> Result<Report> {
        let files = rlimit::increase_nofile_limit(4 * FEWEST_FILES)?;
        ensure!(
            files >= FEWEST_FILES,
            "the soak needs {FEWEST_FILES} open files, and `ulimit -Hn` allows {files}"
        );
        let files_of_a_side = usize::try_from((files - SPARE_FILES) / 2)?;

        let sides = Sides::new(&self)?;
        let mut counters = [Counters::default(), Counters::default()];
        let mut scrape = || {
            Node::ALL.into_iter().zip(&mut counters).try_for_each(|(node, counters)| {
                let agent = &sides.agents[node as usize];
                counters.read_agent(agent).with_context(|| agent.recent_log())?;
                counters.read_netfilter(sides.kube_proxy.cluster.node(node))
            })
        };
        let [ours, theirs] = thread::scope(|scope| {
            let (running, all_ended) = mpsc::channel::<()>();
            let generators = [&sides.tidegate, &sides.kube_proxy].map(|side| {
                let (running, phases) = (running.clone(), &self.phases);
                scope.spawn(move || {
                    let _running = running;
                    Generator::new(side, files_of_a_side)?.run(phases)
                })
            });
            drop(running);
            while all_ended.recv_timeout(SCRAPE_PERIOD) == Err(RecvTimeoutError::Timeout) {
                scrape()?;
            }
            scrape()?;
            anyhow::Ok(generators.map(|thread| thread.join().expect("a generator does not panic")))
        })?;
        let outcomes = [ours.context("with Tidegate")?, theirs.context("with kube-proxy")?];
        Ok(Report { plan: self, outcomes, counters })
    }
}
