//! Released names of methods that have since been renamed.

use crate::connection::{Connection, Verdict, VerdictEvent};

impl Connection {
    /// Now [`Self::verdict`].
    pub fn outcome(&self) -> Verdict {
        self.verdict()
    }
}

impl VerdictEvent {
    /// Now [`Self::verdict`].
    pub fn outcome(&self) -> Verdict {
        self.verdict()
    }
}
