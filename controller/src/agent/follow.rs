//! Shares the programs' verdicts among listeners, who poll. Each poll renews the lease, so the agent keeps
//! nothing for a listener, and one that is slow or dead holds up nobody.

use std::collections::VecDeque;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tidegate_common::Event;

use super::control::Call;
use super::flows::Row;
use tidegate_datapath::bpf::{Counters, Judgement, Outcome, Verdicts, uptime};

/// Verdicts a second, from each CPU and of each outcome.
const RATE: u32 = 1000;
/// How many verdicts wait for a listener that another has overtaken. As many as the ring buffer holds.
const BACKLOG: usize = 4096;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Poll {
    pub outcomes: Vec<Outcome>,
    /// From the last [`News`]. Without it, the listener starts now.
    pub since: Option<Position>,
}

/// How many verdicts have been read from the kernel, and how many were lost there.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Position {
    read: u64,
    lost: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct News {
    pub rows: Vec<Row>,
    pub lost: u64,
    pub position: Position,
}

pub(super) struct Follower(Arc<Mutex<Stream>>);

struct Stream {
    verdicts: Verdicts,
    counters: Counters,
    recent: VecDeque<Judgement>,
    read: u64,
}

impl Follower {
    pub fn open(pin_dir: &Path) -> Result<Self> {
        let (verdicts, counters) = (Verdicts::open(pin_dir)?, Counters::open(pin_dir)?);
        Ok(Self(Arc::new(Mutex::new(Stream { verdicts, counters, recent: VecDeque::new(), read: 0 }))))
    }

    /// On another thread, so that the sync loop goes on.
    pub fn answer(&self, poll: Poll, call: Call) {
        let stream = self.0.clone();
        tokio::task::spawn_blocking(move || {
            let news = stream.lock().unwrap_or_else(PoisonError::into_inner).poll(&poll);
            call.answer(&news.map_err(|error| format!("{error:#}")));
        });
    }
}

impl Stream {
    fn poll(&mut self, Poll { outcomes, since }: &Poll) -> Result<News> {
        for judgement in self.verdicts.drain() {
            if self.recent.len() == BACKLOG {
                self.recent.pop_front();
            }
            self.recent.push_back(judgement);
            self.read += 1;
        }
        let position = Position { read: self.read, lost: self.counters.events(Event::VerdictLost)? };
        outcomes.iter().try_for_each(|&outcome| self.verdicts.renew(outcome, RATE))?;

        // A position from an earlier agent may lie ahead.
        let since = since.unwrap_or(position);
        let unread = position.read.saturating_sub(since.read);
        let kept = self.recent.len().min(unread as usize);
        let boot = Timestamp::now().checked_sub(uptime()?)?;
        let row = |said: &Judgement| Row {
            time: boot.checked_add(said.time).ok().map(|time| format!("{time:.3}")),
            ..Row::new(&said.connection, said.dropped)
        };
        let wanted =
            self.recent.range(self.recent.len() - kept..).filter(|said| outcomes.contains(&said.outcome()));
        let lost = position.lost.saturating_sub(since.lost) + unread - kept as u64;
        Ok(News { rows: wanted.map(row).collect(), lost, position })
    }
}
