//! Keeps a [`Network`] up to date. A notification only says when to look; a dump says what there is.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::{Context, Result};
use futures::{FutureExt, Stream, StreamExt, TryStreamExt};
use ipnet::IpNet;
use nix::errno::Errno;
use rtnetlink::packet_core::{NetlinkMessage, NetlinkPayload};
use rtnetlink::packet_route::address::{AddressAttribute, AddressHeaderFlags, AddressMessage, AddressScope};
use rtnetlink::packet_route::link::{
    InfoBridge, InfoData, InfoKind, InfoVrf, LinkAttribute, LinkFlags, LinkInfo, LinkLayerType, LinkMessage,
};
use rtnetlink::packet_route::route::{RouteAddress, RouteAttribute, RouteHeader, RouteMessage, RouteType};
use rtnetlink::packet_route::rule::{RuleAttribute, RuleMessage};
use rtnetlink::packet_route::{AddressFamily, RouteNetlinkMessage};
use rtnetlink::sys::AsyncSocket;
use rtnetlink::{Handle, IpVersion, MulticastGroup};
use tidegate_common::{Family, InterfaceIndex};
use tokio::sync::watch;

use super::ipsec;
use super::network::{Kind, Link, Network, Peer, Routing};
use super::service_routes::message::{LOCAL_TABLE, PORT_TABLES, PROTOCOL, family_of};

/// A dump that a change interrupted may miss entries, so it is repeated, but not for ever.
const MAX_DUMPS: usize = 5;

/// The network as it is now, and a task that follows it.
pub async fn follow() -> Result<(watch::Receiver<Network>, impl Future<Output = Result<()>>)> {
    use MulticastGroup::{Ipv4Ifaddr, Ipv4Route, Ipv4Rule, Ipv6Ifaddr, Ipv6Route, Ipv6Rule};
    let groups = [MulticastGroup::Link, Ipv4Ifaddr, Ipv6Ifaddr, Ipv4Route, Ipv6Route, Ipv4Rule, Ipv6Rule];
    let (mut listener, keep_open, notifications) = rtnetlink::new_multicast_connection(&groups)?;
    if let Err(error) = listener.socket_mut().socket_mut().set_listen_all_namespaces(true) {
        tracing::warn!(
            "pods on a bridge may be recognised late ({error}): add the capability CAP_NET_BROADCAST"
        );
    }
    let (connection, handle, _) = rtnetlink::new_connection_with_strict_check()?;
    tokio::spawn(listener);
    tokio::spawn(connection);

    let notifications = notifications.filter(|(message, _)| std::future::ready(matters(message))).map(drop);
    let policies = ipsec::changes().context("cannot follow IPsec policies")?;
    let mut changes = futures::stream::select(notifications, Box::pin(policies));
    let (sender, receiver) = watch::channel(settled_dump(&handle, &mut changes).await?.0);
    let task = async move {
        let _keep_open = keep_open;
        // The first dump may have run out of tries.
        let mut is_quiet = false;
        loop {
            if is_quiet {
                changes.next().await.context("the netlink socket closed")?;
            }
            let network;
            (network, is_quiet) = settled_dump(&handle, &mut changes).await?;
            sender.send_if_modified(|last| std::mem::replace(last, network) != *last);
        }
    };
    Ok((receiver, task))
}

/// The network as it is now.
pub async fn look() -> Result<Network> {
    let (connection, handle, _) = rtnetlink::new_connection_with_strict_check()?;
    tokio::spawn(connection);
    Ok(settled_dump(&handle, &mut futures::stream::pending::<()>()).await?.0)
}

fn matters(message: &NetlinkMessage<RouteNetlinkMessage>) -> bool {
    match &message.payload {
        NetlinkPayload::InnerMessage(
            RouteNetlinkMessage::NewRoute(route) | RouteNetlinkMessage::DelRoute(route),
        ) => {
            let is_of_a_link = route.header.destination_prefix_length == 0 || host_route(route).is_some();
            route.header.protocol != PROTOCOL && (is_of_a_link || encapsulates(route))
        }
        // That includes an overrun, after which anything may have changed.
        _ => true,
    }
}

/// Also says whether nothing changed during the dump.
async fn settled_dump(handle: &Handle, changes: &mut (impl Stream + Unpin)) -> Result<(Network, bool)> {
    let mut drain = || std::iter::from_fn(|| changes.next().now_or_never().flatten()).count();
    drain();
    let mut dumps = 0;
    loop {
        let network = dump(handle).await.context("cannot read interfaces, addresses and routes by netlink");
        let is_quiet = drain() == 0;
        dumps += 1;
        if dumps == MAX_DUMPS || (is_quiet && network.is_ok()) {
            return Ok((network?, is_quiet));
        }
    }
}

async fn dump(handle: &Handle) -> Result<Network> {
    let links = handle.link().get().execute().map_ok(link).try_collect().await?;
    let mut network = Network { links, ..Network::default() };

    for message in addresses(handle, None).await? {
        if let Some(link) = network.links.get_mut(&InterfaceIndex { id: message.header.index }) {
            link.addresses.extend(address(&message));
            link.subnets.extend(subnet(&message));
        }
    }

    ipsec::read_policies(&mut network.routing).context("cannot read IPsec policies")?;
    let mut tables = read_rules(handle, &mut network.routing).await?;
    let of_vrf = |link: &Link| if let Kind::Vrf { table } = link.kind { Some(table) } else { None };
    tables.extend(network.links.values().filter_map(of_vrf));
    for table in tables {
        for family in [AddressFamily::Inet, AddressFamily::Inet6] {
            read_routes(handle, family, table, &mut network).await?;
        }
    }

    read_peer_addresses(handle, &mut network).await;
    Ok(network)
}

async fn read_peer_addresses(handle: &Handle, network: &mut Network) {
    let peer_of = |link: &Link| if let Kind::Veth(peer) = link.kind { peer } else { None };
    let veths =
        Vec::from_iter(network.links.iter().filter_map(|(&index, link)| Some((index, peer_of(link)?))));
    let far_ends = BTreeSet::from_iter(veths.iter().map(|(_, peer)| (peer.namespace, peer.index)));
    for (index, peer) in veths {
        let link = &network.links[&index];
        if !link.routed.is_empty() || link.has_default_route {
            continue;
        }
        // The namespace may be on its way out.
        let found = addresses(handle, Some(peer.namespace)).await.unwrap_or_default();
        let mut own =
            Vec::from_iter(found.iter().filter(|on| on.header.index == peer.index).filter_map(address));
        // KubeVirt gives the veth to a VM, and parks the pod's address on a dummy device.
        if let Some((_, bridge)) = network.bridge_of(link).filter(|_| own.is_empty()) {
            let parked = found.iter().filter(|on| !far_ends.contains(&(peer.namespace, on.header.index)));
            own.extend(
                parked.filter_map(address).filter(|it| bridge.subnets.iter().any(|net| net.contains(it))),
            );
        }
        network.links.entry(index).and_modify(|link| link.peer_addresses = own);
    }
}

/// Notes what the rules select by, and returns the tables that they lead to.
async fn read_rules(handle: &Handle, routing: &mut Routing) -> Result<BTreeSet<u32>> {
    let mut request = handle.rule().get(IpVersion::V4);
    *request.message_mut() = RuleMessage::default();
    let rules: Vec<RuleMessage> = match request.execute().try_collect().await {
        Err(error) if is_refusal(&error, &[Errno::EOPNOTSUPP]) => Vec::new(),
        rules => rules?,
    };
    let mut tables = BTreeSet::from([RouteHeader::RT_TABLE_MAIN.into()]);
    for rule in rules {
        let Some(family) = family_of(rule.header.family) else { continue };
        let is_for_own_packets = rule.attributes.contains(&RuleAttribute::Iifname("lo".into()));
        for attribute in rule.attributes {
            match attribute {
                RuleAttribute::Table(table) => drop(tables.insert(table)),
                RuleAttribute::IpProtocol(_)
                | RuleAttribute::SourcePortRange(_)
                | RuleAttribute::DestinationPortRange(_) => {
                    routing.by_port |= family == Family::V4 && !is_for_own_packets;
                }
                RuleAttribute::FwMark(_) | RuleAttribute::FwMask(_) | RuleAttribute::TunId(_) => {
                    routing.by_mark.insert(family);
                }
                _ => {}
            }
        }
    }
    // The agent's own routes are as many as the Services.
    tables.retain(|table| ![0, LOCAL_TABLE].contains(table) && !PORT_TABLES.contains(table));
    Ok(tables)
}

async fn read_routes(
    handle: &Handle,
    family: AddressFamily,
    table: u32,
    network: &mut Network,
) -> Result<()> {
    let mut request = RouteMessage::default();
    (request.header.address_family, request.attributes) = (family, vec![RouteAttribute::Table(table)]);
    let mut routes = std::pin::pin!(handle.route().get(request).execute());
    loop {
        let route = match routes.try_next().await {
            Ok(Some(route)) => route,
            Ok(None) => return Ok(()),
            // The table has no route yet, or the kernel lacks the family.
            Err(error) if is_refusal(&error, &[Errno::ENOENT, Errno::EOPNOTSUPP]) => return Ok(()),
            Err(error) => return Err(error.into()),
        };
        network.routing.encapsulates |= encapsulates(&route);
        for id in exits(&route) {
            if let Some(link) = network.links.get_mut(&InterfaceIndex { id }) {
                link.has_routes |= leads_on(&route);
                link.has_default_route |= is_default(&route);
                link.routed.extend(host_route(&route));
            }
        }
    }
}

fn is_refusal(error: &rtnetlink::Error, codes: &[Errno]) -> bool {
    matches!(error, rtnetlink::Error::NetlinkError(it) if codes.contains(&Errno::from_raw(-it.raw_code())))
}

async fn addresses(handle: &Handle, namespace: Option<i32>) -> Result<Vec<AddressMessage>, rtnetlink::Error> {
    let mut request = handle.address().get();
    request.message_mut().attributes.extend(namespace.map(AddressAttribute::TargetNetNsId));
    let mut found: Vec<AddressMessage> = request.execute().try_collect().await?;
    found.sort_by_key(is_second_choice);
    Ok(found)
}

fn link(message: LinkMessage) -> (InterfaceIndex, Link) {
    let mut link = Link { is_up: message.header.flags.contains(LinkFlags::Up), ..Link::default() };
    let (mut filters_vlans, mut vrf_table) = (false, 0);
    let (mut kind, mut peer_namespace, mut peer_index) = (None, None, None);
    for attribute in message.attributes {
        match attribute {
            LinkAttribute::IfName(name) => link.name = name,
            LinkAttribute::Address(mac) if message.header.link_layer_type == LinkLayerType::Ether => {
                link.mac = mac.try_into().ok();
            }
            LinkAttribute::Mtu(mtu) => link.mtu = mtu,
            LinkAttribute::Controller(id) => link.controller = Some(InterfaceIndex { id }),
            LinkAttribute::LinkNetNsId(namespace) => peer_namespace = Some(namespace),
            LinkAttribute::Link(index) => peer_index = Some(index),
            LinkAttribute::LinkInfo(details) => {
                for detail in details {
                    match detail {
                        LinkInfo::Kind(its) => kind = Some(its),
                        LinkInfo::Data(InfoData::Vrf(options)) => {
                            if let Some(InfoVrf::TableId(table)) = options.first() {
                                vrf_table = *table;
                            }
                        }
                        LinkInfo::Data(InfoData::Bridge(options)) => {
                            filters_vlans = options.contains(&InfoBridge::VlanFiltering(true))
                        }
                        _ => {}
                    }
                }
            }
            _ => {}
        }
    }
    link.kind = match kind {
        _ if message.header.link_layer_type == LinkLayerType::Loopback => Kind::Stub,
        _ if carries_bare_ip(message.header.link_layer_type) => Kind::Tunnel,
        _ if link.mac.is_none() => Kind::Foreign,
        Some(InfoKind::Vlan) if peer_namespace.is_none() => {
            Kind::Vlan(InterfaceIndex { id: peer_index.unwrap_or(0) })
        }
        None => Kind::Physical,
        Some(InfoKind::Veth) => {
            Kind::Veth(peer_namespace.zip(peer_index).map(|(namespace, index)| Peer { namespace, index }))
        }
        Some(InfoKind::Vxlan | InfoKind::Geneve | InfoKind::GreTap | InfoKind::GreTap6) => Kind::Tunnel,
        Some(InfoKind::Bridge) => Kind::Bridge { filters_vlans },
        Some(InfoKind::Vrf) => Kind::Vrf { table: vrf_table },
        Some(InfoKind::IpVlan) if peer_namespace.is_none() => Kind::Alias,
        Some(InfoKind::Dummy | InfoKind::Ifb | InfoKind::MacVtap | InfoKind::IpVtap) => Kind::Stub,
        Some(_) => Kind::Stacked,
    };
    (InterfaceIndex { id: message.header.index }, link)
}

fn carries_bare_ip(layer: LinkLayerType) -> bool {
    use LinkLayerType::{Ip6gre, Ipgre, Ppp, Rawip, Sit, Tunnel, Tunnel6};
    matches!(layer, LinkLayerType::None | Ppp | Rawip | Tunnel | Tunnel6 | Sit | Ipgre | Ip6gre)
}

fn address(message: &AddressMessage) -> Option<IpAddr> {
    let (mut local, mut other) = (None, None);
    for attribute in &message.attributes {
        match attribute {
            AddressAttribute::Local(address) => local = Some(*address),
            // On a point-to-point link this is the far end, and `Local` is ours.
            AddressAttribute::Address(address) => other = Some(*address),
            _ => {}
        }
    }
    let is_link_scoped = matches!(message.header.scope, AddressScope::Link | AddressScope::Host);
    local.or(other).filter(|address| !address.is_loopback() && (address.is_ipv4() || !is_link_scoped))
}

fn is_second_choice(message: &AddressMessage) -> bool {
    use AddressHeaderFlags as Is;
    message.header.flags.intersects(Is::Secondary | Is::Deprecated | Is::Dadfailed | Is::Tentative)
}

fn subnet(message: &AddressMessage) -> Option<IpNet> {
    let is_source = !is_second_choice(message) && message.header.scope == AddressScope::Universe;
    IpNet::new(address(message).filter(|_| is_source)?, message.header.prefix_len).ok()
}

/// Every device with IPv6 has a route to its link-local addresses.
fn leads_on(route: &RouteMessage) -> bool {
    let is_link_local = |attribute: &RouteAttribute| matches!(attribute, RouteAttribute::Destination(RouteAddress::Inet6(to)) if to.is_unicast_link_local());
    route.header.kind == RouteType::Unicast && !route.attributes.iter().any(is_link_local)
}

fn exits(route: &RouteMessage) -> Vec<u32> {
    let of = |attribute: &RouteAttribute| match attribute {
        RouteAttribute::Oif(index) => vec![*index],
        RouteAttribute::MultiPath(hops) => hops.iter().map(|hop| hop.interface_index).collect(),
        _ => Vec::new(),
    };
    route.attributes.iter().flat_map(of).collect()
}

fn encapsulates(route: &RouteMessage) -> bool {
    route.attributes.iter().any(|attribute| match attribute {
        RouteAttribute::MultiPath(hops) => {
            hops.iter().flat_map(|hop| &hop.attributes).any(|it| matches!(it, RouteAttribute::EncapType(_)))
        }
        other => matches!(other, RouteAttribute::EncapType(_)),
    })
}

fn is_default(route: &RouteMessage) -> bool {
    let header = &route.header;
    header.kind == RouteType::Unicast
        && header.table == RouteHeader::RT_TABLE_MAIN
        && header.destination_prefix_length == 0
}

/// The destination of a route to one address with no gateway.
fn host_route(route: &RouteMessage) -> Option<IpAddr> {
    let mut destination = None;
    for attribute in &route.attributes {
        match (attribute, route.header.destination_prefix_length) {
            (RouteAttribute::Destination(RouteAddress::Inet(address)), 32) => {
                destination = Some((*address).into())
            }
            (RouteAttribute::Destination(RouteAddress::Inet6(address)), 128) => {
                destination = Some((*address).into())
            }
            (RouteAttribute::Gateway(_) | RouteAttribute::Via(_) | RouteAttribute::MultiPath(_), _) => {
                return None;
            }
            _ => {}
        }
    }
    destination.filter(|_| route.header.kind == RouteType::Unicast)
}
