//! Without any agent, the lab is a working network with a working API server.

use anyhow::Result;
use tidegate_lab::address::{LOAD_BALANCERS, Node, SERVICES, in_family};
use tidegate_lab::objects::{self, Edit};
use tidegate_lab::{
    ApiServer, Cluster, Family, Host, Options, Outcome, SILENCE, TIMEOUT, Transport, Xdp, output_of,
};

fn every_kind() -> impl Iterator<Item = (Family, Transport)> {
    Family::ALL.into_iter().flat_map(|family| [(family, Transport::Tcp), (family, Transport::Udp)])
}

#[test]
fn every_host_reaches_every_other_from_its_own_address() -> Result<()> {
    for options in [Xdp::Native.into(), Options { xdp: Xdp::Off, pod_offloads: false }] {
        let cluster = Cluster::new(options)?;
        let near = cluster.add_pod("near", Node::A, Node::A.pods().host(10))?;
        let far = cluster.add_pod("far", Node::B, Node::B.pods().host(10))?;
        let routed = cluster.add_outside_host("routed", [10, 1, 2, 3].into())?;
        let hosts: [&Host; 5] = [&near, &far, &routed, &cluster.outside, cluster.node(Node::A)];
        for (client, server) in hosts.into_iter().flat_map(|client| hosts.map(|server| (client, server))) {
            for (family, transport) in every_kind() {
                let answer = client.ask(transport, (server.ip(family), 80).into(), TIMEOUT)?.answer()?;
                assert_eq!((&answer.server, answer.peer.ip()), (&server.name, client.ip(family)));
            }
        }
    }
    Ok(())
}

#[test]
fn a_closed_port_refuses_and_an_unbalanced_service_is_silent() -> Result<()> {
    let cluster = Cluster::new(Xdp::Off)?;
    let pod = cluster.add_pod("pod", Node::A, Node::A.pods().host(10))?;
    for (family, transport) in every_kind() {
        assert_eq!(cluster.outside.ask(transport, (pod.ip(family), 9).into(), TIMEOUT)?, Outcome::Refused);
        for (client, range) in [(&*pod, SERVICES), (&cluster.outside, LOAD_BALANCERS)] {
            let service = (in_family(family, range.host(10)), 80).into();
            assert_eq!(client.ask(transport, service, SILENCE)?, Outcome::Silence);
        }
    }
    Ok(())
}

#[test]
fn the_api_server_keeps_status_and_lets_agents_only_read() -> Result<()> {
    let cluster = Cluster::new(Xdp::Off)?;
    let mut api = ApiServer::new(&cluster)?;
    api.start()?;
    let pod = [objects::pod("web", [Node::A.pods().host(10)]).on_node(Node::A.name())];
    let as_agent = |arguments: &str| output_of(api.kubectl().arg("--token=agent").args(arguments.split(' ')));
    let addresses = || as_agent("get pods --output=jsonpath={.items[*].status.podIP}");
    api.apply(&pod)?;
    assert_eq!(addresses()?, "10.244.1.10");
    assert!(as_agent("delete pod web").is_err_and(|error| error.to_string().contains("Forbidden")));
    api.delete(&pod)?;
    assert_eq!(addresses()?, "");
    Ok(())
}
