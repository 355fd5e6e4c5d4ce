//! Which rows `tidegate flows` prints.

use ipnet::IpNet;
use tidegate_api::flows::{End, Named, protocol_name};
use tidegate_api::history::{Entry, Party};
use tidegate_common::protocol;
use tidegate_core::connection::Verdict;
use tidegate_kube::{parse_address, parse_network};

use super::Attributed;

/// A row must match every flag that is given, in any of its values.
#[derive(clap::Args)]
#[command(next_help_heading = "Filters, each with one or more values")]
pub struct Filter {
    /// With --follow, the kernel sends no other
    #[arg(long, value_enum, value_delimiter = ',', ignore_case = true)]
    verdict: Vec<Verdict>,

    /// A pod at either end
    #[arg(long, value_name = "NS/POD", value_delimiter = ',', value_parser = parse_name)]
    pod: Vec<String>,

    /// The namespace of a pod at either end, or of the Service
    #[arg(short, long, value_name = "NS", value_delimiter = ',')]
    namespace: Vec<String>,

    /// The Service that the client asked for
    #[arg(long, value_name = "NS/NAME", value_delimiter = ',', value_parser = parse_name)]
    service: Vec<String>,

    /// The policy whose rule decided, or whose isolation drops or would drop
    #[arg(long, value_name = "[NS/]NAME", value_delimiter = ',')]
    policy: Vec<String>,

    /// The address of either end, or of the Service
    #[arg(long, value_name = "IP|CIDR", value_delimiter = ',', value_parser = parse_range)]
    ip: Vec<IpNet>,

    /// The port of either end, or of the Service
    #[arg(long, value_delimiter = ',')]
    port: Vec<u16>,

    /// TCP, UDP, SCTP, ICMP or a number
    #[arg(long, value_delimiter = ',', value_parser = parse_protocol)]
    protocol: Vec<String>,
}

impl Filter {
    pub fn verdicts(&self) -> Vec<Verdict> {
        if self.verdict.is_empty() { Verdict::ALL.into() } else { self.verdict.clone() }
    }

    pub fn needs_names(&self) -> bool {
        [&self.pod, &self.namespace, &self.service, &self.policy].iter().any(|values| !values.is_empty())
    }

    pub fn has_policy(&self) -> bool {
        !self.policy.is_empty()
    }

    pub fn admits(&self, Attributed { row, isolated_by, .. }: &Attributed) -> bool {
        let ends = || [&row.client, &row.server].into_iter().chain(&row.service);
        let pods = || {
            [&row.client.name, &row.server.name]
                .into_iter()
                .chain(row.pod.iter().map(|pod| &pod.name))
                .flatten()
        };
        let service = row.service.as_ref().and_then(|service| service.name.as_ref());
        // A rule's name ends with its policy's, and then its position.
        let policies = || {
            row.rule
                .iter()
                .chain(&row.audited_rule)
                .filter_map(|rule: &Named| rule.name.as_ref()?.rsplit(' ').nth(1))
                .chain(isolated_by.iter().map(String::as_str))
        };

        any(&self.verdict, |&verdict| verdict == row.verdict)
            && any(&self.pod, |wanted| pods().any(|pod| pod == wanted))
            && any(&self.namespace, |wanted| {
                pods().chain(service).any(|name| name.split('/').next() == Some(wanted))
            })
            && any(&self.service, |wanted| service == Some(wanted))
            && any(&self.policy, |wanted| policies().any(|name| is_policy(name, wanted)))
            && any(&self.ip, |range| ends().any(|End { address, .. }| range.contains(address)))
            && any(&self.port, |&port| ends().any(|end| end.port == port))
            && any(&self.protocol, |protocol| *protocol == row.protocol)
    }

    pub fn admits_path(&self, Entry { path, usage }: &Entry) -> bool {
        let ends = [(&path.client, usage.client_address), (&path.server, usage.server_address)];
        let namespaces =
            || ends.iter().filter_map(|(party, _)| party.workload()).map(|it| it.namespace.as_str());
        let of_service = path.service.as_deref().and_then(|name| name.split('/').next());
        let overlaps = |range: &IpNet, party: &Party| matches!(party, Party::Block(block) if block.contains(range) || range.contains(block));
        any(&self.verdict, |&verdict| verdict == path.verdict)
            && any(&self.namespace, |wanted| namespaces().chain(of_service).any(|it| it == wanted))
            && any(&self.service, |wanted| path.service.as_ref() == Some(wanted))
            && any(&self.policy, |wanted| path.policies.iter().any(|name| is_policy(name, wanted)))
            && any(&self.ip, |range| {
                ends.iter().any(|(party, last)| range.contains(last) || overlaps(range, party))
            })
            && any(&self.port, |&port| port == path.port)
            && any(&self.protocol, |protocol| *protocol == path.protocol)
    }
}

fn any<T>(values: &[T], matches: impl FnMut(&T) -> bool) -> bool {
    values.is_empty() || values.iter().any(matches)
}

/// The namespace may be left out.
fn is_policy(name: &str, wanted: &str) -> bool {
    name == wanted || name.rsplit('/').next() == Some(wanted)
}

fn parse_name(text: &str) -> Result<String, &'static str> {
    let is_name =
        text.split_once('/').is_some_and(|(namespace, name)| !namespace.is_empty() && !name.is_empty());
    is_name.then(|| text.into()).ok_or("expected a namespace and a name, such as shop/web")
}

fn parse_range(text: &str) -> Result<IpNet, String> {
    parse_address(text).map_or_else(|| parse_network(text), |address| Ok(address.into()))
}

fn parse_protocol(text: &str) -> Result<String, &'static str> {
    let named = [protocol::TCP, protocol::UDP, protocol::SCTP, protocol::ICMP].map(protocol_name);
    let name = named.into_iter().find(|name| name.eq_ignore_ascii_case(text));
    name.or(text.parse().ok().map(protocol_name)).ok_or("expected TCP, UDP, SCTP, ICMP or a number up to 255")
}
