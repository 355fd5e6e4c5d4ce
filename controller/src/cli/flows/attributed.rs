//! What `flows` prints.

use serde::{Deserialize, Serialize};
use tidegate_api::flows::Row;
use tidegate_common::{ANSWER_EXPIRED, InterfaceIndex};
use tidegate_core::model::{Direction, DomainName};
use tidegate_datapath::bpf::Dns;

/// [`Row`] is released, and can gain no field.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Attributed {
    #[serde(flatten)]
    pub row: Row,
    /// The policies whose isolation drops the connection, or would.
    #[serde(default)]
    pub isolated_by: Vec<String>,
    /// The names that the client has learnt for an outside server. The one that it needed last comes first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub domains: Vec<DomainName>,
    /// It is denied, or would be, because the answer for one of them had expired.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub answer_expired: bool,
}

impl From<Row> for Attributed {
    fn from(row: Row) -> Self {
        let answer_expired = row.marks & ANSWER_EXPIRED != 0;
        let row = Row { marks: row.marks & !ANSWER_EXPIRED, ..row };
        Self { row, isolated_by: Vec::new(), domains: Vec::new(), answer_expired }
    }
}

impl Attributed {
    /// Call it after the pods have their names.
    pub fn fill_in_domains(&mut self, dns: &Dns) {
        let Row { pod, direction, server, .. } = &self.row;
        let is_outward = direction.as_deref() == Some(Direction::Egress.as_str()) && server.name.is_none();
        if let Some(veth) = pod.as_ref().filter(|_| is_outward) {
            let learnt = dns.names_at(InterfaceIndex { id: veth.id }, server.address).unwrap_or_default();
            self.domains = learnt.into_iter().map(|it| it.name).collect();
        }
    }
}
