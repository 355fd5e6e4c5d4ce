//! Services as `tidegate services` shows them.

use std::net::SocketAddr;

use tidegate_common::{Frontend, FrontendKey};

use super::endpoints::select_anywhere;
use super::frontend::{Claim, FrontendAddress, claims};
use super::index::Index;
use crate::Tables;
use crate::model::{Name, Service, Text, TrafficPolicy};

#[derive(Clone, Debug, PartialEq)]
pub struct ServiceView<'a> {
    pub name: &'a Name,
    pub service: &'a Service,
    pub frontends: Vec<FrontendView>,
    pub lost: Vec<LostFrontend<'a>>,
}

/// The backends are those in the tables, so a frontend that is not installed has none.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FrontendView {
    pub frontend: FrontendAddress,
    pub installed: bool,
    pub maglev: bool,
    /// For clients outside the cluster.
    pub backends: Vec<SocketAddr>,
    /// For pods and the node. They differ only under `externalTrafficPolicy: Local`.
    pub internal_backends: Vec<SocketAddr>,
}

/// A frontend that another Service holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LostFrontend<'a> {
    pub frontend: FrontendAddress,
    pub winner: &'a Name,
}

impl Index {
    pub(crate) fn backends_anywhere(
        &self,
        frontend: &FrontendKey,
        is_outsider: bool,
    ) -> Option<(TrafficPolicy, Vec<(SocketAddr, Text)>)> {
        let (claim, service) = self.holder(frontend)?;
        let set = &claim.sets(service)[usize::from(is_outsider)];
        Some((set.scope, select_anywhere(self.slices_of(&claim.service), set)))
    }

    pub(crate) fn views<'a>(&'a self, tables: &'a Tables) -> impl Iterator<Item = ServiceView<'a>> {
        self.services().map(move |(name, service)| {
            let mut view = ServiceView { name, service, frontends: Vec::new(), lost: Vec::new() };
            let mut claims: Vec<Claim> =
                self.served(name).into_iter().flat_map(|service| claims(name, service)).collect();
            claims.sort();
            claims.dedup();
            for claim in claims {
                match self.winner(&claim.frontend.key()) {
                    Some(winner) if *winner == claim => {
                        view.frontends.push(frontend_view(claim.frontend, tables))
                    }
                    Some(Claim { service: winner, .. }) if winner != name => {
                        view.lost.push(LostFrontend { frontend: claim.frontend, winner });
                    }
                    _ => {}
                }
            }
            view
        })
    }
}

fn frontend_view(frontend: FrontendAddress, tables: &Tables) -> FrontendView {
    let entry = tables.frontends.get(&frontend.key());
    FrontendView {
        frontend,
        installed: entry.is_some(),
        maglev: entry.is_some_and(|entry| entry.flags & Frontend::MAGLEV != 0),
        backends: entry.map_or_else(Vec::new, |entry| tables.backends(entry.external_set)),
        internal_backends: entry.map_or_else(Vec::new, |entry| tables.backends(entry.internal_set)),
    }
}
