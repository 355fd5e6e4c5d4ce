//! Clears out the flow table in the background, and shows what it holds.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tidegate_common::{Flow, SetId};
use tidegate_core::model::Protocol;

use super::control::{self, Request};
use super::names::{BATCH, Thing};
use crate::http::Metrics;
use tidegate_datapath::bpf::FlowTable;

const LONGEST_PERIOD: Duration = Duration::from_secs(30);

pub async fn keep_sweeping(
    table: FlowTable,
    state_dir: PathBuf,
    period: Duration,
    metrics: Arc<Metrics>,
) -> Result<()> {
    let sweep = Arc::new(move || sweep(&table, &state_dir, &metrics));
    loop {
        let sweep = sweep.clone();
        if let Err(error) = tokio::task::spawn_blocking(move || sweep()).await? {
            tracing::warn!("cannot sweep the flow table: {error:#}");
        }
        tokio::time::sleep(period.min(LONGEST_PERIOD)).await;
    }
}

fn sweep(table: &FlowTable, state_dir: &Path, metrics: &Metrics) -> Result<()> {
    let mut by_frontend = HashMap::<_, i64>::new();
    metrics.fill.swept(table.sweep_and_visit(|key, flow| {
        // Of a connection's entries, only one chose the backend.
        if flow.set != SetId::NONE && !flow.has(Flow::REPLY) {
            let address = SocketAddr::new(key.tuple.destination.ip(), key.tuple.destination_port.number);
            *by_frontend.entry((address, key.protocol)).or_default() += 1;
        }
    })?);
    let total = by_frontend.values().sum();
    let mut busiest = Vec::from_iter(by_frontend);
    busiest.sort_by_key(|&(_, count)| Reverse(count));
    let thing = |((address, number), count)| {
        let protocol = Protocol::ALL.into_iter().find(|&known| known as u8 == number)?;
        Some((Thing::Service(address, protocol.to_string()), count))
    };
    let (of, counts): (Vec<_>, Vec<_>) = busiest.into_iter().filter_map(thing).take(BATCH).unzip();

    // Only the sync loop knows the names. If it is too busy to say, the connections count without them.
    let ask = || control::ask::<Vec<Option<String>>>(state_dir, Request::Names { of }).ok();
    let names = (total > 0).then(ask).flatten().unwrap_or_default();
    let mut by_service = BTreeMap::new();
    for (name, count) in names.into_iter().zip(counts).filter_map(|(name, count)| Some((name?, count))) {
        *by_service.entry(name).or_default() += count;
    }
    metrics.show_services(by_service, total);
    Ok(())
}
