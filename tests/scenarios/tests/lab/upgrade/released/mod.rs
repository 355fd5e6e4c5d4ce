//! From the released binary's map layout 1 to layout 2, back, and forward again. `cargo xtask upgrade` runs these.

mod connections;
mod steps;

use std::path::PathBuf;
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use connections::{Busy, CLUSTER, Idle};
use steps::{Layout, Step};
use tidegate_lab::address::Node;
use tidegate_lab::{Agent, Source, Xdp, output_of, tidegate_binary};
use tidegate_scenarios::{Lab, Traffic};

use super::restart;

macro_rules! tests {
    ($($name:ident: $xdp:ident, $story:expr;)*) => {$(
        #[test]
        #[ignore = "it needs the released binary: run `cargo xtask upgrade`"]
        fn $name() -> Result<()> {
            under_traffic(Xdp::$xdp, $story)
        }
    )*};
}

tests! {
    with_no_kill: Native, |it| it.there_and_back(&[]);
    with_no_kill_in_tc: Off, |it| it.there_and_back(&[]);
    killed_with_the_maps_pinned: Native, |it| it.there_and_back(&[Step::MapsPinned]);
    killed_with_some_hooks_swapped: Native, |it| it.there_and_back(&[Step::SomeHooksSwapped]);
    killed_with_all_hooks_swapped: Native, |it| it.there_and_back(&[Step::AllHooksSwapped]);
    killed_while_flows_move: Native, |it| it.there_and_back(&[Step::FlowsMoving]);
    killed_when_done: Native, |it| it.there_and_back(&[Step::Done]);
    killed_at_every_step_in_turn: Off, |it| it.there_and_back(&Step::ALL);
    given_up_before_the_layout_changes: Native, |it| it.give_up();
}

/// Node `a` starts out with the released binary.
fn under_traffic(xdp: Xdp, story: fn(&mut Rollout) -> Result<()>) -> Result<()> {
    let released = env::var_os("TIDEGATE_RELEASED_BIN").context("run this with `cargo xtask upgrade`")?;
    let mut lab = Lab::with_manifests(xdp)?;
    lab.play(CLUSTER)?;
    lab.agents[0].stop()?;
    output_of(&mut lab.agents[0].command("cleanup"))?;
    // Apart from the lab, which the traffic borrows.
    let source = Source::Manifests(lab.cluster.folder().join("manifests"));
    let mut agent = Agent::new(&lab.cluster, Node::A, released.as_ref(), source);
    restart(&mut agent, &[])?;

    let denied = ["stranger -> local:80", "stranger -> near:80", "client -> stranger:80"];
    let traffic = Traffic::start(&lab, &["client -> local:80"], &denied)?;
    let outcome = thread::scope(|scope| {
        let busy = Busy::start(scope, &lab)?;
        let mut rollout = Rollout { lab: &lab, agent, released: released.into(), busy, idle: Vec::new() };
        story(&mut rollout)
    });
    outcome.and(traffic.finish()).with_context(|| lab.agent(Node::A).recent_log())
}

struct Rollout<'a> {
    lab: &'a Lab,
    agent: Agent,
    released: PathBuf,
    busy: Busy,
    idle: Vec<Idle>,
}

impl Rollout<'_> {
    fn there_and_back(&mut self, kills: &[Step]) -> Result<()> {
        let all_along = Idle::open(self.lab)?;
        self.change_layout(Layout::Two, kills).context("upgrading")?;
        self.change_layout(Layout::One, kills).context("going back")?;
        self.run_released().context("with the released binary again")?;
        self.change_layout(Layout::Two, &[]).context("upgrading again")?;
        all_along.check(self.lab).context("idle through all of it")
    }

    /// Until `layout` says 2, the released binary can simply be started again.
    fn give_up(&mut self) -> Result<()> {
        for step in [Step::MapsPinned, Step::SomeHooksSwapped, Step::AllHooksSwapped] {
            self.open_idle()?;
            self.kill_at(Layout::Two, step)?;
            self.run_released().with_context(|| format!("with the released binary, after {step:?}"))?;
        }
        self.change_layout(Layout::Two, &[]).context("upgrading at last")
    }

    fn change_layout(&mut self, layout: Layout, kills: &[Step]) -> Result<()> {
        self.open_idle()?;
        kills.iter().try_for_each(|&step| self.kill_at(layout, step))?;
        // As soon as `layout` says 1, the released binary may start.
        if layout == Layout::One && kills == [Step::Done] {
            return self.check();
        }
        self.agent.binary = tidegate_binary()?;
        restart(&mut self.agent, layout.flags())?;
        ensure!(layout.is_complete(&self.agent.pin_dir), "the agent is ready, and the pins are not");
        self.check()
    }

    fn kill_at(&mut self, layout: Layout, step: Step) -> Result<()> {
        self.agent.binary = tidegate_binary()?;
        steps::run_until(&mut self.agent, layout, step).with_context(|| format!("on the way to {step:?}"))?;
        // That takes seconds, in which the traffic runs on whatever the kill has left.
        self.open_idle().and_then(|()| self.busy.whole_round()).with_context(|| format!("after {step:?}"))
    }

    fn run_released(&mut self) -> Result<()> {
        self.open_idle()?;
        self.agent.binary.clone_from(&self.released);
        restart(&mut self.agent, &[])?;
        self.check()
    }

    fn open_idle(&mut self) -> Result<()> {
        self.idle.push(Idle::open(self.lab)?);
        Ok(())
    }

    fn check(&mut self) -> Result<()> {
        self.busy.whole_round()?;
        let mut idle = self.idle.drain(..).enumerate();
        idle.try_for_each(|(number, idle)| idle.check(self.lab).with_context(|| format!("idle set {number}")))
    }
}
