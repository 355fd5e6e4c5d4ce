//! The nodes that a Service's connection may pass, and what they do to it.

use std::net::IpAddr;

use tidegate_core::model::Text;

/// A node that may send the connection on with its own address.
pub(crate) struct Gateway {
    /// `None` for a node that is not known.
    pub node: Option<Text>,
    pub address: IpAddr,
    pub is_made_up: bool,
    /// It is the running agent's node.
    pub is_here: bool,
}

/// How a Service's connection gets to its backends.
#[derive(Default)]
pub(crate) struct Passage {
    /// The nodes that may take the connection, and choose its backend.
    pub entries: Vec<Gateway>,
    /// A node chooses only among its own backends.
    pub is_local: bool,
    pub masquerades: bool,
    /// It is for another node's NodePort, so it leaves the client's node as it is.
    pub is_relayed: bool,
    /// The nodes whose CNI may masquerade a relayed pod.
    pub exits: Vec<Gateway>,
}
