//! Invariant 1, checked after each write.
//!
//! "Before" is what the maps said when the plan began, so a plan that follows a crash or a failed write is
//! held to the same standard. "After" is what the reference says.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use tidegate_common::{Frontend, FrontendKey, MemberKey, SetId, SlotKey};
use tidegate_core::model::Family;
use tidegate_core::{Op, Table, Tables};
use tidegate_reference::random::history::Coverage;
use tidegate_reference::random::probes::{self, DIRECTIONS};
use tidegate_reference::{Cluster, Connection};

/// Whether egress, and whether ingress, denies a connection.
type Denials = [bool; 2];
const ALLOWED: Denials = [false; 2];

type SetOf = fn(&Frontend) -> SetId;

pub struct Watch {
    tables: Tables,
    connections: Vec<Watched>,
    /// What has a backend before and after.
    served: Vec<(FrontendKey, SetOf)>,
    /// Clients that a frontend admits, or keeps out, before and after.
    clients: Vec<(FrontendKey, IpAddr, bool)>,
}

struct Watched {
    connection: Connection,
    /// Whether audited policies count as enforced. What they report is held to the same standard.
    audited: bool,
    now: Denials,
    /// Whether it is allowed, if that is the same before and after.
    constant: Option<bool>,
}

fn denials(tables: &Tables, connection: &Connection, audited: bool) -> Denials {
    DIRECTIONS.map(|direction| !probes::decision(tables, connection, direction, audited).allows())
}

impl Watch {
    pub fn new(
        before: Tables,
        after: &Cluster,
        connections: Vec<Connection>,
        coverage: &mut Coverage,
    ) -> Self {
        let mut watch =
            Self { tables: before, connections: Vec::new(), served: Vec::new(), clients: Vec::new() };
        for (number, connection) in connections.into_iter().enumerate() {
            let audited = number % 4 == 3;
            let verdict = if audited { Cluster::audited_verdict } else { Cluster::verdict };
            let old = denials(&watch.tables, &connection, audited);
            let new = DIRECTIONS.map(|direction| verdict(after, &connection, direction).denies());
            let constant = ((old == ALLOWED) == (new == ALLOWED)).then_some(new == ALLOWED);
            coverage.count("stays allowed", constant == Some(true));
            coverage.count("stays denied", constant == Some(false));
            coverage.count("revoked", old == ALLOWED && new != ALLOWED);
            coverage.count("denial changes ends", old[0] != old[1] && new == [old[1], old[0]]);
            watch.connections.push(Watched { connection, audited, now: old, constant });
        }
        for (frontend, new) in after.frontends() {
            let key = probes::key(&frontend);
            let Some(old) = watch.tables.frontends.get(&key) else { continue };
            let sets: [(SetOf, _); 2] =
                [(|it| it.external_set, &new.external), (|it| it.internal_set, &new.internal)];
            for (set_of, pool) in sets {
                let backends = watch.tables.backends(set_of(old));
                if !backends.is_empty() && !pool.backends.is_empty() {
                    coverage.count("changes backends", pool.backends != backends.into_iter().collect());
                    coverage.count(
                        "changes sets",
                        old.external_set == old.internal_set && new.external != new.internal,
                    );
                    watch.served.push((key, set_of));
                }
            }
            for client in probes::addresses(Family::of(frontend.address.ip())) {
                let changes = watch.tables.admits(&key, client) != new.admits(client);
                coverage.count("changes source ranges", changes);
                watch.clients.extend((!changes).then_some((key, client, new.admits(client))));
            }
        }
        watch
    }

    pub fn step(&mut self, op: &Op) -> Result<()> {
        let epoch = self.tables.epoch;
        self.tables.apply(op);
        match op.map().map_or(Some(Table::Filter), |map| map.table()) {
            Some(Table::Filter) => self.check_policy(self.tables.epoch != epoch),
            Some(Table::Nat) => self.check_services(op),
            None => Ok(()),
        }
    }

    fn check_policy(&mut self, epoch_moved: bool) -> Result<()> {
        for Watched { connection, audited, now, constant } in &mut self.connections {
            let earlier = std::mem::replace(now, denials(&self.tables, connection, *audited));
            let allowed = *now == ALLOWED;
            ensure!(
                constant.is_none_or(|it| it == allowed),
                "for a moment, allowed is {allowed} for {connection:?}"
            );
            let tightened = (now[0] && !earlier[0]) || (now[1] && !earlier[1]);
            ensure!(
                epoch_moved || !tightened,
                "{connection:?} is denied with no new epoch, so it would stay open"
            );
        }
        Ok(())
    }

    fn check_services(&self, op: &Op) -> Result<()> {
        let tables = &self.tables;
        for (&set, entry) in tables.backend_sets.iter() {
            for slot in (0..entry.count).map(|slot| SlotKey { set, slot }) {
                let backend =
                    *tables.backend_slots.get(&slot).with_context(|| format!("{slot:?} is missing"))?;
                let is_member = tables.backend_members.contains_key(&MemberKey { set, backend });
                ensure!(is_member, "{slot:?} holds {backend:?}, which is not a member");
            }
        }
        for (key, set_of) in &self.served {
            let set =
                tables.frontends.get(key).and_then(|frontend| tables.backend_sets.get(&set_of(frontend)));
            ensure!(set.is_some_and(|set| set.count > 0), "for a moment, {key:?} has no backend");
        }
        let touched = match op {
            Op::Frontend(key, _) => Some(key),
            Op::SourceRange(range, _) => Some(&range.data.frontend),
            _ => None,
        };
        for (key, client, admitted) in self.clients.iter().filter(|(key, ..)| Some(key) == touched) {
            let holds = tables.frontends.contains_key(key) && tables.admits(key, *client) == *admitted;
            ensure!(holds, "for a moment, {key:?} is wrong about the client {client}");
        }
        Ok(())
    }
}
