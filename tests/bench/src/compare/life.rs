//! What a dataplane's process costs: its start, its memory, its CPU time and its load on the API server.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tidegate_lab::address::Node;

use super::figures::Load;
use super::{Dataplane, Figures, Lab, Limit, Pace, Rival, Row, Samples, change};
use crate::agent::{Start, check_backends, kernel_maps_mib};
use crate::objects::Service;
use crate::spread::Spread;

const ROUNDS: usize = 4;
const ROUNDS_WITH_CHURN: usize = 3;
/// A side whose start takes longer sits out all rounds but the first.
const SLOW_START_SECONDS: f64 = 20.0;
const CHANGES_A_SECOND: u32 = 100;
const CHURN: Duration = Duration::from_secs(15);
/// It holds one background check of Tidegate's, and two periodic syncs of each side.
const IDLE: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Lives {
    seconds: Samples,
    start_megabytes: Samples,
    peak_mib: Samples,
    child_peak_mib: Samples,
    busy_percent: Samples,
    changes_a_second: Samples,
    change_bytes: Samples,
    start_requests: f64,
    /// How many endpoints have been replaced.
    replaced: u32,
}

impl Lives {
    /// Each side starts, meets churn and stops, alone and with its default settings. The first round is on node B,
    /// and leaves it programmed.
    pub fn take_turns(&mut self, lab: &mut Lab, rounds_are_wanted: bool, with_churn: bool) -> Result<()> {
        for round in 0..if rounds_are_wanted { ROUNDS } else { 1 } {
            for turn in lab.turns(round) {
                let dataplane = lab.sides[turn].dataplane;
                if self.seconds.of(dataplane).iter().any(|&seconds| seconds > SLOW_START_SECONDS) {
                    continue;
                }
                self.start(lab, turn, if round == 0 { Node::B } else { Node::A }, Pace::Default)?;
                if with_churn && round < ROUNDS_WITH_CHURN {
                    self.churn(lab, turn).context(dataplane.name())?;
                }
                self.note_memory(lab, turn)?;
                lab.sides[turn].stop()?;
            }
        }
        Ok(())
    }

    /// Leaves every dataplane on node A, paused. The slowest goes first, so that none is paused for long.
    pub fn start_all(&mut self, lab: &mut Lab) -> Result<()> {
        for turn in lab.turns(0).into_iter().rev() {
            self.start(lab, turn, Node::A, Pace::Eager)?;
            lab.sides[turn].pause()?;
        }
        Ok(())
    }

    fn start(&mut self, lab: &mut Lab, turn: usize, node: Node, pace: Pace) -> Result<()> {
        let side = &mut lab.sides[turn];
        progress!("Starting {} on {} Services", side.dataplane.name(), lab.services);
        let (bytes, requests) = (side.bytes_from_server()?, lab.server.requests()?);
        self.seconds.add(side.dataplane, side.start(node, pace).context(side.dataplane.name())?);
        self.start_megabytes.add(side.dataplane, (side.bytes_from_server()? - bytes) / 1e6);
        if let Some(agent) = side.agent() {
            self.start_requests = (lab.server.requests()? - requests) as f64;
            check_backends(agent, lab.services)?;
        }
        Ok(())
    }

    /// Replaces one endpoint at a time, each of a random Service.
    fn churn(&mut self, lab: &mut Lab, turn: usize) -> Result<()> {
        progress!("Changing {CHANGES_A_SECOND} endpoints a second");
        let side = &mut lab.sides[turn];
        let (process, dataplane, first) = (side.process()?, side.dataplane, self.replaced);
        let (started, cpu, bytes) = (Instant::now(), process.cpu_time()?, side.bytes_from_server()?);
        while started.elapsed() < CHURN {
            lab.server.replace(&Service(fastrand::u32(..lab.services)).slice_with_spare(self.replaced))?;
            self.replaced += 1;
            if self.replaced.is_multiple_of(5) {
                side.note_children()?;
            }
            let due = Duration::from_secs(1) * (self.replaced - first) / CHANGES_A_SECOND;
            thread::sleep(due.saturating_sub(started.elapsed()));
        }
        let (changes, seconds) = (f64::from(self.replaced - first), started.elapsed().as_secs_f64());
        self.busy_percent.add(dataplane, (process.cpu_time()? - cpu).as_secs_f64() / seconds * 100.0);
        self.changes_a_second.add(dataplane, changes / seconds);
        self.change_bytes.add(dataplane, (side.bytes_from_server()? - bytes) / changes);
        // Slices come in order, so a side that shows this change has read all the others.
        change::switch(lab, turn)?;
        process.wait_until_quiet()
    }

    /// All sides rest at the same time.
    pub fn idle(&mut self, lab: &mut Lab, figures: &mut Figures) -> Result<()> {
        progress!("Leaving every side alone for {IDLE:?}");
        let sides = &lab.sides[1..];
        sides.iter().try_for_each(|side| side.resume())?;
        let cpu_times = || sides.iter().map(|side| side.process()?.cpu_time()).collect::<Result<Vec<_>>>();
        let load = || anyhow::Ok([lab.server.requests()? as f64, lab.tidegate().bytes_from_server()?]);
        let (cpu_before, load_before) = (cpu_times()?, load()?);
        thread::sleep(IDLE);
        let (cpu_after, load_after) = (cpu_times()?, load()?);
        sides.iter().try_for_each(|side| side.pause())?;

        let mut percent = Samples::default();
        for ((side, before), after) in sides.iter().zip(cpu_before).zip(cpu_after) {
            percent.add(side.dataplane, (after - before).div_duration_f64(IDLE) * 100.0);
        }
        let busy = Row::new(
            format!("CPU while {CHANGES_A_SECOND} endpoints a second change, % of a core"),
            &self.busy_percent,
        );
        figures.add(busy.target(Rival::KubeProxy, Limit::AtMost(0.05)));
        figures.add(Row::new("Changes that the server took in a second", &self.changes_a_second));
        let no_more = |row: Row| row.target(Rival::KubeProxy, Limit::AtMost(1.0));
        figures.add(no_more(Row::new("CPU when idle, % of a core", &percent)));
        figures.add(no_more(Row::new("Bytes from the server for a change", &self.change_bytes)));

        let ours = |samples: &Samples| samples.spreads()[&Dataplane::Tidegate].median;
        let [requests, bytes] =
            [0, 1].map(|figure| (load_after[figure] - load_before[figure]) / IDLE.as_secs_f64());
        ensure!(requests > 0.0, "the server counted none of the agent's requests");
        figures.api_load = vec![
            Load {
                activity: "a start",
                requests: self.start_requests,
                bytes: ours(&self.start_megabytes) * 1e6,
            },
            Load { activity: "an idle second", requests, bytes },
            Load { activity: "an endpoint change", requests: 0.0, bytes: ours(&self.change_bytes) },
        ];
        Ok(())
    }

    fn note_memory(&mut self, lab: &Lab, turn: usize) -> Result<()> {
        let side = &lab.sides[turn];
        self.peak_mib.add(side.dataplane, side.process()?.peak_mib()?);
        if side.agent().is_none() {
            self.child_peak_mib.add(side.dataplane, side.child_peak_mib);
        }
        Ok(())
    }

    /// Once [`Self::start_all`] has run.
    pub fn conclude(mut self, lab: &Lab, figures: &mut Figures) -> Result<Start> {
        lab.turns(0).into_iter().try_for_each(|turn| self.note_memory(lab, turn))?;
        let kernel_maps_mib = kernel_maps_mib(lab.tidegate().agent().context("the agent is not running")?)?;
        let (mut highest, mut beside) = (Samples::default(), Samples::default());
        for side in &lab.sides[1..] {
            let highest_of = |samples: &Samples| samples.of(side.dataplane).iter().copied().reduce(f64::max);
            highest.add(side.dataplane, highest_of(&self.peak_mib).unwrap_or_default());
            beside.add(side.dataplane, highest_of(&self.child_peak_mib).unwrap_or(kernel_maps_mib));
        }
        let at_most = |share, row: Row| row.target(Rival::KubeProxy, Limit::AtMost(share));
        figures.add(at_most(0.1, Row::new("Start to first full sync, s", &self.seconds)));
        figures.add(Row::new("From the server for a start, MB", &self.start_megabytes));
        figures.add(at_most(0.2, Row::new("Peak memory of the process, MiB", &highest)));
        figures.add(Row::new("Beside it: Tidegate's maps, kube-proxy's largest child, MiB", &beside));
        Ok(Start {
            source: "an API server",
            seconds_to_ready: Spread::of(self.seconds.of(Dataplane::Tidegate).iter().copied()),
            peak_mib: highest.of(Dataplane::Tidegate)[0],
            kernel_maps_mib,
        })
    }
}
