//! Connections from or to a port or an address that a Service has too, or gets later.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tidegate_lab::address::{Node, SERVICES, twins};
use tidegate_lab::objects::{self, Edit, Port, endpoint};
use tidegate_lab::{Family, Outcome, TIMEOUT, Transport, eventually};
use tidegate_scenarios::Lab;

use super::{expect_on, lab_with_netfilter, remove_tidegate, start};

const PODS: &str = "pods: {client: {node: a}, near: {node: a}, far: {node: b}}";
const SERVICE: &str = "services: {web: {type: LoadBalancer, backends: [far]}}";
/// On node `a`'s own address. The lab's clients take no port this low.
const EXTERNAL_PORT: u16 = 9000;
const GLANCE: Duration = Duration::from_millis(10);

#[test]
fn replies_are_not_taken_for_a_services_new_flows() -> Result<()> {
    let mut lab = lab_with_netfilter(PODS)?;
    lab.play(SERVICE)?;
    let ports = [lab.target("web@node-a", 80, Family::V4)?.port(), EXTERNAL_PORT];
    // The CNI's masquerade keeps a pod's port, since the servers differ.
    let speak = |lab: &mut Lab, server: &str, arrow: &str| {
        let from = |port| {
            [format!("node-a:{port} {arrow} {server}:80"), format!("client:{port} {arrow} {server}:81")]
        };
        expect_on(lab, "kept", ports.map(from).as_flattened(), &format!("{server} from node-a"))
    };
    let open = |lab: &mut Lab, server: &str| speak(lab, server, "->");
    let converse =
        |lab: &mut Lab, server: &str| speak(lab, server, "<-").and_then(|()| speak(lab, server, "->"));

    lab.play("{services: {web: null}, outside: {earlier: 198.51.100.1, oldest: 198.51.100.2}}")?;
    open(&mut lab, "earlier")?;
    lab.save("external.json", &service_on_the_nodes_address(&lab)?)?;
    lab.play(SERVICE)?;
    eventually(|| lab.expect(&[&format!("outside -> node-a:{EXTERNAL_PORT} = far")]))?;
    converse(&mut lab, "earlier").context("the Services came later")?;

    open(&mut lab, "outside").context("the Services were there")?;
    converse(&mut lab, "outside").context("the Services were there")?;

    remove_tidegate(&mut lab.agents[0])?;
    open(&mut lab, "oldest")?;
    start(&mut lab.agents[0])?;
    converse(&mut lab, "oldest").context("the agent came later")
}

fn service_on_the_nodes_address(lab: &Lab) -> Result<String> {
    let (far, ports) = (lab.host("far")?, Port::tcp(EXTERNAL_PORT).to(8080).and_udp());
    let service = objects::service("external", twins(SERVICES.host(99)), &ports)
        .with("spec.externalIPs", twins(Node::A.address()));
    let slice =
        |family| objects::slice("external", family, &ports, [endpoint(far.ip(family), Some(Node::B.name()))]);
    Ok(objects::list([service, slice(Family::V4), slice(Family::V6)]))
}

#[test]
fn no_stored_miss_hides_a_service_that_has_since_appeared() -> Result<()> {
    let mut lab = lab_with_netfilter(PODS)?;
    lab.play(SERVICE)?;
    let node_port = lab.target("web@node-a", 80, Family::V4)?.port();
    lab.play("services: {web: null}")?;
    let (mut ports, mut tried) = (12_000.., Vec::new());
    let paths = ["client -> web:80", "client -> web@lb:80", "outside -> web@lb:80", "node-a -> web:80"];
    let to_node_port = ["outside", "client", "node-a"].map(|it| format!("{it} -> node-a:{node_port}"));
    for path in paths.into_iter().chain(to_node_port.iter().map(String::as_str)) {
        for (family, port) in Family::ALL.into_iter().zip(&mut ports) {
            let (client, target) = lab.path(path, family)?;
            for transport in [Transport::Tcp, Transport::Udp] {
                // The second miss may meet what the first has stored.
                for _ in 0..2 {
                    let outcome = lab.host(client)?.open(transport, Some(port), target)?.ask(GLANCE);
                    ensure!(!matches!(outcome, Ok(Outcome::Answered(_))), "{path} is served already");
                }
                tried.push((path, client, transport, port, target));
            }
        }
    }
    lab.play(SERVICE)?;
    for (path, client, transport, port, target) in tried {
        let outcome = lab.host(client)?.open(transport, Some(port), target)?.ask(TIMEOUT);
        outcome.and_then(Outcome::answer).with_context(|| format!("{path}, {transport:?} to {target}"))?;
    }
    Ok(())
}
