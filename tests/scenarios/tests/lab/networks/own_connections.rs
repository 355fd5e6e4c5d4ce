//! The node's own connections to Services, whatever its routes say of their addresses.

use std::net::{SocketAddr, UdpSocket};

use anyhow::{Context, Result, ensure};
use nix::sys::socket::setsockopt;
use nix::sys::socket::sockopt::BindToDevice;
use tidegate_lab::address::{LOAD_BALANCERS, Node, OUTSIDE, SERVICES, WIRE, in_family};
use tidegate_lab::objects::{self, Edit, Port};
use tidegate_lab::{
    Connection, Family, Netns, Network, Outcome, SILENCE, TIMEOUT, Transport, UPLINK, Xdp, eventually,
    output_of,
};
use tidegate_scenarios::Lab;

use super::{in_both_families, service_at, web_lab};

/// The agent's routes and rules, in both families.
fn ours(node: &Netns) -> Result<Vec<String>> {
    let lists = ["route show table all proto 116", "rule show priority 90"].map(|list| {
        Ok::<_, anyhow::Error>(node.ip(&format!("-4 {list}"))? + &node.ip(&format!("-6 {list}"))?)
    });
    let mut lines = Vec::from_iter(lists.into_iter().collect::<Result<String>>()?.lines().map(String::from));
    lines.sort();
    Ok(lines)
}

fn wait_for_route(lab: &Lab, target: SocketAddr) -> Result<()> {
    eventually(|| {
        let question = format!("route get {} ipproto udp dport {}", target.ip(), target.port());
        let route = lab.cluster.node(Node::A).netns.ip(&question)?;
        ensure!(route.contains("dev lo"), "{route}");
        Ok(())
    })
}

fn wait_for_routes(lab: &Lab) -> Result<()> {
    let names = ["local", "remote", "local@lb", "remote@lb"];
    let mut targets = names.into_iter().flat_map(|name| Family::ALL.map(|family| (name, family)));
    targets.try_for_each(|(name, family)| wait_for_route(lab, lab.target(name, 80, family)?))
}

#[test]
fn they_need_no_gateway_neighbour_or_route() -> Result<()> {
    let mut lab = web_lab(Network::Routed, Xdp::Off)?;
    wait_for_routes(&lab)?;
    // The kernel carries on alone.
    lab.agents[Node::A as usize].kill();
    let node = lab.cluster.node(Node::A).netns.clone();
    let changes: [&dyn Fn(Family) -> String; 4] = [
        &|family| format!("route replace default via {}", in_family(family, WIRE.host(99))),
        &|family| format!("route delete default via {}", in_family(family, WIRE.host(99))),
        &|family| format!("route add {} dev {UPLINK}", LOAD_BALANCERS.cidr(family)),
        &|family| format!("route add blackhole {}", SERVICES.cidr(family)),
    ];
    for change in changes {
        in_both_families(&node, change)?;
        lab.expect(&[
            "node-a -> local:80 = near",
            "node-a -> remote:80 = far",
            "node-a -> local@lb:80 = near",
            "node-a -> remote@lb:80 = far",
        ])
        .with_context(|| change(Family::V4))?;
    }
    for family in Family::ALL {
        super::transfer(lab.host("node-a")?, lab.target("remote@lb", 80, family)?)?;
    }
    Ok(())
}

#[test]
fn a_port_that_a_cluster_ip_lacks_ends_at_the_node() -> Result<()> {
    let lab = web_lab(Network::Routed, Xdp::Off)?;
    wait_for_routes(&lab)?;
    in_both_families(&lab.cluster.outside.netns, |family| {
        format!("route add {} via {}", SERVICES.cidr(family), in_family(family, Node::A.address()))
    })?;
    // The node's own server there must not answer in the Service's name.
    let _bystander = lab.cluster.node(Node::A).netns.run(|| std::net::TcpListener::bind("[::]:4444"))?;
    for (client, family) in
        ["outside", "client", "node-a"].into_iter().flat_map(|it| Family::ALL.map(|f| (it, f)))
    {
        let target = SocketAddr::new(lab.target("remote", 80, family)?.ip(), 4444);
        for transport in [Transport::Tcp, Transport::Udp] {
            let outcome = lab.host(client)?.ask(transport, target, TIMEOUT)?;
            assert_eq!(outcome, Outcome::Refused, "{client} -> {target}, {transport:?}");
        }
    }
    Ok(())
}

#[test]
fn an_external_ip_of_another_host_keeps_its_other_ports_and_its_open_connections() -> Result<()> {
    let lab = web_lab(Network::Routed, Xdp::Off)?;
    let (node, far) = (lab.host("node-a")?, lab.host("far")?);
    let at = |family, port| SocketAddr::new(in_family(family, OUTSIDE), port);
    // One port lies among `--source-ports`, so that the uplink's hook keeps a flow for it.
    let older = Family::ALL.map(|family| {
        [20_000, 40_000].map(|port| node.open(Transport::Tcp, Some(port), at(family, 80)).unwrap())
    });
    older.iter().flatten().try_for_each(|connection| connection.ask(TIMEOUT)?.answer().map(drop))?;

    lab.save("shared.yaml", &service_at(OUTSIDE, 80, far.address))?;
    for (family, older) in Family::ALL.into_iter().zip(older) {
        wait_for_route(&lab, at(family, 80))?;
        assert_eq!(node.ask(Transport::Tcp, at(family, 80), TIMEOUT)?.answer()?.server, "far");
        assert_eq!(node.ask(Transport::Tcp, at(family, 81), TIMEOUT)?.answer()?.server, "outside");
        for connection in older {
            assert_eq!(connection.ask(TIMEOUT)?.answer()?.server, "outside");
        }
    }
    Ok(())
}

/// As a hostNetwork ingress controller has, with its node's address as the external IP.
#[test]
fn a_backend_may_have_its_frontends_address_and_port() -> Result<()> {
    let lab = web_lab(Network::Routed, Xdp::Off)?;
    lab.save("same.yaml", &service_at(OUTSIDE, 80, OUTSIDE))?;
    for family in Family::ALL {
        let target = SocketAddr::new(in_family(family, OUTSIDE), 80);
        wait_for_route(&lab, target)?;
        for transport in [Transport::Tcp, Transport::Udp] {
            assert_eq!(lab.host("node-a")?.ask(transport, target, TIMEOUT)?.answer()?.server, "outside");
        }
    }
    Ok(())
}

#[test]
fn routes_follow_services_and_addresses_are_repaired_and_go_with_cleanup() -> Result<()> {
    let mut lab = web_lab(Network::Routed, Xdp::Off)?;
    wait_for_routes(&lab)?;
    let node = lab.cluster.node(Node::A).netns.clone();
    let before = ours(&node)?;
    let become_as_before = || {
        eventually(|| {
            let now = ours(&node)?;
            ensure!(now == before, "{now:#?} and not {before:#?}");
            Ok(())
        })
    };
    let (more, target) =
        (service_at(LOAD_BALANCERS.host(99), 81, OUTSIDE), (LOAD_BALANCERS.host(99), 81).into());
    let file = lab.save("more.yaml", &more)?;
    wait_for_route(&lab, target)?;
    std::fs::remove_file(&file)?;
    become_as_before().context("after a Service came and went")?;

    lab.save("more.yaml", &more)?;
    wait_for_route(&lab, target)?;
    let agent = &mut lab.agents[Node::A as usize];
    agent.kill();
    std::fs::remove_file(file)?;
    agent.flags.push("--check-period=200ms".into());
    agent.start()?;
    become_as_before().context("after a Service went while no agent ran")?;

    agent.pause()?;
    for deletion in ["-4 route flush table local proto 116", "nexthop flush", "-4 rule delete priority 90"] {
        node.ip(deletion)?;
    }
    agent.resume()?;
    become_as_before().context("after the routes were flushed")?;

    node.ip(&format!("link set {UPLINK} mtu 1400"))?;
    eventually(|| {
        let routes = ours(&node)?;
        let fits = |line: &String| ["lookup", " 1400 ", "advmss 1340"].iter().any(|it| line.contains(it));
        ensure!(routes.iter().all(fits), "{routes:#?}");
        Ok(())
    })?;

    agent.stop()?;
    output_of(&mut agent.command("cleanup"))?;
    assert_eq!((ours(&node)?, node.ip("nexthop show")?), Default::default());
    Ok(())
}

#[test]
fn cleanup_removes_the_routes_when_the_pins_are_gone() -> Result<()> {
    let mut lab = web_lab(Network::Routed, Xdp::Off)?;
    wait_for_routes(&lab)?;
    let agent = &mut lab.agents[Node::A as usize];
    agent.stop()?;
    std::fs::remove_dir_all(&agent.pin_dir)?;
    output_of(&mut agent.command("cleanup"))?;
    assert_eq!(ours(&lab.cluster.node(Node::A).netns)?, [""; 0]);
    Ok(())
}

#[test]
fn ports_beyond_the_rules_are_named_and_served_by_the_nodes_own_routes() -> Result<()> {
    let lab = web_lab(Network::Routed, Xdp::Off)?;
    wait_for_routes(&lab)?;
    let wide = objects::service("wide", [SERVICES.host(98)], &Port::numbered(1000..1200))
        .with("spec.externalIPs", [LOAD_BALANCERS.host(98)]);
    let file = lab.save("wide.yaml", &wide.to_string())?;
    let wait_for_status = |text: &str| {
        eventually(|| {
            let status = output_of(&mut lab.agent(Node::A).command("status"))?;
            ensure!(status.contains(text), "{status}");
            Ok(())
        })
    };
    wait_for_status("use more than 128 ports")?;

    let (address, far) = (LOAD_BALANCERS.host(99), lab.host("far")?.address);
    lab.save("late.yaml", &service_at(address, 81, far))?;
    eventually(|| lab.host("node-a")?.ask(Transport::Udp, (address, 81).into(), SILENCE)?.answer())?;
    std::fs::remove_file(file)?;
    wait_for_route(&lab, (address, 81).into())?;
    wait_for_status("Problems: none")
}

#[test]
fn they_fit_a_pod_whose_mtu_is_below_the_uplinks() -> Result<()> {
    let lab = web_lab(Network::Routed, Xdp::Off)?;
    wait_for_routes(&lab)?;
    let (node, near) = (lab.host("node-a")?, lab.hosts().pod("near")?);
    node.netns.ip(&format!("link set {} mtu 1400", near.veth))?;
    near.netns.ip(&format!("link set {UPLINK} mtu 1400"))?;
    for (service, family) in ["local", "local@lb"].into_iter().flat_map(|it| Family::ALL.map(|f| (it, f))) {
        super::transfer(node, lab.target(service, 80, family)?)?;
    }
    Ok(())
}

/// The backend does not know of the narrow link, so only the node can keep its packets small enough.
#[test]
fn they_fit_a_narrow_link_on_either_node() -> Result<()> {
    for node in Node::ALL {
        let lab = web_lab(Network::Routed, Xdp::Off)?;
        wait_for_routes(&lab)?;
        let far = lab.hosts().pod("far")?;
        in_both_families(&lab.cluster.node(node).netns, |family| {
            let way = match node {
                Node::A => format!("via {}", in_family(family, Node::B.address())),
                Node::B => format!("dev {}", far.veth),
            };
            format!("route add {} {way} table local mtu lock 1300", far.ip(family))
        })?;
        for service in ["remote", "remote@lb", "remote@node-a"] {
            for family in Family::ALL {
                super::transfer(lab.host("node-a")?, lab.target(service, 80, family)?)
                    .context(node.name())?;
            }
        }
    }
    Ok(())
}

/// As in an upgrade from a release without these routes. The node's reverse path filters are strict.
#[test]
fn an_open_connection_outlives_the_coming_and_going_of_its_route() -> Result<()> {
    let mut lab = web_lab(Network::Routed, Xdp::Off)?;
    let open = |lab: &Lab| {
        let in_family = |family| {
            let connection =
                lab.host("node-a")?.open(Transport::Tcp, None, lab.target("remote", 80, family)?)?;
            Ok((connection.ask(TIMEOUT)?.answer()?.peer, connection))
        };
        Family::ALL.into_iter().map(in_family).collect::<Result<Vec<_>>>()
    };
    let server_speaks = |lab: &Lab, connections: Vec<(SocketAddr, Connection)>| {
        connections.into_iter().try_for_each(|(peer, connection)| {
            lab.host("far")?.speak_to(peer)?;
            connection.listen(TIMEOUT)?.answer().and_then(|_| connection.ask(TIMEOUT)?.answer()).map(drop)
        })
    };
    let connections = open(&lab)?;
    lab.agents[Node::A as usize].kill();
    for deletion in ["-4 route flush table local proto 116", "nexthop flush"] {
        lab.cluster.node(Node::A).netns.ip(deletion)?;
    }
    server_speaks(&lab, connections).context("after its route went")?;

    let connections = open(&lab)?;
    lab.agents[Node::A as usize].start()?;
    wait_for_routes(&lab)?;
    server_speaks(&lab, connections).context("after its route came")
}

#[test]
fn a_socket_that_is_bound_to_the_uplink_is_answered() -> Result<()> {
    let lab = web_lab(Network::Routed, Xdp::Off)?;
    let node = &lab.cluster.node(Node::A).netns;
    node.sysctl(&format!("net.ipv4.conf.{UPLINK}.rp_filter"), "2")?;
    output_of(node.command("ip6tables").args(["-t", "mangle", "-F"]))?;
    for (service, family) in ["remote", "remote@lb"].into_iter().flat_map(|it| Family::ALL.map(|f| (it, f))) {
        let socket = node.run(|| UdpSocket::bind((in_family(family, Node::A.address()), 0)))?;
        setsockopt(&socket, BindToDevice, &UPLINK.into())?;
        socket.set_read_timeout(Some(TIMEOUT))?;
        socket.send_to(b"who\n", lab.target(service, 80, family)?)?;
        socket.recv(&mut [0; 256]).with_context(|| format!("{service} in {family:?}"))?;
    }
    Ok(())
}
