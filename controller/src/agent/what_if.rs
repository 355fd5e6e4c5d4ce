//! Answers `explain` and `plan` from the agent's own state, and changes nothing.

use serde::{Deserialize, Serialize};

use super::sync::Syncer;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Request {}

pub(super) fn answer(_: &mut Syncer, _: Request) -> Result<(), String> {
    Err("not supported".into())
}
