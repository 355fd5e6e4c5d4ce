//! The loop of a change: observe, plan, apply.

mod excerpt;

use std::net::{IpAddr, SocketAddr};

use tidegate_common::{FrontendKey, InterfaceIndex, RuleId};

use crate::host::Host;
use crate::model::{
    Direction, DomainName, EndpointSlice, Event, Family, Name, Node, PeerNode, Pod, PolicyKind, Protocol,
    Text, Tier, TrafficPolicy,
};
use crate::plan::run_in_order;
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
    /// Raised by everything that makes an existing plan out of date.
    revision: u64,
}

impl Engine {
    /// Adopts `tables`. The first plan deletes every entry that no event has asked for, so all sources must have been
    /// listed before it.
    pub fn new(mut config: Config, tables: Tables) -> Self {
        if config.local_detection != LocalDetection::ClusterCidr {
            config.cluster_cidrs.clear();
        }
        let (policy, host) = (Policy::new(&config, &tables), Host::new(&config, &tables));
        let mut engine = Self { tables, policy, host, services: Services::new(config), revision: 0 };
        engine.set_quotas(Quotas::default());
        engine
    }

    /// Replaces the default quotas.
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

    /// Work stays dirty until it is applied, so a plan can be inspected and dropped.
    pub fn plan(&mut self) -> Plan {
        let mut plan = Plan::new(self.revision);
        self.policy.schedule(&self.tables).append_to(&mut plan);
        self.host.plan(&self.tables, &mut plan);
        self.services.start_over();
        self.services.plan(&self.tables, &mut plan, usize::MAX);
        plan
    }

    /// If an event or another `apply` came after the plan was made, it plans again first.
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

    /// Like [`Self::sync`], for the policy and node maps only.
    pub fn sync_policy(&mut self, store: &mut (impl MapStore + ?Sized)) -> SyncReport {
        self.revision += 1;
        let schedule = self.policy.schedule(&self.tables);
        let (mut report, unfinished) = run_in_order(schedule.steps(), store, &mut self.tables);
        self.policy.settle(&unfinished);
        let mut plan = Plan::new(self.revision);
        self.host.plan(&self.tables, &mut plan);
        let (of_the_host, unfinished) = plan.run(store, &mut self.tables);
        self.host.settle(&unfinished);
        report.add(of_the_host);
        report
    }

    /// Syncs the next dirty Services, each as a whole, until it has looked at `entries` entries. Also returns whether
    /// that was the last part. Failed writes are retried only after the last part.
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

    /// From now on [`Self::sync_services`] retries a failed write only when its Service changes, or after
    /// [`Self::retry_failures`].
    pub fn hold_failures(&mut self) {
        self.services.holds_failures = true;
    }

    pub fn retry_failures(&mut self) {
        self.revision += 1;
        self.services.start_over();
    }

    /// Restores the entries that differ in `found`, except those `written` since it began to be read. Returns each
    /// operation with its result.
    pub fn repair(
        &mut self,
        found: &Tables,
        written: &Written,
        store: &mut impl MapStore,
    ) -> Vec<(Op, Result<(), StoreError>)> {
        let mut ops = repair::plan(&self.tables, found, written);
        // A commit here would put a half-written policy change in force. That change commits later anyway.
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

    /// Like [`Self::service`], but `None` if a quota refuses the Service.
    pub fn served(&self, name: &Name) -> Option<&crate::model::Service> {
        self.services.index.served(name)
    }

    /// The Services that plans have refused or admitted again since the last call, or since their last event.
    pub fn take_turned_services(&mut self) -> Vec<Name> {
        std::mem::take(&mut self.services.index.turned).into_iter().collect()
    }

    pub fn slice(&self, name: &Name) -> Option<&EndpointSlice> {
        self.services.index.slice(name)
    }

    /// The health checks that syncs have changed since the last call. `None` means that one is gone.
    pub fn take_changed_health_checks(&mut self) -> Vec<(Name, Option<HealthCheck>)> {
        self.services.locality.take_changed_checks()
    }

    /// Service ports that drop traffic under a `Local` policy, since all their endpoints are elsewhere.
    pub fn ports_without_local_endpoints(&self, traffic: Traffic, family: Family) -> usize {
        self.services.locality.starved_ports(traffic, family)
    }

    /// The Service that a connection to this address is for, be it a NodePort.
    pub fn service_at(&self, address: SocketAddr, protocol: Protocol) -> Option<&Name> {
        self.service_of(&self.tables.frontend(address.ip(), address.port(), protocol)?.0)
    }

    pub fn service_of(&self, frontend: &FrontendKey) -> Option<&Name> {
        self.services.index.winner(frontend).map(|claim| &claim.service)
    }

    /// The traffic policy that a frontend has for a client, and the backends that some node would choose from.
    /// Each comes with its own node, which is empty if its slice does not say.
    pub fn backends_anywhere(
        &self,
        frontend: &FrontendKey,
        is_outsider: bool,
    ) -> (TrafficPolicy, Vec<(SocketAddr, Text)>) {
        self.services.index.backends_anywhere(frontend, is_outsider).unwrap_or_default()
    }

    pub fn config(&self) -> &Config {
        self.services.config()
    }

    /// In order of name.
    pub fn pods_in(&self, namespace: &Text) -> impl Iterator<Item = (&Text, &Pod)> + use<'_> {
        self.policy.index.pods.named_in(namespace)
    }

    /// An agent with an API server has them only while a policy names some.
    pub fn peer_nodes(&self) -> impl Iterator<Item = (&Text, &PeerNode)> {
        self.policy.index.peer_nodes()
    }

    /// Finds a rule among those in force at the last plan.
    pub fn rule(&self, id: RuleId) -> Option<RuleName> {
        self.policy.rules().with_id(id).map(|rule| rule.name.clone())
    }

    /// Like [`Self::rule`], with the rule's peers and ports.
    pub fn rule_view(&self, id: RuleId) -> Option<RuleView> {
        self.policy.rule_view(id)
    }

    /// Whether the `domainNames` of [that rule](Self::rule) match the name.
    pub fn rule_lists(&self, id: RuleId, name: &DomainName) -> bool {
        self.policy.lists_name(id, name)
    }

    /// The rules that were in force at the last plan, audited ones included, in order of id.
    pub fn rules_in_force(&self) -> impl Iterator<Item = (RuleId, &RuleName)> {
        self.policy.rules().all().map(|(key, rule)| (key.id, &rule.name))
    }

    /// Whether one of [`Self::rules_in_force`] has `domainNames`.
    pub fn has_domain_names(&self) -> bool {
        self.policy.rules().has_names()
    }

    /// Changes whenever [`Self::rules_in_force`] does.
    pub fn rules_revision(&self) -> u64 {
        self.policy.rules().revision
    }

    /// The policies that select a local pod, in the order in which they are tried.
    pub fn policies(&self) -> Vec<PolicyView> {
        self.policy.views()
    }

    /// The NetworkPolicies that allow nothing, because plans found them too large for the maps.
    pub fn oversized(&self) -> impl Iterator<Item = &Oversized> {
        self.policy.index.tenants.refused().map(|(oversized, _)| oversized)
    }

    /// The objects of one kind that the last plan refused because of a quota.
    pub fn refusals(&self, what: Refused) -> impl Iterator<Item = Refusal<'_>> {
        let (ledger, tenants) = (&self.services.index.ledger, &self.policy.index.tenants);
        let causes: Box<dyn Iterator<Item = _>> = match what {
            Refused::Service => Box::new(ledger.refused_services()),
            Refused::MaglevTable => Box::new(ledger.refused_tables()),
            Refused::NetworkPolicy => Box::new(tenants.refused().map(|(it, cause)| (&it.policy, cause))),
        };
        causes.map(move |(object, cause)| Refusal { what, object, cause })
    }

    /// Makes the next plan retry what was refused because of other objects, since the cluster may have shrunk. Policies
    /// that keep failing skip more and more calls. An edited object is retried without this.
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

    /// The enforced NetworkPolicies that isolate the pod, in order of name.
    pub fn isolating_policies(&self, interface: InterfaceIndex, direction: Direction) -> Vec<Name> {
        let all = self.isolators(interface, direction).into_iter();
        all.filter(|(_, is_audited)| !is_audited).map(|(name, _)| name.clone()).collect()
    }

    /// Every NetworkPolicy that isolates the pod, in order of name, with whether it is only audited.
    pub fn isolators(&self, interface: InterfaceIndex, direction: Direction) -> Vec<(&Name, bool)> {
        self.policy.index.isolators(interface, direction)
    }

    /// In order of veth.
    pub fn local_pods(&self) -> impl Iterator<Item = (InterfaceIndex, &Name, &Pod)> {
        self.policy.index.local_pods()
    }

    pub fn pod_behind(&self, veth: InterfaceIndex) -> Option<&Name> {
        self.policy.index.pod_on(veth).map(|(name, _)| name)
    }

    /// Like [`Self::pod_behind`], with the Pod: [`Self::pod`] may not know a [last pod](Self::set_last_pod).
    pub fn pod_on(&self, veth: InterfaceIndex) -> Option<(&Name, &Pod)> {
        self.policy.index.pod_on(veth)
    }

    /// Sets the pod whose policy applies to the veth while no Pod has an address behind it.
    pub fn set_last_pod(&mut self, veth: InterfaceIndex, pod: Option<(Name, Pod)>) {
        self.revision += 1;
        self.policy.index.set_last_pod(veth, pod);
    }

    /// The veths whose pod or policy may have changed since the last plan.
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

    /// Whether the event is a policy, and the engine has observed this very version of it.
    pub fn has_policy(&self, event: &Event) -> bool {
        match event {
            Event::NetworkPolicy(name, Some(it)) => {
                self.policy.has(PolicyKind::NetworkPolicy, name, it.clone())
            }
            Event::ClusterPolicy(kind, name, Some(it)) => {
                self.policy.has(*kind, &Name::new("", name), it.clone())
            }
            _ => false,
        }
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
