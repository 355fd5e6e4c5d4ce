//! The loop of a change: observe, plan, apply.

mod excerpt;

use std::net::IpAddr;

use tidegate_common::{FrontendKey, InterfaceIndex, RuleId};

use crate::host::Host;
use crate::model::{Direction, EndpointSlice, Event, Family, Name, Node, Pod, PolicyKind, Tier};
use crate::policy::Policy;
use crate::service::Services;
use crate::trie::host_key;
use crate::{
    Config, HealthCheck, Isolation, LocalDetection, MapStore, Op, Oversized, Plan, PolicyView, Question,
    Quotas, Refusal, Refused, RuleName, RuleView, ServiceView, StoreError, SyncReport, Tables, Traffic,
    Written, repair,
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ObjectCounts {
    pub services: usize,
    pub endpoint_slices: usize,
    pub pods: usize,
    pub namespaces: usize,
    pub network_policies: usize,
    pub cluster_policies: usize,
    /// Veths with a known pod.
    pub local_pods: usize,
}

#[derive(Clone, Debug)]
pub struct Engine {
    tables: Tables,
    policy: Policy,
    host: Host,
    services: Services,
    /// Goes up with everything that puts a plan out of date.
    revision: u64,
}

impl Engine {
    /// Adopts `tables`. The first plan removes whatever in them no event has asked for, so every source
    /// must have listed by then.
    pub fn new(mut config: Config, tables: Tables) -> Self {
        if config.local_detection != LocalDetection::ClusterCidr {
            config.cluster_cidrs.clear();
        }
        let (policy, host) = (Policy::new(&config, &tables), Host::new(&config, &tables));
        let mut engine = Self { tables, policy, host, services: Services::new(config), revision: 0 };
        engine.set_quotas(Quotas::default());
        engine
    }

    /// In place of the default ones.
    pub fn set_quotas(&mut self, quotas: Quotas) {
        self.revision += 1;
        let quotas = quotas.beside(&self.tables);
        self.services.index.set_quotas(quotas.clone());
        self.policy.index.tenants.set_quotas(quotas);
    }

    pub fn quotas(&self) -> &Quotas {
        &self.policy.index.tenants.quotas
    }

    pub fn observe(&mut self, event: Event) {
        self.revision += 1;
        match event {
            Event::Service(name, service) => self.services.set_service(name, service),
            Event::EndpointSlice(name, slice) => self.services.index.set_slice(name, slice),
            Event::Node(node) => self.set_node(node),
            Event::Pod(name, pod) => self.policy.index.set_pod(name, pod),
            Event::Namespace(name, namespace) => self.policy.index.set_namespace(name, namespace),
            Event::NetworkPolicy(name, policy) => self.policy.set(PolicyKind::NetworkPolicy, name, policy),
            Event::ClusterPolicy(kind, name, policy) => self.policy.set(kind, Name::new("", &name), policy),
            Event::PeerNode(name, node) => self.policy.index.set_node(name, node),
            Event::PodAddress(address, interface) => self.policy.index.set_route(address, interface),
            Event::Interface(index, interface) => self.host.set_interface(index, interface),
            Event::NodeAddress(address, has_node_ports) => self.host.set_address(address, has_node_ports),
        }
    }

    /// Pods keep their addresses when the Node object goes, so its ranges stay.
    fn set_node(&mut self, node: Option<Node>) {
        let config = self.services.config();
        if let Some(Node { pod_ranges, .. }) = &node
            && config.local_detection == LocalDetection::NodeCidr
            && config.cluster_cidrs != *pod_ranges
        {
            self.host.replace_pod_ranges(&config.cluster_cidrs, pod_ranges);
            self.services.set_pod_ranges(pod_ranges.clone());
        }
        self.services.index.set_zone(node.and_then(|node| node.zone));
    }

    /// Work stays marked until it is applied, so a plan can be looked at and dropped.
    pub fn plan(&mut self) -> Plan {
        let mut plan = Plan::new(self.revision);
        self.policy.plan(&self.tables, &mut plan);
        self.host.plan(&self.tables, &mut plan);
        self.services.start_over();
        self.services.plan(&self.tables, &mut plan, usize::MAX);
        plan
    }

    /// A plan that an event or another `apply` has overtaken is made again.
    pub fn apply(&mut self, plan: Plan, store: &mut (impl MapStore + ?Sized)) -> SyncReport {
        let plan = if plan.revision == self.revision { plan } else { self.plan() };
        self.revision += 1;
        let (report, unfinished) = plan.run(store, &mut self.tables);
        self.policy.settle(&unfinished);
        self.host.settle(&unfinished);
        self.services.settle(&unfinished);
        report
    }

    pub fn sync(&mut self, store: &mut (impl MapStore + ?Sized)) -> SyncReport {
        let plan = self.plan();
        self.apply(plan, store)
    }

    /// The share of [`Self::sync`] that is not about Services: policy, and the node.
    pub fn sync_policy(&mut self, store: &mut (impl MapStore + ?Sized)) -> SyncReport {
        self.revision += 1;
        let mut plan = Plan::new(self.revision);
        self.policy.plan(&self.tables, &mut plan);
        self.host.plan(&self.tables, &mut plan);
        let (report, unfinished) = plan.run(store, &mut self.tables);
        self.policy.settle(&unfinished);
        self.host.settle(&unfinished);
        report
    }

    /// The next part of the rest: whole Services, until it has looked at `entries`. Also returns whether
    /// that was the last part. What failed is tried again only after the last.
    pub fn sync_services(
        &mut self,
        store: &mut (impl MapStore + ?Sized),
        entries: usize,
    ) -> (SyncReport, bool) {
        self.revision += 1;
        let mut plan = Plan::new(self.revision);
        self.services.plan(&self.tables, &mut plan, entries);
        let (report, unfinished) = plan.run(store, &mut self.tables);
        (report, self.services.settle(&unfinished))
    }

    /// From now on [`Self::sync_services`] leaves what failed alone, until its Service changes or
    /// [`Self::retry_failures`] is called.
    pub fn hold_failures(&mut self) {
        self.services.holds_failures = true;
    }

    pub fn retry_failures(&mut self) {
        self.revision += 1;
        self.services.start_over();
    }

    /// Puts back what was `found` changed, apart from what has been `written` since that reading began.
    /// Returns the operations, each with its outcome.
    pub fn repair(
        &mut self,
        found: &Tables,
        written: &Written,
        store: &mut impl MapStore,
    ) -> Vec<(Op, Result<(), StoreError>)> {
        let mut ops = repair::plan(&self.tables, found, written);
        // If a policy change is half written, a commit would put it in force. Its own commit will do.
        ops.retain(|op| op.map().is_some() || self.policy.is_settled());
        self.revision += 1;
        let run = |op: Op| (op, op.write_to(store).map(|()| self.tables.apply(&op)));
        ops.into_iter().map(run).collect()
    }

    pub fn tables(&self) -> &Tables {
        &self.tables
    }

    /// In order of name.
    pub fn services(&self) -> impl Iterator<Item = ServiceView<'_>> {
        self.services.index.views(&self.tables)
    }

    pub fn service(&self, name: &Name) -> Option<&crate::model::Service> {
        self.services.index.service(name)
    }

    /// As [`Self::service`], unless it is refused.
    pub fn served(&self, name: &Name) -> Option<&crate::model::Service> {
        self.services.index.served(name)
    }

    /// The Services that plans have refused or let in again, since the last call or their last event.
    pub fn take_turned_services(&mut self) -> Vec<Name> {
        std::mem::take(&mut self.services.index.turned).into_iter().collect()
    }

    pub fn slice(&self, name: &Name) -> Option<&EndpointSlice> {
        self.services.index.slice(name)
    }

    /// Those that syncs have changed since the last call. `None` closes one.
    pub fn take_changed_health_checks(&mut self) -> Vec<(Name, Option<HealthCheck>)> {
        self.services.locality.take_changed_checks()
    }

    /// Service ports that drop traffic under a `Local` policy, since all their endpoints are elsewhere.
    pub fn ports_without_local_endpoints(&self, traffic: Traffic, family: Family) -> usize {
        self.services.locality.starved_ports(traffic, family)
    }

    pub fn service_of(&self, frontend: &FrontendKey) -> Option<&Name> {
        self.services.index.winner(frontend).map(|claim| &claim.service)
    }

    /// Knows the rules that were in force at the last plan.
    pub fn rule(&self, id: RuleId) -> Option<RuleName> {
        self.policy.rules().with_id(id).map(|rule| rule.name.clone())
    }

    /// Knows the same rules as [`Self::rule`].
    pub fn rule_view(&self, id: RuleId) -> Option<RuleView> {
        self.policy.rule_view(id)
    }

    /// The rules that were in force at the last plan, audited ones included, in order of id.
    pub fn rules_in_force(&self) -> impl Iterator<Item = (RuleId, &RuleName)> {
        self.policy.rules().all().map(|(key, rule)| (key.id, &rule.name))
    }

    /// Changes whenever [`Self::rules_in_force`] does.
    pub fn rules_revision(&self) -> u64 {
        self.policy.rules().revision
    }

    /// Those that select a local pod, in the order in which they are tried.
    pub fn policies(&self) -> Vec<PolicyView> {
        self.policy.views()
    }

    /// The NetworkPolicies that allow nothing, because plans found them too large for the maps.
    pub fn oversized(&self) -> impl Iterator<Item = &Oversized> {
        self.policy.index.tenants.refused().map(|(oversized, _)| oversized)
    }

    /// What the last plan left out of one kind, to keep to the quotas.
    pub fn refusals(&self, what: Refused) -> impl Iterator<Item = Refusal<'_>> {
        let (ledger, tenants) = (&self.services.index.ledger, &self.policy.index.tenants);
        let causes: Box<dyn Iterator<Item = _>> = match what {
            Refused::Service => Box::new(ledger.refused_services()),
            Refused::MaglevTable => Box::new(ledger.refused_tables()),
            Refused::NetworkPolicy => Box::new(tenants.refused().map(|(it, cause)| (&it.policy, cause))),
        };
        causes.map(move |(object, cause)| Refusal { what, object, cause })
    }

    /// Has the next plan try again what was refused because of others, since the cluster may have shrunk.
    /// Policies that keep failing sit out more and more calls. An edit is tried by itself.
    pub fn retry_oversized(&mut self) {
        self.revision += 1;
        self.policy.index.tenants.retry();
        self.services.index.ledger.reconsider();
    }

    /// The NetworkPolicies that isolate the pod, enforced or audited, in order of name.
    pub fn isolation(&self, question: &Question) -> Vec<Isolation> {
        self.policy.index.isolation(question)
    }

    /// The enforced `Pass` rule, if any, by which the connection would skip the rest of a tier.
    pub fn passing_rule(&self, question: &Question, tier: Tier) -> Option<RuleName> {
        self.policy.index.passing_rule(question, tier)
    }

    /// The enforced ones, in order of name.
    pub fn isolating_policies(&self, interface: InterfaceIndex, direction: Direction) -> Vec<Name> {
        self.policy.index.isolating_policies(interface, direction)
    }

    /// In order of veth.
    pub fn local_pods(&self) -> impl Iterator<Item = (InterfaceIndex, &Name, &Pod)> {
        self.policy.index.local_pods()
    }

    pub fn pod_behind(&self, veth: InterfaceIndex) -> Option<&Name> {
        self.policy.index.pod_on(veth).map(|(name, _)| name)
    }

    /// As [`Self::pod_behind`]. A [last pod](Self::set_last_pod) need not be among the engine's pods.
    pub fn pod_on(&self, veth: InterfaceIndex) -> Option<(&Name, &Pod)> {
        self.policy.index.pod_on(veth)
    }

    /// The pod whose policy holds on the veth while no Pod has an address behind it.
    pub fn set_last_pod(&mut self, veth: InterfaceIndex, pod: Option<(Name, Pod)>) {
        self.revision += 1;
        self.policy.index.set_last_pod(veth, pod);
    }

    /// Those whose pod or policy may have changed since the last plan.
    pub fn dirty_veths(&self) -> impl Iterator<Item = InterfaceIndex> {
        self.policy.index.dirty_veths()
    }

    /// The Pods that name this node as theirs, with or without a veth.
    pub fn scheduled_pods(&self) -> impl Iterator<Item = (&Name, &Pod)> {
        self.policy.index.pods.scheduled()
    }

    /// Whether a policy that is enforced selects the pod.
    pub fn is_selected(&self, name: &Name, pod: &Pod) -> bool {
        self.policy.index.is_selected(name, pod)
    }

    pub fn veth_of(&self, pod: &Name) -> Option<InterfaceIndex> {
        self.policy.index.veth_of(pod)
    }

    /// Whether the policy maps hold all that has been observed.
    pub fn policy_is_settled(&self) -> bool {
        self.policy.is_settled()
    }

    pub fn pod(&self, name: &Name) -> Option<&Pod> {
        self.policy.index.pods.get(name)
    }

    /// Of several pods with one address: the one not terminating, then the newest, then the first by name.
    pub fn pod_at(&self, address: IpAddr) -> Option<&Name> {
        self.policy.index.pods.owner(&host_key(address))
    }

    pub fn counts(&self) -> ObjectCounts {
        ObjectCounts {
            services: self.services.index.service_count(),
            endpoint_slices: self.services.index.slice_count(),
            pods: self.policy.index.pods.count(),
            namespaces: self.policy.index.namespace_count(),
            network_policies: self.policy.index.policies.namespaced_count(),
            cluster_policies: self.policy.index.policies.cluster_count(),
            local_pods: self.policy.index.local_pods().count(),
        }
    }
}
