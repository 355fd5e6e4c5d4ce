//! Keeps the node's stack ready for Services: their routes, and the rule that IPsec needs. A thread does the
//! work, since a write waits for the kernel's routing lock, which anything on the node may hold.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;
use std::{iter, mem, thread};

use anyhow::{Context, Result};
use tidegate_core::model::Service;
use tidegate_core::{Backoff, Problems};
use tidegate_datapath::host::{Origin, ServiceRoutes, Target, Topology, untracked};

const BACKOFF: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(30));

/// One message to the thread.
#[derive(Default)]
struct Work {
    added: Vec<Target>,
    removed: Vec<Target>,
    /// With whether programs may hand packets to the stack.
    node: Option<(Origin, bool)>,
    is_check_due: bool,
    /// The thread drops it once it has tried this work.
    waiter: Option<Sender<()>>,
}

pub struct Router {
    work: Work,
    node: Option<(Origin, bool)>,
    sender: Sender<Work>,
}

impl Router {
    pub fn start(problems: Problems) -> Result<Self> {
        let routes = ServiceRoutes::new().context("cannot open a netlink socket")?;
        let (sender, receiver) = mpsc::channel();
        thread::Builder::new().name("router".into()).spawn(move || run(routes, &receiver, &problems))?;
        Ok(Self { work: Work::default(), node: None, sender })
    }

    pub fn note_service(&mut self, old: Option<&Service>, new: Option<&Service>) {
        let [old, new] =
            [old, new].map(|service| Vec::from_iter(service.into_iter().flat_map(Target::all_of)));
        if old != new {
            self.work.removed.extend(old);
            self.work.added.extend(new);
        }
    }

    pub fn note_topology(&mut self, topology: &Topology) {
        let node = Some((topology.origin.clone(), topology.routing.needs_stack()));
        if node != self.node {
            (self.node, self.work.node) = (node.clone(), node);
        }
    }

    pub fn check(&mut self) {
        self.work.is_check_due = true;
        self.send();
    }

    /// The first call removes the routes of every Service that has not been noted.
    pub fn send(&mut self) {
        let Work { added, removed, node, is_check_due, waiter } = &self.work;
        let has_changes = !added.is_empty() || !removed.is_empty() || node.is_some();
        if self.node.is_some() && (has_changes || *is_check_due || waiter.is_some()) {
            // The thread ends only by a panic, which ends the agent.
            let _ = self.sender.send(mem::take(&mut self.work));
        }
    }

    /// Waits until all that was noted has been tried.
    pub fn flush(&mut self) {
        let (waiter, tried) = mpsc::channel();
        self.work.waiter = self.node.is_some().then_some(waiter);
        self.send();
        let _ = tried.recv();
    }
}

fn run(mut routes: ServiceRoutes, receiver: &Receiver<Work>, problems: &Problems) {
    let (mut needs_rule, mut has_rule, mut pause) = (false, false, None::<Duration>);
    let mut backoff = BACKOFF;
    loop {
        let first = match receiver.recv_timeout(pause.unwrap_or(Duration::MAX)) {
            Ok(work) => work,
            Err(RecvTimeoutError::Timeout) => Work::default(),
            Err(RecvTimeoutError::Disconnected) => return,
        };
        let mut waiters = Vec::new();
        for Work { added, removed, node, is_check_due, waiter } in
            iter::once(first).chain(receiver.try_iter())
        {
            waiters.extend(waiter);
            added.into_iter().for_each(|target| routes.add(target));
            removed.into_iter().for_each(|target| routes.remove(target));
            if let Some((origin, needs_stack)) = node {
                routes.set_origin(origin);
                needs_rule = needs_stack;
            }
            if is_check_due {
                routes.doubt();
                has_rule = false;
            }
        }
        let mut failures = Vec::new();
        if needs_rule && !has_rule {
            let outcome = untracked::ensure_rule().map_err(|error| {
                format!(
                    "cannot add the nftables table `inet tidegate` ({error}): a firewall that drops invalid packets \
                     will cut the connections that take the stack for IPsec or a routing rule"
                )
            });
            has_rule = outcome.is_ok();
            failures.extend(outcome.err());
        }
        failures.extend(routes.write().err().map(|error| {
            format!("cannot route Service addresses to lo ({error}): the node's own connections need a live next hop")
        }));
        if failures.is_empty() {
            backoff.reset();
        }
        pause = (!failures.is_empty()).then(|| backoff.advance());
        problems.set("routes", failures.into_iter().chain(routes.shortfall()));
    }
}
