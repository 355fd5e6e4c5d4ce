//! Clears out the flow table in the background, and shows what it holds.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tidegate_common::{Flow, SetId};
use tidegate_core::model::Protocol;
use tidegate_datapath::bpf::FlowTable;

use crate::agent::engine_reader::EngineReader;
use crate::metrics::Metrics;

const LONGEST_PERIOD: Duration = Duration::from_secs(30);
/// How many frontends the sync loop is asked to name, so that it is soon free again.
const MOST_NAMED: usize = 1000;

pub async fn keep_sweeping(
    table: FlowTable,
    reader: EngineReader,
    period: Duration,
    metrics: Arc<Metrics>,
) -> Result<()> {
    let sweep = Arc::new(move || sweep(&table, &reader, &metrics));
    loop {
        let sweep = sweep.clone();
        if let Err(error) = tokio::task::spawn_blocking(move || sweep()).await? {
            tracing::warn!("cannot sweep the flow table: {error:#}");
        }
        tokio::time::sleep(period.min(LONGEST_PERIOD)).await;
    }
}

fn sweep(table: &FlowTable, reader: &EngineReader, metrics: &Metrics) -> Result<()> {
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
    busiest.truncate(MOST_NAMED);
    let by_service = reader.read(move |engine| {
        let mut by_service = BTreeMap::new();
        for ((address, protocol), count) in busiest {
            if let Some(name) = Protocol::from_number(protocol).and_then(|it| engine.service_at(address, it))
            {
                *by_service.entry(name.clone()).or_default() += count;
            }
        }
        by_service
    })?;
    metrics.show_services(by_service, total);
    Ok(())
}
