//! Tries cases, many at a time.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{LazyLock, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use tidegate_lab::address::in_family;
use tidegate_lab::{Connection, Outcome, SILENCE, TIMEOUT, Transport, eventually};

use crate::case::{Case, Exchange, Frontend};
use crate::lab::Lab;
use crate::report::Failure;
use crate::rule::Required;

/// Fewer than a server's backlog or a neighbour's queue holds, so that no packet is lost to the crowd.
const AT_ONCE: usize = 64;
/// An emulated processor would keep a longer queue waiting past its timeouts.
const AT_ONCE_IN_GUEST: usize = 16;

static BULK: LazyLock<Vec<u8>> =
    LazyLock::new(|| std::iter::repeat_with(|| fastrand::u8(..)).take(200_000).collect());

impl Lab<'_> {
    /// Returns the source that each backend saw, or what went wrong. A datagram is sent only once.
    pub fn require(&self, required: &[Required]) -> Vec<Result<IpAddr, Failure>> {
        // After one timeout the test has failed, and the rest need not take as long.
        let has_timed_out = AtomicBool::new(false);
        self.in_parallel(required, |&Required { case, source }| {
            let (start, is_hurried) = (Instant::now(), has_timed_out.load(Ordering::Relaxed));
            let seen = self.ask(&case, if is_hurried { self.silence() * 2 } else { TIMEOUT });
            has_timed_out.fetch_or(start.elapsed() >= TIMEOUT, Ordering::Relaxed);
            match (seen, source) {
                (Err(error), _) => Err(Failure { case, what: error.to_string() }),
                (Ok(seen), Some(source)) if seen != source => {
                    Err(Failure { case, what: format!("the backend saw {seen}, not {source}") })
                }
                (Ok(seen), _) => Ok(seen),
            }
        })
    }

    /// For cases that may be silent. Returns the source that each backend saw, if it answered soon.
    pub fn sample(&self, cases: &[Case]) -> Vec<Option<IpAddr>> {
        self.in_parallel(cases, |case| self.ask(case, self.silence()).ok())
    }

    /// New links take a moment to carry packets. Afterwards the nodes know no neighbour again.
    pub fn wait_for_links(&self, required: &[Required]) -> Result<()> {
        let is_plain = |case: &Case| case.frontend == Frontend::Direct && case.exchange == Exchange::Udp;
        let mut silent: Vec<_> = required.iter().map(|it| it.case).filter(is_plain).collect();
        eventually(|| {
            let mut answers = self.sample(&silent).into_iter();
            silent.retain(|_| answers.next().flatten().is_none());
            let names: Vec<_> = silent.iter().map(|case| case.words().join(" ")).collect();
            ensure!(names.is_empty(), "the layout itself loses these:\n{}", names.join("\n"));
            Ok(())
        })?;
        ["node-a", "node-b"].iter().try_for_each(|node| self.netns(node)?.ip("neighbour flush all").map(drop))
    }

    fn silence(&self) -> Duration {
        if self.layout.guest { 4 * SILENCE } else { SILENCE }
    }

    fn ask(&self, case: &Case, wait: Duration) -> Result<IpAddr> {
        let transport = if case.exchange == Exchange::Udp { Transport::Udp } else { Transport::Tcp };
        // The kernel chooses the source, as it does for most programs.
        let any = if case.target.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { IpAddr::from([0; 16]) };
        let source =
            if case.client.node().is_some() { any } else { in_family(case.family, case.client.address) };
        let connection =
            self.netns(case.client.name)?.run(|| Connection::new(transport, source, None, case.target))?;
        let answer = match connection.ask(wait)? {
            Outcome::Answered(answer) => answer,
            other => return Err(anyhow!("{other:?}")),
        };
        ensure!(answer.server == case.service.backend.name, "answered by {}", answer.server);
        if case.exchange == Exchange::Bulk {
            let echoed = connection.echo(&BULK).map_err(|error| anyhow!("the transfer failed: {error:#}"))?;
            ensure!(echoed == *BULK, "the data changed on its way");
        }
        Ok(answer.peer.ip())
    }

    fn in_parallel<T: Sync, R: Send + Sync>(&self, items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
        let (next, results) = (AtomicUsize::new(0), Vec::from_iter(items.iter().map(|_| OnceLock::new())));
        let workers = if self.layout.guest { AT_ONCE_IN_GUEST } else { AT_ONCE };
        thread::scope(|scope| {
            for _ in 0..workers.min(items.len()) {
                scope.spawn(|| {
                    let indices = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
                    for index in indices.take_while(|&index| index < items.len()) {
                        results[index].get_or_init(|| work(&items[index]));
                    }
                });
            }
        });
        results.into_iter().map(|result| result.into_inner().expect("each item was taken")).collect()
    }
}
