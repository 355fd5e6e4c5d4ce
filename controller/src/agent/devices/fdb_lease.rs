//! Tells XDP that its copy of the FDBs is still followed. Otherwise it leaves VXLAN to the kernel.

use std::time::Duration;

use tidegate_datapath::bpf::Programs;
use tokio::time::{Instant, sleep_until};

const LIFE: Duration = Duration::from_secs(10);
const RENEWAL: Duration = Duration::from_secs(4);

/// When it is due, on a node that needs it.
#[derive(Default)]
pub(super) struct FdbLease(Option<Instant>);

impl FdbLease {
    pub fn renew(&mut self, programs: &mut Programs, is_needed: bool) {
        self.0 = is_needed.then(|| Instant::now() + RENEWAL);
        if is_needed && let Err(error) = programs.renew_fdb_lease(LIFE) {
            tracing::warn!("XDP will leave VXLAN to tc: {error:#}");
        }
    }

    /// It is cancel safe.
    pub async fn due(&self) {
        match self.0 {
            Some(due) => sleep_until(due).await,
            None => std::future::pending().await,
        }
    }
}
