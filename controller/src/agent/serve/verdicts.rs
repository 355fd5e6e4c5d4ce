//! Shares the programs' verdicts among clients, who poll. Each poll renews the lease, so the agent keeps
//! nothing for a client, and one that is slow or dead holds up nobody.

use std::collections::VecDeque;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use jiff::Timestamp;
use tidegate_api::flows::{News, Poll, Position, Row};
use tidegate_api::server::Reply;
use tidegate_common::Event;
use tidegate_core::connection::VerdictEvent;
use tidegate_datapath::bpf::{Counters, Verdicts, uptime};

/// Verdicts a second, from each CPU and of each kind.
const RATE: u32 = 1000;
/// How many verdicts are kept for a client that polls less often than another. As many as the ring buffer holds.
const BACKLOG: usize = 4096;

pub(super) struct VerdictStream(Arc<Mutex<Stream>>);

struct Stream {
    verdicts: Verdicts,
    counters: Counters,
    recent: VecDeque<VerdictEvent>,
    read: u64,
}

impl VerdictStream {
    pub fn open(pin_dir: &Path) -> Result<Self> {
        let (verdicts, counters) = (Verdicts::open(pin_dir)?, Counters::open(pin_dir)?);
        Ok(Self(Arc::new(Mutex::new(Stream { verdicts, counters, recent: VecDeque::new(), read: 0 }))))
    }

    /// On another thread, so that the sync loop goes on.
    pub fn answer(&self, poll: Poll, reply: Reply<Result<News, String>>) {
        let stream = self.0.clone();
        tokio::task::spawn_blocking(move || {
            let news = stream.lock().unwrap_or_else(PoisonError::into_inner).poll(&poll);
            reply.send(&news.map_err(|error| format!("{error:#}")));
        });
    }
}

impl Stream {
    fn poll(&mut self, Poll { outcomes, since }: &Poll) -> Result<News> {
        for event in self.verdicts.drain() {
            if self.recent.len() == BACKLOG {
                self.recent.pop_front();
            }
            self.recent.push_back(event);
            self.read += 1;
        }
        let position = Position { read: self.read, lost: self.counters.events(Event::VerdictLost)? };
        outcomes.iter().try_for_each(|&verdict| self.verdicts.renew(verdict, RATE))?;

        // A position from an earlier agent may lie ahead.
        let since = since.unwrap_or(position);
        let unread = position.read.saturating_sub(since.read);
        let kept = self.recent.len().min(unread as usize);
        let boot = Timestamp::now().checked_sub(uptime()?)?;
        let row = |event: &VerdictEvent| Row {
            time: boot.checked_add(event.time).ok().map(|time| format!("{time:.3}")),
            ..Row::new(&event.connection, event.dropped)
        };
        let wanted =
            self.recent.range(self.recent.len() - kept..).filter(|event| outcomes.contains(&event.verdict()));
        let lost = position.lost.saturating_sub(since.lost) + unread - kept as u64;
        Ok(News { rows: wanted.map(row).collect(), lost, position })
    }
}
