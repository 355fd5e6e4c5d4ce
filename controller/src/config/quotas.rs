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

    /// The quotas that bear on a snapshot, each with its flag and its default.
    fn of_services(&mut self) -> [(&'static str, &mut usize, usize); 2] {
        let default = Quotas::default();
        [
            ("service-quota=", &mut self.service_quota, default.service_entries),
            (
                "namespace-service-quota=",
                &mut self.namespace_service_quota,
                default.namespace_service_entries,
            ),
        ]
    }

    pub fn save(&self) -> Vec<String> {
        let mut options = self.clone();
        let changed = options.of_services().into_iter().filter(|(_, quota, default)| **quota != *default);
        changed.map(|(flag, quota, _)| format!("{flag}{quota}")).collect()
    }

    /// A flag that was given wins over the snapshot.
    pub fn restore(&mut self, saved: &[String]) {
        for (flag, quota, default) in self.of_services() {
            let found = saved.iter().find_map(|line| line.strip_prefix(flag)?.parse().ok());
            *quota = found.filter(|_| *quota == default).unwrap_or(*quota);
        }
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Command {
        #[command(flatten)]
        quotas: QuotaOptions,
    }

    #[test]
    fn a_snapshot_brings_back_the_quotas_that_no_flag_sets() {
        let parse = |flags: &str| Command::parse_from(flags.split(' ')).quotas;
        assert!(parse("agent").save().is_empty());
        let mut restored = parse("apply --service-quota=3");
        restored.restore(&parse("agent --service-quota=1 --namespace-service-quota=2").save());
        assert_eq!((restored.service_quota, restored.namespace_service_quota), (3, 2));
    }
}
