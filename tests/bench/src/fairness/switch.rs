//! Times a change, from the server to the packets.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::Value;
use tidegate_lab::{Connection, Outcome, TIMEOUT};

use super::server::Server;

const SAMPLES: usize = 100;
const BETWEEN_PROBES: Duration = Duration::from_micros(100);
/// A revocation can catch an answer on its way.
const LOST: Duration = Duration::from_millis(1);

/// Two versions of an object, and what a flow meets under each: a server's name, or a refusal.
pub struct Switch {
    pub name: &'static str,
    pub flow: Connection,
    pub versions: [(Value, Option<&'static str>); 2],
}

impl Switch {
    /// Milliseconds from sending the second version until the flow shows it. The next of `ahead` is sent just
    /// before it.
    pub fn time(&self, server: &Server, ahead: &[Value]) -> Result<Vec<f64>> {
        let mut ahead = ahead.iter().rev().cycle();
        let sample = |_| {
            server.send(&self.versions[0].0)?;
            self.await_version(0)?;
            // Otherwise each sample would begin just as a sync ends.
            thread::sleep(Duration::from_micros(fastrand::u64(5_000..15_000)));
            // A late answer must not count for a later probe.
            while self.flow.listen(BETWEEN_PROBES)? != Outcome::Silence {}
            self.await_version(0)?;
            ahead.next().map(|object| server.send(object)).transpose()?;
            let start = Instant::now();
            server.send(&self.versions[1].0)?;
            self.await_version(1)?;
            Ok(start.elapsed().as_secs_f64() * 1e3)
        };
        (0..SAMPLES).map(sample).collect()
    }

    fn await_version(&self, version: usize) -> Result<()> {
        let (wanted, start) = (self.versions[version].1, Instant::now());
        loop {
            match self.flow.ask(LOST)? {
                Outcome::Answered(answer) if Some(answer.server.as_str()) == wanted => return Ok(()),
                Outcome::Refused if wanted.is_none() => return Ok(()),
                other => ensure!(start.elapsed() < TIMEOUT, "{}: still {other:?}", self.name),
            }
            thread::sleep(BETWEEN_PROBES);
        }
    }
}
