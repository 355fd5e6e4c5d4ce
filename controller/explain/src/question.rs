//! A connection as one pod's policy sees it, with the domain names that count for its peer.

use std::ops::Deref;

use tidegate_core::model::DomainName;

/// The core's question is released, and can gain no field.
#[derive(Clone)]
pub(crate) struct Question {
    pub connection: tidegate_core::Question,
    pub names: Vec<DomainName>,
}

impl Deref for Question {
    type Target = tidegate_core::Question;

    fn deref(&self) -> &Self::Target {
        &self.connection
    }
}
