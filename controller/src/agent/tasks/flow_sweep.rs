//! Clears out the flow table in the background, and shows what it holds.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tidegate_common::{Flow, SetId, protocol, side};
use tidegate_core::connection::{Connection, State};
use tidegate_core::model::Protocol;
use tidegate_datapath::bpf::{Dns, FlowTable, Sighting};

use crate::agent::engine_reader::EngineReader;
use crate::agent::historian::Historian;
use crate::metrics::Metrics;

const LONGEST_PERIOD: Duration = Duration::from_secs(30);
/// How many frontends the sync loop is asked to name, so that it is soon free again.
const MOST_NAMED: usize = 1000;
/// More than the history has room for.
const MOST_OPEN_PATHS: usize = 32_768;
/// Of the addresses that pods with `domainNames` rules have connections to.
const MOST_IN_USE: usize = 65_536;
/// In seconds: more than a period. The peer of a flow that has been silent for longer may have lost its address.
const MOST_IDLE: u32 = 45;

pub async fn keep_sweeping(
    (table, dns): (FlowTable, Dns),
    reader: EngineReader,
    historian: Option<Historian>,
    period: Duration,
    metrics: Arc<Metrics>,
) -> Result<()> {
    let sweep = Arc::new(move || sweep(&table, &dns, &reader, historian.as_ref(), &metrics));
    loop {
        let sweep = sweep.clone();
        if let Err(error) = tokio::task::spawn_blocking(move || sweep()).await? {
            tracing::warn!("cannot sweep the flow table: {error:#}");
        }
        tokio::time::sleep(period.min(LONGEST_PERIOD)).await;
    }
}

fn sweep(
    table: &FlowTable,
    dns: &Dns,
    reader: &EngineReader,
    historian: Option<&Historian>,
    metrics: &Metrics,
) -> Result<()> {
    let (mut by_frontend, mut open) = (HashMap::<_, i64>::new(), HashMap::new());
    let (learners, mut named) = (dns.pods()?, HashSet::new());
    metrics.fill.swept(table.sweep_and_visit(|key, flow, activity| {
        let is_from_learner =
            key.side == side::IN && !flow.has(Flow::REPLY) && learners.contains(&flow.interface);
        if is_from_learner && named.len() < MOST_IN_USE {
            named.insert((flow.interface, flow.rewritten.destination.ip()));
        }
        if !flow.has(Flow::REPLY | Flow::OLDER)
            && activity.idle <= MOST_IDLE
            && let Some(it) = open_path(Connection::of(key, flow))
            && open.len() < MOST_OPEN_PATHS
        {
            let path = open.entry((it.pod, it.client, it.destination, it.server, it.protocol));
            let (_, seen) = path.or_insert((it, activity.seen));
            *seen = activity.seen.max(*seen);
        }
        // Of a connection's entries, only one chose the backend.
        if activity.is_kept && flow.set != SetId::NONE && !flow.has(Flow::REPLY) {
            let address = SocketAddr::new(key.tuple.destination.ip(), key.tuple.destination_port.number);
            *by_frontend.entry((address, key.protocol)).or_default() += 1;
        }
    })?);
    if let Some(historian) = historian {
        let sighting =
            |(connection, seen)| Sighting { connection, dropped: None, count: 0, first: seen, last: seen };
        historian.note_open(open.into_values().map(sighting).collect());
    }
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
    dns.set_in_use(named)?;
    dns.forget_departed(learners)
}

/// The path of a pod's connection that is in use. Datagrams may never get an answer.
fn open_path(mut it: Connection) -> Option<Connection> {
    let is_in_use = it.state == State::Open || it.state == State::New && it.protocol != protocol::TCP;
    it.pod.filter(|_| is_in_use && it.decision.allows())?;
    // In mid-stream, either port may be the server's.
    if !it.is_picked_up || Protocol::from_number(it.protocol).is_none() {
        it.client.set_port(0);
    }
    if Protocol::from_number(it.protocol).is_none() {
        it.server.set_port(0);
        it.destination.set_port(0);
    }
    Some(it)
}
