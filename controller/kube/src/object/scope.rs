//! Who reads an object, and where it comes from. Both decide how strictly it is read.

use super::decode::Unknown;

/// Which node the objects are read for, and which of them count.
#[derive(Clone, Copy, Debug)]
pub struct Scope<'a> {
    pub node_name: &'a str,
    /// Also reads objects that need a cluster to take effect: workloads, and pods and Services with no address.
    pub drafts: bool,
}

impl<'a> Scope<'a> {
    pub fn agent(node_name: &'a str) -> Self {
        Self { node_name, drafts: false }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    /// Validated by an API server, which may be newer than this release.
    Server,
    /// From a server, in a version of the API that we do not know: an unknown field may mean anything.
    OtherVersion,
    /// Not validated: an unknown field in a policy is a typing mistake.
    Manifest,
}

impl Origin {
    pub(super) fn unknown_policy_fields(self) -> Unknown {
        if self == Self::Server { Unknown::Ignore } else { Unknown::Refuse }
    }
}
