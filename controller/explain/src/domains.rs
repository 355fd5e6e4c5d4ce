//! The domain names by which a question's client knows its server.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyhow::{Result, bail};
use tidegate_common::InterfaceIndex;
use tidegate_core::model::{DomainName, Family};
use tidegate_datapath::bpf::{Dns, Learnt};

/// The IETF's dummy addresses, which no rule has a reason to name.
const MADE_UP: [IpAddr; 2] =
    [IpAddr::V4(Ipv4Addr::new(192, 0, 0, 8)), IpAddr::V6(Ipv6Addr::new(0x100, 0, 0, 1, 0, 0, 0, 1))];

/// What a running agent's pod has learnt. Any other client has learnt nothing.
#[derive(Clone, Copy)]
pub(crate) struct Memory<'a>(pub Option<(&'a Dns, InterfaceIndex)>);

#[derive(Default)]
pub(crate) struct Domains {
    /// Those that count for the server's address.
    pub names: Vec<DomainName>,
    /// One of them counts only after a lookup that the client has yet to make.
    pub is_assumed: bool,
}

impl Memory<'_> {
    /// An address of the name, in one of the client's families.
    pub(crate) fn resolve(
        self,
        name: &DomainName,
        families: &[Family],
        notes: &mut Vec<String>,
    ) -> Result<Vec<IpAddr>> {
        if let [service, namespace, "svc", ..] = Vec::from_iter(name.as_str().split('.'))[..] {
            bail!(
                "{name} is a Service's name, which no `domainNames` rule can allow: ask for {namespace}/service/{service}"
            );
        }
        let mut learnt = self.0.map_or(Ok(Vec::new()), |(dns, veth)| dns.addresses_of(veth, name))?;
        learnt.retain(|it| families.contains(&Family::of(it.address)));
        let Some(Learnt { address, expired, .. }) = learnt.iter().min_by_key(|it| it.expired) else {
            notes.push(format!(
                "This is the verdict once the client has resolved {name}, for which a rule must allow DNS. \
                 The address is made up, which matters only to rules with address ranges."
            ));
            return Ok(MADE_UP.into());
        };
        notes.push(match expired {
            Some(seconds) => format!(
                "The pod resolved {name}, but its answer expired {seconds} s ago. This is the verdict after a new lookup."
            ),
            None => format!("The pod has resolved {name} to {address}."),
        });
        Ok(vec![*address])
    }

    /// For a new connection to the address. The client resolves the name that is `asked` first.
    pub(crate) fn domains(
        self,
        address: IpAddr,
        asked: Option<&DomainName>,
        notes: &mut Vec<String>,
    ) -> Result<Domains> {
        let mut names = Vec::new();
        for Learnt { name, expired, .. } in self.at(address)? {
            notes.extend((asked != Some(&name)).then(|| match expired {
                Some(seconds) => {
                    format!("The pod resolved {name} to {address}, but its answer expired {seconds} s ago.")
                }
                None => format!("The pod has resolved {name} to {address}."),
            }));
            names.extend(expired.is_none().then_some(name));
        }
        let assumed = asked.filter(|name| !names.contains(name));
        names.extend(assumed.cloned());
        Ok(Domains { names, is_assumed: assumed.is_some() })
    }

    /// Expired ones too, which still count for an open connection.
    pub(crate) fn at(self, address: IpAddr) -> Result<Vec<Learnt>> {
        self.0.map_or(Ok(Vec::new()), |(dns, veth)| dns.names_at(veth, address))
    }
}
