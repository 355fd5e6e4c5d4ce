//! Names of release 0.1.0 that have a successor.

use crate::Flow;

impl Flow {
    /// Now [`Flow::HOST_DNAT`].
    pub const DETOUR: u16 = Self::HOST_DNAT;
    /// Now [`Flow::SNAT_ON_EXIT`].
    pub const MASQUERADE_ON_EXIT: u16 = Self::SNAT_ON_EXIT;
}
