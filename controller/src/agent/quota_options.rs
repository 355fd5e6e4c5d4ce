//! The flags that limit what one tenant may take of the node.

use tidegate_core::Quotas;

#[derive(Clone, Debug, clap::Args)]
pub struct QuotaOptions {
    /// How many map entries one Service may take
    #[arg(long, value_name = "ENTRIES", default_value_t = Quotas::default().service_entries)]
    service_quota: usize,

    /// How many map entries the Services of one namespace may take
    #[arg(long, value_name = "ENTRIES", default_value_t = Quotas::default().namespace_service_entries)]
    namespace_service_quota: usize,

    /// How many map entries the NetworkPolicies of one namespace may take
    #[arg(long, value_name = "ENTRIES", default_value_t = Quotas::default().namespace_policy_entries)]
    namespace_policy_quota: usize,

    /// How many steps the NetworkPolicies of one namespace may take to compile
    #[arg(long, value_name = "STEPS", default_value_t = Quotas::default().namespace_policy_work)]
    namespace_policy_work: usize,
}

impl QuotaOptions {
    /// With the maps' default capacities.
    pub fn quotas(&self) -> Quotas {
        let mut quotas = Quotas::default();
        quotas.service_entries = self.service_quota;
        quotas.namespace_service_entries = self.namespace_service_quota;
        quotas.namespace_policy_entries = self.namespace_policy_quota;
        quotas.namespace_policy_work = self.namespace_policy_work;
        quotas
    }
}
