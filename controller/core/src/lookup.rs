//! What the kernel programs would make of the tables.

use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr};

use tidegate_common::{
    Address, ClassId, Frontend, FrontendKey, InterfaceIndex, LocalPod, RuleId, RuleKey, RuleMatch, SetId,
    SlotKey, Staged, SubjectId, Verdict,
};

use crate::model::{Direction, DomainName, Protocol};
use crate::trie::{host_key, longest_match, source_range_key};
use crate::{Question, Tables};

/// What policy says of a connection, at one pod and in one direction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decision {
    NotIsolated,
    Marked(RuleId),
    /// The pod is isolated, and no rule marks the connection.
    Denied,
    /// By an Admin or Baseline rule.
    DeniedBy(RuleId),
}

impl Decision {
    pub fn allows(self) -> bool {
        matches!(self, Self::NotIsolated | Self::Marked(_))
    }
}

pub(crate) fn frontend_key(address: Address, port: u16, protocol: Protocol) -> FrontendKey {
    FrontendKey { address, port: port.into(), protocol: protocol as u8, _pad: 0 }
}

/// The Service lookup, over any copy of the maps: the frontend with this very key, or else the NodePort if the
/// address is the node's.
pub fn find_frontend<E>(
    key: FrontendKey,
    get: impl Fn(&FrontendKey) -> Result<Option<Frontend>, E>,
    is_node_address: impl FnOnce(&Address) -> Result<bool, E>,
) -> Result<Option<(FrontendKey, Frontend)>, E> {
    let at = |key| Ok(get(&key)?.map(|frontend| (key, frontend)));
    match at(key)? {
        None if is_node_address(&key.address)? => {
            at(FrontendKey { address: Address::any(key.address.family()), ..key })
        }
        found => Ok(found),
    }
}

impl Tables {
    /// The frontend at this very address, or else the NodePort if the address is the node's.
    pub fn frontend(&self, ip: IpAddr, port: u16, protocol: Protocol) -> Option<(FrontendKey, Frontend)> {
        let get = |key: &FrontendKey| Ok::<_, Infallible>(self.frontends.get(key).copied());
        let is_local = |address: &Address| Ok(self.node_addresses.get(address).is_some());
        let Ok(found) = find_frontend(frontend_key(ip.into(), port, protocol), get, is_local);
        found
    }

    /// The backends that take new connections, in slot order.
    pub fn backends(&self, set: SetId) -> Vec<SocketAddr> {
        let count = self.backend_sets.get(&set).map_or(0, |set| set.count);
        let slots = self.backend_slots.range(SlotKey { set, slot: 0 }..SlotKey { set, slot: count });
        slots.map(|(_, backend)| SocketAddr::new(backend.address.ip(), backend.port.number)).collect()
    }

    /// Whether the frontend's source ranges, if it has any, let the client in.
    pub fn admits(&self, key: &FrontendKey, client: IpAddr) -> bool {
        self.frontends.get(key).is_none_or(|frontend| frontend.flags & Frontend::SOURCE_RANGES == 0)
            || longest_match(&self.source_ranges, source_range_key(*key, host_key(client))).is_some()
    }

    /// `port` is the destination's, or 0 for a protocol without ports.
    pub fn verdict(
        &self,
        interface: InterfaceIndex,
        direction: Direction,
        peer: IpAddr,
        protocol: u8,
        port: u16,
    ) -> Decision {
        self.decide(&Question { interface, direction, peer, protocol, port }, &[]).0
    }

    /// What [`Self::verdict`] would be if audited policies were enforced. `None` if none selects the pod.
    pub fn audited_verdict(
        &self,
        interface: InterfaceIndex,
        direction: Direction,
        peer: IpAddr,
        protocol: u8,
        port: u16,
    ) -> Option<Decision> {
        self.decide(&Question { interface, direction, peer, protocol, port }, &[]).1
    }

    /// [`Self::verdict`] and [`Self::audited_verdict`], if the pod has learnt these names for the peer's address.
    pub fn decide(&self, question: &Question, names: &[DomainName]) -> (Decision, Option<Decision>) {
        let pod = self
            .policy_pods
            .get(&question.interface)
            .map_or_else(LocalPod::default, |pod| *pod.at(self.epoch));
        let subjects = match question.direction {
            Direction::Ingress => [pod.ingress, pod.audited_ingress],
            Direction::Egress => [pod.egress, pod.audited_egress],
        };
        let [enforced, audited] = subjects
            .map(|subject| (subject != SubjectId::NONE).then(|| self.decide_for(subject, question, names)));
        (enforced.unwrap_or(Decision::NotIsolated), audited)
    }

    fn decide_for(&self, subject: SubjectId, question: &Question, names: &[DomainName]) -> Decision {
        let entry = |class| {
            let data = RuleMatch::new(subject, class, question.protocol, question.port);
            let entry = longest_match(&self.policy_rules, RuleKey { prefix_len: RuleMatch::PORT_BITS, data });
            entry.map_or_else(Verdict::default, |entry| *entry.at(self.epoch))
        };
        let class =
            |key| longest_match(&self.policy_peers, key).map_or(ClassId::NONE, |class| *class.at(self.epoch));
        let for_address = entry(class(host_key(question.peer)));
        let classes = names
            .iter()
            .filter_map(|name| name.keys().into_iter().map(class).find(|it| *it != ClassId::NONE));
        let by_name =
            classes.map(entry).filter(|it| it.overrides(&for_address)).min_by_key(Verdict::precedence);
        let verdict =
            by_name.or(Some(for_address).filter(Verdict::decides)).unwrap_or_else(|| entry(ClassId::NONE));
        match verdict.flags & (Verdict::DENY | Verdict::OPEN) {
            Verdict::DENY => Decision::DeniedBy(verdict.rule),
            Verdict::OPEN => Decision::NotIsolated,
            _ if verdict.decides() => Decision::Marked(verdict.rule),
            _ => Decision::Denied,
        }
    }
}
