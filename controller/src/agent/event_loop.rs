//! The agent's loop: it syncs if anything is due, and then waits for the next thing to happen.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tidegate_api::command::Call;
use tidegate_api::server::Listener;
use tidegate_core::Backoff;
use tokio::time::{Instant, MissedTickBehavior, interval_at, sleep_until};

use super::engine_reader::Reads;
use super::inbox::Inbox;
use super::serve::Handlers;
use super::sync::Syncer;

const BACKOFF: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(10));

pub async fn run(
    mut syncer: Syncer<'_>,
    inbox: Arc<Inbox>,
    mut control: Listener<Call>,
    mut reads: Reads,
) -> Result<()> {
    let handlers = Handlers::open(&syncer.options.folders.pin_dir, reads.reader())?;
    let (mut retry_at, mut backoff) = (None, BACKOFF);
    let period = syncer.options.proxy.sync_period;
    let mut periodic = interval_at(Instant::now() + period, period);
    periodic.set_missed_tick_behavior(MissedTickBehavior::Delay);
    // A standby that takes over has the whole cluster already, and no request may find it without.
    if inbox.has_listed() {
        syncer.index.take(inbox.next(false).await);
    }
    loop {
        syncer.shared.health.loop_turned();
        if syncer.is_due() {
            syncer.reconcile()?;
        }
        let (is_running, has_listed) = (syncer.writer.is_running(), syncer.index.has_listed());
        if syncer.is_complete() {
            (retry_at, backoff) = (None, BACKOFF);
        } else if !is_running {
            retry_at.get_or_insert(Instant::now() + backoff.delay());
        }
        tokio::select! {
            // The next part of the sync follows once every other branch has been polled.
            () = tokio::task::yield_now(), if is_running => {}
            turn = inbox.next(is_running) => syncer.index.take(turn),
            () = syncer.devices.changed() => {}
            () = sleep_until(retry_at.unwrap_or_else(Instant::now)), if retry_at.is_some() => {
                retry_at = None;
                backoff.advance();
                syncer.retry();
            }
            _ = periodic.tick(), if !is_running => syncer.sync_periodically(),
            reading = syncer.writer.next_drift_check(syncer.index.engine()), if has_listed => syncer.repair(reading),
            () = syncer.enforcement.next() => syncer.check_enforcement(),
            read = reads.next() => read(syncer.index.engine()),
            call = control.next() => handlers.answer(call, &mut syncer),
        }
    }
}
