//! Open connections for each Service, in a bounded number of series.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use anyhow::Result;
use prometheus::{IntGaugeVec, Opts, Registry};
use tidegate_core::model::Name;

use super::registered;

/// How many Services have a series of their own: the busiest.
const MOST_SERVICES: usize = 100;

pub struct ServiceMetrics(IntGaugeVec);

impl ServiceMetrics {
    pub(super) fn new(registry: &Registry) -> Result<Self> {
        let options =
            Opts::new("tidegate_service_connections", "Open connections to a Service, at the last sweep.");
        let metrics =
            Self(registered(registry, IntGaugeVec::new(options, &["service_namespace", "service_name"]))?);
        metrics.show(BTreeMap::new(), 0);
        Ok(metrics)
    }

    /// What is left of `total` goes under empty labels.
    pub(super) fn show(&self, by_service: BTreeMap<Name, i64>, total: i64) {
        let mut busiest = Vec::from_iter(by_service);
        busiest.sort_by_key(|&(_, count)| Reverse(count));
        self.0.reset();
        let others = self.0.with_label_values(&["", ""]);
        others.set(total);
        for (service, count) in busiest.into_iter().take(MOST_SERVICES) {
            self.0.with_label_values(&[service.namespace.as_str(), &service.name]).set(count);
            others.sub(count);
        }
    }
}

#[test]
fn only_the_busiest_have_series_and_the_rest_add_up() -> Result<()> {
    let registry = Registry::new();
    let metrics = ServiceMetrics::new(&registry)?;
    let series = || registry.gather()[0].get_metric().len();
    metrics.show(
        (1..=103).map(|count| (Name::new("shop", &format!("s{count}")), count)).collect(),
        (1..=103).sum::<i64>() + 10,
    );
    assert_eq!((series(), metrics.0.with_label_values(&["", ""]).get()), (MOST_SERVICES + 1, 1 + 2 + 3 + 10));
    metrics.show([(Name::new("shop", "s1"), 4)].into(), 4);
    assert_eq!((series(), metrics.0.with_label_values(&["shop", "s1"]).get()), (2, 4));
    Ok(())
}
