//! The answer to `services`.

use std::net::{IpAddr, SocketAddr};

use tidegate_api::server::Reply;
use tidegate_api::services::{Frontend, Served};
use tidegate_common::{Address, Backend, MemberKey, SetId};
use tidegate_core::{Algorithm, Engine, Forwarding, FrontendAddress};
use tidegate_datapath::bpf::Loads;

use crate::agent::sync::Syncer;

pub fn answer(syncer: &Syncer, reply: Reply<Vec<Served>>) {
    let frontends = list(syncer.index.engine(), syncer.direct_return.sources());
    let loads = Loads::of(&syncer.options.folders.pin_dir);
    tokio::task::spawn_blocking(move || {
        let connections = loads.connections().unwrap_or_else(|error| {
            tracing::warn!("cannot count connections: {error:#}");
            Default::default()
        });
        let with_connections = |(mut served, sets): (Served, Vec<SetId>)| {
            for set in sets {
                let onwards =
                    connections.range(MemberKey { set, backend: Backend::new(Address::NONE, 0.into()) }..);
                for (key, count) in onwards.take_while(|(key, _)| key.set == set) {
                    let backend = SocketAddr::new(key.backend.address.ip(), key.backend.port.number);
                    *served.connections.entry(backend).or_default() += count;
                }
            }
            served
        };
        reply.send(&frontends.into_iter().map(with_connections).collect());
    });
}

/// Each with its backend sets. `senders` are this node's addresses for direct server return.
fn list(engine: &Engine, senders: &[IpAddr]) -> Vec<(Served, Vec<SetId>)> {
    let mut frontends = Vec::new();
    for service in engine.services() {
        let unserved = |frontend: &FrontendAddress, problem| Frontend {
            service: service.name.to_string(),
            kind: frontend.kind.as_str().into(),
            address: frontend.address,
            port: frontend.port,
            protocol: frontend.protocol.to_string(),
            backends: Vec::new(),
            internal_backends: None,
            maglev: false,
            problem,
        };
        for view in &service.frontends {
            let mut served = Served::from(Frontend {
                backends: view.backends.clone(),
                maglev: view.maglev,
                internal_backends: (view.internal_backends != view.backends)
                    .then(|| view.internal_backends.clone()),
                ..unserved(&view.frontend, (!view.installed).then(|| "not written yet".into()))
            });
            let entry = engine.tables().frontends.get(&view.frontend.key());
            let is_direct = entry.is_some_and(|it| it.flags & tidegate_common::Frontend::DSR != 0)
                && senders.iter().any(|own| own.is_ipv4() == view.frontend.address.is_ipv4());
            served.forwarding = is_direct.then_some(Forwarding::Dsr);
            served.algorithm = service
                .service
                .balancing()
                .algorithm
                .filter(|it| ![Algorithm::Random, Algorithm::Maglev].contains(it));
            let mut sets =
                Vec::from_iter(entry.into_iter().flat_map(|it| [it.external_set, it.internal_set]));
            sets.dedup();
            frontends.push((served, sets));
        }
        for lost in &service.lost {
            frontends.push((
                unserved(&lost.frontend, Some(format!("held by {}", lost.winner))).into(),
                Vec::new(),
            ));
        }
    }
    frontends
}
