//! Has the kernel check the MAC addresses that XDP sends to. By itself it trusts an answer for up to 45 s.

use std::time::Duration;

use anyhow::Result;
use tidegate_datapath::bpf::NextHops;
use tidegate_datapath::host::neighbours;

/// With the kernel's three probes, a silent change is found within 30 s.
const LONGEST_PERIOD: Duration = Duration::from_secs(20);

pub async fn keep_probing(mut next_hops: NextHops, period: Duration) -> Result<()> {
    loop {
        tokio::time::sleep(period.min(LONGEST_PERIOD)).await;
        let used = next_hops.take_used();
        if used.is_empty() {
            continue;
        }
        let probe = move || {
            let failures =
                used.iter().filter_map(|it| neighbours::probe(it.interface, it.address.ip()).err());
            failures.reduce(|first, _| first)
        };
        if let Some(error) = tokio::task::spawn_blocking(probe).await? {
            tracing::warn!("cannot have the kernel check a next hop: {error}");
        }
    }
}
