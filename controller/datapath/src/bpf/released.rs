//! Names of release 0.1.0 that have a successor.

use anyhow::Result;

use super::Programs;
/// Now [`ROUTE_CACHE_LIFE`](super::ROUTE_CACHE_LIFE).
pub use super::ROUTE_CACHE_LIFE as SHORTCUT_LIFE;
/// Now [`Verdict`].
pub use super::Verdict as Outcome;
/// Now [`VerdictEvent`].
pub use super::VerdictEvent as Judgement;

impl Programs {
    /// Now [`Self::forget_cached_routes`].
    pub fn forget_shortcuts(&self) -> Result<()> {
        self.forget_cached_routes()
    }
}
